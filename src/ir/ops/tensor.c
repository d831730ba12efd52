#include <inttypes.h>

#include "ir/ops.h"

static void require_type(const Value *x, bool acceptable, const char *role) {
  if (!acceptable) fail(FERRULE_INVALID_MODEL, "%s cannot be %s", role, dtype_name(x->type));
}

static void require_number(const Value *x, const char *role) {
  require_type(x, !dtype_is_storage_only(x->type) && x->type != DTYPE_BOOL, role);
}

static void require_rank(const Value *x, int rank, const char *role) {
  if (x->shape.rank != rank) fail(FERRULE_INVALID_MODEL, "%s has rank %d, not %d", role, x->shape.rank, rank);
}

static void require_not_negative(Graph *g, Size extent) {
  if (!size_proves_le(size_of(0), extent))
    op_check(g, size_less(size_of(-1), extent), "the result would have a negative extent");
}

// Returns x with that shape, and adds a run-time check that its own shape is equal.
static Value *conform(Graph *g, Value *x, const Shape *shape, const char *what) {
  require_rank(x, shape->rank, "an operand");
  for (int axis = 0; axis < shape->rank; ++axis) op_check_equal(g, x->shape.dims[axis], shape->dims[axis], what);
  const Strided dense = strided_dense(shape);
  return op_view(g, x, shape, &dense);
}

static Shape with_extent(Shape shape, int axis, Size extent) {
  shape.dims[axis] = extent;
  return shape;
}

Value *op_pad(Graph *g, Value *x, const Size *before, const Size *after, Value *fill) {
  op_require_same_type(x, fill);
  Shape shape = x->shape;
  PadAttributes pad = {0};
  bool changes = false;
  for (int axis = 0; axis < shape.rank; ++axis) {
    pad.before[axis] = before[axis];
    shape.dims[axis] = size_add(shape.dims[axis], size_add(before[axis], after[axis]));
    require_not_negative(g, shape.dims[axis]);
    changes |= !size_is(before[axis], 0) || !size_is(after[axis], 0);
  }
  if (!changes) return op_capture(g, x);
  Value *result = op_node(g, OP_PAD, (Value *[]){x, op_reshape(g, fill, &(Shape){0})}, 2, x->type, &shape);
  result->node->as.pad = pad;
  return result;
}

Value *op_concat(Graph *g, Value *const *parts, int count, int axis) {
  if (count < 1) fail(FERRULE_INVALID_MODEL, "there is nothing to join");
  op_require_axis(parts[0], axis);
  Value **kept = arena_new(g->module->arena, Value *, count);
  int kept_count = 0;
  Shape shape = with_extent(parts[0]->shape, axis, size_of(0));
  for (int i = 0; i < count; ++i) {
    op_require_same_type(parts[0], parts[i]);
    require_rank(parts[i], shape.rank, "a part");
    const Size extent = parts[i]->shape.dims[axis];
    const Shape expected = with_extent(shape, axis, extent);
    Value *part = conform(g, parts[i], &expected, "the parts' other extents");
    if (!size_is(extent, 0)) kept[kept_count++] = part;
    shape.dims[axis] = size_add(shape.dims[axis], extent);
  }
  if (kept_count < 2) return op_capture(g, kept_count ? kept[0] : parts[0]);
  Value *result = op_node(g, OP_CONCAT, kept, kept_count, parts[0]->type, &shape);
  result->node->as.axis = axis;
  return result;
}

static Value *reduce_node(Graph *g, Value *x, ReduceAttributes reduce, DType type) {
  require_type(x, !dtype_is_storage_only(x->type) && (x->type != DTYPE_BOOL || reduce.kind > REDUCE_PRODUCT),
               "the input");
  Shape shape = x->shape;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (reduce.axes >> axis & 1) shape.dims[axis] = size_of(1);
  Value *result = op_node(g, OP_REDUCE, &x, 1, type, &shape);
  result->node->as.reduce = reduce;
  return result;
}

Value *op_reduce(Graph *g, Value *x, Reduction kind, unsigned axes) {
  ensure(kind <= REDUCE_MAX && !(axes >> x->shape.rank));
  for (int axis = 0; axis < x->shape.rank; ++axis)
    if (size_is(x->shape.dims[axis], 1)) axes &= ~(1u << axis);
  return axes ? reduce_node(g, x, (ReduceAttributes){kind, axes, false}, x->type) : op_capture(g, x);
}

Value *op_arg_reduce(Graph *g, Value *x, Reduction kind, int axis, bool last) {
  ensure(kind == REDUCE_ARGMIN || kind == REDUCE_ARGMAX);
  op_require_axis(x, axis);
  return reduce_node(g, x, (ReduceAttributes){kind, 1u << axis, last}, DTYPE_I64);
}

Value *op_scan(Graph *g, Value *x, ScanAttributes scan) {
  ensure(scan.kind == REDUCE_SUM || scan.kind == REDUCE_PRODUCT);
  op_require_axis(x, scan.axis);
  require_number(x, "the input");
  Value *result = op_node(g, OP_SCAN, &x, 1, x->type, &x->shape);
  result->node->as.scan = scan;
  return result;
}

static Shape windowed_shape(Graph *g, const Value *x, Size channels, const Window *window, const Size *extents) {
  ensure(window->rank >= 1 && window->rank <= MAX_SPATIAL);
  Shape shape = SHAPE(x->shape.dims[0], channels);
  for (int axis = 0; axis < window->rank; ++axis) {
    if (window->taps[axis] < 1 || window->stride[axis] < 1 || window->dilation[axis] < 1)
      fail(FERRULE_INVALID_MODEL, "a window's extents, strides and dilations must be positive");
    require_not_negative(g, extents[axis]);
    shape_append(&shape, extents[axis]);
  }
  return shape;
}

Value *op_window(Graph *g, Value *x, const PoolAttributes *pool, const Size *extents) {
  ensure(pool->kind == REDUCE_SUM || pool->kind == REDUCE_MAX);
  require_number(x, "the input");
  require_rank(x, pool->window.rank + 2, "the input");
  const Shape shape = windowed_shape(g, x, x->shape.dims[1], &pool->window, extents);
  Value *result = op_node(g, OP_WINDOW, &x, 1, x->type, &shape);
  result->node->as.pool = *pool;
  return result;
}

Value *op_conv(Graph *g, Value *x, Value *w, const ConvAttributes *conv, const Size *extents) {
  require_number(x, "the input");
  op_require_same_type(x, w);
  require_rank(x, conv->window.rank + 2, "the input");
  require_rank(w, conv->window.rank + 2, "the filter");
  if (conv->groups < 1) fail(FERRULE_INVALID_MODEL, "the number of groups is %" PRId64, conv->groups);
  op_check(g, size_equal(size_mod(w->shape.dims[0], size_of(conv->groups)), size_of(0)),
           "%" PRId64 " groups do not divide the filter's first extent", conv->groups);
  Shape filter = w->shape;
  for (int axis = 0; axis < conv->window.rank; ++axis) filter.dims[axis + 2] = size_of(conv->window.taps[axis]);
  w = conform(g, w, &filter, "the filter's extents and the window's");
  const Size grouped = size_times(filter.dims[1], conv->groups);
  const Shape image = with_extent(x->shape, 1, conv->transposed ? filter.dims[0] : grouped);
  x = conform(g, x, &image, "the input's channels and the filter's");
  const Shape shape = windowed_shape(g, x, conv->transposed ? grouped : filter.dims[0], &conv->window, extents);
  Value *result = op_node(g, OP_CONV, (Value *[]){x, w}, 2, x->type, &shape);
  result->node->as.conv = *conv;
  return result;
}

static Shape matrices(Shape batch, Size rows, Size columns) {
  shape_append(&batch, rows);
  shape_append(&batch, columns);
  return batch;
}

Value *op_matmul(Graph *g, Value *a, Value *b) {
  require_number(a, "a factor");
  op_require_same_type(a, b);
  if (a->shape.rank < 2 || b->shape.rank < 2) fail(FERRULE_INVALID_MODEL, "a factor has fewer than 2 axes");
  Shape a_batch = a->shape, b_batch = b->shape;
  a_batch.rank -= 2;
  b_batch.rank -= 2;
  const Size m = a->shape.dims[a_batch.rank], n = b->shape.dims[b_batch.rank + 1];
  const Size k =
      op_check_equal(g, a->shape.dims[a_batch.rank + 1], b->shape.dims[b_batch.rank], "the factors' inner extents");
  const Shape batch = op_broadcast_shape(g, &a_batch, &b_batch), shape = matrices(batch, m, n);
  const Shape own[] = {matrices(a_batch, m, k), matrices(b_batch, k, n)},
              full[] = {matrices(batch, m, k), matrices(batch, k, n)};
  Value *factors[] = {a, b};
  for (int i = 0; i < 2; ++i) {
    const Strided dense = strided_dense(&own[i]);
    factors[i] = op_broadcast(g, op_view(g, factors[i], &own[i], &dense), &full[i]);
  }
  return op_node(g, OP_MATMUL, factors, 2, a->type, &shape);
}

static void require_indices(const Value *x, const Value *indices, int axis) {
  op_require_axis(x, axis);
  require_type(indices, indices->type == DTYPE_I32 || indices->type == DTYPE_I64, "the indices");
}

Value *op_gather(Graph *g, Value *x, Value *indices, int axis) {
  require_indices(x, indices, axis);
  require_rank(indices, x->shape.rank, "the index tensor");
  const Shape others = with_extent(x->shape, axis, size_of(1)), shape = op_broadcast_shape(g, &others, &indices->shape);
  const Shape table = with_extent(shape, axis, x->shape.dims[axis]);
  x = op_broadcast(g, x, &table);
  indices = op_broadcast(g, indices, &shape);
  Value *result = op_node(g, OP_GATHER, (Value *[]){x, indices}, 2, x->type, &shape);
  result->node->as.axis = axis;
  return result;
}

Value *op_take(Graph *g, Value *x, Value *indices, int axis) {
  require_indices(x, indices, axis);
  if (!indices->shape.rank) return op_squeeze(g, op_take(g, x, op_unsqueeze(g, indices, 0), axis), axis);
  // The indices' last axis takes the place of `axis`. x is broadcast along their others.
  Shape table = {0}, spread = {0};
  for (int i = 0; i < x->shape.rank; ++i) {
    for (int j = 0; i == axis && j < indices->shape.rank - 1; ++j) {
      shape_append(&table, size_of(1));
      shape_append(&spread, indices->shape.dims[j]);
    }
    shape_append(&table, x->shape.dims[i]);
    shape_append(&spread, i == axis ? indices->shape.dims[indices->shape.rank - 1] : size_of(1));
  }
  x = op_reshape(g, x, &table);
  return op_gather(g, x, op_reshape(g, indices, &spread), axis + indices->shape.rank - 1);
}

Value *op_scatter(Graph *g, Value *x, Value *indices, Value *updates, int axis, Reduction kind) {
  ensure(kind <= REDUCE_MAX || kind == REDUCE_REPLACE);
  require_indices(x, indices, axis);
  op_require_same_type(x, updates);
  require_rank(updates, x->shape.rank, "the update tensor");
  if (kind <= REDUCE_PRODUCT) require_number(x, "the data");
  require_type(x, kind == REDUCE_REPLACE || !dtype_is_storage_only(x->type), "the data");
  const Shape shape = with_extent(x->shape, axis, updates->shape.dims[axis]);
  updates = conform(g, updates, &shape, "the other extents of the data and of the updates");
  Value *result =
      op_node(g, OP_SCATTER, (Value *[]){x, op_broadcast(g, indices, &shape), updates}, 3, x->type, &x->shape);
  result->node->as.scatter = (ScatterAttributes){kind, axis};
  return result;
}

Value *op_best(Graph *g, Value *x, int axis, bool descending, Size count) {
  op_require_axis(x, axis);
  require_type(x, !dtype_is_storage_only(x->type), "the keys");
  Shape shape = x->shape;
  shape.dims[axis] = count;
  Value *result = op_node(g, OP_SORT, &x, 1, DTYPE_I64, &shape);
  result->node->as.sort = (SortAttributes){axis, descending};
  return result;
}

Value *op_sort(Graph *g, Value *x, int axis, bool descending) {
  op_require_axis(x, axis);
  return op_best(g, x, axis, descending, x->shape.dims[axis]);
}

Value *op_compact(Graph *g, Value *mask) {
  require_type(mask, mask->type == DTYPE_BOOL, "the mask");
  require_rank(mask, 1, "the mask");
  const Symbol *count =
      symbol_create(g->module->sizes, "count", 0, max_i64(size_upper_bound(mask->shape.dims[0]), 1), true);
  Value *result = op_node(g, OP_COMPACT, &mask, 1, DTYPE_I64, &SHAPE(size_of_atom(count)));
  vec_push(g->module->arena, &result->node->binds, count);
  return result;
}

Value *op_suppress(Graph *g, Value *boxes, Value *eligible, Value *threshold, SuppressAttributes suppress) {
  require_type(boxes, boxes->type == DTYPE_F32, "the boxes");
  require_type(eligible, eligible->type == DTYPE_BOOL, "the mask");
  op_require_same_type(boxes, threshold);
  require_rank(eligible, 2, "the mask");
  const Shape shape = eligible->shape;
  boxes = conform(g, boxes, &SHAPE(shape.dims[0], shape.dims[1], size_of(overlap_fields(suppress.measure))),
                  "the extents of the boxes and of the scores");
  Value *result = op_node(g, OP_SUPPRESS, (Value *[]){boxes, eligible, op_reshape(g, threshold, &(Shape){0})}, 3,
                          DTYPE_BOOL, &shape);
  result->node->as.suppress = suppress;
  return result;
}

static void require_real(const Value *x, const char *role) {
  require_type(x, x->type == DTYPE_F32 || x->type == DTYPE_F64, role);
}

Value *op_softmax(Graph *g, Value *x, int axis) {
  op_require_axis(x, axis);
  require_real(x, "the input");
  Value *result = op_node(g, OP_SOFTMAX, &x, 1, x->type, &x->shape);
  result->node->as.axis = axis;
  return result;
}

static Value *scaling_node(Graph *g, Op op, Value *x, Value *scale, Value *zero_point, DType type) {
  require_type(scale, scale->type == DTYPE_F32, "the scale");
  scale = op_broadcast(g, scale, &x->shape);
  zero_point = op_broadcast(g, zero_point, &x->shape);
  return op_node(g, op, (Value *[]){x, scale, zero_point}, 3, type, &x->shape);
}

Value *op_quantize(Graph *g, Value *x, Value *scale, Value *zero_point, bool saturate) {
  require_type(x, x->type == DTYPE_F32, "the input");
  Value *result = scaling_node(g, OP_QUANTIZE, x, scale, zero_point, zero_point->type);
  result->node->as.saturate = saturate || !dtype_is_float(result->type);
  return result;
}

Value *op_dequantize(Graph *g, Value *q, Value *scale, Value *zero_point) {
  op_require_same_type(q, zero_point);
  return scaling_node(g, OP_DEQUANTIZE, q, scale, zero_point, DTYPE_F32);
}
