"""Device code that dequantizes a tile of weights into the registers that Hopper's `wgmma` takes.

`wgmma` reads the activations straight from shared memory, so the order along K is fixed.
The lanes that hold one column's weights therefore read the same words, and each picks its own
codes. The order of the columns is free, and gives each thread adjacent ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_accel_plugins.kernels.wna16.codes import halves, weight_pairs


@gluon.jit
def weight_operand(
    word_tile: gl.shared_memory_descriptor,
    affine_tile: gl.shared_memory_descriptor,
    BITS: gl.constexpr,
    KIND: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """Dequantize to [N, K], with N in the order of `wgmma`."""
    count: gl.constexpr = word_tile.shape[0]
    columns: gl.constexpr = word_tile.shape[1]
    groups: gl.constexpr = affine_tile.shape[0]
    warps: gl.constexpr = gl.num_warps()
    own: gl.constexpr = columns // (8 * warps)
    pairs: gl.constexpr = 16 // BITS
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, own], [1, 4 // pairs, pairs, 8], [1, 1, 1, warps], [2, 1, 3, 0]
    )
    by_group: gl.constexpr = gl.SliceLayout(2, layout)

    words = word_tile.load(gl.SliceLayout(0, by_group)).reshape(groups, count // groups, columns)
    words = gl.convert_layout(words, by_group, assert_trivial=True)[:, :, None, :]
    affine = affine_tile.load(gl.SliceLayout(1, by_group))[:, None, :][:, :, None, :]
    pair = gl.arange(0, pairs, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, layout))))
    pair = pair[None, :][:, None, :][:, :, :, None]
    # A lane's two codes go to the low ends of a word's halves.
    if BITS == 4:
        sources = [words, words >> 4, 0x400 + pair * 0x101]
    else:
        sources = [words, words, 0x100 + pair * 0x202]
    words = gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", sources, gl.int32, True, 1
    )
    words, affine = gl.broadcast(words, affine)
    weights = weight_pairs(words, affine, BITS, KIND, dtype)

    weights = weights.reshape(count * pairs, warps, 8, own // 2, 2, 2)
    return weights.permute(3, 1, 4, 2, 0, 5).reshape(columns, count * pairs * 2)


@gluon.constexpr_function
def _fp8_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """Of [group, word, half of the word, column, code]. FP8 has four weights in a register."""
    return gl.BlockedLayout(
        [1, 1, 1, columns // (8 * warps), 4], [1, 2, 2, 8, 1], [1, 1, 1, warps, 1], [4, 2, 1, 3, 0]
    )


@gluon.constexpr_function
def without(layout: gl.BlockedLayout, *axes: int) -> gl.SliceLayout:
    for axis in sorted(axes, reverse=True):
        layout = gl.SliceLayout(axis, layout)
    return layout


@gluon.constexpr_function
def inverses_layout(columns: int, warps: int) -> gl.SliceLayout:
    return without(_fp8_layout(columns, warps), 0, 1, 2, 4)


@gluon.constexpr_function
def scaling(kind: str, base: int, middle: int, scale: str, offset: str) -> str:
    """PTX that turns `a`, two codes plus the fp16 pair `base`, into their weights.

    `middle` is what centered codes add to the bits of `base`.
    """
    if kind == "zero":
        return (
            f"mov.b32 base, {base}; add.f16x2 base, base, {offset};"
            f"sub.f16x2 a, a, base; mul.rn.f16x2 a, a, {scale};"
        )
    return (
        f"mov.b32 base, {base + middle * (kind == 'centered')};"
        f"sub.f16x2 a, a, base; fma.rn.f16x2 a, a, {scale}, {offset};"
    )


@gluon.constexpr_function
def _fp8_rounding(kind: str) -> str:
    """PTX from two bytes of $1, which $5 picks, to four FP8 weights. $9 and $13 scale and offset.

    Each byte goes to both halves of a register. With these exponents, one half then reads 1,024
    plus the low code in fp16, and the other 64 plus the high one.
    """
    to_weights = scaling(kind, 0x54006400, 0x00800008, "$9", "$13")
    steps = "".join(
        f"prmt.b32 a, $1, 0, {pick}; lop3.b32 a, a, 0x00F0000F, 0x54006400, 0xEA;"
        f"{to_weights} cvt.rn.satfinite.e4m3x2.f16x2 {to}, a;"
        for pick, to in (("$5", "low"), ("next", "high"))
    )
    return (
        "{ .reg .b32 a, next, base; .reg .b16 low, high;"
        f"add.s32 next, $5, 0x101; {steps} mov.b32 $0, {{low, high}}; }}"
    )


@gluon.jit
def _scaled_pair(values: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """`values` * `factors` in fp16, in both halves of a word."""
    twice: gl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $1;"
    scaled = values.to(gl.float32) * factors
    return gl.inline_asm_elementwise(twice, "=r,f", [scaled], gl.int32, True, 1)


@gluon.jit
def fp8_operand(
    word_tile: gl.shared_memory_descriptor,
    affine_tile: gl.shared_memory_descriptor,
    inverses: gl.tensor,
    KIND: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """As `weight_operand`, for 4-bit codes. `inverses` is 1 / each column's FP8 scale."""
    count: gl.constexpr = word_tile.shape[0]
    columns: gl.constexpr = word_tile.shape[1]
    groups: gl.constexpr = affine_tile.shape[0]
    warps: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = _fp8_layout(columns, warps)

    words = word_tile.load(without(layout, 0, 2, 4)).reshape(groups, count // groups, columns)
    words = gl.convert_layout(words, without(layout, 2, 4), assert_trivial=True)
    by_group: gl.constexpr = without(layout, 1, 2, 4)
    affine = affine_tile.load(by_group)
    inverses = gl.convert_layout(inverses, gl.SliceLayout(0, by_group), assert_trivial=True)[
        None, :
    ]
    half = gl.arange(0, 2, without(layout, 0, 1, 3, 4))[None, None, :, None, None]
    scale, offset = halves(affine, dtype)
    sources = [
        words[:, :, None, :, None],
        half * 0x202 + gl.zeros([1, 1, 2, 1, 4], gl.int32, layout),
        _scaled_pair(scale, inverses)[:, None, None, :, None],
        _scaled_pair(offset, 1.0 if KIND == "zero" else inverses)[:, None, None, :, None],
    ]
    rounding: gl.constexpr = _fp8_rounding(KIND)
    constraints: gl.constexpr = "=r" + ",r" * 16
    weights = gl.inline_asm_elementwise(rounding, constraints, sources, gl.float8e4nv, True, 4)

    weights = weights.reshape(count * 2, warps, 8, columns // (16 * warps), 2, 4)
    return weights.permute(3, 1, 4, 2, 0, 5).reshape(columns, count * 8)
