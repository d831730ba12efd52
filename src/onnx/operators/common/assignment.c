#include "onnx/operators/common/assignment.h"

#include "ir/sizes/ramp.h"
#include "onnx/import/importer.h"

// ---- Masks ----

typedef struct Selection {
  Value *mask, *places, *coordinates;
} Selection;

// The importer's table holds each selection under its graph and its source, and under its coordinates.
static Selection *selection_of(Lowering *l, Value *x) {
  Importer *importer = importer_of(l);
  const void *key[] = {l->g, x};
  Selection *selection = table_get(&importer->selections, key, sizeof key);
  if (selection) return selection;
  selection = arena_new(importer->scratch, Selection, 1);
  selection->mask = op_cast(l->g, x, DTYPE_BOOL);
  selection->places = op_compact(l->g, flatten_all(l->g, selection->mask));
  table_put(&importer->selections, key, sizeof key, selection);
  return selection;
}

Value *nonzero_places(Lowering *l, Value *x) { return selection_of(l, x)->places; }

Value *nonzero_coordinates(Lowering *l, Value *x) {
  Graph *g = l->g;
  Selection *selection = selection_of(l, x);
  if (selection->coordinates) return selection->coordinates;
  Value *places = op_unsqueeze(g, selection->places, 0);
  if (!x->shape.rank) return part_of(g, places, 0, size_of(0), size_of(0));
  const Shape per_axis = SHAPE(size_of(x->shape.rank), ONE);
  const Strided dense = strided_dense(&x->shape);
  Value *steps = op_div(g, places, op_sizes(g, &per_axis, dense.strides));
  selection->coordinates = op_binary(g, SCALAR_REM, steps, op_sizes(g, &per_axis, x->shape.dims));
  table_put_pointer(&importer_of(l)->selections, selection->coordinates, selection);
  return selection->coordinates;
}

static bool match_mask(Lowering *l, const Value *data, Value *indices, Value *updates, Assignment *assignment) {
  Graph *g = l->g;
  Strided walk;
  const Selection *selection = table_get_pointer(&importer_of(l)->selections, value_view_source(indices, &walk));
  if (!selection || indices->shape.rank != 2) return false;
  const Shape *shape = &selection->mask->shape;
  const Size count = extent(selection->places, 0);
  const Shape addressed = shape_part(&data->shape, 0, (int)min_i64(shape->rank, data->shape.rank));
  const bool transposed =
      size_is(walk.offset, 0) && size_is(walk.strides[0], 1) && (shape->rank == 1 || size_same(walk.strides[1], count));
  if (!transposed || !shape_same(&indices->shape, &SHAPE(count, size_of(shape->rank))) ||
      !shape_same(shape, &addressed))
    return false;
  Value *ones = op_cast(g, flatten_all(g, selection->mask), DTYPE_I64);
  Value *ranks = op_scan(g, ones, (ScanAttributes){.kind = REDUCE_SUM, .exclusive = true});
  assignment->updates = op_reshape(g, op_take(g, updates, ranks, 0), &data->shape);
  assignment->assigned = selection->mask;
  while (assignment->assigned->shape.rank < data->shape.rank)
    assignment->assigned = op_unsqueeze(g, assignment->assigned, assignment->assigned->shape.rank);
  return true;
}

// ---- Slices ----

// The coordinates on one axis of the data: `count` of them from `start`, `step` apart, along one axis of the indices.
typedef struct Run {
  Size start, count;
  int64_t step;
  int listed_axis; // -1 for a single coordinate
} Run;

// One coordinate of every tuple, in a form in which a ramp can be seen.
static Value *coordinate_of(Lowering *l, Value *indices, int axis) {
  const int last = indices->shape.rank - 1;
  const Node *node = indices->node;
  if (node->op == OP_CONCAT && node->as.axis == last && size_is(extent(indices, last), node->input_count)) {
    for (int i = 0; i < node->input_count; ++i)
      if (!size_is(extent(node->inputs[i], last), 1)) return indices;
    return node->inputs[axis];
  }
  Value *coordinate = column(l->g, indices, last, axis);
  HostTensor known;
  return known_constant(l, coordinate, &known) ? constant_of(l->g, &known) : coordinate;
}

static bool find_run(Value *coordinate, Size size, Run *run) {
  Strided ramp;
  if (!size_is(extent(coordinate, -1), 1) || !value_as_ramp(coordinate, &ramp)) return false;
  *run = (Run){ramp.offset, ONE, 1, -1};
  for (int axis = 0; axis < coordinate->shape.rank; ++axis) {
    const Size stride = ramp.strides[axis];
    if (size_is(stride, 0)) continue;
    if (run->listed_axis >= 0 || !size_is_constant(stride) || stride.constant < 0) return false;
    *run = (Run){ramp.offset, extent(coordinate, axis), stride.constant, axis};
  }
  const Size last = size_add(run->start, size_times(size_plus(run->count, -1), run->step));
  if (size_upper_bound(run->start) < 0 && size_upper_bound(last) < 0)
    run->start = size_add(run->start, size);
  else if (size_lower_bound(run->start) < 0 && !size_same(run->start, size_plus(size, -1)))
    return false;
  return true;
}

// Gives the updates the extent of the data on `axis`, and says which positions there the run holds.
static Value *spread_run(Graph *g, Value **updates, int axis, Run run, Size size) {
  const int rank = (*updates)->shape.rank;
  if (size_is(run.start, 0) && run.step == 1 && size_same(run.count, size)) return NULL;
  Value *distance = with_size(g, SCALAR_SUB, op_iota(g, size), run.start), *number = distance, *on_step = NULL;
  if (run.step > 1) {
    number = with_size(g, SCALAR_DIV, distance, size_of(run.step));
    on_step = is_equal(g, times(g, number, (double)run.step), distance);
    *updates = op_take(g, *updates, number, axis);
  } else if (!size_is(run.count, 1)) {
    Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    before[axis] = run.start;
    after[axis] = size_sub(size, size_add(run.start, run.count));
    *updates = op_pad(g, *updates, before, after, op_number(g, (*updates)->type, 0));
  }
  return along_axis(g, both(g, on_step, is_within(g, number, run.count)), axis, rank);
}

enum { WIDEST_WEAVE = 8 };

// The axis on which the runs take every `step`th position from end to end, if they take all of the others; or -1.
static int woven_axis(const Value *data, const Run *runs, int length) {
  int found = -1;
  for (int axis = 0; axis < length; ++axis) {
    const Run *run = &runs[axis];
    if (!size_is_constant(run->start) || run->start.constant >= run->step || run->step > WIDEST_WEAVE ||
        !size_same(size_times(run->count, run->step), extent(data, axis)) || (run->step > 1 && found >= 0))
      return -1;
    if (run->step > 1) found = axis;
  }
  return data->shape.rank < MAX_RANK ? found : -1;
}

// Stacks the updates with the data's other positions. Where a model assigns all of them in turn, as some rotary
// embeddings do, the passes then leave one concatenation.
static Value *weave(Graph *g, Value *data, Value *updates, int axis, Run run) {
  Value *parts[WIDEST_WEAVE];
  for (int i = 0; i < run.step; ++i) {
    Value *strand =
        i == run.start.constant ? updates : op_slice(g, data, axis, size_of(i), run.count, size_of(run.step));
    parts[i] = op_unsqueeze(g, strand, axis + 1);
  }
  return op_reshape(g, op_concat(g, parts, (int)run.step, axis + 1), &data->shape);
}

static bool match_slices(Lowering *l, Value *data, Value *indices, Value *updates, Assignment *assignment) {
  Graph *g = l->g;
  const int listed = indices->shape.rank - 1, length = (int)extent(indices, listed).constant;
  const Strided dense = strided_dense(&updates->shape);
  Run runs[MAX_RANK];
  Shape shape = data->shape;
  Strided walk = {0};
  unsigned used = 0;
  Size fits = ONE;
  for (int axis = 0; axis < length; ++axis) {
    Run *run = &runs[axis];
    if (!find_run(coordinate_of(l, indices, axis), extent(data, axis), run)) return false;
    const Size last = size_add(run->start, size_times(size_plus(run->count, -1), run->step));
    fits = size_min(fits, size_min(size_less(size_of(-1), run->start), size_less(last, extent(data, axis))));
    shape.dims[axis] = run->count;
    if (run->listed_axis < 0) continue;
    if (used >> run->listed_axis & 1) return false;
    used |= 1u << run->listed_axis;
    walk.strides[axis] = dense.strides[run->listed_axis];
  }
  for (int axis = 0; axis < listed; ++axis)
    if (!(used >> axis & 1) && !size_is(extent(indices, axis), 1)) return false;
  fits = size_max(fits, size_equal(shape_count(&indices->shape), size_of(0)));
  if (size_is(fits, 0) || size_is(shape_count(&updates->shape), 0)) return false;
  op_check(g, fits, "the indices go past the end of the data, whose shape is %s", op_spell_shape(g, &data->shape));
  for (int axis = length; axis < shape.rank; ++axis) walk.strides[axis] = dense.strides[listed + axis - length];
  updates = op_view(g, updates, &shape, &walk);
  Value *assigned = NULL;
  const int woven = woven_axis(data, runs, length);
  if (woven >= 0) updates = weave(g, data, updates, woven, runs[woven]);
  for (int axis = 0; woven < 0 && axis < length; ++axis)
    assigned = both(g, assigned, spread_run(g, &updates, axis, runs[axis], extent(data, axis)));
  *assignment =
      (Assignment){assigned ? assigned : op_integer(g, DTYPE_BOOL, 1), op_broadcast(g, updates, &data->shape)};
  return true;
}

bool match_assignment(Lowering *l, Value *data, Value *indices, Value *updates, Assignment *assignment) {
  return match_mask(l, data, indices, updates, assignment) || match_slices(l, data, indices, updates, assignment);
}
