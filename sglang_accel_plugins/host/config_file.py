"""Read the YAML file of `--config`, with size limits. Our keys may have any case, - or _."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sglang_accel_plugins.core import manager
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.utils import reading

MAX_BYTES = 256 << 10
MAX_VALUES = 100_000
"""Counted with aliases expanded, since a few lines of them can expand to billions of values."""


def read(path: str) -> dict[str, Any]:
    import yaml  # It comes with SGLang.

    try:
        data = reading.read_bytes(Path(path), MAX_BYTES)
        _check(root := yaml.compose(data, yaml.SafeLoader))
        content = yaml.safe_load(data)
    except RecursionError:
        raise AccelError(f"Cannot read {path}: {reading.TOO_DEEP}.") from None
    except Exception as error:  # A bad tag, such as a bare !!int, can raise any exception.
        raise AccelError(f"Cannot read {path}: {' '.join(str(error).split())}.") from None
    if root is None or content is None:
        return {}
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise AccelError(f"{path} should have a line such as `tp-size: 2` for each flag.")

    # YAML keeps only the last of two equal keys, which would silently drop a plugin.
    written = [_as_ours(key.value) for key, _ in root.value]
    if twice := [key for key in written if key and written.count(key) > 1]:
        raise AccelError(f"{path} has {twice[0]} twice. Keep one: several plugins go in a list.")
    given = (item for item in content.items() if item[1] is not None or not _as_ours(item[0]))
    return {_as_ours(key) or key: value for key, value in given}


def _as_ours(key: str) -> str | None:
    """The key as its flag spells it, if it is one of ours."""
    name = key.lower().replace("-", "_")
    return name.replace("_", "-") if name in manager.installed().keywords else None


def _check(root: Any) -> None:
    count = 0

    def children(node: Any) -> Iterable[Any] | None:
        nonlocal count
        if node is None or node.id == "scalar":
            return None
        if (count := count + len(node.value)) > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values")
        return node.value if node.id == "sequence" else [n for pair in node.value for n in pair]

    reading.check_nesting(root, children)
