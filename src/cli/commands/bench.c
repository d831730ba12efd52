#include <math.h>

#include "cli/commands/commands.h"
#include "cli/commands/description.h"
#include "cli/commands/timing.h"
#include "cli/files/feed.h"
#include "cli/terminal.h"

enum { GPU_RUNS = 200, CPU_RUNS = 10, WARM_UP_MS = 50 };

static void add_rate(json_t *kernel, const char *name, const char *amount) {
  bool known = json_is_number(json_object_get(kernel, amount));
  json_put(kernel, name,
           known ? json_finite(1000 * number_of(kernel, amount) / number_of(kernel, "median_ms")) : json_null());
}

// The runs' times are differences of rounded moments, which may stray just past the report's own figures.
static json_t *upper_percentile(const json_t *report, Numbers times, double percent) {
  return json_finite(
      fmin(fmax(percentile(times, percent), number_of(report, "median_ms")), number_of(report, "max_ms")));
}

static void complete_report(const Subject *subject, json_t *report) {
  Numbers times = run_intervals(subject->arena, json_object_get(report, "runs"), "compute_start_ms", "compute_end_ms");
  json_object_del(report, "runs");
  json_put(report, "p90_ms", upper_percentile(report, times, 90));
  json_put(report, "p99_ms", upper_percentile(report, times, 99));
  json_put(report, "build_s", json_finite(subject->build_s));
  json_put(report, "load_s", json_finite(subject->load_s));
  const json_t *description = subject_describe(subject);
  json_put(report, "precision", json_text(text_of(description, "precision")));
  json_put(report, "kernel_count", json_integer((json_int_t)json_array_size(json_object_get(description, "kernels"))));
  json_put(report, "verdict", json_text(text_of(json_object_get(description, "verdict"), "summary")));
  for_each_json (kernel, json_object_get(report, "kernels")) {
    add_rate(kernel, "flop_per_s", "operations");
    add_rate(kernel, "bytes_per_s", "bytes");
  }
}

static void print_report(const Subject *subject, const json_t *report) {
  Arena *arena = subject->arena;
  if (subject->settings->per_kernel) print_kernel_times(arena, report);
  print_line("Device      %s, %s", text_of(report, "device"), text_of(report, "precision"));
  for_each_json (input, json_object_get(report, "inputs"))
    print_line("Input       %s: %s %s", text_of(input, "name"), text_of(input, "dtype"),
               json_shape_text(arena, json_object_get(input, "shape")));
  print_line("Median      %.4g ms over %.0f runs (min %.4g, mean %.4g, 90%% %.4g, 99%% %.4g, max %.4g)",
             number_of(report, "median_ms"), number_of(report, "iterations"), number_of(report, "min_ms"),
             number_of(report, "mean_ms"), number_of(report, "p90_ms"), number_of(report, "p99_ms"),
             number_of(report, "max_ms"));
  print_line("Throughput  %.1f inferences/s", 1000 * number_of(report, "iterations") / number_of(report, "wall_ms"));
  if (ferrule_engine_uses_gpu(subject->engine))
    print_line("Memory      %s (weights %s, activations %s, inputs and outputs %s)",
               quantity_text(arena, number_of(report, "device_bytes"), "B"),
               quantity_text(arena, number_of(report, "weight_bytes"), "B"),
               quantity_text(arena, number_of(report, "activation_bytes"), "B"),
               quantity_text(arena, number_of(report, "io_bytes"), "B"));
  print_line("%s      %.2f s", subject->model ? "Built " : "Loaded", subject->build_s + subject->load_s);
}

bool command_bench(const Settings *settings) {
  Arena *arena = settings->arena;
  Subject *subject = subject_open(arena, settings, settings->operands.items[0], either_file);
  Feed *feed = feed_open(subject, settings->inputs);
  Tensors inputs = feed_read(feed, arena, 0).inputs;
  feed_prepare(feed, true);
  subject_build(subject);
  ferrule_context *context = subject_context(subject);
  subject_seed_inputs(subject, context, inputs); // refuses a --shape that the files contradict
  ferrule_timing_options defaults = {.iterations = ferrule_engine_uses_gpu(subject->engine) ? GPU_RUNS : CPU_RUNS,
                                     .warm_up_ms = WARM_UP_MS,
                                     .per_kernel = settings->per_kernel || settings->html};
  json_t *report = time_context(arena, settings, context, inputs, defaults);
  complete_report(subject, report);
  if (settings->html)
    write_description_page(arena, settings->html, path_name(arena, subject->path), subject_describe(subject), report);
  if (settings->json)
    json_print(report);
  else
    print_report(subject, report);
  return true;
}
