// The cluster GEMM for the experts of a few tokens. A tile has one token, so nothing is sorted.
//
// Gate and up (GATED) have a tile for each slot. Down has one for each token, and runs through the
// K of all its slots in turn, so that their sum needs no trip through memory.

#include "codes.cuh"
#include "mma.cuh"

struct Output {
#if GATED
    using Result = u16;
#else
    using Result = u32;
#endif
    Result* results;
    const int* ids;
    const float* routing;
    float factor;
    u32 experts, top_k, steps;  // `steps` span one expert's K.

    struct Pair {};
    static constexpr bool SCALED = false;
    DEVICE int stride() const { return 0; }
    DEVICE const float* token_scale(int) const { return nullptr; }
    DEVICE Pair pair(int) const { return {}; }

    DEVICE Result result(Pair, float, float2 sums) const {
        const float left = sums.x * SUMS_FACTOR, right = sums.y * SUMS_FACTOR;
        return GATED ? rounded(silu(left) * right, 0) : rounded(left * factor, right * factor);
    }
};

// Down starts only once gate and up have waited, so it need not wait for the ids or the routing.
// A skipped slot lies outside all tensors, where TMA reads zeros.
DEVICE Source source_of(const Output& out, const Tile& tile, int step) {
    if (GATED) pdl_wait();
    const u32 slot = GATED ? tile.token : tile.token * out.top_k + step / out.steps;
    const u32 expert = out.ids[slot];
    if (expert >= out.experts) return {-1, -1, 0};
    return {
        int(expert), int(GATED ? slot / out.top_k : slot), int(GATED ? step : step % out.steps)
    };
}

DEVICE void fetch_weights(
    const TensorMap& words, const TensorMap& affine, const Stage& stage, Source from, int column
) {
    tma_load_4d(
        stage.weights(), words, from.step * ROWS, column / 16, from.matrix, stage.has_weights()
    );
    fetch_affine(affine, stage, from, column);
}

struct Multiplier {
    u32 step, steps;
    float routing = 0;  // Each lane has that of one choice.

    DEVICE Multiplier(const Output& out, const Lane& lane, const Tile& tile, int)
        : step(tile.first_step), steps(out.steps) {
        const u32 choice = 4 * lane.g + lane.t, slot = tile.token * out.top_k + choice;
        if (!GATED && choice < out.top_k && u32(out.ids[slot]) < out.experts)
            routing = out.routing[slot];
    }

    DEVICE void add(Totals& totals, const Stage& stage, const Lane& lane) {
#if GATED
        add_stage(totals, stage, lane, 1);
#else
        const float weight = __shfl_sync(~0u, routing, step++ / steps);
        Totals sums = {};
        add_stage(sums, stage, lane, 1);
#pragma unroll
        for (int i = 0; i < TILES; ++i)  // The odd sums are those of a second token.
            totals[i][0] += weight * sums[i][0], totals[i][2] += weight * sums[i][2];
#endif
    }
};

#include "gemm.cuh"
