"""The device code of the `mma` GEMM: dequantize in registers, multiply on the tensor cores.

Written in Gluon, Triton's dialect with explicit layouts. Left to itself, Triton sends the
dequantized weights through shared memory, and how it does so changes between releases.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from sglang_accel_plugins.kernels.wna16.device_common import (
    barrier,
    epilogue,
    pdl_launch_dependents,
    pdl_wait,
)
from sglang_accel_plugins.kernels.wna16.mma_operands import (
    mma_by_row,
    mma_step,
    new_mma_accumulator,
    start_copy,
)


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
    tile_words: gl.constexpr = BLOCK_K * BITS // word.primitive_bitwidth
    tile_groups: gl.constexpr = (BLOCK_K + GROUP - 1) // GROUP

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

    total = new_mma_accumulator(BLOCK_M, BLOCK_N)
    for step in range(1 - STAGES, steps):
        async_copy.wait_group(STAGES - 2)
        barrier()
        ahead = step + STAGES - 1
        if ahead < steps:
            stage, at = ahead % STAGES, first_step + ahead
            start_copy(
                word_tiles.index(stage),
                words_ptr + at * tile_words * N,
                N,
                tile_words,
                N - first_column,
            )
            start_copy(
                affine_tiles.index(stage),
                affine_ptr + at * BLOCK_K // GROUP * N,
                N,
                tile_groups,
                N - first_column,
            )
            if PDL and ahead == 0:  # The first weights load while the previous kernel ends.
                pdl_wait()
            start_copy(x_tiles.index(stage), x_ptr + at * BLOCK_K, K, M - first_row, BLOCK_K)
        async_copy.commit_group()
        if step >= 0:
            stage = step % STAGES
            tiles = (word_tiles.index(stage), affine_tiles.index(stage), x_tiles.index(stage))
            total = mma_step(*tiles, total, BITS, KIND)
    if PDL:
        pdl_launch_dependents()

    epilogue(
        (mma_by_row(total),),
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
