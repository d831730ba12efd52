// Where to clip a tensor. Each method works on one histogram of magnitudes, into which the channels' are merged.
#include <math.h>

#include "quant/statistics.h"

enum { BINS = 2048, CANDIDATE_SPACING = 8 };
#define PERCENTILE 0.9999
// Clipping errors weigh this much more than rounding errors. Rounding errors are independent, and largely cancel in
// later sums. Clipping errors all point one way, and fall on the values that matter most.
#define CLIPPING_COST 64

typedef struct Histogram {
  double width; // of a bin
  double counts[BINS + 2], weights[BINS + 2];
} Histogram;

// Spreads an amount evenly from one position to another. The arrays hold differences until they are summed.
static void deposit(double *differences, double from, double to, double amount) {
  const int first = (int)from, last = (int)to;
  const double density = amount / (to - from);
  differences[first] += density * (first + 1 - from);
  differences[first + 1] += density * (from - first);
  differences[last] -= density * (last + 1 - to);
  differences[last + 1] -= density * (to - last);
}

static double or_one(const float *numbers, int64_t index) { return numbers ? numbers[index] : 1; }

// Merges the channels' histograms, each divided by its spread. Values that only a channel's largest sample reached are
// multiplied by its surprise (see Weighting), to leave room for unseen inputs.
static void merge(Histogram *h, const Statistics *statistics, Weighting weighting) {
  for (int64_t c = 0; c < statistics->channel_count; ++c) {
    const ChannelStatistics *channel = &statistics->channels[c];
    const double importance = (weighting.importance ? weighting.importance[c] : 1) / statistics->count;
    for (int bin = 0; bin < MAGNITUDE_BINS; ++bin) {
      if (!channel->bins[bin]) continue;
      const double ceiling = fminf(bin < MAGNITUDE_BINS - 1 ? bin_floor(bin + 1) : INFINITY, channel->largest);
      const double spread =
          or_one(weighting.spread, c) / (bin_floor(bin) > channel->runner_up ? or_one(weighting.surprise, c) : 1);
      const double to = fmax(fmin(ceiling / (spread * h->width), BINS), 0.25);
      const double from = fmin(bin_floor(bin) / (spread * h->width), to - 0.25);
      deposit(h->counts, from, to, channel->bins[bin]);
      deposit(h->weights, from, to, channel->bins[bin] * importance * spread * spread);
    }
  }
  for (int i = 1; i < BINS; ++i) {
    h->counts[i] += h->counts[i - 1];
    h->weights[i] += h->weights[i - 1];
  }
}

// `end` is the first bin that is clipped.
static double noise_at(const Histogram *h, int end, int steps) {
  const double step = (double)end / steps, rounding = step * step / 12;
  double noise = 0;
  for (int i = 0; i < BINS; ++i) {
    const double x = i + 0.5, excess = x - end;
    noise += fmax(h->weights[i], 0) * (excess > 0 ? rounding + CLIPPING_COST * excess * excess : fmin(x * x, rounding));
  }
  return noise * h->width * h->width;
}

// The Kullback-Leibler divergence of the clipped histogram from its coarser, quantised form.
static double divergence_at(const Histogram *h, int end, int steps) {
  double kept = 0, clipped = 0, divergence = 0;
  for (int i = 0; i < BINS; ++i) *(i < end ? &kept : &clipped) += fmax(h->counts[i], 0);
  for (int level = 0; level < steps; ++level) {
    const int first = level * end / steps, last = (level + 1) * end / steps;
    double sum = 0;
    for (int i = first; i < last; ++i) sum += fmax(h->counts[i], 0);
    for (int i = first; i < last; ++i) {
      const double p = (h->counts[i] + (i == end - 1 ? clipped : 0)) / (kept + clipped);
      if (p > 1e-12) divergence += p * log(p / fmax(sum / (last - first) / kept, 1e-12));
    }
  }
  return divergence;
}

static int least(const Histogram *h, int first, int steps, double (*cost)(const Histogram *, int, int)) {
  int best = BINS;
  double lowest = cost(h, BINS, steps);
  for (int end = BINS - CANDIDATE_SPACING; end >= first; end -= CANDIDATE_SPACING) {
    const double found = cost(h, end, steps);
    if (found < lowest) best = end, lowest = found;
  }
  return best;
}

static int percentile(const Histogram *h) {
  double total = 0, above = 0;
  for (int i = 0; i < BINS; ++i) total += h->counts[i];
  int end = BINS;
  while (end > 1 && (above += h->counts[end - 1]) <= (1 - PERCENTILE) * total) --end;
  return end;
}

Range range_choose(const Statistics *statistics, Method method, int steps, Weighting weighting) {
  if (method != METHOD_LEAST_ERROR) weighting.surprise = NULL;
  double largest = 0;
  for (int64_t c = 0; c < statistics->channel_count; ++c)
    largest =
        fmax(largest, statistics->channels[c].largest * or_one(weighting.surprise, c) / or_one(weighting.spread, c));
  if (largest < 0x1p-60) return (Range){1, 0};
  Histogram h = {.width = largest / BINS};
  merge(&h, statistics, weighting);
  const int end = method == METHOD_LEAST_ERROR  ? least(&h, BINS / 32, steps, noise_at)
                  : method == METHOD_ENTROPY    ? least(&h, 2 * steps, steps, divergence_at)
                  : method == METHOD_PERCENTILE ? percentile(&h)
                                                : BINS;
  return (Range){end * h.width, noise_at(&h, end, steps)};
}
