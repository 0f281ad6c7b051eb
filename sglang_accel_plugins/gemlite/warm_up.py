"""Plans for the plugin's weights."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from sglang_accel_plugins.gemlite.plans import CHOICES, shipped_plan
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.products import tuning
from sglang_accel_plugins.products.packed import Shape
from sglang_accel_plugins.products.packed_bench import PackedBench


def _bench(weight: PackedWeight) -> PackedBench:
    bench = PackedBench(weight, CHOICES)
    bench.shipped = shipped_plan(torch.cuda.get_device_name(), weight)
    return bench


def warm_up(weights: Sequence[PackedWeight]) -> dict[str, Any]:
    shapes = {Shape.of(weight): weight for weight in weights}
    benches = [functools.partial(_bench, weight) for weight in shapes.values()]
    return tuning.warm_up("gemlite", ("torch", "triton", "gemlite"), benches)
