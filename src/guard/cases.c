// Which inputs the guard runs.
#include <math.h>
#include <unistd.h>

#include "guard/reference.h"
#include "guard/seed_roles.h"
#include "runner/shapes.h"
#include "runner/tensors.h"

#define QUICK_BYTES 2.5e9
#define QUICK_OPERATIONS 5e13
// For the shapes that only the full guard adds.
#define MOST_EXTRA_OPERATIONS 2e12
#define MOST_EXTRA_BYTES 1.6e10
enum { QUICK_SAMPLES = 8, QUICK_PROFILES = 4 };

static double half_of_memory(void) { return 0.5 * (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE); }

static Cost case_cost(Arena *arena, const Case *c) {
  Bindings *bindings = bindings_create(arena);
  signature_bind(&c->subject->reference->signature, c->profile, c->inputs, bindings);
  return cost_of(c->subject->reference, bindings);
}

static const char *spell_shapes(Arena *arena, const Case *c) {
  const Signature *signature = &c->subject->reference->signature;
  Text text = {.arena = arena};
  for (int i = 0; i < signature->inputs.count; ++i)
    text_printf(&text, "%s%s=%s", i ? ", " : "", signature->inputs.items[i].name,
                tensor_spell_shape(arena, &c->inputs[i]));
  return text_string(&text);
}

typedef struct Preparation {
  Arena *arena;
  const Job *job;
  Case *c;
  bool seeded, extra;
} Preparation;

static void prepare(void *argument) {
  const Preparation *p = argument;
  Case *c = p->c;
  const double budget = p->job->options->guard == GUARD_FULL ? half_of_memory() : fmin(QUICK_BYTES, half_of_memory());
  Cost cost = case_cost(p->arena, c);
  if (cost.bytes > budget || (p->seeded && cost.operations > 2 * CHEAP_OPERATIONS)) rows_reduce(p->arena, p->job, c);
  if (c->rows) cost = case_cost(p->arena, c->rows);
  if (cost.bytes > budget)
    fail(FERRULE_LIMIT_EXCEEDED, "the reference would need %.1f GB of host memory", cost.bytes * 1e-9);
  if ((p->extra && cost.operations > MOST_EXTRA_OPERATIONS) ||
      (p->job->options->guard != GUARD_FULL && cost.operations > QUICK_OPERATIONS))
    fail(FERRULE_LIMIT_EXCEEDED, "the reference would take too long");
  reference_compute(p->arena, p->job, c->rows ? c->rows : c, true);
  if (!c->rows) return;
  // On the host, the whole batch would cost the candidate as much as it would have cost the reference.
  if (p->job->place == ON_GPU || p->job->verifying)
    rows_expand(p->arena, c);
  else
    *c = *c->rows;
}

static void add_magnitudes(Job *job, const Case *c) {
  if (!c->magnitudes) return;
  for_each_node (node, c->subject->reference->graph) {
    for (int i = 0; i < node->output_count; ++i) {
      const Value *value = node->outputs[i];
      double *seen = &c->magnitudes[value->id];
      const char *name = value->name;
      if (*seen < 0 || !name) continue;
      const double *known = table_get_string(&job->magnitudes, name);
      if (!known || *known < *seen) table_put_string(&job->magnitudes, name, seen);
    }
  }
}

static bool is_mostly_nan(const HostTensor *tensor) {
  const int64_t count = dtype_is_float(tensor->type) ? host_tensor_count(tensor) : 0, step = count / 4096 | 1;
  int64_t seen = 0, nans = 0;
  for (int64_t i = 0; i < count; i += step, ++seen)
    nans += isnan(element_get_double(tensor->type, tensor->data, i)) != 0;
  return nans > 0 && 4 * nans >= seen;
}

static bool is_empty(const HostTensor *tensor) { return !host_tensor_count(tensor); }

// The first output for which `test` holds, or NULL.
static const char *find_output(const Case *c, bool (*test)(const HostTensor *)) {
  const Signature *signature = &c->subject->reference->signature;
  for (int i = 0; i < signature->outputs.count; ++i)
    if (test(&c->expected[i].tensor)) return signature->outputs.items[i].name;
  return NULL;
}

static void add_case(Job *job, Case *c) {
  vec_push(job->arena, &job->cases, c);
  add_magnitudes(job, c->rows ? c->rows : c);
  if (c->subject != &job->subject)
    verdict_note(&job->verdict, "the whole batch: the model was optimised again for %s, and that was run",
                 spell_shapes(job->arena, c));
}

static Case *create_case(const Job *job, int profile) {
  Case *c = arena_new(job->arena, Case, 1);
  *c = (Case){.subject = &job->subject, .profile = profile};
  c->inputs = arena_new(job->arena, HostTensor, job->subject.reference->signature.inputs.count);
  return c;
}

// ---- Samples ----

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

static Case *sample_case(const Job *job, int index) {
  const Signature *signature = &job->subject.reference->signature;
  const TensorSet *sample = &job->options->samples.items[index];
  Case *c = create_case(job, 0);
  Cleanup note;
  note_push(&note, arena_printf(job->arena, "sample %d", index + 1));
  for (int i = 0; i < sample->count; ++i)
    inputs_place(signature, sample->items[i].name, &sample->items[i].tensor, c->inputs);
  inputs_require_all(signature, c->inputs);
  cleanup_pop(&note);
  return c;
}

static void add_samples(Job *job) {
  const Options *options = job->options;
  double operations = 0;
  int skipped = 0;
  for (int i = 0; i < options->samples.count; ++i) {
    Case *c = sample_case(job, i);
    if (options->guard != GUARD_FULL && (job->cases.count >= QUICK_SAMPLES || operations > CHEAP_OPERATIONS)) {
      ++skipped;
      continue;
    }
    report_progress(options->reporter, "running the reference", i, options->samples.count);
    Error error;
    if (find_profile(c, &error) && job_try(prepare, &(Preparation){.arena = job->arena, .job = job, .c = c}, &error)) {
      add_case(job, c);
      operations += case_cost(job->arena, c).operations;
    } else {
      verdict_note(&job->verdict, "sample %d: %s", i + 1, error.message);
      report_log(options->reporter, FERRULE_LOG_WARNING, "the guard cannot use sample %d: %s", i + 1, error.message);
    }
  }
  if (skipped) verdict_note(&job->verdict, "%d of the samples: only the full guard runs them all", skipped);
}

// ---- Seeded inputs ----

static Case *shaped_case(const Job *job, int profile, Bindings *bindings) {
  const Signature *signature = &job->subject.reference->signature;
  Case *c = create_case(job, profile);
  for (int i = 0; i < signature->inputs.count; ++i)
    c->inputs[i] = tensor_of_port(&signature->inputs.items[i], bindings);
  return c;
}

// Tries the seeds' variations until the model gives something worth comparing, and else settles for the first that ran.
static Case *seeded_case(Job *job, int profile, Bindings *bindings, bool extra, Error *error) {
  const Module *module = job->subject.reference;
  const int count = module->signature.inputs.count;
  Case *best = NULL;
  int best_variation = 0;
  for (int variation = 0; variation < SEED_VARIATIONS; ++variation) {
    if (variation == 1 && best && !find_output(best, is_mostly_nan)) continue;
    Seed *seeds = seeds_infer(job->arena, module, job->options, job->fixed, bindings);
    if (!seeds_vary(seeds, count, variation)) continue;
    Case *c = shaped_case(job, profile, bindings);
    for (int i = 0; i < count; ++i)
      seed_fill(job->arena, &seeds[i], (uint64_t)job->cases.count << 32 | (uint64_t)i, &c->inputs[i]);
    if (!job_try(prepare, &(Preparation){job->arena, job, c, true, extra}, error)) {
      if (error->status == FERRULE_LIMIT_EXCEEDED && !variation) break;
      continue;
    }
    const bool telling = !find_output(c, is_mostly_nan) && !find_output(c, is_empty);
    if (best && !telling) continue;
    best = c;
    best_variation = variation;
    if (telling) break;
  }
  if (!job->cases.count) job->seed_variation = best_variation;
  return best;
}

static void add_seeded(Job *job, int profile, ShapeChoice choice, Table *seen) {
  Bindings *bindings = bindings_create(job->arena);
  shapes_choose(job->subject.reference, profile, choice, bindings);
  const char *shapes = spell_shapes(job->arena, shaped_case(job, profile, bindings));
  if (table_get_string(seen, shapes)) return;
  table_put_string(seen, shapes, seen);

  const bool extra = choice != SHAPES_USEFUL;
  Error error = {.message = "its tensors are too large"};
  const double most_bytes = extra ? MOST_EXTRA_BYTES : 4 * MOST_EXTRA_BYTES;
  Case *c = cost_of(job->subject.reference, bindings).bytes <= most_bytes
                ? seeded_case(job, profile, bindings, extra, &error)
                : NULL;
  if (c)
    add_case(job, c);
  else
    verdict_note(&job->verdict, "seeded inputs%s%s: %s", *shapes ? " at " : "", shapes, error.message);
}

static void add_all_seeded(Job *job) {
  const bool full = job->options->guard == GUARD_FULL;
  const int all = job->subject.reference->signature.profiles.count;
  const int profiles = full || all < QUICK_PROFILES ? all : QUICK_PROFILES, choices = full ? SHAPES_MAX + 1 : 1;
  Table seen = {.arena = job->arena};
  for (int i = 0; i < profiles * choices; ++i) {
    report_progress(job->options->reporter, "running the reference", i, (int64_t)profiles * choices);
    add_seeded(job, i / choices, (ShapeChoice)(i % choices), &seen);
  }
  if (profiles < all)
    verdict_note(&job->verdict, "the profiles from %d on: only the full guard runs them all", profiles);
}

static void note_blind_spots(Job *job) {
  const Signature *signature = &job->subject.reference->signature;
  for (int i = 0; i < signature->outputs.count; ++i) {
    bool seen = false;
    vec_each (c, &job->cases) seen |= !is_empty(&(*c)->expected[i].tensor) && !is_mostly_nan(&(*c)->expected[i].tensor);
    if (!seen)
      verdict_note(&job->verdict, "the values of output '%s': it is empty or largely NaN on this data",
                   signature->outputs.items[i].name);
  }
}

void cases_prepare(Job *job) {
  add_samples(job);
  job->verdict.seeded = !job->cases.count;
  if (job->verdict.seeded) add_all_seeded(job);
  report_progress(job->options->reporter, "running the reference", 1, 1);
  if (job->cases.count) note_blind_spots(job);
}

bool case_confirm(Job *job, Case *c) {
  if (c->confirmed || (!c->rows && !c->cached)) return false;
  c->confirmed = true;
  if (c->rows && c->rows->cached) {
    reference_compute(job->arena, job, c->rows, false);
    rows_expand(job->arena, c);
  }
  c->too_large = c->rows && case_cost(job->arena, c).bytes > half_of_memory();
  if (c->too_large) return true;
  const Expected *repeated = c->expected;
  reference_compute(job->arena, job, c, false);
  for (int i = 0; c->rows && i < c->subject->reference->signature.outputs.count; ++i)
    if (compare(job->arena, &c->expected[i], &repeated[i].tensor, limits_for(PRECISION_FP32)).problem) c->rows = NULL;
  return true;
}
