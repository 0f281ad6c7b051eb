"""The source of `wgmma` for one tile height. Inline PTX has to spell out every register."""

_TYPES = {  # The instruction's K and types, then the flags after its operands.
    "bf16": ("k16.f32.bf16.bf16", "1, 1, 1, 0"),
    "f16": ("k16.f32.f16.f16", "1, 1, 1, 0"),
    "e4m3": ("k32.f32.e4m3.e4m3", "1, 1, 1"),
    "s8": ("k32.s32.s8.s8", "1"),
}


def source(height: int, bands: int, operands: str, from_registers: bool) -> str:
    """`wgmma(sums, weights, x)` adds a product. Operands in shared memory are a `wgmma_place`."""
    rows, (types, flags) = height // bands, _TYPES[operands]
    count, letter = rows // 2, "r" if operands == "s8" else "f"
    weights = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(wgmma_tile(a))']
    places = [f"%{i}" for i in range(count + len(weights) + 1)]
    sums, left = ", ".join(places[:count]), ", ".join(places[count:-1])
    left = f"{{{left}}}" if from_registers else left
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{rows}{types} {{{sums}}}, {left}, {places[-1]}, {flags};"
    )
    lines = []
    for band in range(bands):
        written = ", ".join(f'"+{letter}"(d[{band * count + i}])' for i in range(count))
        read = ", ".join([*weights, f'"l"(wgmma_tile(x + {band * rows * 8}))'])
        lines.append(f'asm volatile("{text}" : {written} : {read});')
    head = f"DEVICE void wgmma(SUM* d, {'const u32*' if from_registers else 'u32'} a, u32 x)"
    return "\n".join([head, "{", *lines, "}"])
