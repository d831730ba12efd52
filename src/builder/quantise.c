#include "builder/quantise.h"

#include <math.h>

#include "builder/stopwatch.h"
#include "guard/seed_roles.h"
#include "runner/shapes.h"

// The architecture whose rates are used to estimate the layers' gains when the engine is for the CPU.
enum { TYPICAL_ARCH = 90 };

#define HOW_TO_CALIBRATE "give samples of real inputs (--samples DIR), a calibration cache or a model with Q/DQ nodes"

// Says why not, unless that is obvious.
static bool should_calibrate(const Job *job, const SampleSource *samples) {
  const QuantOptions *quant = &job->options->quant;
  Reporter *reporter = job->options->reporter;
  const char *goal = goal_name(quant->goal);
  if (!quant->goal) {
    if (quant->cache || quant->ranges.count || (quant->max_error > 0 && !job->options->weight_bits) ||
        quant->timing_only)
      report_log(reporter, FERRULE_LOG_WARNING, "nothing is calibrated unless the precision is int8, fp8 or best");
    return false;
  }
  if (module_is_quantised(job->subject.reference)) {
    report_log(reporter, FERRULE_LOG_INFO, "the model is quantised already: its scales are used, and the rest is FP16");
    return false;
  }
  const bool has_scales = sample_count(samples) || quant->cache || quant->ranges.count || quant->timing_only;
  if (!has_scales && quant->goal != GOAL_BEST)
    fail(FERRULE_INVALID_ARGUMENT, "precision '%s' needs scales: " HOW_TO_CALIBRATE ", or ask for --timing-only", goal);
  if (!has_scales) {
    report_log(reporter, FERRULE_LOG_INFO,
               "precision 'best' chose FP16, since scales are never made up. For INT8, " HOW_TO_CALIBRATE);
    return false;
  }
  if (quant->goal == GOAL_BEST && !(job_abilities(job, &job->options->choices) & ABILITY_INT8)) {
    report_log(reporter, FERRULE_LOG_INFO,
               "precision 'best' chose FP16, since no tactic that it may use has 8-bit kernels");
    return false;
  }
  if (quant->goal == GOAL_BEST && sample_count(samples) == 1 && sample_rows(sample_get(job->arena, samples, 0)) < 2 &&
      !quant->cache) {
    report_log(reporter, FERRULE_LOG_INFO,
               "precision 'best' chose FP16, since one sample cannot both calibrate INT8 and check it");
    return false;
  }
  return true;
}

static const Calibration *calibrate_job(Job *job, const SampleSource *samples) {
  const Options *options = job->options;
  const Module *module = job->subject.reference;
  Bindings *shapes = bindings_create(job->arena);
  shapes_choose(module, 0, SHAPES_USEFUL, shapes);
  return calibrate(job->arena,
                   &(QuantRequest){.model = job->model.onnx,
                                   .module = module,
                                   .options = &options->quant,
                                   .samples = samples,
                                   .seeds = seeds_infer(job->arena, module, options, job->fixed, shapes),
                                   .seed_shapes = shapes,
                                   .pins = options->choices.pins.items,
                                   .pin_count = options->choices.pins.count,
                                   .abilities = job_abilities(job, &options->choices),
                                   .target = target_typical(job->arch ? job->arch : TYPICAL_ARCH),
                                   .gpu = job->gpu,
                                   .magnitudes = &job->magnitudes,
                                   .time_engine = job->place == ON_GPU && options->level ? stopwatch_time : NULL,
                                   .user = job,
                                   .reporter = options->reporter});
}

void quantise_job(Job *job) {
  const Options *options = job->options;
  const SampleSource samples = options_samples(options);
  if (!job->scheme && should_calibrate(job, &samples)) {
    const Calibration *calibration = calibrate_job(job, &samples);
    job->calibration = calibration;
    if (options->quant.export_path)
      scheme_export(calibration->scheme, job->model.onnx, job->subject.reference, options->quant.export_path);
    if (!calibration->scheme->tensors.count) return;
    job->scheme = calibration->scheme;
    scheme_apply(job->scheme, job->subject.reference);
    job->verdict.calibrated = true;
    job->verdict.source_error = calibration->error;
  } else if (options->quant.export_path) {
    fail(FERRULE_INVALID_ARGUMENT, "nothing was calibrated, so there is no quantised model to write to %s",
         options->quant.export_path);
  }
}

// ---- The account ----

static void write_scales(json_t *object, const Job *job) {
  const Calibration *c = job->calibration;
  if (job->options->scales_account) {
    if (json_object_update(object, (json_t *)job->options->scales_account))
      fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
    return;
  }
  json_put(object, "scales_from", json_text(c ? c->scales_from : "model"));
  json_put(object, "method", json_text(c ? c->method : NULL));
  json_put(object, "calibrated_on", json_integer(c ? c->calibrated_rows : 0));
  json_put(object, "held_out", json_integer(c ? c->held_out_rows : 0));
  json_put(object, "error", json_rounded(c ? c->error : NAN));
  json_put(object, "measured_on", json_text(c ? c->measured_on : NULL));
  json_put(object, "max_error", json_finite(c ? c->max_error : NAN));
  json_put(object, "time_us", json_rounded(c ? c->chosen_us : NAN));
  json_put(object, "fp16_time_us", json_rounded(c ? c->fp16_us : NAN));
}

// Unless it is NULL, `*name` is set to the source node that the note is for.
static const LayerNote *note_for(const Job *job, const ProductOutcome *product, const char **name) {
  for (int i = 0; job->calibration && i < product->origin.count; ++i) {
    const LayerNote *note = table_get_string(&job->calibration->notes, product->origin.sources[i]->name);
    if (note && name) *name = product->origin.sources[i]->name;
    if (note) return note;
  }
  return NULL;
}

static void write_layer(json_t *entry, const Job *job, const ProductOutcome *product, double multiply_adds) {
  const char *name = product->origin.count ? product->origin.sources[0]->name : "?";
  const LayerNote *note = note_for(job, product, &name);
  const bool ours = note && note->reason && !product->type;
  json_put(entry, "node", json_text(name));
  json_put(entry, "precision", json_text(!product->type ? "float" : dtype_is_float(product->type) ? "fp8" : "int8"));
  json_put(entry, "reason", json_text(ours ? note->reason : product->reason));
  json_put(entry, "multiply_adds", json_finite(multiply_adds));
  json_put(entry, "harm", json_rounded(note ? note->harm : NAN));
  json_put(entry, "gain_us", json_rounded(note ? note->gain_us : NAN));
}

static void log_account(const Job *job, const Candidate *candidate, const json_t *account, int narrow) {
  const Calibration *c = job->calibration;
  Text text = {.arena = job->arena};
  text_printf(&text, "%d of %d layers, with %.1f%% of the multiply-adds, %s 8 bits", narrow, candidate->products.count,
              100 * json_number_field(account, "share_in_8_bits"), job->place == ON_CPU ? "round to" : "run in");
  if (c && c->held_out_rows)
    text_printf(&text, "; the outputs' error is %.3g on %lld samples kept out of calibration", c->error,
                (long long)c->held_out_rows);
  else if (c && c->measured_on)
    text_printf(&text, "; the outputs' error is %.3g on %s", c->error, c->measured_on);
  if (c && isfinite(c->max_error)) text_printf(&text, " (budget %g)", c->max_error);
  if (c && narrow && isfinite(c->fp16_us))
    text_printf(&text, "; a run takes %.4g us, and %.4g us in FP16", c->chosen_us, c->fp16_us);
  report_log(job->options->reporter, FERRULE_LOG_INFO, "%s", text_string(&text));
  int over = 0;
  vec_each (product, &candidate->products) {
    const LayerNote *note = note_for(job, product, NULL);
    over += note && note->over_budget;
  }
  // A caller who asks for int8 or fp8 expects it in every layer, so this is a warning for them.
  if (c && over && (job->options->quant.goal != GOAL_BEST || !narrow))
    report_log(job->options->reporter, job->options->quant.goal == GOAL_BEST ? FERRULE_LOG_INFO : FERRULE_LOG_WARNING,
               "%d of the layers stay in FP16 to keep the error within %g; --max-error loosens that", over,
               c->max_error);
}

void quantise_write_account(json_t *about, const Job *job, const Candidate *candidate) {
  const WeightScheme *weights = job->options->weight_scheme;
  if (weights) json_put(about, "weight_quantisation", json_deep_copy(weights->account));
  if (!candidate->products.count && !job_is_calibrated(job)) return;
  json_t *account = json_put(about, "quantisation", json_object());
  write_scales(account, job);
  json_t *layers = json_put(account, "layers", json_array());
  Bindings *bindings = bindings_create(job->arena);
  signature_bind_point(candidate->plan ? &candidate->plan->signature : &candidate->module->signature, 0, POINT_OPT,
                       bindings);
  double all = 0, work[2] = {0}; // in INT8 and in FP8
  int narrow = 0;
  vec_each (product, &candidate->products) {
    int64_t count = 0;
    size_try_eval(product->multiply_adds, bindings, &count);
    write_layer(json_add(layers, json_object()), job, product, (double)count);
    all += (double)count;
    narrow += product->type != DTYPE_NONE;
    if (product->type) work[dtype_is_float(product->type)] += (double)count;
  }
  json_put(account, "share_in_8_bits", json_rounded(all > 0 ? (work[0] + work[1]) / all : 0));
  if (narrow && (job->place != ON_CPU || job->scheme))
    json_put(about, "precision", json_text(work[1] > work[0] ? "fp8" : "int8"));
  if (narrow || job_is_calibrated(job)) log_account(job, candidate, account, narrow);
  quantise_warn(about, job->options->reporter);
}

void quantise_warn(const json_t *about, Reporter *reporter) {
  const char *from = json_string_value(json_object_get(json_object_get(about, "quantisation"), "scales_from"));
  if (from && !strcmp(from, "timing-only"))
    report_log(reporter, FERRULE_LOG_WARNING,
               "this engine is for timing only: its scales are made up, and its outputs mean nothing");
}
