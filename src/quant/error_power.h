// The error that the accuracy budget bounds, gathered over several runs of one output.
#pragma once

#include "ir/sizes/shape.h"

typedef struct Power {
  double error, signal;
  double sum, count; // of the float elements
} Power;

// Elements that are not floats count as right or wrong.
Power power_between(const HostTensor *wanted, const HostTensor *got);

static inline Power power_sum(Power a, Power b) {
  return (Power){a.error + b.error, a.signal + b.signal, a.sum + b.sum, a.count + b.count};
}

// The root mean square of the differences, over the output's standard deviation. Infinite in place of NaN.
double power_error(Power power);
