"""Exchange results and errors between ranks, even while one is stuck in a collective."""

import itertools
import json
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup

from sglang_accel_plugins import AccelError
from sglang_accel_plugins.errors import explain

# Other ranks may still be tuning for minutes. A rank that dies ends the whole engine anyway.
_TIMEOUT = timedelta(minutes=30)
TIMEOUT_AFTER_FAILURE = timedelta(seconds=60)


class Ranks:
    """Communicates through the process group's store, which a hung collective cannot block."""

    def __init__(self, group: ProcessGroup) -> None:
        self._store, self._rank, self._size = group.get_group_store(), group.rank(), group.size()
        run = self._store.add(f"sglang_accel/runs/{self._rank}", 1)
        self._rounds = (f"sglang_accel/{run}/{number}" for number in itertools.count())

    def exchange(self, value: Any, timeout: timedelta = _TIMEOUT) -> list[Any]:
        """All-gather a JSON-serializable value."""
        name = next(self._rounds)
        keys = [f"{name}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], json.dumps(value))
        self._store.wait(keys, timeout)
        return [json.loads(self._store.get(key)) for key in keys]

    def ask_each(self, work: Callable[[], str | None]) -> str | None:
        """Run `work`, which has no collectives. Returns the first rank's fault or exception."""
        try:
            fault = work()
        except Exception as error:
            fault = explain(error)
        return _first(self.exchange(fault))

    def attempt(self, what: str, work: Callable[[], str | None]) -> str | None:
        """Like `ask_each`, for `work` that has collectives.

        If only some ranks raise, or they raise at different lines, their collectives no longer
        match. This then raises `AccelError`, which ends the engine.
        """
        lines = None
        try:
            fault = work()
        except Exception as error:
            fault = explain(error)
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__)]
        fix = "Choose another --te-backend, or start without te-overlap."
        try:
            outcomes = self.exchange((fault, lines), TIMEOUT_AFTER_FAILURE if lines else _TIMEOUT)
        except RuntimeError as error:
            cause = f"failed on rank {self._rank} ({fault})" if lines else "never ended"
            raise AccelError(f"{what} {cause}, and the other ranks do not answer. {fix}") from error
        faults, all_lines = zip(*outcomes, strict=True)
        if any(other != all_lines[0] for other in all_lines):
            raise AccelError(f"{what} failed on only some ranks: {_first(list(faults))}. {fix}")
        return _first(list(faults))


def _first(faults: list[str | None]) -> str | None:
    if all(fault == faults[0] for fault in faults):
        return faults[0]
    return next(f"{fault} (rank {rank})" for rank, fault in enumerate(faults) if fault)
