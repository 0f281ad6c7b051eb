"""Device code that turns packed codes into 16-bit weights, two at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def halves(pairs: gl.tensor, dtype: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    low = pairs.to(gl.int16).to(dtype, bitcast=True)
    return low, (pairs >> 16).to(gl.int16).to(dtype, bitcast=True)


@gluon.jit
def _integers(
    words: gl.tensor, MASK: gl.constexpr, INVERT: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """Some low bits of each half of a word, plus 1,024 in fp16 or 128 in bf16, along a new axis."""
    # With these exponents the last place is worth one, so OR-ing bits in adds them.
    exponents: gl.constexpr = 0x64006400 if dtype == gl.float16 else 0x43004300
    table: gl.constexpr = 0xAE if INVERT else 0xEA
    and_or: gl.constexpr = f"lop3.b32 $0, $1, {MASK * 0x10001}, {exponents}, {table};"
    pairs = gl.inline_asm_elementwise(and_or, "=r,r", [words], gl.int32, True, 1)
    low, high = halves(pairs, dtype)
    return gl.join(low, high)


@gluon.jit
def _small_floats(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The low byte of each half of a word, as FP8 over 256, along a new axis."""
    # All but the sign moves to where the wider type keeps it. In fp16, that divides by 256.
    shift: gl.constexpr = 7 if dtype == gl.float16 else 4
    rest: gl.constexpr = (0x7F << shift) * 0x10001
    move: gl.constexpr = (
        f"{{ .reg .b32 a, b; shl.b32 a, $1, 8; shl.b32 b, $1, {shift}; and.b32 b, b, {rest};"
        f"lop3.b32 $0, a, 0x80008000, b, 0xEA; }}"
    )
    low, high = halves(gl.inline_asm_elementwise(move, "=r,r", [words], gl.int32, True, 1), dtype)
    values = gl.join(low, high)
    if dtype == gl.bfloat16:
        values *= 2.0**112
    return values


@gluon.constexpr_function
def _about_zero_points(bits: int, is_fp16: bool) -> str:
    """PTX from the codes in $1 and the scale and zero point in $2 to two weights.

    Only the last step rounds. Written in Gluon, this gets two more shuffles for each pair.
    """
    fma, base, one = ("f16x2", 0x6400, 0x3C00) if is_fp16 else ("bf16x2", 0x4300, 0x3F80)
    fma, base, one, sign = f"fma.rn.{fma}", base * 0x10001, one * 0x10001, 0x80008000
    if bits == 8 and not is_fp16:  # As in `_with_offsets`, the code less 128 comes from two parts.
        shift = base
        code = (
            f"lop3.b32 a, $1, 0x7F007F, {base}, 0xEA; lop3.b32 top, $1, 0x800080, {base}, 0xAE;"
            f"{fma} a, top, minus, a;"
        )
    else:
        shift, code = base | sign, f"lop3.b32 a, $1, {((1 << bits) - 1) * 0x10001}, {base}, 0xEA;"
    return (
        "{ .reg .b32 a, top, s, z, c, minus; .reg .b16 low, high; mov.b32 {low, high}, $2;"
        f"mov.b32 s, {{low, low}}; mov.b32 z, {{high, high}}; mov.b32 minus, {one | sign};"
        f"mov.b32 c, {shift}; {fma} z, z, minus, c; {code}"
        f"mov.b32 c, {one}; {fma} a, a, c, z; mov.b32 c, {sign}; {fma} $0, a, s, c; }}"
    )


@gluon.jit
def weight_pairs(
    words: gl.tensor, affine: gl.tensor, BITS: gl.constexpr, KIND: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """The weights that the lowest code of each half of a word stands for, along a new axis."""
    if KIND == "zero":
        ptx: gl.constexpr = _about_zero_points(BITS, dtype == gl.float16)
        pairs = gl.inline_asm_elementwise(ptx, "=r,r,r", [words, affine], gl.int32, True, 1)
        low, high = halves(pairs, dtype)
        weights = gl.join(low, high)
    else:
        weights = _with_offsets(words, affine, BITS, KIND, dtype)
    return weights


@gluon.jit
def _with_offsets(
    words: gl.tensor, affine: gl.tensor, BITS: gl.constexpr, KIND: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    middle: gl.constexpr = 1 << (BITS - 1) if KIND == "centered" else 0
    if KIND == "fp8":
        codes = _small_floats(words, dtype)
    elif BITS == 8 and dtype == gl.bfloat16:
        # The top bit has no room there. Inverted, it makes a 256 of the 128 that is taken off.
        codes = _integers(words, 0x7F, False, dtype) - _integers(words, 0x80, True, dtype)
        if middle == 0:
            codes += 128.0
    else:
        base: gl.constexpr = 1024.0 if dtype == gl.float16 else 128.0
        codes = _integers(words, (1 << BITS) - 1, False, dtype) - (base + middle)
    scale, offset = halves(affine, dtype)
    return gl.fma(codes, gl.join(scale, scale), gl.join(offset, offset))
