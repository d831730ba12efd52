// few_rows.cuh for up to four rows. Each block computes them, with any norm, and holds them whole in its panels. The
// loop over the weights is then short enough to stay in the instruction cache.
#pragma once

#include "few_rows.cuh"
#include "few_rows_operand.cuh"

// One row would leave seven of the eight columns of mma.sync idle. With integer codes it is *spread* over them: column
// n has the channels of a stage's block n, and zeros elsewhere. Each block then has a sum of its own, so that scales
// and zero points apply to a few sums and not to every weight, which halves the instructions.
constexpr bool SPREADS = F.halves && P.rows == 1 && P.stage_units * F.scales <= SPREAD_BLOCKS;
constexpr u32 ZEROS = SHARED.panel_pitch - 16; // in the padding of the row

// Channels past the last are zeros.
DEVICE void fill_panel(const Arguments &args, Rows rows, const Statistics &statistics) {
  constexpr int STEP_VECTORS = STEP_DEPTH / 8, VECTORS = SHARED.panel_steps * STEP_VECTORS;
  constexpr int BATCH = VECTORS < 32 * VECTOR_BATCH ? (VECTORS + 31) / 32 : VECTOR_BATCH;
#pragma unroll 1
  for (u32 done = 0; done < VECTORS; done += 32 * BATCH) {
    const u32 first = done + threadIdx.x % 32;
    f32 x[BATCH * P.rows][8];
#pragma unroll
    for (int i = 0; i < BATCH * P.rows; ++i) {
      const u32 vector = first + i / P.rows * 32, step = vector / STEP_VECTORS * ROW_WARPS + threadIdx.x / 32;
      const u32 channel = step * STEP_DEPTH + vector % STEP_VECTORS * 8;
      operand(args, row_at(rows, i % P.rows), min(channel, P.depth - 8), statistics.of[i % P.rows], x[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        if (P.depth % (STEP_DEPTH * ROW_WARPS) && channel >= P.depth) x[i][j] = 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH * P.rows; ++i) {
      const u32 vector = first + i / P.rows * 32, row = warp_start() + SHARED.panel + i % P.rows * SHARED.panel_pitch;
      if (VECTORS % (32 * BATCH) == 0 || vector < VECTORS)
        store_operand(args, dynamic_shared() + row + vector * 8 * OPERAND_BYTES, x[i]);
    }
  }
  __syncwarp();
}

// One step of the panel, and for a spread row the sums of blocks 2 * (lane % 4) and the next.
struct HeldStep {
  StepRows b;
  f32 block_sums[2][4];
};

DEVICE HeldStep load_step(u32 panel_step) {
  const u32 lane = threadIdx.x % 32;
  const u32 row = shared_address(dynamic_shared()) + warp_start() + SHARED.panel + lane % P.rows * SHARED.panel_pitch;
  HeldStep step = {};
#pragma unroll
  for (int pair = 0; pair < STEP_SLICES / 2; ++pair) {
    const bool is_zero = SPREADS && (2 * pair + lane / 16) * F.scales / UNIT_SLICES != lane % 8;
    const u32 place = panel_step * SHARED.step_bytes + pair * 2 * SLICE_BYTES + lane / 8 * 16;
    load_matrices<false>(step.b.words[0][pair], row + (is_zero ? ZEROS : place));
  }
#pragma unroll
  for (int s = 0; SPREADS && s < STEP_SLICES; ++s) {
    const u32 *b = step.b.words[0][s / 2] + s % 2 * 2;
    multiply_slice(step.block_sums[s % 2], {HALF_ONES, HALF_ONES, HALF_ONES, HALF_ONES}, b[0], b[1]);
  }
  return step;
}

// Each lane adds two blocks of its two columns to `totals`.
DEVICE void multiply_spread(const Ring &ring, const HeldStep &step, f32 (&totals)[4]) {
  constexpr int CHAINS = 4;
  f32 sums[CHAINS][ROW_TILES][4] = {};
  multiply_stage(ring, step.b, sums, [](const Unit &unit, int slice, u32(&a)[4]) { plant_pairs(unit, slice, a); });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 block = min(threadIdx.x % 4 * 2 + i % 2, P.stage_units * F.scales - 1);
    const f32 planted = (sums[0][0][i] + sums[1][0][i]) + (sums[2][0][i] + sums[3][0][i]);
    totals[i / 2 * 2] += scale_planted_sum(warp_start() + ring.place, block, i / 2, planted,
                                           step.block_sums[0][i % 2] + step.block_sums[1][i % 2]);
  }
}

KERNEL(THREADS, P.occupancy) {
  const Rows rows = {P.routed ? (int)blockIdx.y : 0, (int)args.rows};
  const auto expand = expander(args);
  if (SPREADS && threadIdx.x % 32 == 0) *(Chunk *)(dynamic_shared() + warp_start() + SHARED.panel + ZEROS) = {};
  if (!P.holds_back) release_successors();
  Ring ring = start(args);
  fill_panel(args, rows, take_statistics(args, rows));
  if (P.holds_back) release_successors();
  HeldStep step;
  if constexpr (SHARED.panel_steps == 1) step = load_step(0);
#pragma unroll 1
  for (u32 pass_tile = blockIdx.x; pass_tile < COLUMN_TILES; pass_tile += P.tiles * P.blocks) {
#pragma unroll 1
    for (u32 part = 0; part < PARTS && tile_of(pass_tile, part) < COLUMN_TILES; ++part) {
      f32 sums[2][1][4] = {};
#pragma unroll 1
      for (u32 i = 0; i < SHARED.panel_steps && (STEPS % ROW_WARPS == 0 || i * ROW_WARPS + threadIdx.x / 32 < STEPS);
           ++i) {
        if constexpr (SHARED.panel_steps > 1) step = load_step(i);
        await_stage();
        if constexpr (SPREADS)
          multiply_spread(ring, step, sums[0][0]);
        else
          multiply_stage(ring, step.b, sums, expand);
        replace_stage(args, ring);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        f32 &sum = sums[0][0][i];
        if (!SPREADS) sum += sums[1][0][i];
#pragma unroll
        for (int distance = 1; SPREADS && i % 2 == 0 && distance < 4; distance *= 2)
          sum += __shfl_xor_sync(~0u, sum, distance);
      }
      leave_sums(part, sums[0]);
    }
    finish_pass(args, pass_tile);
  }
}
