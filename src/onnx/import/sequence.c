// Sequences of tensors: lists while their length is known, and otherwise packed into two tensors.
#include "onnx/import/importer.h"

// Longer ones are packed, so that the importer's work does not grow with a tensor's size, or with the square of a
// graph's.
enum { LONGEST_LIST = 4096 };

static ElementForm form_of(const Shape *shape) {
  ElementForm form = {.rank = shape->rank};
  for (int axis = 0; axis < shape->rank; ++axis)
    form.extents[axis] = size_is_constant(shape->dims[axis]) ? shape->dims[axis].constant : -1;
  return form;
}

bool form_cover(ElementForm *form, const ElementForm *other) {
  if (other->rank < 0) return false;
  if (form->rank < 0) {
    *form = *other;
    return true;
  }
  const bool mixed = form->mixed || other->mixed || form->rank != other->rank;
  bool changed = mixed != form->mixed || other->rank > form->rank;
  for (; form->rank < other->rank; ++form->rank) form->extents[form->rank] = -1;
  form->mixed = mixed;
  for (int axis = 0; axis < form->rank; ++axis) {
    if (form->extents[axis] < 0 || (!mixed && form->extents[axis] == other->extents[axis])) continue;
    form->extents[axis] = -1;
    changed = true;
  }
  return changed;
}

const Sequence *sequence_of_list(Arena *arena, Value *const *items, int count) {
  Sequence list = {.items = items, .count = count, .form.rank = -1};
  for (int i = 0; i < count; ++i) {
    const ElementForm form = form_of(&items[i]->shape);
    form_cover(&list.form, &form);
  }
  return arena_copy(arena, &list, sizeof list);
}

const Sequence *sequence_of_parts(Arena *arena, Value *flat, Value *shapes, ElementForm form) {
  return arena_copy(arena, &(Sequence){.flat = flat, .shapes = shapes, .form = form}, sizeof(Sequence));
}

const Sequence *sequence_pack(Graph *g, const Sequence *sequence, DType type, const ElementForm *form) {
  Arena *arena = g->module->arena;
  const int width = form->rank < 0 ? 0 : form->rank;
  if (sequence->flat) {
    const Size none[2] = {0}, after[2] = {size_of(0), size_of(width - sequence->form.rank)};
    Value *shapes = op_pad(g, sequence->shapes, none, after, op_integer(g, DTYPE_I64, -1));
    return sequence_of_parts(arena, sequence->flat, shapes, *form);
  }
  Value **pieces = arena_new(arena, Value *, sequence->count);
  Size *extents = arena_new(arena, Size, (int64_t)sequence->count * width + 1), *next = extents;
  for (int i = 0; i < sequence->count; ++i) {
    const Shape *shape = &sequence->items[i]->shape;
    pieces[i] = flatten_all(g, sequence->items[i]);
    for (int axis = 0; axis < width; ++axis) *next++ = axis < shape->rank ? shape->dims[axis] : size_of(-1);
  }
  Value *flat = sequence->count ? op_concat(g, pieces, sequence->count, 0) : filled(g, type, &SHAPE(size_of(0)), 0);
  return sequence_of_parts(arena, flat, op_sizes(g, &SHAPE(size_of(sequence->count), size_of(width)), extents), *form);
}

static const Sequence *packed(Graph *g, const Sequence *sequence) {
  if (sequence->form.rank < 0) fail(FERRULE_INVALID_MODEL, "the sequence is empty");
  return sequence->flat ? sequence : sequence_pack(g, sequence, sequence->items[0]->type, &sequence->form);
}

Size sequence_length(const Sequence *sequence) {
  return sequence->flat ? sequence->shapes->shape.dims[0] : size_of(sequence->count);
}

// ---- Packed sequences ----

static Value *between(Graph *g, Value *x, Size start, Size end) {
  return op_slice(g, x, 0, start, size_max(size_sub(end, start), size_of(0)), size_of(1));
}

// Where the element at `position` starts. The table may come from the caller, so the answer is checked.
static Size offset_of(Lowering *l, const Sequence *sequence, Size position) {
  Graph *g = l->g;
  const Size total = sequence->flat->shape.dims[0];
  if (size_is(position, 0)) return position;
  if (size_same(position, sequence_length(sequence))) return total;
  Value *earlier = op_unary(g, SCALAR_ABS, between(g, sequence->shapes, size_of(0), position));
  Value *sum = op_reduce(g, op_reduce(g, earlier, REDUCE_PRODUCT, 2), REDUCE_SUM, 1);
  const Size offset = value_sizes(l, sum, "an element's offset", 0, MOST_EXTENT).items[0];
  op_check(g, size_less(offset, size_plus(total, 1)), "the sequence has fewer values than its shapes need");
  return offset;
}

// The shape of the element at `position`, or of an empty one if there is none.
static Shape shape_at(Lowering *l, const Sequence *sequence, Size position) {
  const ElementForm *form = &sequence->form;
  if (form->mixed) fail(FERRULE_UNSUPPORTED, "the sequence's elements differ in rank, and data must not decide a rank");
  Shape shape = shape_of_ints(form->rank, form->extents);
  SizeList read = {0};
  for (int axis = 0; axis < form->rank; ++axis) {
    if (form->extents[axis] >= 0) continue;
    if (!read.count)
      read = value_sizes(l, op_take(l->g, sequence->shapes, op_size(l->g, position), 0), "an element's extent", 0,
                         MOST_EXTENT);
    shape.dims[axis] = read.items[axis];
  }
  return shape;
}

Value *sequence_at(Lowering *l, const Sequence *sequence, Size position) {
  Graph *g = l->g;
  if (!sequence->flat && size_is_constant(position)) return sequence->items[position.constant];
  // The elements of a list that all have one shape keep it, even where it varies.
  bool alike = !sequence->flat && sequence->count;
  for (int i = 1; alike && i < sequence->count; ++i)
    alike = shape_same(&sequence->items[0]->shape, &sequence->items[i]->shape);
  Shape shape = alike ? sequence->items[0]->shape : (Shape){0};
  sequence = packed(g, sequence);
  if (!alike) shape = shape_at(l, sequence, position);
  const Size count = shape_count(&shape);
  const Size offset = alike || shape_is_constant(&shape) ? size_mul(position, count) : offset_of(l, sequence, position);
  op_check(g, size_less(size_add(offset, count), size_plus(sequence->flat->shape.dims[0], 1)),
           "the sequence has fewer values than its shapes need");
  return op_reshape(g, op_slice(g, sequence->flat, 0, offset, count, size_of(1)), &shape);
}

static Value *splice(Graph *g, Value *x, Size start, Size end, Value *middle) {
  Value *parts[3] = {between(g, x, size_of(0), start), middle};
  parts[middle ? 2 : 1] = between(g, x, end, x->shape.dims[0]);
  return op_concat(g, parts, middle ? 3 : 2, 0);
}

// The list with `removed` items at `position` replaced by `item`, unless that is NULL.
static const Sequence *splice_list(Lowering *l, const Sequence *list, int64_t position, int removed, Value *item) {
  Value **items = arena_new(importer_of(l)->scratch, Value *, list->count + 1);
  int count = 0;
  for (int i = 0; i <= list->count; ++i) {
    if (i == position && item) items[count++] = item;
    if (i < list->count && (i != position || !removed)) items[count++] = list->items[i];
  }
  return sequence_of_list(importer_of(l)->scratch, items, count);
}

const Sequence *sequence_insert(Lowering *l, const Sequence *sequence, Size position, Value *item) {
  Graph *g = l->g;
  if (!sequence->flat && size_is_constant(position) && sequence->count < LONGEST_LIST)
    return splice_list(l, sequence, position.constant, 0, item);
  const Sequence *added = sequence_of_list(l->arena, &item, 1);
  ElementForm form = sequence->form;
  form_cover(&form, &added->form);
  sequence = sequence_pack(g, sequence, item->type, &form);
  added = sequence_pack(g, added, item->type, &form);
  const Size offset = offset_of(l, sequence, position);
  Value *flat = splice(g, sequence->flat, offset, offset, added->flat);
  return sequence_of_parts(l->arena, flat, splice(g, sequence->shapes, position, position, added->shapes), form);
}

const Sequence *sequence_erase(Lowering *l, const Sequence *sequence, Size position) {
  Graph *g = l->g;
  if (!sequence->flat && size_is_constant(position)) return splice_list(l, sequence, position.constant, 1, NULL);
  sequence = packed(g, sequence);
  const Size next = size_plus(position, 1), start = offset_of(l, sequence, position),
             end = offset_of(l, sequence, next);
  Value *flat = splice(g, sequence->flat, start, end, NULL);
  return sequence_of_parts(l->arena, flat, splice(g, sequence->shapes, position, next, NULL), sequence->form);
}

// Checks that the elements agree with the first on every axis but `free_axis`, which may be -1.
static void require_alike(Lowering *l, const Sequence *sequence, const Shape *first, int free_axis) {
  Graph *g = l->g;
  for (int axis = 0; axis < first->rank; ++axis) {
    if (axis == free_axis || sequence->form.extents[axis] >= 0) continue;
    Value *column = op_slice(g, sequence->shapes, 1, size_of(axis), size_of(1), size_of(1));
    Value *same = op_reduce(g, op_binary(g, SCALAR_EQ, column, op_size(g, first->dims[axis])), REDUCE_MIN, 1);
    op_check(g, value_sizes(l, same, "the elements' agreement", 0, 1).items[0], "the elements differ on axis %d", axis);
  }
}

// For each of `total` positions, the run that it falls in, given where the runs end.
static Value *run_of_each(Graph *g, Value *ends, Size total) {
  Value *zeros = filled(g, DTYPE_I64, &SHAPE(total), 0), *ones = filled(g, DTYPE_I64, &ends->shape, 1);
  return op_scan(g, op_scatter(g, zeros, ends, ones, 0, REDUCE_SUM), (ScanAttributes){.kind = REDUCE_SUM});
}

// A tensor of `shape` is cut into pieces of `lengths` along `axis`, which lie one after another. For each of its
// elements, where it then lies.
static Value *packed_positions(Graph *g, const Shape *shape, int axis, Value *lengths) {
  const Size outer = shape_product(shape, 0, axis), total = shape->dims[axis];
  const Size inner = shape_product(shape, axis + 1, shape->rank);
  Value *ends = op_scan(g, lengths, (ScanAttributes){.kind = REDUCE_SUM}), *piece = run_of_each(g, ends, total);
  Value *length = along_axis(g, op_take(g, lengths, piece, 0), 1, 3);
  Value *start = along_axis(g, op_take(g, op_sub(g, ends, lengths), piece, 0), 1, 3);
  Value *row = op_mul(g, start, op_size(g, size_plus(outer, -1)));
  row = op_add(g, row, op_iota_along(g, total, 1, 3));
  row = op_add(g, row, op_mul(g, op_iota_along(g, outer, 0, 3), length));
  row = op_mul(g, row, op_size(g, inner));
  return op_reshape(g, op_add(g, row, op_iota(g, inner)), shape);
}

Value *sequence_concat(Lowering *l, const Sequence *sequence, int axis) {
  Graph *g = l->g;
  if (!sequence->flat) return op_concat(g, sequence->items, sequence->count, axis);
  Shape shape = shape_at(l, sequence, size_of(0));
  require_alike(l, sequence, &shape, axis);
  Value *lengths = flatten_all(g, op_slice(g, sequence->shapes, 1, size_of(axis), size_of(1), size_of(1)));
  shape.dims[axis] =
      sequence->form.extents[axis] >= 0
          ? size_mul(shape.dims[axis], sequence_length(sequence))
          : value_sizes(l, op_reduce(g, lengths, REDUCE_SUM, 1), "the joined extent", 0, MOST_EXTENT).items[0];
  Value *whole = op_reshape(g, sequence->flat, &shape);
  return size_is(shape_product(&shape, 0, axis), 1)
             ? whole
             : op_take(g, sequence->flat, packed_positions(g, &shape, axis, lengths), 0);
}

Value *sequence_stack(Lowering *l, const Sequence *sequence, int axis) {
  Graph *g = l->g;
  if (!sequence->flat) {
    Value **parts = arena_new(l->arena, Value *, sequence->count);
    for (int i = 0; i < sequence->count; ++i) parts[i] = op_unsqueeze(g, sequence->items[i], axis);
    return op_concat(g, parts, sequence->count, axis);
  }
  const Shape element = shape_at(l, sequence, size_of(0));
  require_alike(l, sequence, &element, -1);
  Shape shape = SHAPE(sequence_length(sequence));
  for (int i = 0; i < element.rank; ++i) shape_append(&shape, element.dims[i]);
  return move_axis(g, op_reshape(g, sequence->flat, &shape), 0, axis);
}

static const Sequence *split_into_list(Lowering *l, Value *x, int axis, SizeList lengths, bool keep_axis) {
  Value **items = arena_new(l->arena, Value *, lengths.count);
  Size start = size_of(0);
  for (int i = 0; i < lengths.count; start = size_add(start, lengths.items[i++]))
    items[i] =
        drop_axes(l->g, op_slice(l->g, x, axis, start, lengths.items[i], size_of(1)), (unsigned)!keep_axis << axis);
  return sequence_of_list(l->arena, items, lengths.count);
}

const Sequence *sequence_split(Lowering *l, Value *x, int axis, Value *lengths, bool keep_axis) {
  Graph *g = l->g;
  const Size count = lengths->shape.dims[0], extent = x->shape.dims[axis];
  if (size_is_constant(count) && count.constant <= LONGEST_LIST) {
    const SizeList known = value_sizes(l, lengths, "a length", 0, MOST_EXTENT);
    Size sum = size_of(0);
    for (int i = 0; i < known.count; ++i) sum = size_add(sum, known.items[i]);
    op_check_equal(g, sum, extent, "the sum of the lengths and the extent");
    return split_into_list(l, x, axis, known, keep_axis);
  }
  Value *flat, *shapes = op_broadcast(g, op_sizes(g, &SHAPE(size_of(x->shape.rank)), x->shape.dims),
                                      &SHAPE(count, size_of(x->shape.rank)));
  ElementForm form = form_of(&x->shape);
  if (value_is_uniform(lengths, 1)) {
    flat = flatten_all(g, move_axis(g, x, axis, 0));
    form.extents[axis] = 1;
  } else {
    const Size sum =
        value_sizes(l, op_reduce(g, lengths, REDUCE_SUM, 1), "the sum of the lengths", 0, MOST_EXTENT).items[0];
    op_check_equal(g, sum, extent, "the sum of the lengths and the extent");
    flat = flatten_all(g, x);
    flat = op_scatter(g, flat, flatten_all(g, packed_positions(g, &x->shape, axis, lengths)), flat, 0, REDUCE_REPLACE);
    form.extents[axis] = -1;
  }
  Value *columns[] = {op_slice(g, shapes, 1, size_of(0), size_of(axis), size_of(1)),
                      op_slice(g, op_unsqueeze(g, lengths, 1), 1, size_of(0), size_of(keep_axis), size_of(1)),
                      op_slice(g, shapes, 1, size_of(axis + 1), size_of(form.rank - axis - 1), size_of(1))};
  if (!keep_axis) memmove(form.extents + axis, form.extents + axis + 1, (size_t)(--form.rank - axis) * sizeof(int64_t));
  return sequence_of_parts(l->arena, flat, op_concat(g, columns, 3, 1), form);
}
