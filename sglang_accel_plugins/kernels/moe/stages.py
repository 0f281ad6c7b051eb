"""Device code that fills the grouped GEMM's stages in shared memory.

TMA cannot gather rows on Hopper, so all copies are `cp.async`. A program's steps run through K, and
then on to its next columns. `S` is a `Shape`, and `T` a `Tile`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_accel_plugins.kernels.moe.fp8_operands import BLOCK_K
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
def _upper(height: int) -> int:
    """The height of a tile's first band. A tensor's sizes have to be powers of two."""
    return 1 << height.bit_length() - 1


@gluon.constexpr_function
def _layouts(bits: int, wgmma: int, columns_of_warp: int) -> tuple[object, object, object]:
    """As `new_stages` has them. Swizzles spread the lanes that read together over banks."""
    swizzled, rows = gl.SwizzledSharedLayout, gl.NVMMASharedLayout(128, bits, 2)
    if bits == 8:
        return rows, swizzled(8, 4, 4, [1, 0]), swizzled(8, 1, 4, [1, 0])
    plain = swizzled(1, 1, 1, [1, 0])
    if wgmma:
        return rows, swizzled(columns_of_warp, 1, 1, [1, 0]), plain
    return swizzled(32, 1, 2, [1, 0]), swizzled(8, 1, 4, [1, 0]), plain


@gluon.jit
def new_stages(
    x_type: gl.constexpr, HEIGHT: gl.constexpr, S: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """For each band's rows of activations, for the words, and for their scales and offsets."""
    layouts: gl.constexpr = _layouts(x_type.primitive_bitwidth, T.wgmma, T.block_n // T.warps)
    words: gl.constexpr = [T.stages, T.block_k * S.bits // 32, T.block_n]
    affine: gl.constexpr = [T.stages, (T.block_k + S.group - 1) // S.group, T.block_n]
    upper: gl.constexpr = _upper(HEIGHT)
    bands = [gl.allocate_shared_memory(x_type, [T.stages, upper, T.block_k], layouts[0])]
    if upper < HEIGHT:
        lower: gl.constexpr = HEIGHT - upper
        bands += [gl.allocate_shared_memory(x_type, [T.stages, lower, T.block_k], layouts[0])]
    return (
        bands,
        gl.allocate_shared_memory(gl.int32, words, layouts[1]),
        gl.allocate_shared_memory(gl.int32, affine, layouts[2]),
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
    sources: gl.tuple,
    stages: gl.tuple,
    stage: gl.tensor,
    step: gl.tensor,
    S: gl.constexpr,
    T: gl.constexpr,
) -> None:
    steps: gl.constexpr = k_steps(S.k, T.block_k, T.wgmma)
    overshoots: gl.constexpr = steps * T.block_k > S.k or S.n % T.block_n > 0
    at, column = step % steps, first_column(step // steps, T)
    word, group = (at * stages[1].shape[1], column), (at * T.block_k // S.group, column)
    _copy(stages[1].index(stage), sources[0], word, S.k * S.bits // 32, S.n, overshoots)
    _copy(stages[2].index(stage), sources[1], group, S.groups, S.n, overshoots)


@gluon.jit
def band_slots(
    slots_ptr: gl.tensor, bands: gl.tuple, BAND: gl.constexpr, layout: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """This program's, and then -1."""
    row = BAND * bands[0].shape[1] + gl.arange(0, bands[BAND].shape[1], layout)
    if slots_ptr is None:
        slots = gl.where(row == 0, gl.program_id(1), -1)
    else:
        slots = gl.load(slots_ptr + gl.program_id(1) * T.block_m + row)
    return slots


@gluon.constexpr_function
def _row_length(k: int, bits: int) -> int:
    return k if bits == 16 else -(-k // BLOCK_K.value) * BLOCK_K.value


@gluon.jit
def row_starts(
    slots_ptr: gl.tensor, bands: gl.tuple, BAND: gl.constexpr, S: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    """The offset of each slot's row of activations. It is negative past the last slot."""
    bits: gl.constexpr = bands[BAND].dtype.primitive_bitwidth
    layout: gl.constexpr = copy_layout(bands[BAND].shape[1], T.block_k, bits, gl.num_warps())
    slots = band_slots(slots_ptr, bands, BAND, gl.SliceLayout(1, layout), T)[:, None]
    return gl.where(slots < 0, -1, slots // S.slots_in_row) * _row_length(S.k, bits)


@gluon.jit
def fetch_rows(
    x_ptr: gl.tensor,
    starts: gl.tuple,
    bands: gl.tuple,
    stage: gl.tensor,
    step: gl.tensor,
    S: gl.constexpr,
    T: gl.constexpr,
) -> None:
    steps: gl.constexpr = k_steps(S.k, T.block_k, T.wgmma)
    length: gl.constexpr = _row_length(S.k, bands[0].dtype.primitive_bitwidth)
    k = step % steps * T.block_k
    for i in gl.static_range(len(bands)):
        column = gl.arange(0, T.block_k, gl.SliceLayout(0, starts[i].type.layout))[None, :]
        inside = starts[i] >= 0
        if steps * T.block_k > length:
            inside &= column < length - k
        pointers = x_ptr + k + (starts[i] + column)
        async_copy.async_copy_global_to_shared(bands[i].index(stage), pointers, inside)
