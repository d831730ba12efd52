#include "guard/guard.h"

#include <math.h>

#include "guard/judge.h"

static void record(Verdict *verdict, const Case *c, const Judgement *judgement) {
  const Signature *signature = verdict->signature;
  vec_push(verdict->arena, &verdict->runs, c->inputs);
  for (int i = 0; i < signature->outputs.count; ++i) {
    const Difference *found = &judgement->outputs[i];
    Difference *most = &verdict->outputs[i];
    *most = (Difference){fmax(most->relative, found->relative), fmax(most->worst, found->worst),
                         found->problem ? arena_string(verdict->arena, found->problem) : NULL};
    if (judgement->excuses[i])
      verdict_note(verdict, "output '%s' itself: %s", signature->outputs.items[i].name, judgement->excuses[i]);
  }
  if (judgement->miss >= 0 && !verdict->miss)
    verdict->miss = arena_printf(verdict->arena, "in output '%s', %s", signature->outputs.items[judgement->miss].name,
                                 judgement->outputs[judgement->miss].problem);
}

// Returns the output that misses, or -1.
static int check_case(Job *job, const Candidate *candidate, Case *c) {
  Arena *scratch = arena_open();
  Candidate smaller = {.subject = c->subject, .choices = candidate->choices, .place = candidate->place};
  if (c->subject != &job->subject) {
    candidate_build(scratch, job, &smaller);
    candidate = &smaller;
  }
  const Judgement judgement = judge(scratch, job, candidate, c, job->verdict.limits);
  record(&job->verdict, c, &judgement);
  arena_close(scratch);
  return judgement.miss;
}

static bool shapes_vary(const Signature *signature) {
  vec_each (port, &signature->inputs) {
    if (!shape_is_constant(&port->shape)) return true;
  }
  return false;
}

Miss guard_check(Job *job, const Candidate *candidate) {
  Verdict *verdict = &job->verdict;
  verdict->limits = limits_for(candidate->rounding);
  if (!job->cases.count) return (Miss){0};
  verdict->runs.count = 0;
  verdict->outputs = arena_new(job->arena, Difference, verdict->signature->outputs.count);
  for (int i = 0; i < job->cases.count; ++i) {
    report_progress(job->options->reporter, "checking", i, job->cases.count);
    const Miss miss = {job->cases.items[i], check_case(job, candidate, job->cases.items[i])};
    if (miss.output < 0) continue;
    verdict->status = VERDICT_FAILED;
    return miss;
  }
  report_progress(job->options->reporter, "checking", job->cases.count, job->cases.count);
  verdict->status = verdict->culprits.count ? VERDICT_REPAIRED : VERDICT_PASSED;
  if (shapes_vary(verdict->signature))
    verdict_note(verdict, "the whole model at shapes other than those that were run");
  if (job->place == ON_SIMULATION) verdict_note(verdict, "the kernels: the engine was built without its GPU");
  if (verdict->seeded && job->place != ON_CPU && candidate->rounding == PRECISION_FP16)
    verdict_note(verdict, "overflow of FP16 on real data: magnitudes come from seeded inputs");
  return (Miss){0};
}
