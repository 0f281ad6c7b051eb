"""Device code that the kernels for packed weights share. It is in Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # Its name in Triton 3.6.
NO_SPLIT_BLOCK_M = 256
"""From this BLOCK_M on, no registers are left for the split-K reduction."""
_NO_SPLIT_BLOCK_M = gl.constexpr(NO_SPLIT_BLOCK_M)


@gluon.jit
def pdl_wait() -> None:
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def pdl_launch_dependents() -> None:
    gl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1
    )


@gluon.constexpr_function
def store_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """Each thread has 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])


@gluon.jit
def _places(values: gl.tensor, span: gl.tuple, M: gl.tensor, N: gl.tensor) -> gl.tuple:
    """For this program's tile of a matrix: its columns, its offsets, and which of those exist."""
    layout: gl.constexpr = values.type.layout
    columns: gl.constexpr = values.shape[1]
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
    row += gl.where(row < values.shape[0] // 2, span[0], span[0] - span[1])
    column = gl.program_id(1) * columns + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]
    return column, row * N + column, (row < M) & (column < N)


@gluon.jit
def _reduced(
    like: gl.tensor, places: gl.tuple, partial_ptr: gl.tensor, size: gl.tensor
) -> gl.tensor:
    """The split-K reduction, in a fixed order."""
    _, place, inside = places
    total, split_k = gl.zeros_like(like), gl.num_programs(2)
    batch: gl.constexpr = max(1, 2048 * gl.num_warps() // total.numel)
    for first in range(0, split_k, batch):
        for i in gl.static_range(batch):
            share = partial_ptr + (first + i) * size + place
            total += gl.load(share, inside & (first + i < split_k), 0.0, cache_modifier=".cg")
    return total


@gluon.jit
def _store_result(
    total: gl.tensor,
    span: gl.tuple,
    places: gl.tuple,
    out_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    has_bias: gl.tensor,
    GATED: gl.constexpr,
) -> None:
    column, place, inside = places
    if has_bias:
        total += gl.load(bias_ptr + column, column < N).to(gl.float32)
    if GATED:
        gate, up = total.reshape(total.shape[0], total.shape[1] // 2, 2).split()
        result = (gate / (1 + gl.exp(-gate)) * up).to(out_ptr.dtype.element_ty)
        if result.shape[0] >= 64:  # Else a thread would store only two or four bytes at a time.
            result = gl.convert_layout(result, store_layout(result.shape[1], gl.num_warps()))
        _, half_place, half_inside = _places(result, span, M, N // 16 * 8)
        gl.store(out_ptr + half_place, result, half_inside)
    else:
        gl.store(out_ptr + place, total.to(out_ptr.dtype.element_ty), inside)


@gluon.jit
def epilogue(
    totals: gl.tuple,
    spans: gl.tuple,
    out_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    has_bias: gl.tensor,
    GATED: gl.constexpr,
) -> None:
    """Store this program's tile of the output. The grid is (M tiles, N tiles, split-K).

    A tile comes in bands of tokens, the tallest first. A band's span is its first token, and how
    many tokens of its first half the second half repeats.

    With split-K, each program stores its sum in fp32 and the last one to finish adds them up. So
    there is one launch, and results are repeatable.
    """
    places: gl.tuple = ()
    for i in gl.static_range(len(totals)):
        places += (_places(totals[i], spans[i], M, N),)
    split_k = gl.num_programs(2)
    last = split_k == 1
    if totals[0].shape[0] < _NO_SPLIT_BLOCK_M and split_k > 1:
        for i in gl.static_range(len(totals)):
            _, place, inside = places[i]
            gl.store(partial_ptr + gl.program_id(2) * M * N + place, totals[i], inside)
        barrier()
        counters_ptr += gl.program_id(0) * gl.num_programs(1) + gl.program_id(1)
        last = gl.atomic_add(counters_ptr, 1, sem="acq_rel") == split_k - 1
        if last:
            gl.store(counters_ptr, 0)
            added: gl.tuple = ()
            for i in gl.static_range(len(totals)):
                added += (_reduced(totals[i], places[i], partial_ptr, M * N),)
            totals = added
    if last:
        for i in gl.static_range(len(totals)):
            _store_result(totals[i], spans[i], places[i], out_ptr, bias_ptr, M, N, has_bias, GATED)
