#include "cuda/regimes.h"

#include "ir/composites/attention.h"
#include "ir/weight.h"

// Smaller weights outside a decoder stay in L2 from run to run, where the tuned kernels do as well.
enum { STREAMED_ELEMENTS = 1 << 22 };
// With more rows than are few, attention is still split along the keys for this many queries.
enum { FEW_QUERIES = 4 };

// ---- Products ----

bool product_has_matrix(const Node *node) {
  if ((node->op != OP_MATMUL && node->op != OP_ROUTED) || node->outputs[0]->type != DTYPE_F32) return false;
  Value *weights = node->inputs[1];
  const int first = node->op == OP_ROUTED ? 0 : weights->shape.rank - 2;
  Strided walk;
  value_view_source(weights, &walk);
  for (int axis = 0; axis < weights->shape.rank; ++axis) {
    const Size extent = weights->shape.dims[axis];
    if (axis < first ? !size_is(extent, 1) && !size_is(walk.strides[axis], 0)
                     : !size_is_constant(extent) || !extent.constant)
      return false;
  }
  return value_is_weight(weights);
}

bool product_is_quantised(const Node *node) {
  return product_has_matrix(node) && node->arithmetic < ARITHMETIC_I8 && weight_form(node->inputs[1]).quantised;
}

Size product_rows(const Node *node) {
  const Shape *result = &node->outputs[0]->shape;
  const bool has_choices =
      node->op == OP_ROUTED && result->rank > 2 && size_is_constant(result->dims[result->rank - 2]);
  return shape_product(result, 0, result->rank - 1 - has_choices);
}

static int64_t matrix_elements(const Node *node) {
  const Shape *shape = &node->inputs[1]->shape;
  return shape_product(shape, shape->rank - 2, shape->rank).constant;
}

bool product_streams_weights(const Backend *backend, const Node *node) {
  if (!product_has_matrix(node) || node->arithmetic >= ARITHMETIC_I8) return false;
  if (node->op == OP_ROUTED || product_is_quantised(node)) return true;
  return node->arithmetic != ARITHMETIC_EXACT && (backend->decodes || matrix_elements(node) >= STREAMED_ELEMENTS);
}

// ---- Decoders ----

static bool attends_to_a_cache(const Node *node) {
  if (node->op != OP_ATTENTION) return false;
  const Node *join = beneath_views(attention_input(node, ATTENTION_KEYS))->node;
  if (join->op != OP_CONCAT && join->op != OP_APPEND) return false;
  Value *cache = beneath_views(join->inputs[0]);
  if (node_is_map(cache->node, SCALAR_CAST)) cache = beneath_views(cache->node->inputs[0]);
  return value_is(cache, OP_INPUT);
}

bool graph_decodes(const Graph *graph) {
  for_each_node (node, graph) {
    if (attends_to_a_cache(node)) return true;
    for (int i = 0; i < 2 && node->bodies[i]; ++i)
      if (graph_decodes(node->bodies[i])) return true;
  }
  return false;
}

// ---- Regimes ----

static bool may_be_few_or_many(Size size) {
  return !size_is_late(size) && size_lower_bound(size) <= FEW && size_upper_bound(size) > FEW;
}

// The number of rows that most of the streamed weights meet, or 0.
static Size busiest_rows(const Backend *backend, const Graph *graph) {
  Arena *scratch = arena_open();
  Table totals = {.arena = scratch};
  Size best = {0};
  int64_t most = 0;
  for_each_node (node, graph) {
    if (!product_streams_weights(backend, node)) continue;
    const Size rows = product_rows(node);
    int64_t *total = table_get(&totals, &rows, sizeof rows);
    if (!total) table_put(&totals, &rows, sizeof rows, total = arena_new(scratch, int64_t, 1));
    *total += matrix_elements(node);
    if (*total > most) most = *total, best = rows;
  }
  arena_close(scratch);
  return best;
}

Regimes graph_regimes(const Backend *backend, const Graph *graph) {
  Regimes regimes = {0};
  if (!size_is(backend->few, 0) || backend->options->tier == TIER_GENERIC) return regimes;
  const Size rows = busiest_rows(backend, graph);
  if (may_be_few_or_many(rows)) regimes.list[regimes.count++] = (Regime){size_less(rows, size_of(FEW + 1)), rows};
  for_each_node (node, graph) {
    if (!attends_to_a_cache(node)) continue;
    const Size *queries = node->inputs[0]->shape.dims;
    const bool is_covered = regimes.count && size_upper_bound(queries[0]) <= FEW / FEW_QUERIES;
    if (may_be_few_or_many(queries[2]) && !is_covered)
      regimes.list[regimes.count++] = (Regime){size_less(queries[2], size_of(FEW_QUERIES + 1)), queries[2]};
    break;
  }
  return regimes;
}

bool backend_is_few(const Backend *backend, Size size) {
  if (size_upper_bound(size) <= FEW) return true;
  return !size_is(backend->few, 0) && size_proves_le(size, backend->few);
}
