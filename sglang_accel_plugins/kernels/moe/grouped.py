"""Launch the kernels of a layer of experts. Tensors have to be dense, with at least one token."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from sglang_accel_plugins.kernels.layout import round_up
from sglang_accel_plugins.kernels.moe.fp8_operands import BLOCK_K, quantize_kernel
from sglang_accel_plugins.kernels.moe.grouped_kernel import grouped_kernel
from sglang_accel_plugins.kernels.moe.reference import Projection
from sglang_accel_plugins.kernels.moe.slot_kernels import sort_kernel, sum_kernel
from sglang_accel_plugins.kernels.moe.tiles import Tile
from sglang_accel_plugins.kernels.norm_act.launch import whole_rows
from sglang_accel_plugins.kernels.norm_act.reference import FP8
from sglang_accel_plugins.kernels.pdl import pdl_options
from sglang_accel_plugins.kernels.wna16.gather import gather

_ENOUGH_PROGRAMS, _MIN_SPLIT = 256, 1024


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    experts: int
    top_k: int
    slots_in_row: int
    n: int
    k: int
    """Of one of the `split_k` parts, as is `groups`."""
    split_k: int
    bits: int
    kind: str
    group: int
    groups: int
    biases: int
    scale: float
    function: str | None = None
    is_gated: bool = False
    alpha: float | None = None
    limit: float | None = None

    @classmethod
    def of(cls, projection: Projection, top_k: int, split_k: int) -> "Shape":
        weight, bias, _, scale, activation = projection
        slots_in_row = top_k if activation and weight.order is None else 1
        sizes = (len(weight.words), top_k, slots_in_row, weight.n)
        k = weight.k // split_k
        codes = (weight.bits, weight.kind, weight.kernel_group, k // weight.group)
        rest: Any = (0 if bias is None else bias.shape[1], scale, *(activation or ()))
        return cls(*sizes, k, split_k, *codes, *rest)


@functools.cache
def _constants(fields: Any) -> Any:
    return fields._make(map(tl.constexpr, fields))


class Groups(NamedTuple):
    """The slots in tiles, each of one expert."""

    ids: torch.Tensor
    experts: torch.Tensor
    slots: torch.Tensor | None
    """None if each slot is a tile."""


def unsorted(ids: torch.Tensor) -> Groups:
    return Groups(ids, ids.view(-1), None)


def sort(ids: torch.Tensor, experts: int, block_m: int) -> Groups:
    tiles = ids.numel() // block_m + experts
    groups = Groups(ids, ids.new_empty(tiles), ids.new_empty(tiles * block_m))
    rows, warps = (8, 32) if block_m > 32 else (1, 8)
    sort_kernel[experts,](
        *groups, ids.numel(), block_m, rows, 1024, num_warps=warps, **pdl_options(len(ids))
    )
    return groups


def _quantize(x: torch.Tensor, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, k = x.shape
    padded = round_up(k, BLOCK_K.value)
    codes, scales = x.new_empty((rows, padded), dtype=FP8), x.new_empty(rows, dtype=torch.float32)
    quantize_kernel[rows,](x, codes, scales, k, padded, **whole_rows(tokens, padded))
    return codes, scales


def _split_k(projection: Projection, top_k: int, tile: Tile) -> int:
    """For down with a few large experts, whose tiles for one token would leave most SMs idle."""
    weight, split_k = projection.weight, 1
    if projection.activation or projection.bias is not None:
        return split_k
    step, programs = max(weight.group, tile.block_k), top_k * weight.n // tile.block_n
    while programs * split_k < _ENOUGH_PROGRAMS and weight.k % (2 * split_k * step) == 0:
        if weight.k // split_k < 2 * _MIN_SPLIT:
            break
        split_k *= 2
    return split_k


def project(
    x: torch.Tensor, groups: Groups, projection: Projection, tile: Tile, counters: torch.Tensor
) -> torch.Tensor:
    """Gate and up give a row for each slot. Down gives the sum of those for each token."""
    weight, (tokens, top_k) = projection.weight, groups.ids.shape
    split_k = 1 if groups.slots is not None else _split_k(projection, top_k, tile)
    if weight.order is not None:
        x = gather(x, weight.order, groups.ids)
    by_slot = x.new_empty((tokens * top_k * split_k, projection.result_n))
    total = None if projection.activation else x.new_empty((tokens, weight.n))
    grouped_kernel[-(-weight.n // (tile.span * tile.block_n)), len(groups.experts) * split_k](
        *(_quantize(x, tokens) if weight.in_fp8 else (x, None)),
        groups.experts,
        groups.slots,
        projection.routing,
        weight.words,
        weight.affine.view(torch.int32),
        weight.fp8_scales if weight.in_fp8 else None,
        projection.bias,
        by_slot,
        counters,
        total if groups.slots is None else None,
        _constants(Shape.of(projection, top_k, split_k)),
        _constants(tile),
        num_warps=tile.warps,
        maxnreg=tile.registers,
        **pdl_options(tokens),
    )
    if total is not None and groups.slots is not None:
        sum_kernel[tokens, -(-weight.n // 1024)](
            by_slot,
            groups.ids,
            total,
            weight.n,
            len(weight.words),
            top_k,
            1024,
            **pdl_options(tokens),
        )
    return by_slot if total is None else total
