// Networks: the public functions, each of which checks its arguments and calls one of src/network's.
#include "network/network.h"

#include "api/api.h"
#include "engine/layers.h"

// The arguments of any of the functions below.
typedef struct Call {
  ferrule_network *network;
  ferrule_layer *layer;
  ferrule_value *value;
  const char *name, *domain;
  const ferrule_attribute *attribute;
  ferrule_value *const *inputs;
  int32_t input_count, output_count, number; // an opset, a rank, an index or a count
  const void *data;
  size_t size;
  ferrule_dtype dtype;
  const ferrule_options *options;
  void *result;
} Call;

// ---- Attributes ----

static void set_attribute(void *argument) {
  const Call *call = argument;
  api_require(call->attribute, "attribute");
  if (call->layer)
    layer_set(call->layer, call->attribute);
  else if (call->value)
    value_set(call->value, call->attribute);
  else if (call->network)
    network_set(call->network, call->attribute);
  else
    api_require(NULL, "network, layer or value");
}

static void get_attribute(void *argument) {
  const Call *call = argument;
  api_require(call->name, "name");
  api_require(call->result, "result");
  if (!call->layer && !call->value) api_require(call->network, "network, layer or value");
  *(ferrule_attribute *)call->result = call->layer   ? layer_get(call->layer, call->name)
                                       : call->value ? value_get(call->value, call->name)
                                                     : network_get(call->network, call->name);
}

ferrule_status ferrule_network_set(ferrule_network *network, const ferrule_attribute *attribute) {
  return api_call(set_attribute, &(Call){.network = network, .attribute = attribute});
}

ferrule_status ferrule_network_get(ferrule_network *network, const char *name, ferrule_attribute *result) {
  return api_call(get_attribute, &(Call){.network = network, .name = name, .result = result});
}

ferrule_status ferrule_layer_set(ferrule_layer *layer, const ferrule_attribute *attribute) {
  return api_call(set_attribute, &(Call){.layer = layer, .attribute = attribute});
}

ferrule_status ferrule_layer_get(ferrule_layer *layer, const char *name, ferrule_attribute *result) {
  return api_call(get_attribute, &(Call){.layer = layer, .name = name, .result = result});
}

ferrule_status ferrule_value_set(ferrule_value *value, const ferrule_attribute *attribute) {
  return api_call(set_attribute, &(Call){.value = value, .attribute = attribute});
}

ferrule_status ferrule_value_get(ferrule_value *value, const char *name, ferrule_attribute *result) {
  return api_call(get_attribute, &(Call){.value = value, .name = name, .result = result});
}

// ---- Making a network ----

static void create(void *result) {
  api_require(result, "network");
  Arena *arena = arena_open();
  ferrule_network *network = network_create(arena);
  arena_keep(arena);
  *(ferrule_network **)result = network;
}

ferrule_status ferrule_network_create(ferrule_network **network) { return api_call(create, (void *)network); }

void ferrule_network_destroy(ferrule_network *network) {
  if (network) arena_free(network->arena);
}

static void destroy_model(void *model) { ferrule_model_destroy(model); }

static void adopt(void *argument) {
  const Call *call = argument;
  if (!call->network) ferrule_model_destroy(call->result);
  api_require(call->network, "network");
  ensure(call->network); // for the static analyser, which does not see into that call
  arena_defer(call->network->arena, destroy_model, call->result);
  network_adopt(call->network, api_model(call->result));
  call->network->parsed = call->result;
}

ferrule_status ferrule_network_open(ferrule_network *network, const char *path) {
  ferrule_model *model;
  const ferrule_status status = ferrule_model_open(path, &model);
  return status ? status : api_call(adopt, &(Call){.network = network, .result = model});
}

ferrule_status ferrule_network_parse(ferrule_network *network, const void *bytes, size_t size, const char *folder) {
  ferrule_model *model;
  const ferrule_status status = ferrule_model_parse(bytes, size, folder, &model);
  return status ? status : api_call(adopt, &(Call){.network = network, .result = model});
}

static void require_addition(const Call *call) {
  api_require(call->network, "network");
  api_require(call->name, "name");
  api_require(call->result, "result");
  if (call->input_count > 0) api_require((const void *)call->inputs, "inputs");
}

static void add_input(void *argument) {
  const Call *call = argument;
  require_addition(call);
  *(ferrule_value **)call->result =
      network_add_input(call->network, call->name, (DType)call->dtype, call->number, call->data);
}

ferrule_status ferrule_network_add_input(ferrule_network *network, const char *name, ferrule_dtype dtype, int32_t rank,
                                         const int64_t *dims, ferrule_value **value) {
  return api_call(
      add_input, &(Call){network, .name = name, .dtype = dtype, .number = rank, .data = dims, .result = (void *)value});
}

static void remove_input(void *argument) {
  const Call *call = argument;
  api_require(call->network, "network");
  api_require(call->value, "value");
  network_remove_input(call->network, call->value);
}

ferrule_status ferrule_network_remove_input(ferrule_network *network, ferrule_value *value) {
  return api_call(remove_input, &(Call){network, .value = value});
}

static void add_layer(void *argument) {
  const Call *call = argument;
  require_addition(call);
  const LayerKind *kind = layer_kind_find(call->name);
  *(ferrule_layer **)call->result =
      network_add_layer(call->network, kind, call->inputs, call->input_count, kind->outputs);
}

ferrule_status ferrule_network_add_layer(ferrule_network *network, const char *kind, ferrule_value *const *inputs,
                                         int32_t input_count, ferrule_layer **layer) {
  return api_call(
      add_layer, &(Call){network, .name = kind, .inputs = inputs, .input_count = input_count, .result = (void *)layer});
}

static void add_node(void *argument) {
  const Call *call = argument;
  require_addition(call);
  api_require(call->domain, "domain");
  *(ferrule_layer **)call->result = network_add_node(call->network, call->domain, call->name, call->number,
                                                     call->inputs, call->input_count, call->output_count);
}

ferrule_status ferrule_network_add_node(ferrule_network *network, const char *domain, const char *op_type,
                                        int32_t opset, ferrule_value *const *inputs, int32_t input_count,
                                        int32_t output_count, ferrule_layer **layer) {
  return api_call(add_node, &(Call){network, .name = op_type, .domain = domain, .number = opset, .inputs = inputs,
                                    .input_count = input_count, .output_count = output_count, .result = (void *)layer});
}

static void add_plugin(void *argument) {
  const Call *call = argument;
  require_addition(call);
  if (call->number > 0) api_require(call->data, "fields");
  *(ferrule_layer **)call->result = network_add_plugin(call->network, call->name, call->data, call->number,
                                                       call->inputs, call->input_count, call->output_count);
}

ferrule_status ferrule_network_add_plugin(ferrule_network *network, const char *name, const ferrule_tensor *fields,
                                          int32_t field_count, ferrule_value *const *inputs, int32_t input_count,
                                          int32_t output_count, ferrule_layer **layer) {
  return api_call(add_plugin,
                  &(Call){network, .name = name, .data = fields, .number = field_count, .inputs = inputs,
                          .input_count = input_count, .output_count = output_count, .result = (void *)layer});
}

static void list_plugins(void *result) {
  api_require(result, "json");
  Arena *scratch = arena_open();
  json_t *list = json_own(scratch, json_array());
  plugins_describe(list);
  *(char **)result = json_export(list);
  arena_close(scratch);
}

ferrule_status ferrule_plugin_list(char **json) { return api_call(list_plugins, (void *)json); }

static void set_input(void *argument) {
  const Call *call = argument;
  api_require(call->layer, "layer");
  layer_connect(call->layer, call->number, call->value);
}

ferrule_status ferrule_layer_set_input(ferrule_layer *layer, int32_t index, ferrule_value *value) {
  return api_call(set_input, &(Call){.layer = layer, .number = index, .value = value});
}

static void mark_output(void *argument) {
  const Call *call = argument;
  api_require(call->network, "network");
  api_require(call->value, "value");
  network_mark_output(call->network, call->value, call->number);
}

ferrule_status ferrule_network_mark_output(ferrule_network *network, ferrule_value *value, int marked) {
  return api_call(mark_output, &(Call){network, .value = value, .number = marked});
}

static void name_weights(void *argument) {
  const Call *call = argument;
  api_require(call->network, "network");
  api_require(call->data, "data");
  api_require(call->name, "name");
  table_put_pointer(&call->network->weight_names, call->data, arena_string(call->network->arena, call->name));
}

ferrule_status ferrule_network_name_weights(ferrule_network *network, const void *data, const char *name) {
  return api_call(name_weights, &(Call){network, .data = data, .name = name});
}

// ---- Looking at one ----

static ferrule_value *value_in(const Values *values, int32_t index) {
  return index >= 0 && index < values->count ? values->items[index] : NULL;
}

int32_t ferrule_network_layer_count(const ferrule_network *network) { return network ? network->layers.count : 0; }

ferrule_layer *ferrule_network_layer(const ferrule_network *network, int32_t index) {
  return index >= 0 && index < ferrule_network_layer_count(network) ? network->layers.items[index] : NULL;
}

int32_t ferrule_network_value_count(const ferrule_network *network, ferrule_side side) {
  return !network                 ? 0
         : side == FERRULE_INPUT  ? network->inputs.count
         : side == FERRULE_OUTPUT ? network->outputs.count
                                  : 0;
}

ferrule_value *ferrule_network_value(const ferrule_network *network, ferrule_side side, int32_t index) {
  if (!ferrule_network_value_count(network, side)) return NULL;
  return value_in(side == FERRULE_INPUT ? &network->inputs : &network->outputs, index);
}

int32_t ferrule_layer_value_count(const ferrule_layer *layer, ferrule_side side) {
  return !layer ? 0 : side == FERRULE_INPUT ? layer->inputs.count : side == FERRULE_OUTPUT ? layer->outputs.count : 0;
}

ferrule_value *ferrule_layer_value(const ferrule_layer *layer, ferrule_side side, int32_t index) {
  if (!ferrule_layer_value_count(layer, side)) return NULL;
  return value_in(side == FERRULE_INPUT ? &layer->inputs : &layer->outputs, index);
}

// ---- Using one ----

static void check(void *argument) {
  const Call *call = argument;
  api_require(call->network, "network");
  Arena *scratch = arena_open();
  Options *options = options_derive(scratch, api_options(scratch, call->options));
  const Model model = network_model(scratch, call->network, options);
  onnx_import(scratch, model.onnx,
              &(ImportOptions){.ranges = options->ranges.items, .range_count = options->ranges.count});
  arena_close(scratch);
}

ferrule_status ferrule_network_check(ferrule_network *network, const ferrule_options *options) {
  return api_call(check, &(Call){network, .options = options});
}

static void build(void *argument) {
  const Call *call = argument;
  api_require(call->network, "network");
  api_require(call->result, "engine");
  Arena *scratch = arena_open();
  Options *options = options_derive(scratch, api_options(scratch, call->options));
  const Model model = network_model(scratch, call->network, options);
  *(ferrule_engine **)call->result = api_build(model, call->network->parsed, options);
  arena_close(scratch);
}

ferrule_status ferrule_network_build(ferrule_network *network, const ferrule_options *options,
                                     ferrule_engine **engine) {
  return api_call(build, &(Call){network, .options = options, .result = (void *)engine});
}

static void serialize(void *argument) {
  Call *call = argument;
  api_require(call->network, "network");
  api_require(call->result, "bytes and size");
  const Bytes file = network_file(call->network);
  *(const void **)call->result = file.data;
  call->size = file.size;
}

ferrule_status ferrule_network_serialize(ferrule_network *network, void **bytes, size_t *size) {
  Call call = {network, .result = size ? (void *)bytes : NULL};
  const ferrule_status status = api_call(serialize, &call);
  if (!status && size) *size = call.size;
  return status;
}

// ---- Its engine ----

typedef struct Conversion {
  const ferrule_engine *engine;
  const char *tensor;
  ferrule_conversion direction;
  int64_t batch;
  ferrule_shape *shape;
} Conversion;

static void convert_shape(void *argument) {
  const Conversion *call = argument;
  api_require(call->engine, "engine");
  api_require(call->tensor, "tensor");
  api_require(call->shape, "shape");
  api_require_index((int32_t)call->direction, FERRULE_TO_STRIDES + 1, "conversion");
  ferrule_shape shape = {.rank = call->shape->rank};
  api_read_extents(shape.rank, call->shape->dims, shape.dims, call->tensor);
  const PortView view = view_read(engine_network(call->engine->engine), call->tensor);
  Cleanup note;
  note_push(&note, call->tensor);
  view_convert(&view, call->direction, call->batch, &shape);
  cleanup_pop(&note);
  *call->shape = shape;
}

ferrule_status ferrule_engine_convert_shape(const ferrule_engine *engine, const char *tensor,
                                            ferrule_conversion conversion, int64_t batch, ferrule_shape *shape) {
  return api_call(convert_shape, &(Conversion){engine, tensor, conversion, batch, shape});
}
