#include "builder/port_types.h"

#include "onnx/format/model.h"

static void retype(OnnxValue *values, int count, const char *side, const PortType *wanted) {
  bool found = false;
  for (OnnxValue *value = values; value < values + count; ++value) {
    if (strcmp(value->name, wanted->name) != 0) continue;
    value->exchanged = wanted->type;
    found = true;
  }
  if (!found)
    fail(FERRULE_INVALID_ARGUMENT, "a type is given for '%s', but the model has no such %s", wanted->name, side);
}

static bool has_range(const Options *options, const char *name) {
  vec_each (range, &options->ranges) {
    if (!strcmp(range->input, name)) return true;
  }
  return false;
}

// They follow the other inputs, and their initializers go.
static void open_defaulted_inputs(Arena *arena, OnnxModel *model, const Options *options) {
  OnnxGraph *graph = &model->graph;
  Vec(OnnxValue) inputs = {.items = graph->inputs, .count = graph->input_count};
  const OnnxValue *defaulted = model->defaulted.items, *end = defaulted ? defaulted + model->defaulted.count : NULL;
  Table opened = {.arena = arena};
  memset(&model->defaulted, 0, sizeof model->defaulted);
  for (const OnnxValue *value = defaulted; value != end; ++value)
    if (has_range(options, value->name)) {
      vec_push(arena, &inputs, *value);
      table_put_string(&opened, value->name, value);
    } else {
      vec_push(arena, &model->defaulted, *value);
    }
  if (!opened.count) return;
  OnnxTensor *kept = arena_new(arena, OnnxTensor, graph->initializer_count), *next = kept;
  for (int i = 0; i < graph->initializer_count; ++i)
    if (!table_get_string(&opened, graph->initializers[i].name)) *next++ = graph->initializers[i];
  graph->initializers = kept;
  graph->initializer_count = (int)(next - kept);
  graph->inputs = inputs.items;
  graph->input_count = inputs.count;
}

const OnnxModel *port_types_apply(Arena *arena, const OnnxModel *model, const Options *options) {
  if (!options->port_types.count && !model->defaulted.count) return model;
  OnnxModel *copy = arena_copy(arena, model, sizeof *model);
  OnnxGraph *graph = &copy->graph;
  open_defaulted_inputs(arena, copy, options);
  graph->inputs = arena_copy(arena, graph->inputs, (size_t)graph->input_count * sizeof(OnnxValue));
  graph->outputs = arena_copy(arena, graph->outputs, (size_t)graph->output_count * sizeof(OnnxValue));
  vec_each (wanted, &options->port_types) {
    if (wanted->side == FERRULE_INPUT)
      retype(graph->inputs, graph->input_count, "input", wanted);
    else
      retype(graph->outputs, graph->output_count, "output", wanted);
  }
  return copy;
}
