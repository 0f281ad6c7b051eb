"""Give every shape of the model a proven plan, before the server is ready."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from sglang_accel_plugins import AccelError, environment
from sglang_accel_plugins.kernels.fp8.inputs import MOST_EARLY_ROWS
from sglang_accel_plugins.modelopt_fp8.linear import Fp8Linear
from sglang_accel_plugins.modelopt_fp8.operators import PLANS
from sglang_accel_plugins.modelopt_fp8.plans import Shape, read_plan, write_plan
from sglang_accel_plugins.modelopt_fp8.tuning import Bench, prove_inputs, sample_call
from sglang_accel_plugins.tuning_cache import TuningCache
from sglang_accel_plugins.versions import installed_versions


def warm_up(linears: Sequence[Fp8Linear]) -> dict[str, Any]:
    """Take each plan from the cache, else by tuning. Report on it."""
    root, libraries = (
        environment.cache_dir() / "modelopt-fp8",
        installed_versions("torch", "triton"),
    )
    cache = TuningCache(root, torch.cuda.get_device_name(), libraries)
    shapes = defaultdict(list)
    for linear in linears:
        shapes[Shape.of(sample_call(linear, 1))].append(linear)
    stored = []
    for shape, alike in tqdm(shapes.items(), desc="Preparing kernels", delay=2):
        for rows in (MOST_EARLY_ROWS, MOST_EARLY_ROWS + 1):
            prove_inputs(max(alike, key=lambda linear: linear.follows_norm), rows)
        bench, read = Bench(alike), functools.partial(read_plan, shape=shape)
        plan = None if environment.retune() else cache.get(str(shape), read)
        if plan is None or not bench.proves(plan):
            plan = bench.tune()
            if not bench.proves(plan):
                raise AccelError(f"The kernels tuned for {shape} are wrong at other row counts.")
            stored.append(cache.put(str(shape), write_plan(plan)))
        PLANS[shape] = plan
        first = alike[0]
        splits = first.input_scale is not None and first.gated_scale is None and first.shards[1:]
        if splits and not bench.proves_shards(first.shards):
            raise AccelError(f"torch's FP8 product is wrong for the shards of {shape}.")
    torch.cuda.empty_cache()
    return {
        "shapes": len(shapes),
        "tuned": len(stored),
        "stored": sum(stored),
        "cache": str(cache.folder),
        "kernels": {str(shape): write_plan(PLANS[shape]) for shape in shapes},
    }
