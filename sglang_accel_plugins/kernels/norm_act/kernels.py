"""Triton kernels that make a GEMM's activations. The grid is (tokens, tiles of a row).

Without `scale_ptr` the result is 16-bit. With it the result is FP8: by that one scale if STATIC,
and else by a scale for each token, which is stored there. A cast to FP8 saturates in Triton.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from sglang_accel_plugins.kernels.norm_act import reference
from sglang_accel_plugins.kernels.pdl import pdl_begin

_FP8_MAX = tl.constexpr(reference.FP8_MAX)
_MIN_SCALE = tl.constexpr(reference.MIN_SCALE)


@triton.jit
def silu_mul_to_fp8(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """SiLU by way of tanh, which is one instruction, with an error far below FP8's."""
    half = 0.5 * gate
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    return ((half + half * tanh) * up).to(tl.float8e4nv)


@triton.jit
def _offsets(width: tl.tensor, TILE: tl.constexpr, STATIC: tl.constexpr) -> tl.tuple:
    """This program's elements, and which of them exist. Only a static scale lets a row be cut."""
    column = tl.arange(0, TILE)
    if STATIC:
        column += tl.program_id(1) * TILE
    return tl.program_id(0).to(tl.int64) * width + column, column < width


@triton.jit
def scale_by_token(values: tl.tensor, scales_ptr: tl.tensor) -> tl.tensor:
    """Bring this program's row into FP8's range, and store its scale."""
    scale = tl.maximum(tl.max(tl.abs(values)) / _FP8_MAX, _MIN_SCALE)
    tl.store(scales_ptr + tl.program_id(0), scale)
    return values * (1 / scale)


@triton.jit
def _store(
    values: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    width: tl.tensor,
    STATIC: tl.constexpr,
) -> None:
    """The caller has divided by a static scale, since it can load that earlier."""
    if scale_ptr is not None and not STATIC:
        values = scale_by_token(values, scale_ptr)
    offsets, inside = _offsets(width, values.shape[0], STATIC)
    tl.store(out_ptr + offsets, values.to(out_ptr.dtype.element_ty), inside)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    width: tl.tensor,
    STATIC: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_begin(PDL)
    offsets, inside = _offsets(width, TILE, STATIC)
    x = tl.load(x_ptr + offsets, inside, 0).to(tl.float32)
    if STATIC:
        x *= 1 / tl.load(scale_ptr)
    _store(x, out_ptr, scale_ptr, width, STATIC)


@triton.jit(do_not_specialize=["early"])
def norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    epsilon: tl.tensor,
    early: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    width: tl.tensor,
    STATIC: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """RMSNorm. A tile spans a row. If `early`, the next kernel may start as this one does."""
    if PDL:  # noqa: SIM102 (only this condition is a constant)
        if early:
            cuda.gdc_launch_dependents()
    offsets, inside = _offsets(width, TILE, False)
    weight = tl.load(weight_ptr + tl.arange(0, TILE), inside, 0)
    pdl_begin(PDL, STATIC)
    if STATIC:
        scale = tl.load(scale_ptr)
    x = tl.load(x_ptr + offsets, inside, 0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, inside, 0).to(tl.float32)
        tl.store(sum_ptr + offsets, x, inside)
    factor = tl.rsqrt(tl.sum(x * x) / width + epsilon)
    if STATIC:
        factor /= scale
    _store(x * factor * weight.to(tl.float32), out_ptr, scale_ptr, width, STATIC)


@triton.jit
def silu_mul_kernel(
    x_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    width: tl.tensor,
    STATIC: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """SiLU(gate) * up. A row of `x` has `width` pairs of the two.

    If STATIC, it has all gates and then all ups, and the GEMM has applied the gate's weight scale
    to both. `weight_scales_ptr` then has that scale and the up's.
    """
    pdl_begin(PDL, STATIC)
    offsets, inside = _offsets(width, TILE, STATIC)
    if STATIC:
        gate_ptr = x_ptr + tl.program_id(0).to(tl.int64) * width + offsets
        gate = tl.load(gate_ptr, inside, 0).to(tl.float32)
        up = tl.load(gate_ptr + width, inside, 0).to(tl.float32)
        up *= tl.load(weight_scales_ptr + 1) / tl.load(weight_scales_ptr) / tl.load(scale_ptr)
        values = silu_mul_to_fp8(gate, up)
    else:
        dtype: tl.constexpr = x_ptr.dtype.element_ty
        pairs = tl.load(x_ptr.to(tl.pointer_type(tl.int32)) + offsets, inside, 0)
        gate = pairs.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        up = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        values = gate * tl.sigmoid(gate) * up
    _store(values, out_ptr, scale_ptr, width, STATIC)
