// Turns a convolution that cuts a picture of a few channels into separate patches into a matmul on those patches.
// With so few channels, a convolution's kernel would spend most of its work on padding.
#include "passes/pass.h"

enum { MOST_CHANNELS = 4 };

static bool cuts_patches(const Node *node) {
  if (node->op != OP_CONV || node->as.conv.transposed || node->as.conv.groups != 1) return false;
  const Window *window = &node->as.conv.window;
  const Shape *x = &node->inputs[0]->shape, *w = &node->inputs[1]->shape, *y = &node->outputs[0]->shape;
  if (node->outputs[0]->type != DTYPE_F32 || window->rank > 3 || size_upper_bound(x->dims[1]) > MOST_CHANNELS)
    return false;
  for (int axis = 0; axis < window->rank; ++axis) {
    const int64_t taps = window->taps[axis];
    const Size extent = x->dims[axis + 2], patches = y->dims[axis + 2];
    if (window->stride[axis] != taps || window->dilation[axis] != 1 || !size_is(window->before[axis], 0)) return false;
    if (!size_same(patches, size_div(extent, size_of(taps))) && !size_proves_le(size_times(patches, taps), extent))
      return false;
  }
  return value_is_weight(node->inputs[1]) && !size_is(shape_product(w, 2, w->rank), 1);
}

// [N, patches, C * taps]
static Value *patches_of(Graph *g, const Node *conv) {
  Value *x = conv->inputs[0];
  const Window *window = &conv->as.conv.window;
  const Shape *y = &conv->outputs[0]->shape;
  const int rank = window->rank;
  const Strided dense = strided_dense(&x->shape);
  Shape shape = {.rank = 2 * rank + 2, .dims = {x->shape.dims[0]}};
  Strided walk = {.strides = {dense.strides[0]}};
  shape.dims[rank + 1] = x->shape.dims[1];
  walk.strides[rank + 1] = dense.strides[1];
  for (int axis = 0; axis < rank; ++axis) {
    shape.dims[axis + 1] = y->dims[axis + 2];
    walk.strides[axis + 1] = size_times(dense.strides[axis + 2], window->taps[axis]);
    shape.dims[rank + 2 + axis] = size_of(window->taps[axis]);
    walk.strides[rank + 2 + axis] = dense.strides[axis + 2];
  }
  return op_reshape(
      g, op_view(g, x, &shape, &walk),
      &SHAPE(shape.dims[0], shape_product(&shape, 1, rank + 1), shape_product(&shape, rank + 1, shape.rank)));
}

void multiply_patches(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (!cuts_patches(node)) continue;
    Graph *g = rewrite_at(node);
    Value *w = node->inputs[1];
    w = op_reshape(g, w, &SHAPE(w->shape.dims[0], shape_product(&w->shape, 1, w->shape.rank)));
    Value *product = op_matmul(g, patches_of(g, node), op_swap_axes(g, w, 0, 1));
    replace_node(pass, node, op_reshape(g, op_swap_axes(g, product, 1, 2), &node->outputs[0]->shape));
  }
}
