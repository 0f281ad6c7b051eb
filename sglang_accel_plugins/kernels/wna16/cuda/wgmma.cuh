// The main loop on `wgmma`. A stage holds its words as [row, column].
//
// `wgmma` reads x from shared memory, which fixes the order along K. So the lanes of a column read
// the same words, and each picks its own codes.

// `pick` puts a byte in each half: the same one for 4-bit codes.
DEVICE u32 picked_pair(u32 word, u32 pick, u32 affine) {
    return weight_pair<0, BITS == 4 ? 4 : 0>(prmt(word, 0, pick), affine);
}

DEVICE u32 fp8_quad(u32 word, u32 pick, u32 affine) {
    u32 quad;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
        "cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(quad)
        : "r"(picked_pair(word, pick, affine)), "r"(picked_pair(word, pick + 0x101, affine)));
    return quad;
}

// In fp16, and over the column's FP8 scale.
DEVICE u32 rescaled(u32 affine, float inverse) {
#if BF16  // It has the range for the inverse, which is a power of two.
    const u32 both = prmt(__float_as_uint(inverse), 0x3F80, KIND == ZERO ? 0x5432 : 0x3232);
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(affine) : "r"(both));
    const float scale = __uint_as_float(affine << 16);
    const float offset = __uint_as_float(affine & 0xFFFF0000);
#else
    const float scale = widened(affine) * inverse;
    const float offset = widened(affine >> 16) * (KIND == ZERO ? 1 : inverse);
#endif
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(affine) : "f"(offset), "f"(scale));
    return affine;
}

struct Multiplier {
    float2 inverses[TILES];

    DEVICE Multiplier(const Output& out, const Lane& lane, const Tile& tile, int n) {
#if IN_FP8
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
            const float2 scales = out.fp8_scales[min(tile.column + lane.column(i), n - 2) / 2];
            inverses[i] = {__fdividef(1, scales.x), __fdividef(1, scales.y)};  // Powers of two.
        }
#endif
    }

    // The left operand of one `wgmma`, which is the quarter `q` of a slice.
    DEVICE void dequantize(
        u32 (&weights)[4],
        uint2& affine,
        const Stage& stage,
        const Lane& lane,
        int slice,
        int i,
        int q
    ) const {
        // What four lanes take into a register each.
        constexpr int ROWS_AT_ONCE = SLICE * BITS / 256;
        const int row = slice * 8 * ROWS_AT_ONCE + (ROWS_AT_ONCE == 2 ? lane.t / 2 : 0);
        const u32 first = stage.weights() + (row * BLOCK_N + lane.column(i)) * 4;
        const u32 byte = ROWS_AT_ONCE == 2 ? lane.t % 2 * 2 : lane.t;
        const u32 pick = (BITS == 4 ? 0x4040 : 0x4140) + byte * 0x101;
#pragma unroll
        for (int j = 2 * q; j < 2 * q + 2; ++j) {
            if (j * SLICE / 8 % GROUP == 0) {
                affine = affine_of(stage, lane, i, slice * SLICE + j * SLICE / 8);
                if (IN_FP8)
                    affine = {rescaled(affine.x, inverses[i].x), rescaled(affine.y, inverses[i].y)};
            }
            const uint2 words = shared<uint2>(first + j * ROWS_AT_ONCE * BLOCK_N * 4);
            constexpr auto convert = IN_FP8 ? fp8_quad : picked_pair;
            weights[j % 2 * 2] = convert(words.x, pick, affine.x);
            weights[j % 2 * 2 + 1] = convert(words.y, pick, affine.y);
        }
    }

    static constexpr int WGMMAS = SLICES * TILES * 4;  // In a stage.
    // A batch is so many of them. Where each is long, smaller ones gain up to 4%, and else lose it.
    static constexpr int BATCH = (IN_FP8 ? BLOCK_M == 256 : BLOCK_M >= 64) ? 2 : 4;
    // Given the registers, it dequantizes one batch while the tensor cores work on the one before.
    static constexpr bool OVERLAP =
        WGMMAS > BATCH && TILES * OCTETS * 4 + 32 + 8 * BATCH <= CONSUMER_REGISTERS;

    // In one lane, `before` is the barrier that frees the previous stage. That makes arriving a
    // predicated instruction. With a branch, ptxas would wait after each `wgmma`.
    DEVICE void add(Totals& totals, const Stage& stage, const Lane& lane, u32 before = 0) const {
        const u32 first_x = wgmma_place(stage.x()) + lane.slice(0) * BLOCK_M * 8;
        uint2 affine;
#pragma unroll
        for (int at = 0; at < WGMMAS; at += BATCH) {
            const int slice = at / 4 / TILES, i = at / 4 % TILES;
            u32 weights[BATCH][4];
#pragma unroll
            for (int j = 0; j < BATCH; ++j)
                dequantize(weights[j], affine, stage, lane, lane.slice(slice), i, at % 4 + j);
            pin(weights);
            if (OVERLAP && at == 0) {
                wgmma_wait<0>();
                if (before) mbarrier_arrive(before);
            }
            wgmma_fence();
#pragma unroll
            for (int j = 0; j < BATCH; ++j)
                wgmma(totals[i], weights[j], first_x + slice * BLOCK_M * 8 + 2 * (at % 4 + j));
            wgmma_commit();
            if (OVERLAP) wgmma_wait<1>();
            else wgmma_wait<0>();
        }
    }
};

template <>
constexpr bool RUNS_ON<Multiplier> = Multiplier::OVERLAP;
