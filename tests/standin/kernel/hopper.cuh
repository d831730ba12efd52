// The host version of src/cuda/ptx/hopper.cuh, which says what each function does.
#pragma once

DEVICE void barrier_init(u32 barrier, u32 arrivals) { standin_barrier_init(barrier, arrivals); }
DEVICE void fence_async_proxy() {}
DEVICE void barrier_wait(u32 barrier, u32 parity) { standin_barrier_wait(barrier, parity); }
DEVICE void barrier_arrive(u32 barrier) { standin_barrier_arrive(barrier, 0, 0); }
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) { standin_barrier_arrive(barrier, bytes, 0); }

DEVICE u32 cluster_rank() { return standin_cluster_rank(); }
DEVICE void cluster_arrive() { standin_cluster_arrive(); }
DEVICE void cluster_arrive_with_barriers() { standin_cluster_arrive(); }
DEVICE void cluster_wait() { standin_cluster_wait(); }
DEVICE u32 cluster_address(u32 address, u32 rank) { return standin_cluster_address(address, rank); }
DEVICE void barrier_arrive_remote(u32 remote_barrier) { standin_barrier_arrive(remote_barrier, 0, 1); }

DEVICE u32 max_u16x2(u32 a, u32 b) { return max(a & 0xFFFFu, b & 0xFFFFu) | max(a & 0xFFFF0000u, b & 0xFFFF0000u); }

DEVICE void store_remote(u32 remote_address, u32 a, u32 b, u32 c, u32 d, u32 remote_barrier) {
  const u32 words[] = {a, b, c, d};
  standin_store_remote(remote_address, words, remote_barrier);
}

DEVICE void tensor_map_prefetch(const TensorMap &) {}
DEVICE void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier) {
  standin_bulk_load(to, from, bytes, barrier, -1);
}

DEVICE void bulk_multicast(u32 to, const void *from, u32 bytes, u32 barrier, u16 blocks) {
  standin_bulk_load(to, from, bytes, barrier, blocks);
}

DEVICE void bulk_prefetch_to_l2(const void *from, u32 bytes) {
  if (((u64)from | bytes) % 16) standin_fault("a bulk prefetch of %u bytes at %p is not aligned to 16", bytes, from);
}

template <class... Coordinates> DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, Coordinates... at) {
  const StandinBox box = {sizeof...(at), 0, {(int)at...}, {}};
  standin_tma_load(to, &map, barrier, -1, &box);
}

template <class... Coordinates>
DEVICE void tma_multicast(u32 to, const TensorMap &map, u32 barrier, u16 blocks, Coordinates... at) {
  const StandinBox box = {sizeof...(at), 0, {(int)at...}, {}};
  standin_tma_load(to, &map, barrier, blocks, &box);
}

DEVICE void tma_load_im2col(u32 to, const TensorMap &map, u32 barrier, int c, int w, int h, int n, u16 tap_w,
                            u16 tap_h) {
  const StandinBox box = {4, 1, {c, w, h, n}, {tap_w, tap_h}};
  standin_tma_load(to, &map, barrier, -1, &box);
}

DEVICE void tma_load_im2col(u32 to, const TensorMap &map, u32 barrier, int c, int w, int h, int d, int n, u16 tap_w,
                            u16 tap_h, u16 tap_d) {
  const StandinBox box = {5, 1, {c, w, h, d, n}, {tap_w, tap_h, tap_d}};
  standin_tma_load(to, &map, barrier, -1, &box);
}

DEVICE void pause_for(u32) {}

template <int REGISTERS> DEVICE void registers_lower() { standin_set_registers(REGISTERS, 0); }
template <int REGISTERS> DEVICE void registers_raise() { standin_set_registers(REGISTERS, 1); }

DEVICE void wgmma_fence() { standin_wgmma_fence(); }
DEVICE void wgmma_commit() { standin_wgmma_commit(); }
template <int PENDING> DEVICE void wgmma_wait() { standin_wgmma_wait(PENDING); }

DEVICE void pin(f32 &) {}
DEVICE void pin(i32 &) {}
DEVICE void pin(u32 &) {}

#define DEFINE_WGMMA(name, Sum, A_TYPE, B_TYPE, N, TRANSPOSED_B, ...)                                                  \
  DEVICE void name(Sum *d, u64 a, u64 b, int accumulate) {                                                             \
    static const StandinProduct product = {STANDIN_##A_TYPE, STANDIN_##B_TYPE, N, TRANSPOSED_B};                       \
    standin_wgmma(&product, d, a, nullptr, b, accumulate);                                                             \
  }
#define DEFINE_WGMMA_FROM_REGISTERS(name, Sum, A_TYPE, B_TYPE, N, TRANSPOSED_B, ...)                                   \
  DEVICE void name(Sum *d, const u32 *a, u64 b, int accumulate) {                                                      \
    static const StandinProduct product = {STANDIN_##A_TYPE, STANDIN_##B_TYPE, N, TRANSPOSED_B};                       \
    standin_wgmma(&product, d, 0, a, b, accumulate);                                                                   \
  }
