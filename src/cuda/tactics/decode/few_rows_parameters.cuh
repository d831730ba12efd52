// The compile-time parameters of few_rows.cuh.
#pragma once

#include "weight_units_parameters.cuh"

enum { FEW_ROWS = 16, MOST_STATISTICS = 2, MOST_MATRICES = 2 };

typedef struct FewRows {
  UnitFormat format;
  int depth, columns; // of each matrix
  int matrices;       // that multiply the same rows: two for a gate
  int routed;         // 1 if each row has blocks of its own, and an expert's matrix
  int statistics;     // sums along a row that its elements depend on
  int width;          // the neighbouring columns that a thread finishes
  int warps, occupancy;
  int row_tiles;   // of 8 rows
  int tiles;       // of 16 columns, that a block takes of each matrix in one pass
  int stage_units; // along K
  int stages;      // in each warp's ring
} FewRows;

// A warp's panel holds this many bytes of the rows, and then its sums of one pass.
enum { PANEL_BYTES = 4096, PANEL_PADDING = 16 };

// Offsets in shared memory. Each warp has a ring and a panel.
typedef struct FewRowsShared {
  int stage_bytes, panel, warp_bytes, statistics, bytes;
} FewRowsShared;

HOST_AND_KERNEL FewRowsShared few_rows_shared(FewRows p) {
  FewRowsShared s = {0};
  s.stage_bytes = p.stage_units * unit_bytes(p.format);
  s.panel = p.stages * s.stage_bytes;
  s.warp_bytes = s.panel + PANEL_BYTES + FEW_ROWS * PANEL_PADDING;
  s.statistics = p.warps * s.warp_bytes;
  s.bytes = s.statistics + MOST_STATISTICS * (FEW_ROWS + p.warps) * 4;
  return s;
}
