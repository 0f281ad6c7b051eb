"""The GEMM by packed weights.

torch.compile needs one type for all token counts. So what passes between the layers of an FP8
prefill is always `CARRIER`: `fp8_tokens` for many tokens, and the bits of a 16-bit tensor for few.
"""

from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.norm_act import launch
from sglang_accel_plugins.kernels.norm_act.fp8_tokens import CARRIER
from sglang_accel_plugins.kernels.wna16.gather import gather
from sglang_accel_plugins.kernels.wna16.reference import PackedWeight
from sglang_accel_plugins.ops import MAX_16_BIT_TOKENS
from sglang_accel_plugins.ops.registry import register
from sglang_accel_plugins.tuning.plans import Plan, pick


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
        """If `weight.in_fp8`, `x` is `fp8_tokens`, and so is a gated result."""


class Shape(NamedTuple):
    """What a plan is made for. Its text names stored plans."""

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
        return cls(*sizes, weight.kind, weight.gated, weight.in_fp8)

    def __str__(self) -> str:
        traits = {self.kind: self.kind != "plain", "gated": self.gated, "prefill": self.in_fp8}
        sizes = f"{self.n}x{self.k}-{self.packing}-{self.bits}-{self.group}"
        return "-".join([sizes, *(trait for trait, holds in traits.items() if holds)])


PLANS: dict[Shape, Plan[Wna16Kernel]] = {}  # Filled in warm-up, and never after it.


def _gemm(
    x: torch.Tensor,
    words: torch.Tensor,
    affine: torch.Tensor,
    bits: int,
    kind: str,
    gated: bool,
    fp8_prefill: bool,
    fp8_scales: torch.Tensor | None,
    order: torch.Tensor | None,
    bias: torch.Tensor | None,
    counters: torch.Tensor,
) -> torch.Tensor:
    activations = "fp8" if fp8_prefill and len(x) > MAX_16_BIT_TOKENS else "16-bit"
    weight = PackedWeight(words, affine, bits, kind, gated, activations, fp8_scales)
    carried = x.dtype == CARRIER and fp8_prefill
    if (order is None and x.shape[1] != weight.k) or not (carried or x.dtype == affine.dtype):
        raise ValueError(
            f"A layer with {weight.k} inputs of {affine.dtype} got {x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return _gemm_like(x, words, affine, bits, kind, gated, fp8_prefill)
    x = dense(x)
    if carried and not weight.in_fp8:
        x = x.view(affine.dtype)
    if order is not None:
        x = gather(x, order)
    if weight.in_fp8 and not carried:
        x = launch.quantize_carried(x)
    bias = None if bias is None else dense(bias.to(affine.dtype))
    out = pick(PLANS[Shape.of(weight)], len(x))(x, weight, bias, counters)
    return out.view(CARRIER) if gated and fp8_prefill else out


def _gemm_like(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    weight, fp8_prefill = PackedWeight(*rest[:5]), rest[5]
    dtype = CARRIER if weight.gated and fp8_prefill else weight.affine.dtype
    return x.new_empty((x.shape[0], weight.result_n), dtype=dtype)


register(
    "wna16_gemm",
    "(Tensor x, Tensor words, Tensor affine, int bits, str kind, bool gated, bool fp8_prefill, "
    "Tensor? fp8_scales, Tensor? order, Tensor? bias, Tensor counters) -> Tensor",
    _gemm,
    _gemm_like,
)
