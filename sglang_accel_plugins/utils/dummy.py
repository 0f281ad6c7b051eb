"""Weights for `--load-format dummy`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def randomize(weight: torch.Tensor) -> torch.Tensor:
    """In place, with the values that the host gives its own layers, so that timings compare."""
    import torch

    return weight.uniform_(-1e-3, 1e-3, generator=torch.Generator(weight.device).manual_seed(0))
