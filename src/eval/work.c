#include "eval/work.h"

#include <math.h>

// An element of a map or a copy takes about as long as this many operations of a matrix product.
enum { ELEMENT_OPERATIONS = 20 };

double likely_extent(Size size, Bindings *bindings) {
  int64_t value;
  return size_try_eval(size, bindings, &value) ? (double)value : 1;
}

double likely_elements(const Value *value, int first_axis, Bindings *bindings) {
  double count = 1;
  for (int axis = first_axis; axis < value->shape.rank; ++axis)
    count *= likely_extent(value->shape.dims[axis], bindings);
  return count;
}

static double window_taps(const Window *window) {
  double taps = 1;
  for (int axis = 0; axis < window->rank; ++axis) taps *= (double)window->taps[axis];
  return taps;
}

double node_operations(const Node *node, Bindings *bindings) {
  if (!node->output_count || !node->input_count || node->op == OP_VIEW) return 0;
  const Value *first = node->inputs[0];
  const double count = likely_elements(node->outputs[0], 0, bindings);
  const double as_a_map = ELEMENT_OPERATIONS * fmax(count, likely_elements(first, 0, bindings));
  switch (node->op) {
  case OP_ROUTED:
  case OP_MATMUL: return 2 * count * likely_elements(first, first->shape.rank - 1, bindings);
  case OP_CONV:
    return 2 * (node->as.conv.transposed ? likely_elements(first, 0, bindings) : count) *
           likely_elements(node->inputs[1], 1, bindings);
  case OP_ATTENTION: return 4 * count * likely_extent(node->inputs[1]->shape.dims[2], bindings);
  case OP_WINDOW: return fmax(2 * count * window_taps(&node->as.pool.window), as_a_map);
  case OP_GATHER: return ELEMENT_OPERATIONS * count;
  default: return as_a_map;
  }
}
