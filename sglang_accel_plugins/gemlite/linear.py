"""A linear layer in one of the plugin's schemes."""

import torch

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.gemlite.quantize import quantize_into
from sglang_accel_plugins.gemlite.scheme import Scheme
from sglang_accel_plugins.products.packed_linear import PackedLinear


class GemliteLinear(PackedLinear):
    def __init__(self, layer: LinearLayer, scheme: Scheme) -> None:
        super().__init__(layer, scheme.bits, scheme.group, packing=scheme.packing)

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        quantize_into(self.weight, first_output, weight)
        self.reset_arrivals()
