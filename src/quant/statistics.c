#include "quant/statistics.h"

#include <math.h>

#include "ir/scalar_math.h"

// A float32's exponent and the first three bits of its mantissa number its bin.
enum { BIN_SHIFT = 20, FIRST_BIN = (127 - 24) * 8 };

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

bool statistics_add(Statistics *statistics, const HostTensor *tensor) {
  const int64_t count = host_tensor_count(tensor), channels = statistics->channel_count;
  int64_t inner = 1;
  for (int axis = statistics->axis + 1; axis < tensor->rank; ++axis) inner *= tensor->dims[axis];
  if (!count) return true;
  const int64_t outer = count / channels / inner;
  const float *data = tensor->data;
  bool finite = true;
  pthread_mutex_lock(&statistics->lock);
  for (int64_t c = 0; c < channels; ++c) {
    ChannelStatistics *channel = &statistics->channels[c];
    float bounds[2] = {0};
    if (inner == 1) add_run(channel, data + c, outer, channels, bounds);
    for (int64_t i = 0; inner > 1 && i < outer; ++i)
      add_run(channel, data + (i * channels + c) * inner, inner, 1, bounds);
    const float magnitude = fmaxf(-bounds[0], bounds[1]);
    channel->runner_up = fmaxf(channel->runner_up, fminf(channel->largest, magnitude));
    channel->largest = fmaxf(channel->largest, magnitude);
    statistics->has_negatives |= bounds[0] < 0;
    finite &= isfinite(channel->squares) != 0;
  }
  statistics->additions += 1;
  statistics->count += (double)(outer * inner);
  pthread_mutex_unlock(&statistics->lock);
  return finite;
}
