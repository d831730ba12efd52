// Writes a group of ONNX Runtime's nodes as an ONNX model. The field numbers are those of onnx.proto.
#include "provider.h"

enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT, NODE_NAME, NODE_OP_TYPE, NODE_ATTRIBUTE, NODE_DOMAIN = 7 };
enum { TENSOR_DIMS = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_RAW = 9 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2 };
enum { SHAPE_DIM = 1, DIM_VALUE = 1, DIM_NAME = 2 };
// An attribute's type is one less than the number of the field that holds its value.
enum {
  HOLDS_NAME = 1,
  HOLDS_FLOAT,
  HOLDS_INT,
  HOLDS_STRING,
  HOLDS_TENSOR,
  HOLDS_FLOATS = 7,
  HOLDS_INTS,
  HOLDS_STRINGS
};
enum { HOLDS_TYPE = 20, WIRE_VARINT = 0, WIRE_BYTES = 2, WIRE_FIXED32 = 5, LENGTH_BYTES = 6 };

void buffer_append(Buffer *buffer, const void *bytes, size_t size) {
  if (buffer->failed || !size) return;
  if (size > buffer->capacity - buffer->size) {
    const size_t capacity = buffer->size + buffer->size / 2 + size + 256;
    char *grown = realloc(buffer->data, capacity);
    buffer->failed = !grown;
    if (!grown) return;
    buffer->data = grown;
    buffer->capacity = capacity;
  }
  memcpy(buffer->data + buffer->size, bytes, size);
  buffer->size += size;
}

static void put_varint(Buffer *out, uint64_t value) {
  for (; value > 0x7F; value >>= 7) buffer_append(out, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
  buffer_append(out, &(uint8_t){(uint8_t)value}, 1);
}

static void put_key(Buffer *out, int field, int wire_type) {
  put_varint(out, (uint64_t)field << 3 | (uint64_t)wire_type);
}

static void put_int(Buffer *out, int field, int64_t value) {
  put_key(out, field, WIRE_VARINT);
  put_varint(out, (uint64_t)value);
}

static void put_bytes(Buffer *out, int field, const void *bytes, size_t size) {
  put_key(out, field, WIRE_BYTES);
  put_varint(out, size);
  buffer_append(out, bytes, size);
}

static void put_string(Buffer *out, int field, const char *text) { put_bytes(out, field, text, strlen(text)); }

// A message's length has a fixed width, so that it can be filled in afterwards.
static size_t begin_message(Buffer *out, int field) {
  put_key(out, field, WIRE_BYTES);
  buffer_append(out, (uint8_t[LENGTH_BYTES]){0}, LENGTH_BYTES);
  return out->size;
}

static void end_message(Buffer *out, size_t start) {
  size_t length = out->size - start;
  for (size_t left = LENGTH_BYTES; left && !out->failed; --left, length >>= 7)
    out->data[start - left] = (char)((length & 0x7F) | (left > 1 ? 0x80 : 0));
}

OrtStatus *tensor_type_of(const OrtValueInfo *value, const OrtTensorTypeAndShapeInfo **type) {
  const OrtTypeInfo *info = NULL;
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  *type = NULL;
  ort->ReleaseStatus(ort->GetValueInfoTypeInfo(value, &info)); // it fails for a value of no known type
  if (info) TRY(ort->GetOnnxTypeFromTypeInfo(info, &kind));
  return kind == ONNX_TYPE_TENSOR ? ort->CastTypeInfoToTensorInfo(info, type) : NULL;
}

static OrtStatus *put_tensor(Buffer *out, int field, const char *name, const OrtValue *value) {
  ferrule_tensor tensor;
  Dims dims;
  size_t bytes;
  TRY(tensor_of(value, &tensor, &dims));
  TRY(ort->GetTensorSizeInBytes(value, &bytes));
  const size_t start = begin_message(out, field);
  for (int axis = 0; axis < dims.rank; ++axis) put_int(out, TENSOR_DIMS, dims.extents[axis]);
  put_int(out, TENSOR_TYPE, tensor.dtype);
  put_string(out, TENSOR_NAME, name);
  put_bytes(out, TENSOR_RAW, tensor.data, bytes);
  end_message(out, start);
  return NULL;
}

static OrtStatus *put_tensor_attribute(Buffer *out, const OrtOpAttr *attribute) {
  OrtValue *value;
  TRY(ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
  put_int(out, HOLDS_TYPE, HOLDS_TENSOR - 1);
  OrtStatus *status = put_tensor(out, HOLDS_TENSOR, "", value);
  ort->ReleaseValue(value);
  return status;
}

static OrtStatus *put_plain_attribute(Buffer *out, const OrtOpAttr *attribute, OrtOpAttrType type) {
  static const int fields[] = {
      [ORT_OP_ATTR_INT] = HOLDS_INT,       [ORT_OP_ATTR_INTS] = HOLDS_INTS,     [ORT_OP_ATTR_FLOAT] = HOLDS_FLOAT,
      [ORT_OP_ATTR_FLOATS] = HOLDS_FLOATS, [ORT_OP_ATTR_STRING] = HOLDS_STRING, [ORT_OP_ATTR_STRINGS] = HOLDS_STRINGS};
  const int field = fields[type];
  size_t size = 0;
  SCOPED char *data = NULL;
  ort->ReleaseStatus(ort->ReadOpAttr(attribute, type, NULL, 0, &size)); // it fails, and gives the size
  TRY(allocate((void *)&data, size + 1, 1));
  if (size) TRY(ort->ReadOpAttr(attribute, type, data, size, &size));
  put_int(out, HOLDS_TYPE, field - 1);
  for (size_t at = 0; at < size;) {
    if (field == HOLDS_INT || field == HOLDS_INTS) {
      put_int(out, field, *(const int64_t *)(data + at));
      at += sizeof(int64_t);
    } else if (field == HOLDS_FLOAT || field == HOLDS_FLOATS) {
      put_key(out, field, WIRE_FIXED32);
      buffer_append(out, data + at, sizeof(float));
      at += sizeof(float);
    } else {
      put_string(out, field, data + at);
      at += strlen(data + at) + 1;
    }
  }
  return NULL;
}

static OrtStatus *put_attribute(Buffer *out, const OrtOpAttr *attribute) {
  const char *name;
  OrtOpAttrType type;
  TRY(ort->OpAttr_GetName(attribute, &name));
  TRY(ort->OpAttr_GetType(attribute, &type));
  if (type == ORT_OP_ATTR_UNDEFINED) return NULL;
  if (type > ORT_OP_ATTR_STRINGS && type != ORT_OP_ATTR_TENSOR)
    return refusal("attribute '%s' cannot be passed on", name);
  const size_t start = begin_message(out, NODE_ATTRIBUTE);
  put_string(out, HOLDS_NAME, name);
  TRY(type == ORT_OP_ATTR_TENSOR ? put_tensor_attribute(out, attribute) : put_plain_attribute(out, attribute, type));
  end_message(out, start);
  return NULL;
}

static OrtStatus *put_names(Buffer *out, int field, const OrtValueInfo **values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const char *name = "";
    if (values[i]) TRY(ort->GetValueInfoName(values[i], &name));
    put_string(out, field, name);
  }
  return NULL;
}

static OrtStatus *put_node(Buffer *out, const OrtNode *node) {
  LIST(OrtValueInfo, inputs, node, Node_GetNumInputs, Node_GetInputs);
  LIST(OrtValueInfo, outputs, node, Node_GetNumOutputs, Node_GetOutputs);
  LIST(OrtOpAttr, attributes, node, Node_GetNumAttributes, Node_GetAttributes);
  const char *name, *op_type, *domain;
  TRY(ort->Node_GetName(node, &name));
  TRY(ort->Node_GetOperatorType(node, &op_type));
  TRY(ort->Node_GetDomain(node, &domain));
  const size_t start = begin_message(out, GRAPH_NODE);
  TRY(put_names(out, NODE_INPUT, inputs, inputs_count));
  TRY(put_names(out, NODE_OUTPUT, outputs, outputs_count));
  put_string(out, NODE_NAME, name);
  put_string(out, NODE_OP_TYPE, op_type);
  put_string(out, NODE_DOMAIN, domain);
  for (size_t i = 0; i < attributes_count; ++i) TRY(put_attribute(out, attributes[i]));
  end_message(out, start);
  return NULL;
}

static OrtStatus *put_shape(Buffer *out, const OrtTensorTypeAndShapeInfo *type) {
  size_t rank;
  int64_t extents[MAX_RANK];
  const char *names[MAX_RANK];
  if (!ort->TensorTypeAndShape_HasShape(type)) return NULL;
  TRY(ort->GetDimensionsCount(type, &rank));
  if (rank > MAX_RANK) return refusal("a tensor has more than %d axes", MAX_RANK);
  TRY(ort->GetDimensions(type, extents, rank));
  TRY(ort->GetSymbolicDimensions(type, names, rank));
  const size_t shape = begin_message(out, TYPE_SHAPE);
  for (size_t axis = 0; axis < rank; ++axis) {
    const size_t dim = begin_message(out, SHAPE_DIM);
    if (extents[axis] >= 0)
      put_int(out, DIM_VALUE, extents[axis]);
    else
      put_string(out, DIM_NAME, names[axis]);
    end_message(out, dim);
  }
  end_message(out, shape);
  return NULL;
}

static OrtStatus *put_value(Buffer *out, int field, const OrtValueInfo *value) {
  const OrtTensorTypeAndShapeInfo *type;
  ONNXTensorElementDataType element;
  TRY(tensor_type_of(value, &type));
  if (!type) return refusal("a group's input or output is not a tensor");
  TRY(ort->GetTensorElementType(type, &element));
  const size_t start = begin_message(out, field);
  TRY(put_names(out, VALUE_NAME, &value, 1));
  const size_t outer = begin_message(out, VALUE_TYPE), inner = begin_message(out, TYPE_TENSOR);
  put_int(out, TYPE_ELEMENT, element);
  TRY(put_shape(out, type));
  end_message(out, inner);
  end_message(out, outer);
  end_message(out, start);
  return NULL;
}

static int compare_names(const void *left, const void *right) {
  const char *a = "", *b = "";
  ort->ReleaseStatus(ort->GetValueInfoName(*(const OrtValueInfo *const *)left, &a));
  ort->ReleaseStatus(ort->GetValueInfoName(*(const OrtValueInfo *const *)right, &b));
  return strcmp(a, b);
}

// Sorted, since the bytes are the engine cache's key.
static OrtStatus *put_constants(Buffer *out, const OrtGraph *group) {
  LIST(OrtValueInfo, initializers, group, Graph_GetNumInitializers, Graph_GetInitializers);
  qsort((void *)initializers, initializers_count, sizeof(void *), compare_names);
  for (size_t i = 0; i < initializers_count; ++i) {
    bool constant;
    const char *name;
    const OrtValue *value;
    TRY(ort->ValueInfo_IsConstantInitializer(initializers[i], &constant));
    if (!constant) continue;
    TRY(ort->GetValueInfoName(initializers[i], &name));
    TRY(ort->ValueInfo_GetInitializerValue(initializers[i], &value));
    TRY(put_tensor(out, GRAPH_INITIALIZER, name, value));
  }
  return NULL;
}

OrtStatus *opsets_of(const OrtGraph *graph, Opsets *opsets) {
  TRY(ort->Graph_GetNumOperatorSets(graph, &opsets->count));
  if (opsets->count > MOST_DOMAINS) return refusal("the model has more than %d domains", MOST_DOMAINS);
  return ort->Graph_GetOperatorSets(graph, opsets->domains, opsets->versions, opsets->count);
}

OrtStatus *serialize_group(const OrtGraph *group, const OrtNode *fused, Buffer *model) {
  LIST(OrtNode, nodes, group, Graph_GetNumNodes, Graph_GetNodes);
  LIST(OrtValueInfo, inputs, fused, Node_GetNumInputs, Node_GetInputs);
  LIST(OrtValueInfo, outputs, fused, Node_GetNumOutputs, Node_GetOutputs);
  int64_t ir_version;
  Opsets opsets;
  TRY(ort->Graph_GetOnnxIRVersion(group, &ir_version));
  TRY(opsets_of(group, &opsets));
  put_int(model, MODEL_IR_VERSION, ir_version);
  const size_t graph = begin_message(model, MODEL_GRAPH);
  for (size_t i = 0; i < nodes_count; ++i) TRY(put_node(model, nodes[i]));
  TRY(put_constants(model, group));
  for (size_t i = 0; i < inputs_count; ++i) TRY(put_value(model, GRAPH_INPUT, inputs[i]));
  for (size_t i = 0; i < outputs_count; ++i) TRY(put_value(model, GRAPH_OUTPUT, outputs[i]));
  end_message(model, graph);
  for (size_t i = 0; i < opsets.count; ++i) {
    const size_t opset = begin_message(model, MODEL_OPSET);
    put_string(model, OPSET_DOMAIN, opsets.domains[i]);
    put_int(model, OPSET_VERSION, opsets.versions[i]);
    end_message(model, opset);
  }
  return model->failed ? refusal("out of host memory") : NULL;
}

static OrtStatus *read_type(const OrtTensorTypeAndShapeInfo *type, ferrule_tensor *tensor, Dims *dims) {
  ONNXTensorElementDataType element;
  size_t rank;
  TRY(ort->GetTensorElementType(type, &element));
  TRY(ort->GetDimensionsCount(type, &rank));
  if (rank > MAX_RANK) return refusal("a tensor has more than %d axes", MAX_RANK);
  *dims = (Dims){.rank = (int32_t)rank};
  *tensor = (ferrule_tensor){.dtype = (ferrule_dtype)element, .rank = dims->rank, .dims = dims->extents};
  return ort->GetDimensions(type, dims->extents, rank);
}

OrtStatus *tensor_of(const OrtValue *value, ferrule_tensor *tensor, Dims *dims) {
  OrtTensorTypeAndShapeInfo *type;
  TRY(ort->GetTensorTypeAndShape(value, &type));
  OrtStatus *status = read_type(type, tensor, dims);
  ort->ReleaseTensorTypeAndShapeInfo(type);
  return status ? status : ort->GetTensorData(value, &tensor->data);
}
