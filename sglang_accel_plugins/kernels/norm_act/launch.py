"""The steps between two packed products. With `in_fp8`, each gives its result as `fp8_rows`.

Tensors have to be dense, and to have at least one row.
"""

from typing import Any

import torch

from sglang_accel_plugins.kernels.norm_act import fp8_tokens
from sglang_accel_plugins.kernels.norm_act.inputs import whole_row
from sglang_accel_plugins.kernels.norm_act.kernels import gate_kernel, norm_kernel, quantize_kernel


def _run(kernel: Any, width: int, in_fp8: bool, x: torch.Tensor, *rest: object) -> torch.Tensor:
    out = x.new_empty((len(x), width), dtype=fp8_tokens.CARRIER if in_fp8 else x.dtype)
    parts = fp8_tokens.parts(out) if in_fp8 else (out, None)
    kernel[len(x),](x, *rest, *parts, width, **whole_row(len(x), width))
    return out


def quantize(x: torch.Tensor) -> torch.Tensor:
    return _run(quantize_kernel, x.shape[1], True, x)


def norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    in_fp8: bool,
) -> list[torch.Tensor]:
    """RMSNorm of `x` + `residual`. With a residual, also the sum."""
    total = None if residual is None else torch.empty_like(x)
    out = _run(norm_kernel, x.shape[1], in_fp8, x, residual, weight, total, epsilon)
    return [out] if total is None else [out, total]


def gate(both: torch.Tensor, in_fp8: bool) -> torch.Tensor:
    """As `packed.reference_gate`."""
    return _run(gate_kernel, both.shape[1] // 2, in_fp8, both)
