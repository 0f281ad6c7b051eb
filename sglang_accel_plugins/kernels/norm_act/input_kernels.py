"""Triton kernels that make a product's FP8 input. A cast to FP8 saturates in Triton."""

import triton
import triton.language as tl
from triton.language.extra import cuda

from sglang_accel_plugins.kernels.w8a8 import reference

_LARGEST = tl.constexpr(reference.LARGEST)
_SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)


@triton.jit
def take_turn(PDL: tl.constexpr) -> None:
    """For a kernel that may start while the one before it runs: wait, and let the next start."""
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """SiLU by way of tanh, which is one instruction, with an error far below FP8's."""
    half = 0.5 * gate
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    return ((half + half * tanh) * up).to(tl.float8e4nv)


@triton.jit
def row_scale(x: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(x)) / _LARGEST, _SMALLEST_SCALE)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With PER_ROW, a tile spans a row, and its scale is found here and stored."""
    take_turn(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(x_ptr + row * width + column, column < width, 0).to(tl.float32)
    if PER_ROW:
        scale = row_scale(x)
        tl.store(scale_ptr + row, scale)
    else:
        scale = tl.load(scale_ptr)
    tl.store(out_ptr + row * width + column, (x * (1 / scale)).to(tl.float8e4nv), column < width)


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    take_turn(PDL)
    column = tl.arange(0, TILE)
    place, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    weight, scale = tl.load(weight_ptr + column, inside, 0), tl.load(scale_ptr)
    x = tl.load(x_ptr + place, inside, 0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + place, inside, 0).to(tl.float32)
        tl.store(sum_ptr + place, x, inside)
    factor = tl.rsqrt(tl.sum(x * x) / width + epsilon) / scale
    tl.store(out_ptr + place, (x * factor * weight.to(tl.float32)).to(tl.float8e4nv), inside)


@triton.jit
def gate_kernel(
    x_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x` was multiplied with the gate's weight scale throughout. `scales` has the up's too."""
    take_turn(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate_ptr, inside = x_ptr + row * 2 * width + column, column < width
    gate = tl.load(gate_ptr, inside, 0).to(tl.float32)
    up = tl.load(gate_ptr + width, inside, 0).to(tl.float32)
    up *= tl.load(scales_ptr + 1) / tl.load(scales_ptr) / tl.load(scale_ptr)
    tl.store(out_ptr + row * width + column, gated(gate, up), inside)
