"""The device code that writes packed weights out as 16-bit or FP8 ones."""

import triton
import triton.language as tl


@triton.jit
def unpack_kernel(
    words_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    fp8_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Unpack the first `columns` of `width` columns into a [columns, depth] matrix."""
    per_word: tl.constexpr = words_ptr.dtype.element_ty.primitive_bitwidth // BITS
    tile_words: tl.constexpr = TILE_DEPTH // per_word
    column = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[:, None]
    word = tl.program_id(0) * tile_words + tl.arange(0, tile_words)[None, :]
    inside = (column < columns) & (word * per_word < depth)

    words = tl.load(words_ptr + word.to(tl.int64) * width + column, inside).to(tl.int32)
    dtype: tl.constexpr = affine_ptr.dtype.element_ty
    both_ptr = affine_ptr.to(tl.pointer_type(tl.int32))
    affine = tl.load(both_ptr + word * per_word // GROUP * width + column, inside)[:, :, None]
    scale = affine.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    offset = (affine >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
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
    weights = weights.to(out_ptr.dtype.element_ty).reshape(TILE_WIDTH, TILE_DEPTH)

    at = tl.program_id(0) * TILE_DEPTH + tl.arange(0, TILE_DEPTH)[None, :]
    tl.store(out_ptr + column * depth + at, weights, (column < columns) & (at < depth))
