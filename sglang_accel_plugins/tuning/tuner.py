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
from sglang_accel_plugins.tuning.plans import Choices, Kernel, Plan, read_plan, spell, write_plan
from sglang_accel_plugins.tuning.timing import GraphTimer
from sglang_accel_plugins.utils import environment
from sglang_accel_plugins.utils.versions import installed_versions

logger = logging.getLogger(__name__)

_PATIENCE = timedelta(hours=1)  # A rank that fails ends the whole engine anyway.


class NotAtThisSize(Exception):
    """A library has no kernel for these sizes, though it may have one for others."""


class Bench(ABC, Generic[Kernel]):
    """Random input for the layers of one shape, and the right answer."""

    rows_elsewhere = 0
    """Up to so many rows, another plan serves."""

    def __init__(self, name: str, file: str, choices: Choices[Kernel]) -> None:
        self.name, self.file, self.choices = name, file, choices
        self.shipped: Plan[Kernel] | None = None
        """The plan to try if the cache has none."""
        self._failed: set[Kernel] = set()

    @abstractmethod
    def is_right(self, kernel: Kernel, rows: int) -> bool:
        """Run it once."""

    @abstractmethod
    def calls(self, kernel: Kernel, rows: int) -> Sequence[Callable[[], object]]:
        """What to time: the product by enough weights to outgrow the GPU's cache."""

    @abstractmethod
    def adopt(self, plan: Plan[Kernel]) -> None:
        """Make it the plan that serves."""

    def worth_trying(self, kernel: Kernel, rows: int) -> bool:
        return True

    def proves(self, plan: Plan[Kernel]) -> bool:
        """Run the plan at both ends of each range, which compiles all that it can ever need."""
        ends = zip((self.rows_elsewhere, *plan), plan.items(), strict=False)
        tries = [(kernel, rows) for below, (most, kernel) in ends for rows in (below + 1, most)]
        return all(self.passes(*each) is not False for each in tries)

    def tune(self) -> Plan[Kernel]:
        timer = GraphTimer()

        def times(kernel: Kernel, rows: int, repeats: int) -> list[float]:
            return timer.samples(self.calls(kernel, rows), repeats)

        plan = {}
        for rows, kernels in self.choices.items():
            right = [k for k in kernels if self.worth_trying(k, rows) and self.passes(k, rows)]
            if not right:
                raise AccelError(
                    f"No kernel multiplies {self.name} correctly at {rows} rows. "
                    "The warnings above say why."
                )
            # Other work on the GPU only ever adds time, and must not knock a kernel out.
            finalists = sorted(right, key=lambda kernel: min(times(kernel, rows, 2)))[:3]
            plan[rows] = min(finalists, key=lambda kernel: median(times(kernel, rows, 9)))
        return plan

    def passes(self, kernel: Kernel, rows: int) -> bool | None:
        """None after `NotAtThisSize`, where the product has a stand-in."""
        if kernel in self._failed:
            return False
        try:
            if self.is_right(kernel, rows):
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
    plugin: str, libraries: Iterable[str], benches: Sequence[Callable[[], Bench[Any]]]
) -> dict[str, Any]:
    """Take each plan from the cache, else a shipped one, else tune. Returns keys for the report.

    All ranks use one plan for a shape. Benches are made one at a time, since each holds a large
    input.
    """
    gpu, versions = torch.cuda.get_device_name(), installed_versions(*libraries)
    cache = TuningCache(environment.cache_dir() / plugin, gpu, versions)
    plans, stored = {}, []
    for new_bench in tqdm(benches, desc="Preparing kernels", delay=2):
        bench = new_bench()
        key = f"{plugin}/{cache.folder.name}/{bench.file}"
        chosen, is_own = _decided_once(key, functools.partial(_choose, bench, cache))
        plan = read_plan(chosen["plan"], bench.choices)
        if not is_own and not bench.proves(plan):
            raise AccelError(f"Another rank's kernels for {bench.name} are wrong on this GPU.")
        if chosen["tuned"]:  # By every rank, since nodes may not share their cache.
            stored.append(cache.put(bench.file, chosen["plan"]))
        bench.adopt(plan)
        plans[bench.name] = plan
        del bench
    torch.cuda.empty_cache()
    return {
        "kernel": "+".join(sorted({k.name for plan in plans.values() for k in plan.values()})),
        "shapes": len(plans),
        "tuned": len(stored),
        "stored": sum(stored),
        "cache": str(cache.folder),
        "kernels": {name: write_plan(plan) for name, plan in plans.items()},
    }


def _choose(bench: Bench[Any], cache: TuningCache) -> dict[str, Any]:
    read = functools.partial(read_plan, choices=bench.choices)
    plan = None if environment.retune() else cache.get(bench.file, read) or bench.shipped
    if plan is not None and bench.proves(plan):
        return {"plan": write_plan(plan), "tuned": False}
    if not bench.proves(plan := bench.tune()):
        raise AccelError(f"The kernels for {bench.name} are wrong at other row counts.")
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
