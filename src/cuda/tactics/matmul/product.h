// One description of convolutions and matmuls for every tactic, and the sums of them that one accumulator can hold.
#pragma once

#include "cuda/codegen/kernel.h"
#include "eval/weight.h"

// A product's second operand, where that is made of the model's constants.
typedef struct Weight {
  Value *value; // NULL if the operand is an activation, or a batch of different matrices
  DType type;   // as the model keeps it: see WeightForm
  // Of a quantised matrix, whose values are (code - zero point) * scale: the channels that share both. Otherwise 0.
  int64_t block;
  bool has_zero_points;
} Weight;

typedef struct ProductAxis {
  int64_t taps, stride, dilation; // the dilation of a single tap is 1
  Size before;
} ProductAxis;

// A window's axes are the last of MAX_SPATIAL, after trivial ones.
enum { AXIS_Z = MAX_SPATIAL - 3, AXIS_Y, AXIS_X };

// A product slides a window over an image. Each of its groups takes `channels` at each tap, and gives `columns` for
// each position. A matmul has one tap and one group.
typedef struct Product {
  Node *node;
  int column_axis; // of the result; also the input's channel axis
  int spatial;     // the window's own axes
  bool transposed;
  bool pointwise;            // row i of the result reads row i of the input alone
  int64_t groups, tap_count; // taps are numbered in row-major order
  int64_t channels, columns; // 0 where they vary, as only those of two activations can
  ProductAxis axes[MAX_SPATIAL];
  Weight weight;
} Product;

// True for a float32 matmul, or convolution with a weight, that is not empty and whose positions fit in 32 bits.
bool product_of(Node *node, Product *product);
// Has each run check that positions fit 32 bits, as product_of assumes. linear_sum_claim does it for its products.
void product_check_positions(Backend *backend, Group *group, const Product *product);

// True for a product with a weight and one group, that is not transposed and whose padding does not vary.
bool product_is_plain(const Product *p);

// The extent of a convolution's input or result along one of the product's axes, and a placement's stride along it.
Size spatial_extent(const Shape *shape, int axis);
Size spatial_stride(const Shape *shape, const Placement *at, int axis);

// True if a matmul's operand is a view that walks down its rows more closely than along them.
bool matrix_has_rows_innermost(const Backend *backend, Value *matrix);

// Tensor cores truncate FP8 sums to 14 bits, which loses 0.7% of a sum of 512 positive terms and 0.07% of one of 128.
// A sum that is longer than the first is taken in pieces of the second, which are added in float32.
enum { FP8_LONGEST_PLAIN_SUM = 512, FP8_PROMOTION_DEPTH = 128 };

// ---- Reading weights ----

// Columns are counted through all the groups.
typedef struct WeightTile {
  int64_t column, columns, channel, channels;
} WeightTile;

// Writes out[tap][column][channel] of the tile, cast to `type`. For scales and zero points the tile starts on a block,
// and the last index is the block. Threads may call it at once.
void product_read(const Product *p, WeightField field, DType type, WeightTile tile, void *out);

// All the values, as [tap][column][channel], for a product that has few.
const float *product_weights(Arena *arena, const Product *p);

// ---- Sums ----

enum { MOST_PRODUCTS = 2, MOST_BIASES = 4 };

// Products and constant rows, joined by additions that nothing else reads.
typedef struct LinearSum {
  Value *root;
  Product products[MOST_PRODUCTS];
  Value *biases[MOST_BIASES];
  int product_count, bias_count;
} LinearSum;

// Grows the sum round `first` and adds its nodes to the group. `accepts` judges a second product, which is a plain one;
// NULL takes none.
LinearSum linear_sum_claim(Backend *backend, Group *group, Group *const *owners, const Product *first,
                           bool (*accepts)(const Product *first, const Product *second));

// The sum of the constant rows at a column.
float linear_sum_bias(const LinearSum *sum, int64_t column);

// Adds `args.workspace` and `args.arrivals`, with room for so many sums and counters, for split_sums.cuh.
void product_write_workspace(KernelWriter *k, int64_t sums, int64_t counters);
