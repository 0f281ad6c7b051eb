"""Give every shape of a model a proven plan, before the server is ready."""

import functools
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from statistics import median
from typing import Any, Generic

import torch
from tqdm import tqdm

from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.tuning.cache import TuningCache
from sglang_accel_plugins.tuning.plans import Candidates, Kernel, Plan, read_plan, spell, write_plan
from sglang_accel_plugins.tuning.timing import GraphTimer
from sglang_accel_plugins.utils import environment
from sglang_accel_plugins.utils.versions import installed_versions

logger = logging.getLogger(__name__)

_PATIENCE = timedelta(hours=1)  # A rank that fails ends the whole engine anyway.


class NotAtThisSize(Exception):
    """A library has no kernel for these sizes, though it may have one for others."""


class Tuner(ABC, Generic[Kernel]):
    """Random input for the layers of one shape, and the right answer."""

    rows_elsewhere = 0
    """Up to so many rows, another plan serves."""

    def __init__(self, name: str, file: str, candidates: Candidates[Kernel]) -> None:
        self.name, self.file, self.candidates = name, file, candidates
        self.shipped: Plan[Kernel] | None = None
        """The plan to try if the cache has none."""
        self._failed: set[Kernel] = set()

    @abstractmethod
    def is_right(self, kernel: Kernel, m: int) -> bool:
        """Run it once."""

    @abstractmethod
    def calls(self, kernel: Kernel, m: int) -> Sequence[Callable[[], object]]:
        """What to time: the product by enough weights to outgrow the GPU's cache."""

    @abstractmethod
    def adopt(self, plan: Plan[Kernel]) -> None:
        """Make it the plan that serves."""

    def worth_trying(self, kernel: Kernel, m: int) -> bool:
        return True

    def validate(self, plan: Plan[Kernel]) -> bool:
        """Run the plan at both ends of each range, which compiles all that it can ever need."""
        ends = zip((self.rows_elsewhere, *plan), plan.items(), strict=False)
        tries = [(kernel, m) for below, (most, kernel) in ends for m in (below + 1, most)]
        return all(self.passes(*each) is not False for each in tries)

    def tune(self) -> Plan[Kernel]:
        timer = GraphTimer()

        def times(kernel: Kernel, m: int, repeats: int) -> list[float]:
            return timer.samples(self.calls(kernel, m), repeats)

        plan = {}
        for m, kernels in self.candidates.items():
            right = [k for k in kernels if self.worth_trying(k, m) and self.passes(k, m)]
            if not right:
                raise AccelError(
                    f"No kernel multiplies {self.name} correctly at {m} rows. "
                    "The warnings above say why."
                )
            # Other work on the GPU only ever adds time, and must not knock a kernel out.
            finalists = sorted(right, key=lambda kernel: min(times(kernel, m, 2)))[:3]
            plan[m] = min(finalists, key=lambda kernel: median(times(kernel, m, 9)))
        return plan

    def passes(self, kernel: Kernel, m: int) -> bool | None:
        """None after `NotAtThisSize`, where the product has a stand-in."""
        if kernel in self._failed:
            return False
        try:
            if self.is_right(kernel, m):
                return True
            fault = "its result differs from the reference"
        except NotAtThisSize:
            return None
        except Exception as error:  # Such as too little shared memory, or a changed compiler.
            fault = explain(error)
        self._failed.add(kernel)
        logger.warning("Not using %r for %s: %s", spell(kernel), self.name, fault)
        return False


def warm_up(
    plugin: str, libraries: Iterable[str], tuners: Sequence[Callable[[], Tuner[Any]]]
) -> dict[str, Any]:
    """Take each plan from the cache, else a shipped one, else tune. Returns keys for the report.

    All ranks use one plan for a shape. Benches are made one at a time, since each holds a large
    input.
    """
    gpu, versions = torch.cuda.get_device_name(), installed_versions(*libraries)
    cache = TuningCache(environment.cache_dir() / plugin, gpu, versions)
    plans, stored = {}, []
    for new_tuner in tqdm(tuners, desc="Preparing kernels", delay=2):
        tuner = new_tuner()
        key = f"{plugin}/{cache.folder.name}/{tuner.file}"
        chosen, is_own = _decided_once(key, functools.partial(_choose, tuner, cache))
        plan = read_plan(chosen["plan"], tuner.candidates)
        if not is_own and not tuner.validate(plan):
            raise AccelError(f"Another rank's kernels for {tuner.name} are wrong on this GPU.")
        if chosen["tuned"]:  # By every rank, since nodes may not share their cache.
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
    read = functools.partial(read_plan, candidates=tuner.candidates)
    plan = None if environment.retune() else cache.get(tuner.file, read) or tuner.shipped
    if plan is not None and tuner.validate(plan):
        return {"plan": write_plan(plan), "tuned": False}
    if not tuner.validate(plan := tuner.tune()):
        raise AccelError(f"The kernels for {tuner.name} are wrong at other row counts.")
    return {"plan": write_plan(plan), "tuned": True}


def _decided_once(key: str, decide: Callable[[], Any]) -> tuple[Any, bool]:
    """The answer of the first rank that gets here, and whether that was this one.

    Ranks with different plans would allocate differently, which NCCL's symmetric memory forbids.
    They talk through the store, so they need not have the same shapes.
    """
    if (world := torch.distributed.group.WORLD) is None:
        return decide(), True
    store, key = world.get_group_store(), f"sglang_accel/plans/{key}"
    if is_first := store.add(f"{key}/ranks", 1) == 1:
        store.set(key, json.dumps(decide()))
    store.wait([key], _PATIENCE)
    return json.loads(store.get(key)), is_first
