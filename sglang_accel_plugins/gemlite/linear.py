"""A linear layer in one of the plugin's schemes."""

import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.scheme import Scheme
from sglang_accel_plugins.kernels.layout import padded_slabs
from sglang_accel_plugins.quant.algorithms.hqq import quantize
from sglang_accel_plugins.quant.layers.wna16 import PackedLinear

_SLAB = 1 << 24  # The solver holds about eight fp32 copies of what it is given.


class GemliteLinear(PackedLinear):
    def __init__(self, layer: LinearLayer, scheme: Scheme, fp8_prefill: bool = False) -> None:
        super().__init__(layer, scheme.bits, scheme.group, scheme.packing, fp8_prefill=fp8_prefill)

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        own = self.weight
        for slab in padded_slabs(weight, own.k, max(1, _SLAB // own.k)):
            self.store_packed(first_output, *quantize(slab, own.bits, own.group))
            first_output += len(slab)
