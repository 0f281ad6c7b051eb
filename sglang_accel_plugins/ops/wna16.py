"""The product by packed weights, and the norm before it, as torch operators.

The kernel is chosen inside the operator, so that torch.compile sees one graph for all row counts.
For that, what passes between the layers of an FP8 prefill always has the type `CARRIER`. With many
rows it holds `fp8_rows`, and with few the bits of a 16-bit tensor.
"""

from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.norm_act.fp8_tokens import CARRIER
from sglang_accel_plugins.kernels.wna16.dequantize import scratch_bytes
from sglang_accel_plugins.kernels.wna16.mma import new_tile_counters
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops.registry import register, register_norm
from sglang_accel_plugins.quant.prefill import MAX_16_BIT_TOKENS
from sglang_accel_plugins.tuning.plans import Plan, pick

__all__ = ["PLANS", "Shape", "Wna16Kernel", "new_tile_counters", "scratch_bytes"]


class Wna16Kernel(Protocol):
    name: ClassVar[str]

    def fits(self, weight: PackedWeight, m: int) -> bool: ...

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        counters: torch.Tensor,
    ) -> torch.Tensor:
        """With `weight.fp8_scales`, `x` is `fp8_rows`, and so is a gated result."""


class Shape(NamedTuple):
    """What a plan is made for."""

    n: int
    k: int
    packing: int
    bits: int
    group: int
    kind: str
    gated: bool
    in_fp8: bool

    @classmethod
    def of(cls, weight: PackedWeight) -> "Shape":
        sizes = (weight.n, weight.k, weight.packing, weight.bits, weight.group)
        return cls(*sizes, weight.kind, weight.gated, weight.fp8_scales is not None)

    def __str__(self) -> str:
        traits = {self.kind: self.kind != "plain", "gated": self.gated, "prefill": self.in_fp8}
        sizes = f"{self.n}x{self.k}-{self.packing}-{self.bits}-{self.group}"
        return "-".join([sizes, *(trait for trait, holds in traits.items() if holds)])


PLANS: dict[Shape, Plan[Wna16Kernel]] = {}  # Filled in warm-up, and never after it.


def _product(
    x: torch.Tensor,
    words: torch.Tensor,
    affine: torch.Tensor,
    bits: int,
    kind: str,
    gated: bool,
    fp8_scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    counters: torch.Tensor,
) -> torch.Tensor:
    in_fp8 = fp8_scales is not None and len(x) > MAX_16_BIT_TOKENS
    weight = PackedWeight(words, affine, bits, kind, gated, fp8_scales if in_fp8 else None)
    carried = x.dtype == CARRIER and fp8_scales is not None
    if x.shape[1] != weight.k or not (carried or x.dtype == affine.dtype):
        raise ValueError(
            f"A layer with {weight.k} inputs of {affine.dtype} got {x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return _product_like(x, words, affine, bits, kind, gated, fp8_scales)
    x = dense(x)
    if carried != in_fp8:
        x = x.view(affine.dtype) if carried else launch.quantize(x)
    bias = None if bias is None else dense(bias.to(affine.dtype))
    out = pick(PLANS[Shape.of(weight)], len(x))(x, weight, bias, counters)
    return out.view(CARRIER) if gated and fp8_scales is not None else out


def _product_like(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    weight = PackedWeight(*rest[:6])
    dtype = CARRIER if weight.gated and weight.fp8_scales is not None else weight.affine.dtype
    return x.new_empty((x.shape[0], weight.result_n), dtype=dtype)


def _norm(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    carried: bool,
) -> list[torch.Tensor]:
    in_fp8 = carried and len(x) > MAX_16_BIT_TOKENS
    out, *total = launch.norm(x, residual, weight, epsilon, in_fp8)
    return [out.view(CARRIER) if carried else out, *total]


register(
    "wna16_gemm",
    "(Tensor x, Tensor words, Tensor affine, int bits, str kind, bool gated, Tensor? fp8_scales, "
    "Tensor? bias, Tensor counters) -> Tensor",
    _product,
    _product_like,
)
register_norm(
    "packed_norm", "bool carried", _norm, lambda x, carried: CARRIER if carried else x.dtype
)
