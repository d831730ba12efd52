// Models merge two axes of a transposed tensor, such as the batch and the heads, to get a 3-D matmul. That takes a
// copy, and a matmul with two batch axes reads the tensor where it lies.
#include "passes/pass.h"

enum { FEWEST_ROWS = 64 }; // that fill a tile

// If `a` is the reshape of a 4-D view, with which it could not be merged, returns that view.
static Value *unmerged(Value *a) {
  if (a->shape.rank != 3 || !value_is(a, OP_VIEW) || !value_is(operand(a, 0), OP_VIEW)) return NULL;
  Value *source = operand(a, 0);
  const Strided *walk = &a->node->as.view;
  return source->shape.rank == 4 && size_is(walk->offset, 0) && strided_is_dense(walk, &a->shape) &&
                 size_same(shape_count(&source->shape), shape_count(&a->shape)) &&
                 size_same(source->shape.dims[3], a->shape.dims[2])
             ? source
             : NULL;
}

void split_batches(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    Value *a = node->op == OP_MATMUL && !node_is_8_bit(node) ? unmerged(node->inputs[0]) : NULL;
    if (!a) continue;
    Value *b = node->inputs[1];
    const Size *from = a->shape.dims, *to = node->inputs[0]->shape.dims, *matrix = b->shape.dims + 1;
    const bool in_batch = size_same(from[2], to[1]);
    const bool in_rows = size_same(from[0], to[0]) && size_lower_bound(from[2]) >= FEWEST_ROWS;
    // With one matrix for all, the batch is just more rows.
    if (!(in_batch || in_rows) || size_is(to[0], 1) || repeated_axes(b) & 1) continue;
    Graph *g = rewrite_at(node);
    b = op_reshape(g, b, &SHAPE(from[0], in_batch ? from[1] : size_of(1), matrix[0], matrix[1]));
    Value *product = op_matmul(g, a, b);
    product->node->arithmetic = node->arithmetic;
    replace_node(pass, node, op_reshape(g, product, &node->outputs[0]->shape));
  }
}
