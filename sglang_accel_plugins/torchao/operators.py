"""The product that quantizes its input, as a torch operator."""

import torch

from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.norm_act.inputs import whole_row
from sglang_accel_plugins.kernels.norm_act.torchao_kernels import (
    MAX_PARTS,
    largest_kernel,
    round_kernel,
)
from sglang_accel_plugins.kernels.w8a8.gemm import new_tile_counters
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm
from sglang_accel_plugins.ops.registry import register
from sglang_accel_plugins.ops.w8a8_candidates import multiply

__all__ = ["new_tile_counters", "round_input"]


def round_input(
    x: torch.Tensor, to: torch.dtype, per_tensor: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of a dense input that has rows, and a scale for each row."""
    (rows, width), parts = x.shape, None
    codes, scale = torch.empty_like(x, dtype=to), x.new_empty(rows, dtype=torch.float32)
    if per_tensor:
        parts = scale.new_empty(min(rows, MAX_PARTS.value))
        largest_kernel[len(parts),](x, parts, rows, width, **whole_row(rows, width))
    round_kernel[rows,](x, parts, codes, scale, width, **whole_row(rows, width))
    return codes, scale


def _product(
    x: torch.Tensor,
    per_tensor: bool,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    counters: torch.Tensor,
) -> torch.Tensor:
    if x.shape[1] != codes.shape[1] or x.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(
            f"A layer with {codes.shape[1]} inputs of 16 bits got {x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return _result_like(x, per_tensor, codes)
    weight = ByteWeight(codes, scales, 1, codes.shape[1])
    bias = None if bias is None else dense(bias.to(x.dtype))
    rounded = round_input(dense(x), codes.dtype, per_tensor)
    return multiply(Gemm(*rounded, weight, bias, x.dtype), counters)


def _result_like(x: torch.Tensor, _: bool, codes: torch.Tensor, *rest: object) -> torch.Tensor:
    return x.new_empty((x.shape[0], codes.shape[0]))


register(
    "dynamic_product",
    "(Tensor x, bool per_tensor, Tensor codes, Tensor scales, Tensor? bias, Tensor counters) "
    "-> Tensor",
    _product,
    _result_like,
)
