"""Triton kernels that group the slots by expert, and add up their results by token."""

import triton
import triton.language as tl

from sglang_accel_plugins.kernels.pdl import pdl_begin


@triton.jit
def _load_rows(
    ids_ptr: tl.tensor, slots: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Several at once, so that their latencies overlap."""
    rows: tl.tuple = ()
    for row in tl.static_range(ROWS):
        own = slots + row * slots.shape[0]
        rows += (tl.load(ids_ptr + own, own < count, -1),)
    return rows


@triton.jit(do_not_specialize=["count"])
def sort_kernel(
    ids_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    count: tl.tensor,
    BLOCK_M: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill count // BLOCK_M + experts tiles, each with an expert and its slots, or with -1.

    There is a program for each expert, and none needs another's result: an expert that has `before`
    slots before it starts at the tile before // BLOCK_M + expert, which no earlier one reaches.
    BLOCK is at least BLOCK_M.
    """
    pdl_begin(PDL)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, found = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, ROWS * BLOCK):
        rows = _load_rows(ids_ptr, first + lanes, count, ROWS)
        for row in tl.static_range(ROWS):
            earlier += (rows[row] >= 0) & (rows[row] < expert)
            found += rows[row] == expert
    before, own = tl.sum(earlier), tl.sum(found)
    start = before // BLOCK_M + expert
    slots_ptr += start * BLOCK_M
    place = tl.cumsum(found, 0) - found  # Each lane fills a stretch, since any order will do.
    for first in range(0, count, ROWS * BLOCK):
        rows = _load_rows(ids_ptr, first + lanes, count, ROWS)
        for row in tl.static_range(ROWS):
            tl.store(slots_ptr + place, first + row * BLOCK + lanes, rows[row] == expert)
            place += rows[row] == expert

    padding = own + lanes
    tl.store(slots_ptr + padding, -1, padding < tl.cdiv(own, BLOCK_M) * BLOCK_M)
    is_last = expert == tl.num_programs(0) - 1
    tiles = tl.where(is_last, count, before + own) // BLOCK_M + expert + 1 - start
    for first in range(0, tiles, BLOCK):
        tile = first + lanes
        tl.store(
            experts_ptr + start + tile, tl.where(tile * BLOCK_M < own, expert, -1), tile < tiles
        )


@triton.jit
def sum_kernel(
    by_slot_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In a fixed order. The grid is (tokens, tiles of a row)."""
    pdl_begin(PDL)
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        expert = tl.load(ids_ptr + slot)
        inside = (column < N) & (expert >= 0) & (expert < EXPERTS)
        total += tl.load(by_slot_ptr + slot * N + column, inside, 0).to(tl.float32)
    tl.store(out_ptr + token * N + column, total, column < N)
