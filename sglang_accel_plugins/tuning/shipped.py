"""The plans that ship with the package. benchmarks/make_table.py makes them."""

import json
import re
from importlib import resources

from sglang_accel_plugins.ops.wna16 import Shape, Wna16Kernel
from sglang_accel_plugins.tuning.plans import Candidates, Plan, read_plan


def shipped_plan(
    gpu: str, shape: Shape, candidates: Candidates[Wna16Kernel]
) -> Plan[Wna16Kernel] | None:
    """The plan from the table whose name is a word of the GPU's name."""
    if shape.kind == "centered":  # That changes one constant in a kernel.
        shape = shape._replace(kind="plain")
    for word in re.findall(r"[a-z0-9]+", gpu.lower()):
        table = resources.files(__package__) / "tables" / f"{word}.json"
        if table.is_file():
            stored = json.loads(table.read_bytes())["plans"].get(str(shape))
            return read_plan(stored, candidates) if stored else None
    return None
