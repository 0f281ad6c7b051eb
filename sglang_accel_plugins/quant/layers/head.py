"""A model's head in 8 bits."""

import torch

from sglang_accel_plugins import HeadLayer
from sglang_accel_plugins.kernels.layout import pad_last
from sglang_accel_plugins.quant.algorithms import grid
from sglang_accel_plugins.quant.layers.wna16 import Wna16Linear
from sglang_accel_plugins.quant.scheme import Scheme

_SCHEME = Scheme("uint8-128", "uint", 8, 128)
"""One scale for each row would save 3% of the bytes, and cost up to four times the KL."""


class QuantizedHead(Wna16Linear):
    """Plain rounding is exact enough, and needs no library."""

    def __init__(self, layer: HeadLayer) -> None:
        super().__init__(layer, _SCHEME)

    def load(self, first_output: int, weight: torch.Tensor) -> None:
        self.store(first_output, grid.round_plainly(pad_last(weight, self.k), _SCHEME, self.group))
