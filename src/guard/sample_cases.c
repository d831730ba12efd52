// Cases from the caller's samples. Every sample adds to the magnitudes. The quick guard keeps as cases only the first
// few, and later ones that are far larger or smaller than those or take another branch.
#include <inttypes.h>
#include <math.h>

#include "guard/cases.h"
#include "job/resident_run.h"
#include "runner/tensors.h"

enum { QUICK_SAMPLES = 8, MOST_UNUSUAL = 4, UNUSUAL_RATIO = 16 };
// Calibration has run the model on all of its samples already. Judging a calibrated engine usually takes several runs,
// and a copy of every quantised tensor.
enum { QUICK_CALIBRATED_SAMPLES = 2, QUICK_CALIBRATED_ROWS = 16, FULL_CALIBRATED_SAMPLES = 16 };

typedef struct Intake {
  Job *job;
  int64_t number;               // of the sample in hand, from 1
  double operations;            // of the cases
  double least_peak, most_peak; // among the cases' inputs
  int unusual, left_out, unusable;
} Intake;

static void bind_case(void *argument) {
  const Case *c = argument;
  Arena *scratch = arena_open();
  signature_bind(&c->subject->reference->signature, c->profile, c->inputs, bindings_create(scratch));
  arena_close(scratch);
}

static bool find_profile(Case *c, Error *error) {
  for (c->profile = 0; c->profile < c->subject->reference->signature.profiles.count; ++c->profile)
    if (job_try(bind_case, c, error)) return true;
  return false;
}

static Case *sample_case(Arena *arena, const Intake *intake, TensorSet sample) {
  const Signature *signature = &intake->job->subject.reference->signature;
  Case *c = case_create(arena, intake->job, 0);
  Cleanup note;
  note_push(&note, arena_printf(arena, "sample %" PRId64, intake->number));
  for (int i = 0; i < sample.count; ++i)
    inputs_place(signature, sample.items[i].name, &sample.items[i].tensor, c->inputs);
  add_empty_state(arena, signature, c->inputs);
  inputs_require_all(signature, c->inputs);
  cleanup_pop(&note);
  return c;
}

// Widens the job's record of its float inputs' ranges, and returns their largest magnitude. Masks do not count.
static double note_ranges(Job *job, const Case *c) {
  double peak = 0;
  for (int i = 0; i < c->subject->reference->signature.inputs.count; ++i) {
    const HostTensor *input = &c->inputs[i];
    double low = INFINITY, high = -INFINITY;
    for (int64_t k = 0, count = dtype_is_float(input->type) ? host_tensor_count(input) : 0; k < count; ++k) {
      const double x =
          input->type == DTYPE_F32 ? ((const float *)input->data)[k] : element_get_double(input->type, input->data, k);
      if (!(fabs(x) < 1e30)) continue;
      low = x < low ? x : low;
      high = x > high ? x : high;
    }
    job->sampled[i] = (Span){fmin(job->sampled[i].low, low), fmax(job->sampled[i].high, high)};
    peak = fmax(peak, fmax(-low, high));
  }
  return peak;
}

static bool is_wanted_as_case(const Intake *intake) {
  const Job *job = intake->job;
  const bool full = job->options->guard == GUARD_FULL;
  if (job_is_calibrated(job))
    return job->cases.count < (full ? FULL_CALIBRATED_SAMPLES : QUICK_CALIBRATED_SAMPLES) &&
           (full || intake->operations <= CHEAP_OPERATIONS / 4);
  return full || (job->cases.count < QUICK_SAMPLES && intake->operations <= CHEAP_OPERATIONS);
}

static bool keep(Intake *intake, const Case *passing, double peak, Error *error) {
  Job *job = intake->job;
  Case *c = case_create(job->arena, job, passing->profile);
  c->inputs = tensors_clone(job->arena, passing->inputs, c->subject->reference->signature.inputs.count);
  if (!case_compute(job, c, CASE_SAMPLE, error)) return false;
  case_add(job, c);
  intake->operations += case_cost(job->arena, c).operations;
  if (peak > 0) intake->least_peak = fmin(intake->least_peak, peak);
  intake->most_peak = fmax(intake->most_peak, peak);
  return true;
}

// Learns the sample's magnitudes, a few rows at a time if it is large. `*new_branch` is whether it takes one.
static bool survey(Arena *scratch, Job *job, const Case *whole, bool *new_branch, Error *error) {
  const int count = whole->subject->reference->signature.inputs.count;
  Case c = *whole;
  c.inputs = arena_copy(scratch, whole->inputs, (size_t)count * sizeof *c.inputs);
  if (case_cost(scratch, &c).bytes > ROOMY_BYTES) rows_reduce(scratch, job, &c);
  int64_t row = 0;
  do {
    if (c.rows) row = rows_take(c.rows, whole, row);
    if (!reference_trace(scratch, job, c.rows ? c.rows : &c, 0, error)) return false;
    case_learn(job, &c);
    *new_branch |= branches_are_new(job, &c);
  } while (row);
  return true;
}

static bool take_sample(Arena *scratch, Intake *intake, Case *c, Error *error) {
  Job *job = intake->job;
  if (!find_profile(c, error)) return false;
  const double peak = note_ranges(job, c);
  const bool surveys = job->may_use_fp16 && !job->verifying && !job_is_calibrated(job);
  bool unusual = peak > 0 && (peak * UNUSUAL_RATIO < intake->least_peak || peak > UNUSUAL_RATIO * intake->most_peak);
  if (is_wanted_as_case(intake)) {
    if (!keep(intake, c, peak, error)) return false;
    const Case *kept = job->cases.items[job->cases.count - 1];
    const bool was_cut = kept->rows || kept->subject != &job->subject;
    return !was_cut || !surveys || survey(scratch, job, c, &unusual, error);
  }
  if (surveys && !survey(scratch, job, c, &unusual, error)) return false;
  if (unusual && !job_is_calibrated(job) && intake->unusual++ < MOST_UNUSUAL) return keep(intake, c, peak, error);
  ++intake->left_out;
  return true;
}

// Those that were chosen by default too. They make a large sample be dealt into batches that the guard can afford.
static ImportOptions ranges_in_force(const Job *job) {
  const Signature *signature = &job->subject.reference->signature;
  Vec(NamedRange) ranges = {0};
  for (int profile = 0; profile < signature->profiles.count; ++profile)
    for (int i = 0; i < signature->inputs.count; ++i)
      if (signature->inputs.items[i].kind == FERRULE_TENSOR)
        vec_push(job->arena, &ranges,
                 (NamedRange){signature->inputs.items[i].name, profile, signature->profiles.items[profile][i]});
  if (job_is_calibrated(job) && job->options->guard != GUARD_FULL && signature->inputs.count == 1)
    vec_each (named, &ranges) {
      ShapeRange *range = &named->range;
      range->max[0] = min_i64(range->max[0], max_i64(range->min[0], QUICK_CALIBRATED_ROWS));
    }
  return (ImportOptions){.ranges = ranges.items, .range_count = ranges.count};
}

void add_samples(Job *job) {
  enum { MOST_NAMED = 8 };
  const SampleSource samples = options_samples(job->options);
  Reporter *reporter = job->options->reporter;
  Intake intake = {.job = job, .least_peak = INFINITY};
  const ImportOptions ranges = ranges_in_force(job);
  RowCursor cursor = {0};
  while (cursor.sample < sample_count(&samples) && (!job_is_calibrated(job) || is_wanted_as_case(&intake))) {
    report_progress(reporter, "running the reference", cursor.sample, sample_count(&samples));
    intake.number = cursor.sample + 1;
    Arena *scratch = arena_open();
    const TensorSet sample = sample_next(scratch, &samples, &cursor, job->model.onnx, &ranges);
    Error error;
    if (!take_sample(scratch, &intake, sample_case(scratch, &intake, sample), &error) &&
        intake.unusable++ < MOST_NAMED) {
      verdict_note(&job->verdict, "sample %" PRId64 ": %s", intake.number, error.message);
      report_log(reporter, FERRULE_LOG_WARNING, "the guard cannot use sample %" PRId64 ": %s", intake.number,
                 error.message);
    }
    arena_close(scratch);
  }
  if (intake.unusable > MOST_NAMED) {
    verdict_note(&job->verdict, "%d more samples that the model does not take", intake.unusable - MOST_NAMED);
    report_log(reporter, FERRULE_LOG_WARNING, "the guard cannot use %d more samples", intake.unusable - MOST_NAMED);
  }
  if (intake.left_out)
    verdict_note(&job->verdict, "%d of the samples: only the full guard runs the engine on them all", intake.left_out);
  if (cursor.sample < sample_count(&samples))
    verdict_note(&job->verdict, "the samples from %" PRId64 " on: a calibrated engine is run on the first ones alone",
                 cursor.sample + 1);
}
