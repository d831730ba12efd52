// A normalised row is bounded whatever went into it, and so are its products with weights. Those are most of what a
// transformer stores, and need no check for overflow at run time.
#include "passes/precision/bounds.h"

#include <math.h>

#include "ir/composites/norm.h"

// On finite magnitudes: that of each element, and their sum along the last axis. NaN says as little as infinity does.
typedef struct Bound {
  double each, row;
} Bound;

// True of rows that are divided by their root mean square.
static bool is_normalised(Value *value) {
  const float least_epsilon = 1e-15f; // which outweighs the square of anything that float16 would flush to 0
  Norm norm;
  return value->shape.rank && match_norm(value, &norm) && norm.axes == 1u << (value->shape.rank - 1) &&
         norm.epsilon >= least_epsilon;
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
  if (is_normalised(result)) return (Bound){sqrt(row_length(result)), row_length(result)};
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
