// Gives a long attention a table that says which blocks of its mask are wholly hidden, and which are all zeros, so that
// its kernel can skip the first kind and leave the mask out of the second. The table is made of ordinary nodes: layers
// that share a mask share it, and it folds where the mask is a constant.
#include <float.h>
#include <math.h>

#include "passes/recover/mask_terms.h"

enum { FEWEST_KEYS = 513, MOST_DEPTH = 8 };

// The part of a mask that may hide keys, which is what is left without its biases.
typedef struct Gate {
  Graph *g;
  bool biased; // something was left out
  bool finite; // it may hide keys with a number other than minus infinity
  bool opaque; // it reads numbers, and not only conditions
} Gate;

static bool hides_finitely(double number) { return number != 0 && number != -INFINITY; }

// Returns a value that broadcasts to the mask's shape, or NULL for zeros.
static Value *gate_of(Gate *gate, Value *mask, int depth) {
  Graph *g = gate->g;
  if (value_is_uniform(mask, 0)) return NULL;
  if (is_bias(mask)) {
    gate->biased = true;
    return NULL;
  }
  const Node *map = depth < MOST_DEPTH ? map_beneath(mask) : NULL;
  const bool selects = map && node_is_map(map, SCALAR_SELECT);
  if (selects || (map && node_is_map(map, SCALAR_ADD))) {
    Value *a = gate_of(gate, input_seen(g, mask, selects), depth + 1), *zero = op_number(g, DTYPE_F32, 0);
    Value *b = gate_of(gate, input_seen(g, mask, selects + 1), depth + 1);
    if (!selects || (!a && !b)) return a && b ? op_add(g, a, b) : a ? a : b;
    return op_select(g, without_repeats(g, input_seen(g, mask, 0)), a ? a : zero, b ? b : zero);
  }
  Choice choice = {0};
  const bool known = uniform_number(mask, &choice.yes) || value_as_choice(g, mask, &choice);
  gate->opaque |= !known;
  gate->finite |= !known || hides_finitely(choice.yes) || hides_finitely(choice.no);
  return without_repeats(g, mask);
}

// How far each entry is below the highest that its query sees.
static Value *below_highest(Graph *g, const AttentionOperands *o, const AttentionAttributes *as, Value *gate) {
  Value *seen = attention_seen_keys(g, o, as);
  Value *candidates = seen ? op_select(g, seen, gate, op_number(g, DTYPE_F32, -INFINITY)) : gate;
  return op_sub(g, gate, op_binary_number(g, SCALAR_MAX, op_reduce(g, candidates, REDUCE_MAX, 1u << 3), -FLT_MAX));
}

// The sum over each block. An axis of extent 1 stays so.
static Value *sum_blocks(Graph *g, Value *x) {
  const int64_t sides[] = {size_is(x->shape.dims[2], 1) ? 1 : BLOCK_QUERIES,
                           size_is(x->shape.dims[3], 1) ? 1 : BLOCK_KEYS};
  Size counts[2], before[4] = {0}, after[4] = {0};
  for (int i = 0; i < 2; ++i) {
    counts[i] = size_ceil_div(x->shape.dims[2 + i], size_of(sides[i]));
    after[2 + i] = size_sub(size_times(counts[i], sides[i]), x->shape.dims[2 + i]);
  }
  if (!size_is(after[2], 0) || !size_is(after[3], 0)) x = op_pad(g, x, before, after, op_integer(g, x->type, 0));
  const Size *dims = x->shape.dims;
  x = op_reshape(g, x, &SHAPE(dims[0], dims[1], counts[0], size_of(sides[0]), counts[1], size_of(sides[1])));
  return op_reshape(g, op_reduce(g, x, REDUCE_SUM, 1u << 3 | 1u << 5), &SHAPE(dims[0], dims[1], counts[0], counts[1]));
}

typedef struct Evidence {
  int fact;
  Value *holds; // bool, for each entry; NULL if it never does
} Evidence;

// Counts the entries against each fact in a field of its own, so that one reduction serves all.
static Value *facts_of_blocks(Graph *g, const Evidence *evidence, int count) {
  enum { FIELD_BITS = 16 };
  _Static_assert(BLOCK_QUERIES * BLOCK_KEYS < 1 << FIELD_BITS, "a field counts a whole block");
  Value *zero = op_integer(g, DTYPE_I64, 0), *against = NULL, *facts = op_integer(g, DTYPE_U8, 0), *none = facts;
  for (int i = 0; i < count; ++i) {
    if (!evidence[i].holds) continue;
    Value *vote = op_select(g, evidence[i].holds, zero, op_integer(g, DTYPE_I64, 1ll << i * FIELD_BITS));
    against = against ? op_add(g, against, vote) : vote;
  }
  Value *sums = sum_blocks(g, against);
  for (int i = 0; i < count; ++i) {
    if (!evidence[i].holds) continue;
    Value *field =
        op_binary(g, SCALAR_AND, sums, op_integer(g, DTYPE_I64, ((1ll << FIELD_BITS) - 1) << i * FIELD_BITS));
    facts = op_add(g, facts,
                   op_select(g, op_binary(g, SCALAR_EQ, field, zero), op_integer(g, DTYPE_U8, evidence[i].fact), none));
  }
  return facts;
}

// ---- Mild fills, such as -1e4 or FP16's lowest number, which hide a key only while the scores are small ----

enum { BLOCK_MILDLY_HIDDEN = 4 }; // a fact that the kernels ignore

// The highest mild fill that the value may hold, or minus infinity.
static double mild_fill(Value *value, int depth) {
  const double usual = -1e4, highest = -1000;
  const Node *node = (value = beneath_views(value))->node;
  double fill = -INFINITY;
  if (!dtype_is_float(value->type) || depth == MOST_DEPTH) return fill;
  if (node->op == OP_INPUT) return usual;
  for (int64_t i = 0; node->op == OP_CONSTANT && i < shape_count(&value->shape).constant; ++i) {
    const double number = element_get_double(value->type, node->as.constant.data, i);
    if (number > OUTWEIGHING && number <= highest) fill = fmax(fill, number);
  }
  for (int i = 0; i < node->input_count; ++i) fill = fmax(fill, mild_fill(node->inputs[i], depth + 1));
  return fill;
}

// Reading the queries and keys once more costs little beside an attention this long.
static bool pays_to_bound_scores(const AttentionOperands *o) {
  enum { FEWEST = 2048 };
  return !o->lengths && size_lower_bound(o->q->shape.dims[2]) >= BLOCK_QUERIES &&
         size_upper_bound(o->q->shape.dims[2]) >= FEWEST && size_upper_bound(o->k->shape.dims[2]) >= FEWEST &&
         size_is_constant(o->q->shape.dims[3]);
}

static Value *largest_magnitude(Graph *g, Value *x) {
  return op_reduce(g, op_unary(g, SCALAR_ABS, x), REDUCE_MAX, 0xf);
}

// Hides the mildly hidden blocks if no two scores are far enough apart to give them a weight in FP32.
static Value *hide_outweighed(Graph *g, const AttentionOperands *o, double scale, Value *facts, double level) {
  const double underflow = 128, rounding = 1.03, widest_spread = (-level - underflow) / rounding;
  const double terms = 2 * (double)o->q->shape.dims[3].constant * fabs(scale);
  Value *largest_term = op_mul(g, largest_magnitude(g, o->q), largest_magnitude(g, o->k));
  Value *small = op_binary_number(g, SCALAR_LE, largest_term, widest_spread / terms);
  Value *mild = op_binary(g, SCALAR_LE, op_integer(g, DTYPE_U8, BLOCK_MILDLY_HIDDEN), facts);
  return op_select(g, op_binary(g, SCALAR_AND, small, mild), op_integer(g, DTYPE_U8, BLOCK_HIDDEN), facts);
}

// ---- The pass ----

// `shared` if other layers have the same mask. Returns NULL if the table would cost more than it could save.
static Value *summarise(Graph *g, const AttentionOperands *o, const AttentionAttributes *as, bool shared) {
  Gate gate = {.g = g};
  Value *numbers = gate_of(&gate, o->mask, 0);
  if (!numbers || numbers->shape.rank != 4 || size_is(numbers->shape.dims[3], 1)) return NULL;
  const bool is_padding = !gate.biased && size_is(numbers->shape.dims[2], 1);
  if (!is_padding && size_upper_bound(o->mask->shape.dims[3]) < FEWEST_KEYS) return NULL;
  if (gate.opaque && !shared && !size_is(numbers->shape.dims[1], 1) && !size_is(numbers->shape.dims[2], 1)) return NULL;
  Value *depth = gate.finite ? below_highest(g, o, as, numbers) : numbers;
  Value *clear = gate.biased ? NULL : op_binary_number(g, SCALAR_EQ, numbers, 0);
  if (clear && o->kept) clear = op_binary(g, SCALAR_AND, clear, without_repeats(g, o->kept));
  const double level = gate.biased || !pays_to_bound_scores(o) ? -INFINITY : 0.9 * mild_fill(numbers, 0);
  Value *mild = isinf(level) ? NULL : op_binary_number(g, SCALAR_LE, depth, level);
  const Evidence evidence[] = {{BLOCK_HIDDEN, op_binary_number(g, SCALAR_LE, depth, OUTWEIGHING)},
                               {BLOCK_CLEAR, clear},
                               {BLOCK_MILDLY_HIDDEN, mild}};
  Value *facts = facts_of_blocks(g, evidence, COUNT_OF(evidence));
  return mild ? hide_outweighed(g, o, as->scale, facts, level) : facts;
}

static bool is_long_and_masked(const Node *node) {
  const Value *mask = node->op == OP_ATTENTION ? attention_input(node, ATTENTION_MASK) : NULL;
  return mask && mask->type == DTYPE_F32 && !attention_input(node, ATTENTION_BLOCKS) &&
         size_upper_bound(mask->shape.dims[2]) >= BLOCK_QUERIES &&
         size_upper_bound(mask->shape.dims[3]) >= FEWEST_PADDED_KEYS;
}

void summarise_masks(Pass *pass, Graph *graph) {
  int *readers = arena_new(pass->scratch, int, pass->module->value_count);
  for_each_node (node, graph) {
    if (is_long_and_masked(node)) ++readers[beneath_views(node->inputs[ATTENTION_MASK])->id];
  }
  for_each_node (node, graph) {
    if (!is_long_and_masked(node)) continue;
    Graph *g = rewrite_at(node);
    AttentionOperands o = attention_operands(node, node->inputs);
    pass->module->origin = beneath_views(o.mask)->node->origin;
    o.blocks = summarise(g, &o, &node->as.attention, readers[beneath_views(o.mask)->id] > 1);
    pass->module->origin = node->origin;
    if (o.blocks) replace_node(pass, node, op_attention_of(g, &o, node->as.attention));
  }
}
