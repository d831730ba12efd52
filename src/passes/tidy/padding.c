// Makes an explicit border of zeros part of the padding of the convolution or summing window that reads it.
#include "passes/pass.h"

static bool only_adds_a_border(const Node *pad) {
  const Shape *inner = &pad->inputs[0]->shape, *outer = &pad->outputs[0]->shape;
  for (int axis = 0; axis < inner->rank; ++axis) {
    const Size before = pad->as.pad.before[axis];
    const Size after = size_sub(size_sub(outer->dims[axis], inner->dims[axis]), before);
    if (axis < 2 && !(size_is(before, 0) && size_is(after, 0))) return false;
    if (!size_proves_le(size_of(0), before) || !size_proves_le(size_of(0), after)) return false;
  }
  return value_is_uniform(pad->inputs[1], 0);
}

static Window *window_over_zeros(Node *node) {
  if (node->op == OP_CONV && !node->as.conv.transposed) return &node->as.conv.window;
  return node->op == OP_WINDOW && node->as.pool.kind == REDUCE_SUM ? &node->as.pool.window : NULL;
}

void absorb_padding(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    Window *window = window_over_zeros(node);
    while (window && value_is(node->inputs[0], OP_PAD) && only_adds_a_border(node->inputs[0]->node)) {
      const Node *pad = node->inputs[0]->node;
      for (int axis = 0; axis < window->rank; ++axis)
        window->before[axis] = size_add(window->before[axis], pad->as.pad.before[axis + 2]);
      node->origin = origin_merge(pass->module, node->origin, pad->origin);
      node_set_input(node, 0, pad->inputs[0]);
    }
  }
}
