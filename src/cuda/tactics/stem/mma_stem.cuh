// The products of stem.cuh by mma.sync. Each warp has 16 filters. ldmatrix takes an address for each row of 16 bytes,
// so it reads the overlapping windows in place. The block's one barrier also covers the weights.
#include "chunks.cuh"

constexpr bool IN_RUNS = true;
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

// What a block of columns needs for one cell of its windows, the next block needs for the cell before. So each is
// loaded once for a whole line of the window. The last load may read on into the weights.
DEVICE void convolve_row(Sums &sums, u32 weights, u32 line) {
  constexpr int LOADS = (BLOCKS + L.span + 2) / 4;
  static_assert(BLOCKS % 2, "the rows of a block lie in different banks");
  const u32 lane = threadIdx.x % 32;
  const u32 filters = weights + (threadIdx.x / 32 * 16 + lane % 16 + lane / 16 * STEM_FILTERS) * CELL_BYTES;
  const u32 pixels = line + (lane % 8 * BLOCKS + lane / 8) * CELL_BYTES;
  Sum blocks[BLOCKS][4] = {};
#pragma unroll
  for (int first = 0; first < L.steps; first += L.span / 2) {
    u32 b[LOADS][4];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) load_matrices<false>(b[i], pixels + (cell_of_step(first) + 4 * i) * CELL_BYTES);
#pragma unroll
    for (int step = 0; step < L.span / 2; ++step) {
      u32 a[4];
      load_matrices<false>(a, filters + (first + step) * STEM_STEP_BYTES);
#pragma unroll
      for (int j = 0, n = 2 * step; j < BLOCKS; ++j, ++n)
        MMA(blocks[j], a, b[n / 4][n % 4], b[(n + 1) / 4][(n + 1) % 4]);
    }
  }
#pragma unroll
  for (int i = 0; i < PIXELS / 2; ++i) sums[i] = blocks[i / 4][i % 4];
}
