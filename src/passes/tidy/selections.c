// Gathers rows in front of the matmuls that compute them, where nothing else reads the others. A detector that keeps
// the boxes of its best few proposals then computes only those.
#include "passes/pass.h"

enum { MOST_NODES_DEEP = 32 };

static int row_axis(const Value *value) { return value->shape.rank - 2; }

static bool repeats_one_row(Value *value) { return repeated_axes(value) >> row_axis(value) & 1; }

// A gather would part quantised rows from their product. One must remain, to notice an index that is out of range.
static bool can_be_gathered(Value *rows) {
  return !value_is(beneath_views(rows), OP_DEQUANTIZE) && !repeats_one_row(rows);
}

// True if the value comes from a matmul by weights, through maps, and each of those has no other reader.
static bool follows_matmul(Value *value, int depth) {
  const Node *node = value->node;
  if (value->use_count > 1 || node->fault || depth == MOST_NODES_DEEP) return false;
  if (node->op == OP_MATMUL) return value_is_weight(node->inputs[1]) && can_be_gathered(node->inputs[0]);
  for (int i = 0; node->op == OP_MAP && i < node->input_count; ++i)
    if (follows_matmul(node->inputs[i], depth + 1)) return true;
  return false;
}

// `rows` has one index for each row of the result.
static Value *selected(Graph *g, const Node *gather, Value *rows, Value *value, int depth) {
  const int axis = row_axis(value);
  if (follows_matmul(value, depth)) {
    const Node *node = value->node;
    Value *inputs[3];
    for (int i = 0; i < node->input_count; ++i)
      inputs[i] = i && node->op == OP_MATMUL ? node->inputs[i] : selected(g, gather, rows, node->inputs[i], depth + 1);
    Value *clone = node_clone(g, node, inputs)->outputs[0];
    clone->shape.dims[axis] = rows->shape.dims[axis];
    return clone;
  }
  if (repeats_one_row(value)) return op_slice(g, value, axis, size_of(0), rows->shape.dims[axis], size_of(1));
  Value *picked = op_gather(g, value, rows, axis);
  picked->node->fault = gather->fault;
  return picked;
}

void select_before_products(Pass *pass, Graph *graph) {
  (void)pass;
  for_each_node (node, graph) {
    if (node->op != OP_GATHER || node->as.axis != row_axis(node->inputs[0])) continue;
    Value *table = node->inputs[0], *indices = node->inputs[1];
    const int axis = node->as.axis;
    const bool whole_rows = size_is(indices->shape.dims[axis + 1], 1) || repeated_axes(indices) >> (axis + 1) & 1;
    if (!whole_rows || !size_proves_le(size_times(indices->shape.dims[axis], 2), table->shape.dims[axis]) ||
        !follows_matmul(table, 0))
      continue;
    Graph *g = rewrite_at(node);
    value_replace(node->outputs[0], selected(g, node, first_along(g, indices, 1u << (axis + 1)), table, 0));
  }
}
