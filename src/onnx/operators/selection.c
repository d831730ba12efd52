// Operators that pick elements by their values.
#include "onnx/operators/common/assignment.h"

static void lower_top_k(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const int axis = attribute_axis(l, "axis", -1, x->shape.rank);
  const Size size = extent(x, axis);
  ignore_attribute(l, "sorted");
  const Size k = l->opset < 10 ? size_of(required_int(l, "k"))
                               : input_size(l, 1, "k", 0, min_i64(size_upper_bound(size), MOST_EXTENT));
  op_check(g, size_min(size_less(size_of(-1), k), size_less(k, size_plus(size, 1))),
           "k is negative, or larger than the axis");
  const bool largest = attribute_int(l, "largest", 1);
  Value *indices =
      size_is(k, 1) && largest ? op_arg_reduce(g, x, REDUCE_ARGMAX, axis, false) : op_best(g, x, axis, largest, k);
  set_output(l, 0, op_gather(g, x, indices, axis));
  set_output(l, 1, indices);
}

static void lower_non_zero(Lowering *l) { set_output(l, 0, nonzero_coordinates(l, input(l, 0))); }

// Without an axis attribute, these operators work on the flattened input.
static Value *input_along_axis(Lowering *l, int *axis) {
  Value *x = input(l, 0);
  *axis = has_attribute(l, "axis") ? attribute_axis(l, "axis", 0, x->shape.rank) : 0;
  return has_attribute(l, "axis") ? x : flatten_all(l->g, x);
}

static void lower_compress(Lowering *l) {
  int axis;
  Value *x = input_along_axis(l, &axis), *condition = input_of_rank(l, 1, 1);
  condition = part_of(l->g, condition, 0, size_of(0), size_min(extent(condition, 0), extent(x, axis)));
  set_output(l, 0, op_take(l->g, x, nonzero_places(l, condition), axis));
}

// Stable sorts by each column, from the last to the first, give the lexicographic order.
static Value *sort_rows(Graph *g, Value *rows) {
  const Size columns = extent(rows, 1);
  if (size_is(columns, 1)) return op_sort(g, op_squeeze(g, rows, 1), 0, false);
  LoopBuilder loop = loop_begin(g, columns, false);
  Graph *body = loop.body;
  Value *order = loop_carry(&loop, op_iota(g, extent(rows, 0)), 0);
  Value *keys = op_take(body, rows, op_size(body, size_sub(size_plus(columns, -1), loop.iteration)), 1);
  order = op_gather(body, order, op_sort(body, op_gather(body, keys, order, 0), 0, false), 0);
  op_output(body, &order, 1);
  return loop_end(&loop)->outputs[0];
}

// For each of the sorted rows, whether it differs from the one before. NaN is the same as NaN.
static Value *starts_of_runs(Graph *g, Value *sorted) {
  Value *numbers = op_iota(g, extent(sorted, 0)), *previous = op_take(g, sorted, plus(g, numbers, -1), 0);
  Value *differs = op_binary(g, SCALAR_NE, sorted, previous);
  if (dtype_is_float(sorted->type))
    differs = both(g, differs, op_binary(g, SCALAR_OR, is_equal(g, sorted, sorted), is_equal(g, previous, previous)));
  differs = op_squeeze(g, op_reduce(g, differs, REDUCE_MAX, 1u << 1), 1);
  return op_binary(g, SCALAR_OR, differs, op_binary_number(g, SCALAR_EQ, numbers, 0));
}

static Value *inverse_permutation(Graph *g, Value *order) { return op_sort(g, order, 0, false); }

static void lower_unique(Lowering *l) {
  Graph *g = l->g;
  int axis;
  Value *x = input_along_axis(l, &axis), *rows = move_axis(g, x, axis, 0);
  const Size count = extent(rows, 0);
  rows = RESHAPED(g, rows, count, shape_product(&rows->shape, 1, rows->shape.rank));
  Value *order = sort_rows(g, rows), *is_start = starts_of_runs(g, op_take(g, rows, order, 0));
  Value *starts = op_compact(g, is_start), *firsts = op_gather(g, order, starts, 0);
  Value *next = plus(g, op_iota(g, extent(starts, 0)), 1);
  Value *ends = op_select(g, is_within(g, next, extent(starts, 0)), op_gather(g, starts, next, 0), op_size(g, count));
  Value *counts = op_sub(g, ends, starts);
  Value *runs = plus(g, op_scan(g, op_cast(g, is_start, DTYPE_I64), (ScanAttributes){.kind = REDUCE_SUM}), -1);
  Value *inverse = op_gather(g, runs, inverse_permutation(g, order), 0);
  if (!attribute_int(l, "sorted", 1)) {
    Value *by_appearance = op_sort(g, firsts, 0, false);
    firsts = op_gather(g, firsts, by_appearance, 0);
    counts = op_gather(g, counts, by_appearance, 0);
    inverse = op_gather(g, inverse_permutation(g, by_appearance), inverse, 0);
  }
  set_output(l, 0, op_take(g, x, firsts, axis));
  set_output(l, 1, firsts);
  set_output(l, 2, inverse);
  set_output(l, 3, counts);
}

const Operator selection_operators[] = {
    {"Compress", 9, .lower = lower_compress},
    {"NonZero", 9, .lower = lower_non_zero},
    {"TopK", 1, .lower = lower_top_k, .note = "Always sorted; NaN is the largest value."},
    {"Unique", 11, .lower = lower_unique},
    {0},
};
