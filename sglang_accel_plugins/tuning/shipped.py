"""The plans that ship with the package. benchmarks/make_table.py makes them."""

import json
import re
from importlib import resources


def shipped_plan(gpu: str, shape: str) -> object | None:
    """The stored plan, from the table whose name is a word of the GPU's name."""
    for word in re.findall(r"[a-z0-9]+", gpu.lower()):
        table = resources.files(__package__) / "tables" / f"{word}.json"
        if table.is_file():
            plans: dict[str, object] = json.loads(table.read_bytes())["plans"]
            return plans.get(shape)
    return None
