"""The check that weights hold no NaN and no infinity."""

import math

import torch

from sglang_accel_plugins.errors import AccelError


def is_finite(values: torch.Tensor) -> bool:
    """By reductions, since a mask for an embedding would take gigabytes."""
    if not (values.numel() and values.is_floating_point()):
        return True
    if values.dtype == torch.float8_e4m3fn:  # It has no infinity, and two codes for NaN.
        return bool(values.view(torch.int8).max() < 0x7F and values.view(torch.uint8).max() < 0xFF)
    ends = (values if values.itemsize > 1 else values.float()).aminmax()
    return all(math.isfinite(end.item()) for end in ends)


def check_finite(name: str, values: torch.Tensor, origin: object) -> None:
    """`name` is the model's name for the values, and `origin` spells the checkpoint's."""
    if not is_finite(values):
        source = f" They come from {origin}." if origin and str(origin) != name else ""
        raise AccelError(f"{name} holds NaN or infinite values as {values.dtype}.{source}")
