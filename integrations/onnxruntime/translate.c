// Translates a group of ONNX Runtime's nodes into a network, and that into an ONNX model.
#include <search.h>
#include <stdio.h>

#include "ferrule_network.h"
#include "provider.h"

typedef struct Translation {
  ferrule_network *network;
  struct hsearch_data values; // by name
  Opsets opsets;
} Translation;

#define CALL(call) TRY(status_of(call))

// ---- Tensors ----

OrtStatus *tensor_type_of(const OrtValueInfo *value, const OrtTensorTypeAndShapeInfo **type) {
  const OrtTypeInfo *info = NULL;
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  *type = NULL;
  ort->ReleaseStatus(ort->GetValueInfoTypeInfo(value, &info)); // it fails for a value of no known type
  if (info) TRY(ort->GetOnnxTypeFromTypeInfo(info, &kind));
  return kind == ONNX_TYPE_TENSOR ? ort->CastTypeInfoToTensorInfo(info, type) : NULL;
}

static OrtStatus *read_type(const OrtTensorTypeAndShapeInfo *type, ferrule_tensor *tensor, Dims *dims) {
  ONNXTensorElementDataType element;
  size_t rank;
  TRY(ort->GetTensorElementType(type, &element));
  TRY(ort->GetDimensionsCount(type, &rank));
  if (rank > MAX_RANK) return refusal("a tensor has more than %d axes", MAX_RANK);
  *dims = (Dims){.rank = (int32_t)rank};
  *tensor = (ferrule_tensor){.dtype = dtype_of(element), .rank = dims->rank, .dims = dims->extents};
  return ort->GetDimensions(type, dims->extents, rank);
}

OrtStatus *tensor_of(const OrtValue *value, ferrule_tensor *tensor, Dims *dims) {
  OrtTensorTypeAndShapeInfo *type;
  TRY(ort->GetTensorTypeAndShape(value, &type));
  OrtStatus *status = read_type(type, tensor, dims);
  ort->ReleaseTensorTypeAndShapeInfo(type);
  return status ? status : ort->GetTensorData(value, &tensor->data);
}

// ---- Values ----

static OrtStatus *name_value(Translation *t, const OrtValueInfo *info, ferrule_value *value) {
  const char *name = "";
  ENTRY *entered;
  if (info) TRY(ort->GetValueInfoName(info, &name));
  CALL(ferrule_value_set(value, &(ferrule_attribute){"name", FERRULE_TEXT, 1, name}));
  return hsearch_r((ENTRY){(char *)name, value}, ENTER, &entered, &t->values) ? NULL : refusal("out of host memory");
}

// NULL for an absent one.
static OrtStatus *find_value(Translation *t, const OrtValueInfo *info, ferrule_value **value) {
  const char *name = "";
  ENTRY *found = NULL;
  if (info) TRY(ort->GetValueInfoName(info, &name));
  if (*name && !hsearch_r((ENTRY){(char *)name, NULL}, FIND, &found, &t->values))
    return refusal("nothing in the group defines '%s'", name);
  *value = found ? found->data : NULL;
  return NULL;
}

static OrtStatus *declare(ferrule_value *value, const OrtValueInfo *info) {
  const OrtTensorTypeAndShapeInfo *type;
  const char *names[MAX_RANK];
  ferrule_tensor tensor = {0};
  Dims dims = {0};
  TRY(tensor_type_of(info, &type));
  if (!type) return refusal("a group's input or output is not a tensor");
  TRY(read_type(type, &tensor, &dims));
  CALL(ferrule_value_set(value, &(ferrule_attribute){"type", FERRULE_INTEGER, 1, &(int64_t){tensor.dtype}}));
  if (!ort->TensorTypeAndShape_HasShape(type)) return NULL;
  TRY(ort->GetSymbolicDimensions(type, names, (size_t)dims.rank));
  CALL(ferrule_value_set(value, &(ferrule_attribute){"shape", FERRULE_INTEGERS, dims.rank, dims.extents}));
  return status_of(
      ferrule_value_set(value, &(ferrule_attribute){"axis_names", FERRULE_TEXTS, dims.rank, (void *)names}));
}

static OrtStatus *add_input(Translation *t, const OrtValueInfo *info) {
  const char *name;
  ferrule_value *value;
  TRY(ort->GetValueInfoName(info, &name));
  CALL(ferrule_network_add_input(t->network, name, FERRULE_FLOAT32, -1, NULL, &value));
  TRY(declare(value, info));
  return name_value(t, info, value);
}

static OrtStatus *add_constant(Translation *t, const OrtValueInfo *info) {
  bool constant;
  const OrtValue *data;
  ferrule_tensor tensor = {0};
  Dims dims;
  ferrule_layer *layer;
  TRY(ort->ValueInfo_IsConstantInitializer(info, &constant));
  if (!constant) return NULL;
  TRY(ort->ValueInfo_GetInitializerValue(info, &data));
  TRY(tensor_of(data, &tensor, &dims));
  CALL(ferrule_network_add_layer(t->network, "constant", NULL, 0, &layer));
  CALL(ferrule_layer_set(layer, &(ferrule_attribute){"shape", FERRULE_INTEGERS, tensor.rank, tensor.dims}));
  CALL(ferrule_layer_set(layer, &(ferrule_attribute){"weights", FERRULE_WEIGHTS, 1, &tensor}));
  return name_value(t, info, ferrule_layer_value(layer, FERRULE_OUTPUT, 0));
}

// ---- Nodes ----

static OrtStatus *set_tensor_attribute(ferrule_layer *layer, const char *name, const OrtOpAttr *attribute) {
  OrtValue *value;
  ferrule_tensor tensor;
  Dims dims;
  TRY(ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
  OrtStatus *status = tensor_of(value, &tensor, &dims);
  if (!status) status = status_of(ferrule_layer_set(layer, &(ferrule_attribute){name, FERRULE_WEIGHTS, 1, &tensor}));
  ort->ReleaseValue(value);
  return status;
}

static OrtStatus *set_plain_attribute(ferrule_layer *layer, const char *name, const OrtOpAttr *attribute,
                                      OrtOpAttrType type) {
  static const ferrule_attribute_kind kinds[] = {
      [ORT_OP_ATTR_INT] = FERRULE_INTEGER, [ORT_OP_ATTR_INTS] = FERRULE_INTEGERS,
      [ORT_OP_ATTR_FLOAT] = FERRULE_REAL,  [ORT_OP_ATTR_FLOATS] = FERRULE_REALS,
      [ORT_OP_ATTR_STRING] = FERRULE_TEXT, [ORT_OP_ATTR_STRINGS] = FERRULE_TEXTS};
  size_t size = 0;
  SCOPED char *data = NULL;
  SCOPED double *reals = NULL;
  SCOPED const char **texts = NULL;
  ort->ReleaseStatus(ort->ReadOpAttr(attribute, type, NULL, 0, &size)); // it fails, and gives the size
  TRY(allocate((void *)&data, size + 1, 1));
  if (size) TRY(ort->ReadOpAttr(attribute, type, data, size, &size));
  ferrule_attribute given = {name, kinds[type], (int64_t)(size / sizeof(int64_t)), data};
  if (given.kind == FERRULE_REAL || given.kind == FERRULE_REALS) {
    TRY(allocate((void *)&reals, size / sizeof(float), sizeof *reals));
    given = (ferrule_attribute){name, given.kind, (int64_t)(size / sizeof(float)), reals};
    for (int64_t i = 0; i < given.count; ++i) reals[i] = ((const float *)data)[i];
  } else if (given.kind == FERRULE_TEXTS) {
    TRY(allocate((void *)&texts, size, sizeof *texts));
    given = (ferrule_attribute){name, given.kind, 0, (const void *)texts};
    for (size_t at = 0; at < size; at += strlen(data + at) + 1) texts[given.count++] = data + at;
  }
  return status_of(ferrule_layer_set(layer, &given));
}

static OrtStatus *set_attribute(ferrule_layer *layer, const OrtOpAttr *attribute) {
  const char *name;
  OrtOpAttrType type;
  SCOPED char *key = NULL;
  TRY(ort->OpAttr_GetName(attribute, &name));
  TRY(ort->OpAttr_GetType(attribute, &type));
  if (type == ORT_OP_ATTR_UNDEFINED) return NULL;
  if (type > ORT_OP_ATTR_STRINGS && type != ORT_OP_ATTR_TENSOR)
    return refusal("attribute '%s' cannot be passed on", name);
  TRY(allocate((void *)&key, sizeof "onnx." + strlen(name), 1));
  sprintf(key, "onnx.%s", name);
  return type == ORT_OP_ATTR_TENSOR ? set_tensor_attribute(layer, key, attribute)
                                    : set_plain_attribute(layer, key, attribute, type);
}

OrtStatus *opsets_of(const OrtGraph *graph, Opsets *opsets) {
  TRY(ort->Graph_GetNumOperatorSets(graph, &opsets->count));
  if (opsets->count > MOST_DOMAINS) return refusal("the model has more than %d domains", MOST_DOMAINS);
  return ort->Graph_GetOperatorSets(graph, opsets->domains, opsets->versions, opsets->count);
}

static int32_t opset_in(const Opsets *opsets, const char *domain) {
  for (size_t i = 0; i < opsets->count; ++i)
    if (!strcmp(opsets->domains[i], domain)) return (int32_t)opsets->versions[i];
  return 1;
}

static OrtStatus *add_node(Translation *t, const OrtNode *node) {
  LIST(OrtValueInfo, inputs, node, Node_GetNumInputs, Node_GetInputs);
  LIST(OrtValueInfo, outputs, node, Node_GetNumOutputs, Node_GetOutputs);
  LIST(OrtOpAttr, attributes, node, Node_GetNumAttributes, Node_GetAttributes);
  const char *name, *op_type, *domain;
  SCOPED ferrule_value **values = NULL;
  ferrule_layer *layer;
  TRY(ort->Node_GetName(node, &name));
  TRY(ort->Node_GetOperatorType(node, &op_type));
  TRY(ort->Node_GetDomain(node, &domain));
  TRY(allocate((void *)&values, inputs_count, sizeof(void *)));
  for (size_t i = 0; i < inputs_count; ++i) TRY(find_value(t, inputs[i], &values[i]));
  CALL(ferrule_network_add_node(t->network, domain, op_type, opset_in(&t->opsets, domain), values,
                                (int32_t)inputs_count, (int32_t)outputs_count, &layer));
  CALL(ferrule_layer_set(layer, &(ferrule_attribute){"name", FERRULE_TEXT, 1, name}));
  for (size_t i = 0; i < attributes_count; ++i) TRY(set_attribute(layer, attributes[i]));
  for (size_t i = 0; i < outputs_count; ++i)
    TRY(name_value(t, outputs[i], ferrule_layer_value(layer, FERRULE_OUTPUT, (int32_t)i)));
  return NULL;
}

// ---- The group ----

static int compare_names(const void *left, const void *right) {
  const char *a = "", *b = "";
  ort->ReleaseStatus(ort->GetValueInfoName(*(const OrtValueInfo *const *)left, &a));
  ort->ReleaseStatus(ort->GetValueInfoName(*(const OrtValueInfo *const *)right, &b));
  return strcmp(a, b);
}

static OrtStatus *translate(Translation *t, const OrtGraph *group, const OrtNode *fused) {
  LIST(OrtNode, nodes, group, Graph_GetNumNodes, Graph_GetNodes);
  LIST(OrtValueInfo, constants, group, Graph_GetNumInitializers, Graph_GetInitializers);
  LIST(OrtValueInfo, inputs, fused, Node_GetNumInputs, Node_GetInputs);
  LIST(OrtValueInfo, outputs, fused, Node_GetNumOutputs, Node_GetOutputs);
  size_t values = constants_count + inputs_count;
  for (size_t i = 0, count; i < nodes_count; ++i, values += count) TRY(ort->Node_GetNumOutputs(nodes[i], &count));
  if (!hcreate_r(2 * values + 1, &t->values)) return refusal("out of host memory");
  TRY(opsets_of(group, &t->opsets));
  qsort((void *)constants, constants_count, sizeof(void *), compare_names); // the bytes are the engine cache's key
  for (size_t i = 0; i < inputs_count; ++i) TRY(add_input(t, inputs[i]));
  for (size_t i = 0; i < constants_count; ++i) TRY(add_constant(t, constants[i]));
  for (size_t i = 0; i < nodes_count; ++i) TRY(add_node(t, nodes[i]));
  for (size_t i = 0; i < outputs_count; ++i) {
    ferrule_value *value = NULL;
    TRY(find_value(t, outputs[i], &value));
    TRY(declare(value, outputs[i]));
    CALL(ferrule_network_mark_output(t->network, value, 1));
  }
  return NULL;
}

OrtStatus *serialize_group(const OrtGraph *group, const OrtNode *fused, void **bytes, size_t *size) {
  Translation t = {0};
  CALL(ferrule_network_create(&t.network));
  OrtStatus *status = translate(&t, group, fused);
  if (!status) status = status_of(ferrule_network_serialize(t.network, bytes, size));
  hdestroy_r(&t.values);
  ferrule_network_destroy(t.network);
  return status;
}
