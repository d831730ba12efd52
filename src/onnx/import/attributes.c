// A node's attributes, as lowerings read them.
#include <inttypes.h>

#include "onnx/import/importer.h"

static const OnnxAttribute *named(const OnnxAttribute *attributes, int count, const char *name) {
  for (int i = 0; i < count; ++i)
    if (!strcmp(attributes[i].name, name)) return &attributes[i];
  return NULL;
}

static const OnnxAttribute *resolve(const Scope *scope, const OnnxAttribute *attribute) {
  if (!attribute || !attribute->reference) return attribute;
  if (!scope->call)
    fail(FERRULE_INVALID_MODEL, "attribute '%s' refers to a function's, outside any function", attribute->name);
  const OnnxNode *call = scope->call->node;
  const OnnxAttribute *given =
      resolve(scope->call->scope, named(call->attributes, call->attribute_count, attribute->reference));
  if (!given) given = named(scope->function->defaults, scope->function->default_count, attribute->reference);
  return given && !given->reference ? given : NULL;
}

bool has_attribute(Lowering *l, const char *name) {
  const OnnxNode *node = l->state->node;
  return resolve(l->state->scope, named(node->attributes, node->attribute_count, name)) != NULL;
}

const OnnxAttribute *read_any_attribute(Lowering *l, const char *name) {
  const OnnxNode *node = l->state->node;
  const OnnxAttribute *attribute = named(node->attributes, node->attribute_count, name);
  if (attribute) l->state->attributes_read[attribute - node->attributes] = true;
  return resolve(l->state->scope, attribute);
}

void ignore_attribute(Lowering *l, const char *name) { read_any_attribute(l, name); }

const OnnxAttribute *read_attribute(Lowering *l, const char *name, AttributeType type) {
  static const char *const descriptions[] = {[ATTRIBUTE_FLOAT] = "a float",
                                             [ATTRIBUTE_INT] = "an integer",
                                             [ATTRIBUTE_STRING] = "a string",
                                             [ATTRIBUTE_TENSOR] = "a tensor",
                                             [ATTRIBUTE_GRAPH] = "a graph",
                                             [ATTRIBUTE_FLOATS] = "a list of floats",
                                             [ATTRIBUTE_INTS] = "a list of integers",
                                             [ATTRIBUTE_STRINGS] = "a list of strings",
                                             [ATTRIBUTE_SPARSE_TENSOR] = "a sparse tensor",
                                             [ATTRIBUTE_TYPE] = "a type"};
  const OnnxAttribute *attribute = read_any_attribute(l, name);
  if (attribute && attribute->type != (int)type)
    fail(FERRULE_INVALID_MODEL, "attribute '%s' must be %s", name, descriptions[type]);
  return attribute;
}

void require_attributes_read(const Lowering *l) {
  const OnnxNode *node = l->state->node;
  // ONNX leaves names that start with two underscores to tools.
  for (int i = 0; i < node->attribute_count; ++i)
    if (!l->state->attributes_read[i] && strncmp(node->attributes[i].name, "__", 2) != 0 &&
        resolve(l->state->scope, &node->attributes[i]))
      fail(FERRULE_UNSUPPORTED, "attribute '%s' is not known in opset %d", node->attributes[i].name, l->opset);
}

static const OnnxAttribute *read_required(Lowering *l, const char *name, AttributeType type) {
  const OnnxAttribute *attribute = read_attribute(l, name, type);
  if (!attribute) fail(FERRULE_INVALID_MODEL, "attribute '%s' is missing", name);
  return attribute;
}

int64_t attribute_int(Lowering *l, const char *name, int64_t absent) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_INT);
  return attribute ? attribute->integer : absent;
}

int64_t required_int(Lowering *l, const char *name) { return read_required(l, name, ATTRIBUTE_INT)->integer; }

float attribute_float(Lowering *l, const char *name, float absent) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_FLOAT);
  return attribute ? attribute->real : absent;
}

const char *attribute_string(Lowering *l, const char *name, const char *absent) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_STRING);
  return attribute ? attribute->string : absent;
}

IntList attribute_ints(Lowering *l, const char *name) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_INTS);
  return attribute ? (IntList){attribute->list, attribute->count} : (IntList){0};
}

FloatList attribute_floats(Lowering *l, const char *name) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_FLOATS);
  return attribute ? (FloatList){attribute->list, attribute->count} : (FloatList){0};
}

StringList attribute_strings(Lowering *l, const char *name) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_STRINGS);
  return attribute ? (StringList){(const char *const *)attribute->list, attribute->count} : (StringList){0};
}

bool attribute_tensor(Lowering *l, const char *name, HostTensor *tensor) {
  const OnnxAttribute *attribute = read_attribute(l, name, ATTRIBUTE_TENSOR);
  if (attribute) *tensor = tensor_decode(l->arena, attribute->tensor);
  return attribute != NULL;
}

const OnnxGraph *attribute_graph(Lowering *l, const char *name) {
  return read_required(l, name, ATTRIBUTE_GRAPH)->graph;
}

DType attribute_dtype(Lowering *l, const char *name, DType absent) {
  const int64_t type = attribute_int(l, name, 0);
  return type ? require_element_type(type) : absent;
}

int attribute_choice(Lowering *l, const char *name, const char *choices) {
  const char *value = attribute_string(l, name, NULL);
  if (!value) return 0;
  const char *choice = choices;
  for (int position = 0;; ++position) {
    const size_t length = strcspn(choice, "|");
    if (length == strlen(value) && !strncmp(choice, value, length)) return position;
    if (!choice[length]) fail(FERRULE_INVALID_MODEL, "attribute '%s' is '%s', not one of %s", name, value, choices);
    choice += length + 1;
  }
}

int attribute_axis(Lowering *l, const char *name, int64_t absent, int rank) {
  return normalize_axis(attribute_int(l, name, absent), rank);
}

void attribute_int_array(Lowering *l, const char *name, int count, int64_t absent, int64_t *values) {
  const IntList list = attribute_ints(l, name);
  if (list.count && list.count != count)
    fail(FERRULE_INVALID_MODEL, "attribute '%s' has %d numbers, not %d", name, list.count, count);
  for (int i = 0; i < count; ++i) {
    values[i] = list.count ? list.items[i] : absent;
    if (list.count && (values[i] > MOST_EXTENT || values[i] < -MOST_EXTENT))
      fail(FERRULE_LIMIT_EXCEEDED, "attribute '%s' holds %" PRId64 ", which is too large", name, values[i]);
  }
}

void inline_graph_attribute(Lowering *l, const char *name, Value *const *inputs, int input_count, Value **outputs,
                            int output_count) {
  const OnnxGraph *graph = attribute_graph(l, name);
  Datum *data = arena_new(importer_of(l)->scratch, Datum, input_count + output_count), *results = data + input_count;
  for (int i = 0; i < input_count; ++i) {
    const int64_t declared = i < graph->input_count ? graph->inputs[i].type.element : 0;
    const bool half = inputs[i]->type == DTYPE_F32 && (declared == DTYPE_F16 || declared == DTYPE_BF16);
    data[i] = tensor_datum(inputs[i], half ? (DType)declared : inputs[i]->type);
  }
  lower_subgraph(l, graph, data, input_count, results, output_count);
  for (int i = 0; i < output_count; ++i) {
    if (results[i].kind != FERRULE_TENSOR) fail(FERRULE_INVALID_MODEL, "output %d of '%s' is not a tensor", i, name);
    outputs[i] = results[i].tensor;
  }
}
