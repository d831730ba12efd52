// Merges small convolutions, or matmuls, of one tensor together with their biases and activations, as at the start of
// a CSP or an Inception block. Each result becomes a slice. It follows the choice of precision, which must agree.
#include <math.h>

#include "passes/pass.h"
#include "passes/precision/quantised.h"

enum {
  ALIGNMENT = 8,           // of a slice's start, in elements: 16 bytes of float16
  FEW_CHANNELS = 4,        // are a stem's
  MOST_ELEMENTS = 1 << 21, // of a result, beyond which a launch counts for little
  MOST_MAPS = 6            // that are searched for the product whose epilogue they are
};

typedef enum Activation { ACTIVATION_NONE, ACTIVATION_RELU, ACTIVATION_SILU } Activation;

typedef struct Sibling {
  Node *product;
  Value *result; // after the bias and the activation
  Origin origin; // of all three
  const float *bias;
  int64_t bias_step, width;
  Activation activation;
} Sibling;

typedef struct Siblings {
  Vec(Sibling) list;
} Siblings;

static bool has_plain_weights(const Node *product) {
  Value *w = product->inputs[1];
  const int rows = w->shape.rank - 2;
  if (!is_private_weight(w) || !shape_is_constant(&w->shape) || weight_form(w).quantised) return false;
  if (product->op == OP_MATMUL) return size_is(shape_product(&w->shape, 0, rows), 1);
  return !product->as.conv.transposed && product->as.conv.groups == 1 && w->shape.dims[1].constant > FEW_CHANNELS;
}

static void extend(Module *module, Sibling *s, const Node *map) {
  s->result = map->outputs[0];
  s->origin = origin_merge(module, s->origin, map->origin);
}

static void take_activation(Module *module, Sibling *s) {
  double floor;
  Value *x = s->result;
  for_each_use (use, x) {
    Value *y = use->node->op == OP_MAP ? use->node->outputs[0] : x;
    if (x->use_count == 1 && match_with_number(y, SCALAR_MAX, &floor) == x && floor == 0) {
      s->activation = ACTIVATION_RELU;
    } else if (x->use_count == 2 && y != x && is_map(y, SCALAR_MUL)) {
      const Value *gate = operand(y, !use->index);
      if (!is_map(gate, SCALAR_SIGMOID) || operand(gate, 0) != x || gate->use_count > 1) continue;
      s->activation = ACTIVATION_SILU;
      extend(module, s, gate->node);
    } else {
      continue;
    }
    extend(module, s, y->node);
    return;
  }
}

static bool ends_other_product(const Value *value, const Value *input) {
  if (value->use_count > 1) return false;
  for (int i = 0; i < MOST_MAPS && value_is(value, OP_MAP); ++i) value = operand(value, 0);
  return is_product(value->node) && operand(value, 0) != input;
}

// True if a slice serves each reader without a kernel in between.
static bool can_be_slice(const Sibling *s, const Value *value) {
  for_each_use (use, value) {
    const Node *reader = use->node;
    const bool is_residual = s->activation && node_is_map(reader, SCALAR_ADD) &&
                             ends_other_product(reader->inputs[!use->index], s->product->inputs[0]);
    if (!is_residual && !is_product(reader) && reader->op != OP_ATTENTION &&
        !(reader->op == OP_VIEW && can_be_slice(s, reader->outputs[0])))
      return false;
  }
  return true;
}

static bool as_sibling(Module *module, Node *node, Sibling *s) {
  if (!is_product(node) || node->outputs[0]->type != DTYPE_F32 || node_is_8_bit(node) || !has_plain_weights(node))
    return false;
  Value *result = node->outputs[0];
  const int axis = product_column_axis(node);
  *s = (Sibling){.product = node, .result = result, .origin = node->origin, .width = result->shape.dims[axis].constant};
  if (!s->width || s->width % ALIGNMENT || size_upper_bound(shape_count(&result->shape)) > MOST_ELEMENTS) return false;
  if (result->use_count == 1 && node_is_map(result->uses->node, SCALAR_ADD))
    s->bias = match_per_channel(result->uses->node->inputs[!result->uses->index], axis, &s->bias_step);
  if (s->bias) extend(module, s, result->uses->node);
  take_activation(module, s);
  return can_be_slice(s, s->result);
}

static bool have_same_window(const Node *a, const Node *b) {
  const Window *u = &a->as.conv.window, *v = &b->as.conv.window;
  for (int axis = 0; axis < u->rank; ++axis)
    if (u->taps[axis] != v->taps[axis] || u->stride[axis] != v->stride[axis] ||
        u->dilation[axis] != v->dilation[axis] || !size_same(u->before[axis], v->before[axis]) ||
        !size_same(a->outputs[0]->shape.dims[2 + axis], b->outputs[0]->shape.dims[2 + axis]))
      return false;
  return true;
}

// A ReLU and no activation differ only in their floor.
static bool are_alike(const Sibling *a, const Sibling *b) {
  const Node *p = a->product, *q = b->product;
  return p->op == q->op && p->arithmetic == q->arithmetic && a->result->storage == b->result->storage &&
         (a->activation == ACTIVATION_SILU) == (b->activation == ACTIVATION_SILU) &&
         (p->op == OP_MATMUL || have_same_window(p, q));
}

static Value *per_column(Graph *g, const Node *product, const float *numbers) {
  const Shape *result = &product->outputs[0]->shape;
  Shape shape = {0};
  for (int axis = product_column_axis(product); axis < result->rank; ++axis)
    shape_append(&shape, shape.rank ? size_of(1) : result->dims[axis]);
  return op_constant(g, DTYPE_F32, &shape, numbers);
}

static Value *joint_product(Pass *pass, Graph *g, const Siblings *siblings) {
  const Node *first = siblings->list.items[0].product;
  Value **weights = arena_new(pass->scratch, Value *, siblings->list.count);
  for (int i = 0; i < siblings->list.count; ++i) {
    weights[i] = weight_clone(g, siblings->list.items[i].product->inputs[1]);
    g->module->origin = origin_merge(g->module, g->module->origin, siblings->list.items[i].origin);
  }
  Value *w = op_concat(g, weights, siblings->list.count, first->op == OP_CONV ? 0 : product_column_axis(first));
  Value *product = first->op == OP_CONV
                       ? op_conv(g, first->inputs[0], w, &first->as.conv, first->outputs[0]->shape.dims + 2)
                       : op_matmul(g, first->inputs[0], w);
  product->node->arithmetic = first->arithmetic;
  return product;
}

static void merge(Pass *pass, const Siblings *siblings) {
  const Sibling *first = siblings->list.items;
  const int axis = product_column_axis(first->product);
  Graph *g = rewrite_at(first->product);
  Value *all = joint_product(pass, g, siblings);
  const Node *product = all->node;
  const int64_t width = all->shape.dims[axis].constant;
  float *biases = arena_new(g->module->arena, float, width), *floors = arena_new(g->module->arena, float, width);
  int64_t column = 0, rectified = 0;
  vec_each (s, &siblings->list)
    for (int64_t i = 0; i < s->width; ++i, ++column) {
      biases[column] = s->bias ? s->bias[i * s->bias_step] : -0.0F;
      floors[column] = s->activation == ACTIVATION_RELU ? 0 : -INFINITY;
      rectified += s->activation == ACTIVATION_RELU;
    }
  all = op_add(g, all, per_column(g, product, biases));
  if (first->activation == ACTIVATION_SILU)
    all = op_mul(g, all, op_unary(g, SCALAR_SIGMOID, all));
  else if (rectified == width)
    all = op_binary_number(g, SCALAR_MAX, all, 0);
  else if (rectified)
    all = op_binary(g, SCALAR_MAX, all, per_column(g, product, floors));
  all->storage = first->result->storage;
  all->fits_f16 = true;
  column = 0;
  vec_each (s, &siblings->list) {
    all->fits_f16 &= s->result->fits_f16;
    value_note_part(all, s->result);
    value_replace(s->result, op_slice(g, all, axis, size_of(column), size_of(s->width), size_of(1)));
    column += s->width;
  }
}

void merge_siblings(Pass *pass, Graph *graph) {
  Table by_input = {.arena = pass->scratch};
  Vec(Siblings *) all = {0};
  for_each_node (node, graph) {
    Sibling sibling;
    if (!as_sibling(pass->module, node, &sibling)) continue;
    Siblings *siblings = table_get_pointer(&by_input, node->inputs[0]);
    if (!siblings || !are_alike(siblings->list.items, &sibling)) {
      siblings = arena_new(pass->scratch, Siblings, 1);
      table_put_pointer(&by_input, node->inputs[0], siblings);
      vec_push(pass->scratch, &all, siblings);
    }
    vec_push(pass->scratch, &siblings->list, sibling);
  }
  vec_each (siblings, &all) {
    if ((*siblings)->list.count > 1) merge(pass, *siblings);
  }
}
