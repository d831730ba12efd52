#include "builder/weight_bits.h"

#include "guard/cases.h"
#include "ir/weight.h"

// The error is measured on the first samples, while they are few and their work is no more than this on the host.
enum { MOST_SAMPLES = 8 };
#define MOST_OPERATIONS 5e11

// A job whose cases show what the model itself computes. The build's own job says whatever this one would.
static Job *job_for_trials(Arena *arena, Model model, const Options *given, Place place, int arch) {
  Options *options = options_derive(arena, given);
  options->samples.count = (int)min_i64(options->samples.count, MOST_SAMPLES);
  options->fetch_count = min_i64(options->fetch_count, MOST_SAMPLES - options->samples.count);
  options->guard = options->samples.count || options->fetch_count ? GUARD_FULL : GUARD_QUICK;
  options->reporter = job_quiet_reporter(arena, given->reporter);
  if (!options->reporter) options->reporter = arena_new(arena, Reporter, 1);
  Job *job = job_create(arena, model, options, place, arch);
  job->may_use_fp16 = false; // so no magnitudes are gathered
  return job;
}

static bool shows_something(const Case *c) {
  bool shows = false;
  for (int i = 0; !shows && i < c->subject->reference->signature.outputs.count; ++i)
    shows = content_of(&c->expected[i].tensor) == CONTENT_VALUES;
  return shows;
}

// A large batch's case is a few of its rows, in an import of their own.
static void gather_trials(const Job *job, WeightRequest *request) {
  const double most = MOST_OPERATIONS * (job->gpu ? GPU_SPEEDUP : 1);
  double operations = 0;
  vec_each (whole, &job->cases) {
    const Case *c = (*whole)->rows ? (*whole)->rows : *whole;
    if (!shows_something(c) || (request->module && (request->module != c->subject->reference || operations > most)))
      continue;
    request->module = c->subject->reference;
    operations += c->trace.operations;
    vec_push(job->arena, &request->trials,
             (WeightTrial){c->profile, c->inputs, c->expected, c->trace.bodies_run, c->trace.operations});
  }
  if (!request->module)
    fail(FERRULE_INVALID_ARGUMENT,
         "weight_bits: the error cannot be measured, since %s: give samples of real inputs (--samples DIR)",
         job->cases.count || !job->verdict.unchecked.count
             ? "the model's outputs are empty, zero or NaN"
             : arena_printf(job->arena, "the model did not run (%s)", job->verdict.unchecked.items[0]));
}

static void log_account(const json_t *account, Reporter *reporter) {
  const double four = json_number_field(account, "share_in_4_bits"),
               eight = json_number_field(account, "share_in_8_bits");
  const double error = json_number_value(json_object_get(account, "error"));
  const char *data = json_text_field(account, "measured_on");
  report_log(reporter, FERRULE_LOG_INFO,
             "of the matrices' weights, %.1f%% are in 4 bits and %.1f%% in 8, which leaves %.1f%% of their bytes in "
             "FP16; the outputs' error is %.3g on %s (budget %g)",
             100 * four, 100 * eight, 100 * json_number_field(account, "share_of_fp16_bytes"), error, data,
             json_number_field(account, "max_error"));
  const json_t *layers = json_field(account, "layers", JSON_ARRAY);
  int over = 0;
  for (size_t i = 0; i < json_array_size(layers); ++i)
    over += json_is_true(json_object_get(json_array_get(layers, i), "over_budget"));
  if (over)
    report_log(reporter, FERRULE_LOG_WARNING,
               "%d of %zu matrices have more than %g bits to keep the error within %g; --max-error loosens that", over,
               json_array_size(layers), json_number_field(account, "bits"), json_number_field(account, "max_error"));
}

static bool has_matrices(const Module *module) {
  Arena *scratch = arena_open();
  const bool has = matrices_find(scratch, module).count > 0;
  arena_close(scratch);
  return has;
}

void weight_bits_choose(Arena *arena, Model model, Options *options, Place place, int arch) {
  if (!options->weight_bits && options->weight_block)
    fail(FERRULE_INVALID_ARGUMENT, "weight_block is set, but weight_bits is not");
  if (!options->weight_bits || options->weight_scheme) return;
  if (options->quant.goal)
    fail(FERRULE_INVALID_ARGUMENT,
         "weight_bits leaves activations in floats, so the precision must be fp32, tf32, fp16 or bf16, not %s",
         goal_name(options->quant.goal));
  Arena *scratch = arena_open();
  Job *job = job_for_trials(scratch, model, options, place, arch);
  if (!has_matrices(job->subject.reference)) {
    report_log(options->reporter, FERRULE_LOG_WARNING,
               "weight_bits changes nothing: no matmul of the model has over %d weights in floats", LARGE_WEIGHT);
    arena_close(scratch);
    return;
  }
  cases_prepare(job);
  WeightRequest request = {.bits = options->weight_bits,
                           .block = options->weight_block ? options->weight_block : DEFAULT_WEIGHT_BLOCK,
                           .max_error = options->quant.max_error > 0 ? options->quant.max_error : DEFAULT_MAX_ERROR,
                           .measured_on = job->verdict.seeded ? "seeded data" : "samples",
                           .earlier = options->earlier_weight_scheme,
                           .pins = options->choices.pins.items,
                           .pin_count = options->choices.pins.count,
                           .most_iterations = GUARD_MOST_ITERATIONS,
                           .gpu = job->gpu,
                           .reporter = options->reporter};
  gather_trials(job, &request);
  options->weight_scheme = weight_scheme_choose(arena, &request);
  arena_close(scratch);
  log_account(options->weight_scheme->account, options->reporter);
}
