"""The product as a torch operator, which picks its kernel by row count.

The choice is made inside the operator, so that torch.compile sees one graph for all row counts.
"""

import bisect

import torch

from sglang_accel_plugins.gemlite.plans import BUCKETS, Plan, Shape
from sglang_accel_plugins.kernels.fused import new_arrivals
from sglang_accel_plugins.kernels.layout import dense
from sglang_accel_plugins.kernels.operators import register
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.kernels.unpack import scratch_bytes

__all__ = ["PLANS", "new_arrivals", "scratch_bytes"]

PLANS: dict[Shape, Plan] = {}  # Filled in warm-up, and never after it.


def _product(
    x: torch.Tensor,
    words: torch.Tensor,
    affine: torch.Tensor,
    bits: int,
    bias: torch.Tensor | None,
    arrivals: torch.Tensor,
) -> torch.Tensor:
    weight = PackedWeight(words, affine, bits)
    if x.shape[1] != weight.depth or x.dtype != affine.dtype:
        raise ValueError(
            f"A layer with {weight.depth} inputs of {affine.dtype} got {x.shape[1]} of {x.dtype}."
        )
    if not len(x):
        return x.new_empty((0, weight.width))
    kernel = PLANS[Shape.of(weight)][bisect.bisect_left(BUCKETS, min(len(x), BUCKETS[-1]))]
    return kernel(dense(x), weight, None if bias is None else dense(bias.to(x.dtype)), arrivals)


def _result_like(x: torch.Tensor, words: torch.Tensor, *rest: object) -> torch.Tensor:
    return x.new_empty((x.shape[0], words.shape[1]))


register(
    "packed_product",
    "(Tensor x, Tensor words, Tensor affine, int bits, Tensor? bias, Tensor arrivals) -> Tensor",
    _product,
    _result_like,
)
