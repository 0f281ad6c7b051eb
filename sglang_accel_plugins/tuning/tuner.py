"""Choose right kernels for one shape, by the heuristic or by timing, and validate plans for it."""

import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import Generic

from sglang_accel_plugins.errors import AccelError, explain
from sglang_accel_plugins.tuning.parallel import in_parallel
from sglang_accel_plugins.tuning.plans import Candidates, Kernel, Plan, pick, read_plan, spell
from sglang_accel_plugins.tuning.timing import GraphTimer

logger = logging.getLogger(__name__)

_ANY_M = 1 << 31


class NotAtThisSize(Exception):
    """A library has no kernel for this M, so the operator uses its fallback there."""


class Tuner(ABC, Generic[Kernel]):
    """A subclass has random activations for its shape, and the right result."""

    kinds: Sequence[type[Kernel]]
    """The kernel classes that a stored plan may name."""
    min_m = 1
    """Another plan serves fewer tokens."""

    def __init__(self, name: str, file: str, candidates: Candidates[Kernel]) -> None:
        """The shape's names in the report and in the cache."""
        self.name, self.file = name, file
        self.candidates = candidates
        self._failed: set[Kernel] = set()

    @abstractmethod
    def fits(self, kernel: Kernel, m: int) -> bool:
        """Whether it is safe to launch with up to `m` tokens."""

    @abstractmethod
    def is_right(self, kernel: Kernel, m: int) -> bool:
        """Run it once, and compare the result with the reference."""

    @abstractmethod
    def calls(self, kernel: Kernel, m: int) -> Sequence[Callable[[], object]]:
        """What to time: the GEMM by enough copies of the weight to outgrow the L2 cache."""

    @abstractmethod
    def adopt(self, plan: Plan[Kernel]) -> None:
        """Make it the plan that the operator uses."""

    @abstractmethod
    def compilations(self, kernel: Kernel) -> Mapping[Hashable, Callable[[], object]]:
        """What compiles the kernel, in any thread. Kernels that share a binary share its key."""

    def _compile(self, kernels: Iterable[Kernel]) -> None:
        """In parallel. A failure shows again when the kernel runs, and is reported then."""
        jobs = {key: job for kernel in kernels for key, job in self.compilations(kernel).items()}
        in_parallel(jobs.values())

    @functools.cached_property
    def _timer(self) -> GraphTimer:
        return GraphTimer()

    def times(self, kernels: Sequence[Kernel], m: int, rounds: int) -> dict[Kernel, list[float]]:
        samples = self._timer.in_turns([self.calls(kernel, m) for kernel in kernels], rounds)
        return dict(zip(kernels, samples, strict=True))

    def read(self, stored: object) -> Plan[Kernel]:
        """A stored plan whose kernels fit the shape. Raises `ValueError`."""
        plan = read_plan(stored, self.kinds)
        for m in (*plan, _ANY_M):
            if not self.fits(kernel := pick(plan, m), m):
                raise ValueError(f"{spell(kernel)!r} does not fit {self.name} at {m} tokens")
        return plan

    def validate(self, plan: Plan[Kernel]) -> bool:
        """Run the plan on both sides of each edge, which also compiles all that it can need.

        The candidates' edges count too, since kernels compile differently between those.
        """
        self._compile(plan.values())
        edges = {self.min_m - 1, *self.candidates, *plan}
        sizes = sorted({m for edge in edges for m in (edge, edge + 1)})
        return all(
            self.passes(pick(plan, m), m) is not False
            for m in sizes
            if self.min_m <= m <= max(edges)
        )

    def _fitting(self, m: int) -> Iterator[Kernel]:
        return (kernel for kernel in self.candidates[m] if self.fits(kernel, m))

    def _right(self, m: int, most: int | None = None) -> list[Kernel]:
        passing = (kernel for kernel in self._fitting(m) if self.passes(kernel, m))
        if not (right := list(itertools.islice(passing, most))):
            raise AccelError(
                f"No kernel multiplies {self.name} correctly at {m} tokens. "
                "The warnings above say why."
            )
        return right

    def guess(self) -> Plan[Kernel]:
        """The first right candidate of each range. Nothing is timed."""
        self._compile(k for m in self.candidates for k in itertools.islice(self._fitting(m), 1))
        runs = itertools.groupby(self.candidates, key=lambda m: self._right(m, 1)[0])
        return {max(edges): kernel for kernel, edges in runs}

    def tune(self) -> Plan[Kernel]:
        self._compile(kernel for m in self.candidates for kernel in self._fitting(m))
        plan = {}
        for m in self.candidates:
            first = self.times(self._right(m), m, 2)
            # Other work on the GPU only ever adds time, and must not knock a kernel out.
            final = self.times(sorted(first, key=lambda kernel: min(first[kernel]))[:3], m, 8)
            plan[m] = min(final, key=lambda kernel: median(final[kernel]))
        return plan

    def passes(self, kernel: Kernel, m: int) -> bool | None:
        """Whether the kernel is right, or None after `NotAtThisSize`. One failure bars it."""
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
