#include <string.h>

#include "cli/commands/commands.h"
#include "cli/subject.h"
#include "cli/terminal.h"

static void print_machine(const json_t *report) {
  const int driver = (int)number_of(report, "driver"), nvrtc = (int)number_of(report, "nvrtc");
  print_line("Ferrule %s, CUDA driver %d.%d, NVRTC %d.%d, %.0f host threads", text_of(report, "version"), driver / 1000,
             driver % 1000 / 10, nvrtc / 1000, nvrtc % 1000 / 10, number_of(report, "threads"));
  print_line("%s: sm_%.0f, %.0f multiprocessors, %.0f GB, %.0f KiB of shared memory for a block",
             text_of(report, "device"), number_of(report, "arch"), number_of(report, "processors"),
             number_of(report, "memory_bytes") / 1e9, number_of(report, "shared_bytes") / 1024);
  print_line("Nominal limits: %.0f TFLOP/s in FP16, %.0f GB/s", number_of(report, "peak_operations") / 1e12,
             number_of(report, "peak_bytes") / 1e9);
}

static bool has_passed(const json_t *entry) { return json_is_true(json_object_get(entry, "passed")); }

static void print_checks(const json_t *report) {
  print_line("%s", "");
  for_each_json (entry, json_object_get(report, "checks"))
    print_line("%-4s  %-12s  %-4s  %-8s  %4.1f s", has_passed(entry) ? "ok" : "FAIL", text_of(entry, "name"),
               text_of(entry, "precision"), text_of(entry, "tier"), number_of(entry, "seconds"));
  print_line("%s", "");
  for_each_json (tactic, json_object_get(report, "tactics")) {
    const double checked = number_of(tactic, "checked"), engines = number_of(tactic, "in_engines");
    print_line("%-4s  %-21s  %.0f of %.0f configurations right, in %.0f engines that agree with the CPU",
               number_of(tactic, "wrong") > 0 ? "FAIL"
               : checked + engines > 0        ? "ok"
                                              : "none",
               text_of(tactic, "name"), checked - number_of(tactic, "wrong"), checked, engines);
  }
}

static void print_times(const json_t *report) {
  if (json_array_size(json_object_get(report, "times"))) print_line("%s", "");
  for_each_json (entry, json_object_get(report, "times")) {
    const bool by_memory = !strcmp(text_of(entry, "bound"), "memory");
    if (has_passed(entry))
      print_line("%-32s  %-4s  %8.1f us  %6.0f %-7s  %3.0f%% of the limit", text_of(entry, "name"),
                 text_of(entry, "precision"), number_of(entry, "microseconds"),
                 by_memory ? number_of(entry, "bytes_per_second") / 1e9
                           : number_of(entry, "operations_per_second") / 1e12,
                 by_memory ? "GB/s" : "TOP/s", 100 * number_of(entry, "share_of_limit"));
  }
}

bool command_selftest(const Settings *settings) {
  char *text = NULL;
  const ferrule_options *options = options_from_settings(settings->arena, settings);
  terminal_begin_work();
  const ferrule_status status = ferrule_selftest(options, settings->only, &text);
  const json_t *report = text ? json_from_library(settings->arena, text) : NULL;
  terminal_end_work();
  if (!report) check(status);
  if (settings->json) {
    json_print(report);
    return has_passed(report);
  }
  print_machine(report);
  print_checks(report);
  print_times(report);
  print_line("%s", "");
  for_each_json (failure, json_object_get(report, "failures")) print_line("FAIL  %s", json_string_value(failure));
  print_line("The self-test %s in %.0f s.", has_passed(report) ? "passed" : "FAILED", number_of(report, "seconds"));
  return has_passed(report);
}
