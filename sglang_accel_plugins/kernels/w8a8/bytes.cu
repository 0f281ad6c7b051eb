// The cluster GEMM for 8-bit weights and activations. Both go to `wgmma` as they are.

#include "bytes.cuh"

struct Output {
#if GATED
    using Result = unsigned char;
#else
    using Result = u32;
#endif
    Result* results;
    const u16* bias;
    const float *scales, *token_scales, *gated_scale;
    float per_group;  // One over the columns that share a scale.
    u32 token_stride, n;

    struct Pair {
        float2 scales, bias;
    };

    static constexpr bool SCALED = true;
    DEVICE int stride() const { return token_stride; }
    DEVICE const float* token_scale(int token) const { return token_scales + token * token_stride; }

    // A division by way of floats is far shorter, and exact for up to 2 ** 20 columns.
    DEVICE float scale(u32 column) const {
        return __ldg(scales + int((column + 0.5f) * per_group));
    }

    DEVICE Pair pair(u32 column) const {
        const u32 left = GATED ? column / 2 : column, right = left + (GATED ? n / 2 : 1);
        const float inverse = GATED ? __fdividef(1, __ldg(gated_scale)) : 1;
        Pair pair = {{scale(left), scale(right) * inverse}};
        if (bias) pair.bias = {widened(__ldg(bias + left)), widened(__ldg(bias + right)) * inverse};
        return pair;
    }

    DEVICE Result result(const Pair& pair, float scale, float2 sums) const {
        const float left = sums.x * scale * pair.scales.x + pair.bias.x;
        const float right = sums.y * scale * pair.scales.y + pair.bias.y;
        if (!GATED) return rounded(left, right);
        u16 code;
        const float gated = silu_for_fp8(left) * right;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(code) : "f"(gated));
        return code;
    }
};

struct Multiplier {
    DEVICE Multiplier(const Output&, const Lane&, const Tile&, int) {}

    DEVICE void add(Totals& totals, const Stage& stage, const Lane& lane) const {
        wgmma_fence();
#pragma unroll
        for (int unit = 0; unit < SLICES * TILES; ++unit) {
            const int slice = lane.slice(unit / TILES), i = unit % TILES;
            const u32 codes =
                wgmma_place(stage.weights()) + (slice * BLOCK_N + lane.tile(i) / 4 * 64) * 8;
            const u32 x = wgmma_place(stage.x()) + slice * BLOCK_M * 8;
#pragma unroll
            for (int j = 0; j < 4; ++j) wgmma(totals[i], codes + 2 * j, x + 2 * j);
        }
        wgmma_commit();
        wgmma_wait<0>();
    }
};

#include "gemm.cuh"
