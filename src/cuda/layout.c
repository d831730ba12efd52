#include "cuda/layout.h"

#include <math.h>

enum { VECTOR_BYTES = 16 };

// ---- Orders of axes ----

Axes axes_in_order(int rank) {
  Axes axes = {.count = rank};
  for (int i = 0; i < rank; ++i) axes.at[i] = i;
  return axes;
}

Axes axes_by_stride(int rank, const double *strides) {
  int sorted[MAX_RANK] = {0}, count = 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (strides[axis] == 0) continue;
    int place = count++;
    for (; place && fabs(strides[sorted[place - 1]]) < fabs(strides[axis]); --place) sorted[place] = sorted[place - 1];
    sorted[place] = axis;
  }
  Axes axes = {.count = rank};
  for (int axis = 0, next = 0; axis < rank; ++axis) axes.at[axis] = strides[axis] == 0 ? axis : sorted[next++];
  return axes;
}

Axes axes_of_placement(Backend *backend, const Placement *at, const Shape *shape) {
  double strides[MAX_RANK] = {0};
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1)) strides[axis] = (double)backend_typical(backend, at->walk.strides[axis]);
  return axes_by_stride(shape->rank, strides);
}

Axes axes_select(const Axes *axes, unsigned mask, const Shape *shape) {
  Axes selected = {0};
  for (int i = 0; i < axes->count; ++i)
    if (mask >> axes->at[i] & 1 && !size_is(shape->dims[axes->at[i]], 1)) selected.at[selected.count++] = axes->at[i];
  return selected;
}

Size axes_product(const Axes *axes, const Shape *shape) {
  Size product = size_of(1);
  for (int i = 0; i < axes->count; ++i) product = size_mul(product, shape->dims[axes->at[i]]);
  return product;
}

// ---- Layouts ----

Layout layout_of_demand(const Demand *demand, DType type, int rank) {
  Layout layout = layout_dense(demand->type ? demand->type : type, rank);
  if (!demand->vector_rows) return layout;
  layout.padded = true;
  const unsigned inner = 1u << demand->inner_axis;
  unsigned placed = inner;
  int count = 0;
  for (int axis = 0; axis < rank; ++axis) {
    const unsigned together = (demand->merged_axes >> axis & 1 ? demand->merged_axes : 1u << axis) & ~placed;
    for (int other = axis; other < rank; ++other)
      if (together >> other & 1) layout.order.at[count++] = other;
    placed |= together;
  }
  layout.order.at[count] = demand->inner_axis;
  return layout;
}

Layout layout_before_view(Backend *backend, const Node *view, Layout layout) {
  const Shape *shape = &view->outputs[0]->shape, *source = &view->inputs[0]->shape;
  const Strided dense = strided_dense(source);
  double strides[MAX_RANK] = {0}, physical = 1;
  for (int i = shape->rank - 1; i >= 0; --i) {
    const int axis = layout.order.at[i];
    if (size_is(shape->dims[axis], 1)) continue;
    const double step = (double)backend_typical(backend, view->as.view.strides[axis]);
    const double extent = (double)backend_typical(backend, shape->dims[axis]);
    // The axes of the source that this one runs along.
    for (int inner = 0; inner < source->rank && step > 0; ++inner) {
      const double pace = (double)backend_typical(backend, dense.strides[inner]);
      const bool runs_along =
          size_same(view->as.view.strides[axis], dense.strides[inner]) || (pace > step && pace < step * extent);
      if (runs_along && !size_is(source->dims[inner], 1)) strides[inner] = physical * pace / step;
    }
    physical *= fmax(extent, 2);
  }
  layout.order = axes_by_stride(source->rank, strides);
  // Padding goes after the last axis, which therefore is not one of extent 1.
  for (int i = source->rank - 1, last = i; i >= 0; --i) {
    const int axis = layout.order.at[i];
    if (size_is(source->dims[axis], 1)) continue;
    layout.order.at[i] = layout.order.at[last];
    layout.order.at[last] = axis;
    break;
  }
  return layout;
}

static Size round_size_up(Size size, int64_t multiple) {
  return size_times(size_ceil_div(size, size_of(multiple)), multiple);
}

Placement layout_place(const Layout *layout, const Shape *shape, Size *bytes) {
  const int element_bytes = dtype_bytes(layout->type);
  Placement at = {.buffer = -1, .type = layout->type};
  Size stride = size_of(1);
  for (int i = shape->rank - 1; i >= 0; --i) {
    const int axis = layout->order.at[i];
    at.walk.strides[axis] = stride;
    stride = size_mul(stride, shape->dims[axis]);
    if (layout->padded && i == shape->rank - 1) stride = round_size_up(stride, VECTOR_BYTES / element_bytes);
  }
  *bytes = size_times(stride, element_bytes);
  return at;
}

// ---- Placements ----

bool placement_through_views(const Value *value, const Value *source, const Placement *at, Placement *result) {
  if (value == source) {
    *result = *at;
    return true;
  }
  const Value *viewed = value->node->inputs[0];
  return placement_through_views(viewed, source, at, result) &&
         strided_compose(&value->node->as.view, &value->shape, &result->walk, &viewed->shape, &result->walk);
}

static bool can_exceed_one(Size extent) { return size_upper_bound(extent) > 1; }

static bool axes_merge(const Strided *walk, const Shape *shape, unsigned axes) {
  for (int axis = shape->rank - 1, inner = -1; axis >= 0; --axis) {
    if (!(axes >> axis & 1) || size_is(shape->dims[axis], 1)) continue;
    if (inner >= 0 && !size_same(walk->strides[axis], size_mul(walk->strides[inner], shape->dims[inner]))) return false;
    inner = axis;
  }
  return true;
}

bool placement_meets(const Placement *at, const Shape *shape, const Demand *demand, Size bytes) {
  if (demand->type && demand->type != at->type) return false;
  if (!demand->vector_rows) return true;
  const Size vector = size_of(VECTOR_BYTES / dtype_bytes(at->type)), row = shape->dims[demand->inner_axis];
  if (!size_divides(at->walk.offset, vector, NULL)) return false;
  if (can_exceed_one(row) && !size_is(at->walk.strides[demand->inner_axis], 1)) return false;
  if (!size_divides(row, vector, NULL) && !size_divides(bytes, size_of(VECTOR_BYTES), NULL)) return false;
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Size stride = at->walk.strides[axis];
    if (axis == demand->inner_axis || !can_exceed_one(shape->dims[axis])) continue;
    // A stride that divides the buffer's size is 0 only when there is nothing to read.
    const int64_t least = size_lower_bound(stride);
    const bool positive = least > 0 || (least == 0 && (demand->may_repeat || size_divides(bytes, stride, NULL)));
    if (!positive || !size_divides(stride, vector, NULL)) return false;
  }
  return axes_merge(&at->walk, shape, demand->merged_axes);
}

void placement_tidy(Placement *at, const Shape *shape, const Demand *demand) {
  if (!demand->vector_rows) return;
  Size *strides = at->walk.strides;
  const int64_t vector = VECTOR_BYTES / dtype_bytes(at->type);
  strides[demand->inner_axis] = size_of(1);
  Size next = round_size_up(shape->dims[demand->inner_axis], vector), merged = next;
  for (int axis = 0; axis < shape->rank; ++axis)
    if (demand->merged_axes >> axis & 1 && can_exceed_one(shape->dims[axis])) merged = strides[axis];
  for (int axis = shape->rank - 1; axis >= 0; --axis) {
    if (axis == demand->inner_axis) continue;
    const bool merges = demand->merged_axes >> axis & 1;
    if (!can_exceed_one(shape->dims[axis])) strides[axis] = merges ? merged : next;
    next = size_mul(strides[axis], shape->dims[axis]);
    if (merges) merged = next;
  }
}

bool placement_same(const Placement *a, const Placement *b, const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_same(a->walk.strides[axis], b->walk.strides[axis])) return false;
  return a->buffer == b->buffer && a->type == b->type && size_same(a->walk.offset, b->walk.offset);
}

Placement placement_of_constant(Backend *backend, Value *weight, const Layout *layout) {
  const Shape *shape = &weight->shape;
  Size bytes;
  Placement at = layout_place(layout, shape, &bytes);
  const bool as_it_is = value_is(weight, OP_CONSTANT) && at.type == weight->type && strided_is_dense(&at.walk, shape) &&
                        bytes.constant == shape_count(shape).constant * dtype_bytes(at.type);
  Tensor to = {.type = at.type, .rank = shape->rank};
  to.data = as_it_is ? (char *)weight->node->as.constant.data : arena_new(backend->arena, char, bytes.constant);
  for (int axis = 0; axis < shape->rank; ++axis) {
    to.dims[axis] = shape->dims[axis].constant;
    to.strides[axis] = at.walk.strides[axis].constant;
  }
  if (!as_it_is) weight_read_whole(weight, &to);
  at.buffer = backend_weight(backend, to.data, (size_t)bytes.constant);
  return at;
}
