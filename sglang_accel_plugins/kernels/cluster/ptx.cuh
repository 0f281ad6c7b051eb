// Hopper's instructions, one function each. An address in shared memory is a u32.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__

struct alignas(64) TensorMap {
    char opaque[128];
};

DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int COUNT>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }
DEVICE void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

DEVICE void mbarrier_publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE void mbarrier_wait(u32 barrier, int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(barrier),
        "r"(phase)
        : "memory"
    );
}

// One wait after another would add up their latencies.
DEVICE void mbarrier_wait(u32 one, u32 other, int phase) {
    asm volatile("{ .reg .pred a, b; again: mbarrier.try_wait.parity.shared::cta.b64 a, [%0], %2;"
                 "mbarrier.try_wait.parity.shared::cta.b64 b, [%1], %2;"
                 "and.pred a, a, b; @!a bra again; }" ::"r"(one), "r"(other), "r"(phase)
                 : "memory");
}

// For a barrier that counts the bytes which other CTAs `send`.
DEVICE void mbarrier_wait_for_cluster(u32 barrier) {
    asm volatile("{ .reg .pred done; again:"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;"
                 "@!done bra again; }" ::"r"(barrier)
                 : "memory");
}

// TMA may then overwrite what this thread wrote to shared memory.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_prefetch(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void tma_load(u32 to, const TensorMap& map, int i, int j, int k, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(i), "r"(j), "r"(k), "r"(barrier)
                 : "memory");
}

// The first coordinate is zero.
DEVICE void tma_load_4d(u32 to, const TensorMap& map, int i, int j, int k, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "[%0], [%1, {0, %2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(i), "r"(j), "r"(k), "r"(barrier)
                 : "memory");
}

// The first three coordinates are zero.
DEVICE void tma_load_5d(u32 to, const TensorMap& map, int i, int j, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "[%0], [%1, {0, 0, 0, %2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(i), "r"(j), "r"(barrier)
                 : "memory");
}

DEVICE u32 in_cta(u32 address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

DEVICE void send(float4 values, int rank, u32 to, u32 barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_cta(to, rank)),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(in_cta(barrier, rank))
        : "memory"
    );
}

template <class T>
DEVICE T& shared(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Without a branch, which would keep the loads after it waiting.
template <class T>
DEVICE void store_if(bool wanted, T* to, T value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b%3 [%1], %2; }" ::"r"(u32(wanted)),
        "l"(to), "r"(u32(value)), "n"(8 * int(sizeof(T)))
    );
}

// Where TMA puts the byte at `offset`, if rows have ROW_BYTES.
template <int ROW_BYTES>
DEVICE u32 swizzled(u32 offset) {
    return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}

DEVICE void mma(float* total, const u32* a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The descriptor of a tile with rows of 128 bytes, swizzled. `place` comes from below.
DEVICE u64 wgmma_tile(u32 place) {
    u64 both;
    asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(both) : "r"(place));
    return both;
}

DEVICE u32 wgmma_place(u32 address) { return (address & 0x3FFFF) >> 4; }

// Keeps the compiler from moving a register's use across a wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (T& each : values) pin(each);
}

DEVICE u32 prmt(u32 a, u32 b, u32 pick) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(pick));
    return a;
}

DEVICE u32 rounded(float low, float high) {
    u32 both;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

DEVICE float widened(u16 value) {
    float wide;
    asm("cvt.f32." TYPE " %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}

DEVICE float silu(float gate) {
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -1.442695041f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return gate * inverse;
}

// In half the time, with an error far below FP8's.
DEVICE float silu_for_fp8(float gate) {
    const float half = gate * 0.5f;
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
    return half + half * tanh;
}
