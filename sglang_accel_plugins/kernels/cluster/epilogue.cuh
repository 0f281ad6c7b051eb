// From the sums in registers to the output.

template <class Output>
DEVICE void store_directly(
    const Totals& totals, const Lane& lane, const Tile& tile, const Output& out, int n
) {
    int left = tile.tokens - lane.token(0), token = tile.token + lane.token(0), pitch = n / 2;
    pin(left), pin(token), pin(pitch);  // What follows would else take registers in the main loop.
    const float* scales = out.token_scale(token);
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
        int column = tile.column + lane.column(i);
        pin(column);  // The kernel before this one may write the bias, so no load may move up.
        if (column >= n) continue;
        const auto pair = out.pair(column);
        auto* first = out.results + u64(token) * pitch + column / 2;
#pragma unroll
        for (int j = 0; j < 2 * OCTETS; ++j) {
            const int down = j / 2 * 8 + j % 2;
            const float scale =
                Output::SCALED && down < left ? __ldg(scales + down * out.stride()) : 1;
            const auto result = out.result(pair, scale, lane.sums(totals, i, j));
            store_if(down < left, first + down * pitch, result);
        }
    }
}

// A token's results in shared memory. The padding keeps stores out of each other's banks.
template <class Output>
constexpr int RESULT_PITCH = BLOCK_N / 2 * sizeof(typename Output::Result) + 16;

template <int BYTES>
struct alignas(BYTES) Piece {
    u32 words[BYTES / 4];
};

// A warp has at most a sector for each token, and stores of half a sector are slow. So the results
// meet in an empty stage, and leave it in whole rows.
template <class Output>
DEVICE void store_by_rows(
    const Totals& totals, const Lane& lane, const Tile& tile, const Output& out, int n, Stage stage
) {
    using Result = typename Output::Result;
    int tokens = tile.tokens, token = tile.token, column = tile.column;
    pin(tokens), pin(token), pin(column);  // For the reasons above.
    const u32 rows = stage.weights();
    float scales[(BLOCK_M + 31) / 32];  // One lane holds each token's.
#pragma unroll
    for (int i = 0; i < BLOCK_M; i += 32) {
        const int own = token + min(i + 4 * lane.g + lane.t, tokens - 1);
        scales[i / 32] = Output::SCALED ? __ldg(out.token_scale(own)) : 1;
    }
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
        const auto pair = out.pair(min(column + lane.column(i), n - 2));
        if (i == 0) mbarrier_wait(stage.has_weights(), stage.has_x(), stage.phase);
        const u32 first = rows + lane.column(i) / 2 * sizeof(Result);
#pragma unroll
        for (int j = 0; j < 2 * OCTETS; ++j) {
            const float scale =
                Output::SCALED ? __shfl_sync(~0u, scales[j / 8], lane.token(j % 8)) : 1;
            shared<Result>(first + lane.token(j) * RESULT_PITCH<Output>) =
                out.result(pair, scale, lane.sums(totals, i, j));
        }
    }
    sync_first(THREADS);

    constexpr int COLUMNS = sizeof(Result) == 4 ? 8 : 16, ACROSS = BLOCK_N / COLUMNS;
    using Some = Piece<COLUMNS / 2 * sizeof(Result)>;
    static_assert(THREADS % ACROSS == 0);
    const u32 piece = threadIdx.x % ACROSS;
    if (column + piece * COLUMNS >= n) tokens = 0;
    Some* first =
        reinterpret_cast<Some*>(out.results) + (u64(token) * n + column) / COLUMNS + piece;
#pragma unroll 4
    for (int row = threadIdx.x / ACROSS; row < tokens; row += THREADS / ACROSS)
        first[row * (u32(n) / COLUMNS)] =
            shared<Some>(rows + row * RESULT_PITCH<Output> + piece * sizeof(Some));
    fence_for_tma();
}

template <int COUNT>
DEVICE float4 sum_of(u32 first, int stride) {
    float4 sum = shared<float4>(first);
#pragma unroll
    for (int i = 1; i < COUNT; ++i) {
        const float4 next = shared<float4>(first + i * stride);
        sum.x += next.x, sum.y += next.y, sum.z += next.z, sum.w += next.w;
    }
    return sum;
}

// Adds up the warps' sums and then the cluster's, both in shared memory and in a fixed order.
// The sums take the place of the stages. A quad is four adjacent columns of one token.
template <class Output>
DEVICE void reduce_and_store(
    const Totals& totals, const Lane& lane, const Tile& tile, const Output& out, int n, Stage ring
) {
    constexpr int PITCH = (BLOCK_N + 4) * 4;  // The padding keeps stores out of each other's banks.
    constexpr int QUADS = BLOCK_N / 4;
    const auto store = [&](u32 quad, float4 sum) {
        const int column = tile.column + quad % QUADS * 4, token = tile.token + quad / QUADS;
        if (column >= n) return;
        const float scale = Output::SCALED ? __ldg(out.token_scale(token)) : 1;
        struct alignas(2 * sizeof(*out.results)) Both {
            typename Output::Result left, right;
        };
        reinterpret_cast<Both*>(out.results)[(u64(token) * n + column) / 4] = {
            out.result(out.pair(column), scale, {sum.x, sum.y}),
            out.result(out.pair(column + 2), scale, {sum.z, sum.w}),
        };
    };

    // Each CTA of the cluster finishes one share of the quads.
    const u32 sums = ring.weights(), rank = blockIdx.x % SPLIT_K;
    const u32 quads = tile.tokens * QUADS, share = (quads + SPLIT_K - 1) / SPLIT_K;
    const int own = min(int(share), max(int(quads - rank * share), 0));
    if (SPLIT_K > 1 && threadIdx.x == 0) mbarrier_expect(ring.has_sums(), SPLIT_K * own * 16);
    sync_first(THREADS);
    if (SPLIT_K > 1) cluster_arrive();  // The others may now write into this CTA's stages.
#pragma unroll
    for (int i = 0; i < TILES; ++i)
#pragma unroll
        for (int j = 0; j < 2 * OCTETS; ++j) {
            const u32 row = sums + (lane.warp_k * BLOCK_M + lane.token(j)) * PITCH;
            if (BLOCK_M >= 8 || lane.token(j) < BLOCK_M)
                shared<float2>(row + lane.column(i) * 4) = lane.sums(totals, i, j);
        }
    sync_first(THREADS);

    const u32 inbox = sums + WARPS_K * BLOCK_M * PITCH;
    if (SPLIT_K > 1) cluster_wait();
#pragma unroll 4
    for (u32 quad = threadIdx.x; quad < quads; quad += THREADS) {
        const u32 first = sums + quad / QUADS * PITCH + quad % QUADS * 16;
        const float4 sum = sum_of<WARPS_K>(first, BLOCK_M * PITCH);
        if constexpr (SPLIT_K == 1) {
            store(quad, sum);
        } else {
            u32 owner = 0;
#pragma unroll
            for (int i = 1; i < SPLIT_K; ++i) owner += quad >= i * share;
            send(sum, owner, inbox + (quad + (rank - owner) * share) * 16, ring.has_sums());
        }
    }
    if constexpr (SPLIT_K > 1) {
        mbarrier_wait_for_cluster(ring.has_sums());
#pragma unroll 4
        for (int i = threadIdx.x; i < own; i += THREADS)
            store(rank * share + i, sum_of<SPLIT_K>(inbox + i * 16, share * 16));
    }
}
