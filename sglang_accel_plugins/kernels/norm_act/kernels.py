"""Triton kernels for the steps between two packed products. Each program takes one row."""

import triton
import triton.language as tl
from triton.language.extra import cuda

from sglang_accel_plugins.kernels.norm_act.input_kernels import row_scale


@triton.jit
def _begin(PDL: tl.constexpr) -> None:
    """Wait for the kernel before. Only with very few rows may the next product start early.

    Its programs crowd onto the sms that this leaves idle. At 32 rows that made a product
    take 47 µs in place of 33.
    """
    if PDL:
        cuda.gdc_wait()
        if tl.num_programs(0) <= 4:
            cuda.gdc_launch_dependents()


@triton.jit
def _places(width: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, TILE)
    return tl.program_id(0).to(tl.int64) * width + column, column < width


@triton.jit
def _store(values: tl.tensor, out_ptr: tl.tensor, scales_ptr: tl.tensor, width: tl.tensor) -> None:
    """In FP8 if there are scales."""
    if scales_ptr is not None:
        scale = row_scale(values)
        tl.store(scales_ptr + tl.program_id(0), scale)
        values *= 1 / scale
    place, inside = _places(width, values.shape[0])
    tl.store(out_ptr + place, values.to(out_ptr.dtype.element_ty), inside)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    _begin(PDL)
    place, inside = _places(width, TILE)
    _store(tl.load(x_ptr + place, inside, 0).to(tl.float32), out_ptr, scales_ptr, width)


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    epsilon: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    place, inside = _places(width, TILE)
    weight = tl.load(weight_ptr + tl.arange(0, TILE), inside, 0)
    _begin(PDL)
    x = tl.load(x_ptr + place, inside, 0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + place, inside, 0).to(tl.float32)
        tl.store(sum_ptr + place, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / width + epsilon)
    _store(x * weight.to(tl.float32), out_ptr, scales_ptr, width)


@triton.jit
def gate_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row of `x` has `width` pairs of a gate and its up."""
    _begin(PDL)
    place, inside = _places(width, TILE)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    pairs = tl.load(x_ptr.to(tl.pointer_type(tl.int32)) + place, inside, 0)
    gate = pairs.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    up = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    _store(gate * tl.sigmoid(gate) * up, out_ptr, scales_ptr, width)
