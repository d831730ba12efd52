// Folds a nearest-neighbour upsampling by whole factors into the convolution that reads it.
//
// Taps that meet copies of one pixel can be added up beforehand. That makes a transposed convolution of the small
// picture, whose stride is the factor: 2x before a 3x3 becomes four 2x2 convolutions, with 4/9 of the products, and the
// large picture is never stored.
#include "passes/pass.h"

enum { LARGEST_FACTOR = 8, FEW_CHANNELS = 4, MOST_AXES = 3 };
// Folding makes the weights larger, which pays only if the picture has at least this many positions.
enum { FEWEST_POSITIONS = 256 };

static bool counts_in_runs(Value *indices, int64_t factor) {
  double divisor;
  if (is_map(indices, SCALAR_CAST) && dtype_is_integer(operand(indices, 0)->type)) indices = operand(indices, 0);
  const Value *counted = match_with_number(indices, SCALAR_DIV, &divisor);
  if (counted) return value_is(counted, OP_IOTA) && divisor == (double)factor;
  if (!value_is(indices, OP_CONSTANT)) return false;
  for (int64_t i = 0; i < shape_count(&indices->shape).constant; ++i)
    if (element_get_int(indices->type, indices->node->as.constant.data, i) != i / factor) return false;
  return true;
}

// The factor by which a gather repeats each element along its axis, or 0.
static int64_t gather_factor(const Node *gather) {
  const int axis = gather->as.axis;
  const Shape *shape = &gather->outputs[0]->shape;
  Strided walk;
  Value *indices = value_view_source(gather->inputs[1], &walk);
  for (int i = 0; i < shape->rank; ++i)
    if (!size_is(shape->dims[i], 1) && !size_is(walk.strides[i], i == axis)) return 0;
  if (!size_is(walk.offset, 0) || !size_same(shape_count(&indices->shape), shape->dims[axis])) return 0;
  for (int64_t factor = 2; factor <= LARGEST_FACTOR; ++factor)
    if (size_same(shape->dims[axis], size_times(gather->inputs[0]->shape.dims[axis], factor)))
      return counts_in_runs(indices, factor) ? factor : 0;
  return 0;
}

// Resize spells it with a gather for each axis.
static Value *beneath_gathers(Value *x, int64_t *factors) {
  while (value_is(x, OP_GATHER) && x->use_count == 1 && x->node->as.axis >= 2 && factors[x->node->as.axis - 2] == 1) {
    const int64_t factor = gather_factor(x->node);
    if (!factor) break;
    factors[x->node->as.axis - 2] = factor;
    x = operand(x, 0);
  }
  return x;
}

// Expand and Reshape spell it with a new axis behind each one that grows.
static Value *beneath_views_that_repeat(Graph *g, Value *x, int64_t *factors) {
  if (!value_is(x, OP_VIEW) || x->use_count != 1 || !size_is(x->node->as.view.offset, 0) ||
      !strided_is_dense(&x->node->as.view, &x->shape))
    return x;
  Value *spread = operand(x, 0);
  const unsigned repeated = repeated_axes(spread);
  unsigned dropped = 0;
  Shape small = x->shape;
  int64_t found[MOST_AXES];
  for (int axis = small.rank - 1, inner = spread->shape.rank - 1; axis >= 2; --axis, --inner) {
    found[axis - 2] = 1;
    if (inner > 0 && repeated >> inner & 1 && size_is_constant(spread->shape.dims[inner])) {
      dropped |= 1u << inner;
      found[axis - 2] = spread->shape.dims[inner--].constant;
    }
    if (inner < 0 || found[axis - 2] > LARGEST_FACTOR) return x;
    small.dims[axis] = spread->shape.dims[inner];
    if (!size_same(size_times(small.dims[axis], found[axis - 2]), x->shape.dims[axis])) return x;
  }
  if (!dropped || !size_same(shape_count(&spread->shape), shape_count(&x->shape))) return x;
  memcpy(factors, found, (size_t)(small.rank - 2) * sizeof *found);
  return op_reshape(g, first_along(g, spread, dropped), &small);
}

// Tap t of the result is the sum of the taps that the transposed convolution's tap t stands for.
static Value *summed_taps(Graph *g, Value *w, int axis, int64_t factor) {
  const int64_t taps = w->shape.dims[axis].constant, count = taps + factor - 1;
  Value **sums = arena_new(g->module->arena, Value *, count);
  for (int64_t tap = 0; tap < taps; ++tap) {
    Value *own = op_slice(g, w, axis, size_of(tap), size_of(1), size_of(1));
    for (int64_t t = taps - 1 - tap; t < taps - 1 - tap + factor; ++t)
      sums[t] = sums[t] ? op_add(g, sums[t], own) : own;
  }
  return count > 1 ? op_concat(g, sums, (int)count, axis) : sums[0];
}

static bool can_be_transposed(const Node *node) {
  enum { MOST_TAPS = 7 };
  if (node->op != OP_CONV || node->outputs[0]->type != DTYPE_F32 || node_is_8_bit(node)) return false;
  const ConvAttributes *conv = &node->as.conv;
  const Window *window = &conv->window;
  const Shape *result = &node->outputs[0]->shape;
  if (conv->transposed || conv->groups != 1 || window->rank > MOST_AXES || !is_private_weight(node->inputs[1]) ||
      !shape_is_constant(&node->inputs[1]->shape) || size_lower_bound(node->inputs[0]->shape.dims[1]) <= FEW_CHANNELS ||
      size_upper_bound(size_mul(result->dims[0], shape_product(result, 2, result->rank))) < FEWEST_POSITIONS)
    return false;
  for (int axis = 0; axis < window->rank; ++axis)
    if (window->stride[axis] != 1 || window->dilation[axis] != 1 || window->taps[axis] > MOST_TAPS ||
        !size_is_constant(window->before[axis]) || window->before[axis].constant >= window->taps[axis])
      return false;
  return true;
}

void fold_upsampling(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (!can_be_transposed(node)) continue;
    Graph *g = rewrite_at(node);
    int64_t factors[MOST_AXES] = {1, 1, 1};
    Value *large = node->inputs[0], *w = node->inputs[1];
    Value *small =
        value_is(large, OP_VIEW) ? beneath_views_that_repeat(g, large, factors) : beneath_gathers(large, factors);
    if (small == large) continue;
    ConvAttributes conv = {node->as.conv.window, 1, true};
    for (int axis = 0; axis < conv.window.rank; ++axis) {
      w = summed_taps(g, w, 2 + axis, factors[axis]);
      conv.window.before[axis] = size_of(conv.window.taps[axis] - 1 - conv.window.before[axis].constant);
      conv.window.taps[axis] += factors[axis] - 1;
      conv.window.stride[axis] = factors[axis];
    }
    replace_node(pass, node, op_conv(g, small, op_swap_axes(g, w, 0, 1), &conv, node->outputs[0]->shape.dims + 2));
  }
}
