// How a warp of portable_gemm.cuh multiplies a slice, which is 32 bytes of K.
#pragma once

#include "portable_gemm_tiles.cuh"

// sums[m][n] is a tile of 16 rows and 8 columns.
typedef Sum Sums[WM / 16][WN / 8][4];

struct Lane {
  int index, row, column; // the last two are those of its warp within the block's tile
};

#ifdef MMA
struct Fragments {
  u32 a[WM / 16][4], b[WN / 16][4];
};

// The registers of two neighbouring tiles of columns.
DEVICE void load_b(u32 stage, Lane lane, int slice, int column, u32 (&b)[4]) {
  const u32 tile = shared_address(dynamic_shared()) + stage + SHARED.a_bytes, l = lane.index;
  if (!P.b_transposed) {
    load_matrices<false>(b, tile + swizzled(lane.column + l % 8 + l / 16 * 8, 2 * slice + l / 8 % 2) + column * KB);
  } else if (P.element_bytes == 2) {
    load_matrices<true>(b, tile + (16 * slice + l % 16) * SHARED.b_pitch + (lane.column + column + l / 16 * 8) * 2);
  } else {
    const u32 *words = (const u32 *)(dynamic_shared() + stage + SHARED.a_bytes) + lane.column + column + l / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i] = words[(8 * slice + l % 4 + i % 2 * 4) * (SHARED.b_pitch / 4) + i / 2 * 8];
  }
  if (P.batched) round_operands<P.element_bytes>(b);
}

DEVICE void load_fragments(u32 stage, Lane lane, int slice, Fragments &f) {
  const u32 rows =
      shared_address(dynamic_shared()) + stage + swizzled(lane.row + lane.index % 16, 2 * slice + lane.index / 16);
#pragma unroll
  for (int m = 0; m < WM / 16; ++m) {
    load_matrices<false>(f.a[m], rows + 16 * m * KB);
    round_operands<P.element_bytes>(f.a[m]);
  }
#pragma unroll
  for (int n = 0; n < WN / 16; ++n) load_b(stage, lane, slice, 16 * n, f.b[n]);
}

DEVICE void multiply(const Fragments &f, Sums &sums) {
#pragma unroll
  for (int n = 0; n < WN / 8; ++n)
#pragma unroll
    for (int m = 0; m < WM / 16; ++m) {
      Sum fresh[4] = {};
      MMA(P.promotes ? fresh : sums[m][n], f.a[m], f.b[n / 2][n % 2 * 2], f.b[n / 2][n % 2 * 2 + 1]);
#pragma unroll
      for (int i = 0; P.promotes && i < 4; ++i) sums[m][n][i] += fresh[i];
    }
}
#else
typedef Pack<f32, 4> Floats;

// Exact products read their operands as they go.
struct Fragments {
  u32 stage;
  Lane lane;
  int slice;
};

static_assert(!T.pipelined, "a stage is in use until its products are done");

DEVICE void load_fragments(u32 stage, Lane lane, int slice, Fragments &f) { f = {stage, lane, slice}; }

// Four values of K for each of two neighbouring columns.
DEVICE void load_b(const u8 *tile, int column, int n, int chunk, Floats (&b)[2]) {
#pragma unroll
  for (int i = 0; !P.b_transposed && i < 2; ++i)
    b[i] = *(const Floats *)(tile + swizzled(column + i, chunk) + 8 * n * KB);
#pragma unroll
  for (int k = 0; P.b_transposed && k < 4; ++k) {
    const Pack<f32, 2> pair = *(const Pack<f32, 2> *)(tile + (4 * chunk + k) * SHARED.b_pitch + (column + 8 * n) * 4);
    b[0].at[k] = pair.at[0], b[1].at[k] = pair.at[1];
  }
}

DEVICE void multiply(const Fragments &f, Sums &sums) {
  const u8 *tile = dynamic_shared() + f.stage;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int chunk = 2 * f.slice + half;
    Floats a[WM / 8], b[2];
#pragma unroll
    for (int r = 0; r < WM / 8; ++r)
      a[r] = *(const Floats *)(tile + swizzled(f.lane.row + f.lane.index / 4, chunk) + 8 * r * KB);
#pragma unroll
    for (int n = 0; n < WN / 8; ++n) {
      load_b(tile + SHARED.a_bytes, f.lane.column + f.lane.index % 4 * 2, n, chunk, b);
#pragma unroll
      for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int i = 0; i < WM / 4; ++i) sums[i / 4][n][i % 4] += a[i / 2].at[k] * b[i % 2].at[k];
    }
  }
}
#endif
