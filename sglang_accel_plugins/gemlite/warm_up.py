"""Give every shape of the model a proven plan, before the server is ready."""

from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from sglang_accel_plugins import AccelError, environment
from sglang_accel_plugins.gemlite.plans import Shape, write_plan
from sglang_accel_plugins.gemlite.product import PLANS
from sglang_accel_plugins.gemlite.store import Cache, shipped_plan
from sglang_accel_plugins.gemlite.tuning import Bench
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.versions import installed_versions


def warm_up(weights: Sequence[PackedWeight]) -> dict[str, Any]:
    """Take each plan from the cache, else from a shipped table, else by tuning. Report on it."""
    gpu = torch.cuda.get_device_name()
    cache = Cache(environment.cache_dir(), gpu, installed_versions("torch", "triton", "gemlite"))
    shapes = {Shape.of(weight): weight for weight in weights}
    tuned = []
    for shape, weight in tqdm(shapes.items(), desc="Preparing kernels", delay=2):
        bench = Bench(weight)
        plan = None if environment.retune() else cache.get(weight) or shipped_plan(gpu, weight)
        if plan is None or not bench.proves(plan):
            plan = bench.tune()
            if not bench.proves(plan):
                raise AccelError(f"The kernels tuned for {shape} are wrong at other row counts.")
            tuned.append(shape)
        PLANS[shape] = plan
    stored = [cache.put(shapes[shape], PLANS[shape]) for shape in tuned]
    torch.cuda.empty_cache()
    return {
        "shapes": len(shapes),
        "tuned": len(tuned),
        "stored": sum(stored),
        "cache": str(cache.folder),
        "kernels": {str(shape): write_plan(PLANS[shape]) for shape in shapes},
    }
