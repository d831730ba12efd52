// How the weights of a matrix product lie in memory, for the kernels that read them in units. A unit is 16 columns by
// unit_depth() channels. See weight_units.cuh.
#pragma once

// What the tensor cores take. OPERAND_EXACT is float32 on the ordinary units.
enum { OPERAND_F16, OPERAND_BF16, OPERAND_TF32, OPERAND_EXACT };

// What a stored number means.
enum {
  CODE_NONE,    // the weight itself, in the operand's type
  CODE_INTEGER, // (code - zero point) * scale, with the code unsigned
  CODE_LEVEL,   // levels[code] * scale
  CODE_E4M3     // the code as a float8, times the scale
};

enum { UNIT_COLUMNS = 16, UNIT_ROW_BYTES = 128, QUANTISED_UNIT_DEPTH = 64, SLICE_BYTES = 32, LEVELS = 16 };

typedef struct UnitFormat {
  int operand, code;

  // ---- Quantised weights. The units of 16 columns follow one another along K ----
  int bits;        // of a code: 4 or 8
  int scales;      // that each column has in a unit: 1, 2 or 4
  int zero_points; // 1 if each scale has its own
  int zero_point;  // otherwise that of all
  int halves;      // 1 if scales and zero points are float16, and codes are expanded two at a time

  // ---- Plain weights. K is cut into steps of `row_bytes`, and each column has a row in each step ----
  int row_bytes;               // 16, 32, 64 or 128
  int step_stride, row_stride; // in bytes
  int steps;
  int swizzled;    // 1 if a row's chunks of 16 bytes are permuted as TMA does it
  int interleaved; // unless it is 0, each run of 4 * interleaved columns is ordered for wgmma's accumulators
} UnitFormat;

HOST_AND_KERNEL int operand_bytes(UnitFormat f) { return f.operand <= OPERAND_BF16 ? 2 : 4; }

HOST_AND_KERNEL int unit_depth(UnitFormat f) {
  return f.code == CODE_NONE ? UNIT_ROW_BYTES / operand_bytes(f) : QUANTISED_UNIT_DEPTH;
}

// A slice is what one mma takes of K.
HOST_AND_KERNEL int unit_slices(UnitFormat f) { return unit_depth(f) * operand_bytes(f) / SLICE_BYTES; }

// A quantised unit holds its codes, its scales and any zero points, in that order.
HOST_AND_KERNEL int unit_code_bytes(UnitFormat f) { return UNIT_COLUMNS * QUANTISED_UNIT_DEPTH * f.bits / 8; }
HOST_AND_KERNEL int unit_scale_bytes(UnitFormat f) { return UNIT_COLUMNS * f.scales * (f.halves ? 2 : 4); }

HOST_AND_KERNEL int unit_bytes(UnitFormat f) {
  return f.code == CODE_NONE ? UNIT_COLUMNS * UNIT_ROW_BYTES
                             : unit_code_bytes(f) + unit_scale_bytes(f) * (1 + f.zero_points);
}

// The row of a step that holds a column.
HOST_AND_KERNEL unsigned unit_row(UnitFormat f, unsigned column) {
  const unsigned width = f.interleaved ? (unsigned)f.interleaved : 2, within = column % (4 * width), i = within % width;
  return column - within + i / 2 * 8 + within / width * 2 + i % 2;
}
