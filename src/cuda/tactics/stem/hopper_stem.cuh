// The products of stem.cuh by wgmma. The cells are laid out as an unswizzled operand is, so the tensor cores read the
// overlapping windows in place. The weights come by one bulk copy, which completes the barrier that shared memory
// starts with.
constexpr bool IN_RUNS = false;
#include "stem_band.cuh"

DEVICE void fetch_weights(const u8 *from) {
  constexpr int BYTES = L.steps * STEM_STEP_BYTES;
  const u32 arrived = shared_address(dynamic_shared());
  if (threadIdx.x) return;
  barrier_init(arrived, 1);
  fence_async_proxy();
  barrier_arrive_expecting(arrived, BYTES);
  bulk_load(arrived + L.weights, from, BYTES, arrived);
}

DEVICE void after_loading_band(const Arguments &args) {
  if (threadIdx.x == 0) prefetch_share(args);
  fence_async_proxy();
}

// False for a warp that has nothing more to do.
DEVICE bool await_weights() {
  barrier_wait(shared_address(dynamic_shared()), 0);
  return true;
}

DEVICE void convolve_row(Sums &sums, u32 weights, u32 line) {
  const u64 a = plain_tile(weights, STEM_STEP_BYTES / 2, 128), b = plain_tile(line, CELL_BYTES, 128);
  pin_all(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < L.steps; ++step) mma(sums, a + step * STEM_STEP_BYTES / 16, b + cell_of_step(step), step);
  wgmma_commit();
  wgmma_wait<0>();
  pin_all(sums);
}
