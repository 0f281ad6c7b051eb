"""Make a function a torch operator, which torch.compile calls as it is and does not look into."""

from collections.abc import Callable
from typing import Any

import torch


def register(
    name: str,
    schema: str,
    run: Callable[..., Any],
    like: Callable[..., Any],
    devices: tuple[str, ...] = ("cuda",),
) -> None:
    """Defines `torch.ops.sglang_accel.<name>`. `like` makes an empty result of the right shape."""
    torch.library.define(f"sglang_accel::{name}", schema)
    torch.library.impl(f"sglang_accel::{name}", devices, run)
    torch.library.register_fake(f"sglang_accel::{name}", like)
