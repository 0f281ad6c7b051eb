"""Triton kernels for GEMMs by 8-bit weights. See `reference.Gemm` for what they compute."""

import triton
import triton.language as tl

from sglang_accel_plugins.kernels.norm_act.kernels import silu_mul_to_fp8
from sglang_accel_plugins.kernels.pdl import pdl_begin


def _widening(kind: str, shift: int, mask: int, factor: int) -> tl.constexpr:
    """PTX that takes two 16-bit words, and widens their low codes to $0 and their high ones to $1.

    All of a code but its sign moves down to where the wider type keeps it. `factor` is 2 to the
    difference of the two types' exponent biases.
    """
    steps = "".join(
        f"shr.u32 rest, {word}, {shift}; and.b32 rest, rest, {mask * 0x10001};"
        f"lop3.b32 rest, {word}, signs, rest, 0xea; fma.rn.{kind}x2 {result}, rest, factor, signs;"
        for word, result in (("low", "$0"), ("high", "$1"))
    )
    return tl.constexpr(
        "{ .reg .b32 low, high, rest, factor, signs; mov.b32 high, $2; shl.b32 low, $2, 8;"
        f"mov.b32 factor, {factor * 0x10001}; mov.b32 signs, 0x80008000; {steps} }}"
    )


_TO_FLOAT16 = _widening("f16", 1, 0x3F80, 0x5C00)
_TO_BFLOAT16 = _widening("bf16", 4, 0x07F0, 0x7B80)


@triton.jit(do_not_specialize=["M", "steps", "x_scale_stride", "row_group", "has_bias"])
def split_k_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gated_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    x_scale_stride: tl.tensor,
    row_group: tl.tensor,
    has_bias: tl.tensor,
    COLUMN_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The weight is the left operand, whose tile has to be the tall one for the tensor cores.

    Along the grid's last axis, programs take `steps` tiles of K each (split-K).
    """
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    slot = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past the edge, a tile repeats the last row or output, and nothing of that is stored.
    safe_row, output = tl.minimum(row, M - 1).to(tl.int64), tl.minimum(slot, N - 1)
    if gated_scale_ptr is not None:  # Neighbours hold one gate and its up.
        output = output // 2 + output % 2 * (N // 2)
    within = tl.arange(0, BLOCK_K)
    if x_scale_ptr is None:
        first_pair = tl.multiple_of(output.to(tl.int64) * (K // 2), 8)
        codes_ptr += first_pair[:, None] + tl.arange(0, BLOCK_K // 2)[None, :]
    else:
        codes_ptr += output.to(tl.int64)[:, None] * K + within[None, :]
    x_ptr += safe_row[:, None] * K + within[None, :]
    pdl_begin(PDL)
    if x_scale_ptr is None:
        scales_ptr += output // row_group * tl.cdiv(K, COLUMN_GROUP)
    else:
        x_scale = tl.load(x_scale_ptr + safe_row * x_scale_stride)
        scale = tl.load(scales_ptr + output // row_group)

    accumulator: tl.constexpr = tl.int32 if x_ptr.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((BLOCK_N, BLOCK_M), accumulator)
    first = tl.program_id(2) * steps
    for step in range(first, tl.minimum(first + steps, tl.cdiv(K, BLOCK_K))):
        start = step * BLOCK_K
        if x_scale_ptr is None:  # A tile lies within one column group.
            pairs, x = tl.load(codes_ptr + step * (BLOCK_K // 2)), tl.load(x_ptr + start)
            total += _dot_16_bit(pairs, x) * tl.load(scales_ptr + start // COLUMN_GROUP)[:, None]
        else:
            inside = (start + within < K)[None, :]
            codes, x = tl.load(codes_ptr + start, inside, 0.0), tl.load(x_ptr + start, inside, 0.0)
            total = tl.dot(codes, x.T, total, out_dtype=accumulator)
    if x_scale_ptr is not None:
        total *= scale[:, None] * x_scale[None, :]

    split_k, last = tl.num_programs(2), True
    if split_k > 1:  # The last program to finish adds all partial sums, always in the same order.
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        size: tl.constexpr = BLOCK_N * BLOCK_M
        cell = tl.arange(0, BLOCK_N)[:, None] * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        parts_ptr = partial_ptr + tile * split_k * size + cell
        tl.store(parts_ptr + tl.program_id(2) * size, total)
        tl.debug_barrier()
        last = tl.atomic_add(counters_ptr + tile, 1, sem="acq_rel") == split_k - 1
        if last:
            tl.store(counters_ptr + tile, 0)
            total = tl.load(parts_ptr, cache_modifier=".cg")
            for split in range(1, split_k):
                total += tl.load(parts_ptr + split * size, cache_modifier=".cg")
    if last:
        if has_bias:
            total += tl.load(bias_ptr + output).to(tl.float32)[:, None]
        if gated_scale_ptr is None:
            result, column, columns = total.T, slot, N
        else:
            gate, up = total.T.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
            result, columns = silu_mul_to_fp8(gate, up * (1 / tl.load(gated_scale_ptr))), N // 2
            column = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        wanted = (row < M)[:, None] & (column < columns)[None, :]
        tl.store(out_ptr + safe_row[:, None] * columns + column[None, :], result, wanted)


@triton.jit
def _dot_16_bit(pairs: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Codes come in pairs, since Triton moves 16-bit words to the tensor cores far faster."""
    if x.dtype == tl.float16:
        even, odd = tl.inline_asm_elementwise(
            _TO_FLOAT16, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
        )
    else:
        even, odd = tl.inline_asm_elementwise(
            _TO_BFLOAT16, "=r,=r,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 2
        )
    x_even, x_odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.dot(odd, x_odd.T, tl.dot(even, x_even.T))


@triton.jit(do_not_specialize=["row_group"])
def dequantize_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    K: tl.tensor,
    row_group: tl.tensor,
    COLUMN_GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place, inside = row.to(tl.int64) * K + column, column < K
    group = tl.program_id(1) * (TILE // COLUMN_GROUP) + tl.arange(0, TILE // COLUMN_GROUP)
    groups = tl.cdiv(K, COLUMN_GROUP)
    scales = tl.load(scales_ptr + row // row_group * groups + group, group < groups)
    codes = tl.load(codes_ptr + place, inside).to(tl.float32)
    values = codes.reshape(TILE // COLUMN_GROUP, COLUMN_GROUP) * scales[:, None]
    tl.store(out_ptr + place, values.reshape(TILE), inside)


@triton.jit(do_not_specialize=["count", "group"])
def spread_kernel(
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    group: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Repeat each scale `group` times."""
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out_ptr + index, tl.load(scales_ptr + index // group, index < count), index < count)
