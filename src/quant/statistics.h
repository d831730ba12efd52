// What calibration keeps of a tensor's values. Its size does not depend on the number of samples.
#pragma once

#include <pthread.h>

#include "base/arena.h"
#include "ir/sizes/shape.h"

// Magnitudes are counted in bins of an eighth of an octave, from 2^-24 to 2^24. The end bins take what lies beyond.
enum { MAGNITUDE_BINS = 48 * 8 };

typedef struct ChannelStatistics {
  float largest, runner_up; // magnitudes; the second is the largest of any other sample than the first's
  float lowest;             // of the values and 0
  double sum, squares;
  uint32_t bins[MAGNITUDE_BINS]; // without zeros
} ChannelStatistics;

typedef struct Statistics {
  int axis; // -1 to treat the tensor as one channel
  int64_t channel_count;
  bool has_negatives;
  int64_t additions;
  double count; // of each channel's elements
  ChannelStatistics *channels;
  pthread_mutex_t lock;
} Statistics;

Statistics *statistics_create(Arena *arena, int axis, int64_t channel_count);

// Adds the first `samples` of the `parts` equal parts of the tensor's first axis, each as a sample of its own. Any
// thread may add, and `in_parallel` is for one that is alone. Returns the first part with a NaN or an infinity, or -1.
int statistics_add(Statistics *statistics, const HostTensor *tensor, int parts, int samples, bool in_parallel);

// The root mean square of the error that this range makes, over that of the values.
double statistics_misfit(const Statistics *statistics, double limit, int steps);

// ---- Choosing a range (ranges.c) ----

typedef enum Method { METHOD_LEAST_ERROR, METHOD_MIN_MAX, METHOD_PERCENTILE, METHOD_ENTROPY } Method;

typedef struct Range {
  double limit; // the magnitude of the highest code
  double noise; // the mean square of the error, summed over the channels by their importance
} Range;

// Each has a number for each channel, or is NULL for all 1.
typedef struct Weighting {
  const float *spread;      // divides the channel
  const float *surprise;    // how much further than its largest sample another might reach, once it is so divided
  const double *importance; // of its errors
} Weighting;

// For `steps` codes above zero.
Range range_choose(const Statistics *statistics, Method method, int steps, Weighting weighting);

// The least magnitude of a bin.
float bin_floor(int bin);
