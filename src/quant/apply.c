// Puts a scheme's OP_QUANTIZE and OP_DEQUANTIZE nodes into an imported graph.
#include "passes/precision/quantised.h"
#include "quant/scheme.h"

const Layer *scheme_find_layer(const Layers *layers, const SchemeTensor *tensor, const SchemeLayer *wanted) {
  const Layer *layer = table_get_string(&layers->by_key, wanted->key);
  if (!layer || layer->unfit || layer->channels != tensor->channels || layer->columns != wanted->columns ||
      (tensor->ungated_scales && !layer_ungated_input(layer)))
    fail(FERRULE_INVALID_ARGUMENT, "the engine was calibrated for another model: this one has no layer like its '%s'",
         wanted->key);
  return layer;
}

static Value *spread_of(Graph *g, const SchemeTensor *tensor, const Layer *layer, bool inverse) {
  float *factors = arena_new(g->module->arena, float, tensor->channels);
  for (int64_t c = 0; c < tensor->channels; ++c) factors[c] = inverse ? 1 / tensor->spread[c] : tensor->spread[c];
  return op_along(g, factors, tensor->channels, layer->axis, layer->node->inputs[0]->shape.rank);
}

static void redirect_residuals(Graph *g, const SchemeTensor *tensor, const Layer *layer, Value *x, Value *decoded) {
  if (tensor->spread) decoded = op_mul(g, decoded, spread_of(g, tensor, layer, false));
  for (Use *use = x->uses, *next; use; use = next) {
    next = use->next;
    if (is_residual_use(use)) node_set_input(use->node, use->index, decoded);
  }
}

// Quantises the tensor before its gate too, so that the pool and the gating multiplication read 8-bit values.
static void quantise_ungated(const SchemeTensor *tensor, Value *x) {
  Graph *g = rewrite_at(x->node->next);
  Arena *arena = g->module->arena;
  float *inverse = arena_new(arena, float, tensor->channels);
  for (int64_t c = 0; c < tensor->channels; ++c) inverse[c] = 1 / tensor->ungated_scales[c];
  const float *scales = arena_copy(arena, tensor->ungated_scales, (size_t)tensor->channels * sizeof(float));
  g->module->origin = x->node->origin;
  Value *one = op_number(g, DTYPE_F32, 1), *zero = op_number(g, tensor->ungated_type, 0);
  Value *evened = op_mul(g, x, op_along(g, inverse, tensor->channels, 1, x->shape.rank));
  Value *codes = op_quantize(g, evened, one, zero, true);
  if (x->name) codes->name = arena_printf(arena, "%s (quantised)", x->name);
  g->module->origin = (Origin){0};
  Value *decoded =
      op_mul(g, op_dequantize(g, codes, one, zero), op_along(g, scales, tensor->channels, 1, x->shape.rank));
  for (Use *use = x->uses, *next; use; use = next) {
    next = use->next;
    if (use->node != evened->node) node_set_input(use->node, use->index, decoded);
  }
}

static void store_ungated(const SchemeTensor *tensor, Value *x) {
  Graph *g = rewrite_at(x->node->next);
  Arena *arena = g->module->arena;
  Value *scales = op_along(g, arena_copy(arena, tensor->ungated_scales, (size_t)tensor->channels * sizeof(float)),
                           tensor->channels, 1, x->shape.rank);
  Value *zeros = op_constant(g, tensor->ungated_type, &scales->shape,
                             arena_copy(arena, tensor->stored_zeros, (size_t)tensor->channels));
  g->module->origin = x->node->origin;
  Value *codes = op_quantize(g, x, scales, zeros, true);
  if (x->name) codes->name = arena_printf(arena, "%s (quantised)", x->name);
  g->module->origin = (Origin){0}; // each reader decodes for itself
  for (Use *use = x->uses, *next; use; use = next) {
    next = use->next;
    if (use->node != codes->node) node_set_input(use->node, use->index, op_dequantize(g, codes, scales, zeros));
  }
}

// Returns what the layers read in place of the tensor.
static Value *quantise_tensor(const SchemeTensor *tensor, const Layer *layer) {
  Value *x = layer->node->inputs[0];
  if (tensor->ungated_scales) quantise_ungated(tensor, layer_ungated_input(layer));
  Node *place = x->node->next;
  while (place->op == OP_INPUT) place = place->next;
  Graph *g = rewrite_at(place);
  g->module->origin = value_is(x, OP_INPUT) ? layer->node->origin : x->node->origin;
  Value *scale = op_number(g, DTYPE_F32, tensor->scale), *zero = op_number(g, tensor->type, 0);
  Value *evened = tensor->spread ? op_mul(g, x, spread_of(g, tensor, layer, true)) : x;
  Value *codes = op_quantize(g, evened, scale, zero, true);
  g->module->origin = (Origin){0}; // each reader decodes for itself
  Value *decoded = op_dequantize(g, codes, scale, zero);
  if (x->name) codes->name = arena_printf(g->module->arena, "%s (quantised)", x->name);
  if (tensor->residual) redirect_residuals(g, tensor, layer, x, decoded);
  return decoded;
}

static void add_bias(Node *product, const Layer *layer, const float *bias) {
  Value *y = product->outputs[0];
  Graph *g = rewrite_at(product->next);
  g->module->origin = product->origin;
  Value *corrected = op_add(g, y, op_along(g, bias, layer->columns, layer->axis, y->shape.rank));
  corrected->storage = y->storage;
  value_replace(y, corrected);
  node_set_input(corrected->node, 0, y);
}

// A constant that broadcasts to the layer's weights, which have this shape.
static Value *scales_of_weights(Graph *g, const Layer *layer, const SchemeLayer *entry, Shape shape) {
  Arena *arena = g->module->arena;
  if (weights_stacked_groups(layer->node) == 1)
    return op_along(g, arena_copy(arena, entry->scales, (size_t)layer->columns * sizeof(float)), layer->columns,
                    weights_column_axis(layer->node, shape.rank), shape.rank);
  for (int axis = 2; axis < shape.rank; ++axis) shape.dims[axis] = size_of(1);
  return op_constant(g, DTYPE_F32, &shape, weights_stacked_scales(arena, layer, entry));
}

static void quantise_layer(const Layer *layer, const SchemeTensor *tensor, const SchemeLayer *entry, Value *decoded) {
  Node *product = layer->node;
  Graph *g = rewrite_at(product);
  Arena *arena = g->module->arena;
  const RoundedWeights rounded = weights_round(arena, layer, tensor, entry);
  const bool conv = product->op == OP_CONV;
  const Shape shape = conv ? product->inputs[1]->shape : SHAPE(size_of(layer->channels), size_of(layer->columns));
  const DType type = weight_type(tensor->type);
  Value *w = op_dequantize(g, op_constant(g, type, &shape, rounded.codes), scales_of_weights(g, layer, entry, shape),
                           op_number(g, type, 0));
  node_set_input(product, 0, decoded);
  node_set_input(product, 1, op_broadcast(g, w, &product->inputs[1]->shape));
  if (rounded.bias) add_bias(product, layer, rounded.bias);
}

static void quantise_scores(Node *node, DType type, const float *scales) {
  Graph *g = rewrite_at(node);
  for (int i = 0; i < 2; ++i) {
    Value *x = node->inputs[i], *scale = op_number(g, DTYPE_F32, scales[i]), *zero = op_number(g, type, 0);
    g->module->origin = value_is(x, OP_INPUT) ? node->origin : x->node->origin;
    Value *codes = op_quantize(g, x, scale, zero, true);
    g->module->origin = (Origin){0};
    node_set_input(node, i, op_dequantize(g, codes, scale, zero));
  }
}

// The evaluator would compute the views of weights that nothing reads any more.
static void remove_unread(Graph *graph) {
  for_each_node_backwards (node, graph) {
    if ((node->op == OP_VIEW || node->op == OP_CONSTANT) && !node->outputs[0]->uses) node_remove(node);
  }
}

void scheme_apply(const Scheme *scheme, Module *module) {
  if (!scheme) return;
  Arena *scratch = arena_open();
  const Layers layers = layers_find(scratch, module);
  vec_each (tensor, &scheme->tensors)
    vec_each (entry, &tensor->layers) scheme_find_layer(&layers, tensor, entry);
  vec_each (tensor, &scheme->tensors) {
    Table decodings = {.arena = scratch};
    vec_each (entry, &tensor->layers) {
      const Layer *layer = table_get_string(&layers.by_key, entry->key);
      const Value *x = layer->node->inputs[0];
      if (layer->scores) {
        quantise_scores(layer->node, tensor->type, (float[]){tensor->scale, entry->scales[0]});
        continue;
      }
      if (tensor->stored_zeros) {
        store_ungated(tensor, layer_ungated_input(layer));
        continue;
      }
      if (!table_get_pointer(&decodings, x)) table_put_pointer(&decodings, x, quantise_tensor(tensor, layer));
      quantise_layer(layer, tensor, entry, table_get_pointer(&decodings, x));
    }
  }
  remove_unread(module->graph);
  module->graph->cursor = NULL;
  module->origin = (Origin){0};
  arena_close(scratch);
}
