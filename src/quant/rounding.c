// Rounds a layer's weights to 8-bit codes.
#include <math.h>

#include "base/integer.h"
#include "base/parallel.h"
#include "ir/scalar_math.h"
#include "passes/precision/quantised.h"
#include "quant/scheme.h"

enum { COLUMNS_AT_ONCE = 16, MOST_BALANCED_TAPS = 64 };

typedef struct Rounding {
  const Layer *layer;
  const SchemeTensor *tensor;
  const float *scales;
  float share; // of the taps that one result meets
  RoundedWeights result;
} Rounding;

// A filter's taps see nearly the same input, so the sum of their rounding errors matters more than each one. This
// rounds the weights that were nearest to halfway the other way, until that sum is within half a quantisation step.
static void balance(int8_t *codes, float *errors, int64_t taps) {
  float sum = 0;
  for (int64_t tap = 0; tap < taps; ++tap) sum += errors[tap];
  for (int64_t moves = 0; fabsf(sum) > 0.5F && moves < taps; ++moves) {
    const int direction = sum > 0 ? 1 : -1;
    int64_t best = 0;
    for (int64_t tap = 1; tap < taps; ++tap)
      if (errors[tap] * (float)direction > errors[best] * (float)direction) best = tap;
    if (codes[best] == direction * INT8_MAX) return;
    codes[best] = (int8_t)(codes[best] + direction);
    errors[best] -= (float)direction;
    sum -= (float)direction;
  }
}

// Returns the sum of the rounding errors, in quantisation steps.
static float round_taps(const Rounding *r, int64_t column, int64_t channel, float factor, uint8_t *codes) {
  const Layer *layer = r->layer;
  const bool integers = !dtype_is_float(r->tensor->type);
  const float most = integers ? INT8_MAX : 448;
  float errors[MOST_BALANCED_TAPS], sum = 0;
  for (int64_t tap = 0; tap < layer->taps; ++tap) {
    const float exact = layer_weight(layer, column, channel, tap) * factor;
    const float clamped = exact > most ? most : exact > -most ? exact : -most;
    codes[tap] = integers ? (uint8_t)(int8_t)rintf(clamped) : e4m3fn_encode(clamped);
    errors[tap % MOST_BALANCED_TAPS] = exact - (float)(int8_t)codes[tap];
    sum += exact;
  }
  if (integers && layer->taps > 1 && layer->taps <= MOST_BALANCED_TAPS) balance((int8_t *)codes, errors, layer->taps);
  for (int64_t tap = 0; tap < layer->taps; ++tap)
    sum -= integers ? (float)(int8_t)codes[tap] : e4m3fn_decode(codes[tap]);
  return sum;
}

static void round_columns(void *argument, int64_t block) {
  const Rounding *r = argument;
  const Layer *layer = r->layer;
  const SchemeTensor *tensor = r->tensor;
  const int64_t first = block * COLUMNS_AT_ONCE, end = min_i64(first + COLUMNS_AT_ONCE, layer->columns);
  const bool by_columns = !weights_column_axis(layer->node, 2);
  const int64_t across = layer->columns / layer->groups;
  int64_t first_channels[COLUMNS_AT_ONCE] = {0};
  for (int64_t column = first; column < end; ++column)
    first_channels[column - first] = layer_first_channel(layer, column);
  for (int64_t channel = 0; channel < layer->depth; ++channel)
    for (int64_t column = first; column < end; ++column) {
      const int64_t input = first_channels[column - first] + channel;
      const float spread = tensor->spread ? tensor->spread[input] : 1;
      const int64_t place =
          (by_columns ? column * layer->depth + channel : input * across + column % across) * layer->taps;
      const float lack = round_taps(r, column, channel, spread / r->scales[column], r->result.codes + place);
      if (tensor->means) r->result.bias[column] += r->share * lack * r->scales[column] * tensor->means[input] / spread;
    }
}

float *weights_stacked_scales(Arena *arena, const Layer *layer, const SchemeLayer *scales) {
  const int64_t across = layer->columns / layer->groups;
  float *stacked = arena_new(arena, float, layer->channels *across);
  for (int64_t channel = 0; channel < layer->channels; ++channel)
    memcpy(stacked + channel * across, scales->scales + layer_first_column(layer, channel),
           (size_t)across * sizeof *stacked);
  return stacked;
}

RoundedWeights weights_round(Arena *arena, const Layer *layer, const SchemeTensor *tensor, const SchemeLayer *scales) {
  Rounding r = {
      layer, tensor, scales->scales, 1, {arena_new(arena, uint8_t, layer->columns * layer->depth * layer->taps), NULL}};
  const ConvAttributes *conv = &layer->node->as.conv;
  for (int axis = 0; layer->node->op == OP_CONV && conv->transposed && axis < conv->window.rank; ++axis)
    r.share /= (float)conv->window.stride[axis];
  if (tensor->means) r.result.bias = arena_new(arena, float, layer->columns);
  parallel_for(ceil_div(layer->columns, COLUMNS_AT_ONCE), round_columns, &r);
  return r.result;
}
