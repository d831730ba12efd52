// Hopper's own instructions. Barriers and tiles are shared-memory addresses, as shared_address() gives them.
#pragma once

// ---- Transaction barriers ----

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows this thread's writes to shared memory to the copy engine and the tensor cores.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Returns once the phase of this parity is complete. A wrong byte count ends the kernel with a store to address 0, and
// does not hang the card. A trap here would hold every warpgroup to the registers that it had before setmaxnreg.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  for (u32 done = 0, tries = 0;; ++tries) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    if (done) return;
    if (tries > 1u << 22) asm volatile("st.global.u32 [%0], %1;" ::"l"(0ull), "r"(tries));
  }
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase wait for `bytes` more from the copy engine.
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// ---- Clusters ----

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread of the cluster that has not ended takes part.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
// Shows the others only the barriers that this thread has set up, and so does not wait for memory.
DEVICE void cluster_arrive_with_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster, for the two functions after this one.
DEVICE u32 cluster_address(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void barrier_arrive_remote(u32 remote_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_barrier) : "memory");
}

// Stores 16 bytes, and counts them on a barrier of the same block.
DEVICE void store_remote(u32 remote_address, u32 a, u32 b, u32 c, u32 d, u32 remote_barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   remote_address),
               "r"(a), "r"(b), "r"(c), "r"(d), "r"(remote_barrier)
               : "memory");
}

DEVICE void pause_for(u32 cycles) {
  const u32 start = clock();
  while ((u32)clock() - start < cycles) __nanosleep(32);
}

// ---- The copy engine ----

DEVICE void tensor_map_prefetch(const TensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Plain bytes: the size and both addresses are multiples of 16.
DEVICE void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// The bytes land at the same place, and count on the same barrier, in each block of the cluster whose bit is set.
DEVICE void bulk_multicast(u32 to, const void *from, u32 bytes, u32 barrier, u16 blocks) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier), "h"(blocks)
               : "memory");
}

DEVICE void bulk_prefetch_to_l2(const void *from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// clang-format off
#define TMA_LOAD(rank, mode) "cp.async.bulk.tensor." #rank "d.shared::cluster.global" mode ".mbarrier::complete_tx::bytes"
#define TMA_OPERANDS "r"(to), "l"(&map), "r"(barrier)

// Coordinates are innermost first. The barrier counts the whole box, also where it hangs over an edge.
DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, int x, int y) {
  asm volatile(TMA_LOAD(2, "") " [%0], [%1, {%3, %4}], [%2];" :: TMA_OPERANDS, "r"(x), "r"(y) : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, int x, int y, int z) {
  asm volatile(TMA_LOAD(3, "") " [%0], [%1, {%3, %4, %5}], [%2];" :: TMA_OPERANDS, "r"(x), "r"(y), "r"(z) : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, int x, int y, int z, int w) {
  asm volatile(TMA_LOAD(4, "") " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               :: TMA_OPERANDS, "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, int x, int y, int z, int w, int v) {
  asm volatile(TMA_LOAD(5, "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
               :: TMA_OPERANDS, "r"(x), "r"(y), "r"(z), "r"(w), "r"(v) : "memory");
}
// To each block of the cluster whose bit is set, as bulk_multicast does.
DEVICE void tma_multicast(u32 to, const TensorMap &map, u32 barrier, u16 blocks, int x, int y, int z, int w) {
  asm volatile(TMA_LOAD(4, "") ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
               :: TMA_OPERANDS, "r"(x), "r"(y), "r"(z), "r"(w), "h"(blocks) : "memory");
}
DEVICE void tma_multicast(u32 to, const TensorMap &map, u32 barrier, u16 blocks, int x, int y, int z, int w, int v) {
  asm volatile(TMA_LOAD(5, "") ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
               :: TMA_OPERANDS, "r"(x), "r"(y), "r"(z), "r"(w), "r"(v), "h"(blocks) : "memory");
}

// A run of pixels, starting with the window whose corner is (w, h) in image n, at that offset within each window.
DEVICE void tma_load_im2col(u32 to, const TensorMap &map, u32 barrier, int c, int w, int h, int n, u16 tap_w, u16 tap_h) {
  asm volatile(TMA_LOAD(4, ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               :: TMA_OPERANDS, "r"(c), "r"(w), "r"(h), "r"(n), "h"(tap_w), "h"(tap_h) : "memory");
}
DEVICE void tma_load_im2col(u32 to, const TensorMap &map, u32 barrier, int c, int w, int h, int d, int n, u16 tap_w,
                            u16 tap_h, u16 tap_d) {
  asm volatile(TMA_LOAD(5, ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
               :: TMA_OPERANDS, "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(tap_w), "h"(tap_h), "h"(tap_d) : "memory");
}
// clang-format on

// ---- Arithmetic ----

// The larger of the low halves and of the high ones, as unsigned numbers. Two in a row become one instruction.
DEVICE u32 max_u16x2(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// ---- Warpgroups ----

// The kernel must have been given enough registers at entry, or raising the limit waits for ever.
template <int REGISTERS> DEVICE void registers_lower() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void registers_raise() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of a register across the asynchronous instruction that owns it.
DEVICE void pin(f32 &x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(i32 &x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(u32 &x) { asm volatile("" : "+r"(x)::"memory"); }

// Each defines d (+)= A * B for a 64 x N tile and 32 bytes of K. A is a matrix descriptor, or four registers. The
// host supplies the instruction and its N / 2 outputs, which cannot be spelt for any N in C++. The types are f16, bf16,
// tf32, i8, u8, e4m3fn or e5m2; TRANSPOSED_B says that B lies with N, not K, innermost.
#define DEFINE_WGMMA(name, Sum, A_TYPE, B_TYPE, N, TRANSPOSED_B, instruction, ...)                                     \
  DEVICE void name(Sum *d, u64 a, u64 b, int accumulate) {                                                             \
    asm volatile(instruction:__VA_ARGS__ : "l"(a), "l"(b), "r"(accumulate));                                           \
  }
#define DEFINE_WGMMA_FROM_REGISTERS(name, Sum, A_TYPE, B_TYPE, N, TRANSPOSED_B, instruction, ...)                      \
  DEVICE void name(Sum *d, const u32 *a, u64 b, int accumulate) {                                                      \
    asm volatile(instruction:__VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate));       \
  }
