// A CTA's share of the work, and the ring of stages in shared memory. tile.py has the constants.

#include "ptx.cuh"

constexpr int CONSUMERS = WARPS_N * WARPS_K, THREADS = 32 * CONSUMERS;
constexpr int TILES = BLOCK_N / 16 / WARPS_N;      // Of 16 columns, for each warp.
constexpr int SLICES = BLOCK_K / SLICE / WARPS_K;  // For each warp in a stage.
constexpr int OCTETS = (BLOCK_M + 7) / 8;          // Of tokens.
using Totals = SUM[TILES][OCTETS * 4];

struct Work {
    int m, n, first_column, tiles, steps, stages;
    int in_flight;  // The most stages of weights that are on their way at once.
    int by_slice;   // Whether a box of `x` is one slice of one band, or else a whole stage.
};

struct Tile {
    int token, tokens, column, first_step, last_step;

    // A last tile that would cross M moves back, and computes some tokens once more.
    DEVICE Tile(const Work& work, u32 index) {
        const u32 down = (work.m + BLOCK_M - 1) / BLOCK_M, rank = blockIdx.x % SPLIT_K;
        tokens = min(work.m, BLOCK_M);
        token = min(int(index % down) * BLOCK_M, work.m - tokens);
        column = work.first_column + index / down * BLOCK_N;
        first_step = work.steps * rank / SPLIT_K;
        last_step = work.steps * (rank + 1) / SPLIT_K;
    }
};

// Where a stage's operands lie. Only experts have several matrices, and an overload of `source_of`.
struct Source {
    int matrix, token, step;
};

template <class Output>
DEVICE Source source_of(const Output&, const Tile& tile, int step) {
    return {0, tile.token, step};
}

struct Stage {
    u32 base;
    int stages;
    int index = 0, phase = 0;

    // The first KiB holds the barriers.
    DEVICE u32 has_weights() const { return base + index * 24; }
    DEVICE u32 has_x() const { return has_weights() + 8; }
    DEVICE u32 is_free() const { return has_weights() + 16; }
    DEVICE u32 has_sums() const { return base + 1016; }
    DEVICE u32 weights() const { return base + 1024 + index * STAGE_BYTES; }
    DEVICE u32 x() const { return weights() + X_OFFSET; }  // [slice, token, 128 bytes]

    DEVICE void advance() {
        if (++index == stages) index = 0, phase ^= 1;
    }
};

// Whether `add` returns with a `wgmma` still running, and so frees the stage before its own.
template <class Multiplier>
constexpr bool RUNS_ON = false;

// The weights are the left operand of the MMA, so that M is padded only to 8. Lane 4g + t holds
// columns 2g and 2g + 1 of a tile, as rows g and g + 8 of that operand.
struct Lane {
    int warp_n, warp_k, g, t;

    DEVICE int tile(int i) const { return i * WARPS_N + warp_n; }
    DEVICE int column(int i) const { return tile(i) * 16 + g * 2; }
    DEVICE int slice(int i) const { return warp_k * SLICES + i; }

    // Sum `j` of this lane belongs to this token.
    DEVICE int token(int j) const { return j / 2 * 8 + 2 * t + j % 2; }
    DEVICE float2 sums(const Totals& totals, int i, int j) const {
        return {float(totals[i][j / 2 * 4 + j % 2]), float(totals[i][j / 2 * 4 + j % 2 + 2])};
    }
};
