// Host support for kernels that use wgmma.
#pragma once

#include "cuda/codegen/kernel.h"

// How tensor cores take the operands of a float32 node, if its arithmetic lets them.
typedef struct OperandFormat {
  DType storage;    // of the first operand in memory; DTYPE_NONE if the arithmetic must be exact
  const char *name; // in device code
} OperandFormat;

// Takes the 8-bit kinds of arithmetic for exact ones.
OperandFormat operand_format(Arithmetic arithmetic);

// Also knows the 8-bit kinds, where a matmul or a convolution keeps their promise. Integer weights are always signed.
OperandFormat product_format(const Node *node);
static inline bool format_is_8_bit(OperandFormat format) { return format.storage && dtype_bytes(format.storage) == 1; }
static inline DType format_sum_type(OperandFormat format) {
  return dtype_is_float(format.storage) ? DTYPE_F32 : DTYPE_I32;
}

// What a kernel reads for the node's first operand. In an 8-bit format, the cast joins the group and it is the bytes.
Value *product_claim_input(Backend *backend, Group *group, const Node *node, OperandFormat format);

// Writes a weight in the format, rounded to nearest.
void operand_store(OperandFormat format, void *place, float weight);

// Defines `name`, a 64 x n product as hopper.cuh describes, and includes wgmma.cuh.
void wgmma_define(KernelWriter *k, const char *name, OperandFormat format, int n, bool from_registers,
                  bool transposed_b);

// Where a byte of a tile with rows of `row_bytes` lies once the tile is swizzled.
static inline int64_t swizzled_offset(int64_t offset, int row_bytes) {
  return offset ^ (offset >> 7 & (row_bytes / 16 - 1)) << 4;
}

// A stride in bytes. An axis of extent 1 may have any stride in a placement, but the driver wants a valid one.
static inline Size tensor_map_stride(const Placement *at, Size extent, Size stride) {
  return size_upper_bound(extent) <= 1 ? size_of(16) : size_times(stride, dtype_bytes(at->type));
}
