#include "api/nan_watch.h"

#include <math.h>

#include "ir/weight.h"

static bool is_watched(void *unused, const Value *value) {
  (void)unused;
  return dtype_is_float(value->type) && !value_is_weight((Value *)value) && !value_is(value, OP_VIEW);
}

static void observe(void *unused, const Value *value, const HostTensor *tensor) {
  (void)unused;
  const int64_t count = host_tensor_count(tensor);
  int64_t i = 0;
  while (i < count && !isnan(element_get_double(tensor->type, tensor->data, i))) ++i;
  if (i == count) return;
  const Graph *graph = value->node->graph;
  for (int input = 0; input < graph->inputs.count; ++input)
    if (graph->inputs.items[input] == value)
      fail(FERRULE_INVALID_ARGUMENT, "input '%s' holds a NaN", graph->module->signature.inputs.items[input].name);
  const Origin origin = value->node->origin;
  if (!origin.count) fail(FERRULE_INVALID_ARGUMENT, "the first NaN comes from a %s", op_name(value->node->op));
  fail(FERRULE_INVALID_ARGUMENT, "the first NaN comes from node '%s' (%s)", origin.sources[0]->name,
       origin.sources[0]->op_type);
}

const EvalOptions nan_watch = {.observe = observe, .wants = is_watched};
