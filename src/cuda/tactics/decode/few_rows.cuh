// A matrix product of at most 16 rows, which takes as long as its weights take to arrive. This is what its two kernels,
// few_rows_held.cuh and few_rows_streamed.cuh, share.
//
// Block b has the tiles b, b + blocks, ... of 16 columns, and takes a few in each pass. A *part* of a pass is one tile
// of one matrix. The warps share K: warp w has steps w, w + warps, ... Each warp streams its own weights through a ring
// in shared memory, and keeps its own channels of the rows in a panel, so warps meet only to add up their sums, in a
// fixed order. The rings fill before the kernel waits for its predecessor, and a block leaves half of a multiprocessor
// to the next kernel, so memory stays busy from one product to the next.
//
// The host writes these functions:
//
//   void finish(args, row, column, sums)  sums[matrix][P.width], unscaled
//   int expert_of(args, row)
//   void prefetch_constants(args)
#pragma once

#include "prefetch.cuh"
#include "weight_units.cuh"

constexpr FewRowsShared SHARED = few_rows_shared(P);
constexpr bool HELD = P.rows <= MOST_HELD_ROWS;
constexpr int PARTS = P.matrices * P.tiles, ROW_TILES = (P.rows + 7) / 8;
constexpr int COLUMN_TILES = (P.columns + UNIT_COLUMNS - 1) / UNIT_COLUMNS;
constexpr int UNITS = (P.depth + UNIT_DEPTH - 1) / UNIT_DEPTH, STEPS = (UNITS + P.stage_units - 1) / P.stage_units;
constexpr int STEP_DEPTH = P.stage_units * UNIT_DEPTH, STEP_SLICES = P.stage_units * UNIT_SLICES;
static_assert(P.columns % P.width == 0, "threads take whole vectors");

DEVICE u32 warp_start() { return STATISTICS_BYTES + threadIdx.x / 32 * SHARED.warp_bytes; }

// ---- The weights ----

// A stage of a warp's weights. Where the rows are held, steps run fastest, and otherwise parts do.
struct Cursor {
  u32 pass_tile, part, step;
};

DEVICE u32 tile_of(u32 pass_tile, u32 part) { return pass_tile + part / P.matrices * P.blocks; }

DEVICE bool next_part(Cursor &at) {
  at.part = at.part + 1 < PARTS ? at.part + 1 : 0;
  return at.part;
}

DEVICE bool next_step(Cursor &at) {
  const bool goes_on = STEPS > ROW_WARPS && at.step + ROW_WARPS < STEPS;
  at.step = goes_on ? at.step + ROW_WARPS : threadIdx.x / 32;
  return goes_on;
}

DEVICE void advance(Cursor &at) {
  if (HELD ? !next_step(at) && !next_part(at) : !next_part(at) && !next_step(at)) at.pass_tile += P.tiles * P.blocks;
}

struct Ring {
  Cursor next;     // the stage to ask for
  u32 expert_tile; // the first of the expert's matrix
  u32 place;       // of the stage to multiply, within the ring
};

DEVICE const u8 *matrix_of(const Arguments &args, u32 part) {
  return part % P.matrices ? args.weights1 : args.weights0;
}

// A tile past the last is skipped, and what the ring then holds is never used.
DEVICE void fetch(const Arguments &args, Ring &ring) {
  Cursor &at = ring.next;
  const u32 tile = tile_of(at.pass_tile, at.part);
  if (tile < COLUMN_TILES && (STEPS >= ROW_WARPS || at.step < STEPS))
    copy_units<P.stage_units, UNITS, true>(warp_start() + ring.place, matrix_of(args, at.part), ring.expert_tile + tile,
                                           at.step * P.stage_units,
                                           P.columns % UNIT_COLUMNS ? ring.expert_tile * UNIT_COLUMNS + P.columns : 0);
  commit_copies();
  advance(at);
  ring.place = ring.place + SHARED.stage_bytes < SHARED.panel ? ring.place + SHARED.stage_bytes : 0;
}

// Asking for more than a few megabytes, or in any other kernel, is slower on an H100.
template <class Args> DEVICE void look_past(const Args &args) {
  constexpr u32 MOST_SHARE = 4 << 10;
  if constexpr (P.looks_past) {
    const u32 share = min((u32)args.next0_bytes / (P.blocks * ROW_WARPS), MOST_SHARE) & ~127;
    prefetch_run(args.next0 + (threadIdx.x / 32 * P.blocks + blockIdx.x) * share, share);
  }
}

// Fills the ring, and waits for the kernels before.
DEVICE Ring start(const Arguments &args) {
  Ring ring = {{blockIdx.x, 0, threadIdx.x / 32}};
  if constexpr (P.routed) {
    await_predecessors();
    ring.expert_tile = expert_of(args, blockIdx.y) * COLUMN_TILES;
  }
  prefetch_constants(args);
#pragma unroll 1
  for (int stage = 0; stage < P.stages; ++stage) fetch(args, ring);
  look_past(args);
  if constexpr (!P.routed) await_predecessors();
  return ring;
}

DEVICE void await_stage() {
  await_copies<P.stages - 1>();
  __syncwarp();
}

// One step of the rows as second operands.
struct StepRows {
  u32 words[ROW_TILES][STEP_SLICES / 2][4];
};

DEVICE void replace_stage(const Arguments &args, Ring &ring) {
  __syncwarp();
  fetch(args, ring);
}

// Adds the stage that has arrived to the sums. Slices take CHAINS of sums in turn, so that one product need not wait
// for the last. `expand` gives the weights of a unit's slice.
template <int CHAINS, class Expand>
DEVICE void multiply_stage(const Ring &ring, const StepRows &b, f32 (&sums)[CHAINS][ROW_TILES][4], Expand expand) {
#pragma unroll
  for (int u = 0; u < P.stage_units; ++u) {
    const Unit unit = load_unit(warp_start() + ring.place + u * UNIT_BYTES);
#pragma unroll
    for (int s = u * UNIT_SLICES; s < (u + 1) * UNIT_SLICES; ++s) {
      u32 a[4];
      expand(unit, s % UNIT_SLICES, a);
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r)
        multiply_slice(sums[s % CHAINS][r], a, b.words[r][s / 2][s % 2 * 2], b.words[r][s / 2][s % 2 * 2 + 1]);
    }
  }
}

DEVICE auto expander(const Arguments &args) {
  const f32 level = F.code == CODE_LEVEL ? args.levels[threadIdx.x % LEVELS] : 0.f;
  return [level](const Unit &unit, int slice, u32(&a)[4]) { expand_slice(unit, slice, level, a); };
}

// ---- The results ----

// Columns are permuted against bank conflicts.
DEVICE f32 *sum_at(u32 warp, u32 row, u32 part, u32 column) {
  return (f32 *)(dynamic_shared() + STATISTICS_BYTES + warp * SHARED.warp_bytes + SHARED.sums) +
         row * PARTS * UNIT_COLUMNS + ((part * UNIT_COLUMNS + column) ^ row / 2 * 8 % (PARTS % 2 ? 16 : 32));
}

DEVICE void leave_sums(u32 part, const f32 (&sums)[ROW_TILES][4]) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < ROW_TILES * 4; ++i) {
    const u32 row = i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < P.rows) *sum_at(threadIdx.x / 32, row, part, lane / 4 + i / 2 % 2 * 8) = sums[i / 4][i % 4];
  }
}

DEVICE void finish_pass(const Arguments &args, u32 pass_tile) {
  constexpr u32 TILE_ITEMS = UNIT_COLUMNS / P.width, ROW_ITEMS = P.tiles * TILE_ITEMS;
  __syncthreads();
#pragma unroll 1
  for (u32 item = threadIdx.x; item < (P.rows == 1 || P.routed ? 1 : args.rows) * ROW_ITEMS; item += 32 * ROW_WARPS) {
    const u32 row = P.rows == 1 ? 0 : item / ROW_ITEMS, part = item % ROW_ITEMS / TILE_ITEMS * P.matrices;
    const u32 within = item % TILE_ITEMS * P.width, column = tile_of(pass_tile, part) * UNIT_COLUMNS + within;
    if (column >= P.columns) continue;
    f32 totals[P.matrices][P.width] = {};
#pragma unroll
    for (int i = 0; i < P.matrices * ROW_WARPS; ++i) {
      const auto theirs = *(const Pack<f32, P.width> *)sum_at(i % ROW_WARPS, row, part + i / ROW_WARPS, within);
#pragma unroll
      for (int j = 0; j < P.width; ++j) totals[i / ROW_WARPS][j] += theirs.at[j];
    }
    finish(args, P.routed ? blockIdx.y : row, column, totals);
  }
  if (pass_tile + P.tiles * P.blocks < COLUMN_TILES) __syncthreads();
}
