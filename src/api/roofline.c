// The fastest that a card could do a kernel's work, from its clocks and the widths of its units.
#include <math.h>

#include "api/timing.h"

// Dense FP16 operations of one multiprocessor in one clock, with FP32 sums. Consumer cards of sm_86, sm_89 and sm_120
// reach half. An architecture that is not listed counts as the one before it.
static const struct {
  int arch, half_operations, float_operations;
} units[] = {{75, 1024, 128}, {80, 2048, 128}, {86, 1024, 256},  {87, 2048, 256},
             {89, 1024, 256}, {90, 4096, 256}, {100, 8192, 256}, {120, 1024, 256}};

Roofline roofline_of_device(const char *precision) {
  const DeviceProperties device = device_properties(DEFAULT_DEVICE);
  const DeviceRates rates = device_rates(DEFAULT_DEVICE);
  int row = 0;
  while (row + 1 < COUNT_OF(units) && units[row + 1].arch <= device.arch) ++row;
  const double clocks = rates.clock_hertz * device.processors, half = units[row].half_operations * clocks;
  const bool tf32 = !strcmp(precision, "tf32");
  const bool plain = !strcmp(precision, "fp32") || (tf32 && device.arch < 80);
  return (Roofline){plain  ? units[row].float_operations * clocks
                    : tf32 ? half / 2
                           : half,
                    2 * half, rates.bytes_per_second};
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
