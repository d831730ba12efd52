// The search for a culprit runs the model dozens of times, so it takes the smallest part of the inputs that shows the
// miss too.
#include <math.h>

#include "guard/guard.h"
#include "guard/judge.h"
#include "runner/tensors.h"

enum { LEAST_EXTENT = 8, STEP = 4 };

// Cuts each axis that varies to `most`, or a batch to 1, as far as its range allows. NULL if the model refuses that.
static Case *cropped(Job *job, const Case *whole, int64_t most) {
  const Signature *signature = &job->subject.reference->signature;
  Bindings *least = bindings_create(job->arena), *bindings = bindings_create(job->arena);
  signature_bind_point(signature, whole->profile, POINT_MIN, least);
  signature_bind(signature, whole->profile, whole->inputs, bindings);
  for (int i = 0; i < signature->inputs.count; ++i) {
    const Shape *shape = &signature->inputs.items[i].shape;
    for (int axis = 0; axis < shape->rank; ++axis) {
      const Symbol *symbol = size_as_symbol(shape->dims[axis]);
      const int64_t wanted = min_i64(whole->inputs[i].dims[axis], axis == 0 && shape->rank > 1 ? 1 : most);
      if (symbol) bindings_set(bindings, symbol, max_i64(wanted, size_eval(shape->dims[axis], least)));
    }
  }
  if (!cost_of(job->subject.reference, bindings).valid) return NULL;
  Case *c = case_shaped(job->arena, job, whole->profile, bindings);
  for (int i = 0; i < signature->inputs.count; ++i) tensor_tile(job->arena, &whole->inputs[i], &c->inputs[i]);
  return c;
}

static double input_elements(const Case *c) {
  double count = 0;
  for (int i = 0; i < c->subject->reference->signature.inputs.count; ++i)
    count += (double)host_tensor_count(&c->inputs[i]);
  return count;
}

Miss guard_shrink(Job *job, const Candidate *candidate, Miss miss) {
  const Case *whole = miss.c;
  if (whole->subject != &job->subject || whole->rows || miss.faulted || !case_is_costly(whole)) return miss;
  double tried = 0;
  for (int64_t most = LEAST_EXTENT; most <= INT32_MAX; most *= STEP) {
    Case *c = cropped(job, whole, most);
    if (!c || input_elements(c) == tried) continue;
    tried = input_elements(c);
    Error error;
    if (tried >= input_elements(whole)) break;
    if (!case_compute(job, c, CASE_SAMPLE, &error) || c->subject != &job->subject) continue;
    if (2 * c->trace.operations > whole->trace.operations) break;
    Arena *scratch = arena_open();
    const Judgement judgement = judge(scratch, job, candidate, c, job->verdict.limits);
    arena_close(scratch);
    if (judgement.miss != miss.output) continue;
    report_log(job->options->reporter, FERRULE_LOG_VERBOSE, "the miss shows at %s too",
               case_spell_shapes(job->arena, c));
    return (Miss){c, miss.output, false};
  }
  return miss;
}
