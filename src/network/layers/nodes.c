// Layers that are ONNX nodes: those of a parsed model, those that a program adds, and plugins.
#include "network/emitter.h"

#define ATTRIBUTE_PREFIX "onnx."

// ---- Subgraphs, in which the values from outside may have new names ----

static const char **renamed_list(Emitter *e, const Table *names, const char *const *list, int count) {
  const char **copy = arena_new(e->arena, Name, count);
  for (int i = 0; i < count; ++i) {
    const char *name = table_get_string(names, list[i]);
    copy[i] = name ? name : list[i];
  }
  return copy;
}

static OnnxAttribute *renamed_attributes(Emitter *e, const Table *names, const OnnxNode *node);

static const OnnxGraph *renamed_graph(Emitter *e, const Table *names, const OnnxGraph *graph) {
  OnnxGraph *copy = arena_copy(e->arena, graph, sizeof *graph);
  copy->nodes = arena_copy(e->arena, graph->nodes, (size_t)graph->node_count * sizeof *graph->nodes);
  copy->outputs = arena_copy(e->arena, graph->outputs, (size_t)graph->output_count * sizeof *graph->outputs);
  for (OnnxNode *node = copy->nodes; node < copy->nodes + copy->node_count; ++node) {
    node->inputs = renamed_list(e, names, node->inputs, node->input_count);
    node->attributes = renamed_attributes(e, names, node);
  }
  for (int i = 0; i < copy->output_count; ++i)
    copy->outputs[i].name = *renamed_list(e, names, &copy->outputs[i].name, 1);
  return copy;
}

static OnnxAttribute *renamed_attributes(Emitter *e, const Table *names, const OnnxNode *node) {
  OnnxAttribute *copy = arena_copy(e->arena, node->attributes, (size_t)node->attribute_count * sizeof *copy);
  for (int i = 0; names->count && i < node->attribute_count; ++i)
    if (copy[i].graph) copy[i].graph = renamed_graph(e, names, copy[i].graph);
  return copy;
}

// ---- Attributes that were set ----

static const OnnxTensor *as_tensor(Arena *arena, const ferrule_tensor *weights) {
  OnnxTensor tensor = {.name = "", .type = weights->dtype, .rank = weights->rank};
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.dims[axis] = weights->dims[axis];
  tensor.raw = (Bytes){count ? weights->data : NULL, weights_bytes((DType)weights->dtype, count)};
  return arena_copy(arena, &tensor, sizeof tensor);
}

static OnnxAttribute as_onnx(Arena *arena, const ferrule_attribute *a) {
  const char *name = a->name + strlen(ATTRIBUTE_PREFIX);
  const int count = (int)a->count;
  switch (a->kind) {
  case FERRULE_INTEGER: return (OnnxAttribute){name, .type = ATTRIBUTE_INT, .integer = *(const int64_t *)a->values};
  case FERRULE_REAL: return (OnnxAttribute){name, .type = ATTRIBUTE_FLOAT, .real = (float)*(const double *)a->values};
  case FERRULE_TEXT: return (OnnxAttribute){name, .type = ATTRIBUTE_STRING, .string = a->values};
  case FERRULE_INTEGERS: return (OnnxAttribute){name, .type = ATTRIBUTE_INTS, .count = count, .list = a->values};
  case FERRULE_TEXTS: return (OnnxAttribute){name, .type = ATTRIBUTE_STRINGS, .count = count, .list = a->values};
  case FERRULE_WEIGHTS: return (OnnxAttribute){name, .type = ATTRIBUTE_TENSOR, .tensor = as_tensor(arena, a->values)};
  default: break;
  }
  float *reals = arena_new(arena, float, count);
  for (int i = 0; i < count; ++i) reals[i] = (float)((const double *)a->values)[i];
  return (OnnxAttribute){name, .type = ATTRIBUTE_FLOATS, .count = count, .list = reals};
}

static void apply_settings(Emitter *e, OnnxNode *node) {
  Vec(OnnxAttribute) all = {0};
  for (int i = 0; i < node->attribute_count; ++i)
    if (!part_find(&e->layer->part, arena_printf(e->arena, ATTRIBUTE_PREFIX "%s", node->attributes[i].name)))
      vec_push(e->arena, &all, node->attributes[i]);
  vec_each (setting, &e->layer->part.settings) {
    if (setting->attribute.kind && !strncmp(setting->attribute.name, ATTRIBUTE_PREFIX, strlen(ATTRIBUTE_PREFIX)))
      vec_push(e->arena, &all, as_onnx(e->arena, &setting->attribute));
  }
  node->attributes = all.items;
  node->attribute_count = all.count;
}

// ---- Nodes ----

static void emit_node(Emitter *e) {
  const ferrule_layer *layer = e->layer;
  OnnxNode node = layer->node;
  Table names = {.arena = e->arena};
  vec_each (capture, &layer->captures) {
    if (strcmp((*capture)->key, symbol_of(e, *capture)) != 0)
      table_put_string(&names, (*capture)->key, symbol_of(e, *capture));
  }
  node.attributes = renamed_attributes(e, &names, &node);
  if (layer->part.settings.count) apply_settings(e, &node);
  node.inputs = arena_new(e->arena, Name, node.input_count = layer->inputs.count);
  node.outputs = arena_new(e->arena, Name, node.output_count = layer->outputs.count);
  for (int i = 0; i < node.input_count; ++i) {
    if (e->lead && has_operand(e, i)) value_require(layer->inputs.items[i]);
    node.inputs[i] = !has_operand(e, i) ? ""
                     : e->lead          ? for_whole_batch(e, operand_at(e, i))
                                        : symbol_of(e, layer->inputs.items[i]);
  }
  for (int i = 0; i < node.output_count; ++i)
    node.outputs[i] = *value_name(layer->outputs.items[i]) ? claim_symbol(e, layer->outputs.items[i]) : "";
  if (layer->opset && (e->is_sketch || (!*node.domain && layer->opset != e->model_opset))) node.opset = layer->opset;
  if (layer->opset && *node.domain) use_domain(e, node.domain, layer->opset);
  vec_push(e->arena, e->nodes, node);
}

static const Property node_properties[] = {{ATTRIBUTE_PREFIX, .kind = FERRULE_UNSET}, {0}};
const LayerKind node_kind = {"node", "Node", .emit = emit_node, 0, MOST_INPUTS, 0, node_properties, true};

ferrule_layer *network_add_node(ferrule_network *network, const char *domain, const char *op_type, int opset,
                                ferrule_value *const *inputs, int input_count, int output_count) {
  if (opset < 1 || output_count < 0 || output_count > MOST_INPUTS)
    fail(FERRULE_INVALID_ARGUMENT, "a node needs an opset above 0 and a valid number of outputs");
  const OnnxNode node = {.op_type = arena_string(network->arena, op_type),
                         .overload = "",
                         .domain = strcmp(domain, "ai.onnx") != 0 ? arena_string(network->arena, domain) : ""};
  ferrule_layer *layer = network_add_layer(network, &node_kind, inputs, input_count, output_count);
  layer->node = node;
  layer->opset = opset;
  return layer;
}

const char *node_resembles(const ferrule_layer *layer) {
  static const char *const kinds[][2] = {
      {"activation",
       " Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Elu Selu Celu Softplus Softsign Clip Gelu Mish "
       "ThresholdedRelu "},
      {"attention", " Attention "},
      {"cast", " Cast CastLike "},
      {"concatenation", " Concat "},
      {"conditional_output", " If "},
      {"constant", " Constant "},
      {"convolution", " Conv "},
      {"cumulative", " CumSum "},
      {"deconvolution", " ConvTranspose "},
      {"dequantize", " DequantizeLinear TRT_FP8DequantizeLinear TRT_INT4DequantizeLinear "},
      {"einsum", " Einsum "},
      {"elementwise",
       " Add Sub Mul Div Pow Mod Min Max Sum Mean And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual "},
      {"fill", " Range ConstantOfShape RandomNormal RandomUniform RandomNormalLike RandomUniformLike "},
      {"gather", " Gather GatherElements GatherND "},
      {"grid_sample", " GridSample "},
      {"identity", " Identity Dropout "},
      {"loop_output", " Loop Scan LSTM GRU RNN "},
      {"lrn", " LRN "},
      {"matrix_multiply", " MatMul Gemm "},
      {"nms", " NonMaxSuppression "},
      {"non_zero", " NonZero "},
      {"normalization", " LayerNormalization GroupNormalization InstanceNormalization "},
      {"one_hot", " OneHot "},
      {"parametric_relu", " PRelu "},
      {"pooling", " MaxPool AveragePool "},
      {"quantize", " QuantizeLinear TRT_FP8QuantizeLinear TRT_INT4QuantizeLinear "},
      {"reduce",
       " ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 GlobalAveragePool GlobalMaxPool "},
      {"resize", " Resize Upsample "},
      {"reverse_sequence", " ReverseSequence "},
      {"rotary_embedding", " RotaryEmbedding "},
      {"scale", " BatchNormalization "},
      {"scatter", " ScatterND ScatterElements "},
      {"select", " Where "},
      {"shape", " Shape Size "},
      {"shuffle", " Reshape Transpose Flatten Squeeze Unsqueeze DepthToSpace SpaceToDepth "},
      {"slice", " Slice Split Pad Expand Tile "},
      {"softmax", " Softmax LogSoftmax "},
      {"topk", " TopK ArgMax ArgMin "},
      {"unary", " Exp Log Sqrt Reciprocal Abs Neg Sin Cos Tan Erf Floor Ceil Round Sign Not IsNaN IsInf "}};
  const char *op_type = layer->node.op_type;
  if (!strcmp(layer->node.domain, PLUGIN_DOMAIN)) return "plugin_v2";
  for (int i = 0; *op_type && i < COUNT_OF(kinds); ++i)
    for (const char *at = strstr(kinds[i][1], op_type); at; at = strstr(at + 1, op_type))
      if (at[0] != ' ' && at[-1] == ' ' && at[strlen(op_type)] == ' ') return kinds[i][0];
  return "plugin_v3";
}

const char *node_choice(const ferrule_layer *layer) {
  // Where no layer computes an operator, it has the choice that does the most of it.
  static const char choices[] =
      " Relu:relu LeakyRelu:leaky_relu Sigmoid:sigmoid HardSigmoid:hard_sigmoid HardSwish:hard_sigmoid Tanh:tanh"
      " Elu:elu Selu:selu Celu:elu Softplus:softplus Softsign:softsign Clip:clip Gelu:gelu_erf Mish:softplus"
      " ThresholdedRelu:thresholded_relu Add:sum Sub:sub Mul:prod Div:div Pow:pow Mod:floor_div Min:min Max:max Sum:sum"
      " Mean:sum And:and Or:or Xor:xor Equal:equal Less:less Greater:greater LessOrEqual:less GreaterOrEqual:greater"
      " MaxPool:max AveragePool:average ReduceSum:sum ReduceMean:avg ReduceMax:max ReduceMin:min ReduceProd:prod"
      " ReduceL1:sum ReduceL2:sum GlobalAveragePool:avg GlobalMaxPool:max Exp:exp Log:log Sqrt:sqrt Reciprocal:recip"
      " Abs:abs Neg:neg Sin:sin Cos:cos Tan:tan Erf:erf Floor:floor Ceil:ceil Round:round Sign:sign Not:not"
      " IsNaN:isnan IsInf:isinf ";
  Arena *arena = layer->part.network->arena;
  const char *key = arena_printf(arena, " %s:", layer->node.op_type), *at = strstr(choices, key);
  if (!at || *layer->node.domain) return NULL;
  at += strlen(key);
  return arena_printf(arena, "%.*s", (int)strcspn(at, " "), at);
}

const LayerKind *layer_kind_find(const char *name) {
  static const LayerKind *const families[] = {window_kinds,    map_kinds,          move_kinds,
                                              slice_kinds,     reduction_kinds,    product_kinds,
                                              recurrent_kinds, quantisation_kinds, block_kinds};
  for (int family = 0; family < COUNT_OF(families); ++family)
    for (const LayerKind *kind = families[family]; kind->name; ++kind)
      if (!strcmp(kind->name, name)) return kind;
  fail(FERRULE_UNSUPPORTED, "layers of kind '%s' are not supported", name);
}
