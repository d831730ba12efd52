#include "cli/commands/timing.h"

#include <math.h>
#include <stdlib.h>

#include "cli/terminal.h"

json_t *time_context(Arena *arena, const Settings *settings, ferrule_context *context, Tensors inputs,
                     ferrule_timing_options defaults) {
  ferrule_timing_options options = {
      .struct_size = sizeof options,
      .iterations = settings->iterations < 0 ? defaults.iterations : (int)fmax(settings->iterations, 1),
      .duration_ms = settings->duration_s >= 0 ? 1000 * settings->duration_s : defaults.duration_ms,
      .warm_up_ms = settings->warm_up_ms >= 0 ? settings->warm_up_ms : defaults.warm_up_ms,
      .transfers = settings->transfers,
      .no_graph = settings->no_graph,
      .per_kernel = defaults.per_kernel,
  };
  char *text;
  check(ferrule_context_time(context, inputs.items, inputs.count, &options, &text));
  json_t *report = json_from_library(arena, text);
  if (json_object_get(report, "fault"))
    warn("the seeded inputs cause a fault, so real ones may take another time: %s", text_of(report, "fault"));
  return report;
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

Numbers run_intervals(Arena *arena, const json_t *runs, const char *start, const char *end) {
  Numbers intervals = {.items = arena_new(arena, double, json_array_size(runs)), .count = (int)json_array_size(runs)};
  for_each_json (run, runs) intervals.items[run_index] = number_of(run, end) - number_of(run, start);
  qsort(intervals.items, (size_t)intervals.count, sizeof *intervals.items, ascending);
  return intervals;
}

double percentile(Numbers sorted, double percent) {
  return sorted.items[(int)fmax(ceil(percent * sorted.count / 100) - 1, 0)];
}

double median(Numbers sorted) { return (sorted.items[(sorted.count - 1) / 2] + sorted.items[sorted.count / 2]) / 2; }

double total(Numbers numbers) {
  double sum = 0;
  for (int i = 0; i < numbers.count; i++) sum += numbers.items[i];
  return sum;
}

static const char *rate_text(Arena *arena, const json_t *kernel, const char *amount, const char *unit) {
  double rate = 1000 * number_of(kernel, amount) / number_of(kernel, "median_ms");
  return isfinite(rate) && rate > 0 ? quantity_text(arena, rate, unit) : "-";
}

static const char *limit_text(Arena *arena, const json_t *kernel) {
  if (!json_is_number(json_object_get(kernel, "share_of_limit"))) return "-";
  return arena_printf(arena, "%.0f%% %-10s", 100 * number_of(kernel, "share_of_limit"), text_of(kernel, "bound"));
}

void print_kernel_times(Arena *arena, const json_t *report) {
  const json_t *kernels = json_object_get(report, "kernels");
  double all_ms = 0;
  for_each_json (kernel, kernels) all_ms += number_of(kernel, "total_ms");
  print_line("%4s %10s %6s %13s %10s %15s  %s", "#", "median us", "share", "arithmetic", "memory", "of the limit",
             "kernel: nodes");
  for_each_json (kernel, kernels) {
    const char *tactic = text_of(kernel, "tactic"), *configuration = text_of(kernel, "configuration");
    print_line("%4zu %10.2f %5.1f%% %13s %10s %15s  %s%s%s: %s", kernel_index, 1000 * number_of(kernel, "median_ms"),
               all_ms > 0 ? 100 * number_of(kernel, "total_ms") / all_ms : 0,
               rate_text(arena, kernel, "operations", "FLOP/s"), rate_text(arena, kernel, "bytes", "B/s"),
               limit_text(arena, kernel), *tactic ? tactic : text_of(kernel, "name"), *configuration ? " " : "",
               configuration, json_joined(arena, json_object_get(kernel, "nodes"), ", "));
  }
  print_line("%4s %10.2f  for one inference, each kernel timed alone", "sum",
             1000 * all_ms / fmax(number_of(report, "profile_runs"), 1));
  if (json_is_number(json_object_get(report, "peak_bytes_per_s")))
    print_line("The card's nominal limits are %s and %s. Data that stays in its L2 cache can exceed them.",
               quantity_text(arena, number_of(report, "peak_flop_per_s"), "FLOP/s"),
               quantity_text(arena, number_of(report, "peak_bytes_per_s"), "B/s"));
}
