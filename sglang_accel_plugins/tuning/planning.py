"""Give every shape of a model a validated plan, before the server is ready."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from tqdm import tqdm

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.plans import write_plan
from sglang_accel_plugins.tuning.tuner import Tuner
from sglang_accel_plugins.utils import environment
from sglang_accel_plugins.utils.versions import installed_versions

_TIMEOUT = timedelta(hours=1)  # A rank that fails ends the whole engine anyway.


def make_plans(
    plugin: str, libraries: Iterable[str], tuners: Sequence[Callable[[], Tuner[Any]]]
) -> dict[str, Any]:
    """Take each plan from the cache, else the heuristic, or tune if asked. Returns report keys.

    Tuners are made one at a time, since each holds large tensors.
    """
    gpu, versions = torch.cuda.get_device_name(), installed_versions(*libraries)
    cache = TuningCache(environment.cache_dir() / plugin, gpu, versions)
    plans, stored = {}, []
    for new_tuner in tqdm(tuners, desc="Preparing kernels", delay=2):
        tuner = new_tuner()
        key = f"{plugin}/{cache.folder.name}/{tuner.file}"
        chosen, is_own = _decided_once(key, functools.partial(_choose, tuner, cache))
        plan = tuner.read(chosen["plan"])
        if not is_own and not tuner.validate(plan):
            raise AccelError(f"Another rank's kernels for {tuner.name} are wrong on this GPU.")
        if chosen["tuned"]:  # Every rank stores it, since nodes may not share their cache.
            stored.append(cache.put(tuner.file, chosen["plan"]))
        tuner.adopt(plan)
        plans[tuner.name] = plan
        del tuner
    torch.cuda.empty_cache()
    return {
        "kernel": "+".join(sorted({k.name for plan in plans.values() for k in plan.values()})),
        "shapes": len(plans),
        "tuned": len(stored),
        "stored": sum(stored),
        "cache": str(cache.folder),
        "kernels": {name: write_plan(plan) for name, plan in plans.items()},
    }


def _choose(tuner: Tuner[Any], cache: TuningCache) -> dict[str, Any]:
    plan = None if environment.retune() else cache.get(tuner.file, tuner.read)
    if plan and tuner.validate(plan):
        return {"plan": write_plan(plan), "tuned": False}
    tunes = environment.tune()
    if not tuner.validate(plan := tuner.tune() if tunes else tuner.guess()):
        raise AccelError(f"The kernels for {tuner.name} are wrong at other token counts.")
    return {"plan": write_plan(plan), "tuned": tunes}


def _decided_once(key: str, decide: Callable[[], Any]) -> tuple[Any, bool]:
    """The answer of the first rank that gets here, and whether that was this one.

    Ranks with different plans would allocate differently, which NCCL's symmetric memory forbids.
    They talk through the process group's store, so they need not have the same shapes.
    """
    if (world := torch.distributed.group.WORLD) is None:
        return decide(), True
    store, key = world.get_group_store(), f"sglang_accel/plans/{key}"
    if is_first := store.add(f"{key}/ranks", 1) == 1:
        store.set(key, json.dumps(decide()))
    store.wait([key], _TIMEOUT)
    return json.loads(store.get(key)), is_first
