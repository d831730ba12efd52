// A normalised row is bounded whatever went into it, and so are its products with weights. Those are most of what a
// transformer stores, and need no check for overflow at run time.
#include "passes/precision/bounds.h"

#include <math.h>

// On finite magnitudes: that of each element, and their sum along the last axis. NaN says as little as infinity does.
typedef struct Bound {
  double each, row;
} Bound;

// If `root` is sqrt(share * sum(x * x) + epsilon) along x's last axis, returns the share, and otherwise 0.
static double share_of_squares(Value *root, const Value *x) {
  const double least_epsilon = 1e-15; // which outweighs the square of anything that float16 would flush to 0
  double epsilon, share;
  Value *mean = is_map(root, SCALAR_SQRT) ? match_with_number(operand(root, 0), SCALAR_ADD, &epsilon) : NULL;
  Value *sum = mean && epsilon >= least_epsilon ? match_with_number(mean, SCALAR_MUL, &share) : NULL;
  if (!sum || !value_is(sum, OP_REDUCE)) return 0;
  const ReduceAttributes *reduce = &sum->node->as.reduce;
  Value *square = sum->node->inputs[0];
  return reduce->kind == REDUCE_SUM && reduce->axes == 1u << (x->shape.rank - 1) && is_map(square, SCALAR_MUL) &&
                 operand(square, 0) == x && operand(square, 1) == x
             ? share
             : 0;
}

// The value with one number for each row, if this one only repeats that along its rows.
static Value *spread_along_rows(Value *value) {
  if (!value_is(value, OP_VIEW)) return NULL;
  Value *source = value->node->inputs[0];
  const Strided *walk = &value->node->as.view;
  const int last = value->shape.rank - 1;
  if (last < 0 || source->shape.rank != last + 1 || !size_is(walk->offset, 0) || !size_is(walk->strides[last], 0))
    return NULL;
  for (int axis = 0; axis < last; ++axis) {
    const Size extent = source->shape.dims[axis], stride = shape_product(&source->shape, axis + 1, last + 1);
    if (!size_same(value->shape.dims[axis], extent) || !(size_is(extent, 1) || size_same(walk->strides[axis], stride)))
      return NULL;
  }
  return source;
}

// The bound on the Euclidean length of a row that is divided by its root mean square.
static double normalised_length(Value *value) {
  for (int i = 0; is_map(value, SCALAR_MUL) && i < 2; ++i) {
    Value *factor = spread_along_rows(operand(value, i));
    if (factor && is_map(factor, SCALAR_DIV) && value_is_uniform(operand(factor, 0), 1))
      return 1 / sqrt(share_of_squares(operand(factor, 1), operand(value, !i)));
  }
  return INFINITY;
}

static double row_length(const Value *value) {
  return value->shape.rank ? (double)size_upper_bound(value->shape.dims[value->shape.rank - 1]) : 1;
}

static Bound bound_of(const Bound *bounds, Value *value) {
  const Bound known = bounds[beneath_views(value)->node->position];
  return (Bound){known.each, fmin(value_is(value, OP_VIEW) ? INFINITY : known.row, row_length(value) * known.each)};
}

static Bound derive(const Bound *bounds, const Node *node) {
  Value *result = node->outputs[0];
  const Bound none = {INFINITY, INFINITY};
  if (result->type != DTYPE_F32 || !node->input_count || node_is_8_bit(node)) return none;
  if (node->op == OP_ATTENTION) return (Bound){bound_of(bounds, node->inputs[2]).each, INFINITY};
  const Bound a = bound_of(bounds, node->inputs[0]), b = bound_of(bounds, node->inputs[node->input_count > 1]);
  if (node->op == OP_MATMUL) return (Bound){a.row * b.each, INFINITY};
  if (node->op != OP_MAP) return none;
  const double length = normalised_length(result);
  if (isfinite(length)) return (Bound){length, length * sqrt(row_length(result))};
  switch (node->as.scalar) {
  case SCALAR_ADD:
  case SCALAR_SUB:
  case SCALAR_MIN:
  case SCALAR_MAX: return (Bound){a.each + b.each, a.row + b.row};
  case SCALAR_MUL: return (Bound){a.each * b.each, fmin(a.row * b.each, a.each * b.row)};
  case SCALAR_GELU: return a;
  case SCALAR_SIGMOID:
  case SCALAR_TANH: return (Bound){1, INFINITY};
  default: return none;
  }
}

void prove_bounds(Pass *pass, Graph *graph, const double *weights) {
  const double room_for_rounding = 4;
  Bound *bounds = arena_new(pass->scratch, Bound, graph->last->position + 1);
  for_each_node (node, graph) {
    if (!node->output_count || node->op == OP_VIEW) continue;
    const double weight = weights[node->position];
    const Bound bound = bounds[node->position] = isfinite(weight) ? (Bound){weight, INFINITY} : derive(bounds, node);
    node->outputs[0]->fits_f16 = room_for_rounding * bound.each <= dtype_info(DTYPE_F16)->highest;
  }
}
