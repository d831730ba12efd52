#include "ir/signature.h"

#include <inttypes.h>
#include <string.h>

static int find_port(const Port *ports, int count, const char *name) {
  for (int i = 0; i < count; ++i)
    if (!strcmp(ports[i].name, name)) return i;
  return -1;
}

int signature_find_input(const Signature *signature, const char *name) {
  return find_port(signature->inputs.items, signature->inputs.count, name);
}

int signature_find_output(const Signature *signature, const char *name) {
  return find_port(signature->outputs.items, signature->outputs.count, name);
}

const char *extents_spell(Arena *arena, int rank, const int64_t *dims) {
  Text text = {.arena = arena};
  for (int axis = 0; axis < rank; ++axis) {
    if (axis) text_printf(&text, "x");
    text_printf(&text, dims[axis] < 0 ? "?" : dims[axis] == OPEN_EXTENT ? "*" : "%" PRId64, dims[axis]);
  }
  return rank > 0 ? text_string(&text) : "scalar";
}

const char *range_spell(Arena *arena, const ShapeRange *range) {
  const char *least = extents_spell(arena, range->rank, range->min),
             *most = extents_spell(arena, range->rank, range->max);
  return strcmp(least, most) ? arena_printf(arena, "%s to %s", least, most) : least;
}

int64_t range_far_extent(const ShapeRange *range, int axis) {
  enum { FAR_BATCH = 32, FAR_LENGTH = 512, GROWTH = 4 };
  if (range->max[axis] != OPEN_EXTENT) return range->max[axis];
  const int64_t least = !axis && range->rank > 1 ? FAR_BATCH : range->rank > 4 ? 1 : FAR_LENGTH;
  return min_i64(max_i64(GROWTH * range->opt[axis], least), OPEN_EXTENT);
}

// Why the shape is outside the range, or what would bring it within.
static const char *spell_cure(Arena *arena, const Signature *signature, int profile, int input, const int64_t *dims) {
  const ShapeRange *range = &signature->profiles.items[profile][input];
  vec_each (limit, &signature->limits) {
    const int axis = limit->axis;
    if (limit->profile == profile && limit->input == input &&
        (limit->upper ? dims[axis] > range->max[axis] : dims[axis] < range->min[axis]))
      return arena_printf(arena, "; the model itself sets that limit: %s", limit->reason);
  }
  ShapeRange wider = *range;
  for (int axis = 0; axis < range->rank; ++axis) {
    wider.min[axis] = min_i64(wider.min[axis], dims[axis]);
    wider.max[axis] = max_i64(wider.max[axis], dims[axis]);
  }
  const bool above = memcmp(wider.max, range->max, (size_t)range->rank * sizeof *dims) != 0;
  return arena_printf(arena, "; if the model lets it vary, build with %s %s=%s (shapes= in Python) to widen the range",
                      above ? "--max-shape" : "--min-shape", signature->inputs.items[input].name,
                      extents_spell(arena, range->rank, above ? wider.max : wider.min));
}

void signature_check_shape(const Signature *signature, int profile, int input, int rank, const int64_t *dims) {
  const ShapeRange *range = &signature->profiles.items[profile][input];
  bool allowed = rank == range->rank;
  for (int axis = 0; allowed && axis < rank; ++axis)
    allowed = dims[axis] >= range->min[axis] && dims[axis] <= range->max[axis];
  if (allowed) return;
  Arena *scratch = arena_open();
  fail(FERRULE_INVALID_ARGUMENT, "input '%s' has shape %s, but the engine takes %s%s%s",
       signature->inputs.items[input].name, extents_spell(scratch, rank, dims), range_spell(scratch, range),
       signature->profiles.count > 1 ? arena_printf(scratch, " in profile %d", profile) : "",
       rank == range->rank ? spell_cure(scratch, signature, profile, input, dims) : "");
}

static void start_binding(const Signature *signature, Bindings *bindings) {
  bindings_clear(bindings);
  if (signature->run_counter) bindings_set(bindings, signature->run_counter, 0);
}

static void check_sums(const Port *port, const HostTensor *input, Bindings *bindings) {
  for (int axis = 0; axis < port->shape.rank; ++axis) {
    const int64_t sum = size_eval(port->shape.dims[axis], bindings);
    if (sum == input->dims[axis]) continue;
    Text text = {.arena = arena_open()};
    size_print(&text, port->shape.dims[axis]);
    fail(FERRULE_INVALID_ARGUMENT, "axis %d of input '%s' is %" PRId64 ", but must be %s, which is %" PRId64, axis,
         port->name, input->dims[axis], text_string(&text), sum);
  }
}

void signature_bind(const Signature *signature, int profile, const HostTensor *inputs, Bindings *bindings) {
  start_binding(signature, bindings);
  for (int i = 0; i < signature->inputs.count; ++i) {
    const Port *port = &signature->inputs.items[i];
    signature_check_shape(signature, profile, i, inputs[i].rank, inputs[i].dims);
    for (int axis = 0; axis < port->shape.rank; ++axis) {
      const Symbol *symbol = size_as_symbol(port->shape.dims[axis]);
      int64_t earlier;
      if (!symbol) continue;
      if (bindings_get(bindings, symbol, &earlier) && earlier != inputs[i].dims[axis])
        fail(FERRULE_INVALID_ARGUMENT,
             "axis %d of input '%s' is %" PRId64 ", but the dimension '%s' is %" PRId64 " elsewhere", axis, port->name,
             inputs[i].dims[axis], symbol->name, earlier);
      bindings_set(bindings, symbol, inputs[i].dims[axis]);
    }
  }
  for (int i = 0; i < signature->inputs.count; ++i) check_sums(&signature->inputs.items[i], &inputs[i], bindings);
}

void signature_bind_point(const Signature *signature, int profile, RangePoint point, Bindings *bindings) {
  start_binding(signature, bindings);
  for (int i = 0; i < signature->inputs.count; ++i) {
    const ShapeRange *range = &signature->profiles.items[profile][i];
    for (int axis = 0; axis < range->rank; ++axis) {
      const Symbol *symbol = size_as_symbol(signature->inputs.items[i].shape.dims[axis]);
      int64_t extent = point == POINT_MIN   ? range->min[axis]
                       : point == POINT_OPT ? range->opt[axis]
                                            : range_far_extent(range, axis);
      int64_t elsewhere;
      if (symbol && point == POINT_MAX && bindings_get(bindings, symbol, &elsewhere))
        extent = min_i64(extent, elsewhere);
      if (symbol) bindings_set(bindings, symbol, extent);
    }
  }
}
