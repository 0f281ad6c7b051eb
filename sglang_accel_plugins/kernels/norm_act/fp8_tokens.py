"""FP8 activations with a scale for each token, carried in one tensor of the 16-bit input's shape.

torch.compile traces one graph for all token counts, so a norm's result must have the same shape and
type whether or not it is quantized. The tensor is [tokens, width] of CARRIER. Its bytes are all the
codes, then the scales in fp32. No model computes in that type, so nothing takes it for numbers.
"""

import torch

from sglang_accel_plugins.kernels.norm_act import reference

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


def rows(tokens: torch.Tensor, some: slice) -> torch.Tensor:
    """Of a carrier, or of any other tensor."""
    out = tokens[some]
    if tokens.dtype == CARRIER:
        out = torch.empty_like(out)
        for place, given in zip(parts(out), parts(tokens), strict=True):
            place.copy_(given[some])
    return out


def rounded(x: torch.Tensor) -> torch.Tensor:
    """The reference: the `values` that quantizing [tokens, width] has to give."""
    codes, scales = reference.quantize_per_token(x)
    return codes.float() * scales[:, None]
