// The fastest that a card could do a kernel's work, from its clocks and the widths of its units.
#include <math.h>

#include "api/timing.h"
#include "target/target.h"

Roofline roofline_of_device(const char *precision) {
  const DeviceProperties device = device_properties(DEFAULT_DEVICE);
  const DeviceRates rates = device_rates(DEFAULT_DEVICE);
  Target target = target_typical(device.arch);
  target.processors = device.processors;
  target.clock_hertz = rates.clock_hertz;
  return (Roofline){target_peak_operations(&target, target_type_of_precision(precision)),
                    target_peak_operations(&target, DTYPE_I8), rates.bytes_per_second};
}

static bool reads_bytes(const json_t *kernel) {
  const char *first = json_string_value(json_array_get(json_object_get(kernel, "inputs"), 0));
  return first && (!strncmp(first, "int8", 4) || !strncmp(first, "uint8", 5) || !strncmp(first, "float8", 6));
}

void roofline_place(json_t *kernel, const Roofline *roofline) {
  const double rate = reads_bytes(kernel) ? roofline->byte_operations : roofline->operations;
  const double arithmetic = 1e3 * json_number_value(json_object_get(kernel, "operations")) / rate;
  const double memory = 1e3 * json_number_value(json_object_get(kernel, "bytes")) / roofline->bytes;
  const double limit = fmax(arithmetic, memory);
  if (!(limit > 0) || !isfinite(limit)) return;
  json_put(kernel, "limit_ms", json_finite(limit));
  json_put(kernel, "bound", json_text(arithmetic > memory ? "arithmetic" : "memory"));
  json_put(kernel, "share_of_limit", json_finite(limit / json_number_field(kernel, "median_ms")));
}
