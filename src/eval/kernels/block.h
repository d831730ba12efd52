// The innermost loops of maps: one scalar function over a rectangle of elements.
#pragma once

#include "ir/scalar.h"

// Element (row, column) is at data + row * pitch + column * step, in bytes.
typedef struct Block {
  char *data;
  int64_t pitch, step;
} Block;

// blocks[0] receives the result, and the others are the operands. The result may lie exactly over an operand. Rows
// are done in order, so a result of pitch 0 accumulates.
typedef void (*BlockKernel)(const Block *blocks, int64_t rows, int64_t columns);

// For any function but SCALAR_CAST. `type` is that of the last operand. SCALAR_BITCAST copies.
BlockKernel block_kernel(ScalarOp op, DType type);

// A cast goes through the type that block_cast_stop() gives, which may be `to` itself.
DType block_cast_stop(DType from, DType to);
BlockKernel block_cast_kernel(DType from, DType to);
