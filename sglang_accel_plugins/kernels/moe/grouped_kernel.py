"""The device code of the grouped GEMM: one expert's packed weights, by the rows of its slots.

The operands are the dense kernels'. Programs that share an SM hide each other's waits. A producer
warpgroup with two consumers was at most 5% faster, and only on the tallest tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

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
    stages: gl.tuple,
    stage: gl.tensor,
    total: gl.tensor,
    inverses: gl.tensor,
    dtype: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    x, words, affine = stages[0].index(stage), stages[1].index(stage), stages[2].index(stage)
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
    lag: gl.constexpr = 1 if T.wgmma == 2 else 0  # The steps that may still read their stages.
    stages = new_stages(x_ptr.dtype.element_ty, HEIGHT, S, T)
    sources = (
        words_ptr + expert.to(gl.int64) * (S.k * S.bits // 32 * S.n),
        affine_ptr + expert.to(gl.int64) * (S.groups * S.n),
    )
    starts = row_starts(slots_ptr, stages[0], S, T)
    slots = tile_slots(slots_ptr, HEIGHT, gl.BlockedLayout([1], [32], [T.warps], [0]), T)

    if EARLY:
        for at in gl.static_range(T.stages - lag):
            fetch_weights(sources, stages, at, S, T)
        pdl_wait()
    for at in gl.static_range(T.stages - lag):
        if not EARLY:
            fetch_weights(sources, stages, at, S, T)
        fetch_rows(x_ptr, starts, stages[0], at, S, T)
    if in_fp8:
        scales_ptr += expert * S.n
        columns = first_column(0, T) + gl.arange(0, T.block_n, inverses_layout(T.block_n, T.warps))
        next_scales = gl.load(scales_ptr + columns, columns < S.n, 1.0)
    if S.biases:
        bias_ptr += expert * S.biases
    by_slot = read_rows(slots, x_scales_ptr, routing_ptr, S)

    for turn in range(rounds(S, T)):
        if in_fp8:
            scales, columns = next_scales, columns + T.block_n
            next_scales = gl.load(scales_ptr + columns, columns < S.n, 1.0)
            inverses = 1 / scales
        else:
            inverses = 1.0  # Not read.
        if T.wgmma:
            total = hopper.warpgroup_mma_init(new_accumulator(stages[0], T.block_n))
        else:
            total = new_mma_accumulator(HEIGHT, T.block_n)
        for first in range(0, steps, lag + 1):
            for half in gl.static_range(lag + 1):  # So that each step has registers of its own.
                step = turn * steps + first + half
                async_copy.wait_group(T.stages - lag - 1)
                barrier()
                total = _multiply(stages, step % T.stages, total, inverses, dtype, S, T)
                barrier()
                fetch_weights(sources, stages, step + T.stages - lag, S, T)
                fetch_rows(x_ptr, starts, stages[0], step + T.stages - lag, S, T)
        if T.wgmma:
            sums = by_row(hopper.warpgroup_mma_wait(0, [total]))
        elif in_fp8:
            sums = by_row(total)
        else:
            sums = mma_by_row(total)
        if in_fp8:
            sums *= gl.convert_layout(scales, gl.SliceLayout(0, sums.type.layout))[None, :]
        store_by_slot(sums, by_slot, bias_ptr, out_ptr, first_column(turn, T), S)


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
