// Moves a map above the reshape or permutation that separates it from a convolution or a matmul, so that it can run in
// that product's epilogue. The map's other operands take the inverse view.
#include "passes/pass.h"

// For each value that an epilogue could compute, the latest product that it follows.
typedef Table Epilogues;

// Finds the order of a view's axes in which it reads all of its source from first to last.
static bool find_dense_order(const Value *view, int *order) {
  const Strided *walk = &view->node->as.view;
  const Shape *shape = &view->shape;
  unsigned placed = 0;
  int left = shape->rank;
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (!size_is(shape->dims[axis], 1)) continue;
    placed |= 1u << axis;
    order[--left] = axis;
  }
  Size step = size_of(1);
  while (left) {
    int axis = 0;
    while (axis < shape->rank && (placed >> axis & 1 || !size_same(walk->strides[axis], step))) ++axis;
    if (axis == shape->rank) return false;
    placed |= 1u << axis;
    order[--left] = axis;
    step = size_mul(step, shape->dims[axis]);
  }
  return size_is(walk->offset, 0) && size_same(step, shape_count(&operand(view, 0)->shape));
}

// The walk that shows `side`, permuted by `order`, in the product's shape. Returns what it walks, or NULL.
static Value *inverse_view(Value *side, const int *order, const Shape *shape, Strided *result) {
  Strided walk;
  Value *source = value_view_source(side, &walk);
  Shape permuted_shape = side->shape;
  Strided permuted = walk;
  for (int axis = 0; axis < side->shape.rank; ++axis) {
    permuted_shape.dims[axis] = side->shape.dims[order[axis]];
    permuted.strides[axis] = walk.strides[order[axis]];
  }
  const Strided dense = strided_dense(shape);
  return strided_compose(&dense, shape, &permuted, &permuted_shape, result) ? source : NULL;
}

// A square, or a map with a broadcast operand that is computed after the product, is part of a normalisation. It fuses
// better into the reduction's kernel than into the epilogue.
static bool suits_an_epilogue(const Node *map, const Node *product) {
  if (node_is_map(map, SCALAR_MUL) && map->inputs[0] == map->inputs[1] && map->outputs[0]->uses &&
      map->outputs[0]->uses->node->op == OP_REDUCE)
    return false;
  for (int i = 0; i < map->input_count; ++i) {
    const Node *source = beneath_views(map->inputs[i])->node;
    if (repeated_axes(map->inputs[i]) && source->op != OP_CONSTANT && source->position > product->position)
      return false;
  }
  return true;
}

static bool only_maps_read(const Value *value) {
  enum { MOST_READERS = 16 };
  if (value->use_count > MOST_READERS) return false;
  for_each_use (use, value) {
    if (use->node->op != OP_MAP) return false;
  }
  return true;
}

// The copy that permutes an output can cast it too. That leaves the product free to merge with its siblings.
static bool casts_permuted_output(const Node *map, const Value *view) {
  const Node *reader = value_sole_user(map->outputs[0]);
  return node_is_map(map, SCALAR_CAST) && reader && reader->op == OP_OUTPUT &&
         operand(view, 0)->use_count + view->use_count > 2 && !strided_is_dense(&view->node->as.view, &view->shape);
}

// Returns the hoisted map's value, or NULL.
static Value *hoist(Pass *pass, Node *map, const Value *view) {
  const Shape *shape = &operand(view, 0)->shape;
  int order[MAX_RANK];
  if (!only_maps_read(view) || casts_permuted_output(map, view) || !find_dense_order(view, order)) return NULL;
  Value *inputs[3] = {0};
  Strided walks[3] = {0};
  for (int i = 0; i < map->input_count; ++i) {
    walks[i] = strided_dense(shape);
    const Value *input = map->inputs[i];
    const bool alike = value_is(input, OP_VIEW) && shape_same(&operand(input, 0)->shape, shape) &&
                       !memcmp(&input->node->as.view, &view->node->as.view, sizeof(Strided));
    inputs[i] = alike ? operand(input, 0) : inverse_view(map->inputs[i], order, shape, &walks[i]);
    if (!inputs[i]) return NULL;
  }
  Graph *g = rewrite_at(map);
  for (int i = 0; i < map->input_count; ++i) inputs[i] = op_view(g, inputs[i], shape, &walks[i]);
  Value *hoisted = node_clone(g, map, inputs)->outputs[0];
  hoisted->shape = *shape;
  hoisted->node->position = map->position;
  replace_node(pass, map, op_view(g, hoisted, &view->shape, &view->node->as.view));
  return hoisted;
}

static void visit_map(Pass *pass, Epilogues *epilogues, Node *map) {
  const Node *latest = NULL;
  const Value *way = NULL;
  for (int i = 0; i < map->input_count; ++i) {
    const Value *input = map->inputs[i];
    if (repeated_axes(map->inputs[i])) continue;
    const Node *product = table_get_pointer(epilogues, value_is(input, OP_VIEW) ? operand(input, 0) : input);
    if (!product || (latest && product->position <= latest->position)) continue;
    latest = product;
    way = input;
  }
  if (!latest || !suits_an_epilogue(map, latest)) return;
  const Value *result = value_is(way, OP_VIEW) ? hoist(pass, map, way) : map->outputs[0];
  if (result) table_put_pointer(epilogues, result, latest);
}

void hoist_epilogues(Pass *pass, Graph *graph) {
  Epilogues epilogues = {.arena = pass->scratch};
  graph_number_nodes(graph);
  for_each_node (node, graph) {
    if (is_product(node)) table_put_pointer(&epilogues, node->outputs[0], node);
    if (node->op == OP_MAP) visit_map(pass, &epilogues, node);
    if (node->op == OP_VIEW) merge_view(pass, node);
  }
}
