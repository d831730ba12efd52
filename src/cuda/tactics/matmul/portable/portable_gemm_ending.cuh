// The two ways in which a warp of portable_gemm.cuh hands its sums to the epilogue.
#pragma once

#include "portable_gemm_products.cuh"

static_assert(!T.direct || (P.width >= 2 && WN % (4 * P.width) == 0 && !P.b_transposed), "see column_of_row");

// Each lane has vectors of neighbouring columns already. It finishes a row at a time, so that a warp's accesses to one
// cache line follow each other.
DEVICE void finish_directly(const Arguments &args, Tile tile, Lane lane, const Sums &sums) {
  constexpr int ROWS = WM / 8, VECTORS = T.direct ? WN / (4 * P.width) : 1;
  const int first = tile.column + lane.column + lane.index % 4 * P.width;
  const auto has_columns = [&](int v) { return P.whole_columns || first + 4 * P.width * v < args.columns; };
  const auto column_of = [&](int v) { return tile.group * args.columns + first + 4 * P.width * v; };
  EpilogueShared shared[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (has_columns(v)) epilogue_share(args, column_of(v), shared[v]);
  int rows[P.ahead];
  EpilogueLoaded loaded[P.ahead][VECTORS];
  const auto fetch = [&](int r) {
    const int row = rows[r % P.ahead] = result_row(args, tile, tile.row + lane.row + lane.index / 4 + 8 * r);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (row >= 0 && has_columns(v)) epilogue_load(args, row, column_of(v), loaded[r % P.ahead][v]);
  };
#pragma unroll
  for (int r = 0; r < P.ahead; ++r) fetch(r);
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int row = rows[r % P.ahead];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      if (row < 0 || !has_columns(v)) continue;
      f32 results[P.width];
#pragma unroll
      for (int i = 0; i < P.width; ++i) results[i] = sums[r / 2][(v * P.width + i) / 2][r % 2 * 2 + i % 2];
      repair_columns(args, row, column_of(v), results);
      epilogue_finish(args, row, column_of(v), results, loaded[r % P.ahead][v], shared[v]);
    }
    if (r + P.ahead < ROWS) fetch(r + P.ahead);
  }
}

// The warp passes its results through its slab of shared memory, after which each lane takes vectors of neighbouring
// columns. This is a loop, and so suits a long epilogue.
DEVICE void finish_through_slab(const Arguments &args, Tile tile, Lane lane, const Sums &sums) {
  constexpr int PITCH = SHARED.slab_pitch, ROW_VECTORS = WN / P.width, SLAB_PASSES = SLAB_ROWS * ROW_VECTORS / 32;
  f32 *slab = (f32 *)dynamic_shared() + threadIdx.x / 32 * SLAB_ROWS * PITCH;

  const auto row_of = [&](int pass) { return pass * (32 / ROW_VECTORS) + lane.index / ROW_VECTORS; };
  const int own = lane.index % ROW_VECTORS * P.width,
            column = tile.group * args.columns + tile.column + lane.column + own;
  const bool inside = P.whole_columns || tile.column + lane.column + own < args.columns;
  EpilogueShared shared;
  if (inside) epilogue_share(args, column, shared);
  int rows[P.ahead];
  EpilogueLoaded loaded[P.ahead];
  const auto fetch = [&](int pass, int slot) {
    rows[slot] = inside ? result_row(args, tile, tile.row + lane.row + row_of(pass)) : -1;
    if (rows[slot] >= 0) epilogue_load(args, rows[slot], column, loaded[slot]);
  };
#pragma unroll
  for (int slot = 0; slot < P.ahead; ++slot) fetch(slot, slot);
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < WM / 16 * SLAB_PASSES; first += P.ahead) {
    __syncwarp();
#pragma unroll
    for (int m = 0; m < WM / 16; ++m) {
      if (first != m * SLAB_PASSES) continue;
#pragma unroll
      for (int i = 0; i < WN / 4; ++i)
        *(Pack<f32, 2> *)(slab + (lane.index / 4 + i % 2 * 8) * PITCH + i / 2 * 8 +
                          lane.index % 4 * 2) = {(f32)sums[m][i / 2][i % 2 * 2], (f32)sums[m][i / 2][i % 2 * 2 + 1]};
    }
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < P.ahead; ++slot) {
      const int pass = first + slot;
      Pack<f32, P.width> results = *(const Pack<f32, P.width> *)(slab + row_of(pass) % SLAB_ROWS * PITCH + own);
      if (rows[slot] >= 0) {
        repair_columns(args, rows[slot], column, results.at);
        epilogue_finish(args, rows[slot], column, results.at, loaded[slot], shared);
      }
      if (pass + P.ahead < WM / 16 * SLAB_PASSES) fetch(pass + P.ahead, slot);
    }
  }
}

// The epilogue has few loads in flight, so what it will read comes into L2 while the tile is multiplied.
DEVICE void prefetch_operands(const Arguments &args, Tile tile) {
  constexpr int PIECE = P.columns < 4 * P.width ? P.columns : 4 * P.width, PIECES = P.columns / PIECE;
#pragma unroll
  for (int first = 0; first < P.rows * PIECES; first += P.threads) {
    const int piece = first + threadIdx.x, column = tile.column + piece % PIECES * PIECE;
    const int row =
        piece < P.rows * PIECES && column < args.columns ? result_row(args, tile, tile.row + piece / PIECES) : -1;
    if (row >= 0) epilogue_prefetch(args, row, tile.group * args.columns + column);
  }
}
