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

const OnnxModel *port_types_apply(Arena *arena, const OnnxModel *model, const Options *options) {
  if (!options->port_types.count) return model;
  OnnxModel *copy = arena_copy(arena, model, sizeof *model);
  OnnxGraph *graph = &copy->graph;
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
