"""The device code of the `mma` GEMM: dequantize in registers, multiply on the tensor cores.

Written in Gluon, Triton's dialect with explicit layouts. Left to itself, Triton sends the
dequantized weights through shared memory, and how it does so changes between releases.

The weights are the left operand of `mma`, so that M is padded to 8 and not to 16.
A sum does not depend on the order of its terms, and output columns can be put back in order at
the end. The kernel uses both freedoms to keep each word in the thread that loaded it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from sglang_accel_plugins.kernels.wna16.device_common import (
    barrier,
    epilogue,
    pdl_launch_dependents,
    pdl_wait,
    weight_pairs,
)


@gluon.constexpr_function
def _copy_layout(rows: int, columns: int, bits: int, warps: int) -> gl.BlockedLayout:
    """Up to 16 contiguous bytes for each thread, the widest that an asynchronous copy takes."""
    width = max(32 // bits, min(128 // bits, rows * columns // (32 * warps)))
    lanes = min(32, columns // width)
    return gl.BlockedLayout([1, width], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _start_copy(
    tile: gl.shared_memory_descriptor,
    pointer: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
) -> None:
    """Copy what exists of a tile into shared memory. The rest of it becomes zero."""
    layout: gl.constexpr = _copy_layout(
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


@gluon.jit(do_not_specialize=["M", "steps", "has_bias"])
def mma_kernel(
    x_ptr: gl.tensor,
    words_ptr: gl.tensor,
    affine_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    steps: gl.tensor,
    has_bias: gl.tensor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One tile of the output, summed over `steps` tiles of K."""
    dtype: gl.constexpr = x_ptr.dtype.element_ty
    word: gl.constexpr = words_ptr.dtype.element_ty
    warps: gl.constexpr = gl.num_warps()
    tile_words: gl.constexpr = BLOCK_K * BITS // word.primitive_bitwidth
    tile_groups: gl.constexpr = (BLOCK_K + GROUP - 1) // GROUP
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])

    first_row = gl.program_id(0) * BLOCK_M
    first_column = gl.program_id(1) * BLOCK_N
    first_step = gl.program_id(2) * steps
    steps = gl.minimum(steps, K // BLOCK_K - first_step)
    x_ptr += first_row * K
    words_ptr += first_column
    affine_ptr += first_column

    # The swizzles spread the lanes that read together over all banks.
    x_tiles = gl.allocate_shared_memory(
        dtype, [STAGES, BLOCK_M, BLOCK_K], gl.SwizzledSharedLayout(32, 1, 2, [1, 0])
    )
    word_tiles = gl.allocate_shared_memory(
        word,
        [STAGES, tile_words, BLOCK_N],
        gl.SwizzledSharedLayout(
            256 // word.primitive_bitwidth, 32 // word.primitive_bitwidth, 4, [1, 0]
        ),
    )
    affine_tiles = gl.allocate_shared_memory(
        gl.int32, [STAGES, tile_groups, BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )

    total = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, mma)
    for step in range(1 - STAGES, steps):
        async_copy.wait_group(STAGES - 2)
        barrier()
        ahead = step + STAGES - 1
        if ahead < steps:
            stage, at = ahead % STAGES, first_step + ahead
            _start_copy(
                word_tiles.index(stage),
                words_ptr + at * tile_words * N,
                N,
                tile_words,
                N - first_column,
            )
            _start_copy(
                affine_tiles.index(stage),
                affine_ptr + at * BLOCK_K // GROUP * N,
                N,
                tile_groups,
                N - first_column,
            )
            if PDL and ahead == 0:  # The first weights load while the previous kernel ends.
                pdl_wait()
            _start_copy(x_tiles.index(stage), x_ptr + at * BLOCK_K, K, M - first_row, BLOCK_K)
        async_copy.commit_group()
        if step >= 0:
            stage = step % STAGES
            weights = _weight_operand(
                word_tiles.index(stage), affine_tiles.index(stage), BITS, KIND, dtype
            )
            x = _input_operand(x_tiles.index(stage), BITS)
            total = mma_v2(
                gl.convert_layout(weights, gl.DotOperandLayout(0, mma, 2), assert_trivial=True),
                gl.convert_layout(x, gl.DotOperandLayout(1, mma, 2), assert_trivial=True),
                total,
            )
    if PDL:
        pdl_launch_dependents()

    total = total.reshape(BLOCK_N // (32 * warps), 2, warps, 2, 8, BLOCK_M)
    total = total.permute(5, 0, 2, 4, 1, 3).reshape(BLOCK_M, BLOCK_N)
    total = gl.convert_layout(total, gl.BlockedLayout([1, 4], [4, 8], [1, warps], [1, 0]))
    epilogue(
        (total,),
        ((first_row, 0),),
        out_ptr,
        bias_ptr,
        partial_ptr,
        counters_ptr,
        M,
        N,
        has_bias,
        GATED,
    )
