// Turns packed codes into 16-bit weights, two at a time. It rounds as codes.py does.

enum { PLAIN, CENTERED, ZERO, FP8 };

// A stage holds this many words for each column, and then [group, column, scale and offset].
constexpr int ROWS = BLOCK_K * BITS / 32;

DEVICE void fetch_affine(const TensorMap& affine, const Stage& stage, Source from, int column) {
    const u32 to = stage.weights() + ROWS * BLOCK_N * 4;
    tma_load(to, affine, column / 2, from.step * BLOCK_K / GROUP, from.matrix, stage.has_weights());
}

// The scales and offsets of a lane's two columns, at input `k` of the stage.
DEVICE uint2 affine_of(const Stage& stage, const Lane& lane, int i, u32 k) {
    return shared<uint2>(stage.weights() + ((ROWS + k / GROUP) * BLOCK_N + lane.column(i)) * 4);
}

// Weights that go on to FP8 pass through fp16, whatever the type of their scales.
#if BF16 && !IN_FP8
#define PAIR "bf16x2"
constexpr bool SUBNORMAL = true;
#else
#define PAIR "f16x2"
constexpr bool SUBNORMAL = false;
#endif

DEVICE u32 fma2(u32 a, u32 b, u32 c) {
    asm("fma.rn." PAIR " %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE u32 mul2(u32 a, u32 b) {
    asm("mul.rn." PAIR " %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 sub2(u32 a, u32 b) {
    asm("sub.rn." PAIR " %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

template <int HALF>
DEVICE u32 twice(u32 pair) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[HALF]));
    return pair;
}

// (bits & MASK) | rest, as one instruction.
template <u32 MASK>
DEVICE u32 masked(u32 bits, u32 rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "n"(MASK), "r"(rest));
    return bits;
}

// A byte, alone in a bf16, reads as its number times 2 ** -133. So a code needs no conversion, only
// a larger scale. bf16 has no room for all of that factor, and the weights come out 2 ** 64 times
// too small, with the right digits. The epilogue makes up for it.
constexpr float SUMS_FACTOR = SUBNORMAL ? 0x1p64f : 1;

DEVICE constexpr u32 bf16_powers(int low, int high) {
    return (127 + low) << 7 | (127 + high) << 23;
}

// The weights that two codes stand for. They begin at bits LOW and HIGH (0 or 4) of the two halves.
template <int LOW, int HIGH>
DEVICE u32 weight_pair(u32 codes, u32 affine) {
    constexpr u32 ONES = 1 << LOW | 1 << (16 + HIGH), MASK = ONES * ((1 << BITS) - 1);
    constexpr u32 MIDDLE = KIND == CENTERED ? ONES << (BITS - 1) : 0;
    if (SUBNORMAL)
        affine = mul2(affine, bf16_powers((KIND == FP8 ? 112 : 133) - 64, KIND == ZERO ? 0 : -64));
    u32 scale = twice<0>(affine), offset = twice<1>(affine), values;
    if constexpr (KIND == FP8) {  // All but the sign moves to where the wider type keeps it.
        constexpr int SHIFT = BF16 ? 4 : 7;
        values = masked<0x80008000>(codes << 8, codes << SHIFT & (0x7F << SHIFT) * 0x10001);
    } else if constexpr (SUBNORMAL) {
        values = codes & MASK;
        if (KIND != PLAIN) values = sub2(values, KIND == ZERO ? mul2(offset, ONES) : MIDDLE);
        if (LOW + HIGH) scale = mul2(scale, bf16_powers(-LOW, -HIGH));
    } else {  // In 1,024 and in 64, bits 0 and 4 are worth one. So OR-ing a code in adds it.
        constexpr u32 BASE = 0x64006400 - (LOW << 10) - (HIGH << 26);
        const u32 zero = KIND == ZERO ? sub2(offset, BASE | 0x80008000) : BASE + MIDDLE;
        values = sub2(masked<MASK>(codes, BASE), zero);
    }
    return KIND == ZERO ? mul2(values, scale) : fma2(values, scale, offset);
}
