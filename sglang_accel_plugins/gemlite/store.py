"""Plans on disk: the user's cache, and the tables that ship with the package."""

import json
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from sglang_accel_plugins.gemlite.plans import Plan, Shape, read_plan, write_plan
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.tuning_cache import TuningCache


class Cache:
    def __init__(self, root: Path, gpu: str, libraries: Mapping[str, str | None]) -> None:
        self._files = TuningCache(root / "gemlite", gpu, libraries)
        self.folder = self._files.folder

    def get(self, weight: PackedWeight) -> Plan | None:
        return self._files.get(_name(weight), lambda stored: read_plan(stored, weight))

    def put(self, weight: PackedWeight, plan: Plan) -> bool:
        return self._files.put(_name(weight), write_plan(plan))


def _name(weight: PackedWeight) -> str:
    return f"{Shape.of(weight)}-{str(weight.affine.dtype).removeprefix('torch.')}"


def shipped_plan(gpu: str, weight: PackedWeight) -> Plan | None:
    """The plan from the table whose name is a word of the GPU's name."""
    for word in re.findall(r"[a-z0-9]+", gpu.lower()):
        table = resources.files(__package__) / "tables" / f"{word}.json"
        if table.is_file():
            stored = json.loads(table.read_bytes())["plans"].get(str(Shape.of(weight)))
            return read_plan(stored, weight) if stored else None
    return None
