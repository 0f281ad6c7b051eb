"""The device code of the product for Hopper: TMA loads, and `wgmma` with weights in registers.

`wgmma` reads the input straight from shared memory, so the order of the sum's terms is given.
The lanes that hold one column's weights therefore read the same words, and each picks its own two
codes. The order of the columns is free, and gives each thread adjacent ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sglang_accel_plugins.kernels.packed_steps import (
    let_next_kernel_start,
    store_sum,
    wait_for_earlier_kernel,
    weight_pairs,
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
def _weight_operand(
    word_tile: gl.shared_memory_descriptor,
    affine_tile: gl.shared_memory_descriptor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """Unpack to [output column, input column], with output columns in the order of `wgmma`."""
    count: gl.constexpr = word_tile.shape[0]
    columns: gl.constexpr = word_tile.shape[1]
    groups: gl.constexpr = affine_tile.shape[0]
    warps: gl.constexpr = gl.num_warps()
    own: gl.constexpr = columns // (8 * warps)
    pairs: gl.constexpr = 16 // BITS
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, own], [1, 4 // pairs, pairs, 8], [1, 1, 1, warps], [2, 1, 3, 0]
    )
    by_group: gl.constexpr = gl.SliceLayout(2, layout)

    words = word_tile.load(gl.SliceLayout(0, by_group)).reshape(groups, count // groups, columns)
    words = gl.convert_layout(words, by_group, assert_trivial=True)[:, :, None, :]
    affine = affine_tile.load(gl.SliceLayout(1, by_group))[:, None, :][:, :, None, :]
    pair = gl.arange(0, pairs, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, layout))))
    pair = pair[None, :][:, None, :][:, :, :, None]
    # A lane's two codes go to the low ends of a word's halves.
    if BITS == 4:
        sources = [words, words >> 4, 0x400 + pair * 0x101]
    else:
        sources = [words, words, 0x100 + pair * 0x202]
    words = gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", sources, gl.int32, True, 1
    )
    words, affine = gl.broadcast(words, affine)
    weights = weight_pairs(words, affine, BITS, KIND, dtype)

    weights = weights.reshape(count * pairs, warps, 8, own // 2, 2, 2)
    return weights.permute(3, 1, 4, 2, 0, 5).reshape(columns, count * pairs * 2)


@gluon.jit
def _stages(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES, source.block_shape[0], source.block_shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _fetch(
    sources: gl.tuple, tiles: gl.tuple, first: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr
) -> None:
    """One warp's job: refill each stage as soon as it is free."""
    x, words, affine = sources
    x_tiles, word_tiles, affine_tiles, ready, free = tiles
    stages: gl.constexpr = ready.shape[0]
    size: gl.constexpr = x.block_type.nbytes + words.block_type.nbytes + affine.block_type.nbytes
    row, column = gl.program_id(0) * x.block_shape[0], gl.program_id(1) * words.block_shape[1]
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
        place = [row, at * x.block_shape[1]]
        tma.async_copy_global_to_shared(x, place, signal, x_tiles.index(stage))


@gluon.jit
def _multiply(
    tiles: gl.tuple, steps: gl.tensor, ends: gl.tuple, BITS: gl.constexpr, KIND: gl.constexpr
) -> None:
    """The other warps' job: unpack one stage while the tensor cores work on the one before."""
    x_tiles, word_tiles, affine_tiles, ready, free = tiles
    stages: gl.constexpr = ready.shape[0]
    height: gl.constexpr = x_tiles.shape[1]
    columns: gl.constexpr = word_tiles.shape[2]
    warps: gl.constexpr = gl.num_warps()
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, height, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, mma, 2)

    total = hopper.warpgroup_mma_init(gl.zeros([columns, height], gl.float32, mma))
    stage, phase, before = 0, 0, 0
    gl.assume(steps > 0)  # Or a path around the loop makes ptxas wait after each `wgmma`.
    for two in range(0, steps, 2):
        for one in gl.static_range(2):  # Twice, so that each has registers of its own.
            mbarrier.wait(ready.index(stage), phase)
            weights = _weight_operand(
                word_tiles.index(stage), affine_tiles.index(stage), BITS, KIND, x_tiles.dtype
            )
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
    total = gl.convert_layout(total, _result_layout(height, columns, warps), assert_trivial=True)
    wait_for_earlier_kernel()
    store_sum(total, *ends)


@gluon.jit(do_not_specialize=["rows", "steps", "all_steps", "has_bias"])
def hopper_kernel(
    x: tma.tensor_descriptor,
    words: tma.tensor_descriptor,
    affine: tma.tensor_descriptor,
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
    STAGES: gl.constexpr,
) -> None:
    """One tile of the output, in an even number of steps. Past an edge, TMA gives zeros."""
    first = gl.program_id(2) * steps
    steps = gl.minimum(steps, all_steps - first)
    ready = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), 1)
        mbarrier.init(free.index(stage), 1)
    hopper.fence_async_shared()
    tiles = (_stages(x, STAGES), _stages(words, STAGES), _stages(affine, STAGES), ready, free)
    ends = (out_ptr, bias_ptr, partial_ptr, arrivals_ptr, rows, width, has_bias)
    gl.warp_specialize(  # The one warp that fetches needs only 24 registers.
        [
            (_multiply, (tiles, steps, ends, BITS, KIND)),
            (_fetch, ((x, words, affine), tiles, first, steps, GROUP)),
        ],
        [1],
        [24],
    )
