#include "onnx/format/compose.h"

#include <inttypes.h>

#include "onnx/format/writer.h"

enum { IR_VERSION = 11, LEAST_EXTERNAL_BYTES = 1024 };

typedef struct Composer {
  Arena *scratch;
  ExternalFiles *files; // receives the large tensors; NULL if they are written out
} Composer;

static Text message(const Composer *c) { return (Text){.arena = c->scratch}; }
static void put_message(Text *outer, int number, const Text *inner) {
  proto_put_bytes(outer, number, text_bytes(inner));
}

// ---- Tensors ----

// The location holds the data's digest, so that the model's own bytes stand for its weights in every cache key.
static void put_external(const Composer *c, Text *tensor, Bytes data) {
  const Digest digest = digest_of(data.data, data.size);
  const char *location =
      arena_printf(c->files->arena, "%d-%016" PRIx64 "%016" PRIx64, c->files->all.count, digest.high, digest.low);
  external_add(c->files, location, data);
  Text entry = message(c);
  proto_put_string(&entry, ENTRY_KEY, "location");
  proto_put_string(&entry, ENTRY_VALUE, location);
  put_message(tensor, TENSOR_EXTERNAL, &entry);
  proto_put_int(tensor, TENSOR_LOCATION, 1);
}

// Writes a TensorProto but for its raw data, which it returns to follow at once.
static Bytes put_tensor_head(const Composer *c, Text *out, const OnnxTensor *tensor) {
  proto_put_string(out, TENSOR_NAME, tensor->name);
  Bytes data = tensor->raw;
  if (tensor->values) {
    const HostTensor dense = tensor_decode(c->files ? c->files->arena : c->scratch, tensor);
    data = (Bytes){dense.data, host_tensor_bytes(&dense)};
  } else if (!data.data && tensor->message.size) {
    for_each_field (field, tensor->message) {
      if (field.number != TENSOR_NAME) proto_put_field(out, &field);
    }
    return (Bytes){0};
  }
  for (int axis = 0; axis < tensor->rank; ++axis) proto_put_int(out, TENSOR_DIMS, tensor->dims[axis]);
  proto_put_int(out, TENSOR_TYPE, tensor->type);
  if (c->files && data.size >= LEAST_EXTERNAL_BYTES) {
    put_external(c, out, data);
    return (Bytes){0};
  }
  proto_put_length(out, TENSOR_RAW, data.size);
  return data;
}

// Writes the field but for the bytes that it returns.
static Bytes begin_tensor(const Composer *c, Text *outer, int number, const OnnxTensor *tensor) {
  Text head = message(c);
  const Bytes data = put_tensor_head(c, &head, tensor);
  proto_put_length(outer, number, head.length + data.size);
  text_append(outer, head.chars, head.length);
  return data;
}

static void put_tensor(const Composer *c, Text *outer, int number, const OnnxTensor *tensor) {
  const Bytes data = begin_tensor(c, outer, number, tensor);
  if (data.size) text_append(outer, data.data, data.size);
}

// ---- Types ----

static Text wrapped(const Composer *c, int number, Text inner) {
  Text outer = message(c);
  put_message(&outer, number, &inner);
  return outer;
}

static Text type_message(const Composer *c, const OnnxType *type) {
  Text tensor = message(c), shape = tensor;
  proto_put_int(&tensor, TYPE_ELEMENT, type->element);
  for (int axis = 0; axis < type->rank; ++axis) {
    Text dim = message(c);
    if (type->dims[axis] >= 0)
      proto_put_int(&dim, DIM_VALUE, type->dims[axis]);
    else if (type->names && type->names[axis])
      proto_put_string(&dim, DIM_NAME, type->names[axis]);
    put_message(&shape, SHAPE_DIM, &dim);
  }
  if (type->rank >= 0) put_message(&tensor, TYPE_SHAPE, &shape);
  Text result = wrapped(c, TYPE_TENSOR, tensor);
  if (kind_is_sequence(type->kind)) result = wrapped(c, TYPE_SEQUENCE, wrapped(c, TYPE_ELEMENT, result));
  return kind_is_optional(type->kind) ? wrapped(c, TYPE_OPTIONAL, wrapped(c, TYPE_ELEMENT, result)) : result;
}

static void put_values(const Composer *c, Text *graph, int number, const OnnxValue *values, int count) {
  for (const OnnxValue *value = values; count--; ++value) {
    if (value->type.refusal) fail(FERRULE_UNSUPPORTED, "'%s': %s", value->name, value->type.refusal);
    Text info = message(c), type = type_message(c, &value->type);
    proto_put_string(&info, VALUE_NAME, value->name);
    if (value->type.element) put_message(&info, VALUE_TYPE, &type);
    put_message(graph, number, &info);
  }
}

// ---- Graphs ----

static Text graph_without_initializers(const Composer *c, const OnnxGraph *graph);

static void put_float(Text *out, int number, float real) {
  Field field = {.number = number, .type = WIRE_FIXED32};
  memcpy(&field.bits, &real, sizeof real);
  proto_put_field(out, &field);
}

static void put_subgraph(const Composer *c, Text *attribute, const OnnxGraph *graph) {
  Text body = graph_without_initializers(c, graph);
  for (int i = 0; i < graph->initializer_count; ++i) put_tensor(c, &body, GRAPH_INITIALIZER, &graph->initializers[i]);
  put_message(attribute, HOLDS_GRAPH, &body);
}

static void put_attribute(const Composer *c, Text *node, const OnnxAttribute *a) {
  Text out = message(c), type;
  const bool sparse = a->type == ATTRIBUTE_SPARSE_TENSOR; // which only a Constant has, and is written dense
  proto_put_string(&out, HOLDS_NAME, sparse ? "value" : a->name);
  proto_put_int(&out, HOLDS_TYPE, sparse ? ATTRIBUTE_TENSOR : a->type);
  switch (a->type) {
  case ATTRIBUTE_INT: proto_put_int(&out, HOLDS_INT, a->integer); break;
  case ATTRIBUTE_FLOAT: put_float(&out, HOLDS_FLOAT, a->real); break;
  case ATTRIBUTE_STRING: proto_put_string(&out, HOLDS_STRING, a->string); break;
  case ATTRIBUTE_SPARSE_TENSOR:
  case ATTRIBUTE_TENSOR: put_tensor(c, &out, HOLDS_TENSOR, a->tensor); break;
  case ATTRIBUTE_GRAPH: put_subgraph(c, &out, a->graph); break;
  case ATTRIBUTE_TYPE:
    type = type_message(c, a->value_type);
    put_message(&out, HOLDS_VALUE_TYPE, &type);
    break;
  default: break;
  }
  for (int i = 0; i < a->count; ++i) {
    if (a->type == ATTRIBUTE_INTS) proto_put_int(&out, HOLDS_INTS, ((const int64_t *)a->list)[i]);
    if (a->type == ATTRIBUTE_FLOATS) put_float(&out, HOLDS_FLOATS, ((const float *)a->list)[i]);
    if (a->type == ATTRIBUTE_STRINGS) proto_put_string(&out, HOLDS_STRINGS, ((const char *const *)a->list)[i]);
  }
  put_message(node, NODE_ATTRIBUTE, &out);
}

static Text graph_without_initializers(const Composer *c, const OnnxGraph *graph) {
  Text out = message(c);
  proto_put_string(&out, GRAPH_NAME, "graph");
  for (int n = 0; n < graph->node_count; ++n) {
    const OnnxNode *node = &graph->nodes[n];
    Text text = message(c);
    for (int i = 0; i < node->input_count; ++i) proto_put_string(&text, NODE_INPUT, node->inputs[i]);
    for (int i = 0; i < node->output_count; ++i) proto_put_string(&text, NODE_OUTPUT, node->outputs[i]);
    proto_put_string(&text, NODE_NAME, node->name);
    proto_put_string(&text, NODE_OP_TYPE, node->op_type);
    proto_put_string(&text, NODE_DOMAIN,
                     node->opset ? arena_printf(c->scratch, OWN_OPSET_DOMAIN "%d", node->opset) : node->domain);
    if (*node->overload) proto_put_string(&text, NODE_OVERLOAD, node->overload);
    for (int i = 0; i < node->attribute_count; ++i) put_attribute(c, &text, &node->attributes[i]);
    put_message(&out, GRAPH_NODE, &text);
  }
  put_values(c, &out, GRAPH_INPUT, graph->inputs, graph->input_count);
  put_values(c, &out, GRAPH_OUTPUT, graph->outputs, graph->output_count);
  return out;
}

// ---- Models ----

// The main graph's weights are copied once, straight to their places in the file.
static Bytes write_model(const Composer *c, const Composition *composition, Arena *arena) {
  const OnnxGraph *graph = &composition->graph;
  const int count = 2 + 2 * graph->initializer_count;
  Bytes *pieces = arena_new(c->scratch, Bytes, count);
  const Text nodes = graph_without_initializers(c, graph);
  pieces[1] = text_bytes(&nodes);
  size_t size = nodes.length;
  for (int i = 0; i < graph->initializer_count; ++i) {
    Text head = message(c);
    pieces[2 * i + 3] = begin_tensor(c, &head, GRAPH_INITIALIZER, &graph->initializers[i]);
    pieces[2 * i + 2] = text_bytes(&head);
    size += head.length + pieces[2 * i + 3].size;
  }
  Text model = message(c);
  proto_put_int(&model, MODEL_IR_VERSION, IR_VERSION);
  vec_each (opset, &composition->opsets) proto_put_opset(&model, opset->domain, opset->version);
  for_each_field (field, composition->source ? composition->source->bytes : (Bytes){0}) {
    if (field.number == MODEL_FUNCTION) proto_put_field(&model, &field);
  }
  Text entry = message(c);
  proto_put_string(&entry, ENTRY_KEY, NETWORK_METADATA);
  proto_put_bytes(&entry, ENTRY_VALUE, composition->account);
  put_message(&model, MODEL_METADATA, &entry);
  proto_put_length(&model, MODEL_GRAPH, size);
  pieces[0] = text_bytes(&model);
  size += model.length;
  uint8_t *file = arena ? arena_alloc(arena, size, 1) : heap_alloc(size), *end = file;
  for (int i = 0; i < count; ++i)
    if (pieces[i].size) end = mempcpy(end, pieces[i].data, pieces[i].size);
  return (Bytes){file, size};
}

Bytes compose_file(const Composition *composition) {
  const Composer c = {arena_open(), NULL};
  const Bytes file = write_model(&c, composition, NULL);
  arena_close(c.scratch);
  return file;
}

OnnxModel *compose_model(Arena *arena, const Composition *composition, const char *name) {
  ExternalFiles files = {.arena = arena, .by_location.arena = arena};
  const Composer c = {arena_open(), &files};
  const Bytes bytes = write_model(&c, composition, arena);
  arena_close(c.scratch);
  return model_parse(bytes, name, files);
}

void compose_add_opsets_of(Arena *arena, Composition *composition, const OnnxModel *model) {
  for_each_field (field, model->bytes) {
    if (field.number != MODEL_OPSET) continue;
    const char *domain = message_string(arena, field.bytes, OPSET_DOMAIN);
    if (!strcmp(domain, "ai.onnx")) domain = "";
    vec_push(arena, &composition->opsets, (OnnxOpset){domain, *(const int *)table_get_string(&model->opsets, domain)});
  }
}
