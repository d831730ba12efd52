// Rounds the filters of a convolution over a picture so that each keeps its sum.
//
// Pictures are smooth, and the weights of many first-layer filters nearly cancel on a flat patch. If the weights are
// rounded one by one, their errors add up over the patch, which can exceed the error of all later layers. Carrying each
// weight's rounding error to the next tap avoids that, at no cost when the engine runs.
#include <math.h>

#include "ir/arithmetic.h"
#include "passes/pass.h"

enum { MOST_CHANNELS = 4 };

static void round_filter(Arithmetic arithmetic, float *weights, int64_t taps) {
  float carried = 0;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const float wanted = weights[tap] + carried, rounded = arithmetic_round(arithmetic, wanted);
    if (weights[tap] == 0 || !isfinite(wanted) || !isfinite(rounded)) continue;
    weights[tap] = rounded;
    carried = wanted - rounded;
  }
}

void round_first_filters(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op != OP_CONV || node->arithmetic == ARITHMETIC_EXACT || node_is_8_bit(node)) continue;
    const Value *filters = node->inputs[1];
    if (!value_is(filters, OP_CONSTANT) || filters->type != DTYPE_F32 || node->as.conv.transposed ||
        node->as.conv.groups != 1 || filters->shape.dims[1].constant > MOST_CHANNELS)
      continue;
    const int64_t count = shape_count(&filters->shape).constant,
                  taps = shape_product(&filters->shape, 2, filters->shape.rank).constant;
    float *weights = arena_copy(pass->module->arena, filters->node->as.constant.data, (size_t)count * sizeof(float));
    for (int64_t first = 0; first < count; first += taps) round_filter(node->arithmetic, weights + first, taps);
    Value *rounded = op_constant(rewrite_at(node), DTYPE_F32, &filters->shape, weights);
    rounded->storage = filters->storage;
    node_set_input(node, 1, rounded);
  }
}
