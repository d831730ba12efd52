// The products of stem.cuh by mma.sync. Each warp has 16 filters. ldmatrix takes an address for each row of 16 bytes,
// so it reads the overlapping windows in place. The block's one barrier also covers the weights.
#include "chunks.cuh"
#include "stem_band.cuh"

DEVICE void fetch_weights(const u8 *from) {
#pragma unroll
  for (int step = 0; step < L.steps; ++step) {
    const int chunk = step * STEM_THREADS + threadIdx.x;
    copy_chunk(dynamic_shared() + L.weights + chunk * CELL_BYTES, (const Chunk *)from + chunk);
  }
}

DEVICE void after_loading_band(const Arguments &args) {
  prefetch_next_weights<STEM_THREADS>(args);
  await_chunks();
}

// False for a warp that has nothing more to do.
DEVICE bool await_weights() { return blockIdx.y * STEM_FILTERS + threadIdx.x / 32 * 16 < P.filters; }

// Each load of pixels serves two blocks of 8. If they are an odd number, the last reads on into the weights.
DEVICE void convolve_row(Sums &sums, u32 weights, u32 line) {
  const u32 lane = threadIdx.x % 32;
  const u32 filters = weights + (threadIdx.x / 32 * 16 + lane % 16 + lane / 16 * STEM_FILTERS) * CELL_BYTES;
  const u32 pixels = line + (lane % 8 + lane / 8 % 2 + lane / 16 * 8) * CELL_BYTES;
  f32 blocks[PIXELS / 8][4] = {};
#pragma unroll
  for (int step = 0; step < L.steps; ++step) {
    u32 a[4], b[4];
    load_matrices<false>(a, filters + step * STEM_STEP_BYTES);
#pragma unroll
    for (int j = 0; j < PIXELS / 8; ++j) {
      if (j % 2 == 0) load_matrices<false>(b, pixels + (cell_of_step(step) + 8 * j) * CELL_BYTES);
      MMA(blocks[j], a, b[j % 2 * 2], b[j % 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < PIXELS / 2; ++i) sums[i] = blocks[i / 4][i % 4];
}
