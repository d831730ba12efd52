// Moves the views between a picture and the first convolution (a change of layout, a crop, reversed channels) in front
// of the cast and the normalisation. Those maps then end at the convolution, whose kernel can do them as it reads.
#include "passes/pass.h"

enum { MOST_CHANNELS = 4, MOST_STEPS = 32 };

// The one operand that is not constant, if the value is a map that nothing else reads; or NULL.
static Value *prepared_from(const Value *value) {
  if (!value_is(value, OP_MAP) || value->use_count != 1) return NULL;
  Value *varying = NULL;
  for (int i = 0; i < value->node->input_count; ++i) {
    if (value_is(beneath_views(operand(value, i)), OP_CONSTANT)) continue;
    if (varying) return NULL;
    varying = operand(value, i);
  }
  return varying;
}

// Returns the map, which now reads views.
static Value *trade_places(Pass *pass, Value *view) {
  const Node *map = operand(view, 0)->node;
  Graph *g = rewrite_at(view->node);
  Value *inputs[3];
  for (int i = 0; i < map->input_count; ++i) inputs[i] = op_view(g, map->inputs[i], &view->shape, &view->node->as.view);
  Value *moved = node_clone(g, map, inputs)->outputs[0];
  moved->shape = view->shape;
  replace_node(pass, view->node, moved);
  return moved;
}

void view_pictures_first(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op != OP_CONV || size_upper_bound(node->inputs[0]->shape.dims[1]) > MOST_CHANNELS) continue;
    Value *value = node->inputs[0];
    for (int step = 0; value && step < MOST_STEPS; ++step) {
      if (value_is(value, OP_VIEW) && value->use_count == 1 && !repeated_axes(value) &&
          prepared_from(operand(value, 0)))
        value = trade_places(pass, value);
      value = prepared_from(value);
    }
  }
}
