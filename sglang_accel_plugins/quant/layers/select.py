"""Which kind of layer serves a scheme."""

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.quant.layers.base import QuantizedLinear
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from sglang_accel_plugins.quant.layers.wna16 import Wna16Linear
from sglang_accel_plugins.quant.scheme import Scheme


def new_linear(layer: LinearLayer, scheme: Scheme, fp8_prefill: bool = False) -> QuantizedLinear:
    if scheme.activations == "16-bit" and scheme.block_rows == 1:
        return Wna16Linear(layer, scheme, fp8_prefill)
    return W8a8Linear(layer, scheme)
