#include "quant/statistics.h"

#include <math.h>
#include <stdatomic.h>

#include "base/parallel.h"
#include "ir/scalar_math.h"

// A float32's exponent and the first three bits of its mantissa number its bin.
enum { BIN_SHIFT = 20, FIRST_BIN = (127 - 24) * 8 };
enum { CHANNELS_AT_ONCE = 4 };

Statistics *statistics_create(Arena *arena, int axis, int64_t channel_count) {
  Statistics *statistics = arena_new(arena, Statistics, 1);
  *statistics = (Statistics){axis, channel_count, .channels = arena_new(arena, ChannelStatistics, channel_count),
                             .lock = PTHREAD_MUTEX_INITIALIZER};
  return statistics;
}

float bin_floor(int bin) { return bin ? float_of_bits((uint32_t)(bin + FIRST_BIN) << BIN_SHIFT) : 0; }

// Without branches on the data, which ReLU makes unpredictable.
static void add_run(ChannelStatistics *channel, const float *data, int64_t count, int64_t step, float bounds[2]) {
  float low = bounds[0], high = bounds[1];
  double sum = 0, squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float x = data[i * step];
    const uint32_t magnitude = bits_of_float(x) & INT32_MAX;
    int bin = (int)(magnitude >> BIN_SHIFT) - FIRST_BIN;
    bin = bin < 0 ? 0 : bin;
    bin = bin < MAGNITUDE_BINS ? bin : MAGNITUDE_BINS - 1;
    channel->bins[bin] += (magnitude != 0) & (channel->bins[bin] != UINT32_MAX);
    low = x < low ? x : low;
    high = x > high ? x : high;
    sum += x;
    squares += (double)x * x;
  }
  bounds[0] = low;
  bounds[1] = high;
  channel->sum += sum;
  channel->squares += squares;
}

typedef struct Addition {
  Statistics *statistics;
  const float *data;
  int64_t outer, inner; // of one sample
  int samples;
  atomic_int first_unfinite;
  atomic_bool has_negatives;
} Addition;

static void add_channels(void *argument, int64_t block) {
  Addition *a = argument;
  const int64_t channels = a->statistics->channel_count;
  for (int sample = 0; sample < a->samples; ++sample) {
    const float *data = a->data + sample * a->outer * channels * a->inner;
    for (int64_t c = block * CHANNELS_AT_ONCE; c < min_i64((block + 1) * CHANNELS_AT_ONCE, channels); ++c) {
      ChannelStatistics *channel = &a->statistics->channels[c];
      float bounds[2] = {0};
      if (a->inner == 1) add_run(channel, data + c, a->outer, channels, bounds);
      for (int64_t i = 0; a->inner > 1 && i < a->outer; ++i)
        add_run(channel, data + (i * channels + c) * a->inner, a->inner, 1, bounds);
      const float magnitude = fmaxf(-bounds[0], bounds[1]);
      channel->runner_up = fmaxf(channel->runner_up, fminf(channel->largest, magnitude));
      channel->largest = fmaxf(channel->largest, magnitude);
      channel->lowest = fminf(channel->lowest, bounds[0]);
      if (bounds[0] < 0 && !a->has_negatives) a->has_negatives = true;
      for (int first = a->first_unfinite; !isfinite(channel->squares) && sample < first;)
        atomic_compare_exchange_weak(&a->first_unfinite, &first, sample);
    }
  }
}

static void unlock(void *lock) { pthread_mutex_unlock(lock); }

int statistics_add(Statistics *statistics, const HostTensor *tensor, int parts, int samples, bool in_parallel) {
  const int64_t count = host_tensor_count(tensor), channels = statistics->channel_count;
  if (!count) return -1;
  if (!tensor->rank || statistics->axis == 0 || tensor->dims[0] % parts) parts = samples = 1;
  Addition a = {statistics, tensor->data, 1, count / parts, samples, samples, false};
  if (statistics->axis >= 0) {
    a.inner = 1;
    for (int axis = statistics->axis + 1; axis < tensor->rank; ++axis) a.inner *= tensor->dims[axis];
    a.outer = count / parts / channels / a.inner;
  }
  const int64_t blocks = ceil_div(channels, CHANNELS_AT_ONCE);
  Cleanup locked;
  pthread_mutex_lock(&statistics->lock);
  cleanup_push(&locked, unlock, &statistics->lock);
  if (in_parallel) parallel_for(blocks, add_channels, &a);
  for (int64_t block = 0; !in_parallel && block < blocks; ++block) add_channels(&a, block);
  statistics->has_negatives |= a.has_negatives;
  statistics->additions += samples;
  statistics->count += (double)(samples * a.outer * a.inner);
  cleanup_run(&locked);
  return a.first_unfinite < samples ? a.first_unfinite : -1;
}

double statistics_misfit(const Statistics *statistics, double limit, int steps) {
  const double rounding = pow(limit / steps, 2) / 12;
  double errors = 0, squares = 0;
  for (int64_t c = 0; c < statistics->channel_count; ++c)
    for (int bin = 0; bin < MAGNITUDE_BINS; ++bin) {
      const double count = statistics->channels[c].bins[bin];
      if (count == 0) continue;
      const double x = ((double)bin_floor(bin) + bin_floor(bin + 1)) / 2;
      errors += count * (x > limit ? (x - limit) * (x - limit) : fmin(x * x, rounding));
      squares += count * x * x;
    }
  return squares > 0 ? sqrt(errors / squares) : 0;
}
