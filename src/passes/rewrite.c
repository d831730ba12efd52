#include "passes/pass.h"

static bool is_unused(const Node *node) {
  return node->graph && node->op != OP_INPUT && node->output_count == 1 && !node->outputs[0]->uses &&
         !node->binds.count && !node->bodies[0];
}

void replace_node(Pass *pass, Node *node, Value *with) {
  Node *heir = beneath_views(with)->node;
  value_replace(node->outputs[0], with);
  vec_push(pass->scratch, &pass->stack, node);
  while (pass->stack.count) {
    Node *top = pass->stack.items[--pass->stack.count];
    if (!is_unused(top)) continue;
    if (top->op != OP_VIEW && top->input_count && heir->op != OP_INPUT)
      heir->origin = origin_merge(pass->module, heir->origin, top->origin);
    node_remove(top);
    for (int i = top->input_count - 1; i >= 0; --i) vec_push(pass->scratch, &pass->stack, top->inputs[i]->node);
  }
}

void merge_view(Pass *pass, Node *view) {
  Value *x = view->inputs[0];
  const Shape *shape = &view->outputs[0]->shape;
  const Strided *walk = &view->as.view;
  Strided merged;
  if ((shape_same(&x->shape, shape) && size_is(walk->offset, 0) && strided_is_dense(walk, shape)) ||
      (value_is(x, OP_VIEW) && strided_compose(walk, shape, &x->node->as.view, &x->shape, &merged)))
    replace_node(pass, view, op_view(rewrite_at(view), x, shape, walk));
}

Value *first_along(Graph *g, Value *x, unsigned axes) {
  Shape shape = x->shape;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (axes >> axis & 1) shape.dims[axis] = size_of(1);
  // Reusing the view's own strides avoids having to prove that two views can be merged.
  if (value_is(x, OP_VIEW)) return op_view(g, operand(x, 0), &shape, &x->node->as.view);
  const Strided dense = strided_dense(&x->shape);
  return op_view(g, x, &shape, &dense);
}
