// Moves an average pool in front of the pointwise convolution that it follows, as in DenseNet's transitions. Both are
// linear, and the convolution then has a fraction of the pixels to do.
#include "passes/pass.h"

// The pool reads the convolution's channels in place of its filters, which must not cost more than it saves.
enum { MOST_NARROWING = 4 };

// True if the windows leave fewer pixels, and each has `count` elements within the image. A bias is then its own mean.
static bool averages_whole_windows(const Node *pool, double count) {
  const Window *window = &pool->as.pool.window;
  double taps = 1, strides = 1;
  for (int axis = 0; axis < window->rank; ++axis) {
    const Size last = size_times(size_plus(pool->outputs[0]->shape.dims[2 + axis], -1), window->stride[axis]);
    const Size end = size_plus(last, (window->taps[axis] - 1) * window->dilation[axis] + 1);
    if (!size_is(window->before[axis], 0) || !size_proves_le(end, pool->inputs[0]->shape.dims[2 + axis])) return false;
    taps *= (double)window->taps[axis];
    strides *= (double)window->stride[axis];
  }
  return pool->as.pool.kind == REDUCE_SUM && taps == count && strides > 1;
}

static void move_pool(Pass *pass, Node *division) {
  double count;
  int64_t step;
  Value *sums = match_with_number(division->outputs[0], SCALAR_DIV, &count);
  if (!sums || sums->type != DTYPE_F32 || !value_is(sums, OP_WINDOW) || !averages_whole_windows(sums->node, count))
    return;
  Value *biased = operand(sums, 0);
  const bool has_bias = is_map(biased, SCALAR_ADD) && match_per_channel(operand(biased, 1), 1, &step);
  Value *product = has_bias ? operand(biased, 0) : biased;
  if (!value_is(product, OP_CONV) || !conv_is_pointwise(product->node) || node_is_8_bit(product->node) ||
      sums->use_count > 1 || biased->use_count > 1 || product->use_count > 1 ||
      !size_proves_le(operand(product, 0)->shape.dims[1], size_times(product->shape.dims[1], MOST_NARROWING)))
    return;
  Graph *g = rewrite_at(division);
  const Size *extents = sums->shape.dims + 2;
  Value *means =
      op_binary_number(g, SCALAR_DIV, op_window(g, operand(product, 0), &sums->node->as.pool, extents), count);
  g->module->origin = product->node->origin;
  Value *moved = op_conv(g, means, operand(product, 1), &product->node->as.conv, extents);
  moved->storage = product->storage;
  if (has_bias) moved = op_add(g, moved, first_along(g, operand(biased, 1), ((1u << biased->shape.rank) - 1) & ~2u));
  replace_node(pass, division, moved);
}

void pool_before_products(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node_is_map(node, SCALAR_DIV)) move_pool(pass, node);
  }
}
