"""Round each group of a weight onto evenly spaced values."""

import torch

from sglang_accel_plugins.quant.matrix import CODE_TYPES, QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme


def code_range(scheme: Scheme) -> tuple[int, int]:
    lowest = -(1 << scheme.bits - 1) if scheme.codes == "int" else 0
    return lowest, lowest + (1 << scheme.bits) - 1


def as_stored(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounded to `dtype`, and above zero."""
    limits = torch.finfo(dtype)
    least = max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny)
    return scales.clamp(min=least).to(dtype).float()


def round_onto(
    weight: torch.Tensor, scales: torch.Tensor, bottoms: torch.Tensor, scheme: Scheme
) -> QuantizedMatrix:
    """`bottoms` are the values of the lowest code. Codes suit the offsets as they are stored."""
    lowest, highest = code_range(scheme)
    offsets = (bottoms - lowest * scales).to(weight.dtype).float()
    groups = weight.reshape(*scales.shape, -1)
    steps = (groups - offsets[..., None]).div_(scales[..., None]).round_().clamp_(lowest, highest)
    codes = steps.flatten(1).to(CODE_TYPES[scheme.codes])
    return QuantizedMatrix(codes, scales, groups.shape[2], offsets)


def round_plainly(weight: torch.Tensor, scheme: Scheme, group: int) -> QuantizedMatrix:
    """From each group's least weight to its largest."""
    low, high = (end.float() for end in weight.reshape(len(weight), -1, group).aminmax(dim=2))
    scales = as_stored((high - low) / ((1 << scheme.bits) - 1), weight.dtype)
    return round_onto(weight, scales, low, scheme)
