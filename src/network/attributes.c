// The attributes of networks, layers and values: checking, keeping and defaults.
#include <inttypes.h>
#include <math.h>

#include "network/ports.h"

enum { MOST_NUMBERS = 1 << 28 };

const Property network_properties[] = {{"name", FERRULE_TEXT, .is_label = true},
                                       {"batch", FERRULE_INTEGER, .choices = "explicit|implicit|either"},
                                       {"max_batch", .kind = FERRULE_INTEGER},
                                       {"narrow_integers", .kind = FERRULE_INTEGER},
                                       {"allows_tf32", FERRULE_INTEGER, .is_label = true},
                                       {0}};

const Property value_properties[] = {{"name", FERRULE_TEXT, .is_label = true},
                                     {"type", FERRULE_INTEGER, .is_type = true},
                                     {"shape", .kind = FERRULE_INTEGERS},
                                     {"axis_names", .kind = FERRULE_TEXTS},
                                     {"formats", FERRULE_INTEGER, .number = 1, .is_label = true},
                                     {"range", .kind = FERRULE_REALS},
                                     {"shape_values", FERRULE_INTEGERS, .is_label = true},
                                     {0}};

const Property layer_properties[] = {
    {"name", FERRULE_TEXT, .is_label = true},
    {"metadata", FERRULE_TEXT, .is_label = true},
    {"precision", FERRULE_INTEGER, .usual = USUAL_UNSET, .is_type = true, .is_label = true},
    {"output_type.", FERRULE_INTEGER, .usual = USUAL_UNSET, .is_type = true},
    {0}};

static const char *const kind_names[] = {"nothing",  "an integer",   "a number", "text",
                                         "integers", "real numbers", "texts",    "weights"};

// ---- Keeping ----

const Property *property_find(const Property *properties, const Property *more, const char *name) {
  for (const Property *row = properties; row && row->name; ++row) {
    const size_t length = strlen(row->name);
    if (row->name[length - 1] == '.' ? !strncmp(row->name, name, length) : !strcmp(row->name, name)) return row;
  }
  if (!more) fail(FERRULE_INVALID_ARGUMENT, "there is no attribute '%s'", name);
  return property_find(more, NULL, name);
}

Setting *part_find(const Part *part, const char *name) {
  vec_each (setting, &part->settings) {
    if (setting->attribute.kind && !strcmp(setting->attribute.name, name)) return setting;
  }
  return NULL;
}

int64_t part_integer(const Part *part, const char *name, int64_t absent) {
  const Setting *setting = part_find(part, name);
  return setting ? *(const int64_t *)setting->attribute.values : absent;
}

const char *part_text(const Part *part, const char *name, const char *absent) {
  const Setting *setting = part_find(part, name);
  return setting ? setting->attribute.values : absent;
}

static ferrule_attribute integer_attribute(Arena *arena, const char *name, int64_t number) {
  return (ferrule_attribute){name, FERRULE_INTEGER, 1, arena_copy(arena, &number, sizeof number)};
}

static ferrule_attribute text_attribute(const char *name, const char *text) {
  return (ferrule_attribute){name, FERRULE_TEXT, (int64_t)strlen(text), text};
}

static const ferrule_tensor *copy_weights(Arena *arena, const ferrule_tensor *given) {
  if (!dtype_is_valid(given->dtype) || given->rank < 0 || given->rank > MAX_RANK || (given->rank && !given->dims))
    fail(FERRULE_INVALID_ARGUMENT, "the weights have no valid type and rank");
  int64_t count = 1;
  for (int axis = 0; axis < given->rank; ++axis) {
    if (given->dims[axis] < 0) fail(FERRULE_INVALID_ARGUMENT, "the weights have a negative size");
    count = checked_mul(count, given->dims[axis]);
  }
  if (count && !given->data) fail(FERRULE_INVALID_ARGUMENT, "the %" PRId64 " weights have no address", count);
  const ferrule_tensor copy = {"", given->dtype, given->rank,
                               arena_copy(arena, given->dims, (size_t)given->rank * sizeof *given->dims),
                               arena_copy(arena, given->data, weights_bytes((DType)given->dtype, count))};
  return arena_copy(arena, &copy, sizeof copy);
}

static ferrule_attribute copy_attribute(Arena *arena, ferrule_attribute a) {
  a.name = arena_string(arena, a.name);
  const bool is_list = a.kind >= FERRULE_INTEGERS && a.kind <= FERRULE_TEXTS;
  if (!is_list) a.count = a.kind != FERRULE_UNSET;
  if (a.count < 0 || a.count > MOST_NUMBERS || (a.count && !a.values))
    fail(FERRULE_INVALID_ARGUMENT, "attribute '%s' has no valid values", a.name);
  if (a.kind == FERRULE_TEXT) return text_attribute(a.name, arena_string(arena, a.values));
  a.values = a.kind == FERRULE_WEIGHTS ? copy_weights(arena, a.values)
                                       : arena_copy(arena, a.values, (size_t)a.count * sizeof(int64_t));
  for (int64_t i = 0; a.kind == FERRULE_TEXTS && i < a.count; ++i) {
    const char **text = (const char **)a.values + i;
    *text = arena_string(arena, *text ? *text : "");
  }
  return a;
}

static int64_t choice_number(const Property *row, const ferrule_attribute *a) {
  int64_t number = 0;
  for (const char *choice = row->choices; *choice; ++number) {
    const size_t length = strcspn(choice, "|");
    if (a->kind == FERRULE_TEXT ? (size_t)a->count == length && !strncmp(choice, a->values, length)
                                : *(const int64_t *)a->values == number)
      return number;
    choice += length + (choice[length] == '|');
  }
  fail(FERRULE_INVALID_ARGUMENT, "attribute '%s' must be one of %s", a->name, row->choices);
}

const Property *part_set(Part *part, const Property *properties, const Property *more, const ferrule_attribute *given) {
  Arena *arena = part->network->arena;
  if (!given->name || given->kind < FERRULE_UNSET || given->kind > FERRULE_WEIGHTS)
    fail(FERRULE_INVALID_ARGUMENT, "an attribute needs a name and a valid kind");
  const Property *row = property_find(properties, more, given->name);
  Setting setting = {copy_attribute(arena, *given), NULL, NULL, 0};
  ferrule_attribute *a = &setting.attribute;
  if (row->choices && (a->kind == FERRULE_TEXT || a->kind == FERRULE_INTEGER))
    *a = integer_attribute(arena, a->name, choice_number(row, a));
  if (row->kind && a->kind && a->kind != row->kind)
    fail(FERRULE_INVALID_ARGUMENT, "attribute '%s' takes %s, not %s", a->name, kind_names[row->kind],
         kind_names[a->kind]);
  if (row->is_type && a->kind && !dtype_is_valid(*(const int64_t *)a->values))
    fail(FERRULE_INVALID_ARGUMENT, "attribute '%s' is not given a valid type", a->name);
  if (a->kind == FERRULE_WEIGHTS) setting.origin = ((const ferrule_tensor *)given->values)->data;
  vec_each (earlier, &part->settings) {
    if (strcmp(earlier->attribute.name, a->name) != 0) continue;
    *earlier = setting;
    return row;
  }
  vec_push(arena, &part->settings, setting);
  return row;
}

// ---- Setting ----

void network_set(ferrule_network *network, const ferrule_attribute *attribute) {
  if (!part_set(&network->part, network_properties, NULL, attribute)->is_label) network_forget_sketch(network);
  network->is_edited |= !strcmp(attribute->name, "name");
}

// "padding_nd" is both "pre_padding" and "post_padding".
static void set_one(ferrule_layer *layer, ferrule_attribute attribute) {
  if (attribute.name && !strcmp(attribute.name, "padding_nd")) {
    attribute.name = "pre_padding";
    set_one(layer, attribute);
    attribute.name = "post_padding";
  }
  const Property *row = part_set(&layer->part, layer_properties, layer->kind->properties, &attribute);
  if (row->input && row->input <= layer->inputs.count) layer_connect(layer, row->input - 1, NULL);
  if (row->replaces) part_set(&layer->part, layer->kind->properties, NULL, &(ferrule_attribute){.name = row->replaces});
  if (!row->is_label) layer_changed(layer);
  layer->part.network->is_edited |= strcmp(row->name, "precision") != 0 && strcmp(row->name, "metadata") != 0;
}

void layer_set(ferrule_layer *layer, const ferrule_attribute *attribute) {
  Cleanup note;
  note_push(&note, arena_printf(layer->part.network->arena, "layer '%s'", layer_name(layer)));
  if (layer->is_parsed && attribute->name && strncmp(attribute->name, "onnx.", strlen("onnx.")) != 0)
    property_find(layer_properties, NULL, attribute->name);
  set_one(layer, *attribute);
  cleanup_pop(&note);
}

static void check_value_attribute(const ferrule_attribute *a) {
  if (!a->name || !a->values) return;
  const double *range = a->values;
  if (!strcmp(a->name, "range") && a->kind == FERRULE_REALS &&
      (a->count != 2 || !(range[0] <= range[1]) || !isfinite(range[0]) || !isfinite(range[1])))
    fail(FERRULE_INVALID_ARGUMENT, "a range must be two finite numbers, in order");
  if (strcmp(a->name, "shape") != 0 || a->kind != FERRULE_INTEGERS) return;
  if (a->count > MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has at most %d axes", MAX_RANK);
  for (int axis = 0; axis < a->count; ++axis) {
    const int64_t extent = ((const int64_t *)a->values)[axis];
    if (extent < -1 || extent > MOST_TENSOR_ELEMENTS)
      fail(FERRULE_INVALID_ARGUMENT, "axis %d is given the extent %" PRId64, axis, extent);
  }
}

void value_set(ferrule_value *value, const ferrule_attribute *attribute) {
  ferrule_network *network = value->part.network;
  Cleanup note;
  note_push(&note, arena_printf(network->arena, "tensor '%s'", value_name(value)));
  check_value_attribute(attribute);
  const bool was_set = attribute->name && part_find(&value->part, attribute->name);
  const Property *row = part_set(&value->part, value_properties, NULL, attribute);
  if (!row->is_label && value->is_input) network_forget_sketch(network);
  if (!strcmp(row->name, "range") && value->producer && !strcmp(value->producer->kind->name, "cast"))
    layer_changed(value->producer);
  network->is_edited |= was_set || attribute->kind;
  cleanup_pop(&note);
}

// ---- Getting ----

static ferrule_attribute filled_list(Arena *arena, const char *name, int64_t count, int64_t first, int64_t step) {
  int64_t *numbers = arena_new(arena, int64_t, count);
  for (int64_t i = 0; i < count; ++i) numbers[i] = first + i * step;
  return (ferrule_attribute){name, FERRULE_INTEGERS, count, numbers};
}

static ferrule_attribute plain_get(const Part *part, const Property *row, const char *name) {
  Arena *arena = part->network->arena;
  const Setting *setting = part_find(part, name);
  if (setting) return setting->attribute;
  if (row->usual == USUAL_NUMBER && row->kind == FERRULE_INTEGER)
    return integer_attribute(arena, row->name, (int64_t)row->number);
  if (row->usual == USUAL_NUMBER && row->kind == FERRULE_REAL)
    return (ferrule_attribute){row->name, FERRULE_REAL, 1, &row->number};
  return (ferrule_attribute){row->name, FERRULE_UNSET, 0, NULL};
}

static ferrule_attribute parsed_weights(const ferrule_network *network, const char *name) {
  HostTensor *tensor = arena_new(network->arena, HostTensor, 1);
  if (!network->source.onnx || !onnx_weight(network->arena, network->source.onnx, name, tensor))
    return (ferrule_attribute){"weights.", FERRULE_UNSET, 0, NULL};
  const int64_t count = host_tensor_count(tensor);
  if (weights_bytes(tensor->type, 2) == 1) {
    const uint8_t *elements = tensor->data;
    uint8_t *packed = arena_new(network->arena, uint8_t, (count + 1) / 2);
    for (int64_t i = 0; i < count; ++i) packed[i / 2] |= (uint8_t)((elements[i] & 15) << i % 2 * 4);
    tensor->data = packed;
  }
  const ferrule_tensor weights = {"", (ferrule_dtype)tensor->type, tensor->rank, tensor->dims, tensor->data};
  return (ferrule_attribute){"weights.", FERRULE_WEIGHTS, 1, arena_copy(network->arena, &weights, sizeof weights)};
}

ferrule_attribute network_get(ferrule_network *network, const char *name) {
  if (!strncmp(name, "weights.", strlen("weights."))) return parsed_weights(network, name + strlen("weights."));
  if (!strcmp(name, "has_implicit_batch")) {
    vec_each (output, &network->outputs) {
      if (part_integer(&network->part, "batch", 0) == BATCH_EITHER && !network->source.onnx) value_resolve(*output);
    }
    return integer_attribute(network->arena, "has_implicit_batch", network_lead(network));
  }
  if (!strcmp(name, "name")) return text_attribute("name", part_text(&network->part, name, "Unnamed Network 0"));
  return plain_get(&network->part, property_find(network_properties, NULL, name), name);
}

static int64_t usual_channel_axis(const ferrule_layer *layer) {
  value_require(layer->inputs.items[0]);
  return max_i64(layer->inputs.items[0]->shape.rank - network_lead(layer->part.network) - 3, 0);
}

// The row of the attribute that says which operation an ONNX node is, if `name` is that attribute; else NULL.
static const Property *operation_row(const ferrule_layer *layer, const char *name) {
  if (strcmp(name, "op") != 0 && strcmp(name, "activation_type") != 0 && strcmp(name, "pooling_type") != 0) return NULL;
  return node_choice(layer) ? property_find(layer_kind_find(node_resembles(layer))->properties, NULL, name) : NULL;
}

ferrule_attribute layer_get(ferrule_layer *layer, const char *name) {
  enum { MOST_ORDERED_AXES = 8 };
  Arena *arena = layer->part.network->arena;
  const bool is_node = layer->kind == &node_kind;
  if (!strcmp(name, "name")) return text_attribute("name", layer_name(layer));
  if (!strcmp(name, "kind")) return text_attribute("kind", is_node ? node_resembles(layer) : layer->kind->name);
  if (!strcmp(name, "op_type")) return text_attribute("op_type", is_node ? layer->node.op_type : "");
  const Property *operation = is_node ? operation_row(layer, name) : NULL;
  if (operation) {
    const ferrule_attribute choice = text_attribute(operation->name, node_choice(layer));
    return integer_attribute(arena, operation->name, choice_number(operation, &choice));
  }
  if (!strcmp(name, "padding_nd")) name = "pre_padding";
  Cleanup note;
  note_push(&note,
            is_node ? arena_printf(arena, "layer '%s', which is an ONNX node", layer_name(layer)) : layer_name(layer));
  const Property *row = property_find(layer_properties, layer->kind->properties, name);
  cleanup_pop(&note);
  if (part_find(&layer->part, name)) return plain_get(&layer->part, row, name);
  switch (row->usual) {
  case USUAL_FOR_WINDOW:
    return filled_list(arena, row->name, layer_get(layer, layer->kind->properties->name).count, (int64_t)row->number,
                       0);
  case USUAL_CHANNEL_AXIS: return integer_attribute(arena, row->name, usual_channel_axis(layer));
  case USUAL_CHANNEL_BIT: return integer_attribute(arena, row->name, INT64_C(1) << usual_channel_axis(layer));
  case USUAL_ORDER: return filled_list(arena, row->name, MOST_ORDERED_AXES, 0, 1);
  default: return plain_get(&layer->part, row, name);
  }
}

ferrule_attribute value_get(ferrule_value *value, const char *name) {
  Arena *arena = value->part.network->arena;
  if (!strcmp(name, "name")) return text_attribute("name", value_name(value));
  if (!strcmp(name, "is_input")) return integer_attribute(arena, "is_input", value->is_input);
  if (!strcmp(name, "is_output")) return integer_attribute(arena, "is_output", value_is_output(value));
  if (!strcmp(name, "is_shape_tensor"))
    return integer_attribute(arena, "is_shape_tensor", value_is_shape_tensor(value));
  if (!strcmp(name, "type")) return integer_attribute(arena, "type", port_outer_type(value));
  if (strcmp(name, "shape") != 0) return plain_get(&value->part, property_find(value_properties, NULL, name), name);
  const OnnxType type = port_declared(arena, value);
  return (ferrule_attribute){"shape", type.rank < 0 ? FERRULE_UNSET : FERRULE_INTEGERS, max_i64(type.rank, 0),
                             type.dims};
}
