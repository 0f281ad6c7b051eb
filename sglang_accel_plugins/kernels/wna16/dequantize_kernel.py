"""The device code that writes packed weights out as 16-bit or FP8 ones."""

import triton
import triton.language as tl


@triton.jit
def dequantize_kernel(
    words_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    fp8_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    columns: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Dequantize the first `columns` of N outputs into a [columns, K] matrix."""
    per_word: tl.constexpr = words_ptr.dtype.element_ty.primitive_bitwidth // BITS
    tile_words: tl.constexpr = BLOCK_K // per_word
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    word = tl.program_id(0) * tile_words + tl.arange(0, tile_words)[None, :]
    inside = (column < columns) & (word * per_word < K)

    words = tl.load(words_ptr + word.to(tl.int64) * N + column, inside).to(tl.int32)
    dtype: tl.constexpr = affine_ptr.dtype.element_ty
    both_ptr = affine_ptr.to(tl.pointer_type(tl.int32))
    affine = tl.load(both_ptr + word * per_word // GROUP * N + column, inside)[:, :, None]
    scale = affine.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    offset = (affine >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    if KIND == "zero":
        offset *= -scale
    if fp8_scales_ptr is not None:
        inverse = 1 / tl.load(fp8_scales_ptr + column, column < columns, 1)[:, :, None]
        scale, offset = scale * inverse, offset * inverse

    codes = (words[:, :, None] >> (tl.arange(0, per_word) * BITS)) & ((1 << BITS) - 1)
    if KIND == "fp8":  # With the sign and the rest in their places, fp16 reads a 256th of it.
        codes = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16)
        codes = codes.to(tl.float16, bitcast=True).to(tl.float32)
    else:  # At 2**23 the last place of a float is worth one. This is faster than a conversion.
        middle: tl.constexpr = 1 << (BITS - 1) if KIND == "centered" else 0
        codes = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + middle)
    weights = (codes * scale + offset).to(dtype if fp8_scales_ptr is None else tl.float16)
    weights = weights.to(out_ptr.dtype.element_ty).reshape(BLOCK_N, BLOCK_K)

    at = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out_ptr + column * K + at, weights, (column < columns) & (at < K))
