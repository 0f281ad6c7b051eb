"""Plans on disk: the user's cache, and the tables that ship with the package.

The cache has one file for each shape, which is replaced whole. So ranks need no lock.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from sglang_accel_plugins.files import write_json
from sglang_accel_plugins.gemlite.plans import Plan, Shape, read_plan, write_plan
from sglang_accel_plugins.kernels.packed import PackedWeight

logger = logging.getLogger(__name__)

FORMAT = 1
_LARGEST_FILE = 1 << 16


class Cache:
    """The plans that were measured on one kind of GPU with one set of library versions."""

    def __init__(self, root: Path, gpu: str, libraries: Mapping[str, str | None]) -> None:
        self._key = {"format": FORMAT, "gpu": gpu, "libraries": dict(libraries)}
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()
        self.folder = root / "gemlite" / f"{re.sub(r'[^A-Za-z0-9]+', '-', gpu)}-{digest[:12]}"

    def _entry(self, weight: PackedWeight) -> tuple[Path, dict[str, Any]]:
        shape = f"{Shape.of(weight)}-{str(weight.affine.dtype).removeprefix('torch.')}"
        return self.folder / f"{shape}.json", self._key | {"shape": shape}

    def get(self, weight: PackedWeight) -> Plan | None:
        path, key = self._entry(weight)
        try:
            with path.open("rb") as file:
                content = json.loads(file.read(_LARGEST_FILE))
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
            for name, value in key.items():
                if content.get(name) != value:
                    raise ValueError(f"its {name!r} is not {value!r}")
            return read_plan(content.get("plan"), weight)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            logger.warning("Ignoring the tuning result in %s: %s", path, error)
            return None

    def put(self, weight: PackedWeight, plan: Plan) -> bool:
        """Store a plan, and say whether that worked."""
        path, key = self._entry(weight)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(path, key | {"plan": write_plan(plan)})
        except OSError as error:
            logger.warning("Cannot store %s, so the next start tunes again: %s", path, error)
            return False
        return True


def shipped_plan(gpu: str, weight: PackedWeight) -> Plan | None:
    """The plan from the table whose name is a word of the GPU's name."""
    for word in re.findall(r"[a-z0-9]+", gpu.lower()):
        table = resources.files(__package__) / "tables" / f"{word}.json"
        if table.is_file():
            stored = json.loads(table.read_bytes())["plans"].get(str(Shape.of(weight)))
            return read_plan(stored, weight) if stored else None
    return None
