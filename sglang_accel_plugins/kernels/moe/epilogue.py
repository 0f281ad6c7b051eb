"""Device code that turns a tile's sums into an expert's results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_accel_plugins.kernels.wna16.device_common import barrier, store_layout


@gluon.jit
def _times_sigmoid(x: gl.tensor, argument: gl.tensor) -> gl.tensor:
    """Triton's own exp and division take twice the instructions, for subnormal numbers' sake."""
    sigmoid: gl.constexpr = (
        "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    )
    power = argument * -1.4426950408889634  # log2(e)
    return x * gl.inline_asm_elementwise(sigmoid, "=f,f", [power], gl.float32, True, 1)


@gluon.jit
def _activate(
    gate: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    ALPHA: gl.constexpr,
    LIMIT: gl.constexpr,
) -> gl.tensor:
    """The constants are the fields of an `ExpertActivation`."""
    if GATED:
        gate, up = gate.reshape(gate.shape[0], gate.shape[1] // 2, 2).split()
    if LIMIT is not None:
        gate, up = gl.minimum(gate, LIMIT), gl.maximum(gl.minimum(up, LIMIT), -LIMIT)
    if ALPHA is not None:
        result, up = _times_sigmoid(gate, ALPHA * gate), up + 1
    elif FUNCTION == "silu":
        result = _times_sigmoid(gate, gate)
    elif FUNCTION == "gelu":
        result = 0.5 * gate * (1 + gl.erf(gate * 0.5**0.5))
    elif FUNCTION == "gelu_tanh":  # The factor is 2 * sqrt(2 / pi).
        result = _times_sigmoid(gate, 1.5957691216 * gate * (1 + 0.044715 * gate * gate))
    else:
        result = gl.maximum(gate, 0) * gl.maximum(gate, 0)
    if GATED:
        result *= up
    return result


@gluon.jit
def _shared(values: gl.tensor) -> gl.shared_memory_descriptor:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(values.dtype, values.shape, plain, values)


@gluon.jit
def read_rows(
    slots: gl.tensor, x_scales_ptr: gl.tensor, routing_ptr: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """In shared memory: the slots, and each one's factors before and after the bias."""
    early = gl.full(slots.shape, 1, gl.float32, slots.type.layout)
    late = early
    if x_scales_ptr is not None:
        early = gl.load(x_scales_ptr + slots // S.slots_in_row, slots >= 0, 0.0)
    if routing_ptr is not None:
        late = gl.load(routing_ptr + slots // S.split_k, slots >= 0, 0.0) * S.scale
    if not S.biases:
        early *= late
    return _shared(slots), _shared(early), _shared(late)


@gluon.jit
def store_by_slot(
    sums: gl.tensor,
    rows: gl.tuple,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    first_column: gl.tensor,
    S: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    sums *= rows[1].load(by_row)[:, None]
    if S.biases:
        own = first_column + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
        sums += gl.load(bias_ptr + own, own < S.biases, 0.0)[None, :]
        sums *= rows[2].load(by_row)[:, None]
    if S.function is not None:
        sums = _activate(sums, S.function, S.is_gated, S.alpha, S.limit)

    halves: gl.constexpr = 2 if S.is_gated else 1
    result = sums.to(out_ptr.dtype.element_ty)
    if result.shape[0] >= 64:  # Else a thread would store only a few bytes at a time.
        result = gl.convert_layout(result, store_layout(result.shape[1], gl.num_warps()))
    layout: gl.constexpr = result.type.layout
    slot = rows[0].load(gl.SliceLayout(1, layout))[:, None]
    column = (
        gl.multiple_of(first_column // halves, 16)
        + gl.arange(0, result.shape[1], gl.SliceLayout(0, layout))[None, :]
    )
    gl.store(
        out_ptr + (slot * (S.n // halves) + column), result, (slot >= 0) & (column < S.n // halves)
    )


@gluon.constexpr_function
def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@gluon.jit
def sum_if_last(
    by_slot_ptr: gl.tensor,
    ids_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    out_ptr: gl.tensor,
    S: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> None:
    """With a program for each slot: the last of a token's adds up their results, in order."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, gl.num_warps()], [1, 0])
    count: gl.constexpr = S.top_k * S.split_k
    token = gl.program_id(1) // count
    choice = gl.arange(0, _power_of_two(count), gl.SliceLayout(1, layout))[:, None]
    column = gl.program_id(0) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    slot = token * count + choice
    expert = gl.load(ids_ptr + slot // S.split_k, choice < count, -1)
    barrier()
    counters_ptr += token * gl.num_programs(0) + gl.program_id(0)
    if gl.atomic_add(counters_ptr, 1, sem="acq_rel") == count - 1:
        gl.store(counters_ptr, 0)
        inside = (expert >= 0) & (expert < S.experts) & (column < S.n)[None, :]
        parts = gl.load(
            by_slot_ptr + slot * S.n + column[None, :], inside, 0.0, cache_modifier=".cg"
        )
        total = gl.sum(parts.to(gl.float32), 0).to(out_ptr.dtype.element_ty)
        gl.store(out_ptr + token * S.n + column, total, column < S.n)
