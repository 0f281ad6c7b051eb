"""The kernels that tuning may choose, and the plans that ship with the package."""

import json
import re
from importlib import resources

from sglang_accel_plugins.gemlite.library import GemliteGemm, GemliteGemv
from sglang_accel_plugins.kernels.fused import Fused
from sglang_accel_plugins.kernels.packed import PackedWeight
from sglang_accel_plugins.products.packed import PackedKernel, Shape
from sglang_accel_plugins.products.packed_bench import fitting
from sglang_accel_plugins.products.packed_choices import UNPACK, fused_kernels
from sglang_accel_plugins.products.plans import Plan, read_plan


def _kernels(rows: int) -> list[PackedKernel]:
    kernels = fused_kernels(rows, Fused)
    if rows == 1:
        kernels += [GemliteGemv(128, 16, 1), GemliteGemv(256, 32, 2)]
    elif rows <= 64:
        kernels.append(GemliteGemm(max(rows, 16), 64, 64, 8))
    return kernels + UNPACK


CHOICES = {rows: _kernels(rows) for rows in (1, 8, 16, 32, 64, 128, 192, 256, 512)} | {1024: UNPACK}


def shipped_plan(gpu: str, weight: PackedWeight) -> Plan[PackedKernel] | None:
    """The plan from the table whose name is a word of the GPU's name."""
    for word in re.findall(r"[a-z0-9]+", gpu.lower()):
        table = resources.files(__package__) / "tables" / f"{word}.json"
        if table.is_file():
            stored = json.loads(table.read_bytes())["plans"].get(str(Shape.of(weight)))
            return read_plan(stored, fitting(CHOICES, weight)) if stored else None
    return None
