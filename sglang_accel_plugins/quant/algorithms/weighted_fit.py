"""Fit each group's scale and offset by least squares, weighted by each input's importance.

A few inputs of a language model are thousands of times as large as the rest. With a fractional
offset, a group's grid can pass right through the weights that those inputs meet.
"""

import functools

import torch

from sglang_accel_plugins.quant.algorithms import grid
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

_FLOOR = 0.1
"""The importance of an input that the text never excited, beside the median one's."""
_STARTS, _REFINEMENTS = 12, 2
_MAX_CLIPPED, _ROOM = 1.5, 0.5
"""What a start may cut off either end of a group's range, or add to it, in steps of the grid."""
_GOLDEN = (5**0.5 - 1) / 2


def relative_sizes(x: torch.Tensor) -> torch.Tensor:
    """Of each input, beside the mean of its token."""
    sizes = x.float().abs()
    return sizes / sizes.mean(1, keepdim=True).clamp(min=torch.finfo(sizes.dtype).tiny)


def squares(x: torch.Tensor) -> torch.Tensor:
    """[2, tokens, K]: each input's square, and the same with all tokens brought to one mean size.

    The second protects the few tokens that serve as attention sinks. Most of their inputs are tiny
    and yet matter, so the weights that meet their one large input have to be all the more exact.
    """
    return torch.stack([x.float(), relative_sizes(x)]).square_()


def measure(x: torch.Tensor) -> torch.Tensor:
    return squares(x).sum(1)


def importance_of(statistics: torch.Tensor) -> torch.Tensor:
    """From the sum of `measure` over a text."""
    medians = statistics.masked_fill(statistics == 0, torch.nan).nanmedian(-1, keepdim=True).values
    return (statistics / medians.nan_to_num(nan=1)).mean(-2) + _FLOOR


def fit(
    weight: torch.Tensor, importance: torch.Tensor, scheme: Scheme, group: int
) -> QuantizedMatrix:
    top = (1 << scheme.bits) - 1
    # Rows come last, so that the weighted sums of all groups are one batched GEMM.
    values = weight.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    values, shares = values.view(-1, group, len(weight)), importance.view(-1, 1, group)
    shares = shares / shares.sum(2, keepdim=True)
    # Values and codes count from the most important weight, so that their sums do not cancel in
    # fp32. Their unit is plain rounding's step, so that nothing depends on their magnitude.
    anchor = values.take_along_dim(shares.argmax(2, keepdim=True), 1)
    values -= anchor
    low = values.amin(1, keepdim=True)
    unit = ((values.amax(1, keepdim=True) - low) / top).clamp(min=torch.finfo(values.dtype).tiny)
    values /= unit
    low, mean = low / unit, shares @ values
    codes, scratch = torch.empty_like(values), torch.empty_like(values)

    def regress(first: torch.Tensor, step: torch.Tensor | float, leeway: float) -> torch.Tensor:
        """Round `codes`, and fit a line: its slope, the mean step from `first`, and its error.

        The grid's ends move by at most `leeway` steps, so that no unimportant weight is given up.
        """
        codes.round_().clamp_(first, first + top)
        mean_code = shares @ codes
        variance = shares @ torch.mul(codes, codes, out=scratch) - mean_code**2
        covariance = shares @ torch.mul(codes, values, out=scratch) - mean_code * mean
        change = torch.where(variance > 0, covariance / variance - step, 0)
        slope = step + change.clamp(-leeway / top, leeway / top)
        return torch.stack([slope, mean_code - first, slope * (slope * variance - 2 * covariance)])

    def start(below: float, above: float) -> torch.Tensor:
        step = 1 - (below + above) / top
        torch.div(values, step, out=codes)
        return regress(((low + below) / step).round().clamp(-top, 0), step, leeway=1)

    best = functools.reduce(_better, (start(*clipped) for clipped in _clippings()))
    for _ in range(_REFINEMENTS):
        slope, mean_step, _ = best
        bottom = mean / slope - mean_step
        torch.addcdiv(bottom.round() - bottom, values, slope, out=codes)
        best = _better(best, regress(bottom.round(), slope, leeway=0.25))

    scales = grid.as_stored(best[0] * unit, weight.dtype)
    bottoms = anchor + mean * unit - best[1] * scales
    return grid.round_onto(weight, scales[:, 0].T, bottoms[:, 0].T, scheme)


def _better(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return torch.where(other[2] < one[2], other, one)


def _clippings() -> list[tuple[float, float]]:
    """For the low end and the high one, in a Fibonacci lattice. Below zero, a start leaves room."""
    span, count = _MAX_CLIPPED + _ROOM, _STARTS - 1
    lattice = [((at + 0.5) / count, (at + 0.5) * _GOLDEN % 1) for at in range(count)]
    return [(0, 0), *((low * span - _ROOM, high * span - _ROOM) for low, high in lattice)]
