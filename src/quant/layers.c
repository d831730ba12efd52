#include "quant/layers.h"

#include <math.h>

#include "eval/eval.h"
#include "passes/precision/quantised.h"

static bool describe_matrix(Layer *layer, const Shape *shape, const Strided *walk) {
  const int last = shape->rank - 1;
  for (int axis = 0; axis < last - 1; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_is(walk->strides[axis], 0)) return false;
  if (!size_is_constant(shape->dims[last]) || !size_is_constant(shape->dims[last - 1])) return false;
  static const int64_t only_tap = 0;
  layer->columns = shape->dims[last].constant;
  layer->channels = layer->depth = shape->dims[last - 1].constant;
  layer->groups = 1;
  layer->column_stride = walk->strides[last].constant;
  layer->channel_stride = walk->strides[last - 1].constant;
  layer->taps = 1;
  layer->tap_offsets = &only_tap;
  return true;
}

static bool describe_filters(Arena *arena, Layer *layer, const Shape *shape, const Strided *walk) {
  if (!shape_is_constant(shape)) return false;
  const int across = weights_column_axis(layer->node, shape->rank);
  layer->groups = layer->node->as.conv.groups;
  const int64_t stacked = weights_stacked_groups(layer->node);
  layer->columns = shape->dims[across].constant * stacked;
  layer->depth = shape->dims[!across].constant / stacked;
  layer->channels = layer->depth * layer->groups;
  layer->column_stride = walk->strides[across].constant;
  layer->channel_stride = walk->strides[!across].constant;
  if (stacked > 1)
    layer->group_stride = layer->depth * layer->channel_stride - shape->dims[across].constant * layer->column_stride;
  layer->taps = shape_product(shape, 2, shape->rank).constant;
  int64_t *offsets = arena_new(arena, int64_t, layer->taps);
  for (int64_t tap = 0; tap < layer->taps; ++tap) {
    int64_t rest = tap;
    for (int axis = shape->rank - 1; axis >= 2; rest /= shape->dims[axis--].constant)
      offsets[tap] += rest % shape->dims[axis].constant * walk->strides[axis].constant;
  }
  layer->tap_offsets = offsets;
  return true;
}

static bool leads_to_softmax(const Value *value) {
  enum { FARTHEST = 12 };
  for (int step = 0; step < FARTHEST && value->use_count == 1; ++step) {
    const Node *reader = value->uses->node;
    if (reader->op != OP_MAP && reader->op != OP_VIEW)
      return reader->op == OP_SOFTMAX && reader->as.axis == value->shape.rank - 1;
    value = reader->outputs[0];
  }
  return false;
}

static bool computes_scores(const Node *node, const bool *varies) {
  return node->op == OP_ATTENTION || (node->op == OP_MATMUL && varies[node->inputs[0]->id] &&
                                      varies[node->inputs[1]->id] && leads_to_softmax(node->outputs[0]));
}

static const char *describe_scores(Layer *layer) {
  const Shape *queries = &layer->node->inputs[0]->shape;
  const Size depth = queries->dims[queries->rank - 1];
  layer->scores = true;
  layer->axis = queries->rank - 1;
  layer->columns = layer->groups = layer->taps = 1;
  layer->channels = layer->depth = depth.constant;
  return size_is_constant(depth) && depth.constant ? NULL : "its heads have no constant size";
}

static bool is_spread_over_positions(Value *value) {
  const unsigned positions = (1u << value->shape.rank) - 4;
  return value->shape.rank > 2 && (repeated_axes(value) & positions) && !(repeated_axes(value) & 2);
}

// True for one of the small layers of a squeeze-and-excite block.
static bool computes_gate(const Node *product) {
  enum { MOST_STEPS = 24 };
  const Value *value = product->outputs[0];
  for (int step = 0; step < MOST_STEPS && value->uses; ++step) {
    const Node *next = value->uses->node;
    if (next->op != OP_MAP && next->op != OP_VIEW && !is_product(next)) return false;
    if (next->op == OP_VIEW && is_spread_over_positions(next->outputs[0]))
      return next->outputs[0]->uses && node_is_map(next->outputs[0]->uses->node, SCALAR_MUL);
    value = next->outputs[0];
  }
  return false;
}

bool layer_reads_picture(const Layer *layer) { return reads_few_channels(layer->node); }

Value *layer_ungated_input(const Layer *layer) {
  const Value *gated = layer->node->inputs[0];
  for (int i = 0; layer->node->op == OP_CONV && is_map(gated, SCALAR_MUL) && i < 2; ++i) {
    Value *x = operand(gated, i), *gate = operand(gated, !i);
    bool fits = is_spread_over_positions(gate) && !value_is(beneath_views(gate), OP_CONSTANT) && value_is(x, OP_MAP);
    for_each_use (use, x) fits &= use->node == gated->node || use->node->op == OP_REDUCE || use->node->op == OP_WINDOW;
    if (fits) return x;
  }
  return NULL;
}

static const char *describe(Arena *arena, Layer *layer, const bool *varies) {
  Node *node = layer->node;
  if (computes_scores(node, varies)) return describe_scores(layer);
  const char *unfit = product_unfit_for_8_bits(node, false);
  if (unfit) return unfit;
  if (computes_gate(node)) return "it computes a gate, with too little work to gain";
  const Shape *shape = &node->inputs[1]->shape;
  Strided walk;
  Value *source = value_view_source(node->inputs[1], &walk);
  HostTensor tensor = {0};
  if (varies[source->id]) return "its second operand is not a constant";
  if (!varies[node->inputs[0]->id]) return "its input is a constant";
  if (value_is(source, OP_CONSTANT))
    tensor.data = (void *)source->node->as.constant.data;
  else if (!eval_constant(arena, source, INT32_MAX, &tensor))
    return "its second operand is not a constant";
  if (!strided_is_constant(&walk, shape->rank) ||
      !(node->op == OP_CONV ? describe_filters(arena, layer, shape, &walk) : describe_matrix(layer, shape, &walk)) ||
      !layer->columns || !layer->channels ||
      !size_is(node->inputs[0]->shape.dims[product_column_axis(node)], layer->channels))
    return "its second operand is not a constant matrix";
  layer->weights = (const float *)tensor.data + walk.offset.constant;
  layer->axis = product_column_axis(node);
  return layer->depth * layer->taps > MOST_INTEGER_DEPTH ? "its sums could overflow 32 bits" : NULL;
}

static const char *unique_key(Arena *arena, Table *taken, const Node *node) {
  const char *name = node->origin.count ? node->origin.sources[0]->name : "", *key = name;
  for (int n = 2; table_get_string(taken, key); ++n) key = arena_printf(arena, "%s#%d", name, n);
  table_put_string(taken, key, key);
  return key;
}

Layers layers_find(Arena *arena, const Module *module) {
  Layers layers = {.by_key.arena = arena};
  bool *varies = arena_new(arena, bool, module->value_count);
  for_each_node (node, module->graph) {
    bool from_input = node->op == OP_INPUT;
    for (int i = 0; i < node->input_count; ++i) from_input |= varies[node->inputs[i]->id];
    for (int i = 0; i < node->output_count; ++i) varies[node->outputs[i]->id] = from_input;
    if (!(is_product(node) || node->op == OP_ATTENTION) || node->outputs[0]->type != DTYPE_F32) continue;
    Layer layer = {.node = node, .key = unique_key(arena, &layers.by_key, node)};
    layer.unfit = describe(arena, &layer, varies);
    vec_push(arena, &layers.all, layer);
  }
  vec_each (layer, &layers.all) table_put_string(&layers.by_key, layer->key, layer);
  return layers;
}

float layer_peak(const Layer *layer, int64_t column, int64_t channel) {
  float peak = 0;
  for (int64_t tap = 0; tap < layer->taps; ++tap) {
    const float magnitude = fabsf(layer_weight(layer, column, channel, tap));
    peak = magnitude > peak ? magnitude : peak;
  }
  return peak;
}

bool is_residual_use(const Use *use) {
  if (!node_is_map(use->node, SCALAR_ADD)) return false;
  Value *other = use->node->inputs[!use->index];
  return !value_is(beneath_views(other), OP_CONSTANT) && !repeated_axes(other);
}

bool module_is_quantised(const Module *module) {
  for_each_node (node, module->graph) {
    if (node->op == OP_DEQUANTIZE && !value_is(beneath_views(node->inputs[0]), OP_CONSTANT)) return true;
    if (is_product(node) && value_is(beneath_views(node->inputs[1]), OP_DEQUANTIZE)) return true;
  }
  return false;
}
