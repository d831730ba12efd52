// Operators that take parts of tensors, or put them together.
#include <inttypes.h>

#include "onnx/import/lowering.h"

static SizeList sizes_of_ints(Arena *arena, IntList ints) {
  Size *items = arena_new(arena, Size, ints.count);
  for (int i = 0; i < ints.count; ++i) items[i] = size_of(ints.items[i]);
  return (SizeList){items, ints.count};
}

static Size clamp(Size x, Size low, Size high) { return size_min(size_max(x, low), high); }
static Size is_negative(Size x) { return size_less(x, size_of(0)); }

// ---- Slice ----

// Exporters write "to the end" as INT64_MAX, so the numbers are clamped before any arithmetic.
static SizeList slice_operand(Lowering *l, int index, const char *name) {
  Graph *g = l->g;
  if (l->opset < 10) return sizes_of_ints(l->arena, attribute_ints(l, name));
  Value *given = input(l, index);
  SizeList sizes;
  if (known_sizes(l, given, &sizes)) return sizes;
  if (!dtype_is_integer(given->type)) fail(FERRULE_INVALID_MODEL, "the %s are %s", name, dtype_name(given->type));
  Value *low = op_integer(g, DTYPE_I64, -MOST_EXTENT), *high = op_integer(g, DTYPE_I64, MOST_EXTENT);
  return value_sizes(l, clamp_between(g, op_cast(g, given, DTYPE_I64), low, high), name, -MOST_EXTENT, MOST_EXTENT);
}

static Size slice_position(Size given, Size extent, Size low, Size high) {
  if (size_lower_bound(given) >= MOST_EXTENT) return high;
  if (size_upper_bound(given) <= -MOST_EXTENT) return size_min(low, high);
  return clamp(size_add(given, size_mul(is_negative(given), extent)), low, high);
}

typedef struct SliceSpan {
  Size start, count;
} SliceSpan;

static SliceSpan forward_run(Size start, Size end, Size pace, Size extent) {
  start = slice_position(start, extent, size_of(0), extent);
  end = slice_position(end, extent, size_of(0), extent);
  return (SliceSpan){start, size_ceil_div(size_max(size_sub(end, start), size_of(0)), pace)};
}

static SliceSpan backward_run(Size start, Size end, Size pace, Size extent) {
  start = slice_position(start, extent, size_of(0), size_plus(extent, -1));
  end = slice_position(end, extent, size_of(-1), size_plus(extent, -1));
  return (SliceSpan){start, size_ceil_div(size_max(size_sub(start, end), size_of(0)), pace)};
}

static Value *slice_axis(Graph *g, Value *x, int axis, Size start, Size end, Size step) {
  const Size extent = x->shape.dims[axis], one = size_of(1);
  if (size_is_constant(step)) step = clamp(step, size_of(-MOST_EXTENT), size_of(MOST_EXTENT));
  op_check(g, size_sub(one, size_equal(step, size_of(0))), "a step is 0");
  const Size backwards = is_negative(step);
  SliceSpan run = {0}, other = {0};
  if (!size_is(backwards, 1)) run = forward_run(start, end, size_max(step, one), extent);
  if (!size_is(backwards, 0)) other = backward_run(start, end, size_max(size_times(step, -1), one), extent);
  Size count = size_select(backwards, other.count, run.count);
  // The clamp changes no value; it gives a count that is read at run time its bounds.
  if (size_is_late(count)) count = clamp(count, size_of(0), extent);
  return op_slice(g, x, axis, size_max(size_select(backwards, other.start, run.start), size_of(0)), count, step);
}

static void lower_slice(Lowering *l) {
  Value *x = input(l, 0);
  const SizeList starts = slice_operand(l, 1, "starts"), ends = slice_operand(l, 2, "ends");
  const SizeList steps = l->opset >= 10 && has_input(l, 4) ? slice_operand(l, 4, "steps") : (SizeList){0};
  const IntList axes = l->opset < 10 ? attribute_ints(l, "axes") : has_input(l, 3) ? fixed_ints(l, 3) : (IntList){0};
  if (ends.count != starts.count || (steps.count && steps.count != starts.count) ||
      (axes.count && axes.count != starts.count))
    fail(FERRULE_INVALID_MODEL, "the starts, ends, axes and steps differ in number");
  axis_mask(axes, x->shape.rank);
  for (int i = 0; i < starts.count; ++i)
    x = slice_axis(l->g, x, normalize_axis(axes.count ? axes.items[i] : i, x->shape.rank), starts.items[i],
                   ends.items[i], steps.count ? steps.items[i] : size_of(1));
  set_output(l, 0, x);
}

// ---- Split and Concat ----

static SizeList even_lengths(Lowering *l, Size extent) {
  const int count = l->output_count;
  const bool uneven = has_attribute(l, "num_outputs");
  if (attribute_int(l, "num_outputs", count) != count || !count)
    fail(FERRULE_INVALID_MODEL, "attribute 'num_outputs' differs from the number of outputs, %d", count);
  const Size each = uneven ? size_ceil_div(extent, size_of(count)) : size_div(extent, size_of(count));
  Size *lengths = arena_new(l->arena, Size, count);
  for (int i = 0; i < count; ++i)
    lengths[i] = uneven ? clamp(size_sub(extent, size_times(each, i)), size_of(0), each) : each;
  return (SizeList){lengths, count};
}

static void lower_split(Lowering *l) {
  Value *x = input(l, 0);
  const int axis = attribute_axis(l, "axis", 0, x->shape.rank);
  const Size extent = x->shape.dims[axis];
  SizeList lengths = {0};
  if (l->opset < 13)
    lengths = sizes_of_ints(l->arena, attribute_ints(l, "split"));
  else if (has_input(l, 1))
    lengths = input_sizes(l, 1, "a length", 0, MOST_EXTENT);
  const bool listed = lengths.count;
  if (!listed) lengths = even_lengths(l, extent);
  if (lengths.count != l->output_count)
    fail(FERRULE_INVALID_MODEL, "there are %d lengths for %d outputs", lengths.count, l->output_count);
  Size start = size_of(0);
  for (int i = 0; i < lengths.count; ++i) {
    if (size_upper_bound(lengths.items[i]) < 0) fail(FERRULE_INVALID_MODEL, "a length is negative");
    start = size_add(start, lengths.items[i]);
  }
  if (listed || !has_attribute(l, "num_outputs"))
    op_check_equal(l->g, start, extent, "the sum of the lengths and the extent");
  start = size_of(0);
  for (int i = 0; i < lengths.count; start = size_add(start, lengths.items[i++]))
    set_output(l, i, op_slice(l->g, x, axis, start, lengths.items[i], size_of(1)));
}

static void lower_concat(Lowering *l) {
  const int axis = normalize_axis(required_int(l, "axis"), input(l, 0)->shape.rank);
  Value **parts = arena_new(l->arena, Value *, l->input_count);
  for (int i = 0; i < l->input_count; ++i) parts[i] = input(l, i);
  set_output(l, 0, op_concat(l->g, parts, l->input_count, axis));
}

// ---- Gather ----

// Indices that are known to lie in range, evenly spaced, make a view.
static Value *gather_as_slice(Lowering *l, Value *x, Value *indices, int axis) {
  SizeList known;
  if (!known_sizes(l, indices, &known) || !known.count) return NULL;
  const Size extent = x->shape.dims[axis];
  Size start = {0}, step = size_of(1);
  bool regular = true;
  for (int i = 0; i < known.count; ++i) {
    const Size given = known.items[i];
    if (size_is_constant(given) &&
        (given.constant >= size_upper_bound(extent) || given.constant < -size_upper_bound(extent)))
      fail(FERRULE_INVALID_MODEL, "the index %" PRId64 " is out of range on axis %d of %s", given.constant, axis,
           op_spell_shape(l->g, &x->shape));
    const Size position = size_upper_bound(given) < 0 ? size_add(given, extent) : given;
    if (i == 0) start = position;
    if (i == 1) step = size_sub(position, start);
    regular = regular && size_same(position, size_add(start, size_times(step, i))) &&
              size_proves_le(size_of(0), position) && size_proves_le(size_plus(position, 1), extent);
  }
  if (!regular) return NULL;
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; ++i) {
    for (int j = 0; i == axis && j < indices->shape.rank; ++j) shape_append(&shape, indices->shape.dims[j]);
    if (i != axis) shape_append(&shape, x->shape.dims[i]);
  }
  return op_reshape(l->g, op_slice(l->g, x, axis, start, size_of(known.count), step), &shape);
}

static void lower_gather(Lowering *l) {
  Value *x = input(l, 0), *indices = input(l, 1);
  const int axis = attribute_axis(l, "axis", 0, x->shape.rank);
  Value *view = gather_as_slice(l, x, indices, axis);
  set_output(l, 0, view ? view : checking_indices(l, op_take(l->g, x, indices, axis), 1, 0));
}

static void lower_gather_elements(Lowering *l) {
  Value *x = input(l, 0), *indices = input_of_rank(l, 1, x->shape.rank);
  const int axis = attribute_axis(l, "axis", 0, x->shape.rank);
  for (int other = 0; other < x->shape.rank; ++other) {
    const Size extent = indices->shape.dims[other];
    if (other == axis || size_same(extent, x->shape.dims[other])) continue;
    op_check(l->g, size_less(extent, size_plus(x->shape.dims[other], 1)),
             "the indices are longer than the data on axis %d", other);
    x = op_slice(l->g, x, other, size_of(0), extent, size_of(1));
  }
  set_output(l, 0, checking_indices(l, op_gather(l->g, x, indices, axis), 1, 0));
}

// ---- Pad ----

enum { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP };

// For positions of either sign, and a positive period.
static Value *modulo(Graph *g, Value *position, Size period) {
  Value *divisor = op_size(g, size_max(period, size_of(1)));
  return op_binary(g, SCALAR_REM, op_add(g, op_binary(g, SCALAR_REM, position, divisor), divisor), divisor);
}

// Negative padding crops first.
static Value *pad_from_within(Graph *g, Value *x, int axis, Size before, Size after, int mode) {
  const Size zero = size_of(0), cut = size_max(size_times(before, -1), zero);
  const Size kept = size_add(size_sub(x->shape.dims[axis], cut), size_min(after, zero));
  op_check(g, size_less(size_of(-1), kept), "the padding removes more than all of axis %d", axis);
  const Size extent = size_max(kept, zero), last = size_plus(extent, -1);
  x = op_slice(g, x, axis, cut, extent, size_of(1));
  before = size_max(before, zero);
  const Size added = size_add(before, size_max(after, zero));
  if (size_is(added, 0)) return x;
  op_check(g, size_max(size_less(zero, extent), size_equal(added, zero)), "axis %d has nothing to pad with", axis);
  Value *position = op_sub(g, op_iota(g, size_add(extent, added)), op_size(g, before));
  if (mode == PAD_EDGE) {
    position = op_binary(g, SCALAR_MIN, op_binary_number(g, SCALAR_MAX, position, 0), op_size(g, last));
  } else if (mode == PAD_WRAP) {
    position = modulo(g, position, extent);
  } else {
    if (!size_proves_le(before, last) || !size_proves_le(after, last))
      position = modulo(g, position, size_times(last, 2));
    position = op_unary(g, SCALAR_ABS, position);
    position = op_binary(g, SCALAR_MIN, position, op_sub(g, op_size(g, size_times(last, 2)), position));
  }
  return op_take(g, x, position, axis);
}

static void lower_pad(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const int rank = x->shape.rank, mode = attribute_choice(l, "mode", "constant|reflect|edge|wrap");
  const SizeList pads = l->opset < 11 ? sizes_of_ints(l->arena, attribute_ints(l, "pads"))
                                      : input_sizes(l, 1, "the padding", -MOST_EXTENT, MOST_EXTENT);
  const IntList axes = has_input(l, 3) ? fixed_ints(l, 3) : (IntList){NULL, rank};
  if (pads.count != 2 * axes.count)
    fail(FERRULE_INVALID_MODEL, "there are %d pads for %d axes", pads.count, axes.count);
  Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
  for (int i = 0; i < axes.count; ++i) {
    const int axis = axes.items ? normalize_axis(axes.items[i], rank) : i;
    before[axis] = pads.items[i];
    after[axis] = pads.items[axes.count + i];
  }
  const float old_fill = l->opset < 11 ? attribute_float(l, "value", 0) : 0;
  const bool given = has_input(l, 2) && !size_is(shape_count(&input(l, 2)->shape), 0);
  if (mode == PAD_CONSTANT) {
    x = op_pad(g, x, before, after, given ? scalar_input(l, 2, x->type, 0) : op_number(g, x->type, old_fill));
  }
  for (int axis = 0; axis < rank && mode != PAD_CONSTANT; ++axis)
    x = pad_from_within(g, x, axis, before[axis], after[axis], mode);
  set_output(l, 0, x);
}

#define MOVES(name, opset, lowering, remark)                                                                           \
  { name, opset, .lower = (lowering), .flags = TAKES_STORAGE_TYPES, .note = (remark) }

const Operator slice_operators[] = {
    MOVES("Concat", 4, lower_concat, NULL),
    MOVES("Gather", 1, lower_gather, NULL),
    MOVES("GatherElements", 11, lower_gather_elements, NULL),
    MOVES("Pad", 2, lower_pad, "The axes are fixed at build time."),
    MOVES("Slice", 1, lower_slice, "The axes are fixed at build time."),
    MOVES("Split", 2, lower_split, NULL),
    {0},
};
