// Between the shapes that a network declares for its inputs and outputs, and those of its engine's dense tensors.
#include <inttypes.h>

#include "network/network.h"

const Format port_formats[FORMAT_COUNT] = {
    {"linear", 1, false, 0}, {"chw2", 2, false, 2},        {"hwc8", 8, true, 2},      {"chw4", 4, false, 2},
    {"chw16", 16, false, 2}, {"chw32", 32, false, 2},      {"dhwc8", 8, true, 3},     {"cdhw32", 32, false, 3},
    {"hwc", 1, true, 2},     {"dla_linear", 1, false, -1}, {"dla_hwc4", 4, true, -1}, {"hwc16", 16, true, 2},
    {"dhwc", 1, true, 3}};

// ---- In the engine's account ----

void view_write(json_t *object, const PortView *view, int rank) {
  const Format *format = &port_formats[view->format];
  json_put(object, "format", json_integer(view->format));
  json_put(object, "channels", json_integer(view->channels));
  json_put(object, "components", json_integer(format->vector));
  json_put(object, "vector_axis", json_integer(format->vector > 1 ? rank - format->spatial_rank - 1 : -1));
  if (view->count < 0) return;
  json_put(object, "offsets", json_extents(view->count, view->offsets));
  json_put(object, "shape", json_extents(rank, &(int64_t){view->count}));
}

PortView view_read(const json_t *account, const char *tensor) {
  const json_t *port = json_object_get(json_object_get(account, "ports"), tensor);
  const json_t *offsets = json_object_get(port, "offsets");
  const json_int_t format = json_integer_value(json_object_get(port, "format"));
  if (format < 0 || format >= FORMAT_COUNT || port_formats[format].spatial_rank < 0 ||
      json_array_size(offsets) >= MAX_RANK)
    fail(FERRULE_INVALID_ENGINE, "the engine is damaged: the format of '%s' is not valid", tensor);
  PortView view = {json_integer_value(json_object_get(account, "max_batch")) > 0, .format = (int)format,
                   json_integer_value(json_object_get(port, "channels")), offsets ? (int)json_array_size(offsets) : -1};
  for (int i = 0; i < view.count; ++i)
    view.offsets[i] = (int32_t)json_integer_value(json_array_get(offsets, (size_t)i));
  return view;
}

// ---- Converting ----

static void insert_axis(ferrule_shape *shape, int axis, int64_t extent) {
  if (shape->rank == MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has at most %d axes", MAX_RANK);
  memmove(shape->dims + axis + 1, shape->dims + axis, (size_t)(shape->rank++ - axis) * sizeof *shape->dims);
  shape->dims[axis] = extent;
}

static int64_t remove_axis(ferrule_shape *shape, int axis) {
  if (axis < 0 || axis >= shape->rank) fail(FERRULE_INVALID_ARGUMENT, "the shape has too few axes");
  const int64_t extent = shape->dims[axis];
  memmove(shape->dims + axis, shape->dims + axis + 1, (size_t)(--shape->rank - axis) * sizeof *shape->dims);
  return extent;
}

static void to_engine(const PortView *view, const Format *format, int64_t batch, ferrule_shape *shape) {
  if (view->count >= 0) {
    if (shape->rank != view->count)
      fail(FERRULE_INVALID_ARGUMENT, "it takes %d values, not %d", view->count, shape->rank);
    for (int i = 0; i < shape->rank; ++i) shape->dims[i] = checked_add(shape->dims[i], -view->offsets[i]);
    insert_axis(shape, 0, 0);
    return;
  }
  if (view->format) {
    const int axis = shape->rank - format->spatial_rank - 1;
    const int64_t channels = remove_axis(shape, axis);
    if (format->vector > 1 && channels != view->channels)
      fail(FERRULE_INVALID_ARGUMENT, "it has %" PRId64 " channels, not %" PRId64, view->channels, channels);
    if (!format->is_last) insert_axis(shape, axis, ceil_div(channels, format->vector));
    insert_axis(shape, shape->rank,
                !format->is_last     ? format->vector
                : format->vector > 1 ? round_up(channels, format->vector)
                                     : channels);
  }
  if (view->lead) insert_axis(shape, 0, batch);
}

static void to_network(const PortView *view, const Format *format, ferrule_shape *shape) {
  if (view->lead || view->count >= 0) remove_axis(shape, 0);
  for (int i = 0; i < view->count && i < shape->rank; ++i)
    shape->dims[i] = checked_add(shape->dims[i], view->offsets[i]);
  if (!view->format) return;
  const int64_t last = remove_axis(shape, shape->rank - 1);
  if (!format->is_last) remove_axis(shape, shape->rank - format->spatial_rank - 1);
  if (shape->rank < format->spatial_rank) fail(FERRULE_INVALID_ARGUMENT, "the shape has too few axes");
  insert_axis(shape, shape->rank - format->spatial_rank, format->vector > 1 ? view->channels : last);
}

// A stride is -1 while an extent that it depends on is.
static void to_strides(const PortView *view, const Format *format, ferrule_shape *shape) {
  if (view->lead) remove_axis(shape, 0);
  if (view->format && shape->rank <= format->spatial_rank) fail(FERRULE_INVALID_ARGUMENT, "the shape has too few axes");
  if (view->format && !format->is_last) remove_axis(shape, shape->rank - 1);
  if (format->is_last) shape->dims[shape->rank - 1] /= format->vector;
  int64_t stride = 1;
  for (int axis = shape->rank - 1; axis >= 0; --axis) {
    const int64_t extent = shape->dims[axis];
    shape->dims[axis] = stride;
    stride = stride < 0 || extent < 0 ? -1 : checked_mul(stride, extent);
  }
  if (!format->is_last) return;
  const int64_t of_channels = remove_axis(shape, shape->rank - 1);
  insert_axis(shape, shape->rank - format->spatial_rank, of_channels);
}

void view_convert(const PortView *view, ferrule_conversion conversion, int64_t batch, ferrule_shape *shape) {
  const Format *format = &port_formats[view->format];
  if (conversion == FERRULE_TO_ENGINE) to_engine(view, format, batch, shape);
  if (conversion == FERRULE_TO_NETWORK) to_network(view, format, shape);
  if (conversion == FERRULE_TO_STRIDES) to_strides(view, format, shape);
}
