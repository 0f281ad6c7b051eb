"""Device code that fills the grouped GEMM's stages in shared memory.

TMA cannot gather rows on Hopper, so all copies are `cp.async`. A program's steps run through K, and
then on to its next columns. `S` is a `Shape`, and `T` a `Tile`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_accel_plugins.kernels.wna16.mma_operands import copy_layout


@gluon.constexpr_function
def k_steps(k: int, block_k: int, wgmma: int) -> int:
    at_once = max(wgmma, 1)
    return -(-k // (block_k * at_once)) * at_once


@gluon.jit
def rounds(S: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """How often this program runs through K."""
    return gl.minimum(T.span, (S.n + T.block_n - 1) // T.block_n - gl.program_id(0) * T.span)


@gluon.jit
def first_column(turn: gl.tensor, T: gl.constexpr) -> gl.tensor:
    return (gl.program_id(0) * T.span + turn) * T.block_n


@gluon.constexpr_function
def _layouts(bits: int, wgmma: int, columns_of_warp: int) -> tuple[object, object]:
    """For activations and for words. Swizzles spread the lanes that read together over banks."""
    if not wgmma and bits == 16:
        return gl.SwizzledSharedLayout(32, 1, 2, [1, 0]), gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    words = gl.SwizzledSharedLayout(columns_of_warp, 1, 16 // bits, [1, 0])
    return gl.NVMMASharedLayout(128, bits, 2), words


@gluon.jit
def new_stages(
    x_type: gl.constexpr, HEIGHT: gl.constexpr, S: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """For the rows of activations, for the words, and for their scales and offsets."""
    layouts: gl.constexpr = _layouts(x_type.primitive_bitwidth, T.wgmma, T.block_n // T.warps)
    words: gl.constexpr = [T.stages, T.block_k * S.bits // 32, T.block_n]
    affine: gl.constexpr = [T.stages, (T.block_k + S.group - 1) // S.group, T.block_n]
    return (
        gl.allocate_shared_memory(x_type, [T.stages, HEIGHT, T.block_k], layouts[0]),
        gl.allocate_shared_memory(gl.int32, words, layouts[1]),
        gl.allocate_shared_memory(gl.int32, affine, gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )


@gluon.jit
def _copy(
    tile: gl.shared_memory_descriptor,
    pointer: gl.tensor,
    first: gl.tuple,
    ROWS: gl.constexpr,
    N: gl.constexpr,
    OVERSHOOTS: gl.constexpr,
) -> None:
    """Start to copy a tile of a [ROWS, N] matrix. Past its edges, the tile becomes zero."""
    lanes: gl.constexpr = min(32, tile.shape[1] // 4)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 4], [32 // lanes, lanes], [gl.num_warps(), 1], [1, 0]
    )
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = pointer + (first[0] * N + first[1]) + (row * N + column)
    if OVERSHOOTS:
        inside = (row < ROWS - first[0]) & (column < N - first[1])
        async_copy.async_copy_global_to_shared(tile, pointers, inside)
    else:
        async_copy.async_copy_global_to_shared(tile, pointers)


@gluon.jit
def fetch_weights(
    sources: gl.tuple, stages: gl.tuple, step: gl.tensor, S: gl.constexpr, T: gl.constexpr
) -> None:
    steps: gl.constexpr = k_steps(S.k, T.block_k, T.wgmma)
    overshoots: gl.constexpr = steps * T.block_k > S.k or S.n % T.block_n > 0
    if step < rounds(S, T) * steps:
        stage, at, column = step % T.stages, step % steps, first_column(step // steps, T)
        word, group = (at * stages[1].shape[1], column), (at * T.block_k // S.group, column)
        _copy(stages[1].index(stage), sources[0], word, S.k * S.bits // 32, S.n, overshoots)
        _copy(stages[2].index(stage), sources[1], group, S.groups, S.n, overshoots)


@gluon.jit
def tile_slots(
    slots_ptr: gl.tensor, HEIGHT: gl.constexpr, layout: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """This program's, and then -1."""
    row = gl.arange(0, HEIGHT, layout)
    if slots_ptr is None:
        slots = gl.where(row == 0, gl.program_id(1), -1)
    else:
        slots = gl.load(slots_ptr + gl.program_id(1) * T.block_m + row)
    return slots


@gluon.jit
def row_starts(
    slots_ptr: gl.tensor, stages: gl.shared_memory_descriptor, S: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """The offset of each slot's row of activations. It is negative past the last slot."""
    height: gl.constexpr = stages.shape[1]
    layout: gl.constexpr = copy_layout(
        height, T.block_k, stages.dtype.primitive_bitwidth, gl.num_warps()
    )
    slots = tile_slots(slots_ptr, height, gl.SliceLayout(1, layout), T)[:, None]
    return gl.where(slots < 0, -1, slots // S.slots_in_row) * S.k


@gluon.jit
def fetch_rows(
    x_ptr: gl.tensor,
    starts: gl.tensor,
    stages: gl.shared_memory_descriptor,
    step: gl.tensor,
    S: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """This closes the step's group of copies."""
    steps: gl.constexpr = k_steps(S.k, T.block_k, T.wgmma)
    k = step % steps * T.block_k
    column = gl.arange(0, T.block_k, gl.SliceLayout(0, starts.type.layout))[None, :]
    inside = starts >= 0
    if steps * T.block_k > S.k:
        inside &= column < S.k - k
    pointers = x_ptr + k + (starts + column)
    if step < rounds(S, T) * steps:
        async_copy.async_copy_global_to_shared(stages.index(step % T.stages), pointers, inside)
    async_copy.commit_group()
