// A chain of maps, each feeding the next. It runs on a small piece at a time, so only its result reaches memory.
#pragma once

#include "eval/kernels/block.h"
#include "eval/tensor.h"

enum { CHAIN_MOST_MAPS = 12 };

typedef struct ChainStep {
  BlockKernel kernel;
  int bytes; // of an element of its result
  int operand_count;
  int operands[3]; // indices into the chain's tensors; 0 is the running value
} ChainStep;

typedef struct Chain {
  DType type; // of the running value
  int step_count, tensor_count;
  ChainStep steps[2 * CHAIN_MOST_MAPS + 1];
  Tensor tensors[2 * CHAIN_MOST_MAPS + 2]; // the result, and then the operands; all of one shape
} Chain;

// `type` is that of the values that chain_apply() will feed in, and does not matter to chain_run().
void chain_begin(Chain *chain, DType type);
// A NULL operand is the running value. `type` is the result's.
void chain_add(Chain *chain, ScalarOp op, DType type, const Tensor *const *operands);
void chain_unary(Chain *chain, ScalarOp op, DType type, const Tensor *a);
void chain_binary(Chain *chain, ScalarOp op, const Tensor *a, const Tensor *b);
// Says where the values go, which may be exactly over an operand.
void chain_end(Chain *chain, const Tensor *result);

// Runs an ended chain whose first map reads tensors alone.
void chain_run(Chain *chain);

// Runs one rectangle of the last two axes, at the `outer`th position of the others, with `fed` as the first running
// value. This is how a matmul or a convolution finishes each tile.
typedef struct Rectangle {
  int64_t outer, row, column, rows, columns;
} Rectangle;

void chain_apply(const Chain *chain, const Block *fed, Rectangle part);

// Merges `axis` and the next in all the tensors, if all allow it.
bool chain_merge(Chain *chain, int axis);

// ---- Chains of one map ----

void tensor_assign(const Tensor *to, const Tensor *from);
Tensor tensor_copy(Memory *memory, const Tensor *x);
// These return x itself if it will do. A cast keeps repeated elements repeated.
Tensor tensor_dense(Memory *memory, const Tensor *x);
Tensor tensor_cast(Memory *memory, const Tensor *x, DType type);
// Merges all the axes from `first_axis` on, of which there is at least one.
Tensor tensor_flatten(Memory *memory, const Tensor *x, int first_axis);
