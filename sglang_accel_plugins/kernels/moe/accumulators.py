"""Device code for the grouped GEMM's sums: one accumulator for each band of a tile.

The bands share the dequantized weights. Only `wgmma` has more than one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from sglang_accel_plugins.kernels.moe.fp8_operands import fp8_operand
from sglang_accel_plugins.kernels.wna16.hopper_accumulators import (
    by_row,
    new_accumulator,
    start_wgmma,
)
from sglang_accel_plugins.kernels.wna16.hopper_operands import weight_operand
from sglang_accel_plugins.kernels.wna16.mma_operands import (
    mma_by_row,
    mma_step,
    new_mma_accumulator,
)


@gluon.jit
def new_totals(bands: gl.tuple, T: gl.constexpr) -> gl.tuple:
    if T.wgmma:
        totals = [hopper.warpgroup_mma_init(new_accumulator(band, T.block_n)) for band in bands]
    else:
        totals = [new_mma_accumulator(bands[0].shape[1], T.block_n)]
    return totals


@gluon.jit
def multiply(
    stages: gl.tuple,
    stage: gl.tensor,
    totals: gl.tuple,
    inverses: gl.tensor,
    dtype: gl.constexpr,
    S: gl.constexpr,
    T: gl.constexpr,
) -> gl.tuple:
    """Add one stage's product. With `wgmma`, that is only started."""
    bands, words, affine = stages[0], stages[1].index(stage), stages[2].index(stage)
    if bands[0].dtype.is_fp8():
        operand = fp8_operand(words, affine, inverses, S.kind, dtype)
    elif T.wgmma:
        operand = weight_operand(words, affine, S.bits, S.kind, dtype)
    if T.wgmma:
        totals = start_wgmma(operand, bands, stage, totals)
    elif bands[0].dtype.is_fp8():
        mma: gl.constexpr = totals[0].type.layout
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, mma, 4), assert_trivial=True)
        x = bands[0].index(stage).permute((1, 0)).load(gl.DotOperandLayout(1, mma, 4))
        totals = (mma_v2(operand, x, totals[0]),)
    else:
        totals = (mma_step(words, affine, bands[0].index(stage), totals[0], S.bits, S.kind),)
    return totals


@gluon.jit
def finish(totals: gl.tuple, IN_FP8: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Each band's sums as [rows, columns]."""
    if T.wgmma:
        sums = [by_row(hopper.warpgroup_mma_wait(0, [total])) for total in totals]
    elif IN_FP8:
        sums = [by_row(totals[0])]
    else:
        sums = [mma_by_row(totals[0])]
    return sums
