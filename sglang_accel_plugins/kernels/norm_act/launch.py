"""Make a GEMM's activations. Tensors have to be dense, and to have at least one token.

A result is FP8 of `static_scale` if that is given, `fp8_tokens` if `carried`, and else 16-bit.
"""

from typing import Any

import torch

from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.norm_act.kernels import (
    norm_kernel,
    quantize_kernel,
    silu_mul_kernel,
)
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.norm_act.torchao_kernels import (
    MAX_PARTS,
    absmax_kernel,
    round_kernel,
)
from sglang_accel_plugins.kernels.pdl import pdl_options

_TILE = 2048


def whole_rows(tokens: int, width: int) -> dict[str, Any]:
    tile = 1 << (width - 1).bit_length()  # Triton's helpers take microseconds each.
    return {"TILE": tile, "num_warps": min(max(tile // 256, 1), 16), **pdl_options(tokens)}


def _run(
    kernel: Any,
    operands: tuple[Any, ...],
    width: int,
    carried: bool,
    static_scale: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    x, static = operands[0], static_scale is not None
    dtype = FP8 if static else fp8_tokens.CARRIER if carried else x.dtype
    out: torch.Tensor = x.new_empty((len(x), width), dtype=dtype)
    results = fp8_tokens.parts(out) if carried else (out, static_scale)
    # The GEMMs that take `fp8_tokens` fill their SMs, and gain from PDL at any token count.
    options = whole_rows(1 if carried else len(x), width) | options
    grid = (len(x), -(-width // options["TILE"]))
    kernel[grid](*operands, *results, width, STATIC=static, **options)
    return out


def quantize_carried(x: torch.Tensor) -> torch.Tensor:
    warps = max(whole_rows(1, x.shape[1])["TILE"] // 2048, 2)  # Fewer than a norm's, for many rows.
    return _run(quantize_kernel, (x,), x.shape[1], True, num_warps=min(warps, 16))


def quantize_static(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return _run(quantize_kernel, (x,), x.shape[1], False, scale, TILE=_TILE, num_warps=4)


def quantize_per_token(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    options = {"STATIC": False, **whole_rows(*x.shape)}
    quantize_kernel[len(x),](x, codes, scales, x.shape[1], **options)
    return codes, scales


def quantize_as_torchao(
    x: torch.Tensor, to: torch.dtype, per_tensor: bool, smoothing: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a scale for each token. With `per_tensor` those are equal."""
    (tokens, width), parts = x.shape, None
    codes, scales = torch.empty_like(x, dtype=to), x.new_empty(tokens, dtype=torch.float32)
    if per_tensor:
        parts = scales.new_empty(min(tokens, MAX_PARTS.value))
        absmax_kernel[len(parts),](x, parts, tokens, width, **whole_rows(tokens, width))
    round_kernel[tokens,](x, smoothing, parts, codes, scales, width, **whole_rows(tokens, width))
    return codes, scales


def rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    carried: bool = False,
    static_scale: torch.Tensor | None = None,
    early: bool = False,
) -> list[torch.Tensor]:
    """RMSNorm of `x` + `residual`. With a residual, also the sum."""
    total = None if residual is None else torch.empty_like(x)
    operands = (x, residual, weight, total, epsilon, int(early))
    out = _run(norm_kernel, operands, x.shape[1], carried, static_scale)
    return [out] if total is None else [out, total]


def silu_mul(pairs: torch.Tensor, carried: bool = False) -> torch.Tensor:
    """For a row in which each gate is followed by its up."""
    return _run(silu_mul_kernel, (pairs, None), pairs.shape[1] // 2, carried)


def silu_mul_static(
    halves: torch.Tensor, weight_scales: torch.Tensor, scale: torch.Tensor
) -> torch.Tensor:
    """For a row of all gates and then all ups, which both have the first of `weight_scales`."""
    operands, width = (halves, weight_scales), halves.shape[1] // 2
    return _run(silu_mul_kernel, operands, width, False, scale, TILE=_TILE, num_warps=8)
