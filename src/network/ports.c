#include "network/ports.h"

#include <math.h>

// ---- Declarations ----

static OnnxType as_given(Arena *arena, const ferrule_value *value) {
  OnnxType type = value->declared ? value->declared->type : (OnnxType){.rank = -1};
  const Setting *shape = part_find(&value->part, "shape"), *given = part_find(&value->part, "axis_names");
  const char **names = arena_new(arena, const char *, MAX_RANK);
  if (type.names && (!shape || shape->attribute.count == type.rank))
    memcpy((void *)names, (const void *)type.names, (size_t)max_i64(type.rank, 0) * sizeof *names);
  for (int axis = 0; given && axis < min_i64(given->attribute.count, MAX_RANK); ++axis) {
    const char *name = ((const char *const *)given->attribute.values)[axis];
    if (*name) names[axis] = name;
  }
  if (shape) type.rank = (int)shape->attribute.count;
  if (shape) type.dims = (int64_t *)shape->attribute.values;
  if (!type.element) type.element = part_integer(&value->part, "type", 0);
  type.names = names;
  return type;
}

// Where the sketch fails, as it does when a rank waits for the build's ranges, a declaration stands in.
OnnxType port_declared(Arena *arena, ferrule_value *value) {
  OnnxType type = as_given(arena, value);
  if (value->is_input) return type;
  value_resolve(value);
  const bool is_node = value->producer && value->producer->kind == &node_kind;
  if (value->problem && is_node && (value->declared || type.element || value->producer->is_parsed)) return type;
  value_require(value);
  const int lead = value->part.network->sketch_lead;
  type.element = value->type;
  type.rank = value->shape.rank - lead;
  type.dims = arena_new(arena, int64_t, MAX_RANK);
  for (int axis = 0; axis < type.rank; ++axis) {
    const Size extent = value->shape.dims[axis + lead];
    type.dims[axis] = size_is_constant(extent) ? extent.constant : -1;
  }
  return type;
}

static DType own_type(ferrule_value *value) { return (DType)port_declared(value->part.network->arena, value).element; }

DType port_outer_type(ferrule_value *value) {
  if (part_find(&value->part, "type")) return (DType)part_integer(&value->part, "type", 0);
  const DType type = own_type(value);
  const bool narrows = value->declared && part_integer(&value->part.network->part, "narrow_integers", 0);
  return type == DTYPE_I64 && narrows ? DTYPE_I32 : type;
}

DType port_inner_type(ferrule_value *value) {
  const DType type = own_type(value);
  return value->is_input && type == DTYPE_I8 && part_find(&value->part, "range") ? DTYPE_F32 : type;
}

// ---- Planning ----

static int choose_format(const ferrule_value *value) {
  const int64_t allowed = part_integer(&value->part, "formats", 1);
  for (int format = 0; format < FORMAT_COUNT; ++format)
    if (allowed >> format & 1 && port_formats[format].spatial_rank >= 0) return format;
  fail(FERRULE_UNSUPPORTED, "none of its formats is supported: those of the DLA are not");
}

static void plan_format(PortView *view, const OnnxType *type) {
  const Format *format = &port_formats[view->format];
  if (type->kind != FERRULE_TENSOR || type->rank <= format->spatial_rank)
    fail(FERRULE_INVALID_ARGUMENT, "the format %s needs a tensor of at least %d axes", format->name,
         format->spatial_rank + 1);
  view->channels = type->dims[type->rank - format->spatial_rank - 1];
  if (view->channels < 0 && format->vector > 1)
    fail(FERRULE_UNSUPPORTED, "the format %s needs a constant number of channels", format->name);
}

// The numbers are the least, the tuned and the greatest values of the first profile, and then those of the next.
static void plan_shape_values(PortView *view, const OnnxType *type, ferrule_attribute numbers) {
  const int64_t count = type->rank == 1 ? type->dims[0] : 1;
  if (type->rank < 0 || type->rank > 1 || count < 1 || count >= MAX_RANK || !dtype_is_valid(type->element) ||
      !dtype_is_integer((DType)type->element))
    fail(FERRULE_UNSUPPORTED, "an input that holds a shape must be 1 to %d integers, in at most one axis",
         MAX_RANK - 1);
  if (!numbers.count || numbers.count % (3 * count))
    fail(FERRULE_INVALID_ARGUMENT, "each profile must give three sets of %" PRId64 " values for it", count);
  view->count = (int)count;
  for (int64_t i = 0; i < numbers.count; ++i) {
    const int64_t number = ((const int64_t *)numbers.values)[i];
    if (number < INT32_MIN || number > INT32_MAX) fail(FERRULE_LIMIT_EXCEEDED, "its values must fit in 32 bits");
    view->offsets[i % count] = min_i64(view->offsets[i % count], number);
  }
}

static bool is_exchangeable(DType inner, DType outer) {
  if (!dtype_is_valid(inner) || !dtype_is_valid(outer)) return false;
  if (outer == DTYPE_F32 || outer == DTYPE_F16 || outer == DTYPE_BF16)
    return inner == DTYPE_F32 || inner == DTYPE_F16 || inner == DTYPE_BF16 || inner == DTYPE_F64;
  return (outer == DTYPE_I8 || outer == DTYPE_U8 || outer == DTYPE_I32 || outer == DTYPE_I64) &&
         dtype_is_integer(inner) && !dtype_is_storage_only(inner);
}

NetworkPort port_plan(Emitter *e, ferrule_value *value, bool may_exchange) {
  NetworkPort port = {value, value_name(value), .view = {e->lead, .count = -1}, port_inner_type(value),
                      port_outer_type(value)};
  const OnnxType type = port_declared(e->arena, value);
  const Setting *numbers = value->is_input ? part_find(&value->part, "shape_values") : NULL;
  Cleanup note;
  note_push(&note, arena_printf(e->arena, "%s '%s'", value->is_input ? "input" : "output", port.name));
  port.view.format = choose_format(value);
  if (port.view.format) plan_format(&port.view, &type);
  if (numbers) plan_shape_values(&port.view, &type, numbers->attribute);
  port.is_exchanged = may_exchange && !numbers && port.inner != port.outer && is_exchangeable(port.inner, port.outer);
  cleanup_pop(&note);
  return port;
}

static bool is_converted(const NetworkPort *port) { return port->inner != port->outer && !port->is_exchanged; }

bool port_is_direct(const NetworkPort *port) {
  const ferrule_value *value = port->value;
  const bool lacks_batch = port->view.lead && !value->is_input && size_is(value->shape.dims[0], 1);
  return !port->view.format && port->view.count < 0 && !is_converted(port) && !lacks_batch;
}

// ---- Types ----

static bool is_operator(const ferrule_layer *layer, const char *kind) {
  return layer && !strcmp(layer->kind == &node_kind ? node_resembles(layer) : layer->kind->name, kind);
}

// What one step of an int8 port is worth: its range says, or the quantising layer next to it, or the build's options.
static Name step_of(Emitter *e, const NetworkPort *port) {
  const Setting *range = part_find(&port->value->part, "range");
  const double *ends = range ? range->attribute.values : NULL;
  if (ends && (ends[0] || ends[1])) return constant_number(e, DTYPE_F32, fmax(-ends[0], ends[1]) / INT8_MAX);
  const ferrule_layer *beside = is_operator(port->value->producer, "dequantize") ? port->value->producer : NULL;
  vec_each (layer, &e->network->layers) {
    if (port->value->is_input && is_operator(*layer, "quantize") && (*layer)->inputs.items[0] == port->value)
      beside = *layer;
  }
  if (beside && beside->inputs.count >= 2)
    return reshaped(e, cast_to(e, beside->inputs.items[1]->symbol, DTYPE_F32), constant_list(e, (List){0}));
  double limit = e->quant ? quant_given_range(e->quant, port->name) : 0;
  if (!limit && e->quant && e->quant->timing_only) limit = 1;
  if (!limit)
    fail(FERRULE_INVALID_ARGUMENT,
         "'%s' is to be int8, but has no scale: give it a dynamic range, or a calibration cache that has one",
         port->name);
  return constant_number(e, DTYPE_F32, limit / INT8_MAX);
}

static bool is_scaled(const NetworkPort *port) { return port->outer == DTYPE_I8 && dtype_is_float(port->inner); }

// These are plain arithmetic. Q/DQ nodes would mark the whole model as quantised already.
static Name to_inner_type(Emitter *e, const NetworkPort *port, Name x) {
  if (is_scaled(port)) x = NODE(e, "Mul", cast_to(e, x, DTYPE_F32), step_of(e, port));
  return cast_to(e, x, port->inner);
}

static Name to_outer_type(Emitter *e, const NetworkPort *port, Name y) {
  if (is_scaled(port)) {
    y = NODE(e, "Round", NODE(e, "Div", cast_to(e, y, DTYPE_F32), step_of(e, port)));
    const Name low = constant_number(e, DTYPE_F32, INT8_MIN);
    y = NODE(e, "Clip", y, low, constant_number(e, DTYPE_F32, INT8_MAX));
  }
  return cast_to(e, y, port->outer);
}

// ---- Formats. `rank` is the tensor's own, with the lead. ----

static Name from_format(Emitter *e, Name x, const PortView *view, int rank) {
  const Format *format = &port_formats[view->format];
  const int axis = rank - format->spatial_rank - 1;
  const int64_t padded = round_up(view->channels, format->vector);
  if (format->is_last) {
    x = axis_moved(e, x, rank, rank - 1, axis);
  } else {
    x = axis_moved(e, x, rank + 1, rank, axis + 1);
    const Name leading = extents(e, x, 0, axis), channels = INTS(e, padded);
    x = reshaped(e, x, JOINED(e, 0, leading, channels, extents(e, x, axis + 2, rank + 1)));
  }
  if (format->vector == 1 || padded == view->channels) return x;
  const Name first = INTS(e, 0), end = INTS(e, view->channels);
  return NODE(e, "Slice", x, first, end, INTS(e, axis));
}

static Name to_format(Emitter *e, Name y, const PortView *view, int rank) {
  const Format *format = &port_formats[view->format];
  const int axis = rank - format->spatial_rank - 1;
  const int64_t padded = format->vector == 1 ? view->channels : round_up(view->channels, format->vector);
  if (padded != view->channels) {
    const Name pads = INTS(e, 0, padded - view->channels);
    y = NODE(e, "Pad", y, pads, NULL, INTS(e, axis));
  }
  if (format->is_last) return axis_moved(e, y, rank, axis, rank - 1);
  const Name leading = extents(e, y, 0, axis), vectors = INTS(e, padded / format->vector, format->vector);
  y = reshaped(e, y, JOINED(e, 0, leading, vectors, extents(e, y, axis + 1, rank)));
  return axis_moved(e, y, rank + 1, axis + 1, rank);
}

// ---- Writing ----

static OnnxValue declaration(Emitter *e, const NetworkPort *port, OnnxType type) {
  type.element = port->is_exchanged ? port->inner : port->outer;
  if (type.rank < 0 || type.kind != FERRULE_TENSOR) return (OnnxValue){port->name, type, 0};
  ferrule_shape *shape = arena_new(e->arena, ferrule_shape, 1);
  shape->rank = port->view.count < 0 ? type.rank : port->view.count;
  for (int axis = 0; axis < shape->rank; ++axis) shape->dims[axis] = port->view.count < 0 ? type.dims[axis] : -1;
  if (port->view.count < 0) {
    view_convert(&port->view, FERRULE_TO_ENGINE, -1, shape);
  } else {
    shape->dims[shape->rank++] = -1;
    shape->dims[0] = 0;
  }
  if (e->lead || !port_is_direct(port)) type.names = arena_new(e->arena, const char *, MAX_RANK);
  if (e->lead) type.names[0] = IMPLICIT_BATCH_NAME;
  type.rank = shape->rank;
  type.dims = shape->dims;
  return (OnnxValue){port->name, type, 0};
}

static void name_last_node(Emitter *e, Name result, Name name) {
  node_of(e, NODE(e, "Identity", result))->outputs[0] = name;
  end_nodes(e);
}

static Name shape_values(Emitter *e, const NetworkPort *port, int rank) {
  List offsets = {.count = port->view.count};
  memcpy(offsets.items, port->view.offsets, sizeof port->view.offsets);
  const Name numbers = NODE(e, "Add", extents(e, port->name, 1, offsets.count + 1), constant_list(e, offsets));
  return cast_to(e, rank ? numbers : NODE(e, "Squeeze", numbers), port->inner);
}

OnnxValue port_emit_input(Emitter *e, const NetworkPort *port) {
  const OnnxType type = port_declared(e->arena, port->value);
  if (port_is_direct(port)) return declaration(e, port, type);
  begin_nodes(e, arena_printf(e->arena, "input %s", port->name));
  Name x = port->view.count < 0 ? port->name : shape_values(e, port, type.rank);
  if (port->view.format) x = from_format(e, x, &port->view, type.rank + e->lead);
  if (port->view.count < 0 && is_converted(port)) x = to_inner_type(e, port, x);
  name_last_node(e, x, port->value->symbol);
  return declaration(e, port, type);
}

OnnxValue port_emit_output(Emitter *e, const NetworkPort *port) {
  const OnnxType type = port_declared(e->arena, port->value);
  if (port_is_direct(port) || port->value->is_input) return declaration(e, port, type);
  begin_nodes(e, arena_printf(e->arena, "output %s", port->name));
  Name y = port->value->symbol;
  if (e->lead && size_is(port->value->shape.dims[0], 1))
    y = for_whole_batch(e, (Operand){y, .rank = type.rank + 1, .dims = {1}});
  if (is_converted(port)) y = to_outer_type(e, port, y);
  if (port->view.format) y = to_format(e, y, &port->view, type.rank + e->lead);
  name_last_node(e, y, port->name);
  return declaration(e, port, type);
}

// ---- Ranges ----

static ShapeRange engine_range(const Emitter *e, const NetworkPort *port, int rank, const int64_t *const points[3]) {
  const int64_t most = max_i64(part_integer(&e->network->part, "max_batch", 1), 1);
  ShapeRange range;
  int64_t *const converted_points[] = {range.min, range.opt, range.max};
  for (int point = 0; point < 3; ++point) {
    ferrule_shape shape = {.rank = rank};
    memcpy(shape.dims, points[point], (size_t)rank * sizeof *shape.dims);
    view_convert(&port->view, FERRULE_TO_ENGINE, point ? most : 1, &shape);
    memcpy(converted_points[point], shape.dims, sizeof range.min);
    range.rank = shape.rank;
  }
  return range;
}

void port_set_ranges(Emitter *e, const NetworkPort *port, Options *options) {
  Cleanup note;
  note_push(&note, arena_printf(e->arena, "input '%s'", port->name));
  const int count = port->view.count;
  bool is_given = false;
  vec_each (given, &options->ranges) {
    if (strcmp(given->input, port->name) != 0 || count >= 0) continue;
    const ShapeRange *range = &given->range;
    given->range = engine_range(e, port, range->rank, (const int64_t *[]){range->min, range->opt, range->max});
    is_given = true;
  }
  const ferrule_attribute numbers = value_get(port->value, "shape_values");
  for (int profile = 0; count > 0 && profile < numbers.count / (3 * count); ++profile) {
    const int64_t *least = (const int64_t *)numbers.values + 3 * count * profile;
    const ShapeRange range = engine_range(e, port, count, (const int64_t *[]){least, least + count, least + 2 * count});
    options_set_range(options, port->name, profile, &range);
  }
  if (e->lead && !is_given && count < 0) {
    const OnnxType type = port_declared(e->arena, port->value);
    const ShapeRange range = engine_range(e, port, type.rank, (const int64_t *[]){type.dims, type.dims, type.dims});
    options_set_range(options, port->name, 0, &range);
  }
  cleanup_pop(&note);
}
