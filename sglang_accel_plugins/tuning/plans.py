"""A plan names one kernel for each range of token counts."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

Kernel = TypeVar("Kernel")
"""A frozen dataclass of integer launch settings, with a `name`. Stored plans hold that name and the
settings in order, so changing either needs a migration."""
Plan = dict[int, Kernel]
"""By the largest M that each kernel serves, ascending. The last serves any larger M too."""
Candidates = Mapping[int, Sequence[Kernel]]
"""What may serve each range, with the heuristic's choice first. Stored plans need not be here."""

_NUMBER = re.compile(r"[1-9][0-9]{0,3}")


def pick(plan: Plan[Kernel], m: int) -> Kernel:
    for max_m, kernel in plan.items():
        if m <= max_m:
            return kernel
    return plan[max(plan)]


def spell(kernel: Any) -> str:
    """A kernel as it is stored: its name, then its settings."""
    return " ".join([kernel.name, *map(str, dataclasses.astuple(kernel))])


def write_plan(plan: Plan[Kernel]) -> dict[str, str]:
    return {str(max_m): spell(kernel) for max_m, kernel in plan.items()}


def read_plan(stored: object, kinds: Iterable[Any]) -> Plan[Any]:
    """The reverse of `write_plan`, for kernels of these classes. Raises `ValueError`."""
    if not isinstance(stored, dict) or not stored:
        raise ValueError("it holds no plan")
    by_name, plan = {kind.name: kind for kind in kinds}, {}
    for max_m, text in stored.items():
        name, *settings = str(text).split(" ")
        if not (
            name in by_name
            and len(settings) == len(dataclasses.fields(by_name[name]))
            and all(map(_NUMBER.fullmatch, (max_m, *settings)))
        ):
            raise ValueError(f"it names no known kernel for {max_m!r} tokens")
        plan[int(max_m)] = by_name[name](*map(int, settings))
    return dict(sorted(plan.items()))
