"""A product's input in FP8, with a scale for each row, held in one tensor of the input's shape.

torch.compile traces one graph for all row counts, so a norm's result must have the same shape and
type whether or not it is quantized. The tensor is [rows, width] of CARRIER. Its bytes are all the
codes, then the scales in fp32. No model computes in that type, so nothing takes it for numbers.
"""

import torch

from sglang_accel_plugins.kernels.w8a8 import reference

CARRIER = torch.int16


def parts(carrier: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the codes and the scales. The width has to be a multiple of four."""
    data, count = carrier.view(-1).view(reference.FP8), carrier.numel()
    scales = data[count : count + 4 * len(carrier)].view(torch.float32)
    return data[:count].view(carrier.shape), scales


def values(carrier: torch.Tensor) -> torch.Tensor:
    """In fp32."""
    codes, scales = parts(carrier)
    return codes.float() * scales[:, None]


def rounded(x: torch.Tensor) -> torch.Tensor:
    """The reference: the `values` that quantizing [rows, width] has to give."""
    codes, scales = reference.quantize_rows(x)
    return codes.float() * scales[:, None]
