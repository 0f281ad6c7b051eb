// The kernel. The file that includes it has defined, for its kind of weights:
// - `fetch_weights`, which starts the loads of one stage, WEIGHT_BYTES in all;
// - `Multiplier`, whose `add` takes one stage into the sums;
// - `Output`, which makes a `Result` of the sums of two adjacent columns.

#include "epilogue.cuh"

// Without sums to exchange, a CTA takes several tiles, and the ring runs on through the epilogue.
constexpr bool PERSISTENT = WARPS_K * SPLIT_K == 1;
// A tall tile takes one more stage, which the producers leave empty, for `store_by_rows`.
constexpr bool BY_ROWS =
    PERSISTENT && BLOCK_M >= 128 && BLOCK_M * RESULT_PITCH<Output> <= STAGE_BYTES;

template <class Body>
DEVICE void for_each_tile(const Work& work, Body body) {
    u32 index = blockIdx.x / SPLIT_K;
#pragma unroll 1
    do body(Tile(work, index));
    while (PERSISTENT && (index += gridDim.x) < work.tiles);
}

// Weights depend on no other kernel, so the ring fills while the one before this still runs.
DEVICE void produce_weights(
    const TensorMap& codes,
    const TensorMap& scales,
    const Output& out,
    const Work& work,
    Stage stage
) {
    Stage landed = stage;
    int ahead = 0;
    for_each_tile(work, [&](const Tile& tile) {
#pragma unroll 1
        for (int step = tile.first_step; step < tile.last_step + BY_ROWS;
             ++step, stage.advance()) {
            mbarrier_wait(stage.is_free(), stage.phase ^ 1);  // All start out free.
            if (ahead++ >= work.in_flight) {  // Else `x` would queue behind a whole ring.
                mbarrier_wait(landed.has_weights(), landed.phase);
                landed.advance();
            }
            if (BY_ROWS && step == tile.last_step) {
                mbarrier_arrive(stage.has_weights());
                continue;
            }
            mbarrier_expect(stage.has_weights(), WEIGHT_BYTES);
            fetch_weights(codes, scales, stage, source_of(out, tile, step), tile.column);
        }
    });
}

// TMA is slow to fill in zeros, so rows past M stay as they are. They only reach results that
// nobody stores. Two bands of an odd number of tokens share one. For `mma`, the slices close up.
DEVICE void produce_x(const TensorMap& x, const Output& out, const Work& work, Stage stage) {
    tma_prefetch(x);
    pdl_wait();
    pdl_launch_dependents();
    for_each_tile(work, [&](const Tile& tile) {
        const int rows = (tile.tokens + BANDS - 1) / BANDS;
#pragma unroll 1
        for (int step = tile.first_step; step < tile.last_step + BY_ROWS;
             ++step, stage.advance()) {
            mbarrier_wait(stage.is_free(), stage.phase ^ 1);
            if (BY_ROWS && step == tile.last_step) {
                mbarrier_arrive(stage.has_x());
                continue;
            }
            mbarrier_expect(stage.has_x(), BANDS * rows * BLOCK_K / SLICE * 128);
            const Source from = source_of(out, tile, step);
            const int first = from.step * (BLOCK_K / SLICE);
            if (!work.by_slice) {
                tma_load(stage.x(), x, 0, from.token, first, stage.has_x());
                continue;
            }
#pragma unroll
            for (int i = 0; i < BLOCK_K / SLICE * BANDS; ++i) {
                const int slice = i / BANDS, row = i % BANDS * (tile.tokens - rows);
                const u32 to = stage.x() + (slice * (WGMMA ? BLOCK_M : rows) + row) * 128;
                tma_load(to, x, (first + slice) * 64, from.token + row, 0, stage.has_x());
            }
        }
    });
}

template <class Multiplier>
DEVICE void consume(const Output& out, const Work& work, Stage stage, const Lane& lane) {
    const Stage ring = stage;
    const auto release = [&](const Stage& done) {
        __syncwarp();
        if (lane.g + lane.t == 0) mbarrier_arrive(done.is_free());
    };
    for_each_tile(work, [&](const Tile& tile) {
        Multiplier multiplier(out, lane, tile, work.n);
        Totals totals = {};
        pin(totals);
        int step = tile.first_step;
        u32 before = 0;
#pragma unroll 1
        do {  // If the loop could be skipped, ptxas would wait after each `wgmma`.
            mbarrier_wait(stage.has_weights(), stage.has_x(), stage.phase);
            if constexpr (RUNS_ON<Multiplier>) {
                multiplier.add(totals, stage, lane, before);
                before = lane.g + lane.t == 0 ? stage.is_free() : 0;
            } else {
                multiplier.add(totals, stage, lane);
                release(stage);
            }
            stage.advance();
        } while (++step < tile.last_step);
        if constexpr (RUNS_ON<Multiplier>) {
            wgmma_wait<0>();
            if (before) mbarrier_arrive(before);
        }
        pin(totals);
        if constexpr (BY_ROWS) {
            store_by_rows(totals, lane, tile, out, work.n, stage);
            release(stage);
            stage.advance();
        } else if constexpr (PERSISTENT) {
            store_directly(totals, lane, tile, out, work.n);
        } else {
            reduce_and_store(totals, lane, tile, out, work.n, ring);
        }
    });
}

// A warpgroup of producers hands most of its registers to the consumers.
extern "C" __global__ void __maxnreg__(LAUNCH_REGISTERS)
#if SPLIT_K > 1
    __cluster_dims__(SPLIT_K, 1, 1)
#endif
    NAME(
        const __grid_constant__ TensorMap codes,
        const __grid_constant__ TensorMap scales,
        const __grid_constant__ TensorMap x,
        const Output out,
        const Work work
    ) {
    extern __shared__ __align__(1024) char memory[];
    const Stage stage{u32(__cvta_generic_to_shared(memory)), work.stages};
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (threadIdx.x < work.stages) {
        const Stage own{stage.base, work.stages, int(threadIdx.x)};
        mbarrier_init(own.has_weights(), 1);
        mbarrier_init(own.has_x(), 1);
        mbarrier_init(own.is_free(), CONSUMERS);
        if (threadIdx.x == 0) mbarrier_init(stage.has_sums(), 1);
        mbarrier_publish();
    }
    if (threadIdx.x == THREADS) tma_prefetch(codes), tma_prefetch(scales);
    __syncthreads();

    if (warp < CONSUMERS) {
        grow_registers<CONSUMER_REGISTERS>();
        consume<Multiplier>(
            out, work, stage,
            {int(warp % WARPS_N), int(warp / WARPS_N), int(lane / 4), int(lane % 4)}
        );
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == THREADS) produce_weights(codes, scales, out, work, stage);
        if (threadIdx.x == THREADS + 32) produce_x(x, out, work, stage);
    }
}
