// Any convolution or matmul as an implicit GEMM, on any card: by mma.sync if MMA names an instruction, and otherwise in
// exact FP32. A block has WARPS_M x WARPS_N warps, each of which sums WM x WN results, laid out over its lanes as
// mma.sync has them. A ring of STAGES stages in shared memory feeds them, and then carries the results to the epilogue.
#include "portable_gemm_tiles.cuh"

// sums[m][n] is a tile of 16 rows and 8 columns.
typedef Sum Sums[WM / 16][WN / 8][4];

struct Lane {
  int index, row, column; // the last two are those of its warp within the block's tile
};

// ---- Multiplying 32 bytes of K ----

#ifdef MMA
// The registers of two neighbouring tiles of columns.
DEVICE void load_b(u32 stage, Lane lane, int slice, int column, u32 (&b)[4]) {
  const u32 tile = shared_address(dynamic_shared()) + stage + A_BYTES, l = lane.index;
  if (!B_TRANSPOSED) {
    load_matrices<false>(b, tile + swizzled(lane.column + l % 8 + l / 16 * 8, 2 * slice + l / 8 % 2) + column * KB);
  } else if (ELEMENT_BYTES == 2) {
    load_matrices<true>(b, tile + (16 * slice + l % 16) * B_PITCH + (lane.column + column + l / 16 * 8) * 2);
  } else {
    const u32 *words = (const u32 *)(dynamic_shared() + stage + A_BYTES) + lane.column + column + l / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i] = words[(8 * slice + l % 4 + i % 2 * 4) * (B_PITCH / 4) + i / 2 * 8];
  }
  if (BATCHED) round_operands(b);
}

DEVICE void multiply(u32 stage, Lane lane, int slice, Sums &sums) {
  const u32 rows =
      shared_address(dynamic_shared()) + stage + swizzled(lane.row + lane.index % 16, 2 * slice + lane.index / 16);
  u32 a[WM / 16][4], b[WN / 16][4];
#pragma unroll
  for (int m = 0; m < WM / 16; ++m) load_matrices<false>(a[m], rows + 16 * m * KB), round_operands(a[m]);
#pragma unroll
  for (int n = 0; n < WN / 16; ++n) load_b(stage, lane, slice, 16 * n, b[n]);
#pragma unroll
  for (int n = 0; n < WN / 8; ++n)
#pragma unroll
    for (int m = 0; m < WM / 16; ++m) MMA(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
}
#else
typedef Pack<f32, 4> Floats;

// Four values of K for each of two neighbouring columns.
DEVICE void load_b(const u8 *tile, int column, int n, int chunk, Floats (&b)[2]) {
#pragma unroll
  for (int i = 0; !B_TRANSPOSED && i < 2; ++i)
    b[i] = *(const Floats *)(tile + swizzled(column + i, chunk) + 8 * n * KB);
#pragma unroll
  for (int k = 0; B_TRANSPOSED && k < 4; ++k) {
    const Pack<f32, 2> pair = *(const Pack<f32, 2> *)(tile + (4 * chunk + k) * B_PITCH + (column + 8 * n) * 4);
    b[0].at[k] = pair.at[0], b[1].at[k] = pair.at[1];
  }
}

DEVICE void multiply(u32 stage, Lane lane, int slice, Sums &sums) {
  const u8 *tile = dynamic_shared() + stage;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int chunk = 2 * slice + half;
    Floats a[WM / 8], b[2];
#pragma unroll
    for (int r = 0; r < WM / 8; ++r)
      a[r] = *(const Floats *)(tile + swizzled(lane.row + lane.index / 4, chunk) + 8 * r * KB);
#pragma unroll
    for (int n = 0; n < WN / 8; ++n) {
      load_b(tile + A_BYTES, lane.column + lane.index % 4 * 2, n, chunk, b);
#pragma unroll
      for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int i = 0; i < WM / 4; ++i) sums[i / 4][n][i % 4] += a[i / 2].at[k] * b[i % 2].at[k];
    }
  }
}
#endif

// ---- The epilogue ----

// A warp passes its results through shared memory, 16 rows at a time, after which each lane takes vectors of WIDTH
// columns. Their other operands are fetched AHEAD vectors before they are used.
constexpr int SLAB_PITCH = WN + 8, ROW_VECTORS = WN / WIDTH, SLAB_PASSES = 16 * ROW_VECTORS / 32;

DEVICE void finish(const Arguments &args, Tile tile, Lane lane, const Sums &sums) {
  f32 *slab = (f32 *)dynamic_shared() + threadIdx.x / 32 * 16 * SLAB_PITCH;

  const auto row_of = [&](int pass) { return pass * (32 / ROW_VECTORS) + lane.index / ROW_VECTORS; };
  const int own = lane.index % ROW_VECTORS * WIDTH,
            column = tile.group * args.columns + tile.column + lane.column + own;
  const bool inside = WHOLE_COLUMNS || tile.column + lane.column + own < args.columns;
  EpilogueShared shared;
  if (inside) epilogue_share(args, column, shared);
  int rows[AHEAD];
  EpilogueLoaded loaded[AHEAD];
  const auto fetch = [&](int pass, int slot) {
    rows[slot] = inside ? result_row(args, tile, tile.row + lane.row + row_of(pass)) : -1;
    if (rows[slot] >= 0) epilogue_load(args, rows[slot], column, loaded[slot]);
  };
#pragma unroll
  for (int slot = 0; slot < AHEAD; ++slot) fetch(slot, slot);
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < WM / 16 * SLAB_PASSES; first += AHEAD) {
    __syncwarp();
#pragma unroll
    for (int m = 0; m < WM / 16; ++m) {
      if (first != m * SLAB_PASSES) continue;
#pragma unroll
      for (int i = 0; i < WN / 4; ++i)
        *(Pack<f32, 2> *)(slab + (lane.index / 4 + i % 2 * 8) * SLAB_PITCH + i / 2 * 8 +
                          lane.index % 4 * 2) = {(f32)sums[m][i / 2][i % 2 * 2], (f32)sums[m][i / 2][i % 2 * 2 + 1]};
    }
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < AHEAD; ++slot) {
      const int pass = first + slot;
      const Pack<f32, WIDTH> results = *(const Pack<f32, WIDTH> *)(slab + row_of(pass) % 16 * SLAB_PITCH + own);
      if (rows[slot] >= 0) epilogue_finish(args, rows[slot], column, results.at, loaded[slot], shared);
      if (pass + AHEAD < WM / 16 * SLAB_PASSES) fetch(pass + AHEAD, slot);
    }
  }
}

// The epilogue has few loads in flight, so what it will read comes into L2 while the tile is multiplied.
DEVICE void prefetch_operands(const Arguments &args, Tile tile) {
  constexpr int PIECE = BN < 4 * WIDTH ? BN : 4 * WIDTH, PIECES = BN / PIECE;
#pragma unroll
  for (int first = 0; first < BM * PIECES; first += THREADS) {
    const int piece = first + threadIdx.x, column = tile.column + piece % PIECES * PIECE;
    const int row =
        piece < BM * PIECES && column < args.columns ? result_row(args, tile, tile.row + piece / PIECES) : -1;
    if (row >= 0) epilogue_prefetch(args, row, tile.group * args.columns + column);
  }
}

// ---- The kernel ----

DEVICE void start_sums(const Arguments &args, Tile tile, Lane lane, Sums &sums) {
  const int column = tile.group * args.columns + tile.column + lane.column + lane.index % 4 * 2;
#pragma unroll
  for (int i = 0; i < WN / 4; ++i) {
    const f32 bias = HAS_BIAS ? args.bias[column + i / 2 * 8 + i % 2] : 0;
#pragma unroll
    for (int r = 0; r < WM / 8; ++r) sums[r / 2][i / 2][r % 2 * 2 + i % 2] = bias;
  }
}

DEVICE u32 next_stage(u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }

KERNEL(THREADS, OCCUPANCY) {
  const Tile tile = tile_of_block(args);
  const int warp = threadIdx.x / 32, steps = (args.chunks + A_CHUNKS - 1) / A_CHUNKS;
  const Lane lane = {int(threadIdx.x % 32), warp / WARPS_N * WM, warp % WARPS_N * WN};
  Source source;
  find_source(args, tile, source);
  Sums sums;
  start_sums(args, tile, lane, sums);
  await_predecessors();

  Copier copier;
  u32 filling = 0, reading = 0;
  const auto fetch = [&](int step) {
    if (step < steps) fetch_step(args, tile, source, step, filling, copier);
    copier.commit();
    filling = next_stage(filling);
  };
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  prefetch_next_weights(args);
  prefetch_operands(args, tile);

#pragma unroll 1
  for (int step = 0; step < steps; ++step, reading = next_stage(reading)) {
    copier.wait(reading);
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < KB / 32; ++slice) {
      // With stages to spare, the tensor cores get their first work before the copies are issued.
      if (slice == (STAGES > 2)) fetch(step + STAGES - 1);
      multiply(reading, lane, slice, sums);
    }
  }
  finish(args, tile, lane, sums);
}
