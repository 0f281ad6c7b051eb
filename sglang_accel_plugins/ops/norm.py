"""The RMSNorm whose result goes straight to a quantized GEMM, in the form that the GEMM takes."""

from typing import Any

import torch

from sglang_accel_plugins.kernels.cluster.tile import Tile
from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.norm_act.fp8_tokens import CARRIER
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.pdl import MAX_PDL_TOKENS
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS, w8a8, wna16
from sglang_accel_plugins.ops.registry import register
from sglang_accel_plugins.tuning.plans import pick


def _feeds_clusters(m: int, width: int) -> bool:
    """The cluster GEMM gains from an early start. Other kernels would crowd onto a few SMs."""
    plans: tuple[Any, ...] = (*wna16.PLANS.items(), *w8a8.PLANS.items())
    return all(isinstance(pick(plan, m), Tile) for shape, plan in plans if shape.k == width)


def _norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    fp8_prefill: bool,
    static_scale: torch.Tensor | None,
) -> list[torch.Tensor]:
    if weight.shape != x.shape[1:] or (residual is not None and residual.shape != x.shape):
        raise ValueError(
            f"A norm of width {len(weight)} got {tuple(x.shape)}, or another residual."
        )
    if not len(x):
        return _norm_like(x, residual, fp8_prefill, static_scale)
    given = (dense(x), None if residual is None else dense(residual), dense(weight), epsilon)
    carried = fp8_prefill and len(x) > MAX_16_BIT_TOKENS
    early = carried or (len(x) <= MAX_PDL_TOKENS and _feeds_clusters(*x.shape))
    out, *total = launch.rms_norm(*given, carried, static_scale, early)
    return [out.view(CARRIER) if fp8_prefill else out, *total]


def _norm_like(x: torch.Tensor, residual: torch.Tensor | None, *rest: Any) -> list[torch.Tensor]:
    fp8_prefill, static_scale = rest[-2:]
    dtype = FP8 if static_scale is not None else CARRIER if fp8_prefill else x.dtype
    out = x.new_empty(x.shape, dtype=dtype)
    return [out] if residual is None else [out, x.new_empty(x.shape)]


register(
    "rms_norm",
    "(Tensor x, Tensor? residual, Tensor weight, float epsilon, bool fp8_prefill, "
    "Tensor? static_scale) -> Tensor[]",
    _norm,
    _norm_like,
)
