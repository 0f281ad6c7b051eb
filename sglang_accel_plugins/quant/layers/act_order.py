"""GPTQ's act-order, which scatters each group's columns over the row.

Sorting the columns makes the groups whole again, and the operators gather the inputs to match. A
rank that holds only some columns has a piece of each group, and pads those to a size that the
kernels take.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from sglang_accel_plugins.kernels.layout import pad_last, round_up
from sglang_accel_plugins.kernels.wna16.reference import K_MULTIPLE
from sglang_accel_plugins.quant.matrix import QuantizedMatrix

PADDED = "act-order groups padded, since ranks share them"


class Room(NamedTuple):
    k: int
    group: int


def identity(g_idx: torch.Tensor | None) -> bytes | None:
    """Equal for equal orders."""
    return None if g_idx is None else hashlib.sha256(g_idx.numpy().tobytes()).digest()


def room(g_idxs: Iterable[torch.Tensor | None], inputs: int, group: int | None) -> Room | None:
    """For any rank's `inputs` columns of these matrices. None if they need no padding."""
    parts = (part for own in g_idxs if own is not None for part in torch.split(own, inputs))
    pieces = [part.bincount() for part in parts]
    usual = math.gcd((group or 0) & -(group or 0), round_up(inputs, K_MULTIPLE))
    if not any((counts % usual).any() for counts in pieces):
        return None
    most = max(inputs, *(int((counts + -counts % K_MULTIPLE).sum()) for counts in pieces))
    # In coarse steps, so that most layers share their shape, and so their plans.
    return Room(round_up(most, max(K_MULTIPLE, 1 << inputs.bit_length() >> 4)), K_MULTIPLE)


def cut(
    whole: QuantizedMatrix, rows: torch.Tensor, first: int, inputs: int, into: Room
) -> QuantizedMatrix:
    """A rank's part: `inputs` columns from `first` on, sorted by group. Padding weighs nothing."""
    assert whole.zeros is not None
    g_idx, device = whole.g_idx, whole.codes.device
    if g_idx is None:
        g_idx = torch.arange(whole.codes.shape[1], device=device) // whole.group
    groups, columns = g_idx[first : first + inputs].sort(stable=True)
    counts = groups.bincount(minlength=1)
    padding = -counts % into.group
    places = torch.arange(len(groups), device=device) + (padding.cumsum(0) - padding)[groups]
    sources = torch.repeat_interleave((counts + padding) // into.group)
    sources, rows = pad_last(sources, into.k // into.group), rows.to(device)

    scales, zeros = (each[rows][:, sources] for each in (whole.scales, whole.zeros))
    codes = zeros.repeat_interleave(into.group, 1)
    codes[:, places] = whole.codes[:, first + columns][rows]
    order = columns.new_zeros(into.k).index_copy_(0, places, columns)
    return QuantizedMatrix(codes, scales, into.group, zeros=zeros, order=order)
