"""A plan names one kernel for each range of row counts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

Kernel = TypeVar("Kernel")
"""A frozen dataclass of launch settings, with a `name`."""
Plan = dict[int, Kernel]
"""By the most rows that each kernel serves, ascending. The last serves all larger counts too."""
Candidates = Mapping[int, Sequence[Kernel]]
"""What a plan may name at each row count.

Stored plans are checked against these. Add kernels freely. Removing one, or changing the row
counts, needs a migration of users' caches.
"""


def pick(plan: Plan[Kernel], m: int) -> Kernel:
    for most, kernel in plan.items():
        if m <= most:
            return kernel
    return plan[max(plan)]


def spell(kernel: Any) -> str:
    """A kernel as it is stored: its name, then its settings."""
    return " ".join([kernel.name, *map(str, dataclasses.astuple(kernel))])


def write_plan(plan: Plan[Kernel]) -> dict[str, str]:
    return {str(m): spell(kernel) for m, kernel in plan.items()}


def read_plan(stored: object, candidates: Candidates[Kernel]) -> Plan[Kernel]:
    """The reverse of `write_plan`. Only a kernel that tuning could have chosen gets through."""
    if not isinstance(stored, dict):
        raise ValueError("it holds no plan")
    plan = {}
    for m, kernels in candidates.items():
        named = [kernel for kernel in kernels if spell(kernel) == stored.get(str(m))]
        if not named:
            raise ValueError(f"it names no usable kernel for {m} rows")
        plan[m] = named[0]
    return plan
