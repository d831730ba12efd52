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

static const char *spell(Arena *arena, int rank, const int64_t *dims) {
  Text text = {.arena = arena};
  for (int axis = 0; axis < rank; ++axis) text_printf(&text, axis ? "x%" PRId64 : "%" PRId64, dims[axis]);
  return rank > 0 ? text_string(&text) : "scalar";
}

void signature_check_shape(const Signature *signature, int profile, int input, int rank, const int64_t *dims) {
  const ShapeRange *range = &signature->profiles.items[profile][input];
  bool allowed = rank == range->rank;
  for (int axis = 0; allowed && axis < rank; ++axis)
    allowed = dims[axis] >= range->min[axis] && dims[axis] <= range->max[axis];
  if (allowed) return;
  Arena *scratch = arena_open();
  const char *least = spell(scratch, range->rank, range->min), *most = spell(scratch, range->rank, range->max);
  fail(FERRULE_INVALID_ARGUMENT, "input '%s' has shape %s, but the engine takes %s%s",
       signature->inputs.items[input].name, spell(scratch, rank, dims),
       strcmp(least, most) ? arena_printf(scratch, "%s to %s", least, most) : least,
       signature->profiles.count > 1 ? arena_printf(scratch, " in profile %d", profile) : "");
}

static void start_binding(const Signature *signature, Bindings *bindings) {
  bindings_clear(bindings);
  if (signature->run_counter) bindings_set(bindings, signature->run_counter, 0);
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
}

void signature_bind_point(const Signature *signature, int profile, RangePoint point, Bindings *bindings) {
  start_binding(signature, bindings);
  for (int i = 0; i < signature->inputs.count; ++i) {
    const ShapeRange *range = &signature->profiles.items[profile][i];
    const int64_t *dims = point == POINT_MIN ? range->min : point == POINT_OPT ? range->opt : range->max;
    for (int axis = 0; axis < range->rank; ++axis) {
      const Symbol *symbol = size_as_symbol(signature->inputs.items[i].shape.dims[axis]);
      if (symbol) bindings_set(bindings, symbol, dims[axis]);
    }
  }
}
