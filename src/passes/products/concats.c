// Has a pointwise layer read a part of its concatenated input where that part lies. Most parts are written straight
// into their stretch of a concatenation, but a slice, or a value that another concatenation has too, would be copied
// there. The layer becomes the sum of two, one for that part and one for the rest, which share a kernel and an
// accumulator.
#include "passes/pass.h"

enum { ALIGNMENT = 8, MOST_READERS = 2 };

// True if all the parts of `inner` are neighbours in `outer`, in order. One buffer then serves both.
static bool is_stretch_of(const Node *inner, const Node *outer) {
  for (int first = 0; inner->as.axis == outer->as.axis && first + inner->input_count <= outer->input_count; ++first)
    if (!memcmp(outer->inputs + first, inner->inputs, (size_t)inner->input_count * sizeof(Value *))) return true;
  return false;
}

// A slice of channels can be read in place only if it starts on a whole vector.
static bool is_aligned_slice(Value *part, int axis) {
  if (!value_is(part, OP_VIEW) || operand(part, 0)->shape.rank != part->shape.rank) return false;
  const Shape *whole = &operand(part, 0)->shape;
  const Strided dense = strided_dense(whole), *walk = &part->node->as.view;
  for (int i = 0; i < whole->rank; ++i)
    if ((i != axis && !size_same(whole->dims[i], part->shape.dims[i])) ||
        (!size_is(whole->dims[i], 1) && !size_same(dense.strides[i], walk->strides[i])))
      return false;
  return size_divides(walk->offset, size_times(dense.strides[axis], ALIGNMENT), NULL);
}

static bool would_be_copied(const Node *concat, Value *part) {
  const Size channels = part->shape.dims[concat->as.axis];
  if (!size_is_constant(channels) || !channels.constant || channels.constant % ALIGNMENT ||
      beneath_views(part)->node->op <= OP_CONSTANT)
    return false;
  for_each_use (use, part) {
    if (use->node->op == OP_CONCAT && use->node->outputs[0]->uses && !is_stretch_of(concat, use->node) &&
        !is_stretch_of(use->node, concat))
      return true;
  }
  return is_aligned_slice(part, concat->as.axis);
}

static bool reads_channels(const Use *use, int axis) {
  const Node *node = use->node;
  if (!is_product(node) || use->index || node_is_8_bit(node) || !is_private_weight(node->inputs[1])) return false;
  if (node->op == OP_CONV) return axis == 1 && node->as.conv.groups == 1 && conv_is_pointwise(node);
  return axis == node->inputs[0]->shape.rank - 1;
}

static Value *multiply_stretch(Graph *g, const Node *product, Value *x, Size start) {
  Value *w = product->inputs[1];
  const bool convolves = product->op == OP_CONV;
  const Size channels = x->shape.dims[convolves ? 1 : x->shape.rank - 1];
  w = op_slice(g, w, convolves ? 1 : w->shape.rank - 2, start, channels, size_of(1));
  Value *y = convolves ? op_conv(g, x, w, &product->as.conv, product->outputs[0]->shape.dims + 2) : op_matmul(g, x, w);
  y->storage = product->outputs[0]->storage;
  return y;
}

static void fold(Pass *pass, Node *concat) {
  Value *whole = concat->outputs[0];
  const int axis = concat->as.axis, count = concat->input_count;
  if (count < 2 || whole->type != DTYPE_F32 || !whole->uses || whole->use_count > MOST_READERS) return;
  const int cut = would_be_copied(concat, concat->inputs[0])           ? 1
                  : would_be_copied(concat, concat->inputs[count - 1]) ? count - 1
                                                                       : 0;
  if (!cut || !size_is_constant(whole->shape.dims[axis]) || whole->shape.dims[axis].constant % ALIGNMENT) return;
  for_each_use (use, whole) {
    if (!reads_channels(use, axis)) return;
  }
  Graph *g = rewrite_at(concat);
  Value *first = cut > 1 ? op_concat(g, concat->inputs, cut, axis) : concat->inputs[0];
  Value *second = count - cut > 1 ? op_concat(g, concat->inputs + cut, count - cut, axis) : concat->inputs[cut];
  for (int left = whole->use_count; left; --left) {
    Node *product = whole->uses->node;
    g = rewrite_at(product);
    Value *sum = multiply_stretch(g, product, first, size_of(0));
    replace_node(pass, product, op_add(g, sum, multiply_stretch(g, product, second, first->shape.dims[axis])));
  }
}

void fold_concats(Pass *pass, Graph *graph) {
  Vec(Node *) concats = {0};
  for_each_node (node, graph) {
    if (node->op == OP_CONCAT) vec_push(pass->scratch, &concats, node);
  }
  vec_each (concat, &concats) {
    if ((*concat)->graph) fold(pass, *concat);
  }
}
