// The structure of a network: its inputs, layers and outputs, and a parsed model's.
#include "network/ports.h"

static void free_sketch(void *network) { network_forget_sketch(network); }

ferrule_network *network_create(Arena *arena) {
  ferrule_network *network = arena_new(arena, ferrule_network, 1);
  *network =
      (ferrule_network){.part.network = network, .arena = arena, .weight_names.arena = arena, .sketch_number = 1};
  arena_defer(arena, free_sketch, network);
  return network;
}

// Under "either", a maximum batch size or a window over a tensor with no batch axis shows that the batch is implicit.
int network_lead(const ferrule_network *network) {
  const int64_t batch = part_integer(&network->part, "batch", BATCH_EXPLICIT);
  if (batch == BATCH_EXPLICIT || network->source.onnx) return 0;
  if (batch == BATCH_IMPLICIT) return 1;
  return !network->needs_explicit_batch && (network->lacks_batch_axis || part_integer(&network->part, "max_batch", 0));
}

static ferrule_value *value_create(ferrule_network *network, const char *key) {
  ferrule_value *value = arena_new(network->arena, ferrule_value, 1);
  *value = (ferrule_value){.part.network = network, .key = key};
  return value;
}

static void require_own(const ferrule_network *network, const ferrule_value *value) {
  if (value && value->part.network != network)
    fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' belongs to another network", value_name(value));
}

static int position_in(const Values *values, const ferrule_value *value) {
  for (int i = 0; i < values->count; ++i)
    if (values->items[i] == value) return i;
  return -1;
}

static void remove_from(Values *values, const ferrule_value *value) {
  const int position = position_in(values, value);
  if (position < 0) return;
  --values->count;
  for (int i = position; i < values->count; ++i) values->items[i] = values->items[i + 1];
}

static void require_new_input(const ferrule_network *network, const char *name) {
  if (!*name) fail(FERRULE_INVALID_ARGUMENT, "an input needs a name");
  vec_each (input, &network->inputs) {
    if (!strcmp(value_name(*input), name))
      fail(FERRULE_INVALID_ARGUMENT, "the network has an input '%s' already", name);
  }
}

ferrule_value *network_add_input(ferrule_network *network, const char *name, DType type, int rank,
                                 const int64_t *dims) {
  require_new_input(network, name);
  ferrule_value *value = value_create(network, arena_printf(network->arena, "(Input %d)", network->value_count++));
  value_set(value, &(ferrule_attribute){"name", FERRULE_TEXT, 1, name});
  value_set(value, &(ferrule_attribute){"type", FERRULE_INTEGER, 1, &(int64_t){type}});
  if (rank != -1) value_set(value, &(ferrule_attribute){"shape", FERRULE_INTEGERS, rank, dims});
  for (int axis = 0; axis < rank; ++axis) network->needs_explicit_batch |= dims[axis] < 0;
  value->is_input = true;
  vec_push(network->arena, &network->inputs, value);
  return value;
}

void network_remove_input(ferrule_network *network, ferrule_value *value) {
  require_own(network, value);
  bool is_read = value_is_output(value);
  vec_each (layer, &network->layers)
    is_read |= position_in(&(*layer)->inputs, value) >= 0 || position_in(&(*layer)->captures, value) >= 0;
  if (is_read || !value->is_input)
    fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' cannot be removed: only an input that nothing reads can",
         value_name(value));
  remove_from(&network->inputs, value);
  network->is_edited = true;
}

void layer_connect(ferrule_layer *layer, int index, ferrule_value *value) {
  ferrule_network *network = layer->part.network;
  require_own(network, value);
  if (index < 0 || index >= layer->kind->most_inputs || (!value && index < layer->kind->least_inputs))
    fail(FERRULE_INVALID_ARGUMENT, "layer '%s' (%s) cannot %s input %d", layer_name(layer), layer->kind->name,
         value ? "take an" : "do without", index);
  while (layer->inputs.count <= index) vec_push(network->arena, &layer->inputs, NULL);
  layer->inputs.items[index] = value;
  while (layer->inputs.count && !layer->inputs.items[layer->inputs.count - 1]) --layer->inputs.count;
  layer_changed(layer);
  network->is_edited = true;
}

static ferrule_layer *layer_create(ferrule_network *network, const LayerKind *kind, const char *name) {
  ferrule_layer *layer = arena_new(network->arena, ferrule_layer, 1);
  *layer = (ferrule_layer){.part.network = network, .kind = kind, .usual_name = name};
  return layer;
}

static void add_output(ferrule_layer *layer, const char *key) {
  ferrule_value *value = value_create(layer->part.network, key);
  value->producer = layer;
  vec_push(layer->part.network->arena, &layer->outputs, value);
}

ferrule_layer *network_add_layer(ferrule_network *network, const LayerKind *kind, ferrule_value *const *inputs,
                                 int input_count, int output_count) {
  Arena *arena = network->arena;
  if (network->layers.count >= MOST_NODES) fail(FERRULE_LIMIT_EXCEEDED, "a network has at most %d layers", MOST_NODES);
  if (input_count < kind->least_inputs || input_count > kind->most_inputs)
    fail(FERRULE_INVALID_ARGUMENT, "a layer of kind '%s' takes %d to %d inputs, not %d", kind->name, kind->least_inputs,
         kind->most_inputs, input_count);
  ferrule_layer *layer =
      layer_create(network, kind, arena_printf(arena, "(Unnamed Layer* %d) [%s]", network->layers.count, kind->title));
  for (int i = 0; i < input_count; ++i) layer_connect(layer, i, inputs[i]);
  for (int i = 0; i < output_count; ++i)
    add_output(layer, arena_printf(arena, i ? "%s_output (%d)" : "%s_output", layer->usual_name, i));
  vec_push(arena, &network->layers, layer);
  network->needs_explicit_batch |= !kind->takes_implicit_batch;
  network->is_edited = true;
  return layer;
}

bool value_is_output(const ferrule_value *value) { return position_in(&value->part.network->outputs, value) >= 0; }

void network_mark_output(ferrule_network *network, ferrule_value *value, bool marked) {
  require_own(network, value);
  if (marked == value_is_output(value)) return;
  if (marked)
    vec_push(network->arena, &network->outputs, value);
  else
    remove_from(&network->outputs, value);
  network->is_edited = true;
}

// ---- A parsed model ----

static ferrule_value *defined(const Table *values, const char *name) {
  ferrule_value *value = table_get_string(values, name);
  if (!value) fail(FERRULE_INVALID_MODEL, "'%s' is read, but nothing defines it", name);
  return value;
}

static ferrule_layer *adopt_node(ferrule_network *network, Table *values, const OnnxNode *node) {
  Arena *arena = network->arena;
  ferrule_layer *layer = layer_create(network, &node_kind, node->name);
  layer->node = *node;
  layer->is_parsed = true;
  for (int i = 0; i < node->input_count; ++i)
    vec_push(arena, &layer->inputs, *node->inputs[i] ? defined(values, node->inputs[i]) : NULL);
  for (int i = 0; i < node->attribute_count; ++i) {
    if (!node->attributes[i].graph) continue;
    vec_each (name, &node->attributes[i].graph->outer_names) vec_push(arena, &layer->captures, defined(values, *name));
  }
  for (int i = 0; i < node->output_count; ++i) {
    add_output(layer, node->outputs[i]);
    table_put_string(values, node->outputs[i], layer->outputs.items[i]);
  }
  return layer;
}

void network_adopt(ferrule_network *network, Model model) {
  if (network->source.onnx) fail(FERRULE_UNSUPPORTED, "the network holds a model already");
  Arena *arena = network->arena;
  const OnnxGraph *graph = &model.onnx->graph;
  Table values = {.arena = arena_open()};
  Values inputs = network->inputs, outputs = network->outputs; // the network changes only once nothing can fail
  LayerList layers = network->layers;
  for (int i = 0; i < graph->initializer_count; ++i) {
    ferrule_value *value = value_create(network, graph->initializers[i].name);
    value->initializer = &graph->initializers[i];
    table_put_string(&values, value->key, value);
  }
  for (int i = 0; i < graph->input_count; ++i) {
    ferrule_value *value = value_create(network, graph->inputs[i].name);
    require_new_input(network, value->key);
    value->declared = &graph->inputs[i];
    value->is_input = true;
    table_put_string(&values, value->key, value);
    vec_push(arena, &inputs, value);
  }
  for (int i = 0; i < graph->node_count; ++i) vec_push(arena, &layers, adopt_node(network, &values, &graph->nodes[i]));
  for (int i = 0; i < graph->output_count; ++i) {
    ferrule_value *value = defined(&values, graph->outputs[i].name);
    if (!value->declared) value->declared = &graph->outputs[i];
    if (position_in(&outputs, value) < 0) vec_push(arena, &outputs, value);
  }
  arena_close(values.arena);
  network->inputs = inputs;
  network->outputs = outputs;
  network->layers = layers;
  network->source = model;
  network_forget_sketch(network);
}
