"""The product by packed weights, as a torch operator.

The kernel is chosen inside the operator, so that torch.compile sees one graph for all row counts.
"""

from typing import ClassVar, NamedTuple, Protocol

import torch

from sglang_accel_plugins.kernels.fused import new_arrivals
from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.operators import register
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.kernels.unpack import scratch_bytes
from sglang_accel_plugins.products.plans import Plan, pick

__all__ = ["PLANS", "PackedKernel", "Shape", "new_arrivals", "scratch_bytes"]


class PackedKernel(Protocol):
    name: ClassVar[str]

    def fits(self, weight: PackedWeight, rows: int) -> bool: ...

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        arrivals: torch.Tensor,
    ) -> torch.Tensor: ...


class Shape(NamedTuple):
    """What a plan is made for."""

    width: int
    depth: int
    packing: int
    bits: int
    group: int
    kind: str

    @classmethod
    def of(cls, weight: PackedWeight) -> "Shape":
        sizes = (weight.width, weight.depth, weight.packing, weight.bits, weight.group)
        return cls(*sizes, weight.kind)

    def __str__(self) -> str:
        kind = "" if self.kind == "plain" else f"-{self.kind}"
        return f"{self.width}x{self.depth}-{self.packing}-{self.bits}-{self.group}{kind}"


PLANS: dict[Shape, Plan[PackedKernel]] = {}  # Filled in warm-up, and never after it.


def _product(
    x: torch.Tensor,
    words: torch.Tensor,
    affine: torch.Tensor,
    bits: int,
    kind: str,
    bias: torch.Tensor | None,
    arrivals: torch.Tensor,
) -> torch.Tensor:
    weight = PackedWeight(words, affine, bits, kind)
    if x.shape[1] != weight.depth or x.dtype != affine.dtype:
        raise ValueError(
            f"A layer with {weight.depth} inputs of {affine.dtype} got {x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return x.new_empty((0, weight.width))
    kernel = pick(PLANS[Shape.of(weight)], len(x))
    return kernel(dense(x), weight, None if bias is None else dense(bias.to(x.dtype)), arrivals)


def _result_like(x: torch.Tensor, words: torch.Tensor, *rest: object) -> torch.Tensor:
    return x.new_empty((x.shape[0], words.shape[1]))


register(
    "packed_product",
    "(Tensor x, Tensor words, Tensor affine, int bits, str kind, Tensor? bias, Tensor arrivals) "
    "-> Tensor",
    _product,
    _result_like,
)
