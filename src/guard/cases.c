#include "guard/cases.h"

#include <math.h>
#include <unistd.h>

#include "base/parallel.h"
#include "runner/tensors.h"

// For the shapes that only the full guard adds.
#define MOST_EXTRA_OPERATIONS 2e12
// A file of a few bytes can ask for days of work. These limits are a quarter of an hour or more of each processor.
#define MOST_OPERATIONS_PER_THREAD 5e13
#define MOST_GPU_OPERATIONS 1e16

double reference_memory(const Job *job) {
  const double host = 0.75 * (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
  return fmax(host, runner_gpu_bytes(job->gpu));
}

Case *case_create(Arena *arena, const Job *job, int profile) {
  Case *c = arena_new(arena, Case, 1);
  *c = (Case){.subject = &job->subject, .profile = profile};
  c->inputs = arena_new(arena, HostTensor, job->subject.reference->signature.inputs.count);
  return c;
}

Case *case_shaped(Arena *arena, const Job *job, int profile, Bindings *bindings) {
  const Signature *signature = &job->subject.reference->signature;
  Case *c = case_create(arena, job, profile);
  for (int i = 0; i < signature->inputs.count; ++i)
    c->inputs[i] = tensor_of_port(&signature->inputs.items[i], bindings);
  return c;
}

Cost case_cost(Arena *arena, const Case *c) {
  Bindings *bindings = bindings_create(arena);
  signature_bind(&c->subject->reference->signature, c->profile, c->inputs, bindings);
  return cost_of(c->subject->reference, bindings);
}

const char *case_spell_shapes(Arena *arena, const Case *c) {
  const Signature *signature = &c->subject->reference->signature;
  Text text = {.arena = arena};
  for (int i = 0; i < signature->inputs.count; ++i)
    text_printf(&text, "%s%s=%s", i ? ", " : "", signature->inputs.items[i].name,
                tensor_spell_shape(arena, &c->inputs[i]));
  return text_string(&text);
}

typedef struct Computation {
  Job *job;
  Case *c;
  CaseKind kind;
} Computation;

static void compute(void *argument) {
  const Computation *p = argument;
  const Job *job = p->job;
  Case *c = p->c;
  Cost cost = case_cost(job->arena, c);
  const double roomy = job->options->guard == GUARD_FULL ? reference_memory(job) / 2 : ROOMY_BYTES;
  if (cost.bytes > roomy || (p->kind != CASE_SAMPLE && cost.operations > 2 * CHEAP_OPERATIONS))
    rows_reduce(job->arena, job, c);
  if (c->rows) cost = case_cost(job->arena, c->rows);
  if (cost.bytes > ROOMY_BYTES && cost.bytes > reference_memory(job))
    fail(FERRULE_LIMIT_EXCEEDED, "the model's tensors take %.1f GB, which is more memory than there is",
         cost.bytes * 1e-9);
  const double most_operations = p->kind == CASE_EXTRA ? MOST_EXTRA_OPERATIONS
                                 : job->gpu            ? MOST_GPU_OPERATIONS
                                                       : MOST_OPERATIONS_PER_THREAD * parallel_width();
  if (cost.operations > most_operations)
    fail(FERRULE_LIMIT_EXCEEDED, "the reference would take too long: one run is %.1e operations", cost.operations);
  reference_compute(job->arena, job, c->rows ? c->rows : c, true);
  if (!c->rows) return;
  // On the host, the whole batch would cost the candidate as much as it would have cost the reference.
  if (job->place == ON_GPU || job->verifying)
    rows_expand(job->arena, c);
  else
    *c = *c->rows;
}

bool case_compute(Job *job, Case *c, CaseKind kind, Error *error) {
  return job_try(compute, &(Computation){job, c, kind}, error);
}

void case_learn(Job *job, const Case *c) {
  const Case *traced = c->rows ? c->rows : c;
  if (traced->trace.magnitudes) magnitudes_add(&job->magnitudes, traced->subject->reference, traced->trace.magnitudes);
}

void case_add(Job *job, Case *c) {
  vec_push(job->arena, &job->cases, c);
  case_learn(job, c);
  late_values_merge(job->late_sizes, (c->rows ? c->rows : c)->trace.late_sizes);
  branches_learn(job, c);
  if (c->subject != &job->subject)
    verdict_note(&job->verdict, "the whole batch: the model was optimised again for %s, and that was run",
                 case_spell_shapes(job->arena, c));
}

Content content_of(const HostTensor *tensor) {
  const int64_t count = host_tensor_count(tensor);
  Content content = count ? CONTENT_NAN : CONTENT_BLANK;
  for (int64_t i = 0; i < count; ++i) {
    const double x = tensor->type == DTYPE_F32 ? ((const float *)tensor->data)[i]
                                               : element_get_double(tensor->type, tensor->data, i);
    if (isnan(x)) continue;
    if (x != 0 && x != -1) return CONTENT_VALUES;
    content = CONTENT_BLANK;
  }
  return content;
}

static Content best_content(const Job *job, int output) {
  Content best = CONTENT_NAN;
  vec_each (c, &job->cases) {
    const Content content = best == CONTENT_VALUES ? best : content_of(&(*c)->expected[output].tensor);
    if (content > best) best = content;
  }
  return best;
}

static Content best_of_all(const Job *job) {
  const int count = job->subject.reference->signature.outputs.count;
  Content best = count || !job->cases.count ? CONTENT_NAN : CONTENT_VALUES;
  for (int i = 0; i < count; ++i) {
    const Content content = best_content(job, i);
    if (content > best) best = content;
  }
  return best;
}

void cases_prepare(Job *job) {
  Arena *held = arena_open();
  reference_hold(held, job);
  add_samples(job);
  job->verdict.seeded = best_of_all(job) == CONTENT_NAN;
  if (job->verdict.seeded && job->cases.count)
    verdict_note(&job->verdict, "the values on the samples: the model's outputs are all NaN there");
  if (job->verdict.seeded) add_seeded(job);
  if (job->cases.count) add_branches(job);
  if (job->cases.count && job->may_use_fp16 && !job->verifying) survey_extremes(job);
  report_progress(job->options->reporter, "running the reference", 1, 1);
  if (job->verdict.seeded && best_of_all(job) == CONTENT_BLANK) job->cases.items[job->cases.count - 1]->blank = true;
  arena_close(held);
}

bool case_confirm(Job *job, Case *c) {
  if (c->confirmed || (!c->rows && !c->cached)) return false;
  c->confirmed = true;
  if (c->rows && c->rows->cached) {
    reference_compute(job->arena, job, c->rows, false);
    rows_expand(job->arena, c);
  }
  c->too_large = c->rows && case_cost(job->arena, c).bytes > reference_memory(job) / 2;
  if (c->too_large) return true;
  const Expected *repeated = c->expected;
  reference_compute(job->arena, job, c, false);
  for (int i = 0; c->rows && i < c->subject->reference->signature.outputs.count; ++i)
    if (compare(job->arena, &c->expected[i], &repeated[i].tensor, limits_for(PRECISION_FP32)).problem) c->rows = NULL;
  return true;
}
