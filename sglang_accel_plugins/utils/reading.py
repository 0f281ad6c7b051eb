"""The limits on files that users give us. Each is checked before the content is used."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

DEEPEST = 32
"""How far lists and objects may nest."""
TOO_DEEP = f"it nests deeper than {DEEPEST} levels"


def read_bytes(path: Path, largest: int) -> bytes:
    """Raises `ValueError` past `largest` bytes. A pipe has no size, so it is read up to there."""
    if path.stat().st_size <= largest:
        with path.open("rb") as file:
            if len(data := file.read(largest + 1)) <= largest:
                return data
    size = f"{largest >> 20} MiB" if largest >> 20 else f"{largest >> 10} KiB"
    raise ValueError(f"it is larger than {size}")


def parse_json(data: str | bytes) -> Any:
    try:
        content = json.loads(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_nesting(content, _values_in)
    return content


def check_nesting(root: Any, inside: Callable[[Any], Iterable[Any] | None]) -> None:
    """`inside` gives what a list or an object holds, and None for any other value."""
    level = [root]
    for _ in range(DEEPEST):
        level = [value for item in level for value in inside(item) or ()]
    if any(inside(item) is not None for item in level):
        raise ValueError(TOO_DEEP)


def _values_in(value: Any) -> Iterable[Any] | None:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else None
