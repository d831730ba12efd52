// few_rows.cuh for up to 16 rows that lie in memory as the tensor cores take them. A step of the rows is as large as a
// stage of weights, so it is copied ahead in the same way, and then serves all the parts of a pass. The host writes
//
//   const void *stored_chunk(args, row, channel)
#pragma once

#include "few_rows.cuh"

// The chunks of a row are permuted against bank conflicts.
DEVICE u32 chunk_place(u32 panel_step, u32 row, u32 chunk) {
  return warp_start() + SHARED.panel + row * SHARED.panel_pitch + panel_step * SHARED.step_bytes +
         (chunk ^ row % 8) * 16;
}

// Rows and channels past the last become zeros.
DEVICE void copy_rows(const Arguments &args, Cursor &at, u32 panel_step) {
  constexpr u32 CHUNKS = SHARED.step_bytes / 16;
  if (at.pass_tile >= COLUMN_TILES || at.step >= STEPS) return;
#pragma unroll
  for (u32 i = 0; i < P.rows * CHUNKS; i += 32) {
    const u32 row = (i + threadIdx.x % 32) / CHUNKS, chunk = threadIdx.x % CHUNKS, count = P.routed ? 1 : args.rows;
    const u32 channel = (at.step * CHUNKS + chunk) * 16 / OPERAND_BYTES;
    const bool is_channel = P.depth % STEP_DEPTH == 0 || channel < P.depth;
    const void *from = stored_chunk(args, P.routed ? blockIdx.y : min(row, count - 1), is_channel ? channel : 0);
    copy_chunk<false>(chunk_place(panel_step, row, chunk), (const u8 *)from, row < count && is_channel ? 16 : 0);
  }
  if (!next_step(at)) at.pass_tile += P.tiles * P.blocks;
}

DEVICE StepRows load_rows(u32 panel_step) {
  const u32 lane = threadIdx.x % 32;
  StepRows b;
#pragma unroll
  for (int i = 0; i < ROW_TILES * STEP_SLICES / 2; ++i)
    load_matrices<false>(b.words[i % ROW_TILES][i / ROW_TILES],
                         shared_address(dynamic_shared()) +
                             chunk_place(panel_step, i % ROW_TILES * 8 + lane % 8, i / ROW_TILES * 4 + lane / 8));
  __syncwarp();
  return b;
}

KERNEL(32 * ROW_WARPS, P.occupancy) {
  // With many rows, the next kernel is better started once this one has asked for all its weights.
  if (P.routed || args.rows <= FEW_ROWS / 2) release_successors();
  const auto expand = expander(args);
  Ring ring = start(args);
  if (ring.next.pass_tile >= COLUMN_TILES) release_successors();
  Cursor next_rows = {blockIdx.x, 0, threadIdx.x / 32};
#pragma unroll 1
  for (int i = 0; i < SHARED.panel_steps; ++i) copy_rows(args, next_rows, i);
  commit_copies();
  await_copies<0>();
  u32 panel_step = 0;
#pragma unroll 1
  for (u32 pass_tile = blockIdx.x; pass_tile < COLUMN_TILES; pass_tile += P.tiles * P.blocks) {
    f32 sums[PARTS][1][ROW_TILES][4] = {};
#pragma unroll 1
    for (u32 step = threadIdx.x / 32; step < STEPS; step += ROW_WARPS) {
      await_stage();
      const StepRows b = load_rows(panel_step);
      // These travel with the stage that the first part asks for, which is due no later than they are.
      copy_rows(args, next_rows, panel_step);
      panel_step = panel_step + 1 < SHARED.panel_steps ? panel_step + 1 : 0;
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        if (part) await_stage();
        multiply_stage(ring, b, sums[part], expand);
        replace_stage(args, ring);
      }
      if (ring.next.pass_tile >= COLUMN_TILES) release_successors();
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) leave_sums(part, sums[part][0]);
    finish_pass(args, pass_tile);
  }
}
