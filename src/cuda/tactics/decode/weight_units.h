// The host side of weight_units.cuh: which weights its kernels take, and their packing.
#pragma once

#include "cuda/codegen/kernel.h"
#include "cuda/regimes.h"
#include "cuda/tactics/decode/weight_units_parameters.cuh"

// The weights of an OP_MATMUL or an OP_ROUTED. Each expert's columns are padded to whole units, and follow those of the
// expert before.
typedef struct UnitWeights {
  Arena *arena; // of the backend that claimed the node
  Node *node;
  int64_t experts, depth, columns;
  UnitFormat format; // where plain weights lie is settled when they are packed
  int code_bias;     // makes signed codes unsigned
  int exponent;      // the scales are stored times 2^exponent, which keeps them well within float16's range
  const float *levels;
  Bytes bytes; // packed on first use
} UnitWeights;

// NULL unless the node is such a product. Quantised weights stay so if their blocks are a multiple of 16 channels, and
// are otherwise taken as plain ones. All that ask about one node get the same answer, and so one packing.
UnitWeights *unit_weights_of(Backend *backend, Node *node);

// Plain weights that another kernel has packed are read where they lie. Matrices that had one format keep one.
void unit_weights_pack(Backend *backend, UnitWeights *const *matrices, int count);

// The type of the other factor.
DType unit_operand_type(UnitFormat format);
// As in "f16 from 4 bits".
const char *unit_weights_describe(KernelWriter *k, const UnitWeights *weights);

// Adds the arguments `weightsN` and `unscaleN`, the bits of the float that the sums must be multiplied by; and, for
// matrix 0, `levels`.
void unit_weights_write(KernelWriter *k, const UnitWeights *weights, int matrix);
