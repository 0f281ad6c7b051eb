"""Which kind of layer serves a scheme."""

from sglang_accel_plugins import LinearLayer
from sglang_accel_plugins.quant.layers.act_order import Room
from sglang_accel_plugins.quant.layers.base import QuantizedLinear
from sglang_accel_plugins.quant.layers.w8a8 import W8a8Linear
from sglang_accel_plugins.quant.layers.wna16 import Wna16Linear
from sglang_accel_plugins.quant.scheme import Scheme


def new_linear(
    layer: LinearLayer,
    scheme: Scheme,
    fp8_prefill: bool = False,
    calibrates: bool = False,
    room: Room | None = None,
) -> QuantizedLinear:
    linear: QuantizedLinear
    if scheme.smooths and not calibrates:
        linear = Wna16Linear(layer, scheme)
        linear.add_note("16-bit inputs, since it is not calibrated")
    elif scheme.activations == "16-bit" and scheme.block_rows == 1:
        linear = Wna16Linear(layer, scheme, fp8_prefill, room)
    else:
        linear = W8a8Linear(layer, scheme)
    linear.awaits_statistics = calibrates
    return linear
