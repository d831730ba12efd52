#include "quant/error_power.h"

#include <math.h>

#include "runner/tensors.h"

// An output's error is divided by its standard deviation, since a large offset that all its elements share would hide
// errors. That does not work for an output of very few elements, or of equal ones.
enum { LEAST_FOR_SPREAD = 8 };

Power power_between(const HostTensor *wanted, const HostTensor *got) {
  const int64_t count = host_tensor_count(wanted);
  const bool alike = tensor_same_shape(wanted, got), real = dtype_is_float(wanted->type);
  Power power = {0};
  for (int64_t i = 0; i < count; ++i) {
    const double x = element_get_double(wanted->type, wanted->data, i),
                 y = alike ? element_get_double(got->type, got->data, i) : 0;
    if (real && !(fabs(x) < 1e30)) continue;
    power.error += real ? (x - y) * (x - y) : !alike || x != y;
    power.signal += real ? x * x : 1;
    power.sum += real ? x : 0;
    power.count += real;
  }
  return power;
}

double power_error(Power power) {
  const double spread = power.count >= LEAST_FOR_SPREAD ? power.signal - power.sum * power.sum / power.count : 0;
  const double error =
      power.error == 0 ? 0 : sqrt(power.error / (spread > 1e-12 * power.signal ? spread : power.signal));
  return isnan(error) ? INFINITY : error;
}
