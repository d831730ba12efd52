// The random operators. Each is a function of uniform numbers from random_uniform().
#include <math.h>
#include <string.h>

#include "onnx/operators/common/shorthand.h"

// Nodes without a seed differ from each other, and from any seed.
static uint64_t read_seed(Lowering *l) {
  if (!has_attribute(l, "seed")) return (uint64_t)(node_number(l) + 1) << 32;
  const float seed = attribute_float(l, "seed", 0);
  uint32_t bits;
  memcpy(&bits, &seed, sizeof bits);
  return bits;
}

// Box and Muller's transform of two uniform numbers.
static Value *random_normal(Lowering *l, const Shape *shape, DType type) {
  Graph *g = l->g;
  const uint64_t seed = read_seed(l);
  Value *logarithm = op_unary(g, SCALAR_LOG1P, op_unary(g, SCALAR_NEG, random_uniform(l, shape, type, seed)));
  Value *angle = times(g, random_uniform(l, shape, type, ~seed), 2 * M_PI);
  return op_mul(g, op_unary(g, SCALAR_SQRT, times(g, logarithm, -2)), op_unary(g, SCALAR_COS, angle));
}

enum { UNIFORM = 0, NORMAL = 1, LIKE = 2 };

static void lower_random(Lowering *l) {
  Graph *g = l->g;
  const Shape shape = l->variant & LIKE ? input(l, 0)->shape : shape_attribute(l, "shape");
  const DType declared = attribute_dtype(l, "dtype", l->variant & LIKE ? declared_type(l, 0) : DTYPE_F32);
  if (!dtype_is_float(declared)) INVALID("the result cannot be %s", dtype_name(declared));
  const DType type = dtype_info(declared)->widened;
  Value *y;
  if (l->variant & NORMAL) {
    y = plus(g, times(g, random_normal(l, &shape, type), attribute_float(l, "scale", 1)),
             attribute_float(l, "mean", 0));
  } else {
    const double low = attribute_float(l, "low", 0), high = attribute_float(l, "high", 1);
    y = plus(g, times(g, random_uniform(l, &shape, type, read_seed(l)), high - low), low);
  }
  set_output_as(l, 0, y, declared);
}

static void lower_bernoulli(Lowering *l) {
  Value *chance = input(l, 0);
  const DType type = attribute_dtype(l, "dtype", declared_type(l, 0));
  if (!dtype_is_float(chance->type)) INVALID("the probabilities are %s", dtype_name(chance->type));
  Value *hits = is_less(l->g, random_uniform(l, &chance->shape, chance->type, read_seed(l)), chance);
  set_output_as(l, 0, op_cast(l->g, hits, dtype_info(type)->widened), type);
}

// A draw is the number of classes whose cumulative weight it has passed.
static void lower_multinomial(Lowering *l) {
  Graph *g = l->g;
  Value *logits = op_unsqueeze(g, op_cast(g, input_of_rank(l, 0, 2), DTYPE_F64), 1);
  Value *weights = op_unary(g, SCALAR_EXP, op_sub(g, logits, op_reduce(g, logits, REDUCE_MAX, 1u << 2)));
  Value *cumulative = op_scan(g, weights, (ScanAttributes){.kind = REDUCE_SUM, .axis = 2});
  const Shape shape = SHAPE(extent(logits, 0), size_of(positive_attribute(l, "sample_size", 1)), ONE);
  Value *draws =
      op_mul(g, random_uniform(l, &shape, DTYPE_F64, read_seed(l)), op_reduce(g, cumulative, REDUCE_MAX, 1u << 2));
  Value *passed = op_reduce(g, op_cast(g, is_at_most(g, cumulative, draws), DTYPE_I64), REDUCE_SUM, 1u << 2);
  set_output_as(l, 0, op_squeeze(g, clamp_index(g, passed, extent(logits, 2)), 2),
                attribute_dtype(l, "dtype", DTYPE_I32));
}

#define DRAWS "Draws depend only on the seed and on the context's run counter."

const Operator random_operators[] = {
    {"Bernoulli", 15, .lower = lower_bernoulli, .note = DRAWS},
    {"Multinomial", 7, .lower = lower_multinomial, .note = DRAWS},
    {"RandomNormal", 1, .lower = lower_random, .variant = NORMAL, .note = DRAWS},
    {"RandomNormalLike", 1, .lower = lower_random, .variant = NORMAL | LIKE, .note = DRAWS},
    {"RandomUniform", 1, .lower = lower_random, .variant = UNIFORM, .note = DRAWS},
    {"RandomUniformLike", 1, .lower = lower_random, .variant = UNIFORM | LIKE, .note = DRAWS},
    {0},
};
