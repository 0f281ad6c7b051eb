"""Shrink the inputs that would take up a token's whole int8 range, as SmoothQuant does.

Their weights grow to make up for it, which costs the other weights of each row some precision. An
input counts by how far it stands out within a token, not by its size: in the few tokens that serve
as attention sinks, one input is a thousand times the rest, and yet the rest matter.
"""

import torch

from sglang_accel_plugins.quant.algorithms.weighted_fit import relative_sizes

_STRENGTH = 0.45
_MIN_WEIGHT_SIZE = 1 / 8
"""Beside the median column's. An update may bring larger weights."""
_ROWS = 1024


def measure(x: torch.Tensor, codes: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    """[2, K]: each input's largest ratio to its token's mean, and the norm of its codes."""
    peaks = relative_sizes(x).amax(0)
    if earlier is not None:
        return torch.stack([peaks.maximum(earlier[0]), earlier[1]])
    squares = torch.stack([rows.float().square().sum(0) for rows in torch.split(codes, _ROWS)])
    return torch.stack([peaks, squares.sum(0).sqrt()])


def factors(statistics: torch.Tensor) -> torch.Tensor:
    """What to multiply each input by, and divide its weights by. At most 1."""
    peaks, weights = (own / own[own > 0].median() for own in statistics)
    excess = peaks.clamp(min=1) ** _STRENGTH / weights.clamp(min=_MIN_WEIGHT_SIZE).sqrt()
    return torch.reciprocal(excess.nan_to_num(nan=1).clamp(min=1))
