// The cluster GEMM for packed weights. cluster.py defines the constants that tile.py does not.

#include "codes.cuh"

DEVICE void fetch_weights(
    const TensorMap& words, const TensorMap& affine, const Stage& stage, Source from, int column
) {
    const u32 barrier = stage.has_weights();
    const int row = from.step * ROWS;
    tma_load(stage.weights(), words, WGMMA ? column / 2 : 0, row, WGMMA ? 0 : column / 16, barrier);
    fetch_affine(affine, stage, from, column);
}

struct Output {
#if GATED
    using Result = u16;
#else
    using Result = u32;
#endif
    Result* results;
    const u32* bias;
    const float2* fp8_scales;
    const float* token_scales;

    struct Pair {
        float2 scales, bias;
    };

    static constexpr bool SCALED = IN_FP8;
    DEVICE int stride() const { return 1; }
    DEVICE const float* token_scale(int token) const { return token_scales + token; }

    DEVICE Pair pair(int column) const {
        const u32 both = bias ? __ldg(bias + column / 2) : 0;
        const float2 scales =
            IN_FP8 ? __ldg(fp8_scales + column / 2) : float2{SUMS_FACTOR, SUMS_FACTOR};
        return {scales, {widened(both), widened(both >> 16)}};
    }

    DEVICE Result result(const Pair& pair, float scale, float2 sums) const {
        const float left = sums.x * scale * pair.scales.x + pair.bias.x;
        const float right = sums.y * scale * pair.scales.y + pair.bias.y;
        if (!GATED) return rounded(left, right);
        return rounded((IN_FP8 ? silu_for_fp8(left) : silu(left)) * right, 0);
    }
};

#if WGMMA
#include "wgmma.cuh"
#else
#include "mma.cuh"

struct Multiplier {
    int tokens;

    DEVICE Multiplier(const Output&, const Lane&, const Tile& tile, int) : tokens(tile.tokens) {}

    DEVICE void add(Totals& totals, const Stage& stage, const Lane& lane) const {
        add_stage(totals, stage, lane, tokens);
    }
};
#endif
#include "gemm.cuh"
