#include "cuda/tactics/matmul/product.h"

static bool describe_matmul(const Shape *shape, const Strided *walk, Product *p) {
  const int last = shape->rank - 1;
  for (int axis = 0; axis < last - 1; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_is(walk->strides[axis], 0)) return false;
  if (!size_is_constant(shape->dims[last]) || !size_is_constant(shape->dims[last - 1])) return false;
  p->column_axis = last;
  p->channels = shape->dims[last - 1].constant;
  p->columns = shape->dims[last].constant;
  p->channel_stride = walk->strides[last - 1].constant;
  p->column_stride = walk->strides[last].constant;
  return true;
}

static bool describe_conv(const Shape *shape, const Strided *walk, Product *p) {
  const ConvAttributes *conv = &p->node->as.conv;
  if (conv->transposed || conv->window.rank > 2 || !shape_is_constant(shape)) return false;
  p->column_axis = 1;
  p->columns = shape->dims[0].constant;
  p->channels = shape->dims[1].constant;
  p->column_stride = walk->strides[0].constant;
  p->channel_stride = walk->strides[1].constant;
  for (int axis = 0; axis < conv->window.rank; ++axis) {
    const int which = axis + 2 - conv->window.rank;
    if (!size_is_constant(conv->window.before[axis])) return false;
    p->taps[which] = conv->window.taps[axis];
    p->stride[which] = conv->window.stride[axis];
    p->dilation[which] = p->taps[which] > 1 ? conv->window.dilation[axis] : 1;
    p->before[which] = conv->window.before[axis].constant;
    p->tap_stride[which] = walk->strides[axis + 2].constant;
    p->pointwise &= p->taps[which] == 1 && p->stride[which] == 1 && p->before[which] == 0 &&
                    size_same(p->node->inputs[0]->shape.dims[axis + 2], p->node->outputs[0]->shape.dims[axis + 2]);
  }
  return true;
}

static bool describe(Node *node, Product *p) {
  if ((node->op != OP_MATMUL && node->op != OP_CONV) || node->outputs[0]->type != DTYPE_F32) return false;
  const Shape *shape = &node->inputs[1]->shape;
  Strided walk;
  const float *data = value_constant_data(node->inputs[1], &walk);
  if (!data || !strided_is_constant(&walk, shape->rank)) return false;
  *p = (Product){.node = node,
                 .taps = {1, 1},
                 .stride = {1, 1},
                 .dilation = {1, 1},
                 .pointwise = true,
                 .weights = data + walk.offset.constant};
  return (node->op == OP_MATMUL ? describe_matmul : describe_conv)(shape, &walk, p) && p->channels > 0 &&
         p->columns > 0;
}

static bool has_groups(const Node *node) { return node->op == OP_CONV && node->as.conv.groups > 1; }
bool product_of(Node *node, Product *p) { return !has_groups(node) && describe(node, p); }
bool grouped_product_of(Node *node, Product *p) { return has_groups(node) && describe(node, p); }

Size image_extent(const Shape *shape, int which) {
  return which + shape->rank < 4 ? size_of(1) : shape->dims[shape->rank - 2 + which];
}

Size image_stride(const Shape *shape, const Placement *at, int which) {
  return which + shape->rank < 4 ? size_of(0) : at->walk.strides[shape->rank - 2 + which];
}

// ---- Sums ----

static bool is_constant_row(Value *value, int column_axis) {
  Strided walk;
  if (!value_constant_data(value, &walk) || !strided_is_constant(&walk, value->shape.rank)) return false;
  for (int axis = 0; axis < value->shape.rank; ++axis)
    if (axis != column_axis && !size_is(value->shape.dims[axis], 1) && !size_is(walk.strides[axis], 0)) return false;
  return true;
}

typedef struct Growth {
  LinearSum sum;
  Node *nodes[2 * (MOST_PRODUCTS + MOST_BIASES)];
  int node_count;
  Group *const *owners;
  bool (*accepts)(const Product *first, const Product *second);
} Growth;

static bool absorb(Growth *g, Value *term) {
  LinearSum *sum = &g->sum;
  const Product *first = &sum->products[0];
  Node *node = term->node;
  if (is_constant_row(term, first->column_axis)) {
    if (sum->bias_count == MOST_BIASES || first->node->arithmetic == ARITHMETIC_I8) return false; // sums integers
    sum->biases[sum->bias_count++] = term;
    return true;
  }
  if (term->use_count != 1 || g->owners[node->id] || g->node_count >= COUNT_OF(g->nodes) - 1) return false;
  g->nodes[g->node_count++] = node;
  if (node_is_map(node, SCALAR_ADD)) return absorb(g, node->inputs[0]) && absorb(g, node->inputs[1]);
  if (sum->product_count == MOST_PRODUCTS || !g->accepts || node->op != first->node->op ||
      node->arithmetic != first->node->arithmetic)
    return false;
  Product *second = &sum->products[sum->product_count++];
  return product_of(node, second) && g->accepts(first, second);
}

LinearSum linear_sum_claim(Backend *backend, Group *group, Group *const *owners, const Product *first,
                           bool (*accepts)(const Product *first, const Product *second)) {
  Growth grown = {
      {.root = first->node->outputs[0], .products = {*first}, .product_count = 1}, {first->node}, 1, owners, accepts};
  while (grown.sum.root->use_count == 1 && grown.node_count < COUNT_OF(grown.nodes)) {
    const Use *use = grown.sum.root->uses;
    Growth larger = grown;
    if (!node_is_map(use->node, SCALAR_ADD) || owners[use->node->id] ||
        !absorb(&larger, use->node->inputs[!use->index]))
      break;
    larger.nodes[larger.node_count++] = use->node;
    larger.sum.root = use->node->outputs[0];
    grown = larger;
  }
  for (int i = 0; i < grown.node_count; ++i) group_add_node(backend, group, grown.nodes[i]);
  return grown.sum;
}

float linear_sum_bias(const LinearSum *sum, int64_t column) {
  float total = 0;
  for (int i = 0; i < sum->bias_count; ++i) {
    Strided walk;
    const float *data = value_constant_data(sum->biases[i], &walk);
    total += data[walk.offset.constant + column * walk.strides[sum->products[0].column_axis].constant];
  }
  return total;
}
