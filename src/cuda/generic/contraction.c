// Elements that one thread sums up in a loop: windows, convolutions and matrix products.
#include <math.h>

#include "cuda/generic/emitter.h"

enum { MOST_UNROLLED_TAPS = 27 };

const char *reduction_name(Reduction kind, bool last) {
  static const char *const names[] = {"Sum", "Product", "Least", "Greatest", "Best<0, 0>", "Best<1, 0>", "Latest"};
  if (last && (kind == REDUCE_ARGMIN || kind == REDUCE_ARGMAX))
    return kind == REDUCE_ARGMIN ? "Best<0, 1>" : "Best<1, 1>";
  return names[kind];
}

const char *reduction_identity(Emitter *e, Reduction kind, DType type) {
  const DTypeInfo *info = dtype_info(type);
  double number = kind == REDUCE_PRODUCT;
  if (kind == REDUCE_MIN) number = dtype_is_float(type) ? INFINITY : info->highest;
  if (kind == REDUCE_MAX) number = dtype_is_float(type) ? -INFINITY : info->lowest;
  int64_t element = 0;
  element_set_double(type, &element, 0, number);
  return kernel_literal(e->k, type, &element);
}

static Expression begin_total(Emitter *e, const Node *node, Reduction kind) {
  const DType type = node->outputs[0]->type;
  return emit_mutable(e, device_type(type), e->lanes > 1, reduction_identity(e, kind, type));
}

static void add_product(Emitter *e, Expression total, Expression a, Expression b, Expression guard) {
  emit_guarded(e, guard, total.varies, "%s = Sum::of(%s, Product::of(%s, %s))", total.text, total.text, a.text, b.text);
}

// NVRTC 13.0 crashes on some loops over taps that multiply a remainder by its own divisor, as a stride of 3 does for
// an output of three rows.
static Index hidden(Emitter *e, Index coordinate, Size extent) {
  const Expression text = index_text(e, coordinate);
  return !coordinate.count || text.varies ? coordinate
                                          : index_define(e, extent, "hidden_from_optimiser<Index>(%s)", text.text);
}

// Opens a loop over each axis of the window. Sets the spatial coordinates of the input, and returns where they are
// within it.
static Expression open_taps(Emitter *e, const Node *node, const Window *window, const Index *at, Index *input,
                            Index *taps) {
  const bool transposed = node->op == OP_CONV && node->as.conv.transposed;
  double count = 1;
  for (int i = 0; i < window->rank; ++i) count *= (double)window->taps[i];
  Index places[MAX_SPATIAL];
  for (int i = 0; i < window->rank; ++i) {
    const bool hides = window->stride[i] > 1 && !transposed && (node->op == OP_CONV || count > MOST_UNROLLED_TAPS);
    places[i] = hides ? hidden(e, at[i + 2], node->outputs[0]->shape.dims[i + 2]) : at[i + 2];
  }
  Expression inside = ALWAYS;
  for (int i = 0; i < window->rank; ++i) {
    const Size extent = node->inputs[0]->shape.dims[i + 2], stride = size_of(window->stride[i]);
    const int unroll = node->op != OP_WINDOW ? 1 : count <= MOST_UNROLLED_TAPS ? 0 : i == window->rank - 1 ? 8 : 1;
    taps[i] = emit_loop(e, size_of(window->taps[i]), unroll);
    const Index shift =
        index_add(e, index_of(size_times(window->before[i], -1)), taps[i], size_of(window->dilation[i]));
    if (!transposed) {
      input[i + 2] = index_add(e, shift, places[i], stride);
      inside = emit_both(e, inside, index_within(e, input[i + 2], extent));
      continue;
    }
    const Index spread = index_add(e, at[i + 2], shift, size_of(-1));
    Index phase;
    index_divide(e, spread, stride, &input[i + 2], &phase);
    inside = emit_both(e, inside, index_within(e, spread, size_mul(extent, stride)));
    inside = emit_both(e, inside, index_within(e, phase, size_of(1)));
  }
  return inside;
}

Expression emit_window(Emitter *e, const Node *node, const Index *at, Expression guard) {
  const PoolAttributes *pool = &node->as.pool;
  const Expression total = begin_total(e, node, pool->kind);
  Index input[MAX_RANK] = {at[0], at[1]}, taps[MAX_SPATIAL];
  guard = emit_both(e, guard, open_taps(e, node, &pool->window, at, input, taps));
  const Expression x = emit_element(e, node->inputs[0], input, guard);
  emit_guarded(e, guard, total.varies, "%s = %s::of(%s, %s)", total.text, reduction_name(pool->kind, false), total.text,
               x.text);
  for (int i = 0; i < pool->window.rank; ++i) emit_close(e);
  return total;
}

Expression emit_conv(Emitter *e, const Node *node, const Index *at, Expression guard) {
  const ConvAttributes *conv = &node->as.conv;
  const Size groups = size_of(conv->groups), depth = size_div(node->inputs[0]->shape.dims[1], groups);
  Index group = {0}, filter = at[1];
  if (conv->groups > 1) index_divide(e, at[1], size_div(node->outputs[0]->shape.dims[1], groups), &group, &filter);
  const Expression total = begin_total(e, node, REDUCE_SUM);
  Index input[MAX_RANK] = {at[0]}, weight[MAX_RANK];
  const Expression inside = open_taps(e, node, &conv->window, at, input, weight + 2);
  const bool branches = inside.text && !inside.varies;
  if (branches) emit_open(e, "if (%s)", inside.text);
  const Expression counts = branches ? guard : emit_both(e, guard, inside);
  const Index channel = emit_loop(e, depth, 4);
  input[1] = index_add(e, channel, group, depth);
  weight[0] = conv->transposed ? input[1] : at[1];
  weight[1] = conv->transposed ? filter : channel;
  const Expression x = emit_element(e, node->inputs[0], input, counts);
  add_product(e, total, x, emit_element(e, node->inputs[1], weight, guard), counts);
  for (int i = 0; i < conv->window.rank + 1 + branches; ++i) emit_close(e);
  return total;
}

Expression emit_matmul(Emitter *e, const Node *node, const Index *at, Expression guard) {
  const int rank = node->outputs[0]->shape.rank;
  const Expression total = begin_total(e, node, REDUCE_SUM);
  Index left[MAX_RANK], right[MAX_RANK];
  memcpy(left, at, (size_t)rank * sizeof *at);
  memcpy(right, at, (size_t)rank * sizeof *at);
  left[rank - 1] = right[rank - 2] = emit_loop(e, node->inputs[0]->shape.dims[rank - 1], 8);
  const Expression a = emit_element(e, node->inputs[0], left, guard);
  add_product(e, total, a, emit_element(e, node->inputs[1], right, guard), ALWAYS);
  emit_close(e);
  return total;
}
