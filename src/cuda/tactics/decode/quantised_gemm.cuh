// A matrix product of any number of rows with weights that stay in 4 or 8 bits, or that belong to experts.
//
// The weights are the first operand, which both mma.sync and wgmma take from registers, so each warp expands its own
// columns once for all the rows of its block. The rows are the second operand, in shared memory with TMA's swizzle.
// Rows and units arrive by cp.async through a ring of stages, with one barrier for each step along K. With wgmma a
// warp's two tiles take turns, so one is expanded while the other multiplies, and a stage is refilled a step later.
//
// A routed block finds the rows that chose its expert by itself, in order, and takes them P.rows at a time. A block
// whose expert nobody chose reads no weights.
//
// The host writes `row_start(args, row)`, the address of a row, `expert_of(args, row)`, and the epilogue.
#pragma once

constexpr UnitFormat F = P.format;
#include "weight_units.cuh"

constexpr QuantisedGemmShared SHARED = quantised_gemm_shared(P);
constexpr int THREADS = 32 * P.warps, ROW_TILES = P.rows / 8, UNITS = (P.depth + UNIT_DEPTH - 1) / UNIT_DEPTH;
constexpr int COLUMN_TILES = (P.columns + UNIT_COLUMNS - 1) / UNIT_COLUMNS, BLOCK_TILES = P.warps * P.tiles;
constexpr int ROW_CHUNKS = UNIT_SLICES * 2, PANEL_BYTES = P.rows * UNIT_ROW_BYTES;
constexpr int AHEAD = P.stages - (P.wgmma ? 2 : 1); // steps in flight
constexpr int RESULT_PITCH = P.tiles * UNIT_COLUMNS + 4, RESULT_ROWS = 16;
static_assert(AHEAD >= 1 && P.rows % RESULT_ROWS == 0, "the ring overlaps copies with products");
static_assert(P.warps * RESULT_ROWS * RESULT_PITCH * 4 <= SHARED.row_numbers, "the results fit in the ring");
static_assert(!P.wgmma || (P.warps % 4 == 0 && OPERAND_BYTES == 2), "warpgroups multiply half floats");

typedef f32 Sums[P.tiles][ROW_TILES * 4];

// The rows that a block is working on. A routed block has their numbers in shared memory.
struct Rows {
  int first, count;
};

DEVICE int *row_numbers() { return (int *)(dynamic_shared() + SHARED.row_numbers); }
DEVICE int row_number(Rows rows, int row) { return P.routed ? row_numbers()[row] : rows.first + row; }

// Blocks that share their rows are neighbours, so that the rows are read from memory once.
constexpr int COLUMN_BLOCKS = (COLUMN_TILES + BLOCK_TILES - 1) / BLOCK_TILES;
DEVICE int first_tile() { return blockIdx.x % COLUMN_BLOCKS * BLOCK_TILES + threadIdx.x / 32 * P.tiles; }

// ---- Copying ----

DEVICE u32 units_of(u32 stage, int tile) {
  return stage * SHARED.stage_bytes + SHARED.units + (threadIdx.x / 32 * P.tiles + tile) * UNIT_BYTES;
}

// Tiles past the last repeat it.
DEVICE void copy_weights(const Arguments &args, int step) {
  const u32 expert_tile = P.routed ? blockIdx.y * COLUMN_TILES : 0;
#pragma unroll
  for (int tile = 0; tile < P.tiles; ++tile)
    copy_units<1, UNITS>(units_of(step % P.stages, tile), args.weights0,
                         expert_tile + min(first_tile() + tile, COLUMN_TILES - 1), step,
                         expert_tile * UNIT_COLUMNS + P.columns);
}

DEVICE u32 chunk_place(int row, int chunk) {
  return chunk / 8 * PANEL_BYTES + row * UNIT_ROW_BYTES + (chunk % 8 ^ row % 8) * 16;
}

// A thread copies one chunk of several rows. Rows past the last repeat it, and channels past the last are zeros.
constexpr int OWN_ROWS = (P.rows * ROW_CHUNKS + THREADS - 1) / THREADS;

DEVICE void copy_rows(const u8 *const (&starts)[OWN_ROWS], int step) {
  const int chunk = threadIdx.x % ROW_CHUNKS, offset = (step * ROW_CHUNKS + chunk) * 16;
  const int bytes = P.depth % UNIT_DEPTH ? max(min(P.depth * OPERAND_BYTES - offset, 16), 0) : 16;
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    const int row = (threadIdx.x + i * THREADS) / ROW_CHUNKS;
    if (P.rows * ROW_CHUNKS % THREADS == 0 || row < P.rows)
      copy_chunk<false>(step % P.stages * SHARED.stage_bytes + chunk_place(row, chunk),
                        starts[i] + (bytes ? offset : 0), bytes);
  }
}

// ---- Multiplying ----

#if WGMMA
DEVICE void multiply_step(u32 stage, f32 level, Sums &sums, u32 (&a)[P.tiles][UNIT_SLICES * 4]) {
  const u64 rows = swizzled_tile<UNIT_ROW_BYTES>(shared_address(dynamic_shared()) + stage * SHARED.stage_bytes);
#pragma unroll
  for (int tile = 0; tile < P.tiles; ++tile) {
    const Unit unit = load_unit(units_of(stage, tile));
#pragma unroll
    for (int slice = 0; slice < UNIT_SLICES; ++slice) {
      u32 expanded[4];
      expand_slice(unit, slice, level, expanded);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[tile][4 * slice + i] = expanded[i];
    }
    pin_all(a[tile]);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < UNIT_SLICES; ++slice)
      multiply_rows(sums[tile], a[tile] + 4 * slice, rows + 2 * slice, 1);
    wgmma_commit();
    wgmma_wait<P.tiles - 1>();
    pin_all(a[(tile + 1) % P.tiles]);
  }
}
#else
DEVICE void multiply_step(u32 stage, f32 level, Sums &sums, u32 (&)[P.tiles][UNIT_SLICES * 4]) {
  const int lane = threadIdx.x % 32;
  const u32 rows = shared_address(dynamic_shared()) + stage * SHARED.stage_bytes;
  Unit units[P.tiles];
#pragma unroll
  for (int tile = 0; tile < P.tiles; ++tile) units[tile] = load_unit(units_of(stage, tile));
#pragma unroll
  for (int slice = 0; slice < UNIT_SLICES; ++slice) {
    u32 a[P.tiles][4], b[4];
#pragma unroll
    for (int tile = 0; tile < P.tiles; ++tile) expand_slice(units[tile], slice, level, a[tile]);
#pragma unroll
    for (int r = 0; r < ROW_TILES; r += 2) {
      load_matrices<false>(b, rows + chunk_place(8 * r + lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2));
#pragma unroll
      for (int i = 0; F.operand == OPERAND_TF32 && i < 4; ++i) b[i] = float_operand(float_of_bits(b[i]));
#pragma unroll
      for (int i = 0; i < 2 * P.tiles; ++i) {
        f32 *own = sums[i / 2] + 4 * (r + i % 2), d[4] = {own[0], own[1], own[2], own[3]};
        multiply_slice(d, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
#pragma unroll
        for (int j = 0; j < 4; ++j) own[j] = d[j];
      }
    }
  }
}
#endif

// The sums are transposed through shared memory, 16 rows at a time, so that a thread finishes eight neighbouring
// columns.
DEVICE void finish(const Arguments &args, Rows rows, const Sums &sums) {
  constexpr int VECTORS = 2 * P.tiles; // in a row
  const int lane = threadIdx.x % 32, column = first_tile() * UNIT_COLUMNS + lane % VECTORS * 8;
  f32 *own = (f32 *)dynamic_shared() + threadIdx.x / 32 * RESULT_ROWS * RESULT_PITCH;
  EpilogueShared shared;
  if (column < P.columns) epilogue_share(args, column, shared);
#pragma unroll
  for (int first = 0; first < P.rows; first += RESULT_ROWS) {
    if (first >= rows.count) break;
#pragma unroll
    for (int i = 0; i < 8 * P.tiles; ++i)
      own[(i / 4 % 2 * 8 + lane % 4 * 2 + i % 2) * RESULT_PITCH + i / 8 * UNIT_COLUMNS + lane / 4 + i / 2 % 2 * 8] =
          sums[i / 8][first / 2 + i % 8] * float_of_bits(args.unscale0);
    __syncwarp();
#pragma unroll 1
    for (int row = lane / VECTORS; row < min(RESULT_ROWS, rows.count - first) && column < P.columns;
         row += 32 / VECTORS) {
      const auto results = *(const Pack<f32, 8> *)(own + row * RESULT_PITCH + lane % VECTORS * 8);
      EpilogueLoaded loaded;
      epilogue_load(args, row_number(rows, first + row), column, loaded);
      epilogue_finish(args, row_number(rows, first + row), column, results.at, loaded, shared);
    }
    __syncwarp();
  }
}

// Unless it is routed, the block has asked for its first weights already.
DEVICE void multiply_block(const Arguments &args, Rows rows) {
  const f32 level = F.code == CODE_LEVEL ? args.levels[threadIdx.x % LEVELS] : 0.f;
  const u8 *starts[OWN_ROWS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i)
    starts[i] = row_start(args, row_number(rows, min((int)(threadIdx.x + i * THREADS) / ROW_CHUNKS, rows.count - 1)));
#pragma unroll 1
  for (int step = 0; step < AHEAD; ++step) {
    if (P.routed && step < UNITS) copy_weights(args, step);
    if (step < UNITS) copy_rows(starts, step);
    commit_copies();
  }
  Sums sums = {};
  u32 a[P.tiles][UNIT_SLICES * 4] = {};
#pragma unroll 1
  for (int step = 0; step < UNITS; ++step) {
    await_copies<AHEAD - 1>();
#if WGMMA
    fence_async_proxy();
#endif
    __syncthreads();
    if (step + AHEAD < UNITS) copy_weights(args, step + AHEAD), copy_rows(starts, step + AHEAD);
    commit_copies();
    multiply_step(step % P.stages, level, sums, a);
  }
#if WGMMA
  wgmma_wait<0>();
#pragma unroll
  for (int tile = 0; tile < P.tiles; ++tile) pin_all(sums[tile]), pin_all(a[tile]);
#endif
  __syncthreads();
  if (!P.routed) release_successors();
  finish(args, rows, sums);
}

// ---- Routing ----

// Each warp looks through its own stretch of the rows. Calls visit(row, rank) for those that chose the block's expert,
// where the first has the given rank, and returns the rank after the last.
template <class Visit> DEVICE int scan_rows(const Arguments &args, int rank, Visit visit) {
  const int lane = threadIdx.x % 32, stretch = (args.rows + THREADS - 1) / THREADS * 32;
  const int first = threadIdx.x / 32 * stretch, end = min(first + stretch, args.rows);
#pragma unroll 4
  for (int row = first + lane; row < first + stretch; row += 32) {
    const bool chosen = row < end && expert_of(args, row) == blockIdx.y;
    const u32 all = __ballot_sync(~0u, chosen);
    if (chosen) visit(row, rank + __popc(all & ((1u << lane) - 1)));
    rank += __popc(all);
  }
  return rank;
}

DEVICE void multiply_routed(const Arguments &args) {
  int *counts = (int *)(dynamic_shared() + SHARED.counts), before = 0, total = 0;
  const int own = scan_rows(args, 0, [](int, int) {});
  if (threadIdx.x % 32 == 0) counts[threadIdx.x / 32] = own;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < P.warps; ++warp)
    before += warp < threadIdx.x / 32 ? counts[warp] : 0, total += counts[warp];
#pragma unroll 1
  for (int first = 0; first < total; first += P.rows) {
    scan_rows(args, before - first, [](int row, int rank) {
      if ((u32)rank < P.rows) row_numbers()[rank] = row;
    });
    __syncthreads();
    multiply_block(args, {0, min(total - first, P.rows)});
    __syncthreads();
  }
}

KERNEL(THREADS, P.occupancy) {
#pragma unroll 1
  for (int step = 0; !P.routed && step < min(AHEAD, UNITS); ++step) copy_weights(args, step);
  await_predecessors();
  if constexpr (P.routed) {
    multiply_routed(args);
  } else {
    const int first = blockIdx.x / COLUMN_BLOCKS * P.rows;
    multiply_block(args, {first, min(args.rows - first, P.rows)});
  }
}
