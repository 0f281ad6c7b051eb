"""Make a product's FP8 input. Each function does what its namesake in `reference` does.

Tensors have to be contiguous, and to have at least one row.
"""

from typing import Any

import torch
import triton

from sglang_accel_plugins.kernels.norm_act.input_kernels import (
    gate_kernel,
    norm_kernel,
    quantize_kernel,
)
from sglang_accel_plugins.kernels.pdl import pdl_options
from sglang_accel_plugins.kernels.w8a8.reference import FP8

_TILE = 2048


def whole_row(rows: int, width: int) -> dict[str, Any]:
    tile = triton.next_power_of_2(width)
    return {"TILE": tile, "num_warps": min(max(tile // 256, 1), 16), **pdl_options(rows)}


def quantize(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    out, (rows, width) = torch.empty_like(x, dtype=FP8), x.shape
    grid = (rows, triton.cdiv(width, _TILE))
    quantize_kernel[grid](x, scale, out, width, PER_ROW=False, TILE=_TILE, **pdl_options(rows))
    return out


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    out, (rows, width) = torch.empty_like(x, dtype=FP8), x.shape
    scale = x.new_empty(rows, dtype=torch.float32)
    quantize_kernel[rows, 1](x, scale, out, width, PER_ROW=True, **whole_row(rows, width))
    return out, scale


def norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    scale: torch.Tensor,
) -> list[torch.Tensor]:
    out, (rows, width) = torch.empty_like(x, dtype=FP8), x.shape
    total = None if residual is None else torch.empty_like(x)
    norm_kernel[rows,](
        x, residual, weight, scale, out, total, width, epsilon, **whole_row(rows, width)
    )
    return [out] if total is None else [out, total]


def gate(x: torch.Tensor, weight_scales: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The gated part of `reference.gemm`, for a product made with the gate's scale alone."""
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty((rows, width), dtype=FP8)
    grid = (rows, triton.cdiv(width, _TILE))
    gate_kernel[grid](
        x, weight_scales, scale, out, width, TILE=_TILE, num_warps=8, **pdl_options(rows)
    )
    return out
