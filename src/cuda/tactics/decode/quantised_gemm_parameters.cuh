// The compile-time parameters of quantised_gemm.cuh.
#pragma once

#include "weight_units_parameters.cuh"

typedef struct QuantisedGemm {
  UnitFormat format;
  int depth, columns; // of a matrix
  int routed;         // 1 if each row has an expert's matrix, and blockIdx.y is the expert
  int wgmma;          // 1 for Hopper's warpgroup products, and 0 for mma.sync
  int warps, occupancy;
  int tiles; // of 16 columns, for each warp
  int rows;  // of a block: a multiple of 16
  int stages;
} QuantisedGemm;

enum { SWIZZLE_ALIGNMENT = 1024 };

// Offsets in shared memory. A stage has the rows, in panels of UNIT_ROW_BYTES along K, and then the units. A warp's
// results pass through the first stage.
typedef struct QuantisedGemmShared {
  int units, stage_bytes, row_numbers, counts, bytes;
} QuantisedGemmShared;

HOST_AND_KERNEL QuantisedGemmShared quantised_gemm_shared(QuantisedGemm p) {
  QuantisedGemmShared s = {0};
  s.units = p.rows * unit_slices(p.format) * SLICE_BYTES;
  const int used = s.units + p.warps * p.tiles * unit_bytes(p.format);
  s.stage_bytes = (used + SWIZZLE_ALIGNMENT - 1) / SWIZZLE_ALIGNMENT * SWIZZLE_ALIGNMENT;
  s.row_numbers = p.stages * s.stage_bytes;
  s.counts = s.row_numbers + p.rows * 4;
  s.bytes = s.counts + p.warps * 4;
  return s;
}
