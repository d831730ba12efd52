// Merges the matmuls that multiply one tensor by constant weights, such as attention's three projections, and their
// biases. Each result becomes a slice. A matmul with more of an epilogue than a bias is left to keep it.
#include "passes/pass.h"

enum { ALIGNMENT = 8 }; // of a slice's start, in elements: 16 bytes of float16

typedef struct Member {
  Node *matmul, *last;       // `last` adds the bias, or is the matmul
  const float *bias, *scale; // only an 8-bit matmul has a scale
  int64_t bias_step, scale_step, width;
} Member;

typedef struct Family {
  Vec(Member) members;
} Family;

static bool has_constant_matrix(const Node *matmul) {
  Value *w = matmul->inputs[1];
  const int batch_axes = w->shape.rank - 2;
  Strided walk;
  if (!is_private_weight(w)) return false;
  value_view_source(w, &walk);
  for (int axis = 0; axis < w->shape.rank; ++axis) {
    const Size extent = w->shape.dims[axis], stride = walk.strides[axis];
    if (axis < batch_axes ? !size_is(extent, 1) && !size_is(stride, 0)
                          : !size_is_constant(extent) || !extent.constant || !size_is_constant(stride))
      return false;
  }
  return true;
}

static bool as_member(Node *node, Member *member) {
  if (node->op != OP_MATMUL || node->outputs[0]->type != DTYPE_F32 || !has_constant_matrix(node)) return false;
  const Value *product = node->outputs[0];
  const int last_axis = product->shape.rank - 1;
  *member = (Member){.matmul = node, .last = node, .width = product->shape.dims[last_axis].constant};
  if (node_is_8_bit(node)) {
    if (product->use_count != 1 || !node_is_map(product->uses->node, SCALAR_MUL)) return false;
    member->last = product->uses->node;
    member->scale = match_per_channel(member->last->inputs[!product->uses->index], last_axis, &member->scale_step);
    if (!member->scale) return false;
    product = member->last->outputs[0];
  }
  if (product->use_count == 1 && node_is_map(product->uses->node, SCALAR_ADD)) {
    member->last = product->uses->node;
    member->bias = match_per_channel(member->last->inputs[!product->uses->index], last_axis, &member->bias_step);
    if (!member->bias) return false;
  }
  for_each_use (use, member->last->outputs[0]) {
    if (use->node->op == OP_MAP || use->node->op == OP_QUANTIZE || use->node->op == OP_OUTPUT) return false;
  }
  return member->width % ALIGNMENT == 0 && member->last->outputs[0]->uses;
}

// The member's weights as a matrix, made anew at the cursor.
static Value *matrix_of(Graph *g, const Member *member) {
  Value *w = member->matmul->inputs[1];
  Strided walk;
  Value *constant = weight_clone(g, value_view_source(w, &walk));
  const int rows = w->shape.rank - 2;
  return op_view(g, constant, &SHAPE(w->shape.dims[rows], w->shape.dims[rows + 1]),
                 &(Strided){walk.offset, {walk.strides[rows], walk.strides[rows + 1]}});
}

static Value *apply_scales(Graph *g, const Family *family, Value *product) {
  product->node->arithmetic = family->members.items[0].matmul->arithmetic;
  if (!node_is_8_bit(product->node)) return product;
  const Size width = product->shape.dims[product->shape.rank - 1];
  float *scales = arena_new(g->module->arena, float, width.constant), *next = scales;
  vec_each (member, &family->members) {
    for (int64_t i = 0; i < member->width; ++i) *next++ = member->scale[i * member->scale_step];
  }
  return op_mul(g, product, op_constant(g, DTYPE_F32, &SHAPE(width), scales));
}

static Value *add_biases(Graph *g, const Family *family, Value *product) {
  const Size width = product->shape.dims[product->shape.rank - 1];
  float *biases = arena_new(g->module->arena, float, width.constant), *next = biases;
  Origin origin = {0};
  bool any = false;
  vec_each (member, &family->members) {
    for (int64_t i = 0; i < member->width; ++i) *next++ = member->bias ? member->bias[i * member->bias_step] : -0.0F;
    origin = origin_merge(g->module, origin, member->last->origin);
    any |= member->bias != NULL;
  }
  g->module->origin = origin;
  return any ? op_add(g, product, op_constant(g, DTYPE_F32, &SHAPE(width), biases)) : product;
}

static void merge(Pass *pass, const Family *family) {
  Node *first = family->members.items[0].matmul;
  Graph *g = rewrite_at(first);
  Value **matrices = arena_new(pass->scratch, Value *, family->members.count);
  for (int i = 0; i < family->members.count; ++i) {
    matrices[i] = matrix_of(g, &family->members.items[i]);
    g->module->origin = origin_merge(g->module, g->module->origin, family->members.items[i].matmul->origin);
  }
  Value *all = op_matmul(g, first->inputs[0], op_concat(g, matrices, family->members.count, 1));
  all = add_biases(g, family, apply_scales(g, family, all));
  int64_t start = 0;
  vec_each (member, &family->members) {
    value_note_part(all, member->last->outputs[0]);
    value_replace(member->last->outputs[0],
                  op_slice(g, all, all->shape.rank - 1, size_of(start), size_of(member->width), size_of(1)));
    start += member->width;
  }
}

// Quantised weights merge only with their like, so that one kernel can still take the codes of all.
static bool are_alike(const Node *a, const Node *b) {
  Value *first = a->inputs[1], *second = b->inputs[1];
  const WeightForm forms[] = {weight_form(first), weight_form(second)};
  if (a->arithmetic != b->arithmetic) return false;
  if (node_is_8_bit(a) || (!forms[0].quantised && !forms[1].quantised)) return true;
  return forms[0].quantised == forms[1].quantised && forms[0].type == forms[1].type &&
         weight_block(first, first->shape.rank - 2) == weight_block(second, second->shape.rank - 2);
}

static bool is_returned(const Value *value) {
  for_each_use (use, value)
    if (use->node->op == OP_OUTPUT || (use->node->op == OP_VIEW && is_returned(use->node->outputs[0]))) return true;
  return false;
}

// A slice that is returned must be copied out, which takes the kernel that merging saved. If all are, as the keys and
// values that a decoder makes of its encoder's output, merging would only add a large tensor on the way.
static bool gains(const Family *family) {
  vec_each (member, &family->members)
    if (!is_returned(member->last->outputs[0])) return family->members.count > 1;
  return false;
}

void merge_matmuls(Pass *pass, Graph *graph) {
  Table by_input = {.arena = pass->scratch};
  Vec(Family *) families = {0};
  for_each_node (node, graph) {
    Member member;
    if (!as_member(node, &member)) continue;
    Family *family = table_get_pointer(&by_input, node->inputs[0]);
    if (family && !are_alike(family->members.items[0].matmul, node)) continue;
    if (!family) {
      family = arena_new(pass->scratch, Family, 1);
      table_put_pointer(&by_input, node->inputs[0], family);
      vec_push(pass->scratch, &families, family);
    }
    vec_push(pass->scratch, &family->members, member);
  }
  vec_each (family, &families) {
    if (gains(*family)) merge(pass, *family);
  }
}
