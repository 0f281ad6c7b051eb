"""Device code that brings tiles to the registers that `mma` takes, by way of shared memory.

The weights are the left operand, so that M is padded to 8 and not to 16. A sum does not depend on
the order of its terms, and output columns can be put back in order at the end. Both freedoms serve
to keep each word in the thread that loaded it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from sglang_accel_plugins.kernels.wna16.codes import weight_pairs


@gluon.constexpr_function
def copy_layout(rows: int, columns: int, bits: int, warps: int) -> gl.BlockedLayout:
    """Up to 16 contiguous bytes for each thread, the widest that an asynchronous copy takes."""
    width = max(32 // bits, min(128 // bits, rows * columns // (32 * warps)))
    lanes = min(32, columns // width)
    return gl.BlockedLayout([1, width], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def start_copy(
    tile: gl.shared_memory_descriptor,
    pointer: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
) -> None:
    """Copy what exists of a tile into shared memory. The rest of it becomes zero."""
    layout: gl.constexpr = copy_layout(
        tile.shape[0], tile.shape[1], tile.dtype.primitive_bitwidth, gl.num_warps()
    )
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    inside = (row < rows) & (column < columns)
    async_copy.async_copy_global_to_shared(tile, pointer + (row * stride + column), inside)


@gluon.jit
def _load_words(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Read a tile as 32-bit words, joining narrower ones. A thread gets four adjacent columns."""
    packing: gl.constexpr = tile.dtype.primitive_bitwidth
    parts: gl.constexpr = 32 // packing
    words = tile.load(gl.BlockedLayout([parts, 4], [4, 8], [1, gl.num_warps()], [0, 1]))
    words = words.to(gl.int32)
    if parts > 1:
        words = words.reshape(tile.shape[0] // parts, parts, tile.shape[1])
        shifts = gl.arange(0, parts, gl.SliceLayout(0, gl.SliceLayout(2, words.type.layout)))
        words = gl.sum((words & ((1 << packing) - 1)) << (shifts * packing)[None, :, None], 1)
    return words


@gluon.jit
def _weight_operand(
    word_tile: gl.shared_memory_descriptor,
    affine_tile: gl.shared_memory_descriptor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """Dequantize to [N, K], with both axes in the order that `mma` holds them."""
    pairs: gl.constexpr = 16 // BITS
    groups: gl.constexpr = affine_tile.shape[0]
    columns: gl.constexpr = word_tile.shape[1]
    warps: gl.constexpr = gl.num_warps()

    words = _load_words(word_tile)
    count: gl.constexpr = words.shape[0]
    words = words.reshape(groups, count // groups, columns, 1)
    layout: gl.constexpr = words.type.layout
    affine = affine_tile.load(gl.SliceLayout(1, gl.SliceLayout(3, layout)))[:, None, :, None]
    pair = gl.arange(0, pairs, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, layout))))
    words, affine = gl.broadcast(words >> (pair * BITS)[None, :][:, None, :][:, :, None, :], affine)
    weights = weight_pairs(words, affine, BITS, KIND, dtype)

    weights = weights.reshape(count // 4, 4, columns // (32 * warps), warps, 8, 2, 2, pairs, 2)
    return weights.permute(2, 5, 3, 6, 4, 0, 7, 1, 8).reshape(columns, count * 2 * pairs)


@gluon.jit
def _input_operand(tile: gl.shared_memory_descriptor, BITS: gl.constexpr) -> gl.tensor:
    """Read the activations as [K, M], with K in the order of `_weight_operand`."""
    pairs: gl.constexpr = 16 // BITS
    rows: gl.constexpr = tile.shape[0]
    block_k: gl.constexpr = tile.shape[1]
    # Every warp needs the whole tile: a leading axis of one, which they all share.
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 2 * pairs], [1, 8, 4], [gl.num_warps(), 1, 1], [2, 1, 0]
    )
    x = tile.load(gl.SliceLayout(0, layout)).reshape(rows, block_k // (8 * pairs), 4, 2, pairs)
    return x.permute(1, 4, 2, 3, 0).reshape(block_k, rows)


@gluon.jit
def new_mma_accumulator(BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tensor:
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    return gl.zeros([BLOCK_N, BLOCK_M], gl.float32, mma)


@gluon.jit
def mma_step(
    word_tile: gl.shared_memory_descriptor,
    affine_tile: gl.shared_memory_descriptor,
    x_tile: gl.shared_memory_descriptor,
    total: gl.tensor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
) -> gl.tensor:
    mma: gl.constexpr = total.type.layout
    weights = _weight_operand(word_tile, affine_tile, BITS, KIND, x_tile.dtype)
    x = _input_operand(x_tile, BITS)
    return mma_v2(
        gl.convert_layout(weights, gl.DotOperandLayout(0, mma, 2), assert_trivial=True),
        gl.convert_layout(x, gl.DotOperandLayout(1, mma, 2), assert_trivial=True),
        total,
    )


@gluon.jit
def mma_by_row(total: gl.tensor) -> gl.tensor:
    """The accumulator as [M, N], with its columns back in order."""
    columns: gl.constexpr = total.shape[0]
    height: gl.constexpr = total.shape[1]
    warps: gl.constexpr = gl.num_warps()
    total = total.reshape(columns // (32 * warps), 2, warps, 2, 8, height)
    total = total.permute(5, 0, 2, 4, 1, 3).reshape(height, columns)
    return gl.convert_layout(total, gl.BlockedLayout([1, 4], [4, 8], [1, warps], [1, 0]))
