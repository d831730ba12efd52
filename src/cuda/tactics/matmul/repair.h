// The host side of repair.cuh.
#pragma once

#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/product.h"

typedef struct Repair {
  Bytes weights, bias; // [tap][column][channel] in the operands' format, and a float for each column; or nothing
} Repair;

// For a sum of one grouped convolution, whose kernel multiplies the channels of other groups by zeros.
Repair repair_prepare(Arena *arena, const LinearSum *sum, OperandFormat format);

// Defines repair_columns for the kernel, which does nothing if `repair` is all zeros. `input` has its channels
// innermost.
void repair_write(KernelWriter *k, const Repair *repair, const Product *p, const Operand *input);
