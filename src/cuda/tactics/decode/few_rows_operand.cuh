// Computing the rows that few_rows.cuh multiplies. The host writes these functions:
//
//   void term(args, index, row, channel, statistics, f32 (&x)[8])  what statistic `index` adds up
//   void operand(args, row, channel, statistics, f32 (&x)[8])
//   void check_operand(args, x)                                    records an overflow
#pragma once

#include "weight_units.cuh"

constexpr int THREADS = 32 * ROW_WARPS;
constexpr int VECTOR_BATCH = P.rows < 4 ? 4 / P.rows : 1; // of each row, whose loads are in flight together
static_assert(P.depth % 8 == 0, "threads take whole vectors");

// The rows of a block. Those past the last repeat it.
struct Rows {
  int first, count;
};

DEVICE int row_at(Rows rows, int row) { return rows.first + (row ? min(row, rows.count - 1) : 0); }

struct Statistics {
  f32 of[P.rows][MOST_STATISTICS];
};

DEVICE void take_statistic(const Arguments &args, Rows rows, int index, Statistics &statistics) {
  constexpr int ROUNDS = (P.depth / 8 + THREADS - 1) / THREADS;
  auto *parts = (Pack<f32, ROW_WARPS> *)dynamic_shared() + index * P.rows;
  f32 totals[P.rows] = {};
#pragma unroll VECTOR_BATCH
  for (int round = 0; round < ROUNDS; ++round) {
    const int channel = (round * THREADS + threadIdx.x) * 8;
    const bool there = P.depth % (8 * THREADS) == 0 || channel < P.depth;
#pragma unroll
    for (int row = 0; row < P.rows; ++row) {
      f32 x[8];
      term(args, index, row_at(rows, row), there ? channel : 0, statistics.of[row], x);
      totals[row] += there ? (x[0] + x[1]) + (x[2] + x[3]) + ((x[4] + x[5]) + (x[6] + x[7])) : 0.f;
    }
  }
#pragma unroll
  for (int i = 0; i < 5 * P.rows; ++i) totals[i % P.rows] += __shfl_xor_sync(~0u, totals[i % P.rows], 16 >> i / P.rows);
#pragma unroll
  for (int row = 0; row < P.rows; ++row)
    if (threadIdx.x % 32 == 0) parts[row].at[threadIdx.x / 32] = totals[row];
  __syncthreads();
#pragma unroll
  for (int row = 0; row < P.rows; ++row) {
    const Pack<f32, ROW_WARPS> all = parts[row];
#pragma unroll
    for (int warp = 0; warp < ROW_WARPS; warp += 2) statistics.of[row][index] += all.at[warp] + all.at[warp + 1];
  }
}

DEVICE Statistics take_statistics(const Arguments &args, Rows rows) {
  Statistics statistics = {};
#pragma unroll
  for (int index = 0; index < P.statistics; ++index) take_statistic(args, rows, index, statistics);
  return statistics;
}

DEVICE void store_operand(const Arguments &args, u8 *to, const f32 (&x)[8]) {
  Pack<u32, 2 * OPERAND_BYTES> words;
#pragma unroll
  for (int i = 0; i < 2 * OPERAND_BYTES; ++i)
    words.at[i] = OPERAND_BYTES == 2 ? pack_operands(x[2 * i % 8], x[(2 * i + 1) % 8]) : float_operand(x[i]);
  *(Pack<u32, 2 * OPERAND_BYTES> *)to = words;
  check_operand(args, x);
}
