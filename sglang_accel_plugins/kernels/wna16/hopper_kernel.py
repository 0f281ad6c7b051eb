"""The device code of the GEMM for Hopper: TMA loads, and `wgmma` with weights in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sglang_accel_plugins.kernels.wna16.device_common import (
    epilogue,
    pdl_launch_dependents,
    pdl_wait,
)
from sglang_accel_plugins.kernels.wna16.hopper_accumulators import (
    by_row,
    column_scales,
    new_accumulator,
    scale_accumulator,
    start_wgmma,
    wait_wgmma,
)
from sglang_accel_plugins.kernels.wna16.hopper_operands import (
    fp8_operand,
    inverses_layout,
    weight_operand,
)


@gluon.jit
def _spans(
    M: gl.tensor, BLOCK_M: gl.constexpr, LAST_BOX: gl.constexpr, BANDS: gl.constexpr
) -> gl.tuple:
    """For each band of the tile: its first token, and how many tokens its second half repeats.

    A tile of two bands loads each with one TMA box. A single band takes two boxes, or one if it
    has 8 tokens. TMA can fill in zeros past M, but that made a GEMM up to three times as slow. So a
    box that would cross M moves back, and some tokens are computed twice, with the same result.
    """
    first = gl.maximum(gl.minimum(gl.program_id(0) * BLOCK_M, M - BLOCK_M), 0)
    repeated = gl.maximum(gl.minimum(BLOCK_M - M, BLOCK_M - LAST_BOX), 0)
    if BANDS == 1:
        spans: gl.tuple = ((first, repeated),)
    else:
        none = gl.to_tensor(0)
        spans = ((first, none), (first + BLOCK_M - LAST_BOX - repeated, none))
    return spans


@gluon.jit
def _stages(
    source: tma.tensor_descriptor, STAGES: gl.constexpr, BLOCK_M: gl.constexpr
) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES, BLOCK_M, source.block_shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _fetch(
    sources: gl.tuple,
    tiles: gl.tuple,
    first: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> None:
    """The producer warp: refill each stage as soon as it is free."""
    xs, words, affine, spans = sources
    bands, word_tiles, affine_tiles, ready, free = tiles
    stages: gl.constexpr = ready.shape[0]
    block_k: gl.constexpr = xs[0].block_shape[1]
    x_size: gl.constexpr = BLOCK_M * xs[0].block_type.nbytes // xs[0].block_shape[0]
    column = gl.program_id(1) * words.block_shape[1]
    for step in range(steps):
        stage, at = step % stages, first + step
        mbarrier.wait(free.index(stage), (step // stages + 1) % 2)  # All start out free.
        signal = ready.index(stage)
        mbarrier.expect(signal, x_size + words.block_type.nbytes + affine.block_type.nbytes)
        word, group = at * words.block_shape[0], at * block_k // GROUP
        tma.async_copy_global_to_shared(words, [word, column], signal, word_tiles.index(stage))
        tma.async_copy_global_to_shared(affine, [group, column], signal, affine_tiles.index(stage))
        if step == 0:
            pdl_wait()
        for i in gl.static_range(len(bands)):
            _fetch_band(xs[i], spans[i], at * block_k, signal, bands[i].index(stage))


@gluon.jit
def _fetch_band(
    x: tma.tensor_descriptor,
    span: gl.tuple,
    column: gl.tensor,
    signal: gl.shared_memory_descriptor,
    band: gl.shared_memory_descriptor,
) -> None:
    box: gl.constexpr = x.block_shape[0]
    for i in gl.static_range(band.shape[0] // box):
        place = [span[0] + i * (box - span[1]), column]
        tma.async_copy_global_to_shared(x, place, signal, band.slice(i * box, box))


@gluon.jit
def _multiply(
    tiles: gl.tuple,
    steps: gl.tensor,
    spans: gl.tuple,
    scales: gl.tuple,
    ends: gl.tuple,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """The consumer warps: dequantize one stage while the tensor cores work on the one before."""
    bands, word_tiles, affine_tiles, ready, free = tiles
    stages: gl.constexpr = ready.shape[0]
    columns: gl.constexpr = word_tiles.shape[2]
    in_fp8: gl.constexpr = bands[0].dtype.is_fp8()
    dtype: gl.constexpr = ends[0].dtype.element_ty
    N = ends[5]
    if in_fp8:
        by_column: gl.constexpr = inverses_layout(columns, gl.num_warps())
        inverses = 1 / column_scales(scales[1], N, columns, by_column)

    totals: gl.tuple = [hopper.warpgroup_mma_init(new_accumulator(band, columns)) for band in bands]
    stage, phase, before = 0, 0, 0
    gl.assume(steps > 0)  # If the loop could be skipped, ptxas would wait after each `wgmma`.
    for pair in range(0, steps, 2):
        for half in gl.static_range(2):  # Unrolled, so that each step has registers of its own.
            mbarrier.wait(ready.index(stage), phase)
            words, affine = word_tiles.index(stage), affine_tiles.index(stage)
            if in_fp8:
                weights = fp8_operand(words, affine, inverses, KIND, dtype)
            else:
                weights = weight_operand(words, affine, BITS, KIND, dtype)
            totals = wait_wgmma(start_wgmma(weights, bands, stage, totals), 1)
            mbarrier.arrive(free.index(before), pred=pair + half > 0)
            wraps = stage == stages - 1
            before, stage, phase = stage, gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
    totals = [hopper.warpgroup_mma_wait(0, [total]) for total in totals]
    pdl_launch_dependents()

    totals = [by_row(total) for total in totals]
    pdl_wait()
    if in_fp8:
        scaled: gl.tuple = ()
        for i in gl.static_range(len(bands)):
            scaled += (scale_accumulator(totals[i], spans[i], scales, N),)
        totals = scaled
    epilogue(totals, spans, *ends, GATED)


@gluon.jit(do_not_specialize=["M", "steps", "all_steps", "has_bias"])
def hopper_kernel(
    x: tma.tensor_descriptor,
    lower_x: tma.tensor_descriptor,
    words: tma.tensor_descriptor,
    affine: tma.tensor_descriptor,
    row_scales_ptr: gl.tensor,
    column_scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    steps: gl.tensor,
    all_steps: gl.tensor,
    has_bias: gl.tensor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One tile of the output, in an even number of steps. Past an edge, TMA gives zeros.

    Gluon's tensors have sizes that are powers of two. Any other BLOCK_M is cut into two bands that
    share the dequantized weights, and `lower_x` then describes `x` in the second band's boxes.

    The scales are read only if `x` is FP8, which then needs at least one box of tokens.
    """
    first = gl.program_id(2) * steps
    steps = gl.minimum(steps, all_steps - first)
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), 1)
        mbarrier.init(free.index(stage), 1)
    hopper.fence_async_shared()
    if lower_x is None:
        xs: gl.tuple = (x,)
        bands: gl.tuple = (_stages(x, STAGES, BLOCK_M),)
    else:
        xs = (x, lower_x)
        bands = [_stages(source, STAGES, source.block_shape[0]) for source in xs]
    tiles = (
        bands,
        _stages(words, STAGES, words.block_shape[0]),
        _stages(affine, STAGES, affine.block_shape[0]),
        ready,
        free,
    )
    spans = _spans(M, BLOCK_M, xs[len(xs) - 1].block_shape[0], len(xs))
    scales = (row_scales_ptr, column_scales_ptr)
    ends = (out_ptr, bias_ptr, partial_ptr, counters_ptr, M, N, has_bias)
    gl.warp_specialize(  # The producer warp needs only 24 registers.
        [
            (_multiply, (tiles, steps, spans, scales, ends, BITS, KIND, GATED)),
            (_fetch, ((xs, words, affine, spans), tiles, first, steps, GROUP, BLOCK_M)),
        ],
        [1],
        [24],
    )
