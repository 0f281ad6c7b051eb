// The cluster GEMM for FP8 weights with a scale for each block, and 16-bit activations.
//
// The codes are widened exactly. A block spans 128 inputs, and its sums are scaled in fp32.

#include "bytes.cuh"

struct Output {
    using Result = u32;
    Result* results;
    const u16* bias;
    const float* scales;
    u32 row_group, blocks;  // `blocks` span K.

    static constexpr bool SCALED = false;
    DEVICE int stride() const { return 0; }
    DEVICE const float* token_scale(int) const { return nullptr; }

    DEVICE float2 pair(int column) const {
        if (!bias) return {};
        return {widened(__ldg(bias + column)), widened(__ldg(bias + column + 1))};
    }

    DEVICE Result result(float2 biases, float, float2 sums) const {
        return rounded(sums.x + biases.x, sums.y + biases.y);
    }
};

DEVICE u32 widened_pair(u16 codes) {
#if BF16
    // Each code fills a half with its sign, and moves to where bf16 keeps it. 2 ** 120 is the
    // difference of the exponents' biases.
    u32 both = prmt(codes, 0, 0x9180) << 4 & 0x87F087F0;
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(both) : "r"(0x7B807B80));
#else
    u32 both;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(codes));
#endif
    return both;
}

struct Multiplier {
    static constexpr int BLOCKS = SLICES / 2;  // For each warp in a stage.
    const Output& out;
    u32 first_scales[TILES][2], block;

    DEVICE Multiplier(const Output& out, const Lane& lane, const Tile& tile, int n)
        : out(out), block(tile.first_step * (BLOCK_K / 128) + lane.warp_k * BLOCKS) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            const u32 column = min(tile.column + lane.column(i / 2) + i % 2, n - 1);
            first_scales[i / 2][i % 2] = column / out.row_group * out.blocks;
        }
    }

    // The sums of one block and one tile of columns.
    DEVICE void multiply(
        float (&sums)[OCTETS * 4], const Stage& stage, const Lane& lane, int slice, int i
    ) const {
        const u32 row = stage.weights() + (slice / 2 * BLOCK_N + lane.tile(i) * 16 + lane.g) * 128;
        pin(sums);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 weights[4][4];
#pragma unroll
            for (int j = 0; j < 16; ++j) {
                const u32 sixteen = row + j % 2 * 1024 + ((4 * half + j / 4) ^ lane.g) * 16;
                const u16 codes = shared<u16>(sixteen + (j & 2) * 4 + 2 * lane.t);
                weights[j / 4][j % 4] = widened_pair(codes);
            }
            pin(weights);
            wgmma_fence();
            const u32 x = wgmma_place(stage.x()) + (slice + half) * BLOCK_M * 8;
#pragma unroll
            for (int j = 0; j < 4; ++j) wgmma(sums, weights[j], x + 2 * j);
            wgmma_commit();
        }
        wgmma_wait<0>();
        pin(sums);
    }

    DEVICE void add(Totals& totals, const Stage& stage, const Lane& lane) {
#pragma unroll
        for (int unit = 0; unit < BLOCKS * TILES; ++unit) {
            const int i = unit % TILES;
            const u32 own = min(block + unit / TILES, out.blocks - 1);
            const float left = __ldg(out.scales + first_scales[i][0] + own);
            const float right = __ldg(out.scales + first_scales[i][1] + own);
            float sums[OCTETS * 4] = {};
            multiply(sums, stage, lane, lane.slice(unit / TILES * 2), i);
#pragma unroll
            for (int j = 0; j < OCTETS * 4; ++j) totals[i][j] += sums[j] * (j & 2 ? right : left);
        }
        block += BLOCK_K / 128;
    }
};

#include "gemm.cuh"
