// Says why convolutions and matmuls were left to the generic kernels, which are many times slower than a tactic.
#include "cuda/backend.h"
#include "ir/weight.h"

enum { SMALLEST_MATRIX = 64, SHALLOWEST = 4 };

static const char *reason_of_conv(const Node *node) {
  if (!value_is_weight(node->inputs[1]) || !shape_is_constant(&node->inputs[1]->shape))
    return "the filters are computed during the run, and are not weights";
  if (node->as.conv.groups > 1) return "no tactic takes groups of that many channels with such a window";
  return "the stride, dilation or padding is beyond what the tactics take";
}

static const char *reason_of(const Backend *backend, const Node *node) {
  const Value *result = node->outputs[0];
  const int last = result->shape.rank - 1;
  if (result->type != DTYPE_F32)
    return arena_printf(backend->arena, "no tactic multiplies %s", dtype_name(result->type));
  if (backend->options->disabled && *backend->options->disabled)
    return arena_printf(backend->arena, "the tactics that are not disabled (%s) do not suit",
                        backend->options->disabled);
  if (node->op == OP_CONV) return reason_of_conv(node);
  if (size_upper_bound(shape_product(&result->shape, last - 1, last + 1)) < SMALLEST_MATRIX ||
      size_upper_bound(node->inputs[0]->shape.dims[last]) < SHALLOWEST)
    return "the matrices are too small to fill a tile";
  return "the matrices are larger, or have more axes, than the tactics take";
}

static bool does_work(const Node *node) {
  return !size_is(shape_count(&node->inputs[0]->shape), 0) && !size_is(shape_count(&node->outputs[0]->shape), 0);
}

typedef struct Cause {
  const char *reason;
  const Node *first;
  int count;
} Cause;

void explain_generic_products(const Backend *backend, CudaOutcome *outcome) {
  if (backend->options->tier == TIER_GENERIC) return;
  Arena *arena = backend->arena;
  Table counted = {.arena = arena};
  Vec(Cause) causes = {0};
  vec_each (node, &backend->generic_products) {
    if (!does_work(*node) || table_get_pointer(&counted, *node)) continue;
    table_put_pointer(&counted, *node, *node);
    const char *reason = reason_of(backend, *node);
    int index = 0;
    while (index < causes.count && strcmp(causes.items[index].reason, reason) != 0) ++index;
    if (index == causes.count) vec_push(arena, &causes, (Cause){reason, *node, 0});
    ++causes.items[index].count;
  }
  vec_each (cause, &causes) {
    const Origin origin = cause->first->origin;
    const char *others = cause->count > 1 ? arena_printf(arena, " and %d more run", cause->count - 1) : " runs";
    vec_push(arena, &outcome->slow_products,
             arena_printf(arena, "the %s in node '%s'%s on a slow generic kernel, because %s",
                          cause->first->op == OP_CONV ? "convolution" : "matmul",
                          origin.count ? origin.sources[0]->name : "", others, cause->reason));
  }
}
