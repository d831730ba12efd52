// Operators that rearrange all of a tensor's elements.
#include <inttypes.h>

#include "onnx/import/importer.h"

static void lower_identity(Lowering *l) { set_output_datum(l, 0, *input_datum(l, 0)); }

// The target of a Reshape, if it is clear which of its entries are 0 and -1.
static bool resolve_plainly(const Shape *from, SizeList entries, bool zero_copies, Shape *shape) {
  int inferred = -1, doubtful = 0;
  *shape = (Shape){0};
  for (int axis = 0; axis < entries.count; ++axis) {
    Size extent = entries.items[axis];
    if (size_is_constant(extent) && (extent.constant < -1 || (extent.constant == -1 && inferred >= 0)))
      fail(FERRULE_INVALID_MODEL, "the shape may have one -1, and no other negative entry");
    if (size_is(extent, -1)) {
      inferred = axis;
      extent = size_of(1);
    } else if (size_is(extent, 0) && zero_copies) {
      if (axis >= from->rank) fail(FERRULE_INVALID_MODEL, "the shape copies axis %d, which the input lacks", axis);
      extent = from->dims[axis];
    } else if (!size_proves_le(size_of(0), extent)) {
      return false;
    } else if (zero_copies && axis < from->rank && !size_same(extent, from->dims[axis])) {
      doubtful += !size_proves_le(size_of(1), extent);
    }
    shape_append(shape, extent);
  }
  const Size count = shape_count(from), others = shape_count(shape);
  if (inferred < 0) {
    // If one entry alone may be 0 and it fits as it stands, copying another extent there could only fail.
    int may_be_empty = 0;
    for (int axis = 0; axis < shape->rank; ++axis) may_be_empty += !size_proves_le(size_of(1), shape->dims[axis]);
    return !doubtful || (may_be_empty == 1 && size_same(count, others));
  }
  if (size_is(others, 0)) fail(FERRULE_INVALID_MODEL, "the shape has both -1 and an extent of 0");
  if (!size_divides(count, others, &shape->dims[inferred]))
    shape->dims[inferred] = size_div(count, size_max(others, size_of(1)));
  return !doubtful;
}

// The same, worked out by the graph.
static Shape resolve_at_run_time(Lowering *l, const Shape *from, Value *entries, bool zero_copies) {
  Graph *g = l->g;
  const int64_t rank = constant_extent(shape_count(&entries->shape), "the length of the shape");
  if (rank > MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has more than %d axes", MAX_RANK);
  Size copied[MAX_RANK] = {0};
  for (int axis = 0; axis < from->rank && zero_copies; ++axis) copied[axis] = from->dims[axis];
  Value *zero = op_binary_number(g, SCALAR_EQ, entries, 0), *inferred = op_binary_number(g, SCALAR_EQ, entries, -1);
  entries = op_select(g, zero, op_sizes(g, &entries->shape, copied), entries);
  Value *others = op_binary_number(g, SCALAR_MAX, op_reduce(g, op_unary(g, SCALAR_ABS, entries), REDUCE_PRODUCT, 1), 1);
  const Size count = shape_count(from);
  entries = op_select(g, inferred, op_div(g, op_size(g, count), others), entries);
  const bool never_empty = size_lower_bound(count) > 0;
  const int64_t most = never_empty ? min_i64(size_upper_bound(count), MOST_EXTENT) : MOST_EXTENT;
  const SizeList extents = value_sizes(l, entries, "an extent", never_empty, most);
  Shape shape = {0};
  for (int axis = 0; axis < extents.count; ++axis) shape_append(&shape, extents.items[axis]);
  return shape;
}

static void lower_reshape(Lowering *l) {
  Value *x = input(l, 0), *entries = flatten_all(l->g, input(l, 1));
  if (entries->type != DTYPE_I64) fail(FERRULE_INVALID_MODEL, "the shape is %s, not int64", dtype_name(entries->type));
  const bool zero_copies = !attribute_int(l, "allowzero", 0);
  SizeList known;
  Shape shape;
  if (!known_sizes(l, entries, &known) || !resolve_plainly(&x->shape, known, zero_copies, &shape))
    shape = resolve_at_run_time(l, &x->shape, entries, zero_copies);
  set_output(l, 0, op_reshape(l->g, x, &shape));
}

static void lower_flatten(Lowering *l) {
  Value *x = input(l, 0);
  const int rank = x->shape.rank;
  const int64_t given = attribute_int(l, "axis", 1);
  const int axis = given == rank ? rank : normalize_axis(given, rank);
  set_output(l, 0,
             op_reshape(l->g, x, &SHAPE(shape_product(&x->shape, 0, axis), shape_product(&x->shape, axis, rank))));
}

static IntList listed_axes(Lowering *l) {
  return l->opset < 13 ? attribute_ints(l, "axes") : has_input(l, 1) ? fixed_ints(l, 1) : (IntList){0};
}

// An extent that varies decides the rank here. If that reaches an output, the extent is taken not to be 1, unless the
// model declares the lower rank and is tuned for it.
static bool is_squeezed(Lowering *l, Size extent, int axis) {
  const Fork fork = {l->state->node, size_equal(extent, size_of(1)), NULL};
  const Decision *decision = require_decision(l, fork);
  if (decision->settled) return decision->holds;
  const bool holds = decision->declared && decision->holds && holds_when_tuned(l->g->module, fork.size);
  settle_fork(l->state->scope, fork, holds,
              arena_printf(l->arena,
                           "axis %d has %s, which would change the rank of an output: give Squeeze its axes, or build "
                           "for this shape alone",
                           axis, holds ? "an extent other than 1" : "extent 1"));
  return holds;
}

static unsigned axes_of_extent_1(Lowering *l, const Shape *shape) {
  unsigned axes = 0;
  for (int axis = 0; axis < shape->rank; ++axis) axes |= (unsigned)is_squeezed(l, shape->dims[axis], axis) << axis;
  return axes;
}

static void lower_squeeze(Lowering *l) {
  Value *x = input(l, 0);
  const IntList axes = listed_axes(l);
  set_output(l, 0, drop_axes(l->g, x, axes.count ? axis_mask(axes, x->shape.rank) : axes_of_extent_1(l, &x->shape)));
}

static void lower_unsqueeze(Lowering *l) {
  Value *x = input(l, 0);
  if (l->opset < 13 ? !has_attribute(l, "axes") : !has_input(l, 1)) fail(FERRULE_INVALID_MODEL, "the axes are missing");
  const IntList axes = listed_axes(l);
  const int rank = x->shape.rank + axes.count;
  const unsigned added = axis_mask(axes, rank);
  Shape shape = {0};
  for (int axis = 0, own = 0; axis < rank; ++axis)
    shape_append(&shape, added >> axis & 1 ? size_of(1) : x->shape.dims[own++]);
  set_output(l, 0, op_reshape(l->g, x, &shape));
}

static void lower_transpose(Lowering *l) {
  Value *x = input(l, 0);
  const int rank = x->shape.rank;
  const IntList given = attribute_ints(l, "perm");
  if (given.count && given.count != rank)
    fail(FERRULE_INVALID_MODEL, "the permutation has %d axes, but the input has %d", given.count, rank);
  int order[MAX_RANK];
  for (int axis = 0; axis < rank; ++axis)
    order[axis] = given.count ? normalize_axis(given.items[axis], rank) : rank - 1 - axis;
  set_output(l, 0, op_permute(l->g, x, order));
}

static void lower_expand(Lowering *l) {
  Value *x = input(l, 0);
  const SizeList extents = input_sizes(l, 1, "an extent", 0, MOST_EXTENT);
  Shape wanted = {0};
  for (int axis = 0; axis < extents.count; ++axis) shape_append(&wanted, extents.items[axis]);
  const Shape shape = op_broadcast_shape(l->g, &x->shape, &wanted);
  op_broadcast(l->g, filled(l->g, DTYPE_BOOL, &wanted, 0), &shape); // for its checks
  set_output(l, 0, op_broadcast(l->g, x, &shape));
}

static void lower_tile(Lowering *l) {
  Value *x = input(l, 0);
  const SizeList repeats = input_sizes(l, 1, "a repeat count", 0, MOST_EXTENT);
  if (repeats.count != x->shape.rank)
    fail(FERRULE_INVALID_MODEL, "there are %d repeat counts for %d axes", repeats.count, x->shape.rank);
  const Strided dense = strided_dense(&x->shape);
  Shape spread = {0}, shape = {0};
  Strided walk = {0};
  for (int axis = 0; axis < repeats.count; ++axis) {
    const Size extent = x->shape.dims[axis];
    if (!size_is(repeats.items[axis], 1)) shape_append(&spread, repeats.items[axis]);
    if (!size_is(extent, 1)) {
      shape_append(&spread, extent);
      walk.strides[spread.rank - 1] = dense.strides[axis];
    }
    shape_append(&shape, size_mul(repeats.items[axis], extent));
  }
  set_output(l, 0, op_reshape(l->g, op_view(l->g, x, &spread, &walk), &shape));
}

static Size block_size(Lowering *l) {
  const int64_t block = required_int(l, "blocksize");
  if (block < 1 || block > INT32_MAX) fail(FERRULE_INVALID_MODEL, "the block size is %" PRId64, block);
  return size_of(block);
}

static void lower_depth_to_space(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_rank(l, 0, 4);
  const Size *dims = x->shape.dims, block = block_size(l), depth = size_div(dims[1], size_mul(block, block));
  if (attribute_choice(l, "mode", "DCR|CRD"))
    x = op_permute(g, op_reshape(g, x, &SHAPE(dims[0], depth, block, block, dims[2], dims[3])),
                   (int[]){0, 1, 4, 2, 5, 3});
  else
    x = op_permute(g, op_reshape(g, x, &SHAPE(dims[0], block, block, depth, dims[2], dims[3])),
                   (int[]){0, 3, 4, 1, 5, 2});
  set_output(l, 0, op_reshape(g, x, &SHAPE(dims[0], depth, size_mul(dims[2], block), size_mul(dims[3], block))));
}

static void lower_space_to_depth(Lowering *l) {
  static const int orders[2][6] = {{0, 3, 5, 1, 2, 4}, {0, 1, 3, 5, 2, 4}};
  Graph *g = l->g;
  Value *x = input_of_rank(l, 0, 4);
  const Size *dims = x->shape.dims, block = block_size(l);
  const Size rows = size_div(dims[2], block), columns = size_div(dims[3], block);
  x = op_reshape(g, x, &SHAPE(dims[0], dims[1], rows, block, columns, block));
  x = op_permute(g, x, orders[attribute_choice(l, "mode", "DCR|CRD")]);
  set_output(l, 0, op_reshape(g, x, &SHAPE(dims[0], size_mul(dims[1], size_mul(block, block)), rows, columns)));
}

#define MOVES(name, opset, lowering, remark)                                                                           \
  { name, opset, .lower = (lowering), .flags = TAKES_STORAGE_TYPES, .note = (remark) }

const Operator shape_operators[] = {
    MOVES("DepthToSpace", 1, lower_depth_to_space, NULL),
    MOVES("Expand", 8, lower_expand, NULL),
    MOVES("Flatten", 1, lower_flatten, NULL),
    MOVES("Identity", 1, lower_identity, NULL),
    MOVES("Reshape", 5, lower_reshape, NULL),
    MOVES("SpaceToDepth", 1, lower_space_to_depth, NULL),
    MOVES("Squeeze", 1, lower_squeeze,
          "The axes are fixed at build time. Without them, shapes may decide any rank but that of a model's output."),
    MOVES("Tile", 6, lower_tile, NULL),
    MOVES("Transpose", 1, lower_transpose, NULL),
    MOVES("Unsqueeze", 1, lower_unsqueeze, "The axes are fixed at build time."),
    {0},
};
