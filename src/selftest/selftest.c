#include "selftest/selftest.h"

#include <math.h>

#include "base/parallel.h"
#include "builder/quantise.h"
#include "builder/stopwatch.h"
#include "cuda/codegen/nvrtc.h"
#include "guard/guard.h"
#include "runtime/device.h"
#include "selftest/families.h"
#include "selftest/notation.h"

// Three configurations of each layer are checked, and six of each timed one are tried.
enum { CHECKED_LEVEL = 1, TIMED_LEVEL = 2 };

typedef struct Selftest {
  Arena *arena;
  const Options *given;
  const char *only;
  DeviceProperties device;
  Target target;
  Audit audit;
  json_t *report;
  // The build in hand.
  const Family *family;
  Tier tier;
  json_t *entry;
} Selftest;

static Job *start_job(Arena *arena, const Selftest *test, int level) {
  Options *options = options_create(arena);
  options_set(options, "precision", test->family->precision);
  options->quant.timing_only = options->quant.goal != GOAL_NONE;
  options->tier = test->tier;
  options->level = level;
  options->choices.disabled_tactics = test->family->rivals;
  options->cache = "off"; // a cached choice would not be checked again
  Reporter *quiet = job_quiet_reporter(arena, test->given->reporter);
  if (quiet) options->reporter = quiet;
  const Model model = model_from_notation(arena, test->family->name, test->family->model);
  Job *job = job_create(arena, model, options, ON_GPU, test->device.arch);
  quantise_job(job);
  return job;
}

static bool can_run(const Selftest *test) {
  const unsigned abilities = cuda_abilities(&(CudaOptions){.arch = test->device.arch, .tier = test->tier});
  const char *precision = test->family->precision;
  return !strcmp(precision, "int8") ? abilities & ABILITY_INT8
                                    : strcmp(precision, "fp8") != 0 || abilities & ABILITY_FP8;
}

// ---- Checks ----

// The tuner holds each configuration against the generic kernels, and the guard the whole engine against the CPU.
static void check_family(void *argument) {
  Selftest *test = argument;
  Arena *scratch = arena_open();
  Job *job = start_job(scratch, test, CHECKED_LEVEL);
  job->gpu = NULL; // the reference must not depend on the card
  cases_prepare(job);
  Candidate candidate = {
      .subject = &job->subject, .choices = job->options->choices, .place = ON_GPU, .audit = &test->audit};
  candidate_build(scratch, job, &candidate);
  guard_check(job, &candidate);
  if (job->verdict.status != VERDICT_PASSED) fail(FERRULE_CHECK_FAILED, "%s", verdict_summary(&job->verdict));
  vec_each (name, &candidate.outcome.tactics) audit_entry(&test->audit, *name)->in_engines += 1;
  double error = 0;
  for (int i = 0; i < job->verdict.signature->outputs.count; ++i) error = fmax(error, job->verdict.outputs[i].relative);
  json_put(test->entry, "relative_error", json_finite(error));
  arena_close(scratch);
}

static void note_failure(const Selftest *test, const char *message) {
  json_add(json_object_get(test->report, "failures"),
           json_text(arena_printf(test->arena, "%s in %s, %s tier: %s", test->family->name, test->family->precision,
                                  tier_name(test->tier), message)));
}

// Returns false if the card can do no more: a kernel's fault spoils the context.
static bool run_build(Selftest *test, void (*build)(void *), const char *list) {
  test->entry = json_add(json_object_get(test->report, list), json_object());
  json_put(test->entry, "name", json_text(test->family->name));
  json_put(test->entry, "precision", json_text(test->family->precision));
  json_put(test->entry, "tier", json_text(tier_name(test->tier)));
  report_log(test->given->reporter, FERRULE_LOG_INFO, "%s in %s, %s tier", test->family->name, test->family->precision,
             tier_name(test->tier));
  const double start = seconds_now();
  test->audit.failures.count = 0;
  Error error;
  const bool built = attempt(build, test, &error);
  if (!built && error.status == FERRULE_CANCELLED) fail(error.status, "%s", error.message);
  vec_each (message, &test->audit.failures) note_failure(test, *message);
  if (!built) note_failure(test, error.message);
  json_put(test->entry, "passed", json_boolean(built && !test->audit.failures.count));
  json_put(test->entry, "seconds", json_finite(seconds_now() - start));
  return built || error.status != FERRULE_DEVICE_ERROR;
}

static bool check_all(Selftest *test, Tier first) {
  for (test->tier = first; test->tier < TIER_GENERIC; ++test->tier)
    for (test->family = checked_families; test->family->name; ++test->family) {
      const bool wanted = !test->only || name_list_has(test->only, test->family->name);
      if (wanted && can_run(test) && !run_build(test, check_family, "checks")) return false;
    }
  return true;
}

static void write_tactics(Selftest *test, Tier first) {
  json_t *list = json_put(test->report, "tactics", json_array());
  int cursor = 0;
  for (const char *name; (name = audit_next_tactic(&test->target, first, &cursor));) {
    const AuditEntry *seen = audit_entry(&test->audit, name);
    json_t *entry = json_add(list, json_object());
    json_put(entry, "name", json_text(name));
    json_put(entry, "checked", json_integer(seen->checked));
    json_put(entry, "wrong", json_integer(seen->wrong));
    json_put(entry, "in_engines", json_integer(seen->in_engines));
  }
}

// ---- Times ----

// The layer is the kernel with the most arithmetic. The others only give it operands of the types that it would have in
// a network.
static void time_family(void *argument) {
  const Selftest *test = argument;
  Arena *scratch = arena_open();
  Job *job = start_job(scratch, test, TIMED_LEVEL);
  const EngineTimes times = stopwatch_time(job, scratch, job->scheme, true);
  if (isnan(times.total) || !times.kernels.count) fail(FERRULE_CHECK_FAILED, "the layer could not be timed");
  const KernelTime *layer = times.kernels.items;
  vec_each (kernel, &times.kernels)
    if (kernel->operations > layer->operations) layer = kernel;
  const DType type = job->scheme ? DTYPE_I8 : DTYPE_F16;
  const double seconds = layer->microseconds * 1e-6;
  const double arithmetic = layer->operations / target_peak_operations(&test->target, type);
  const double traffic = layer->bytes / test->target.bytes_per_second;
  json_put(test->entry, "microseconds", json_finite(layer->microseconds));
  json_put(test->entry, "operations_per_second", json_finite(layer->operations / seconds));
  json_put(test->entry, "bytes_per_second", json_finite(layer->bytes / seconds));
  json_put(test->entry, "bound", json_text(arithmetic > traffic ? "arithmetic" : "memory"));
  json_put(test->entry, "share_of_limit", json_finite(fmax(arithmetic, traffic) / seconds));
  arena_close(scratch);
}

static void time_all(Selftest *test, Tier tier) {
  test->tier = tier;
  for (test->family = timed_families; test->family->name; ++test->family)
    if (can_run(test) && !run_build(test, time_family, "times")) return;
}

// ---- The report ----

static void describe_machine(Selftest *test) {
  const DeviceRates rates = device_rates(DEFAULT_DEVICE);
  const DeviceProperties *device = &test->device;
  test->target = target_typical(device->arch);
  test->target.processors = device->processors;
  test->target.clock_hertz = rates.clock_hertz;
  test->target.bytes_per_second = rates.bytes_per_second;
  json_t *report = test->report;
  json_put(report, "version", json_text(FERRULE_VERSION));
  json_put(report, "device", json_text(device->name));
  json_put(report, "arch", json_integer(device->arch));
  json_put(report, "processors", json_integer(device->processors));
  json_put(report, "memory_bytes", json_integer(device->memory_bytes));
  json_put(report, "shared_bytes", json_integer(device->block_shared_bytes));
  json_put(report, "driver", json_integer(device->driver_version));
  json_put(report, "nvrtc", json_integer(nvrtc_version(nvrtc_load(device->driver_version))));
  json_put(report, "threads", json_integer(parallel_width()));
  json_put(report, "peak_operations", json_finite(target_peak_operations(&test->target, DTYPE_F16)));
  json_put(report, "peak_bytes", json_finite(rates.bytes_per_second));
}

static void require_families(Arena *arena, const char *only) {
  const char *known = "times";
  for (const Family *family = checked_families; family->name; ++family)
    known = name_list_add(arena, known, family->name);
  for (char *rest = only ? arena_string(arena, only) : NULL, *name; (name = strsep(&rest, ","));)
    if (!name_list_has(known, name))
      fail(FERRULE_INVALID_ARGUMENT, "the self-test has no part '%s'; its parts are %s", name, known);
}

const char *selftest_run(json_t *report, const Options *options, const char *only) {
  Arena *arena = arena_open();
  require_families(arena, only);
  if (options->device == CHOICE_CPU || options->arch || options->tier == TIER_GENERIC)
    fail(FERRULE_INVALID_ARGUMENT, "the self-test needs a GPU, and the hopper or the portable tier");
  DeviceScope scope;
  device_enter(&scope, device_context(options->ordinal));
  Selftest test = {
      .arena = arena, .given = options, .only = only, .device = device_properties(DEFAULT_DEVICE), .report = report};
  test.audit.entries.arena = arena;
  const double start = seconds_now();
  describe_machine(&test);
  const json_t *failures = json_put(report, "failures", json_array());
  json_put(report, "checks", json_array());
  json_put(report, "times", json_array());
  const Tier first = test.target.wgmma ? options->tier : TIER_PORTABLE;
  if (check_all(&test, first) && (!only || name_list_has(only, "times"))) time_all(&test, first);
  write_tactics(&test, first);
  json_put(report, "passed", json_boolean(!json_array_size(failures)));
  json_put(report, "seconds", json_finite(seconds_now() - start));
  device_leave(&scope);
  arena_close(arena);
  return json_string_value(json_array_get(failures, 0));
}
