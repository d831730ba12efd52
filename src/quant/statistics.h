// What calibration keeps of a tensor's values. Its size does not depend on the number of samples.
#pragma once

#include <pthread.h>

#include "base/arena.h"
#include "ir/shape.h"

// Magnitudes are counted in bins of an eighth of an octave, from 2^-24 to 2^24. The end bins take what lies beyond.
enum { MAGNITUDE_BINS = 48 * 8 };

typedef struct ChannelStatistics {
  float low, high; // both take in 0
  double sum, squares;
  uint32_t bins[MAGNITUDE_BINS]; // without zeros
} ChannelStatistics;

typedef struct Statistics {
  int axis; // -1 to treat the tensor as one channel
  int64_t channel_count;
  double count; // of each channel's elements
  ChannelStatistics *channels;
  pthread_mutex_t lock;
} Statistics;

Statistics *statistics_create(Arena *arena, int axis, int64_t channel_count);

// Any thread may add. Returns false if the tensor holds a NaN or an infinity.
bool statistics_add(Statistics *statistics, const HostTensor *tensor);

float channel_magnitude(const ChannelStatistics *channel);
bool statistics_has_negatives(const Statistics *statistics);

// ---- Choosing a range (ranges.c) ----

typedef enum Method { METHOD_LEAST_ERROR, METHOD_MIN_MAX, METHOD_PERCENTILE, METHOD_ENTROPY } Method;

typedef struct Range {
  double limit; // the magnitude of the highest code
  double noise; // the mean square of the error, summed over the channels by their importance
} Range;

// For the tensor with each channel divided by its spread, and `steps` codes above zero. `spread` and `importance` may
// be NULL for all 1.
Range range_choose(const Statistics *statistics, Method method, int steps, const float *spread, const double *importance);

// The least magnitude of a bin.
float bin_floor(int bin);
