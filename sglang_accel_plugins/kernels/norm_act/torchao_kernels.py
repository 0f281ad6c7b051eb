"""Triton kernels that quantize activations exactly as torchao does. A tile spans a row."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from sglang_accel_plugins.kernels.pdl import pdl_begin

MAX_PARTS = tl.constexpr(512)


@triton.jit(do_not_specialize=["tokens"])
def absmax_kernel(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program finds the largest magnitude in its share of the tokens.

    NaN and infinity do not count, so that one request's overflow cannot spoil the others.
    """
    pdl_begin(PDL)
    column, largest = tl.arange(0, TILE), tl.zeros((TILE,), tl.float32)
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        x = tl.load(x_ptr + tl.cast(row, tl.int64) * width + column, column < width, 0)
        size = tl.abs(x.to(tl.float32))
        largest = tl.maximum(largest, tl.where(size < float("inf"), size, 0))
    tl.store(parts_ptr + tl.program_id(0), tl.max(largest))


@triton.jit
def round_kernel(
    x_ptr: tl.tensor,
    smoothing_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A token has its own scale, or with `parts_ptr` a shared one. It is rounded to `x`'s type."""
    pdl_begin(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    x = tl.load(x_ptr + row * width + column, column < width, 0).to(tl.float32)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    if smoothing_ptr is not None:
        x = (x * tl.load(smoothing_ptr + column, column < width, 0)).to(dtype).to(tl.float32)
    if parts_ptr is None:
        largest = tl.max(tl.abs(x))
    else:
        part = tl.arange(0, MAX_PARTS)
        largest = tl.max(tl.load(parts_ptr + part, part < tl.num_programs(0), 0))
    if out_ptr.dtype.element_ty == tl.int8:
        scale = tl.maximum((largest * (1 / 127.5)).to(dtype).to(tl.float32), 2.0**-23)
        values = tl.clamp(libdevice.rint(x * tl.div_rn(1.0, scale)), -128, 127)
    else:
        scale = (largest * (1 / 448)).to(dtype).to(tl.float32)
        values = tl.where(scale == 0, 0, tl.div_rn(x, scale))
    tl.store(scale_ptr + row, scale)
    tl.store(out_ptr + row * width + column, values.to(out_ptr.dtype.element_ty), column < width)
