// Chooses the nodes that Ferrule takes, and groups them so that no path leaves a group and comes back to it.
#include "provider.h"

// A node's stage is the most times that a path to it has left Ferrule. The supported nodes of a stage are a group.
typedef struct Place {
  bool supported;
  size_t stage;
} Place;

// Packed 4-bit tensors can only be constants, since Ferrule's API gives each element a byte.
static OrtStatus *check_values(const OrtValueInfo **values, size_t count, bool *supported) {
  for (size_t i = 0; i < count && *supported; ++i) {
    if (!values[i]) continue;
    const OrtTensorTypeAndShapeInfo *type;
    ONNXTensorElementDataType element = 0;
    size_t rank = 0;
    bool constant;
    TRY(tensor_type_of(values[i], &type));
    if (type) TRY(ort->GetTensorElementType(type, &element));
    if (type) TRY(ort->GetDimensionsCount(type, &rank));
    TRY(ort->ValueInfo_IsConstantInitializer(values[i], &constant));
    const ferrule_dtype dtype = dtype_of(element);
    const bool packed = dtype == FERRULE_INT4 || dtype == FERRULE_UINT4 || dtype == FERRULE_FLOAT4_E2M1;
    *supported = ferrule_dtype_size(dtype) && rank <= MAX_RANK && (constant || !packed);
  }
  return NULL;
}

static OrtStatus *check_operator(const Settings *settings, const OrtGraph *graph, const OrtNode *node,
                                 bool *supported) {
  const char *op_type, *domain, *taken_by;
  size_t subgraphs;
  TRY(ort->Node_GetOperatorType(node, &op_type));
  TRY(ort->Node_GetDomain(node, &domain));
  TRY(ort->Node_GetEpName(node, &taken_by));
  TRY(ort->Node_GetNumSubgraphs(node, &subgraphs));
  *supported = false;
  if (subgraphs || (taken_by && *taken_by) || settings_exclude(settings, op_type)) return NULL;
  Opsets opsets;
  TRY(opsets_of(graph, &opsets));
  for (size_t i = 0; i < opsets.count; ++i)
    if (!strcmp(opsets.domains[i], domain))
      *supported = ferrule_supports_operator(domain, op_type, (int32_t)opsets.versions[i]);
  return NULL;
}

static OrtStatus *follow_producers(const OrtValueInfo **inputs, size_t count, const Place *places, Place *own) {
  for (size_t i = 0; i < count; ++i) {
    const OrtNode *producer = NULL;
    size_t id;
    if (inputs[i]) TRY(ort->ValueInfo_GetValueProducer(inputs[i], &producer, NULL));
    if (!producer) continue;
    TRY(ort->Node_GetId(producer, &id));
    const size_t stage = places[id].stage + (places[id].supported && !own->supported);
    if (stage > own->stage) own->stage = stage;
  }
  return NULL;
}

static OrtStatus *place_node(const Settings *settings, const OrtGraph *graph, const OrtNode *node, Place *places,
                             Place *own) {
  LIST(OrtValueInfo, inputs, node, Node_GetNumInputs, Node_GetInputs);
  LIST(OrtValueInfo, outputs, node, Node_GetNumOutputs, Node_GetOutputs);
  LIST(OrtValueInfo, captured, node, Node_GetNumImplicitInputs, Node_GetImplicitInputs);
  TRY(check_operator(settings, graph, node, &own->supported));
  TRY(check_values(inputs, inputs_count, &own->supported));
  TRY(check_values(outputs, outputs_count, &own->supported));
  TRY(follow_producers(inputs, inputs_count, places, own));
  return follow_producers(captured, captured_count, places, own);
}

OrtStatus *claim_nodes(const Settings *settings, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
  const OrtNode *parent;
  TRY(ort->Graph_GetParentNode(graph, &parent));
  if (parent) return NULL;
  LIST(OrtNode, nodes, graph, Graph_GetNumNodes, Graph_GetNodes); // in an order in which they can run
  SCOPED size_t *ids = NULL;
  SCOPED Place *places = NULL;
  SCOPED const OrtNode **group = NULL;
  size_t last_id = 0, last_stage = 0;
  TRY(allocate((void *)&ids, nodes_count, sizeof *ids));
  TRY(allocate((void *)&group, nodes_count, sizeof(void *)));
  for (size_t i = 0; i < nodes_count; ++i) {
    TRY(ort->Node_GetId(nodes[i], &ids[i]));
    if (ids[i] > last_id) last_id = ids[i];
  }
  TRY(allocate((void *)&places, last_id + 1, sizeof *places));
  for (size_t i = 0; i < nodes_count; ++i) {
    TRY(place_node(settings, graph, nodes[i], places, &places[ids[i]]));
    if (places[ids[i]].stage > last_stage) last_stage = places[ids[i]].stage;
  }
  const OrtNodeFusionOptions fusion = {.ort_version_supported = OLDEST_API, .drop_constant_initializers = true};
  for (size_t stage = 0; stage <= last_stage; ++stage) {
    size_t count = 0;
    for (size_t i = 0; i < nodes_count; ++i)
      if (places[ids[i]].supported && places[ids[i]].stage == stage) group[count++] = nodes[i];
    if (count) TRY(ort_plugin->EpGraphSupportInfo_AddNodesToFuse(claims, group, count, &fusion));
  }
  return NULL;
}
