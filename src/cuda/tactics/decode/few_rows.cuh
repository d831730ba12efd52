// A matrix product of at most 16 rows, which takes as long as its weights take to arrive.
//
// A block takes a few tiles of 16 columns in each pass, and its warps share K: warp w has steps w, w + warps, ... Each
// warp streams its own weights through a ring in shared memory, and keeps its own channels of the rows in a panel, so
// warps meet only to add up their sums, in a fixed order. The rings fill before the kernel waits for its predecessor,
// and a block leaves half of a multiprocessor to the next kernel, so memory stays busy from one product to the next.
//
// The host writes the functions that compute the rows and finish the results:
//
//   void term(args, index, row, channel, statistics, f32 (&x)[8])  what statistic `index` adds up
//   void operand(args, row, channel, statistics, f32 (&x)[8])
//   void check_operand(args, x)                                    records an overflow
//   void finish(args, row, column, sums)                           sums[matrix][P.width], unscaled
//   int expert_of(args, row)
//   void prefetch_constants(args)
#pragma once

constexpr UnitFormat F = P.format;
#include "weight_units.cuh"

constexpr FewRowsShared SHARED = few_rows_shared(P);
constexpr int THREADS = 32 * P.warps, TILES = P.matrices * P.tiles;
constexpr int COLUMN_TILES = (P.columns + UNIT_COLUMNS - 1) / UNIT_COLUMNS;
constexpr int PASSES = (COLUMN_TILES + P.tiles - 1) / P.tiles;
constexpr int UNITS = (P.depth + UNIT_DEPTH - 1) / UNIT_DEPTH, STEPS = (UNITS + P.stage_units - 1) / P.stage_units;
constexpr int STEP_DEPTH = P.stage_units * UNIT_DEPTH, STEP_BYTES = STEP_DEPTH * OPERAND_BYTES;
constexpr int STEP_SLICES = P.stage_units * UNIT_SLICES, STEP_VECTORS = STEP_DEPTH / 8;
constexpr int SUM_PITCH = TILES * UNIT_COLUMNS + 4; // floats in a row of sums, padded against bank conflicts
static_assert(8 * P.row_tiles * STEP_BYTES <= PANEL_BYTES, "a panel holds a step of every row");
static_assert(8 * P.row_tiles * TILES * UNIT_COLUMNS * 4 <= PANEL_BYTES, "a panel holds a warp's sums");
static_assert(P.depth % 8 == 0 && P.columns % P.width == 0, "threads take whole vectors");
static_assert((P.warps & (P.warps - 1)) == 0 && (P.stage_units & (P.stage_units - 1)) == 0, "shifts divide by these");

// The rows of this block, and a power of two that is at least their count.
struct Rows {
  int first, count, log_room;
};

DEVICE u32 warp_start() { return threadIdx.x / 32 * SHARED.warp_bytes; }

// ---- The weights ----

// The next stage that a warp will ask for. Tiles run fastest, then the warp's steps, then the block's passes.
struct Cursor {
  u32 pass, step, tile;
};

DEVICE void advance(Cursor &at) {
  if (++at.tile < TILES) return;
  at.tile = 0;
  at.step += P.warps;
  if (at.step < STEPS) return;
  at.step = threadIdx.x / 32;
  at.pass += gridDim.x;
}

// A tile past the last is skipped, and what the ring then holds is multiplied but never used.
DEVICE void fetch(const Arguments &args, Cursor &at, u32 first_tile, u32 stage) {
  const u32 tile = at.pass * P.tiles + at.tile % P.tiles, end_column = first_tile * UNIT_COLUMNS + P.columns;
  const u8 *weights = at.tile < P.tiles ? args.weights0 : args.weights1;
  if (tile < COLUMN_TILES && at.step < STEPS)
    copy_units<P.stage_units, UNITS, true>(warp_start() + stage * SHARED.stage_bytes, weights, first_tile + tile,
                                           at.step * P.stage_units, end_column);
  commit_copies();
  advance(at);
}

// ---- The rows ----

// Where there are fewer rows than warps, a team of warps shares each row, and each member leaves its part of a sum.
DEVICE int team_size(Rows rows) { return max(P.warps >> rows.log_room, 1); }
DEVICE f32 *parts_of(int index, Rows rows, int row) {
  return (f32 *)(dynamic_shared() + SHARED.statistics) + index * (FEW_ROWS + P.warps) + row * team_size(rows);
}

DEVICE void read_statistics(Rows rows, int row, int count, f32 (&statistics)[MOST_STATISTICS]) {
#pragma unroll
  for (int index = 0; index < MOST_STATISTICS; ++index) {
    statistics[index] = 0;
#pragma unroll
    for (int member = 0; member < P.warps; ++member)
      if (index < count && member < team_size(rows)) statistics[index] += parts_of(index, rows, row)[member];
  }
}

DEVICE void take_statistic(const Arguments &args, Rows rows, int index) {
  const int warp = threadIdx.x / 32, team = team_size(rows), member = warp & (team - 1);
#pragma unroll 1
  for (int row = warp >> (__ffs(team) - 1); row < rows.count; row += P.warps) {
    f32 statistics[MOST_STATISTICS], total = 0;
    read_statistics(rows, row, index, statistics);
    constexpr int BATCH = 4; // of loads in flight
#pragma unroll 1
    for (int first = (member * 32 + threadIdx.x % 32) * 8; first < P.depth; first += BATCH * team * 32 * 8) {
      f32 x[BATCH][8];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        term(args, index, rows.first + row, min(first + i * team * 32 * 8, P.depth - 8), statistics, x[i]);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const f32 sum = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]) + ((x[i][4] + x[i][5]) + (x[i][6] + x[i][7]));
        if (first + i * team * 32 * 8 < P.depth) total += sum;
      }
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
    if (threadIdx.x % 32 == 0) parts_of(index, rows, row)[member] = total;
  }
  __syncthreads();
}

// The fewer the rows, the more of a warp's steps its panel holds.
DEVICE int panel_steps(Rows rows) { return PANEL_BYTES / STEP_BYTES >> rows.log_room; }
DEVICE int panel_pitch(Rows rows) { return (PANEL_BYTES >> rows.log_room) + PANEL_PADDING; }

DEVICE void store_operand(const Arguments &args, u8 *to, const f32 (&x)[8]) {
  Pack<u32, 2 * OPERAND_BYTES> words;
#pragma unroll
  for (int i = 0; i < 2 * OPERAND_BYTES; ++i)
    words.at[i] = OPERAND_BYTES == 2 ? pack_operands(x[2 * i % 8], x[(2 * i + 1) % 8]) : float_operand(x[i]);
  check_operand(args, x);
  *(Pack<u32, 2 * OPERAND_BYTES> *)to = words;
}

// Computes the rows at the channels of the warp's steps from `first_step` on. Channels past the last are zeros.
DEVICE void fill_panel(const Arguments &args, Rows rows, int first_step) {
  constexpr int WARP_STEPS = (STEPS + P.warps - 1) / P.warps;
  constexpr int BATCH = P.statistics ? 2 : 4; // of loads in flight
  const int steps = min(panel_steps(rows), WARP_STEPS - first_step / P.warps);
  const int vectors = steps * STEP_VECTORS << rows.log_room;
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < vectors; first += 32 * BATCH) {
    f32 x[BATCH][8];
    int places[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 vector = first + 32 * i, line = vector / STEP_VECTORS, step = line >> rows.log_room;
      const int row = line & ((1 << rows.log_room) - 1), source = min(row, rows.count - 1);
      const int channel = (first_step + step * P.warps) * STEP_DEPTH + vector % STEP_VECTORS * 8;
      f32 statistics[MOST_STATISTICS];
      read_statistics(rows, source, P.statistics, statistics);
      operand(args, rows.first + source, min(channel, P.depth - 8), statistics, x[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        if (P.depth % (STEP_DEPTH * P.warps) && channel >= P.depth) x[i][j] = 0;
      places[i] = row * panel_pitch(rows) + step * STEP_BYTES + vector % STEP_VECTORS * 8 * OPERAND_BYTES;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + 32 * i < vectors)
        store_operand(args, dynamic_shared() + warp_start() + SHARED.panel + places[i], x[i]);
  }
  __syncwarp();
}

// One step of the panel as second operands: b[row tile][pair of slices]. Rows past the last repeat it.
DEVICE void load_rows(Rows rows, int step, u32 (&b)[P.row_tiles][STEP_SLICES / 2][4]) {
  const int lane = threadIdx.x % 32;
  const u32 start = shared_address(dynamic_shared()) + warp_start() + SHARED.panel + step * STEP_BYTES + lane / 8 * 16;
#pragma unroll
  for (int r = 0; r < P.row_tiles; ++r)
#pragma unroll
    for (int pair = 0; pair < STEP_SLICES / 2; ++pair)
      load_matrices<false>(b[r][pair],
                           start + min(8 * r + lane % 8, rows.count - 1) * panel_pitch(rows) + pair * 2 * SLICE_BYTES);
}

// ---- The results ----

DEVICE void finish_pass(const Arguments &args, Rows rows, int pass, const f32 (&sums)[TILES][P.row_tiles][4]) {
  const int lane = threadIdx.x % 32;
  f32 *own = (f32 *)(dynamic_shared() + warp_start() + SHARED.panel);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < TILES * P.row_tiles * 4; ++i) {
    const int tile = i / 4 / P.row_tiles, r = i / 4 % P.row_tiles, row = 8 * r + lane % 4 * 2 + i % 2;
    if (row < rows.count) own[row * SUM_PITCH + tile * UNIT_COLUMNS + lane / 4 + i / 2 % 2 * 8] = sums[tile][r][i % 4];
  }
  __syncthreads();
  constexpr int ROW_ITEMS = P.tiles * UNIT_COLUMNS / P.width;
#pragma unroll 1
  for (int item = threadIdx.x; item < rows.count * ROW_ITEMS; item += THREADS) {
    const int row = item / ROW_ITEMS, place = item % ROW_ITEMS * P.width,
              column = pass * P.tiles * UNIT_COLUMNS + place;
    f32 totals[P.matrices][P.width] = {};
#pragma unroll
    for (int i = 0; i < P.matrices * P.warps; ++i) {
      const f32 *theirs = (const f32 *)(dynamic_shared() + i % P.warps * SHARED.warp_bytes + SHARED.panel);
      const auto part =
          *(const Pack<f32, P.width> *)(theirs + row * SUM_PITCH + i / P.warps * P.tiles * UNIT_COLUMNS + place);
#pragma unroll
      for (int j = 0; j < P.width; ++j) totals[i / P.warps][j] += part.at[j];
    }
    if (column < P.columns) finish(args, rows.first + row, column, totals);
  }
  if (pass + gridDim.x < PASSES) __syncthreads();
}

KERNEL(THREADS, P.occupancy) {
  release_successors();
  const int warp = threadIdx.x / 32, count = P.routed ? 1 : args.rows;
  const Rows rows = {P.routed ? (int)blockIdx.y : 0, count, count > 1 ? 32 - __clz(count - 1) : 0};
  const f32 level = F.code == CODE_LEVEL ? args.levels[threadIdx.x % LEVELS] : 0.f;
  u32 first_tile = 0;
  if constexpr (P.routed) {
    await_predecessors();
    first_tile = expert_of(args, rows.first) * COLUMN_TILES;
  }
  Cursor next = {blockIdx.x, (u32)warp, 0};
#pragma unroll 1
  for (int stage = 0; stage < P.stages; ++stage) fetch(args, next, first_tile, stage);
  prefetch_constants(args);
  if constexpr (!P.routed) await_predecessors();

#pragma unroll
  for (int index = 0; index < P.statistics; ++index) take_statistic(args, rows, index);
  u32 stage = 0;
#pragma unroll 1
  for (int pass = blockIdx.x; pass < PASSES; pass += gridDim.x) {
    f32 sums[TILES][P.row_tiles][4] = {};
#pragma unroll 1
    for (int step = warp; step < STEPS; step += P.warps) {
      const int in_panel = step / P.warps & (panel_steps(rows) - 1);
      if (!in_panel) fill_panel(args, rows, step);
      u32 b[P.row_tiles][STEP_SLICES / 2][4];
      load_rows(rows, in_panel, b);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        await_copies<P.stages - 1>();
        __syncwarp();
#pragma unroll
        for (int u = 0; u < P.stage_units; ++u) {
          const Unit unit = load_unit(warp_start() + stage * SHARED.stage_bytes + u * UNIT_BYTES);
#pragma unroll
          for (int s = u * UNIT_SLICES; s < (u + 1) * UNIT_SLICES; ++s) {
            u32 a[4];
            expand_slice(unit, s % UNIT_SLICES, level, a);
#pragma unroll
            for (int r = 0; r < P.row_tiles; ++r)
              multiply_slice(sums[tile][r], a, b[r][s / 2][s % 2 * 2], b[r][s / 2][s % 2 * 2 + 1]);
          }
        }
        __syncwarp();
        fetch(args, next, first_tile, stage);
        stage = stage + 1 == P.stages ? 0 : stage + 1;
      }
    }
    finish_pass(args, rows, pass, sums);
  }
}
