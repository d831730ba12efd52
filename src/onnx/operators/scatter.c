// Operators that place elements by index.
#include <inttypes.h>
#include <string.h>

#include "ir/composites/decoding.h"
#include "onnx/operators/common/assignment.h"

// The row-major place in `extents` of the coordinates, which count from the end if negative. If one is out of range, so
// is the place.
static Value *flat_places(Graph *g, Shape extents, Value *const *coordinates) {
  Value *place = op_integer(g, DTYPE_I64, 0), *inside = NULL;
  for (int axis = 0; axis < extents.rank; ++axis) {
    const Size size = extents.dims[axis];
    Value *given = coordinates[axis];
    Value *index = op_select(g, op_binary_number(g, SCALAR_LT, given, 0), with_size(g, SCALAR_ADD, given, size), given);
    inside = both(g, inside, is_within(g, index, size));
    place = axis ? op_add(g, with_size(g, SCALAR_MUL, place, size), index) : index;
  }
  return inside ? op_select(g, inside, place, op_size(g, shape_count(&extents))) : place;
}

// The quotient rounded down, and what it leaves.
static Value *divide_down(Graph *g, Value *x, Value *divisor, Value **rest) {
  Value *truncated = op_binary(g, SCALAR_REM, x, divisor);
  Value *borrow = op_cast(g, op_binary_number(g, SCALAR_LT, truncated, 0), x->type);
  *rest = op_add(g, truncated, op_mul(g, borrow, divisor));
  return op_sub(g, op_div(g, x, divisor), borrow);
}

// Each term is divided before it is added, so that no sum overflows. The mean of integers is rounded down.
static Value *scatter_mean(Lowering *l, Value *x, Value *indices, Value *updates, int axis) {
  Graph *g = l->g;
  const DType type = dtype_is_float(x->type) ? DTYPE_F64 : x->type == DTYPE_U64 ? DTYPE_U64 : DTYPE_I64;
  Value *counts =
      op_scatter(g, filled(g, type, &x->shape, 1), indices, filled(g, type, &updates->shape, 1), axis, REDUCE_SUM);
  Value *terms[] = {op_cast(g, x, type), op_cast(g, updates, type)}, *rests[2] = {0};
  Value *divisors[] = {counts, op_gather(g, counts, indices, axis)};
  for (int i = 0; i < 2; ++i)
    terms[i] = type == DTYPE_F64 ? op_div(g, terms[i], divisors[i]) : divide_down(g, terms[i], divisors[i], &rests[i]);
  Value *mean = checking_indices(l, op_scatter(g, terms[0], indices, terms[1], axis, REDUCE_SUM), 1, 0);
  if (rests[0]) mean = op_add(g, mean, op_div(g, op_scatter(g, rests[0], indices, rests[1], axis, REDUCE_SUM), counts));
  return op_cast(g, mean, x->type);
}

static Value *scatter_with_reduction(Lowering *l, Value *x, Value *indices, Value *updates, int axis) {
  enum { NONE, ADD, MULTIPLY, MAXIMUM, MINIMUM, MEAN };
  static const Reduction on_numbers[] = {REDUCE_REPLACE, REDUCE_SUM, REDUCE_PRODUCT, REDUCE_MAX, REDUCE_MIN};
  static const Reduction on_bools[] = {REDUCE_REPLACE, REDUCE_MAX, REDUCE_MIN, REDUCE_MAX, REDUCE_MIN};
  Graph *g = l->g;
  const int choice = attribute_choice(l, "reduction", "none|add|mul|max|min|mean");
  if (choice == MEAN) return scatter_mean(l, x, indices, updates, axis);
  const Reduction kind = (x->type == DTYPE_BOOL ? on_bools : on_numbers)[choice];
  return checking_indices(l, op_scatter(g, x, indices, updates, axis, kind), 1, 0);
}

static void lower_scatter_elements(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0), *updates = input_of_rank(l, 2, x->shape.rank);
  Value *indices = expect_shape(g, index_input(l, 1), updates->shape, "the indices");
  const int rank = x->shape.rank, axis = attribute_axis(l, "axis", 0, rank);
  const Shape aligned = shape_with(x->shape, axis, extent(updates, axis));
  if (shape_same(&aligned, &updates->shape)) {
    set_output(l, 0, scatter_with_reduction(l, x, indices, updates, axis));
    return;
  }
  // The updates may cover only a corner of the other axes.
  Value *coordinates[MAX_RANK];
  for (int i = 0; i < rank; ++i) coordinates[i] = i == axis ? indices : op_iota_along(g, extent(updates, i), i, rank);
  Value *places = flatten_all(g, flat_places(g, x->shape, coordinates));
  set_output(
      l, 0, op_reshape(g, scatter_with_reduction(l, flatten_all(g, x), places, flatten_all(g, updates), 0), &x->shape));
}

typedef struct Tuples {
  Value *places;         // into `addressed`, with the shape of the indices but for a last extent of 1
  Shape addressed, rest; // the axes of the data that a tuple names, and those after them
} Tuples;

static Tuples read_tuples(Lowering *l, const Value *x, int first_axis) {
  Graph *g = l->g;
  Value *indices = index_input(l, 1);
  const int last = indices->shape.rank - 1;
  if (last < first_axis) INVALID("the indices have rank %d, and need at least %d", last + 1, first_axis + 1);
  const int64_t length = constant_extent(extent(indices, last), "the length of an index tuple");
  if (length > x->shape.rank - first_axis)
    INVALID("tuples of %" PRId64 " indices address %d axes", length, x->shape.rank - first_axis);
  const int end = first_axis + (int)length;
  Tuples tuples = {indices, shape_part(&x->shape, first_axis, end), shape_part(&x->shape, end, x->shape.rank)};
  Value *coordinates[MAX_RANK];
  for (int i = 0; i < length; ++i) coordinates[i] = column(g, indices, last, i);
  const Shape shape = shape_with(indices->shape, last, ONE);
  if (length != 1) tuples.places = op_broadcast(g, flat_places(g, tuples.addressed, coordinates), &shape);
  return tuples;
}

static void lower_scatter_nd(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const Tuples tuples = read_tuples(l, x, 0);
  const Shape listed = shape_part(&tuples.places->shape, 0, tuples.places->shape.rank - 1);
  const Size count = shape_count(&listed), width = shape_count(&tuples.rest);
  Value *updates = expect_shape(g, input(l, 2), shape_join(listed, tuples.rest), "the updates");
  Assignment assignment;
  if (!strcmp(attribute_string(l, "reduction", "none"), "none") &&
      match_assignment(l, x, input(l, 1), updates, &assignment)) {
    set_output(l, 0, op_select(g, assignment.assigned, assignment.updates, x));
    return;
  }
  Value *y = scatter_with_reduction(l, RESHAPED(g, x, shape_count(&tuples.addressed), width),
                                    RESHAPED(g, tuples.places, count, ONE), RESHAPED(g, updates, count, width), 0);
  set_output(l, 0, op_reshape(g, y, &x->shape));
}

static void lower_gather_nd(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const int64_t shared = attribute_int(l, "batch_dims", 0);
  if (shared < 0 || shared >= x->shape.rank) INVALID("batch_dims is %" PRId64 " for rank %d", shared, x->shape.rank);
  const Tuples tuples = read_tuples(l, x, (int)shared);
  const Shape listed = shape_part(&tuples.places->shape, 0, tuples.places->shape.rank - 1);
  for (int axis = 0; axis < shared; ++axis) op_check_equal(g, extent(x, axis), listed.dims[axis], "the batch extents");
  const Size batch = shape_product(&listed, 0, (int)shared);
  Value *table = RESHAPED(g, x, batch, shape_count(&tuples.addressed), shape_count(&tuples.rest));
  Value *places = RESHAPED(g, tuples.places, batch, shape_product(&listed, (int)shared, listed.rank), ONE);
  const Shape shape = shape_join(listed, tuples.rest);
  set_output(l, 0, op_reshape(g, checking_indices(l, op_gather(g, table, places, 1), 1, 0), &shape));
}

// Each element of the cache looks for its update, so that nothing has to be scattered.
static void lower_tensor_scatter(Lowering *l) {
  Graph *g = l->g;
  Value *cache = input_of_least_rank(l, 0, 2), *update = input_of_rank(l, 1, cache->shape.rank);
  const int rank = cache->shape.rank, axis = attribute_axis(l, "axis", -2, rank);
  if (!axis) INVALID("the axis cannot be the batch's");
  const Size capacity = extent(cache, axis), length = extent(update, axis);
  update = expect_shape(g, update, shape_with(cache->shape, axis, length), "the update");
  op_check(g, size_less(length, size_plus(capacity, 1)), "the update is longer than the cache");
  Value *starts = has_input(l, 2) ? expect_shape(g, index_input(l, 2), SHAPE(extent(cache, 0)), "the write indices")
                                  : op_broadcast(g, op_number(g, DTYPE_I64, 0), &SHAPE(extent(cache, 0)));
  starts = op_cast(g, starts, DTYPE_I64);
  if (attribute_choice(l, "mode", "linear|circular")) {
    Value *source =
        wrap_index(g, op_sub(g, op_iota_along(g, capacity, axis, rank), along_axis(g, starts, 0, rank)), capacity);
    set_output(l, 0, op_select(g, is_within(g, source, length), op_gather(g, update, source, axis), cache));
    return;
  }
  // After a fault nothing is written, since the cache may be state that lies in place.
  Value *checked = has_input(l, 2) ? checked_below(l, starts, size_plus(size_sub(capacity, length), 1), 2, 0) : starts;
  starts = op_select(g, is_equal(g, checked, starts), starts, op_size(g, capacity));
  set_output(l, 0, op_append(g, cache, update, starts, capacity, (AppendAttributes){.axis = axis}));
}

static void lower_one_hot(Lowering *l) {
  Graph *g = l->g;
  Value *indices = op_cast(g, input(l, 0), DTYPE_I64),
        *values = expect_shape(g, input(l, 2), SHAPE(size_of(2)), "the values");
  const int rank = indices->shape.rank + 1, axis = attribute_axis(l, "axis", -1, rank);
  const Size depth =
      value_sizes(l, op_cast(g, scalar_input(l, 1, DTYPE_I64, 0), DTYPE_I64), "the depth", 0, INT32_MAX).items[0];
  indices = op_select(g, op_binary_number(g, SCALAR_LT, indices, 0), with_size(g, SCALAR_ADD, indices, depth), indices);
  Value *hot = is_equal(g, op_unsqueeze(g, indices, axis), op_iota_along(g, depth, axis, rank));
  set_output_as(l, 0, op_select(g, hot, column(g, values, 0, 1), column(g, values, 0, 0)), declared_type(l, 2));
}

// For each element of a matrix, its column less its row.
static Value *diagonal_numbers(Graph *g, const Value *x) {
  return op_sub(g, op_iota_along(g, extent(x, -1), 1, 2), op_iota_along(g, extent(x, -2), 0, 2));
}

static void lower_trilu(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_least_rank(l, 0, 2), *diagonals = diagonal_numbers(g, x), *k = scalar_input(l, 1, DTYPE_I64, 0);
  set_output(
      l, 0, or_else(g, attribute_int(l, "upper", 1) ? is_at_most(g, k, diagonals) : is_at_most(g, diagonals, k), x, 0));
}

static void lower_eye_like(Lowering *l) {
  Value *diagonals = diagonal_numbers(l->g, input_of_rank(l, 0, 2));
  Value *ones = is_equal(l->g, diagonals, op_integer(l->g, DTYPE_I64, attribute_int(l, "k", 0)));
  const DType type = attribute_dtype(l, "dtype", declared_type(l, 0));
  set_output_as(l, 0, op_cast(l->g, ones, dtype_info(type)->widened), type);
}

static void lower_reverse_sequence(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_least_rank(l, 0, 2);
  const int rank = x->shape.rank, batch_axis = attribute_axis(l, "batch_axis", 1, 2),
            time_axis = attribute_axis(l, "time_axis", 0, 2);
  if (batch_axis == time_axis) INVALID("batch_axis and time_axis are the same");
  Value *lengths = expect_shape(g, index_input(l, 1), SHAPE(extent(x, batch_axis)), "the lengths");
  lengths = along_axis(g, lengths, batch_axis, rank);
  Value *time = op_iota_along(g, extent(x, time_axis), time_axis, rank);
  Value *source = op_select(g, is_less(g, time, lengths), plus(g, op_sub(g, lengths, time), -1), time);
  set_output(l, 0, op_gather(g, x, source, time_axis));
}

static void lower_center_crop_pad(Lowering *l) {
  Value *x = input(l, 0);
  const IntList axes = attribute_ints(l, "axes");
  axis_mask(axes, x->shape.rank);
  const SizeList sizes = input_sizes(l, 1, "an extent", 0, MOST_EXTENT);
  const int count = axes.count ? axes.count : x->shape.rank;
  if (sizes.count != count) INVALID("there are %d extents for %d axes", sizes.count, count);
  Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
  for (int i = 0; i < count; ++i) {
    const int axis = axes.count ? normalize_axis(axes.items[i], x->shape.rank) : i;
    const Size growth = size_sub(sizes.items[i], extent(x, axis));
    // An odd element is added, or cut, at the far end.
    before[axis] = size_div(size_add(growth, size_less(growth, size_of(0))), size_of(2));
    after[axis] = size_sub(growth, before[axis]);
  }
  set_output(l, 0, op_pad(l->g, x, before, after, op_number(l->g, x->type, 0)));
}

#define IN_ORDER "Updates to one place apply in order."

const Operator scatter_operators[] = {
    {"CenterCropPad", 18, .lower = lower_center_crop_pad},
    {"EyeLike", 9, .lower = lower_eye_like},
    {"GatherND", 11, .lower = lower_gather_nd},
    {"OneHot", 9, .lower = lower_one_hot},
    {"ReverseSequence", 10, .lower = lower_reverse_sequence},
    {"Scatter", 9, .lower = lower_scatter_elements, .note = IN_ORDER},
    {"ScatterElements", 11, .lower = lower_scatter_elements, .note = IN_ORDER},
    {"ScatterND", 11, .lower = lower_scatter_nd, .note = IN_ORDER},
    {"TensorScatter", 24, .lower = lower_tensor_scatter, .flags = TAKES_STORAGE_TYPES},
    {"Trilu", 14, .lower = lower_trilu},
    {"Trilu", 1, .lower = lower_trilu, .domain = "com.microsoft"},
    {0},
};
