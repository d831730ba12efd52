// Plugins as layers. TensorRT's own are operators of the importer, and those that a library has registered get their
// fields as tensors.
#include "base/plugin.h"
#include "network/emitter.h"

typedef struct BuiltIn {
  const char *name, *version;
  int outputs;
  const char *fields; // each is NAME:TYPE and a space. The type is i or f for a number, and I or F for a list
} BuiltIn;

#define BATCHED_NMS_FIELDS                                                                                             \
  "shareLocation:i backgroundLabelId:i numClasses:i topK:i keepTopK:i scoreThreshold:f iouThreshold:f "                \
  "isNormalized:i clipBoxes:i scoreBits:i caffeSemantics:i "

#define EFFICIENT_NMS_FIELDS                                                                                           \
  "score_threshold:f iou_threshold:f max_output_boxes:i background_class:i score_activation:i class_agnostic:i "       \
  "box_coding:i "

static const BuiltIn built_ins[] = {
    {"EfficientNMS_TRT", "1", 4, EFFICIENT_NMS_FIELDS},
    {"EfficientIdxNMS_TRT", "1", 5, EFFICIENT_NMS_FIELDS},
    {"EfficientRotatedNMS_TRT", "1", 4, EFFICIENT_NMS_FIELDS},
    {"BatchedNMS_TRT", "1", 4, BATCHED_NMS_FIELDS},
    {"BatchedNMSDynamic_TRT", "1", 4, BATCHED_NMS_FIELDS},
    {"GroupNormalizationPlugin", "1", 1, "eps:f num_groups:i "},
    {"InstanceNormalization_TRT", "1", 1, "epsilon:f scales:F bias:F relu:i alpha:f "},
    {"ModulatedDeformConv2d", "1", 1, "stride:I padding:I dilation:I group:i deformable_group:i "},
    {"MultiscaleDeformableAttnPlugin_TRT", "1", 1, ""},
    {"ROIAlign_TRT", "1", 1,
     "coordinate_transformation_mode:i mode:i output_height:i output_width:i sampling_ratio:i spatial_scale:f "},
};

static const char *next_field(const char *field) { return strchr(field, ' ') + 1; }
static size_t name_length(const char *field) { return strcspn(field, ":"); }
static char type_letter(const char *field) { return field[name_length(field) + 1]; }

void plugins_describe(json_t *list) {
  const ferrule_plugin *plugin;
  for (int i = 0; (plugin = plugin_at(i)); ++i) {
    const char *text = PLUGIN_MEMBER(plugin, describe) ? plugin->describe(plugin) : "[]";
    json_t *creators = json_add(list, json_loads(text, 0, NULL));
    if (json_array_extend(list, creators))
      fail(FERRULE_INVALID_ARGUMENT, "the plugin %s gives no JSON list", plugin->op_type);
    json_array_remove(list, json_array_size(list) - json_array_size(creators) - 1);
  }
  for (const BuiltIn *row = built_ins; row < built_ins + COUNT_OF(built_ins); ++row) {
    json_t *entry = json_add(list, json_pack("{ss ss ss sb si}", "name", row->name, "version", row->version,
                                             "namespace", "", "built_in", 1, "outputs", row->outputs));
    json_t *fields = json_put(entry, "fields", json_array());
    for (const char *field = row->fields; *field; field = next_field(field))
      json_add(fields, json_pack("{ss# ss}", "name", field, (int)name_length(field), "type",
                                 strchr("iI", type_letter(field)) ? "int32" : "float32"));
  }
}

static int64_t element_count(const ferrule_tensor *field) {
  if (!field->name || !dtype_is_valid(field->dtype) || field->rank < 0 || field->rank > 1 ||
      (field->rank && !field->dims))
    fail(FERRULE_INVALID_ARGUMENT, "a plugin's field needs a name, a type and at most one axis");
  const int64_t count = field->rank ? field->dims[0] : 1;
  if (count < 0 || count > INT32_MAX || (count && !field->data))
    fail(FERRULE_INVALID_ARGUMENT, "field '%s' has no valid data", field->name);
  return count;
}

// The attribute that the operator reads. A field that the plugin does not have is refused.
static ferrule_attribute as_attribute(Arena *arena, const BuiltIn *row, const ferrule_tensor *given) {
  const int64_t count = element_count(given);
  const char *field = row->fields;
  while (*field && (name_length(field) != strlen(given->name) || strncmp(field, given->name, name_length(field)) != 0))
    field = next_field(field);
  if (!*field) fail(FERRULE_INVALID_ARGUMENT, "the plugin %s has no field '%s'", row->name, given->name);
  const bool is_list = strchr("IF", type_letter(field)), is_real = strchr("fF", type_letter(field));
  if (!is_list && !count) fail(FERRULE_INVALID_ARGUMENT, "field '%s' is empty", given->name);
  int64_t *integers = arena_new(arena, int64_t, count);
  double *reals = arena_new(arena, double, count);
  const void *data =
      arena_copy(arena, given->data, (size_t)(is_list ? count : 1) * (size_t)dtype_bytes((DType)given->dtype));
  for (int64_t i = 0; i < (is_list ? count : 1); ++i) {
    integers[i] = element_get_int((DType)given->dtype, data, i);
    reals[i] = element_get_double((DType)given->dtype, data, i);
  }
  return (ferrule_attribute){arena_printf(arena, "onnx.%s", given->name),
                             is_real   ? (is_list ? FERRULE_REALS : FERRULE_REAL)
                             : is_list ? FERRULE_INTEGERS
                                       : FERRULE_INTEGER,
                             count, is_real ? (const void *)reals : integers};
}

static int count_outputs(const ferrule_plugin *plugin, const ferrule_tensor *fields, int field_count) {
  int32_t count = 0;
  if (!PLUGIN_MEMBER(plugin, count_outputs))
    fail(FERRULE_INVALID_ARGUMENT, "the plugin %s does not say how many outputs it has", plugin->op_type);
  plugin_check(plugin, FERRULE_INVALID_ARGUMENT, plugin->count_outputs(plugin, fields, field_count, &count));
  return count;
}

ferrule_layer *network_add_plugin(ferrule_network *network, const char *name, const ferrule_tensor *fields,
                                  int field_count, ferrule_value *const *inputs, int input_count, int output_count) {
  const ferrule_plugin *plugin = plugin_find(ANY_DOMAIN, name);
  const BuiltIn *row = built_ins;
  while (row < built_ins + COUNT_OF(built_ins) && strcmp(row->name, name) != 0) ++row;
  if (!plugin && row == built_ins + COUNT_OF(built_ins)) fail(FERRULE_UNSUPPORTED, "there is no plugin named %s", name);
  Arena *scratch = arena_open();
  Vec(ferrule_attribute) attributes = {0};
  for (const ferrule_tensor *field = fields; field_count > 0 && field < fields + field_count; ++field) {
    element_count(field);
    if (plugin)
      vec_push(scratch, &attributes,
               (ferrule_attribute){arena_printf(scratch, "onnx.%s", field->name), FERRULE_WEIGHTS, 1, field});
    else if (strcmp(field->name, "plugin_version") != 0 && strcmp(field->name, "plugin_namespace") != 0)
      vec_push(scratch, &attributes, as_attribute(scratch, row, field));
  }
  if (!output_count) output_count = plugin ? count_outputs(plugin, fields, field_count) : row->outputs;
  ferrule_layer *layer = network_add_node(network, PLUGIN_DOMAIN, name, 1, inputs, input_count, output_count);
  vec_each (attribute, &attributes) layer_set(layer, attribute);
  arena_close(scratch);
  return layer;
}
