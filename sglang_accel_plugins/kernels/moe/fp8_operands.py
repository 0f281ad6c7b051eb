"""Device code for both FP8 operands of the grouped GEMM, which share an order along K.

In the natural order, two lanes read each word and shuffle its codes into place. Here a lane keeps
four whole words of each 128 inputs, and the activations are reordered to match as they are
quantized. That is worth it for experts, whose weights meet few tokens each.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_accel_plugins.kernels.norm_act.kernels import scale_by_token
from sglang_accel_plugins.kernels.pdl import pdl_begin
from sglang_accel_plugins.kernels.wna16.codes import halves
from sglang_accel_plugins.kernels.wna16.hopper_operands import scaling, without

BLOCK_K = tl.constexpr(128)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each row, which it pads with zeros to a multiple of BLOCK_K."""
    pdl_begin(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    x = tl.load(x_ptr + row * K + column, column < K, 0).to(tl.float32)
    codes = scale_by_token(x, scales_ptr).to(tl.float8e4nv)
    # A word's codes 0, 4, 1 and 5 share a register, and so do 2, 6, 3 and 7. So [block, lane, word,
    # half, register, nibble] becomes [block, word, register, lane, nibble, half].
    codes = codes.reshape(TILE // BLOCK_K, 4, 4, 2, 2, 2).permute(0, 2, 4, 1, 5, 3).reshape(TILE)
    tl.store(codes_ptr + row * PADDED_K + column, codes, column < PADDED_K)


@gluon.constexpr_function
def _layout(columns: int, warps: int) -> gl.BlockedLayout:
    """Of [lane, word, column, code]."""
    return gl.BlockedLayout(
        [1, 4, columns // (8 * warps), 8], [4, 1, 8, 1], [1, 1, warps, 1], [3, 1, 0, 2]
    )


@gluon.constexpr_function
def inverses_layout(columns: int, warps: int) -> gl.SliceLayout:
    return without(_layout(columns, warps), 0, 1, 3)


@gluon.constexpr_function
def _rounding(kind: str) -> str:
    """PTX from the word $2 to eight FP8 weights. The halves of $10 are their scale and offset.

    With these exponents, fp16 reads 1,024 plus a byte's low code, or 64 plus its high one.
    """
    nibbles = ((0x000F, 0x6400, 0x08), (0x00F0, 0x5400, 0x80))
    pairs = "".join(
        f"lop3.b32 a, {word}, {mask * 0x10001}, {exponent * 0x10001}, 0xEA;"
        + scaling(kind, exponent * 0x10001, middle * 0x10001, "scale", "offset")
        + f"cvt.rn.satfinite.e4m3x2.f16x2 p{2 * byte + high}, a;"
        for byte, word in enumerate(("$2", "next"))
        for high, (mask, exponent, middle) in enumerate(nibbles)
    )
    return (
        "{ .reg .b32 a, base, next, scale, offset; .reg .b16 s, o, p<4>;"
        "mov.b32 {s, o}, $10; mov.b32 scale, {s, s}; mov.b32 offset, {o, o};"
        f"shr.b32 next, $2, 8; {pairs} mov.b32 $0, {{p0, p1}}; mov.b32 $1, {{p2, p3}}; }}"
    )


@gluon.jit
def fp8_operand(
    word_tile: gl.shared_memory_descriptor,
    affine_tile: gl.shared_memory_descriptor,
    inverses: gl.tensor,
    KIND: gl.constexpr,
    dtype: gl.constexpr,
) -> gl.tensor:
    """Dequantize 4-bit codes to [N, BLOCK_K]. `inverses` is 1 / each column's FP8 scale."""
    columns: gl.constexpr = word_tile.shape[1]
    groups: gl.constexpr = affine_tile.shape[0]
    warps: gl.constexpr = gl.num_warps()
    own: gl.constexpr = columns // (8 * warps)
    layout: gl.constexpr = _layout(columns, warps)

    words = word_tile.load(gl.BlockedLayout([4, own], [4, 8], [1, warps], [0, 1]))
    words = words.reshape(groups, 16 // groups, columns)
    by_group: gl.constexpr = gl.SliceLayout(1, words.type.layout)
    inverses = gl.convert_layout(inverses, gl.SliceLayout(0, by_group), assert_trivial=True)
    scale, offset = halves(affine_tile.load(by_group), dtype)
    of_offset = 1.0 if KIND == "zero" else inverses[None, :]
    scaled = [scale.to(gl.float32) * inverses[None, :], offset.to(gl.float32) * of_offset]
    to_fp16: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
    affine = gl.inline_asm_elementwise(to_fp16, "=r,f,f", scaled, gl.int32, True, 1)
    affine, _ = gl.broadcast(affine[:, None, :], words)
    sources = [_for_each_code(words, layout), _for_each_code(affine, layout)]
    rounding: gl.constexpr = _rounding(KIND)
    constraints: gl.constexpr = "=r,=r" + ",r" * 16
    weights = gl.inline_asm_elementwise(rounding, constraints, sources, gl.float8e4nv, True, 8)

    weights = weights.reshape(4, 4, warps, 8, own // 2, 2, 2, 4)
    return weights.permute(4, 2, 5, 3, 1, 6, 0, 7).reshape(columns, BLOCK_K)


@gluon.jit
def _for_each_code(of_words: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    of_words = of_words.reshape(4, 4, of_words.shape[2])
    of_words = gl.convert_layout(of_words, gl.SliceLayout(3, layout), assert_trivial=True)
    return of_words[:, :, :, None] + gl.zeros([1, 1, 1, 8], gl.int32, layout)
