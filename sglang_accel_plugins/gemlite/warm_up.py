"""Plans for the plugin's layers."""

from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.kernels.wna16.gemlite import gemlite_candidates
from sglang_accel_plugins.quant.layers import warm_up as packed_warm_up
from sglang_accel_plugins.quant.layers.wna16 import PackedLinear
from sglang_accel_plugins.tuning import tuner


def warm_up(linears: Sequence[PackedLinear]) -> dict[str, Any]:
    tuners = packed_warm_up.tuners(linears, gemlite_candidates)
    return tuner.warm_up("gemlite", ("torch", "triton", "gemlite"), tuners)
