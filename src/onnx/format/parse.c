// ModelProto and the messages within it, other than tensors.
#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "onnx/format/fields.h"
#include "onnx/format/model.h"
#include "onnx/format/wire.h"

typedef struct Parser {
  Arena *arena;
  OnnxModel *model;
  int64_t structure_bytes, nodes;
  int depth;
} Parser;

static void parse_graph(Parser *p, Bytes message, OnnxGraph *graph);

// Two bytes of a file can make the parser allocate a whole record, so records are counted against a limit before they
// are allocated.
static void *records(Parser *p, int64_t count, size_t size) {
  enum { OVERHEAD = 16 };
  p->structure_bytes += count * (int64_t)size + OVERHEAD;
  if (p->structure_bytes > MOST_STRUCTURE_BYTES)
    fail(FERRULE_LIMIT_EXCEEDED, "the model's structure, without its weights, takes more than %d MiB",
         MOST_STRUCTURE_BYTES >> 20);
  return arena_alloc(p->arena, (size_t)count, size);
}

static const char *parse_domain(Parser *p, const Field *field) {
  const char *domain = field_string(p->arena, field);
  return strcmp(domain, "ai.onnx") != 0 ? domain : "";
}

// ---- Types ----

static void parse_shape(Parser *p, Bytes message, OnnxType *type) {
  const int64_t rank = wire_count(message, SHAPE_DIM);
  if (rank > MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has more than %d axes", MAX_RANK);
  type->rank = 0;
  type->dims = records(p, rank, sizeof(int64_t));
  type->names = records(p, rank, sizeof(char *));
  for_each_field (dim, message) {
    if (dim.number != SHAPE_DIM) continue;
    const int axis = type->rank++;
    type->dims[axis] = -1;
    for_each_field (field, field_bytes(&dim)) {
      if (field.number == DIM_VALUE) type->dims[axis] = max_i64(field_int(&field), -1);
      if (field.number != DIM_NAME) continue;
      const char *name = field_string(p->arena, &field);
      if (*name && strcmp(name, "?") != 0) type->names[axis] = name;
    }
  }
}

static void parse_type_into(Parser *p, Bytes message, OnnxType *type);

static void parse_container(Parser *p, const Field *container, OnnxType *type) {
  const bool optional = container->number == TYPE_OPTIONAL;
  if (type->kind != FERRULE_TENSOR && (optional || type->kind != FERRULE_OPTIONAL_TENSOR)) {
    type->refusal = "sequences of anything but tensors, and optionals of optionals, are not supported";
    return;
  }
  type->kind = optional ? FERRULE_OPTIONAL_TENSOR : type->kind ? FERRULE_OPTIONAL_SEQUENCE : FERRULE_SEQUENCE;
  for_each_field (field, field_bytes(container)) {
    if (field.number == TYPE_ELEMENT) parse_type_into(p, field_bytes(&field), type);
  }
}

static void parse_type_into(Parser *p, Bytes message, OnnxType *type) {
  for_each_field (field, message) {
    if (field.number == TYPE_SEQUENCE || field.number == TYPE_OPTIONAL) parse_container(p, &field, type);
    if (field.number == TYPE_MAP) type->refusal = "maps are not supported";
    if (field.number == TYPE_OPAQUE) type->refusal = "opaque values are not supported";
    if (field.number == TYPE_SPARSE) type->refusal = "sparse tensors are supported only as constants";
    if (field.number != TYPE_TENSOR) continue;
    for_each_field (part, field_bytes(&field)) {
      if (part.number == TYPE_ELEMENT) type->element = field_int(&part);
      if (part.number == TYPE_SHAPE) parse_shape(p, field_bytes(&part), type);
    }
    if (type->element) type->refusal = element_type_refusal(type->element);
  }
}

static OnnxValue parse_value(Parser *p, Bytes message) {
  OnnxValue value = {.name = "", .type.rank = -1};
  for_each_field (field, message) {
    if (field.number == VALUE_NAME) value.name = field_string(p->arena, &field);
    if (field.number == VALUE_TYPE) parse_type_into(p, field_bytes(&field), &value.type);
  }
  return value;
}

// ---- Attributes ----

// A string attribute may hold any bytes. It is cut at the first zero.
static const char *attribute_text(Parser *p, const Field *field) {
  const Bytes bytes = field_bytes(field);
  return memcpy(arena_alloc(p->arena, bytes.size + 1, 1), bytes.data, bytes.size);
}

static void parse_list(Parser *p, Bytes message, OnnxAttribute *attribute) {
  if (attribute->type == ATTRIBUTE_STRINGS) {
    const char **strings = records(p, wire_count(message, HOLDS_STRINGS), 4 * sizeof(char *));
    for_each_field (field, message) {
      if (field.number == HOLDS_STRINGS) strings[attribute->count++] = attribute_text(p, &field);
    }
    attribute->list = (const void *)strings;
    return;
  }
  const bool floats = attribute->type == ATTRIBUTE_FLOATS;
  const size_t width = floats ? sizeof(float) : sizeof(int64_t);
  Numbers numbers = {
      .field.rest = message, .number = floats ? HOLDS_FLOATS : HOLDS_INTS, .type = floats ? WIRE_FIXED32 : WIRE_VARINT};
  uint8_t *list = records(p, numbers_count(numbers), width);
  for (uint64_t bits; numbers_next(&numbers, &bits);) memcpy(list + width * (size_t)attribute->count++, &bits, width);
  attribute->list = list;
}

static void parse_attribute_message(Parser *p, const Field *field, OnnxAttribute *attribute) {
  const Bytes message = field_bytes(field);
  if (field->number == HOLDS_GRAPH) {
    OnnxGraph *graph = records(p, 1, sizeof *graph);
    parse_graph(p, message, graph);
    attribute->graph = graph;
  } else if (field->number == HOLDS_VALUE_TYPE) {
    OnnxType *type = records(p, 1, sizeof *type);
    type->rank = -1;
    parse_type_into(p, message, type);
    attribute->value_type = type;
  } else {
    OnnxTensor *tensor = records(p, field->number == HOLDS_TENSOR ? 1 : 3, sizeof *tensor);
    *tensor = (field->number == HOLDS_TENSOR ? tensor_parse : sparse_tensor_parse)(p->arena, message, &p->model->files);
    attribute->tensor = tensor;
  }
}

static OnnxAttribute parse_attribute(Parser *p, Bytes message) {
  OnnxAttribute attribute = {.name = "", .string = ""};
  int implied = 0; // the oldest files leave the type out
  for_each_field (field, message) {
    switch (field.number) {
    case HOLDS_NAME: attribute.name = field_string(p->arena, &field); break;
    case HOLDS_FLOAT: attribute.real = field_float(&field); break;
    case HOLDS_INT: attribute.integer = field_int(&field); break;
    case HOLDS_STRING: attribute.string = attribute_text(p, &field); break;
    case HOLDS_TYPE: attribute.type = (int)field_int(&field); break;
    case HOLDS_REFERENCE: attribute.reference = field_string(p->arena, &field); break;
    case HOLDS_TENSOR:
    case HOLDS_SPARSE_TENSOR:
    case HOLDS_GRAPH:
    case HOLDS_VALUE_TYPE: parse_attribute_message(p, &field, &attribute); break;
    default: break;
    }
    if (field.number >= HOLDS_FLOAT && field.number <= HOLDS_STRINGS) implied = field.number - 1;
  }
  if (!attribute.type) attribute.type = implied;
  if (attribute.reference && !*attribute.reference) attribute.reference = NULL;
  if (attribute.type >= ATTRIBUTE_FLOATS && attribute.type <= ATTRIBUTE_STRINGS) parse_list(p, message, &attribute);
  const bool holds_tensor = attribute.type == ATTRIBUTE_TENSOR || attribute.type == ATTRIBUTE_SPARSE_TENSOR;
  if (!attribute.reference &&
      ((holds_tensor && !attribute.tensor) || (attribute.type == ATTRIBUTE_GRAPH && !attribute.graph) ||
       (attribute.type == ATTRIBUTE_TYPE && !attribute.value_type)))
    fail(FERRULE_INVALID_MODEL, "attribute '%s' has no value", attribute.name);
  return attribute;
}

// ---- Graphs ----

static OnnxNode parse_node(Parser *p, Bytes message) {
  OnnxNode node = {.name = "", .op_type = "", .overload = "", .domain = ""};
  node.inputs = records(p, wire_count(message, NODE_INPUT), sizeof(char *));
  node.outputs = records(p, wire_count(message, NODE_OUTPUT), sizeof(char *));
  node.attributes = records(p, wire_count(message, NODE_ATTRIBUTE), sizeof(OnnxAttribute));
  for_each_field (field, message) {
    switch (field.number) {
    case NODE_INPUT: node.inputs[node.input_count++] = field_string(p->arena, &field); break;
    case NODE_OUTPUT: node.outputs[node.output_count++] = field_string(p->arena, &field); break;
    case NODE_NAME: node.name = field_string(p->arena, &field); break;
    case NODE_OP_TYPE: node.op_type = field_string(p->arena, &field); break;
    case NODE_ATTRIBUTE: node.attributes[node.attribute_count++] = parse_attribute(p, field_bytes(&field)); break;
    case NODE_DOMAIN: node.domain = parse_domain(p, &field); break;
    case NODE_OVERLOAD: node.overload = field_string(p->arena, &field); break;
    default: break;
    }
  }
  if (!strncmp(node.domain, OWN_OPSET_DOMAIN, strlen(OWN_OPSET_DOMAIN))) {
    node.opset = (int)min_i64(max_i64(strtol(node.domain + strlen(OWN_OPSET_DOMAIN), NULL, 10), 1), INT32_MAX);
    node.domain = "";
  }
  for (int i = 0; i < node.output_count && !*node.name; ++i) node.name = node.outputs[i];
  return node;
}

static void parse_nodes(Parser *p, Bytes message, int number, OnnxGraph *graph) {
  const int64_t count = wire_count(message, number);
  p->nodes += count;
  if (p->nodes > MOST_NODES) fail(FERRULE_LIMIT_EXCEEDED, "the model has more than %d nodes", MOST_NODES);
  graph->nodes = records(p, count, sizeof(OnnxNode));
  for_each_field (field, message) {
    if (field.number == number) graph->nodes[graph->node_count++] = parse_node(p, field_bytes(&field));
  }
  graph_put_in_order(p->arena, graph);
}

static void parse_graph(Parser *p, Bytes message, OnnxGraph *graph) {
  if (++p->depth > MOST_NESTING) fail(FERRULE_LIMIT_EXCEEDED, "graphs nest more than %d deep", MOST_NESTING);
  const int64_t tensors = wire_count(message, GRAPH_INITIALIZER) + 3 * wire_count(message, GRAPH_SPARSE);
  graph->initializers = records(p, tensors, sizeof(OnnxTensor));
  graph->inputs = records(p, wire_count(message, GRAPH_INPUT), sizeof(OnnxValue));
  graph->outputs = records(p, wire_count(message, GRAPH_OUTPUT), sizeof(OnnxValue));
  for_each_field (field, message) {
    if (field.number == GRAPH_INITIALIZER || field.number == GRAPH_SPARSE)
      graph->initializers[graph->initializer_count++] =
          (field.number == GRAPH_SPARSE ? sparse_tensor_parse : tensor_parse)(p->arena, field_bytes(&field),
                                                                              &p->model->files);
    if (field.number == GRAPH_INPUT) graph->inputs[graph->input_count++] = parse_value(p, field_bytes(&field));
    if (field.number == GRAPH_OUTPUT) graph->outputs[graph->output_count++] = parse_value(p, field_bytes(&field));
  }
  parse_nodes(p, message, GRAPH_NODE, graph);
  --p->depth;
}

// An input that has an initializer takes that as its default. Older files list all their weights so.
static void set_defaulted_inputs_apart(Arena *arena, OnnxModel *model) {
  OnnxGraph *graph = &model->graph;
  Table initialized = {.arena = arena_open()};
  for (int i = 0; i < graph->initializer_count; ++i) table_put_string(&initialized, graph->initializers[i].name, graph);
  int kept = 0;
  for (int i = 0; i < graph->input_count; ++i)
    if (!table_get_string(&initialized, graph->inputs[i].name))
      graph->inputs[kept++] = graph->inputs[i];
    else
      vec_push(arena, &model->defaulted, graph->inputs[i]);
  graph->input_count = kept;
  arena_close(initialized.arena);
}

// ---- Models ----

static void parse_opset(Parser *p, Bytes message, Table *opsets) {
  const char *domain = "";
  int *version = records(p, 1, 16 * sizeof *version);
  for_each_field (field, message) {
    if (field.number == OPSET_DOMAIN) domain = parse_domain(p, &field);
    if (field.number == OPSET_VERSION) *version = (int)min_i64(max_i64(field_int(&field), 0), INT32_MAX);
  }
  table_put_string(opsets, domain, version);
}

typedef struct FunctionKey {
  Digest domain, name, overload;
} FunctionKey;

static FunctionKey function_key(const char *domain, const char *name, const char *overload) {
  return (FunctionKey){digest_of(domain, strlen(domain)), digest_of(name, strlen(name)),
                       digest_of(overload, strlen(overload))};
}

const OnnxFunction *model_find_function(const OnnxModel *model, const OnnxNode *node) {
  const FunctionKey key = function_key(node->domain, node->op_type, node->overload);
  return table_get(&model->functions, &key, sizeof key);
}

static void parse_function(Parser *p, Bytes message) {
  OnnxFunction *function = records(p, 1, sizeof *function);
  *function = (OnnxFunction){.name = "", .opsets.arena = p->arena};
  OnnxGraph *body = &function->body;
  body->inputs = records(p, wire_count(message, FUNCTION_INPUT), sizeof(OnnxValue));
  body->outputs = records(p, wire_count(message, FUNCTION_OUTPUT), sizeof(OnnxValue));
  function->defaults = records(p, wire_count(message, FUNCTION_DEFAULT), sizeof(OnnxAttribute));
  const char *domain = "", *overload = "";
  for_each_field (field, message) {
    switch (field.number) {
    case FUNCTION_NAME: function->name = field_string(p->arena, &field); break;
    case FUNCTION_DOMAIN: domain = parse_domain(p, &field); break;
    case FUNCTION_OVERLOAD: overload = field_string(p->arena, &field); break;
    case FUNCTION_INPUT: body->inputs[body->input_count++].name = field_string(p->arena, &field); break;
    case FUNCTION_OUTPUT: body->outputs[body->output_count++].name = field_string(p->arena, &field); break;
    case FUNCTION_OPSET: parse_opset(p, field_bytes(&field), &function->opsets); break;
    case FUNCTION_DEFAULT:
      function->defaults[function->default_count++] = parse_attribute(p, field_bytes(&field));
      break;
    default: break;
    }
  }
  parse_nodes(p, message, FUNCTION_NODE, body);
  const FunctionKey key = function_key(domain, function->name, overload);
  table_put(&p->model->functions, &key, sizeof key, function);
}

static bool starts_with(Bytes bytes, const char *prefix) {
  return bytes.size >= strlen(prefix) && !strncasecmp((const char *)bytes.data, prefix, strlen(prefix));
}

// Names the files that are most often saved under a model's name.
static void refuse_lookalikes(Bytes bytes) {
  static const char *const lookalikes[][2] = {
      {"version https://git-lfs", "a Git LFS pointer; fetch the model with 'git lfs pull'"},
      {"<!doctype", "an HTML page; download the raw file instead"},
      {"<html", "an HTML page; download the raw file instead"},
      {"<head", "an HTML page; download the raw file instead"},
      {"<?xml", "an XML document"},
      {"{\"", "JSON text"},
      {"PK\3\4", "a ZIP archive, such as a PyTorch checkpoint"},
      {"\x1f\x8b", "a gzip archive"},
      {"\x89PNG", "a PNG picture"},
      {"\xff\xd8\xff", "a JPEG picture"},
      {"\x93NUMPY", "a NumPy array"},
      {"ftrt", "a TensorRT engine"}};
  if (!bytes.size) fail(FERRULE_INVALID_MODEL, "not an ONNX model: the file is empty");
  if (starts_with(bytes, "\xef\xbb\xbf")) bytes = (Bytes){bytes.data + 3, bytes.size - 3};
  while (bytes.size && isspace(*bytes.data)) bytes = (Bytes){bytes.data + 1, bytes.size - 1};
  for (int i = 0; i < COUNT_OF(lookalikes); ++i)
    if (starts_with(bytes, lookalikes[i][0]))
      fail(FERRULE_INVALID_MODEL, "not an ONNX model, but %s", lookalikes[i][1]);
}

// Every writer starts with ir_version, or at least with one of ModelProto's first fields.
static bool starts_as_a_model(Bytes bytes) {
  const int number = *bytes.data >> 3, type = *bytes.data & 7;
  return number == 1 || number == 5 ? type == WIRE_VARINT : number >= 2 && number <= MODEL_OPSET && type == WIRE_BYTES;
}

OnnxModel *model_parse(Bytes bytes, const char *name, ExternalFiles files) {
  Arena *arena = files.arena;
  OnnxModel *model = arena_new(arena, OnnxModel, 1);
  *model =
      (OnnxModel){arena_string(arena, name), bytes, .opsets.arena = arena, .functions.arena = arena, .files = files};
  Parser parser = {.arena = arena, .model = model};
  Cleanup note;
  note_push(&note, model->name);
  refuse_lookalikes(bytes);
  if (!starts_as_a_model(bytes)) fail(FERRULE_INVALID_MODEL, "not an ONNX model");
  if (wire_count(bytes, MODEL_GRAPH) != 1)
    fail(FERRULE_INVALID_MODEL, "not an ONNX model, or a truncated one: it does not hold one graph");
  for_each_field (field, bytes) {
    if (field.number == MODEL_GRAPH) parse_graph(&parser, field_bytes(&field), &model->graph);
    if (field.number == MODEL_OPSET) parse_opset(&parser, field_bytes(&field), &model->opsets);
    if (field.number == MODEL_FUNCTION) parse_function(&parser, field_bytes(&field));
  }
  if (!model->opsets.count) fail(FERRULE_INVALID_MODEL, "the model names no opset: the file may be truncated");
  if (!model->graph.output_count) fail(FERRULE_INVALID_MODEL, "the graph has no outputs");
  set_defaulted_inputs_apart(arena, model);
  cleanup_pop(&note);
  return model;
}

OnnxModel *onnx_parse(Arena *arena, Bytes bytes, const char *name, const char *folder) {
  const char *own_folder = folder ? arena_string(arena, folder) : NULL;
  return model_parse(bytes, name, (ExternalFiles){.arena = arena, .folder = own_folder, .by_location.arena = arena});
}

Bytes onnx_metadata(const OnnxModel *model, const char *key) {
  for_each_field (entry, model->bytes) {
    if (entry.number != MODEL_METADATA) continue;
    Bytes found = {0}, value = {0};
    for_each_field (field, field_bytes(&entry)) {
      if (field.number == ENTRY_KEY) found = field_bytes(&field);
      if (field.number == ENTRY_VALUE) value = field_bytes(&field);
    }
    if (found.data && found.size == strlen(key) && !memcmp(found.data, key, found.size)) return value;
  }
  return (Bytes){0};
}

int onnx_value_count(const OnnxModel *model, ferrule_side side) {
  if (side == FERRULE_DEFAULTED_INPUT) return model->defaulted.count;
  return side == FERRULE_INPUT ? model->graph.input_count : model->graph.output_count;
}

ferrule_tensor_info onnx_value_info(const OnnxModel *model, ferrule_side side, int index) {
  ensure(index >= 0 && index < onnx_value_count(model, side));
  const OnnxValue *value = side == FERRULE_INPUT    ? &model->graph.inputs[index]
                           : side == FERRULE_OUTPUT ? &model->graph.outputs[index]
                                                    : &model->defaulted.items[index];
  return (ferrule_tensor_info){.struct_size = sizeof(ferrule_tensor_info),
                               .name = value->name,
                               .dtype = (ferrule_dtype)value->type.element,
                               .rank = value->type.rank,
                               .dims = value->type.dims,
                               .kind = value->type.kind};
}
