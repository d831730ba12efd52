// A matmul whose columns are looked up in a small table, as the keys of relative positions are, becomes a product with
// the table, in which the results are looked up.
#include "passes/pass.h"

// The columns of a matmul's second operand are those of `table` that `indices` names.
typedef struct Lookup {
  const Node *gather;
  Value *table;   // [depth, entries]
  Value *indices; // [..., 1, columns]
} Lookup;

static bool match_lookup(Graph *g, Value *b, Lookup *lookup) {
  Strided walk, within, entry;
  Value *found = value_view_source(b, &walk);
  const bool widens = is_map(found, SCALAR_CAST) && dtype_is_float(operand(found, 0)->type);
  const Node *gather = lookup->gather = (widens ? operand(found, 0) : found)->node;
  if (gather->op != OP_GATHER) return false;
  const int depth_axis = b->shape.rank - 2;
  const Size entries = gather->inputs[0]->shape.dims[gather->as.axis];
  if (size_lower_bound(entries) < 1 || !size_proves_le(entries, size_times(b->shape.dims[depth_axis + 1], 2)))
    return false;

  Value *source = value_view_source(gather->inputs[0], &within);
  const Size entry_stride = within.strides[gather->as.axis];
  within.strides[gather->as.axis] = size_of(0);
  if (!strided_compose(&walk, &b->shape, &within, &found->shape, &entry)) return false;
  Value *indices = op_view(g, gather->inputs[1], &b->shape, &walk);
  const unsigned repeated = repeated_axes(indices);
  bool differs = false; // or one small matrix serves the whole batch
  for (int axis = 0; axis < b->shape.rank; ++axis) {
    if (axis == depth_axis || size_is(b->shape.dims[axis], 1)) continue;
    if (!size_is(entry.strides[axis], 0)) return false;
    differs |= axis < depth_axis && !(repeated >> axis & 1);
  }
  if (!differs || !(repeated >> depth_axis & 1)) return false;
  const Strided columns = {entry.offset, {entry.strides[depth_axis], entry_stride}};
  lookup->table = op_cast(g, op_view(g, source, &SHAPE(b->shape.dims[depth_axis], entries), &columns), b->type);
  lookup->indices = first_along(g, indices, 1u << depth_axis);
  return true;
}

void multiply_before_lookups(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op != OP_MATMUL) continue;
    Graph *g = rewrite_at(node);
    Lookup lookup;
    if (!match_lookup(g, node->inputs[1], &lookup)) continue;
    Value *product = op_matmul(g, node->inputs[0], lookup.table);
    Value *result = op_gather(g, product, lookup.indices, product->shape.rank - 1);
    result->node->fault = lookup.gather->fault;
    replace_node(pass, node, result);
  }
}
