// Chooses the scales of one tensor and of the layers that read it.
//
// One scale for all channels wastes most of the 8-bit range where a few channels are far larger than the rest. Dividing
// a channel by a factor, its spread, and multiplying its weights by the same changes nothing in exact arithmetic, and
// costs nothing in an epilogue. It does move quantisation error between the tensor and the weights. Several sets of
// spreads are tried, and the one with the least predicted error in both is kept.
#include <math.h>
#include <stdlib.h>

#include "passes/pass.h"
#include "quant/calibrator.h"

// A channel's spread is pow(its range, `range`) / pow(its largest weight, `weight`).
static const struct {
  double range, weight;
} exponents[] = {{0, 0}, {0.35, 0.35}, {0.5, 0.5}, {0.65, 0.35}, {0.8, 0.2}, {0.5, 0}, {0.75, 0}, {1, 0}};
enum { SPREADS = COUNT_OF(exponents), BY_RANGE = SPREADS - 1 };

#define QUIETEST 0.125
// The tensor's one scale is fitted to the samples too.
#define LEAST_SURPRISE 0.25

// The relative squared error that rounding both operands to FP8's three bits of mantissa adds.
#define FP8_NOISE 1.4e-3
// FP8's relative precision does not depend on its range, so a factor of 2 of headroom for unseen inputs costs nothing.
#define FP8_HEADROOM 2

// ---- What the channels are worth ----

typedef struct Worth {
  double *variance;   // of each channel
  double *peak;       // its largest weight
  double *importance; // what a unit of error power in it does to the results, as a share of their power
  double *signals;    // the power of each layer's results
} Worth;

static Worth weigh(Arena *arena, const Site *site) {
  const Statistics *statistics = site->statistics;
  const int64_t channels = statistics->channel_count;
  const double count = fmax(statistics->count, 1);
  const Worth worth = {arena_new(arena, double, channels), arena_new(arena, double, channels),
                       arena_new(arena, double, channels), arena_new(arena, double, site->layers.count)};
  double total = 0x1p-100;
  for (int64_t c = 0; c < channels; ++c) {
    const double mean = statistics->channels[c].sum / count;
    total += worth.variance[c] = fmax(statistics->channels[c].squares / count - mean * mean, 0);
  }
  for (int i = 0; i < site->layers.count; ++i) {
    const Layer *layer = site->layers.items[i];
    double *power = arena_new(arena, double, channels);
    worth.signals[i] = 0x1p-100;
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t first = layer_first_column(layer, c), end = first + layer->columns / layer->groups,
                    own = c % layer->depth;
      for (int64_t column = first; column < end; ++column)
        for (int64_t tap = 0; tap < layer->taps; ++tap) {
          const double w = fabsf(layer_weight(layer, column, own, tap));
          power[c] += w * w;
          worth.peak[c] = w > worth.peak[c] ? w : worth.peak[c];
        }
      worth.signals[i] += power[c] * worth.variance[c];
    }
    for (int64_t c = 0; c < channels; ++c) worth.importance[c] += power[c] / worth.signals[i];
  }
  for (int64_t c = 0; site->residual && c < channels; ++c) worth.importance[c] += 1 / total;
  return worth;
}

// ---- Spreads ----

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// Of the numbers above zero; 1 if there are none.
static double median(Arena *arena, const double *numbers, int64_t count) {
  double *sorted = arena_copy(arena, numbers, (size_t)count * sizeof *numbers);
  qsort(sorted, (size_t)count, sizeof *sorted, ascending);
  int64_t first = 0;
  while (first < count && !(sorted[first] > 0)) ++first;
  return first < count ? sorted[(first + count) / 2] : 1;
}

// Computes each candidate set of spreads. A channel that was small on the samples may be large on other inputs, so no
// range counts as less than QUIETEST times the median.
//
// A channel's surprise estimates how far an unseen sample may exceed its range. It is what the largest sample would
// have exceeded the range by, had calibration seen only the others.
static void make_spreads(Arena *arena, const Statistics *statistics, const Worth *worth, float **spreads,
                         float **surprises) {
  const int64_t channels = statistics->channel_count;
  double *ranges = arena_new(arena, double, channels);
  for (int64_t c = 0; c < channels; ++c) ranges[c] = statistics->channels[c].largest;
  const double usual_range = median(arena, ranges, channels), usual_peak = median(arena, worth->peak, channels);
  for (int i = 0; i < SPREADS; ++i) {
    spreads[i] = arena_new(arena, float, channels);
    surprises[i] = statistics->additions > 1 ? arena_new(arena, float, channels) : NULL;
    for (int64_t c = 0; c < channels; ++c) {
      const double range = fmax(ranges[c] / usual_range, QUIETEST);
      const double without = fmax(statistics->channels[c].runner_up / usual_range, QUIETEST);
      spreads[i][c] =
          (float)(pow(range, exponents[i].range) / pow(fmax(worth->peak[c] / usual_peak, 0x1p-8), exponents[i].weight));
      if (surprises[i]) surprises[i][c] = (float)pow(range / without, exponents[i].range + LEAST_SURPRISE);
    }
  }
}

// Adds what rounding the layer's weights would do under each spread.
static void add_weight_noise(const Layer *layer, const Worth *worth, double signal, float *const *spreads,
                             double *noise) {
  const int64_t columns = layer->columns / layer->groups;
  for (int64_t group = 0, first = 0; group < layer->groups; ++group, first += layer->depth) {
    double steps[SPREADS] = {0}, power[SPREADS] = {0};
    for (int64_t column = group * columns; column < (group + 1) * columns; ++column) {
      float peaks[SPREADS] = {0};
      for (int64_t c = first; c < first + layer->depth; ++c) {
        const float peak = layer_peak(layer, column, c - first);
        for (int i = 0; i < SPREADS; ++i) peaks[i] = peak * spreads[i][c] > peaks[i] ? peak * spreads[i][c] : peaks[i];
      }
      for (int i = 0; i < SPREADS; ++i) steps[i] += pow((double)peaks[i] / INT8_MAX, 2);
    }
    for (int i = 0; i < SPREADS; ++i) {
      for (int64_t c = first; c < first + layer->depth; ++c) power[i] += worth->variance[c] / pow(spreads[i][c], 2);
      noise[i] += steps[i] / 12 * (double)layer->taps * power[i] / signal;
    }
  }
}

// Nothing sums over this tensor's channels, so each has a scale of its own.
static void propose_ungated(Arena *arena, const Statistics *statistics, Method method, DType type,
                            SchemeTensor *tensor) {
  Arena *scratch = arena_open();
  const Worth worth = {.peak = arena_new(scratch, double, tensor->channels)};
  float *spreads[SPREADS], *surprises[SPREADS];
  make_spreads(scratch, statistics, &worth, spreads, surprises);
  tensor->ungated_type = type;
  const int steps = (int)dtype_info(tensor->ungated_type)->highest;
  const Range range =
      range_choose(statistics, method, steps, (Weighting){spreads[BY_RANGE], surprises[BY_RANGE], NULL});
  tensor->ungated_scales = arena_new(arena, float, tensor->channels);
  for (int64_t c = 0; c < tensor->channels; ++c)
    tensor->ungated_scales[c] = (float)(range.limit / steps) * spreads[BY_RANGE][c];
  arena_close(scratch);
}

static void propose_measured(Arena *arena, const Site *site, Method method, Proposal *proposal) {
  SchemeTensor *tensor = &proposal->tensor;
  tensor->type = site->statistics->has_negatives || layer_reads_picture(site->layers.items[0]) ? DTYPE_I8 : DTYPE_U8;
  const int steps = (int)dtype_info(tensor->type)->highest;
  Arena *scratch = arena_open();
  const Worth worth = weigh(scratch, site);
  float *spreads[SPREADS], *surprises[SPREADS];
  double noise[SPREADS] = {0};
  make_spreads(scratch, site->statistics, &worth, spreads, surprises);
  for (int i = 0; i < site->layers.count; ++i)
    add_weight_noise(site->layers.items[i], &worth, worth.signals[i], spreads, noise);
  // If the tensor is read through a view, a spread would keep the quantisation from fusing into the epilogue that
  // writes it.
  const bool may_spread = !value_is(site->value, OP_VIEW) || site->value->shape.rank == 2;
  int best = 0;
  for (int i = 0; i < (may_spread ? SPREADS : 1); ++i) {
    const Range range =
        range_choose(site->statistics, method, steps, (Weighting){spreads[i], surprises[i], worth.importance});
    noise[i] += range.noise;
    if (i && !(noise[i] < noise[best] && noise[i] < 0.9 * noise[0])) continue;
    best = i;
    tensor->scale = (float)(range.limit / steps);
  }
  if (best) tensor->spread = arena_copy(arena, spreads[best], (size_t)tensor->channels * sizeof(float));
  proposal->noise = noise[best];
  if (site->ungated)
    propose_ungated(arena, site->ungated, method, site->ungated->has_negatives ? DTYPE_I8 : DTYPE_U8, tensor);
  arena_close(scratch);
}

// ---- Without statistics ----

static bool is_never_negative(Value *value, int depth) {
  double bound;
  const Node *node = value->node;
  if (depth > 8) return false;
  if (is_map(value, SCALAR_SIGMOID) || (match_with_number(value, SCALAR_MAX, &bound) && bound >= 0)) return true;
  const bool keeps_sign =
      node->op == OP_VIEW || node->op == OP_WINDOW || (node->op == OP_REDUCE && node->as.reduce.kind <= REDUCE_MAX) ||
      ((match_with_number(value, SCALAR_MIN, &bound) || match_with_number(value, SCALAR_DIV, &bound)) && bound > 0);
  if (keeps_sign) return is_never_negative(node->inputs[0], depth + 1);
  bool all = node->op == OP_CONCAT;
  for (int i = 0; all && i < node->input_count; ++i) all = is_never_negative(node->inputs[i], depth + 1);
  return all;
}

static double largest_seen(const Statistics *statistics) {
  double largest = 0;
  for (int64_t c = 0; c < statistics->channel_count; ++c) largest = fmax(largest, statistics->channels[c].largest);
  return largest;
}

double site_largest(const Site *site) { return largest_seen(site->statistics); }

static float fp8_scale(const Statistics *statistics, double limit) {
  const double largest = limit ? limit : largest_seen(statistics);
  return (float)(FP8_HEADROOM * (largest > 0x1p-60 ? largest : 1) / dtype_info(DTYPE_F8_E4M3FN)->highest);
}

// ---- The layers ----

static SchemeLayer scale_weights(Arena *arena, const Layer *layer, const SchemeTensor *tensor) {
  const SchemeLayer entry = {layer->key, layer->columns, arena_new(arena, float, layer->columns)};
  const float most = (float)dtype_info(weight_type(tensor->type))->highest;
  for (int64_t column = 0; column < layer->columns; ++column) {
    float peak = 0x1p-40F;
    const float *spread = tensor->spread ? tensor->spread + layer_first_channel(layer, column) : NULL;
    for (int64_t c = 0; c < layer->depth; ++c) {
      const float found = layer_peak(layer, column, c) * (spread ? spread[c] : 1);
      peak = found > peak ? found : peak;
    }
    entry.scales[column] = peak / most;
  }
  return entry;
}

// Stretches each channel's unsigned codes down to its lowest value, with the headroom that its largest one has.
static void add_zero_points(const Statistics *statistics, SchemeTensor *tensor) {
  for (int64_t c = 0; c < tensor->channels; ++c) {
    const ChannelStatistics *channel = &statistics->channels[c];
    const double limit = (double)tensor->ungated_scales[c] * UINT8_MAX;
    const double depth = fmin(-channel->lowest * fmax(limit / fmax(channel->largest, QUIETEST * limit), 1), limit);
    const double zero = ceil(UINT8_MAX * depth / (limit + depth));
    tensor->stored_zeros[c] = (uint8_t)zero;
    tensor->ungated_scales[c] = (float)(limit / (UINT8_MAX - zero));
  }
}

static void propose_ungated_fp8(Arena *arena, const Statistics *statistics, SchemeTensor *tensor) {
  tensor->ungated_type = DTYPE_F8_E4M3FN;
  tensor->ungated_scales = arena_new(arena, float, tensor->channels);
  for (int64_t c = 0; c < tensor->channels; ++c) tensor->ungated_scales[c] = fp8_scale(statistics, 0);
}

static void propose_stored(Arena *arena, const Site *site, Format format, Method method, SchemeTensor *tensor) {
  const Layer *layer = site->layers.items[0];
  tensor->stored_zeros = arena_new(arena, uint8_t, tensor->channels);
  if (format == FORMAT_FP8) {
    propose_ungated_fp8(arena, site->ungated, tensor);
  } else {
    propose_ungated(arena, site->ungated, method, DTYPE_U8, tensor);
    add_zero_points(site->ungated, tensor);
  }
  tensor->type = tensor->ungated_type;
  tensor->scale = 1;
  vec_push(arena, &tensor->layers, (SchemeLayer){layer->key, layer->columns, NULL});
}

void propose(Arena *arena, Site *site, Format format, Method method) {
  Proposal *proposal = &site->proposals[format];
  SchemeTensor *tensor = &proposal->tensor;
  *proposal = (Proposal){
      .tensor = {.channels = site->layers.items[0]->channels, .residual = site->residual && format == FORMAT_INT8}};
  if (site->only_stored) {
    propose_stored(arena, site, format, method, tensor);
    return;
  }
  if (format == FORMAT_FP8) {
    tensor->type = DTYPE_F8_E4M3FN;
    tensor->scale = fp8_scale(site->statistics, site->limit);
    proposal->noise = FP8_NOISE * site->layers.count;
    if (site->statistics && site->ungated) propose_ungated_fp8(arena, site->ungated, tensor);
  } else if (site->limit) {
    tensor->type =
        is_never_negative(site->value, 0) && !layer_reads_picture(site->layers.items[0]) ? DTYPE_U8 : DTYPE_I8;
    tensor->scale = (float)(site->limit / dtype_info(tensor->type)->highest);
  } else {
    propose_measured(arena, site, method, proposal);
  }
  if (site_is_attention(site)) {
    const float scale = fp8_scale(site->key_statistics, site->key_limit);
    vec_push(arena, &tensor->layers,
             (SchemeLayer){site->layers.items[0]->key, 1, arena_copy(arena, &scale, sizeof scale)});
    return;
  }
  if (site->statistics && site->statistics->count > 0) {
    tensor->means = arena_new(arena, float, tensor->channels);
    for (int64_t c = 0; c < tensor->channels; ++c)
      tensor->means[c] = (float)(site->statistics->channels[c].sum / site->statistics->count);
  }
  vec_each (layer, &site->layers) vec_push(arena, &tensor->layers, scale_weights(arena, *layer, tensor));
}
