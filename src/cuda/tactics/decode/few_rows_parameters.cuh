// The compile-time parameters of the few_rows kernels.
#pragma once

#include "weight_units_parameters.cuh"

enum { FEW_ROWS = 16, MOST_HELD_ROWS = 4, MOST_STATISTICS = 2, MOST_MATRICES = 2, ROW_WARPS = 8 };
enum { SPREAD_BLOCKS = 8 }; // of a stage, at most: see few_rows_held.cuh

typedef struct FewRows {
  UnitFormat format;
  int depth, columns; // of each matrix
  int matrices;       // that multiply the same rows: two for a gate
  int routed;         // 1 if each row has blocks of its own, and an expert's matrix
  int statistics;     // sums along a row that its elements depend on
  int width;          // the neighbouring columns that a thread finishes
  int blocks, occupancy;
  int rows;        // at most: up to MOST_HELD_ROWS are held in shared memory, and FEW_ROWS stream through it
  int tiles;       // of 16 columns, that a block takes of each matrix in one pass
  int stage_units; // along K
  int stages;      // in each warp's ring
  int holds_back;  // 1 if the next kernel starts only once the rows have been computed
  int looks_past;  // 1 if it also asks for the first weights of the next kernel
} FewRows;

// Shared memory starts with the warps' parts of the statistics.
enum { STATISTICS_BYTES = MOST_STATISTICS * MOST_HELD_ROWS * ROW_WARPS * 4 };

// Each warp has a ring of weights, a panel of `panel_steps` of the rows, and its sums of one pass, in that order.
typedef struct FewRowsShared {
  int stage_bytes, step_bytes, panel_steps, panel_pitch, panel, sums, warp_bytes, bytes;
} FewRowsShared;

HOST_AND_KERNEL FewRowsShared few_rows_shared(FewRows p) {
  const int step_depth = p.stage_units * unit_depth(p.format), parts = p.matrices * p.tiles;
  const int held = p.rows <= MOST_HELD_ROWS;
  FewRowsShared s = {0};
  s.stage_bytes = p.stage_units * unit_bytes(p.format);
  s.step_bytes = step_depth * operand_bytes(p.format);
  s.panel_steps = held ? (p.depth - 1) / (step_depth * ROW_WARPS) + 1 : (p.stages + parts - 1) / parts;
  s.panel_pitch = s.panel_steps * s.step_bytes + (held ? 16 : 0);
  s.panel = p.stages * s.stage_bytes;
  s.sums = s.panel + p.rows * s.panel_pitch;
  s.warp_bytes = (s.sums + p.rows * parts * UNIT_COLUMNS * 4 + 127) / 128 * 128;
  s.bytes = STATISTICS_BYTES + ROW_WARPS * s.warp_bytes;
  return s;
}
