// Writes a model with a scheme's QuantizeLinear and DequantizeLinear nodes. It computes what apply.c builds.
#include "passes/precision/quantised.h"
#include "quant/model_edit.h"
#include "quant/quant.h"

enum { OPSET_FOR_AXES = 13, OPSET_FOR_FP8 = 19 };

typedef struct Quantised {
  const SchemeTensor *tensor;
  const SchemeLayer *entry;
  const Layer *layer;
} Quantised;

typedef struct Exporter {
  ModelEdit *edit;
  const char *domain; // of the Q/DQ nodes
  Table layers;       // from a node to its Quantised
  Table residuals;    // from a tensor's name to the Quantised of a layer that reads it
  Table ungated;      // likewise, for a layer that reads it through a gate
  Table made;         // from a tensor's name and a role to the name of what plays that role
} Exporter;

static const char *floats(const Exporter *e, const char *base, const char *role, const float *data, int64_t count,
                          int rank) {
  const int64_t dims[MAX_RANK] = {count, 1, 1, 1, 1};
  return edit_add_constant(e->edit, base, role, DTYPE_F32, rank, dims, data);
}

static const char *zeros(const Exporter *e, const char *base, DType type, int64_t count, int rank) {
  return edit_add_constant(e->edit, base, "zero_point", type, rank, &count,
                           arena_alloc(e->edit->arena, (size_t)count, 1));
}

static const char *plain_node(const Exporter *e, const char *op_type, const char *a, const char *b) {
  return edit_add_node(e->edit, &(NewNode){.op_type = op_type, .inputs = {a, b}});
}

static const char *cast(const Exporter *e, const char *x, DType from, DType to) {
  return from == to
             ? x
             : edit_add_node(e->edit, &(NewNode){.op_type = "Cast", .inputs = {x}, .attribute = "to", .value = to});
}

static bool same_source(const Node *a, const Node *b) {
  return a->origin.count && b->origin.count && a->origin.sources[0] == b->origin.sources[0];
}

// float16 or bfloat16 if the model computes the layer in that. Only the result after any bias says so.
static DType declared_type(const Quantised *q) {
  const Value *result = q->layer->node->outputs[0];
  while (result->storage == DTYPE_F32 && result->uses && result->uses->node->output_count &&
         same_source(result->node, result->uses->node))
    result = result->uses->node->outputs[0];
  return result->storage;
}

// The rank of a constant that broadcasts along the channels of the layer's input, or the columns of its result.
static int channel_rank(const Layer *layer) { return layer->node->outputs[0]->shape.rank - layer->axis; }

static const char *recall(Exporter *e, const char *x, const char *role) {
  return table_get_string(&e->made, arena_printf(e->edit->arena, "%s %s", role, x));
}
static const char *remember(Exporter *e, const char *x, const char *role, const char *name) {
  table_put_string(&e->made, arena_printf(e->edit->arena, "%s %s", role, x), name);
  return name;
}

// float32, and still divided by the spread.
static const char *decoded(Exporter *e, const Quantised *q, const char *x, int rank) {
  const char *role = rank == channel_rank(q->layer) ? "decoded" : "transposed";
  if (recall(e, x, role)) return recall(e, x, role);
  const SchemeTensor *tensor = q->tensor;
  const char *evened = cast(e, x, declared_type(q), DTYPE_F32);
  if (tensor->spread) {
    float *inverse = arena_new(e->edit->arena, float, tensor->channels);
    for (int64_t c = 0; c < tensor->channels; ++c) inverse[c] = 1 / tensor->spread[c];
    evened = plain_node(e, "Mul", evened, floats(e, x, "smoothing", inverse, tensor->channels, rank));
  }
  const char *scale = floats(e, x, "scale", &tensor->scale, 1, 0), *zero = zeros(e, x, tensor->type, 1, 0);
  const char *codes = edit_add_node(e->edit, &(NewNode){"QuantizeLinear", e->domain, .inputs = {evened, scale, zero}});
  return remember(e, x, role,
                  edit_add_node(e->edit, &(NewNode){"DequantizeLinear", e->domain, .inputs = {codes, scale, zero}}));
}

static const char *residual(Exporter *e, const Quantised *q, const char *x) {
  if (recall(e, x, "residual")) return recall(e, x, "residual");
  const int rank = channel_rank(q->layer);
  const char *y = decoded(e, q, x, rank);
  if (q->tensor->spread)
    y = plain_node(e, "Mul", y, floats(e, x, "spread", q->tensor->spread, q->tensor->channels, rank));
  return remember(e, x, "residual", cast(e, y, DTYPE_F32, declared_type(q)));
}

static const char *ungated(Exporter *e, const Quantised *q, const char *x) {
  if (recall(e, x, "ungated")) return recall(e, x, "ungated");
  const SchemeTensor *tensor = q->tensor;
  const char *scales = floats(e, x, "scale", tensor->ungated_scales, tensor->channels, 1);
  const char *zero_points = tensor->stored_zeros ? edit_add_constant(e->edit, x, "zero_point", tensor->ungated_type, 1,
                                                                     &tensor->channels, tensor->stored_zeros)
                                                 : zeros(e, x, tensor->ungated_type, tensor->channels, 1);
  NewNode node = {"QuantizeLinear",
                  e->domain,
                  {cast(e, x, declared_type(q), DTYPE_F32), scales, zero_points},
                  .attribute = "axis",
                  .value = 1};
  node.inputs[0] = edit_add_node(e->edit, &node);
  node.op_type = "DequantizeLinear";
  return remember(e, x, "ungated", cast(e, edit_add_node(e->edit, &node), DTYPE_F32, declared_type(q)));
}

// The filters are dequantised as rows of taps, each with its own scale, and then get their shape.
static const char *stacked_weights(const Exporter *e, const Quantised *q, const char *name, const int64_t *dims,
                                   int64_t rank, const uint8_t *codes) {
  const int64_t rows[] = {dims[0] * dims[1], q->layer->taps};
  const DType type = weight_type(q->tensor->type);
  const NewNode dequantize = {
      "DequantizeLinear",
      e->domain,
      {edit_add_constant(e->edit, name, "codes", type, 2, rows, codes),
       floats(e, name, "scale", weights_stacked_scales(e->edit->arena, q->layer, q->entry), rows[0], 1),
       zeros(e, name, type, rows[0], 1)},
      .attribute = "axis",
      .value = 0};
  const char *flat = edit_add_node(e->edit, &dequantize);
  return plain_node(e, "Reshape", flat, edit_add_constant(e->edit, name, "shape", DTYPE_I64, 1, &rank, dims));
}

static const char *weights(const Exporter *e, const Quantised *q, const OnnxNode *node, const uint8_t *codes) {
  const Layer *layer = q->layer;
  const Shape *shape = &layer->node->inputs[1]->shape;
  const OnnxTensor *stored = table_get_string(&e->edit->initializers, node->inputs[1]);
  const bool conv = layer->node->op == OP_CONV;
  int64_t dims[MAX_RANK] = {layer->channels, layer->columns};
  int rank = conv ? shape->rank : 2;
  for (int axis = 0; conv && axis < rank; ++axis) dims[axis] = shape->dims[axis].constant;
  if (stored && !strcmp(node->op_type, "MatMul"))
    memcpy(dims, stored->dims, (size_t)(rank = stored->rank) * sizeof *dims);
  const DType type = weight_type(q->tensor->type);
  const char *name = node->inputs[1];
  if (weights_stacked_groups(layer->node) > 1)
    return cast(e, stacked_weights(e, q, name, dims, rank, codes), DTYPE_F32, declared_type(q));
  const NewNode dequantize = {"DequantizeLinear",
                              e->domain,
                              {edit_add_constant(e->edit, name, "codes", type, rank, dims, codes),
                               floats(e, name, "scale", q->entry->scales, layer->columns, rank > 1),
                               zeros(e, name, type, layer->columns, rank > 1)},
                              .attribute = "axis",
                              .value = weights_column_axis(layer->node, rank)};
  return cast(e, edit_add_node(e->edit, &dequantize), DTYPE_F32, declared_type(q));
}

static double float_attribute(const OnnxNode *node, const char *name) {
  const OnnxAttribute *attribute = node_attribute(node, name);
  return attribute ? attribute->real : 1;
}

// Returns false if the correction needs a node of its own.
static bool correct_bias(const Exporter *e, const Quantised *q, NodeEdit *edited, float *correction) {
  const OnnxNode *node = edited->node;
  const int64_t columns = q->layer->columns;
  const OnnxTensor *stored = node->input_count > 2 ? table_get_string(&e->edit->initializers, node->inputs[2]) : NULL;
  if (!stored || stored->type != DTYPE_F32 || stored->rank != 1 || stored->dims[0] != columns ||
      float_attribute(node, "beta") != 1)
    return false;
  const float *bias = tensor_decode(e->edit->arena, stored).data;
  for (int64_t column = 0; column < columns; ++column) correction[column] += bias[column];
  edited->inputs[2] = floats(e, node->inputs[2], "corrected", correction, columns, 1);
  return true;
}

static void write_layer(Exporter *e, const Quantised *q, NodeEdit edited) {
  const OnnxNode *node = edited.node;
  const OnnxAttribute *transposed = node_attribute(node, "transA");
  const RoundedWeights rounded = weights_round(e->edit->arena, q->layer, q->tensor, q->entry);
  const int rank = channel_rank(q->layer);
  edited.inputs[0] = cast(e, decoded(e, q, node->inputs[0], transposed && transposed->integer ? 2 : rank), DTYPE_F32,
                          declared_type(q));
  edited.inputs[1] = weights(e, q, node, rounded.codes);
  edited.without = "transB";
  for (int64_t c = 0; rounded.bias && c < q->layer->columns; ++c)
    rounded.bias[c] *= (float)float_attribute(node, "alpha");
  const bool apart = rounded.bias && !correct_bias(e, q, &edited, rounded.bias);
  if (apart) edited.output = edit_fresh_name(e->edit, node->outputs[0], "uncorrected");
  edit_keep_node(e->edit, &edited);
  if (!apart) return;
  const char *bias =
      floats(e, node->outputs[0], "correction", rounded.bias, q->layer->columns, q->layer->columns > 1 ? rank : 0);
  edit_add_node(e->edit, &(NewNode){.op_type = "Add",
                                    .inputs = {edited.output, cast(e, bias, DTYPE_F32, declared_type(q))},
                                    .output = node->outputs[0]});
}

static void write_scores(Exporter *e, const Quantised *q, NodeEdit edited) {
  const float *const scales[] = {&q->tensor->scale, q->entry->scales};
  for (int i = 0; i < 2; ++i) {
    const char *name = edited.inputs[i], *x = cast(e, name, declared_type(q), DTYPE_F32);
    const char *scale = floats(e, name, "scale", scales[i], 1, 0), *zero = zeros(e, name, q->tensor->type, 1, 0);
    x = edit_add_node(e->edit, &(NewNode){"QuantizeLinear", e->domain, .inputs = {x, scale, zero}});
    x = edit_add_node(e->edit, &(NewNode){"DequantizeLinear", e->domain, .inputs = {x, scale, zero}});
    edited.inputs[i] = cast(e, x, DTYPE_F32, declared_type(q));
  }
  edit_keep_node(e->edit, &edited);
}

static void write_node(Exporter *e, const OnnxNode *node) {
  NodeEdit edited = {node, .inputs = arena_copy(e->edit->arena, (const void *)node->inputs,
                                                (size_t)node->input_count * sizeof(char *))};
  const Quantised *q = table_get_pointer(&e->layers, node);
  if (q) {
    (q->layer->scores ? write_scores : write_layer)(e, q, edited);
    return;
  }
  const bool adds = !strcmp(node->op_type, "Add") || !strcmp(node->op_type, "Sum");
  for (int i = 0; adds && i < node->input_count; ++i)
    if ((q = table_get_string(&e->residuals, node->inputs[i]))) edited.inputs[i] = residual(e, q, node->inputs[i]);
  for (int i = 0; i < node->input_count; ++i)
    if ((q = table_get_string(&e->ungated, node->inputs[i]))) edited.inputs[i] = ungated(e, q, node->inputs[i]);
  edit_keep_node(e->edit, &edited);
}

static bool is_attention_without_past(const OnnxNode *node) {
  enum { PAST_KEY = 4 };
  return !strcmp(node->op_type, "Attention") && !(node->input_count > PAST_KEY && *node->inputs[PAST_KEY]);
}

// The products of the main graph, under the keys that layers.c gives them.
static Table products_by_key(Arena *arena, const OnnxGraph *graph) {
  Table nodes = {.arena = arena};
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; ++node) {
    if (*node->domain || (strcmp(node->op_type, "Conv") != 0 && strcmp(node->op_type, "ConvTranspose") != 0 &&
                          strcmp(node->op_type, "Gemm") != 0 && strcmp(node->op_type, "MatMul") != 0 &&
                          !is_attention_without_past(node)))
      continue;
    const char *key = node->name;
    for (int n = 2; table_get_string(&nodes, key); ++n) key = arena_printf(arena, "%s#%d", node->name, n);
    table_put_string(&nodes, key, node);
  }
  return nodes;
}

// Returns true if any is FP8.
static bool place_layers(Exporter *e, const Scheme *scheme, const Module *module) {
  Arena *arena = e->edit->arena;
  const Layers layers = layers_find(arena, module);
  const Table nodes = products_by_key(arena, &e->edit->model->graph);
  bool fp8 = false;
  vec_each (tensor, &scheme->tensors) {
    fp8 |= dtype_is_float(tensor->type);
    vec_each (entry, &tensor->layers) {
      const OnnxNode *node = table_get_string(&nodes, entry->key);
      if (!node)
        fail(FERRULE_UNSUPPORTED,
             "layer '%s' is not a convolution, Gemm, MatMul or Attention of the main graph; pin it to fp16 to export "
             "the rest",
             entry->key);
      const Quantised *q =
          arena_copy(arena, &(Quantised){tensor, entry, scheme_find_layer(&layers, tensor, entry)}, sizeof *q);
      if (!tensor->stored_zeros) table_put_pointer(&e->layers, node, q);
      if (tensor->residual) table_put_string(&e->residuals, node->inputs[0], q);
      const char *gated = tensor->ungated_scales ? layer_ungated_input(q->layer)->name : NULL;
      if (gated) table_put_string(&e->ungated, gated, q);
    }
  }
  return fp8;
}

void scheme_export(const Scheme *scheme, const OnnxModel *model, const Module *module, const char *path) {
  Arena *arena = arena_open();
  Cleanup note;
  note_push(&note, arena_printf(arena, "exporting %s", path));
  Exporter e = {edit_begin(arena, model), NULL, {.arena = arena}, {.arena = arena}, {.arena = arena}, {.arena = arena}};
  if (place_layers(&e, scheme, module)) edit_raise_opset(e.edit, OPSET_FOR_FP8);
  // Before that opset, only ONNX Runtime's own operators take a scale for each column.
  if (e.edit->opset < OPSET_FOR_AXES) e.domain = e.edit->extra_domain = "com.microsoft";
  for (int i = 0; i < model->graph.node_count; ++i) write_node(&e, &model->graph.nodes[i]);
  edit_save(e.edit, path);
  cleanup_pop(&note);
  arena_close(arena);
}
