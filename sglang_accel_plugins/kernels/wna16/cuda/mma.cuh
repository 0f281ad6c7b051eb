// The main loop for few tokens, on `mma`. A stage holds its words as [tile, row, 16 columns].
//
// A sum does not depend on the order of its terms. So each lane keeps whole words, and x is put in
// the order of their codes. A word has PAIRS of them, which lie half a word apart.

constexpr int PAIRS = 16 / BITS;

DEVICE void load_x(u32 (&x)[PAIRS], u32 address) {
    u32 plain[PAIRS];
    if constexpr (BITS == 4)
        *reinterpret_cast<uint4*>(plain) = shared<uint4>(address);
    else
        *reinterpret_cast<uint2*>(plain) = shared<uint2>(address);
#pragma unroll
    for (int p = 0; p < PAIRS; ++p)
        x[p] = prmt(plain[p / 2], plain[(p + PAIRS) / 2], p % 2 ? 0x7632 : 0x5410);
}

DEVICE u32 second_pair(u32 codes, u32 affine) {
    return BITS == 4 ? weight_pair<4, 4>(codes, affine) : weight_pair<0, 0>(codes >> 8, affine);
}

DEVICE void add_slice(Totals& totals, const Stage& stage, const Lane& lane, int tokens, int slice) {
    uint2 affine[TILES];
#pragma unroll
    for (int j = 0; j < BITS / 2; ++j) {
        // In this order, the lanes that load together meet in no bank, under either swizzle.
        const int row = j / 2 * 8 + 2 * lane.t + ((lane.t ^ j) & 1);
        u32 x[OCTETS][PAIRS];
        const u32 x_row = slice * tokens + lane.g % BLOCK_M;
#pragma unroll
        for (int o = 0; o < OCTETS; ++o)
            load_x(x[o], stage.x() + swizzled<128>(x_row * 128 + row * 4 * PAIRS) + o * 1024);
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
            if (j == 0 || (j == 2 && GROUP < 64))
                affine[i] =
                    affine_of(stage, lane, i, slice * 64 + (GROUP < 64 ? row * 2 * PAIRS : 0));
            const u32 first = stage.weights() + (lane.tile(i) * ROWS + slice * 2 * BITS) * 64;
            const uint2 words = shared<uint2>(first + swizzled<64>(row * 64 + lane.g * 8));
#pragma unroll
            for (int p = 0; p < PAIRS; p += 2) {
                const uint2 codes = {words.x >> p * BITS, words.y >> p * BITS};
                const u32 weights[4] = {
                    weight_pair<0, 0>(codes.x, affine[i].x),
                    weight_pair<0, 0>(codes.y, affine[i].y),
                    second_pair(codes.x, affine[i].x),
                    second_pair(codes.y, affine[i].y),
                };
#pragma unroll
                for (int o = 0; o < OCTETS; ++o)
                    mma(totals[i] + 4 * o, weights, x[o][p], x[o][p + 1]);
            }
        }
    }
}

DEVICE void add_stage(Totals& totals, const Stage& stage, const Lane& lane, int tokens) {
#pragma unroll
    for (int i = 0; i < SLICES; ++i)
        add_slice(totals, stage, lane, BLOCK_M == 1 ? 1 : tokens, lane.slice(i));
}
