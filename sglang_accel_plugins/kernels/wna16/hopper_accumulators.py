"""Device code for the `wgmma` accumulators, one for each band of a tile.

The weights are the first operand, so the accumulator holds the output transposed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@gluon.jit
def new_accumulator(band: gl.shared_memory_descriptor, COLUMNS: gl.constexpr) -> gl.tensor:
    height: gl.constexpr = band.shape[1]
    instruction: gl.constexpr = [16, height, 256 // band.dtype.primitive_bitwidth]
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], instruction)
    return gl.zeros([COLUMNS, height], gl.float32, mma)


@gluon.jit
def start_wgmma(
    weights: gl.tensor, bands: gl.tuple, stage: gl.tensor, totals: gl.tuple
) -> gl.tuple:
    """The bands of a tile share the weights."""
    in_register: gl.constexpr = 32 // bands[0].dtype.primitive_bitwidth
    started: gl.tuple = ()
    for i in gl.static_range(len(bands)):
        x = bands[i].index(stage)
        operand = gl.convert_layout(
            weights,
            gl.DotOperandLayout(0, totals[i].type.tensor_type.layout, in_register),
            assert_trivial=True,
        )
        started += (hopper.warpgroup_mma(operand, x.permute((1, 0)), totals[i], is_async=True),)
    return started


@gluon.jit
def wait_wgmma(totals: gl.tuple, STEPS_LEFT: gl.constexpr) -> gl.tuple:
    waited = [hopper.warpgroup_mma_wait(len(totals) * STEPS_LEFT, [each]) for each in totals]
    return [hopper.warpgroup_mma_init(each) for each in waited]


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
def by_row(total: gl.tensor) -> gl.tensor:
    columns: gl.constexpr = total.shape[0]
    height: gl.constexpr = total.shape[1]
    warps: gl.constexpr = gl.num_warps()
    total = total.reshape(columns // (16 * warps), warps, 2, 8, height)
    total = total.permute(4, 1, 3, 0, 2).reshape(height, columns)
    return gl.convert_layout(total, _result_layout(height, columns, warps), assert_trivial=True)


@gluon.jit
def column_scales(
    pointer: gl.tensor, N: gl.tensor, COLUMNS: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    column = gl.program_id(1) * COLUMNS + gl.arange(0, COLUMNS, layout)
    return gl.load(pointer + column, column < N, 1.0)


@gluon.jit
def scale_accumulator(
    total: gl.tensor, span: gl.tuple, scales: gl.tuple, N: gl.tensor
) -> gl.tensor:
    height: gl.constexpr = total.shape[0]
    layout: gl.constexpr = total.type.layout
    # Added up as pointers, the addresses differ by constants and need no registers.
    first_ptr, within = scales[0] + span[0], gl.arange(0, height, gl.SliceLayout(1, layout))
    half_ptr = gl.where(within < height // 2, first_ptr, first_ptr - span[1])
    total *= gl.load(half_ptr + within)[:, None]
    by_column = column_scales(scales[1], N, total.shape[1], gl.SliceLayout(0, layout))
    return total * by_column[None, :]
