"""Let a kernel be set up while the one before it still runs, on GPUs that can."""

import functools
from typing import Any

import torch

MAX_PDL_TOKENS = 256


@functools.cache
def _is_hopper_or_later() -> bool:
    return torch.cuda.get_device_capability()[0] >= 9


def pdl_options(rows: int = 1) -> dict[str, Any]:
    """The launch options. They shorten decode steps, and prefill was slower with them."""
    early = rows <= MAX_PDL_TOKENS and _is_hopper_or_later()
    return {"PDL": early, "launch_pdl": early}
