"""Read users' files, with limits on size and nesting."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

MAX_DEPTH = 32
TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Raises `ValueError` above `max_bytes`, also for a pipe, whose size is not known ahead."""
    if path.stat().st_size <= max_bytes:
        with path.open("rb") as file:
            if len(data := file.read(max_bytes + 1)) <= max_bytes:
                return data
    size = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
    raise ValueError(f"it is larger than {size}")


def parse_json(data: str | bytes) -> Any:
    try:
        content = json.loads(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_nesting(content, _values_in)
    return content


def check_nesting(root: Any, children: Callable[[Any], Iterable[Any] | None]) -> None:
    """`children` returns the values in a list or an object, and None for a scalar."""
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [value for item in level for value in children(item) or ()]
    if any(children(item) is not None for item in level):
        raise ValueError(TOO_DEEP)


def _values_in(value: Any) -> Iterable[Any] | None:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else None
