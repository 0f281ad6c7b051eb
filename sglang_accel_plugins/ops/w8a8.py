"""The GEMM by FP8 or int8 weights that have a byte each. It quantizes its activations too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.w8a8.gemm import or_fallback, shard_gemms
from sglang_accel_plugins.kernels.w8a8.reference import ByteWeight, Gemm
from sglang_accel_plugins.ops.registry import register
from sglang_accel_plugins.ops.w8a8_candidates import W8a8Kernel
from sglang_accel_plugins.tuning.plans import Plan, pick

_MIN_TOKENS_FOR_SHARDS = 512


class Shape(NamedTuple):
    """What a plan is made for. Its text names stored plans."""

    n: int
    k: int
    row_group: int
    column_group: int
    form: str
    """"int8", "fp8", "gated" (FP8 with SiLU-and-multiply), or "wide" for 16-bit activations."""
    dtype: torch.dtype

    @classmethod
    def of(cls, call: Gemm) -> "Shape":
        weight = call.weight
        if weight.codes.dtype == torch.int8:
            form = "int8"
        else:
            form = (
                "wide" if call.x_scale is None else "fp8" if call.gated_scale is None else "gated"
            )
        groups = (weight.row_group, weight.column_group)
        return cls(weight.n, weight.k, *groups, form, call.dtype)

    def __str__(self) -> str:
        sizes = f"{self.n}x{self.k}-{self.row_group}x{self.column_group}"
        return f"{sizes}-{self.form}-{str(self.dtype).removeprefix('torch.')}"


PLANS: dict[Shape, Plan[W8a8Kernel]] = {}  # Filled in warm-up, and never after it.


def quantize_activations(
    x: torch.Tensor,
    activations: str,
    static_scale: torch.Tensor | None,
    to: torch.dtype,
    smoothing: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The `x` and `x_scale` of a `Gemm`. `activations` is as in a `Scheme`."""
    if static_scale is not None:
        return x if x.dtype == FP8 else launch.quantize_static(x, static_scale), static_scale
    if activations == "per_token":
        return launch.quantize_per_token(x)
    if activations == "16-bit":
        return x, None
    return launch.quantize_as_torchao(x, to, activations == "torchao_per_tensor", smoothing)


def by_shard(call: Gemm, shards: Sequence[int]) -> list[torch.Tensor] | None:
    """A dense result for each shard, for static scales. None where one GEMM and copies win."""
    if len(call.x) < _MIN_TOKENS_FOR_SHARDS or any(n % 16 for n in (*shards, call.weight.k)):
        return None
    x, _ = quantize_activations(dense(call.x), "static", call.x_scale, FP8)
    return shard_gemms(call._replace(x=x), shards)


def _gemm(
    x: torch.Tensor,
    activations: str,
    static_scale: torch.Tensor | None,
    smoothing: torch.Tensor | None,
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
    is_quantized = x.dtype == FP8 and activations == "static"
    if x.shape[1] != weight.k or not (x.dtype == dtype or is_quantized):
        raise ValueError(
            f"A layer with {weight.k} inputs of {dtype} got {x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return Gemm(x, None, weight, None, dtype, gated_scale).new_result()
    bias = None if bias is None else dense(bias.to(dtype))
    quantized = quantize_activations(dense(x), activations, static_scale, codes.dtype, smoothing)
    call = Gemm(*quantized, weight, bias, dtype, gated_scale)
    return or_fallback(pick(PLANS[Shape.of(call)], len(x)), call, counters)


def _gemm_like(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, _, _, codes, *_, dtype, gated_scale, _ = rest
    if gated_scale is None:
        return x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype)
    return x.new_empty((x.shape[0], codes.shape[0] // 2), dtype=FP8)


register(
    "w8a8_gemm",
    "(Tensor x, str activations, Tensor? static_scale, Tensor? smoothing, Tensor codes, "
    "Tensor scales, int row_group, int column_group, Tensor? bias, ScalarType dtype, "
    "Tensor? gated_scale, Tensor counters) -> Tensor",
    _gemm,
    _gemm_like,
)
