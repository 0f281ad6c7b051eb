"""Plans for the plugin's layers."""

from collections.abc import Sequence
from typing import Any

from sglang_accel_plugins.gemlite.library import candidates
from sglang_accel_plugins.products import packed_warm_up, tuning
from sglang_accel_plugins.products.packed_linear import PackedLinear


def warm_up(linears: Sequence[PackedLinear]) -> dict[str, Any]:
    benches = packed_warm_up.benches(linears, candidates)
    return tuning.warm_up("gemlite", ("torch", "triton", "gemlite"), benches)
