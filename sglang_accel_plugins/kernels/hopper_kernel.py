"""The device code of the product for Hopper: TMA loads, and `wgmma` with weights in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sglang_accel_plugins.kernels.hopper_operands import (
    fp8_operand,
    inverses_layout,
    weight_operand,
)
from sglang_accel_plugins.kernels.packed_steps import (
    let_next_kernel_start,
    store_sum,
    wait_for_earlier_kernel,
)


@gluon.constexpr_function
def _result_layout(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    """The sums stay in their threads, with adjacent columns in adjacent registers."""
    own = columns // (8 * warps)

    def powers(first: int, stop: int) -> list[int]:
        return [1 << bit for bit in range(first.bit_length() - 1, stop.bit_length() - 1)]

    return gl.DistributedLinearLayout(
        [[0, c] for c in powers(1, own)] + [[r, 0] for r in [1, *powers(8, rows)]],
        [[2, 0], [4, 0]] + [[0, c] for c in powers(own, 8 * own)],
        [[0, c] for c in powers(8 * own, columns)],
        [],
        [rows, columns],
    )


@gluon.jit
def _column_scales(
    pointer: gl.tensor, width: gl.tensor, COLUMNS: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    column = gl.program_id(1) * COLUMNS + gl.arange(0, COLUMNS, layout)
    return gl.load(pointer + column, column < width, 1.0)


@gluon.jit
def _span(rows: gl.tensor, HEIGHT: gl.constexpr, BOX: gl.constexpr) -> gl.tuple:
    """For `store_sum`. The input comes in boxes of half a tile, or of a whole one at 8 rows.

    TMA can fill in zeros past the last row, but that made a product up to three times as slow. So
    a box that would end there moves up. Its rows are then computed twice, to the same bits.
    """
    first = gl.maximum(gl.minimum(gl.program_id(0) * HEIGHT, rows - HEIGHT), 0)
    return first, gl.maximum(gl.minimum(HEIGHT - rows, HEIGHT - BOX), 0)


@gluon.jit
def _stages(
    source: tma.tensor_descriptor, STAGES: gl.constexpr, HEIGHT: gl.constexpr
) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES, HEIGHT, source.block_shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _fetch(
    sources: gl.tuple, tiles: gl.tuple, first: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr
) -> None:
    """One warp's job: refill each stage as soon as it is free."""
    x, words, affine, span = sources
    x_tiles, word_tiles, affine_tiles, ready, free = tiles
    stages: gl.constexpr = ready.shape[0]
    box: gl.constexpr = x.block_shape[0]
    boxes: gl.constexpr = x_tiles.shape[1] // box
    size: gl.constexpr = (
        boxes * x.block_type.nbytes + words.block_type.nbytes + affine.block_type.nbytes
    )
    column = gl.program_id(1) * words.block_shape[1]
    for step in range(steps):
        stage, at = step % stages, first + step
        mbarrier.wait(free.index(stage), (step // stages + 1) % 2)  # At first, all are.
        signal = ready.index(stage)
        mbarrier.expect(signal, size)
        word, group = at * words.block_shape[0], at * x.block_shape[1] // GROUP
        tma.async_copy_global_to_shared(words, [word, column], signal, word_tiles.index(stage))
        tma.async_copy_global_to_shared(affine, [group, column], signal, affine_tiles.index(stage))
        if step == 0:
            wait_for_earlier_kernel()
        for i in gl.static_range(boxes):
            place = [span[0] + i * (box - span[1]), at * x.block_shape[1]]
            tma.async_copy_global_to_shared(
                x, place, signal, x_tiles.index(stage).slice(i * box, box)
            )


@gluon.jit
def _multiply(
    tiles: gl.tuple,
    steps: gl.tensor,
    span: gl.tuple,
    scales: gl.tuple,
    ends: gl.tuple,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """The other warps' job: unpack one stage while the tensor cores work on the one before."""
    x_tiles, word_tiles, affine_tiles, ready, free = tiles
    stages: gl.constexpr = ready.shape[0]
    height: gl.constexpr = x_tiles.shape[1]
    columns: gl.constexpr = word_tiles.shape[2]
    warps: gl.constexpr = gl.num_warps()
    in_fp8: gl.constexpr = x_tiles.dtype.is_fp8()
    in_register: gl.constexpr = 4 if in_fp8 else 2
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, height, 8 * in_register])
    operand: gl.constexpr = gl.DotOperandLayout(0, mma, in_register)
    dtype: gl.constexpr = ends[0].dtype.element_ty
    width = ends[5]
    if in_fp8:
        by_column: gl.constexpr = inverses_layout(columns, warps)
        inverses = 1 / _column_scales(scales[1], width, columns, by_column)

    total = hopper.warpgroup_mma_init(gl.zeros([columns, height], gl.float32, mma))
    stage, phase, before = 0, 0, 0
    gl.assume(steps > 0)  # Or a path around the loop makes ptxas wait after each `wgmma`.
    for two in range(0, steps, 2):
        for one in gl.static_range(2):  # Twice, so that each has registers of its own.
            mbarrier.wait(ready.index(stage), phase)
            words, affine = word_tiles.index(stage), affine_tiles.index(stage)
            if in_fp8:
                weights = fp8_operand(words, affine, inverses, KIND, dtype)
            else:
                weights = weight_operand(words, affine, BITS, KIND, dtype)
            weights = gl.convert_layout(weights, operand, assert_trivial=True)
            x = x_tiles.index(stage).permute((1, 0))
            total = hopper.warpgroup_mma(weights, x, total, is_async=True)
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))
            mbarrier.arrive(free.index(before), pred=two + one > 0)
            wraps = stage == stages - 1
            before, stage, phase = stage, gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
    total = hopper.warpgroup_mma_wait(0, [total])
    let_next_kernel_start()

    total = total.reshape(columns // (16 * warps), warps, 2, 8, height)
    total = total.permute(4, 1, 3, 0, 2).reshape(height, columns)
    result: gl.constexpr = _result_layout(height, columns, warps)
    total = gl.convert_layout(total, result, assert_trivial=True)
    wait_for_earlier_kernel()
    if in_fp8:
        # Added up as pointers, the addresses differ by constants and need no registers.
        first_ptr, within = scales[0] + span[0], gl.arange(0, height, gl.SliceLayout(1, result))
        half_ptr = gl.where(within < height // 2, first_ptr, first_ptr - span[1])
        total *= gl.load(half_ptr + within)[:, None]
        total *= _column_scales(scales[1], width, columns, gl.SliceLayout(0, result))[None, :]
    store_sum(total, span, *ends, GATED)


@gluon.jit(do_not_specialize=["rows", "steps", "all_steps", "has_bias"])
def hopper_kernel(
    x: tma.tensor_descriptor,
    words: tma.tensor_descriptor,
    affine: tma.tensor_descriptor,
    row_scales_ptr: gl.tensor,
    column_scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    arrivals_ptr: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    steps: gl.tensor,
    all_steps: gl.tensor,
    has_bias: gl.tensor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    GATED: gl.constexpr,
    HEIGHT: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One tile of the output, in an even number of steps. Past an edge, TMA gives zeros.

    The scales are read only if `x` is FP8, which then needs at least half a tile of rows.
    """
    first = gl.program_id(2) * steps
    steps = gl.minimum(steps, all_steps - first)
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), 1)
        mbarrier.init(free.index(stage), 1)
    hopper.fence_async_shared()
    tiles = (
        _stages(x, STAGES, HEIGHT),
        _stages(words, STAGES, words.block_shape[0]),
        _stages(affine, STAGES, affine.block_shape[0]),
        ready,
        free,
    )
    span = _span(rows, HEIGHT, x.block_shape[0])
    scales = (row_scales_ptr, column_scales_ptr)
    ends = (out_ptr, bias_ptr, partial_ptr, arrivals_ptr, rows, width, has_bias)
    gl.warp_specialize(  # The one warp that fetches needs only 24 registers.
        [
            (_multiply, (tiles, steps, span, scales, ends, BITS, KIND, GATED)),
            (_fetch, ((x, words, affine, span), tiles, first, steps, GROUP)),
        ],
        [1],
        [24],
    )
