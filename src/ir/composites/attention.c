#include "ir/composites/attention.h"

#include <math.h>

#include "ir/ops.h"

static unsigned present_inputs(const Node *node) { return node->as.attention.extras | ((1u << ATTENTION_MASK) - 1); }

int attention_input_index(const Node *node, AttentionInput which) {
  const unsigned present = present_inputs(node);
  return present >> which & 1 ? __builtin_popcount(present & ((1u << which) - 1)) : -1;
}

Value *attention_input(const Node *node, AttentionInput which) {
  const int index = attention_input_index(node, which);
  return index < 0 ? NULL : node->inputs[index];
}

AttentionOperands attention_operands(const Node *node, Value *const *inputs) {
  Value *all[ATTENTION_INPUTS] = {0};
  for (int which = 0; which < ATTENTION_INPUTS; ++which)
    if (present_inputs(node) >> which & 1) all[which] = *inputs++;
  return (AttentionOperands){all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7]};
}

// ---- Making and verifying ----

typedef struct Expectation {
  DType type;
  Shape shape;
  const char *what;
} Expectation;

static Expectation expectation(AttentionInput which, const Value *q, const Value *k, const Value *v) {
  const Size *dims = q->shape.dims, groups = k->shape.dims[1], keys = k->shape.dims[2];
  const Shape scores = SHAPE(dims[0], dims[1], dims[2], keys);
  switch (which) {
  case ATTENTION_QUERIES: return (Expectation){q->type, q->shape, "the queries"};
  case ATTENTION_KEYS:
    return (Expectation){q->type, SHAPE(dims[0], groups, keys, dims[3]), "the extents of the queries and of the keys"};
  case ATTENTION_VALUES:
    return (Expectation){q->type, SHAPE(dims[0], groups, keys, v->shape.dims[3]),
                         "the extents of the keys and of the values"};
  case ATTENTION_MASK: return (Expectation){q->type, scores, NULL};
  case ATTENTION_KEPT: return (Expectation){DTYPE_BOOL, scores, NULL};
  case ATTENTION_LENGTHS: return (Expectation){DTYPE_I32, SHAPE(dims[0]), "the batch and the number of key lengths"};
  case ATTENTION_SINKS: return (Expectation){q->type, SHAPE(dims[1]), "the numbers of heads and of sinks"};
  default:
    return (Expectation){DTYPE_U8,
                         SHAPE(dims[0], dims[1], size_ceil_div(dims[2], size_of(BLOCK_QUERIES)),
                               size_ceil_div(keys, size_of(BLOCK_KEYS))),
                         NULL};
  }
}

static void require_rank(const Value *x, int rank) {
  if (x->shape.rank != rank) fail(FERRULE_INVALID_MODEL, "an operand has rank %d, not %d", x->shape.rank, rank);
}

// An operand without a description broadcasts. The extents of the others are checked.
static Value *as_expected(Graph *g, Value *x, const Expectation *expected) {
  if (x->type != expected->type)
    fail(FERRULE_INVALID_MODEL, "an operand has type %s, not %s", dtype_name(x->type), dtype_name(expected->type));
  if (!expected->what) return op_broadcast(g, x, &expected->shape);
  require_rank(x, expected->shape.rank);
  for (int axis = 0; axis < x->shape.rank; ++axis)
    op_check_equal(g, x->shape.dims[axis], expected->shape.dims[axis], expected->what);
  const Strided dense = strided_dense(&expected->shape);
  return op_view(g, x, &expected->shape, &dense);
}

Value *op_attention_of(Graph *g, const AttentionOperands *operands, AttentionAttributes attention) {
  const AttentionOperands *o = operands;
  Value *const all[ATTENTION_INPUTS] = {o->q, o->k, o->v, o->mask, o->kept, o->lengths, o->sinks, o->blocks};
  ensure(o->mask || !(o->kept || o->blocks));
  if (o->q->type != DTYPE_F32 && o->q->type != DTYPE_F64)
    fail(FERRULE_INVALID_MODEL, "the queries cannot have type %s", dtype_name(o->q->type));
  for (int i = 0; i < ATTENTION_MASK; ++i) require_rank(all[i], 4);
  const Size *dims = o->q->shape.dims;
  op_check(g, size_equal(size_mod(dims[1], o->k->shape.dims[1]), size_of(0)),
           "the key heads do not divide the query heads");
  Value *inputs[ATTENTION_INPUTS];
  int count = 0;
  attention.extras = 0;
  for (int which = 0; which < ATTENTION_INPUTS; ++which) {
    if (!all[which]) continue;
    const Expectation expected = expectation((AttentionInput)which, o->q, o->k, o->v);
    inputs[count++] = as_expected(g, all[which], &expected);
    if (which >= ATTENTION_MASK) attention.extras |= 1u << which;
  }
  Value *result =
      op_node(g, OP_ATTENTION, inputs, count, o->q->type, &SHAPE(dims[0], dims[1], dims[2], o->v->shape.dims[3]));
  result->node->as.attention = attention;
  return result;
}

Value *op_attention(Graph *g, Value *q, Value *k, Value *v, Value *mask, AttentionAttributes attention) {
  return op_attention_of(g, &(AttentionOperands){.q = q, .k = k, .v = v, .mask = mask}, attention);
}

bool attention_is_well_formed(const Node *node) {
  if (node->input_count != __builtin_popcount(present_inputs(node))) return false;
  const AttentionOperands o = attention_operands(node, node->inputs);
  if (o.q->shape.rank != 4 || o.k->shape.rank != 4 || o.v->shape.rank != 4 || (!o.mask && (o.kept || o.blocks)))
    return false;
  for (int which = 0; which < ATTENTION_INPUTS; ++which) {
    const Value *input = attention_input(node, (AttentionInput)which);
    const Expectation expected = expectation((AttentionInput)which, o.q, o.k, o.v);
    if (input && (input->type != expected.type || !shape_same(&input->shape, &expected.shape))) return false;
  }
  const Size *q = o.q->shape.dims;
  return node->outputs[0]->type == o.q->type &&
         shape_same(&node->outputs[0]->shape, &SHAPE(q[0], q[1], q[2], o.v->shape.dims[3]));
}

// ---- Masks ----

static bool is_costly(const Node *map) {
  const ScalarOp op = map->as.scalar;
  const DType type = map->inputs[0]->type;
  return (op >= SCALAR_SQRT && op <= SCALAR_GELU) || op == SCALAR_POW || op == SCALAR_REM || type == DTYPE_F64 ||
         (op == SCALAR_DIV && !value_uniform_element(map->inputs[1]));
}

bool attention_recomputes(const Node *node, const Value *value) {
  enum { MOST_PARTS = 4 };
  const Size *scores = node->inputs[ATTENTION_MASK]->shape.dims, count = shape_count(&value->shape);
  const Node *maker = value->node;
  Size planes;
  if (size_upper_bound(scores[2]) <= 1 || size_upper_bound(scores[3]) <= 1 ||
      !size_divides(count, size_mul(scores[2], scores[3]), &planes))
    return false;
  if (maker->op == OP_MAP) return !is_costly(maker) || size_divides(planes, scores[1], NULL);
  return maker->op == OP_GATHER || maker->op == OP_PAD || (maker->op == OP_CONCAT && maker->input_count <= MOST_PARTS);
}

// ---- The decomposition ----

// [B, G, S, D] as [B, heads, S, D], each of the G heads serving its neighbours.
static Value *repeat_heads(Graph *g, Value *x, Size heads) {
  const Size *dims = x->shape.dims;
  if (size_same(dims[1], heads)) return x;
  x = op_broadcast(g, op_unsqueeze(g, x, 2), &SHAPE(dims[0], dims[1], size_div(heads, dims[1]), dims[2], dims[3]));
  return op_reshape(g, x, &SHAPE(dims[0], heads, dims[2], dims[3]));
}

// int64 [B, 1, 1, 1].
static Value *key_counts(Graph *g, const AttentionOperands *o) {
  const Size one = size_of(1);
  Value *lengths = op_cast(g, op_reshape(g, o->lengths, &SHAPE(o->lengths->shape.dims[0], one, one, one)), DTYPE_I64);
  return op_binary(g, SCALAR_MIN, op_binary_number(g, SCALAR_MAX, lengths, 0), op_size(g, o->k->shape.dims[2]));
}

static Value *both(Graph *g, Value *a, Value *b) { return a ? op_binary(g, SCALAR_AND, a, b) : b; }

Value *attention_seen_keys(Graph *g, const AttentionOperands *operands, const AttentionAttributes *as) {
  if (!operands->lengths && !as->causal && !as->windowed) return NULL;
  const Size keys = operands->k->shape.dims[2];
  Value *key = op_iota_along(g, keys, 3, 4), *query = op_iota_along(g, operands->q->shape.dims[2], 2, 4), *seen = NULL;
  if (operands->lengths) {
    Value *counts = key_counts(g, operands);
    seen = op_binary(g, SCALAR_LT, key, counts);
    query = op_add(g, query, op_sub(g, counts, op_size(g, keys)));
  }
  if (as->causal) seen = both(g, seen, op_binary(g, SCALAR_LE, key, op_add(g, query, op_size(g, as->causal_offset))));
  if (as->windowed) seen = both(g, seen, op_binary(g, SCALAR_LE, op_add(g, query, op_size(g, as->window_offset)), key));
  return seen;
}

static Value *scores_of(Graph *g, const AttentionOperands *o, const AttentionAttributes *as, Value *products) {
  Value *scores = op_binary_number(g, SCALAR_MUL, products, as->scale);
  if (as->soft_cap != 0) {
    scores = op_unary(g, SCALAR_TANH, op_binary_number(g, SCALAR_DIV, scores, as->soft_cap));
    scores = op_binary_number(g, SCALAR_MUL, scores, as->soft_cap);
  }
  if (o->mask) scores = op_add(g, scores, o->mask);
  if (o->kept) scores = op_select(g, o->kept, scores, o->mask);
  Value *seen = attention_seen_keys(g, o, as);
  return seen ? op_select(g, seen, scores, op_number(g, scores->type, -INFINITY)) : scores;
}

static Value *weights_of(Graph *g, const AttentionOperands *o, const AttentionAttributes *as, Value *scores) {
  const Size one = size_of(1);
  Value *highest = op_reduce(g, scores, REDUCE_MAX, 1u << 3);
  Value *sinks = o->sinks ? op_reshape(g, o->sinks, &SHAPE(o->sinks->shape.dims[0], one, one)) : NULL;
  if (sinks) highest = op_binary(g, SCALAR_MAX, highest, sinks);
  Value *powers = op_unary(g, SCALAR_EXP, op_sub(g, scores, highest));
  Value *total = op_reduce(g, powers, REDUCE_SUM, 1u << 3);
  if (sinks) total = op_add(g, total, op_unary(g, SCALAR_EXP, op_sub(g, sinks, highest)));
  Value *weights = op_div(g, powers, total);
  if (!as->zero_masked_rows) return weights;
  return op_select(g, op_binary_number(g, SCALAR_EQ, highest, -INFINITY), op_number(g, scores->type, 0), weights);
}

Value *attention_decompose(Graph *g, const Node *node, Value *const *inputs) {
  const AttentionAttributes *as = &node->as.attention;
  const AttentionOperands o = attention_operands(node, inputs);
  const Size heads = o.q->shape.dims[1];
  Value *products = op_matmul(g, o.q, op_swap_axes(g, repeat_heads(g, o.k, heads), 2, 3));
  Value *weights = weights_of(g, &o, as, scores_of(g, &o, as, products)), *values = o.v;
  if (o.lengths) {
    Value *counts = key_counts(g, &o), *zero = op_number(g, values->type, 0);
    values = op_select(g, op_binary(g, SCALAR_LT, op_iota_along(g, values->shape.dims[2], 2, 4), counts), values, zero);
    weights = op_select(g, op_binary_number(g, SCALAR_EQ, counts, 0), zero, weights);
  }
  Value *result = op_matmul(g, weights, repeat_heads(g, values, heads));
  products->node->arithmetic = result->node->arithmetic = node->arithmetic;
  return result;
}
