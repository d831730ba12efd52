// An engine's kernels as TensorRT's inspector lists layers, worked out from its description.
#include "engine/layers.h"

#include <stdlib.h>

#include "runner/json.h"

static const char *text_in(const json_t *object, const char *key) {
  const char *text = json_string_value(json_object_get(object, key));
  return text ? text : "";
}

static const char *joined_nodes(Arena *arena, const json_t *kernel, const char *between) {
  const json_t *nodes = json_object_get(kernel, "nodes");
  Text text = {.arena = arena};
  for (size_t i = 0; i < json_array_size(nodes); ++i)
    text_printf(&text, "%s%s", i ? between : "", json_string_value(json_array_get(nodes, i)));
  return text_string(&text);
}

// From "float16 [batch, 64, 56, 56] NHWC". An extent that varies becomes -1.
static void describe_tensor(Arena *arena, json_t *tensor, const char *name, const char *text) {
  const char *open = strchr(text, '['), *close = strrchr(text, ']');
  const bool has_shape = open && open > text && close > open;
  json_put(tensor, "Name", json_text(name));
  json_put(tensor, "Location", json_text("Device"));
  json_t *dims = json_put(tensor, "Dimensions", json_array());
  int depth = 0;
  for (const char *start = has_shape ? open + 1 : text, *at = start; has_shape && start < close; ++at) {
    depth += (*at == '(') - (*at == ')');
    if (at < close && (*at != ',' || depth)) continue;
    char *end;
    const long long extent = strtoll(start, &end, 10);
    json_add(dims, json_integer(end == at ? extent : -1));
    start = at + 1;
  }
  json_put(tensor, "Format/Datatype",
           json_text(has_shape ? arena_printf(arena, "%.*s%s", (int)(open - text - 1), text, close + 1) : text));
}

static void describe_layer(Arena *arena, json_t *layer, const json_t *kernel) {
  static const char *const sides[][2] = {{"inputs", "Inputs"}, {"outputs", "Outputs"}};
  const char *name = text_in(kernel, "name"), *nodes = joined_nodes(arena, kernel, " + ");
  const char *tactic = text_in(kernel, "tactic"), *configuration = text_in(kernel, "configuration");
  json_put(layer, "Name", json_text(*nodes ? nodes : name));
  json_put(layer, "LayerType", json_text(*tactic ? tactic : name));
  for (int side = 0; side < COUNT_OF(sides); ++side) {
    const json_t *texts = json_object_get(kernel, sides[side][0]);
    json_t *tensors = json_put(layer, sides[side][1], json_array());
    for (size_t i = 0; i < json_array_size(texts); ++i)
      describe_tensor(arena, json_add(tensors, json_object()),
                      arena_printf(arena, "%s.%s[%zu]", name, sides[side][0], i),
                      json_string_value(json_array_get(texts, i)));
  }
  json_put(layer, "TacticName",
           json_text(arena_printf(arena, "%s%s%s", name, *configuration ? " " : "", configuration)));
  json_put(layer, "StreamId", json_integer(0));
  nodes = joined_nodes(arena, kernel, "]\x1e[ONNX Layer: ");
  json_put(layer, "Metadata", json_text(*nodes ? arena_printf(arena, "[ONNX Layer: %s]", nodes) : ""));
}

void engine_describe_layers(json_t *object, const Engine *engine) {
  Arena *scratch = arena_open();
  json_t *description = json_own(scratch, json_object());
  engine_describe(description, engine);
  const json_t *kernels = json_object_get(description, "kernels");
  json_t *layers = json_put(object, "Layers", json_array()), *bindings = json_put(object, "Bindings", json_array());
  for (size_t i = 0; i < json_array_size(kernels); ++i)
    if (!json_is_false(json_object_get(json_array_get(kernels, i), "reached")))
      describe_layer(scratch, json_add(layers, json_object()), json_array_get(kernels, i));
  vec_each (port, &engine->signature->inputs) json_add(bindings, json_text(port->name));
  vec_each (port, &engine->signature->outputs) json_add(bindings, json_text(port->name));
  arena_close(scratch);
}
