// What the passes on quantised graphs share with each other, and with calibration.
#pragma once

#include "ir/composites/composite.h"
#include "passes/pass.h"

// With more terms, a sum of products of a uint8 and an int8 may not fit 32 bits.
enum { MOST_INTEGER_DEPTH = INT32_MAX / (255 * 128) };

static inline bool is_coding(const Node *node) { return node->op == OP_QUANTIZE || node->op == OP_DEQUANTIZE; }
static inline bool is_max_pool(const Node *node) { return node->op == OP_WINDOW && node->as.pool.kind == REDUCE_MAX; }
static inline int product_column_axis(const Node *node) {
  return node->op == OP_CONV ? 1 : node->outputs[0]->shape.rank - 1;
}

// A transposed convolution's filters have the columns of one group along this axis, and the groups along the other.
static inline int weights_column_axis(const Node *product, int rank) {
  return product->op == OP_CONV ? product->as.conv.transposed : rank - 1;
}

// How many groups share the positions along that axis.
static inline int64_t weights_stacked_groups(const Node *product) {
  return product->op == OP_CONV && product->as.conv.transposed ? product->as.conv.groups : 1;
}

// True for a convolution of a picture.
bool reads_few_channels(const Node *node);

// Why a product of this kind and shape runs in floats whatever its operands, or NULL. `given` says that they are
// quantised already.
const char *product_unfit_for_8_bits(const Node *product, bool given);

// Rewrites the int32 products of 8-bit operands whose sums become floats as products of dequantised operands.
// (integer_products.c)
void dequantize_integer_products(Pass *pass, Graph *graph);

typedef struct Coding {
  double scale, zero_point;
} Coding;

// True if an OP_QUANTIZE or OP_DEQUANTIZE has one constant, positive scale and one constant zero point.
bool coding_of(const Node *node, Coding *coding);

// A number for each position along an axis, or one for all.
typedef struct Channels {
  int axis; // unless `count` is 1
  int64_t count;
  double *at;
} Channels;

static inline double channel_at(const Channels *numbers, int64_t i) { return numbers->at[numbers->count > 1 ? i : 0]; }

// True for a constant, or a view of one, that varies along at most one axis. Equal numbers count as one.
bool channels_of(Arena *arena, Value *value, Channels *numbers);

// A float32 constant that broadcasts along `axis` of a tensor of that rank. `data` is not copied.
Value *op_along(Graph *g, const float *data, int64_t count, int axis, int rank);
