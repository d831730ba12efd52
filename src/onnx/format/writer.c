#include "onnx/format/writer.h"

static void put_varint(Text *message, uint64_t bits) {
  for (; bits >= 128; bits >>= 7) text_append(message, &(uint8_t){(uint8_t)(bits | 128)}, 1);
  text_append(message, &(uint8_t){(uint8_t)bits}, 1);
}

static void put_tag(Text *message, int number, WireType type) { put_varint(message, (uint64_t)number << 3 | type); }

void proto_put_int(Text *message, int number, int64_t value) {
  put_tag(message, number, WIRE_VARINT);
  put_varint(message, (uint64_t)value);
}

void proto_put_length(Text *message, int number, size_t length) {
  put_tag(message, number, WIRE_BYTES);
  put_varint(message, length);
}

void proto_put_bytes(Text *message, int number, Bytes bytes) {
  proto_put_length(message, number, bytes.size);
  if (bytes.size) text_append(message, bytes.data, bytes.size);
}

void proto_put_string(Text *message, int number, const char *text) {
  proto_put_bytes(message, number, (Bytes){(const uint8_t *)text, strlen(text)});
}

void proto_put_field(Text *message, const Field *field) {
  if (field->type == WIRE_BYTES) {
    proto_put_bytes(message, field->number, field->bytes);
  } else if (field->type == WIRE_VARINT) {
    proto_put_int(message, field->number, (int64_t)field->bits);
  } else {
    put_tag(message, field->number, field->type);
    text_append(message, &field->bits, field->type == WIRE_FIXED32 ? 4 : 8);
  }
}

void proto_put_int_attribute(Text *node, const char *name, int64_t value) {
  Text attribute = {.arena = node->arena};
  proto_put_string(&attribute, HOLDS_NAME, name);
  proto_put_int(&attribute, HOLDS_INT, value);
  proto_put_int(&attribute, HOLDS_TYPE, ATTRIBUTE_INT);
  proto_put_bytes(node, NODE_ATTRIBUTE, text_bytes(&attribute));
}

void proto_put_opset(Text *model, const char *domain, int version) {
  Text opset = {.arena = model->arena};
  proto_put_string(&opset, OPSET_DOMAIN, domain);
  proto_put_int(&opset, OPSET_VERSION, version);
  proto_put_bytes(model, MODEL_OPSET, text_bytes(&opset));
}

void proto_put_initializer(Text *graph, const char *name, int64_t type, int rank, const int64_t *dims, Bytes raw) {
  Text tensor = {.arena = arena_open()};
  for (int axis = 0; axis < rank; ++axis) proto_put_int(&tensor, TENSOR_DIMS, dims[axis]);
  proto_put_int(&tensor, TENSOR_TYPE, type);
  proto_put_string(&tensor, TENSOR_NAME, name);
  proto_put_bytes(&tensor, TENSOR_RAW, raw);
  proto_put_bytes(graph, GRAPH_INITIALIZER, text_bytes(&tensor));
  arena_close(tensor.arena);
}

const char *message_string(Arena *arena, Bytes message, int number) {
  for_each_field (field, message) {
    if (field.number == number) return field_string(arena, &field);
  }
  return "";
}
