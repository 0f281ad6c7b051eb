"""Give every shape of a model a validated plan, before the server is ready."""

import functools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from tqdm import tqdm

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.plans import Plan, write_plan
from sglang_accel_plugins.tuning.shipped import shipped_plan
from sglang_accel_plugins.tuning.tuner import Tuner
from sglang_accel_plugins.utils import environment
from sglang_accel_plugins.utils.versions import installed_versions

logger = logging.getLogger(__name__)

_TIMEOUT = timedelta(hours=1)  # A rank that fails ends the whole engine anyway.


def make_plans(
    plugin: str, libraries: Iterable[str], tuners: Sequence[Callable[[], Tuner[Any]]]
) -> dict[str, Any]:
    """Take each plan from the cache, else a shipped table, else tune. Returns keys for the report.

    Tuners are made one at a time, since each holds large tensors.
    """
    gpu, versions = torch.cuda.get_device_name(), installed_versions(*libraries)
    cache = TuningCache(environment.cache_dir() / plugin, gpu, versions)
    plans, stored = {}, []
    for new_tuner in tqdm(tuners, desc="Preparing kernels", delay=2):
        tuner = new_tuner()
        key = f"{plugin}/{cache.folder.name}/{tuner.file}"
        chosen, is_own = _decided_once(key, functools.partial(_choose, tuner, cache, gpu))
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


def _choose(tuner: Tuner[Any], cache: TuningCache, gpu: str) -> dict[str, Any]:
    for plan in () if environment.retune() else _stored_plans(tuner, cache, gpu):
        if tuner.validate(plan):
            return {"plan": write_plan(plan), "tuned": False}
    if not tuner.validate(plan := tuner.tune()):
        raise AccelError(f"The kernels for {tuner.name} are wrong at other token counts.")
    return {"plan": write_plan(plan), "tuned": True}


def _stored_plans(tuner: Tuner[Any], cache: TuningCache, gpu: str) -> Iterator[Plan[Any]]:
    if plan := cache.get(tuner.file, tuner.read):
        yield plan
    if shipped := shipped_plan(gpu, tuner.table_key):
        try:
            yield tuner.read(shipped)
        except ValueError as error:
            logger.warning("Ignoring the shipped plan for %s: %s", tuner.name, error)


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
