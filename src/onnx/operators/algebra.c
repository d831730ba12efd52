// Einsum, Det and GroupedMatMul.
#include <string.h>

#include "onnx/operators/common/shorthand.h"

// ---- Einsum ----
//
// Labels are numbered in the order of an implicit output: the axes of an ellipsis, capitals, then small letters.

enum { FIRST_LETTER = MAX_RANK, LABEL_COUNT = FIRST_LETTER + 52 };
_Static_assert(LABEL_COUNT <= 64, "a set of labels is one word");

typedef uint64_t LabelSet;

typedef struct Labels {
  int count;
  int items[MAX_RANK];
} Labels;

typedef struct Factor {
  Value *value;
  Labels labels; // one for each axis
} Factor;

static LabelSet label_bit(int label) { return (LabelSet)1 << label; }

static void add_label(Labels *labels, int label) {
  if (labels->count == MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a term has more than %d axes", MAX_RANK);
  labels->items[labels->count++] = label;
}

static LabelSet set_of(Labels labels) {
  LabelSet set = 0;
  for (int i = 0; i < labels.count; ++i) set |= label_bit(labels.items[i]);
  return set;
}

static int position_of(Labels labels, int label) {
  for (int i = 0; i < labels.count; ++i)
    if (labels.items[i] == label) return i;
  return -1;
}

// Appends those of `labels` that are in `set`.
static Labels followed_by(Labels first, Labels labels, LabelSet set) {
  for (int i = 0; i < labels.count; ++i)
    if (set & label_bit(labels.items[i])) add_label(&first, labels.items[i]);
  return first;
}

static int count_letters(const char *text, size_t length) {
  int count = 0;
  for (size_t i = 0; i < length; ++i) count += text[i] != '.' && text[i] != ' ';
  return count;
}

// An ellipsis stands for `hidden` axes, aligned at their end.
static Labels parse_term(const char *text, size_t length, int hidden) {
  Labels labels = {0};
  for (size_t i = 0; i < length; ++i) {
    const char c = text[i];
    if (i + 3 <= length && !strncmp(text + i, "...", 3)) {
      for (; hidden > 0; --hidden) add_label(&labels, FIRST_LETTER - hidden);
      i += 2;
    } else if ((c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z')) {
      add_label(&labels, FIRST_LETTER + (c < 'a' ? c - 'A' : 26 + c - 'a'));
    } else if (c != ' ') {
      INVALID("the equation holds a character that is no letter, comma, arrow or ellipsis");
    }
  }
  return labels;
}

// A label that repeats within a term walks along the diagonal.
static Factor take_diagonals(Graph *g, Factor factor) {
  const Strided dense = strided_dense(&factor.value->shape);
  Labels distinct = {0};
  Shape shape = {0};
  Strided walk = {0};
  for (int axis = 0; axis < factor.labels.count; ++axis) {
    int place = position_of(distinct, factor.labels.items[axis]);
    if (place < 0) {
      place = distinct.count;
      add_label(&distinct, factor.labels.items[axis]);
      shape_append(&shape, extent(factor.value, axis));
    }
    op_check_equal(g, shape.dims[place], extent(factor.value, axis), "the extents of a repeated label");
    walk.strides[place] = size_add(walk.strides[place], dense.strides[axis]);
  }
  return (Factor){op_view(g, factor.value, &shape, &walk), distinct};
}

static Factor sum_all_but(Graph *g, Factor factor, LabelSet needed) {
  unsigned axes = 0;
  for (int axis = 0; axis < factor.labels.count; ++axis)
    if (!(needed & label_bit(factor.labels.items[axis]))) axes |= 1u << axis;
  return (Factor){drop_axes(g, op_reduce(g, factor.value, REDUCE_SUM, axes), axes),
                  followed_by((Labels){0}, factor.labels, needed)};
}

// With its axes in the order of `labels`, and extent 1 for those that it lacks.
static Value *arranged(Graph *g, Factor factor, Labels labels) {
  const Strided dense = strided_dense(&factor.value->shape);
  Shape shape = {0};
  Strided walk = {0};
  for (int i = 0; i < labels.count; ++i) {
    const int axis = position_of(factor.labels, labels.items[i]);
    shape_append(&shape, axis < 0 ? ONE : extent(factor.value, axis));
    if (axis >= 0) walk.strides[i] = dense.strides[axis];
  }
  return op_view(g, factor.value, &shape, &walk);
}

// [batch..., own..., summed...] as [batch..., own, summed]
static Value *as_matrices(Graph *g, Value *x, int batch_rank, Shape summed) {
  const int split = x->shape.rank - summed.rank;
  const Shape full = shape_join(shape_part(&x->shape, 0, split), summed);
  const Shape shape = shape_join(shape_part(&full, 0, batch_rank),
                                 SHAPE(shape_product(&full, batch_rank, split), shape_count(&summed)));
  return op_reshape(g, op_broadcast(g, x, &full), &shape);
}

// The product, summed over the shared labels that are not `needed`.
static Factor contract(Graph *g, Factor a, Factor b, LabelSet needed) {
  a = sum_all_but(g, a, needed | set_of(b.labels));
  b = sum_all_but(g, b, needed | set_of(a.labels));
  const LabelSet shared = set_of(a.labels) & set_of(b.labels), summed = shared & ~needed;
  if (!summed) {
    const Labels all = followed_by(a.labels, b.labels, ~shared);
    return (Factor){op_mul(g, arranged(g, a, all), arranged(g, b, all)), all};
  }
  const Labels batch = followed_by((Labels){0}, a.labels, shared & needed);
  const Labels rows = followed_by(batch, a.labels, ~shared), columns = followed_by(batch, b.labels, ~shared);
  Value *left = arranged(g, a, followed_by(rows, a.labels, summed));
  Value *right = arranged(g, b, followed_by(columns, a.labels, summed));
  const Shape left_inner = shape_part(&left->shape, rows.count, left->shape.rank);
  const Shape right_inner = shape_part(&right->shape, columns.count, right->shape.rank);
  const Shape inner = op_broadcast_shape(g, &left_inner, &right_inner);
  Value *product = op_matmul(g, as_matrices(g, left, batch.count, inner),
                             op_swap_axes(g, as_matrices(g, right, batch.count, inner), batch.count, batch.count + 1));
  Shape shape =
      shape_join(shape_part(&product->shape, 0, batch.count), shape_part(&left->shape, batch.count, rows.count));
  shape = shape_join(shape, shape_part(&right->shape, batch.count, columns.count));
  return (Factor){op_reshape(g, product, &shape), followed_by(rows, b.labels, ~shared)};
}

// `uses` counts each label's appearances among the inputs.
static Labels output_labels(const char *arrow, const int *uses) {
  Labels labels = {0};
  for (int label = 0; label < (arrow ? FIRST_LETTER : LABEL_COUNT); ++label)
    if (label < FIRST_LETTER ? uses[label] : uses[label] == 1) add_label(&labels, label);
  if (!arrow) return labels;
  labels = parse_term(arrow + 2, strlen(arrow + 2), labels.count);
  for (int i = 0; i < labels.count; ++i)
    if (!uses[labels.items[i]] || position_of(labels, labels.items[i]) != i)
      INVALID("a label of the equation's output is repeated, or is in no input");
  return labels;
}

static void lower_einsum(Lowering *l) {
  Graph *g = l->g;
  const char *term = attribute_string(l, "equation", ""), *arrow = strstr(term, "->");
  const char *end = arrow ? arrow : term + strlen(term);
  Factor *factors = arena_new(l->arena, Factor, l->input_count);
  int uses[LABEL_COUNT] = {0};
  if (!l->input_count) INVALID("there are no inputs");
  for (int i = 0; i < l->input_count; ++i) {
    const char *comma = memchr(term, ',', (size_t)(end - term));
    if (!comma != (i == l->input_count - 1)) INVALID("the equation does not have %d terms", l->input_count);
    const size_t length = (size_t)((comma ? comma : end) - term);
    Value *x = input(l, i);
    const Labels labels = parse_term(term, length, x->shape.rank - count_letters(term, length));
    if (labels.count != x->shape.rank) INVALID("term %d of the equation does not fit rank %d", i, x->shape.rank);
    for (int axis = 0; axis < labels.count; ++axis) ++uses[labels.items[axis]];
    factors[i] = take_diagonals(g, (Factor){x, labels});
    term += length + 1;
  }
  const Labels output = output_labels(arrow, uses);
  LabelSet *needed_after = arena_new(l->arena, LabelSet, l->input_count);
  needed_after[l->input_count - 1] = set_of(output);
  for (int i = l->input_count - 1; i > 0; --i) needed_after[i - 1] = needed_after[i] | set_of(factors[i].labels);
  Factor result = factors[0];
  for (int i = 1; i < l->input_count; ++i) result = contract(g, result, factors[i], needed_after[i]);
  set_output(l, 0, arranged(g, sum_all_but(g, result, set_of(output)), output));
}

// ---- Det ----

// Gaussian elimination with partial pivoting, a column to an iteration, in float64.
static void lower_det(Lowering *l) {
  Value *x = input_of_least_rank(l, 0, 2);
  const Shape batch = shape_part(&x->shape, 0, x->shape.rank - 2);
  const Size count = shape_count(&batch), n = op_check_equal(l->g, extent(x, -2), extent(x, -1), "a matrix's extents");
  LoopBuilder loop = loop_begin(l->g, n, false);
  Graph *g = loop.body;
  Value *matrix = loop_carry(&loop, op_cast(l->g, RESHAPED(l->g, x, count, n, n), DTYPE_F64), 0);
  Value *product = loop_carry(&loop, filled(l->g, DTYPE_F64, &SHAPE(count, ONE, ONE), 1), 0);
  Value *step = RESHAPED(g, op_size(g, loop.iteration), ONE, ONE, ONE), *rows = op_iota_along(g, n, 1, 3);
  Value *sizes = or_else(g, is_at_most(g, step, rows), op_unary(g, SCALAR_ABS, op_gather(g, matrix, step, 2)), -1);
  Value *best = op_arg_reduce(g, sizes, REDUCE_ARGMAX, 1, false);
  Value *swapped = op_select(g, is_equal(g, rows, step), best, op_select(g, is_equal(g, rows, best), step, rows));
  matrix = op_gather(g, matrix, swapped, 1);
  Value *pivot_row = op_gather(g, matrix, step, 1), *pivot = op_gather(g, pivot_row, step, 2);
  Value *eliminated = both(g, is_less(g, step, rows), op_binary_number(g, SCALAR_NE, pivot, 0));
  Value *multiples = or_else(g, eliminated, op_div(g, op_gather(g, matrix, step, 2), pivot), 0);
  Value *signed_pivot = op_select(g, is_equal(g, best, step), pivot, op_unary(g, SCALAR_NEG, pivot));
  op_output(g, (Value *[]){op_sub(g, matrix, op_mul(g, multiples, pivot_row)), op_mul(g, product, signed_pivot)}, 2);
  set_output(l, 0, op_cast(l->g, op_reshape(l->g, loop_end(&loop)->outputs[1], &batch), x->type));
}

// One dense product with every group, of which each row then picks its own: the weights are read once.
static void lower_grouped_matmul(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_rank(l, 0, 2), *weights = input_of_rank(l, 1, 3), *groups = index_input(l, 2);
  if (attribute_int(l, "transB", 0)) weights = op_swap_axes(g, weights, 1, 2);
  groups = expect_shape(g, groups, SHAPE(extent(x, 0), extent(input_of_rank(l, 2, 2), 1)), "the group indices");
  Value *all = op_swap_axes(g, op_matmul(g, x, weights), 0, 1);
  if (has_input(l, 3))
    all = op_add(g, all, expect_shape(g, input(l, 3), SHAPE(extent(weights, 0), extent(weights, 2)), "the bias"));
  set_output(l, 0, op_gather(g, all, op_unsqueeze(g, groups, 2), 1));
}

const Operator algebra_operators[] = {
    {"Det", 11, .lower = lower_det},
    {"Einsum", 12, .lower = lower_einsum, .note = "The operands are multiplied from left to right."},
    {"GroupedMatMul", 29, .lower = lower_grouped_matmul, .note = "Costs as much as a product with every group."},
    {0},
};
