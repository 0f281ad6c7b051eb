"""The device code of the grouped GEMM: one expert's packed weights, by the rows of its slots.

Programs that share an SM hide each other's waits. A producer warpgroup with two consumers was at
most 5% faster, and only on the tallest tiles. Prefetching the weights into L2 was no faster.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_accel_plugins.kernels.moe.accumulators import finish, multiply, new_totals
from sglang_accel_plugins.kernels.moe.epilogue import read_rows, store_by_slot, sum_if_last
from sglang_accel_plugins.kernels.moe.fp8_operands import inverses_layout
from sglang_accel_plugins.kernels.moe.stages import (
    band_slots,
    fetch_rows,
    fetch_weights,
    first_column,
    k_steps,
    new_stages,
    rounds,
    row_starts,
)
from sglang_accel_plugins.kernels.wna16.device_common import (
    barrier,
    pdl_launch_dependents,
    pdl_wait,
)
from sglang_accel_plugins.kernels.wna16.hopper_accumulators import wait_wgmma


@gluon.jit
def _expert(
    pointers: gl.tuple,
    expert: gl.tensor,
    HEIGHT: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """With EARLY, the first weights load while the kernel before this one is still at work."""
    x_ptr, x_scales_ptr, slots_ptr, routing_ptr = pointers[0]
    words_ptr, affine_ptr, scales_ptr, bias_ptr, out_ptr = pointers[1]
    dtype: gl.constexpr = out_ptr.dtype.element_ty
    in_fp8: gl.constexpr = x_scales_ptr is not None
    steps: gl.constexpr = k_steps(S.k, T.block_k, T.wgmma)
    lag: gl.constexpr = min(T.wgmma, 1)  # The steps that still read their stages in a fetch.
    at_once: gl.constexpr = max(T.wgmma, 1)
    stages = new_stages(x_ptr.dtype.element_ty, HEIGHT, S, T)
    sources = (
        words_ptr + expert.to(gl.int64) * (S.k * S.bits // 32 * S.n),
        affine_ptr + expert.to(gl.int64) * (S.groups * S.n),
    )
    by_lane: gl.constexpr = gl.BlockedLayout([1], [32], [T.warps], [0])
    starts: gl.tuple = ()
    slots: gl.tuple = ()
    for i in gl.static_range(len(stages[0])):
        starts += (row_starts(slots_ptr, stages[0], i, S, T),)
        slots += (band_slots(slots_ptr, stages[0], i, by_lane, T),)

    all_steps = rounds(S, T) * steps
    if EARLY:
        for at in gl.static_range(T.stages - lag):
            if at < all_steps:
                fetch_weights(sources, stages, at, at, S, T)
        pdl_wait()
    for at in gl.static_range(T.stages - lag):
        if at < all_steps:
            if not EARLY:
                fetch_weights(sources, stages, at, at, S, T)
            fetch_rows(x_ptr, starts, stages[0], at, at, S, T)
        async_copy.commit_group()
    if in_fp8:
        scales_ptr += expert * S.n
        columns = first_column(0, T) + gl.arange(0, T.block_n, inverses_layout(T.block_n, T.warps))
        next_scales = gl.load(scales_ptr + columns, columns < S.n, 1.0)
    if S.biases:
        bias_ptr += expert * S.biases
    by_slot = [read_rows(each, x_scales_ptr, routing_ptr, S) for each in slots]

    stage, before = 0, T.stages - 1
    for turn in range(rounds(S, T)):
        if in_fp8:
            scales, columns = next_scales, columns + T.block_n
            next_scales = gl.load(scales_ptr + columns, columns < S.n, 1.0)
            inverses = 1 / scales
        else:
            inverses = 1.0  # Not read.
        totals = new_totals(stages[0], T)
        for first in range(0, steps, at_once):
            for half in gl.static_range(at_once):  # So that each step has registers of its own.
                ahead = turn * steps + first + half + T.stages - lag
                async_copy.wait_group(T.stages - lag - 1)
                barrier()
                totals = multiply(stages, stage, totals, inverses, dtype, S, T)
                if T.wgmma == 2:
                    totals = wait_wgmma(totals, 1)
                barrier()
                if ahead < all_steps:
                    free = before if lag else stage
                    fetch_weights(sources, stages, free, ahead, S, T)
                    fetch_rows(x_ptr, starts, stages[0], free, ahead, S, T)
                async_copy.commit_group()
                if T.wgmma == 1:
                    totals = wait_wgmma(totals, 0)
                before, stage = stage, gl.where(stage == T.stages - 1, 0, stage + 1)
        totals = finish(totals, in_fp8, T)
        for i in gl.static_range(len(totals)):
            sums = totals[i]
            if in_fp8:
                sums *= gl.convert_layout(scales, gl.SliceLayout(0, sums.type.layout))[None, :]
            store_by_slot(sums, by_slot[i], bias_ptr, out_ptr, first_column(turn, T), S)


@gluon.jit
def grouped_kernel(
    x_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    experts_ptr: gl.tensor,
    slots_ptr: gl.tensor,
    routing_ptr: gl.tensor,
    words_ptr: gl.tensor,
    affine_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    sum_ptr: gl.tensor,
    S: gl.constexpr,
    T: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The grid is (spans of N, tiles of slots). `S` is a `Shape`, and `T` a `Tile`.

    Without `slots_ptr` nothing is sorted: each slot is a tile, and `experts_ptr` has the ids. Only
    then is there split-K, in which each part of K acts as an expert and a slot of its own.
    """
    # Down starts only once gate and up have waited, so it need not wait for the ids.
    early: gl.constexpr = PDL and S.function is None
    if PDL:
        if not early:
            pdl_wait()
        pdl_launch_dependents()
    expert = gl.load(experts_ptr + gl.program_id(1) // S.split_k)
    if T.short_m:
        is_short = gl.load(slots_ptr + gl.program_id(1) * T.block_m + T.short_m) < 0
    if (expert >= 0) & (expert < S.experts):
        expert = expert * S.split_k + gl.program_id(1) % S.split_k
        pointers = (
            (x_ptr, x_scales_ptr, slots_ptr, routing_ptr),
            (words_ptr, affine_ptr, scales_ptr, bias_ptr, out_ptr),
        )
        if not T.short_m:
            _expert(pointers, expert, T.block_m, S, T, early)
        elif is_short:
            _expert(pointers, expert, T.short_m, S, T, early)
        else:
            _expert(pointers, expert, T.block_m, S, T, early)
    if early:
        pdl_wait()
    if sum_ptr is not None:
        sum_if_last(out_ptr, experts_ptr, counters_ptr, sum_ptr, S, T.span * T.block_n)
