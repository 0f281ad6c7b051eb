"""The product and the norm as torch operators.

The kernel is chosen inside, so that torch.compile sees one graph for all row counts.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.norm_act import inputs
from sglang_accel_plugins.kernels.w8a8.gemm import new_tile_counters, shard_gemms
from sglang_accel_plugins.kernels.w8a8.reference import FP8, ByteWeight, Gemm
from sglang_accel_plugins.ops.registry import register, register_norm
from sglang_accel_plugins.ops.w8a8_candidates import multiply

__all__ = ["new_tile_counters", "shards_of"]

_FEWEST_ROWS_FOR_SHARDS = 512


def _product(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    per_token: bool,
    codes: torch.Tensor,
    scales: torch.Tensor,
    row_group: int,
    column_group: int,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    gated_scale: torch.Tensor | None,
    counters: torch.Tensor,
) -> torch.Tensor:
    weight = ByteWeight(codes, scales, row_group, column_group)
    if x.shape[1] != weight.k or not (x.dtype == dtype or (x.dtype == FP8 and scale is not None)):
        raise ValueError(
            f"A layer with {weight.k} inputs of {dtype} got {x.shape[1]} of {x.dtype}."
        )
    if len(x) and per_token:
        x, scale = inputs.quantize_rows(dense(x))
    elif len(x) and scale is not None and x.dtype != FP8:
        x = inputs.quantize(dense(x), scale)
    bias = None if bias is None else dense(bias.to(dtype))
    return multiply(Gemm(dense(x), scale, weight, bias, dtype, gated_scale), counters)


def shards_of(call: Gemm, shards: Sequence[int]) -> list[torch.Tensor] | None:
    """For a layer with static scales. None where one product and the copies are faster."""
    assert call.x_scale is not None
    if len(call.x) < _FEWEST_ROWS_FOR_SHARDS or any(n % 16 for n in (*shards, call.weight.k)):
        return None
    x = dense(call.x) if call.x.dtype == FP8 else inputs.quantize(dense(call.x), call.x_scale)
    return shard_gemms(call._replace(x=x), shards)


def _product_like(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, _, codes, *_, dtype, gated_scale, _ = rest
    if gated_scale is None:
        return x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype)
    return x.new_empty((x.shape[0], codes.shape[0] // 2), dtype=FP8)


register(
    "w8a8_gemm",
    "(Tensor x, Tensor? scale, bool per_token, Tensor codes, Tensor scales, int row_group, "
    "int column_group, Tensor? bias, ScalarType dtype, Tensor? gated_scale, Tensor counters) "
    "-> Tensor",
    _product,
    _product_like,
)
register_norm("fp8_norm", "Tensor scale", inputs.norm, lambda x, scale: FP8)
