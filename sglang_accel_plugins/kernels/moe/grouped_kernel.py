"""The device code of the grouped GEMM: one expert's packed weights, by the rows of its slots.

The operands are the dense kernels'. A program with one consumer fills its own stages, and programs
that share an SM hide each other's waits. Two consumers share the rows, and get a producer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sglang_accel_plugins.kernels.moe.epilogue import read_rows, store_by_slot, sum_if_last
from sglang_accel_plugins.kernels.moe.stages import (
    fetch_rows,
    fetch_weights,
    first_column,
    k_steps,
    new_stages,
    rounds,
    row_starts,
    tile_slots,
)
from sglang_accel_plugins.kernels.wna16.device_common import (
    barrier,
    pdl_launch_dependents,
    pdl_wait,
)
from sglang_accel_plugins.kernels.wna16.hopper_accumulators import (
    by_row,
    new_accumulator,
    start_wgmma,
)
from sglang_accel_plugins.kernels.wna16.hopper_operands import (
    fp8_operand,
    inverses_layout,
    weight_operand,
)
from sglang_accel_plugins.kernels.wna16.mma_operands import (
    mma_by_row,
    mma_step,
    new_mma_accumulator,
)


@gluon.jit
def _multiply(
    weights: gl.tuple,
    rows: gl.shared_memory_descriptor,
    stage: gl.tensor,
    total: gl.tensor,
    inverses: gl.tensor,
    dtype: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    words, affine, x = weights[0].index(stage), weights[1].index(stage), rows.index(stage)
    if x.dtype.is_fp8():
        operand = fp8_operand(words, affine, inverses, S.kind, dtype)
    elif T.wgmma:
        operand = weight_operand(words, affine, S.bits, S.kind, dtype)
    if T.wgmma:
        total = hopper.warpgroup_mma_wait(T.wgmma - 1, [start_wgmma(operand, x, total)])
        total = hopper.warpgroup_mma_init(total)
    elif x.dtype.is_fp8():
        mma: gl.constexpr = total.type.layout
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, mma, 4), assert_trivial=True)
        total = mma_v2(operand, x.permute((1, 0)).load(gl.DotOperandLayout(1, mma, 4)), total)
    else:
        total = mma_step(words, affine, x, total, S.bits, S.kind)
    return total


@gluon.jit
def _consume(
    stages: gl.tuple,
    supply: gl.tuple,
    ends: gl.tuple,
    CONSUMER: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """`supply` has the producer's barriers, or without one what `_refill` needs."""
    rows, weights = stages[0], stages[1][CONSUMER]
    slots_ptr, x_scales_ptr, routing_ptr, scales_ptr, bias_ptr, out_ptr, expert = ends
    if S.biases:
        bias_ptr += expert * S.biases
    dtype: gl.constexpr = out_ptr.dtype.element_ty
    in_fp8: gl.constexpr = rows.dtype.is_fp8()
    steps: gl.constexpr = k_steps(S.k, T.block_k, T.wgmma)
    lag: gl.constexpr = 1 if T.wgmma == 2 else 0  # The steps that may still read their stages.
    slots = tile_slots(slots_ptr, rows.shape[1], gl.BlockedLayout([1], [32], [T.warps], [0]), T)
    if in_fp8:
        scales_ptr += expert * S.n
        columns = first_column(0, CONSUMER, T) + gl.arange(
            0, T.block_n, inverses_layout(T.block_n, T.warps)
        )
        next_scales = gl.load(scales_ptr + columns, columns < S.n, 1.0)
    by_slot = read_rows(slots, x_scales_ptr, routing_ptr, S)

    turns = rounds(S, T)
    gl.assume(turns > 0)  # If the loop could be skipped, ptxas would wait after each `wgmma`.
    for turn in range(turns):
        if in_fp8:
            scales, columns = next_scales, columns + T.consumers * T.block_n
            next_scales = gl.load(scales_ptr + columns, columns < S.n, 1.0)
            inverses = 1 / scales
        else:
            inverses = 1.0  # Not read.
        if T.wgmma:
            total = hopper.warpgroup_mma_init(new_accumulator(rows, T.block_n))
        else:
            total = new_mma_accumulator(rows.shape[1], T.block_n)
        for first in range(0, steps, lag + 1):
            for half in gl.static_range(lag + 1):  # So that each step has registers of its own.
                step = turn * steps + first + half
                if T.consumers > 1:
                    mbarrier.wait(supply[0].index(step % T.stages), step // T.stages % 2)
                else:
                    async_copy.wait_group(T.stages - lag - 1)
                    barrier()
                total = _multiply(weights, rows, step % T.stages, total, inverses, dtype, S, T)
                if T.consumers > 1:
                    done = (step + T.stages - lag) % T.stages
                    mbarrier.arrive(supply[1].index(done), pred=step >= lag)
                else:
                    barrier()
                    _refill(stages, supply, step + T.stages - lag, True, S, T)
        if T.wgmma:
            sums = by_row(hopper.warpgroup_mma_wait(0, [total]))
        elif in_fp8:
            sums = by_row(total)
        else:
            sums = mma_by_row(total)
        if in_fp8:
            sums *= gl.convert_layout(scales, gl.SliceLayout(0, sums.type.layout))[None, :]
        store_by_slot(sums, by_slot, bias_ptr, out_ptr, first_column(turn, CONSUMER, T), S)


@gluon.jit
def _refill(
    stages: gl.tuple,
    supply: gl.tuple,
    step: gl.tensor,
    WEIGHTS: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
) -> None:
    sources, x_ptr, starts = supply
    if step < rounds(S, T) * k_steps(S.k, T.block_k, T.wgmma):
        if WEIGHTS:
            fetch_weights(sources, stages[1], step, S, T)
        fetch_rows(x_ptr, starts, stages[0], step, S, T)
    async_copy.commit_group()


@gluon.jit
def _produce(
    stages: gl.tuple,
    barriers: gl.tuple,
    sources: gl.tuple,
    x_ptr: gl.tensor,
    slots_ptr: gl.tensor,
    S: gl.constexpr,
    T: gl.constexpr,
) -> None:
    starts = row_starts(slots_ptr, stages[0], S, T)
    for step in range(rounds(S, T) * k_steps(S.k, T.block_k, T.wgmma)):
        stage = step % T.stages
        mbarrier.wait(barriers[1].index(stage), (step // T.stages + 1) % 2)  # All start out free.
        fetch_weights(sources, stages[1], step, S, T)
        fetch_rows(x_ptr, starts, stages[0], step, S, T)
        async_copy.mbarrier_arrive(barriers[0].index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _expert(
    x_ptr: gl.tensor,
    sources: gl.tuple,
    ends: gl.tuple,
    HEIGHT: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """With EARLY, the first weights load while the kernel before this one is still at work."""
    stages = new_stages(x_ptr.dtype.element_ty, HEIGHT, S, T)
    if T.consumers > 1:
        ready = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
        free = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
        for stage in gl.static_range(T.stages):
            mbarrier.init(ready.index(stage), 128)  # Each of the producer's threads arrives.
            mbarrier.init(free.index(stage), 2)
        gl.warp_specialize(
            [
                (_consume, (stages, (ready, free), ends, 0, S, T)),
                (_consume, (stages, (ready, free), ends, 1, S, T)),
                (_produce, (stages, (ready, free), sources, x_ptr, ends[0], S, T)),
            ],
            [4, 4],
            [T.registers * 3 // 2 - 36, 72],
        )
    else:
        supply = (sources, x_ptr, row_starts(ends[0], stages[0], S, T))
        ahead: gl.constexpr = T.stages - 1 if T.wgmma == 2 else T.stages
        if EARLY:
            for step in gl.static_range(ahead):
                if step < rounds(S, T) * k_steps(S.k, T.block_k, T.wgmma):
                    fetch_weights(sources, stages[1], step, S, T)
            pdl_wait()
        for step in gl.static_range(ahead):
            _refill(stages, supply, step, not EARLY, S, T)
        _consume(stages, supply, ends, 0, S, T)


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

    Without `slots_ptr` nothing is sorted: each slot is a tile, and `experts_ptr` has the ids.
    """
    # Down starts only once gate and up have waited, so it need not wait for the ids.
    early: gl.constexpr = PDL and S.function is None and T.consumers == 1
    if PDL:
        if not early:
            pdl_wait()
        pdl_launch_dependents()
    expert = gl.load(experts_ptr + gl.program_id(1))
    if T.short_m:
        is_short = gl.load(slots_ptr + gl.program_id(1) * T.block_m + T.short_m) < 0
    if (expert >= 0) & (expert < S.experts):
        sources = (
            words_ptr + expert.to(gl.int64) * (S.k * S.bits // 32 * S.n),
            affine_ptr + expert.to(gl.int64) * (S.groups * S.n),
        )
        ends = (slots_ptr, x_scales_ptr, routing_ptr, scales_ptr, bias_ptr, out_ptr, expert)
        if not T.short_m:
            _expert(x_ptr, sources, ends, T.block_m, S, T, early)
        elif is_short:
            _expert(x_ptr, sources, ends, T.short_m, S, T, early)
        else:
            _expert(x_ptr, sources, ends, T.block_m, S, T, early)
    if early:
        pdl_wait()
    if sum_ptr is not None:
        sum_if_last(
            out_ptr, experts_ptr, counters_ptr, sum_ptr, S.n, S.experts, S.top_k, T.span * T.block_n
        )
