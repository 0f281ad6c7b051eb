"""The Triton kernel for gate and up in FP8 at large M. It needs TMA, so Hopper or later."""

import triton
import triton.language as tl

from sglang_accel_plugins.kernels.norm_act.kernels import silu_mul_to_fp8

_BAND = tl.constexpr(16)


@triton.jit(do_not_specialize=["M", "N", "K"])
def gated_kernel(
    x_tiles: tl.tensor_descriptor,
    x_scale_ptr: tl.tensor,
    code_tiles: tl.tensor_descriptor,
    scales_ptr: tl.tensor,
    gated_scale_ptr: tl.tensor,
    out_tiles: tl.tensor_descriptor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A persistent kernel: each program works through its share of the output tiles.

    A tile of `code_tiles` is [2, TILE, TILE], so one wide MMA gives both gate and up. Two
    narrow ones would read `x` from shared memory twice, which then limits the speed.
    """
    down, across = tl.cdiv(M, TILE), tl.cdiv(N, TILE)
    x_scale, inverse = tl.load(x_scale_ptr), 1 / tl.load(gated_scale_ptr)
    gate_scale = x_scale * tl.load(scales_ptr)
    up_scale = x_scale * tl.load(scales_ptr + 1) * inverse
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles are numbered down the columns of a band, so that those in work share operands.
        first, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
        height = tl.minimum(down - first, _BAND)
        top, left = (first + within % height) * TILE, within // height * TILE
        total = tl.zeros((TILE, 2 * TILE), tl.float32)
        for step in range(tl.cdiv(K, TILE)):
            codes = code_tiles.load([0, left, step * TILE]).reshape(2 * TILE, TILE)
            total = tl.dot(x_tiles.load([top, step * TILE]), codes.T, total)
        gate, up = total.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        out_tiles.store([top, left], silu_mul_to_fp8(gate * gate_scale, up * up_scale))
