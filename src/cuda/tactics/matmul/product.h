// Convolutions and matmuls with constant weights, seen alike, and the sums of them that one accumulator can hold.
#pragma once

#include "cuda/tactic.h"

// A product is a window over an image with `channels`, giving `columns` for each position. A matmul has one tap, and a
// 1-D convolution a height of 1. Pairs are (y, x).
typedef struct Product {
  Node *node;
  int column_axis; // of the result; also the input's channel axis
  int64_t channels, columns;
  int64_t taps[2], stride[2], dilation[2], before[2];
  bool pointwise; // result row i reads input row i alone
  const float *weights;
  int64_t column_stride, channel_stride, tap_stride[2];
} Product;

// True for a float32 matmul, or plain 1-D or 2-D convolution, whose weights and padding are constant and not empty.
bool product_of(Node *node, Product *product);
// The same for a convolution of several groups. `channels` are then those of one group, and `columns` those of all.
bool grouped_product_of(Node *node, Product *product);

static inline float product_weight(const Product *p, int64_t column, int64_t channel, int64_t y, int64_t x) {
  return p
      ->weights[column * p->column_stride + channel * p->channel_stride + y * p->tap_stride[0] + x * p->tap_stride[1]];
}

// The height (0) or the width (1) of a convolution's input or result, and the stride of a placement along it.
Size image_extent(const Shape *shape, int which);
Size image_stride(const Shape *shape, const Placement *at, int which);

enum { MOST_PRODUCTS = 2, MOST_BIASES = 4 };

// Products and constant rows, joined by additions that nothing else reads.
typedef struct LinearSum {
  Value *root;
  Product products[MOST_PRODUCTS];
  Value *biases[MOST_BIASES];
  int product_count, bias_count;
} LinearSum;

// Grows the sum round `first` and adds its nodes to the group. `accepts` judges a second product; NULL takes none.
LinearSum linear_sum_claim(Backend *backend, Group *group, Group *const *owners, const Product *first,
                           bool (*accepts)(const Product *first, const Product *second));

// The sum of the constant rows at a column.
float linear_sum_bias(const LinearSum *sum, int64_t column);
