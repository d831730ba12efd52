// Cuts a product in two where its result is only read as two halves that are multiplied together, as in a GLU. Each
// half then has its maps for an epilogue, and a kernel that takes gated pairs can run both.
#include "passes/pass.h"

static int column_axis_of(const Node *product) {
  return product->op == OP_CONV ? 1 : product->outputs[0]->shape.rank - 1;
}

// 0 or 1 if the node is a view of that half of its source's columns, and only maps read it; or else -1.
static int which_half(const Node *view, int axis) {
  if (view->op != OP_VIEW) return -1;
  const Shape *whole = &view->inputs[0]->shape;
  const Strided dense = strided_dense(whole), *walk = &view->as.view;
  Shape half = *whole;
  half.dims[axis] = size_of(whole->dims[axis].constant / 2);
  if (!shape_same(&half, &view->outputs[0]->shape)) return -1;
  for (int i = 0; i < half.rank; ++i)
    if (!size_is(half.dims[i], 1) && !size_same(walk->strides[i], dense.strides[i])) return -1;
  for_each_use (use, view->outputs[0]) {
    if (use->node->op != OP_MAP) return -1;
  }
  return size_is(walk->offset, 0)                                                  ? 0
         : size_same(walk->offset, size_mul(half.dims[axis], dense.strides[axis])) ? 1
                                                                                   : -1;
}

static bool reaches_through_maps(const Value *value, const Value *source, int depth) {
  for (int i = 0; value != source && depth && value_is(value, OP_MAP) && i < value->node->input_count; ++i)
    if (reaches_through_maps(operand(value, i), source, depth - 1)) return true;
  return value == source;
}

// True if a map a few steps on multiplies what comes of the value by what comes of `other`.
static bool meets(const Value *value, const Value *other, int depth) {
  enum { MOST_READERS = 4, FARTHEST = 6 };
  if (!depth || value->use_count > MOST_READERS) return false;
  for_each_use (use, value) {
    const Node *map = use->node;
    if (node_is_map(map, SCALAR_MUL) && reaches_through_maps(map->inputs[!use->index], other, FARTHEST)) return true;
    if (map->op == OP_MAP && meets(map->outputs[0], other, depth - 1)) return true;
  }
  return false;
}

static bool has_columns_to_cut(const Node *node) {
  enum { ALIGNMENT = 8 }; // of each half, in elements: 16 bytes of float16
  if (!is_product(node) || node_is_8_bit(node) || node->outputs[0]->type != DTYPE_F32) return false;
  const Size columns = node->outputs[0]->shape.dims[column_axis_of(node)];
  return (node->op == OP_MATMUL || (node->as.conv.groups == 1 && !node->as.conv.transposed)) &&
         size_is_constant(columns) && columns.constant && columns.constant % (2ll * ALIGNMENT) == 0 &&
         is_private_weight(node->inputs[1]);
}

static void cut(Node *product) {
  enum { FARTHEST = 4 };
  const int axis = column_axis_of(product);
  Value *whole = product->outputs[0], *bias = NULL;
  int64_t step;
  if (whole->use_count == 1 && node_is_map(whole->uses->node, SCALAR_ADD)) {
    bias = whole->uses->node->inputs[!whole->uses->index];
    whole = whole->uses->node->outputs[0];
    if (!match_per_channel(bias, axis, &step)) return;
  }
  Node *views[2] = {0};
  for_each_use (use, whole) {
    const int half = which_half(use->node, axis);
    if (half < 0 || views[half]) return;
    views[half] = use->node;
  }
  if (!views[0] || !views[1] || !meets(views[0]->outputs[0], views[1]->outputs[0], FARTHEST)) return;

  const Size columns = size_of(whole->shape.dims[axis].constant / 2), one = size_of(1);
  for (int half = 0; half < 2; ++half) {
    Graph *g = rewrite_at(whole->node);
    const Size start = size_times(columns, half);
    // Each half has a weight of its own, which later passes may then scale.
    Value *w = op_slice(g, weight_clone(g, product->inputs[1]), product->op == OP_CONV ? 0 : axis, start, columns, one);
    Value *y = node_clone(g, product, (Value *[]){product->inputs[0], w})->outputs[0];
    y->shape.dims[axis] = columns;
    if (bias) y = op_add(g, y, op_slice(g, bias, axis, start, columns, one));
    value_replace(views[half]->outputs[0], y);
  }
}

void split_gated_halves(Pass *pass, Graph *graph) {
  Vec(Node *) products = {0};
  for_each_node (node, graph) {
    if (has_columns_to_cut(node)) vec_push(pass->scratch, &products, node);
  }
  vec_each (product, &products) cut(*product);
}
