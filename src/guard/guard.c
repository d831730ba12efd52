#include "guard/guard.h"

#include <math.h>

#include "base/plugin.h"
#include "guard/judge.h"

// How far the cases so far have put one output to the test.
typedef enum Proof { PROOF_NAN, PROOF_CHAOTIC, PROOF_BLANK, PROOF_VALUES } Proof;

static Proof proof_of(const Case *c, const Judgement *judgement, int output) {
  const Content content = content_of(&c->expected[output].tensor);
  if (content == CONTENT_NAN) return PROOF_NAN;
  return judgement->chaotic[output] ? PROOF_CHAOTIC : content == CONTENT_BLANK ? PROOF_BLANK : PROOF_VALUES;
}

static void record(Verdict *verdict, const Case *c, const Judgement *judgement, Proof *proofs) {
  const Signature *signature = verdict->signature;
  vec_push(verdict->arena, &verdict->runs, c->inputs);
  for (int i = 0; i < signature->outputs.count; ++i) {
    const Difference *found = &judgement->outputs[i];
    Difference *most = &verdict->outputs[i];
    if (judgement->excuses[i] && (!verdict->excuses[i] || found->relative >= most->relative))
      verdict->excuses[i] = judgement->excuses[i];
    *most = (Difference){fmax(most->relative, found->relative), fmax(most->worst, found->worst),
                         found->problem ? arena_string(verdict->arena, found->problem) : NULL};
    const Proof proof = proof_of(c, judgement, i);
    if (proof > proofs[i]) proofs[i] = proof;
  }
  if (judgement->miss >= 0 && !verdict->miss)
    verdict->miss = arena_printf(verdict->arena, "in output '%s', %s", signature->outputs.items[judgement->miss].name,
                                 judgement->outputs[judgement->miss].problem);
}

static Miss check_case(Job *job, const Candidate *candidate, Case *c, Proof *proofs) {
  Arena *scratch = arena_open();
  Candidate smaller = {.subject = c->subject, .choices = candidate->choices, .place = candidate->place};
  if (c->subject != &job->subject) {
    candidate_build(scratch, job, &smaller);
    candidate = &smaller;
  }
  const Judgement judgement = judge(scratch, job, candidate, c, job->verdict.limits);
  record(&job->verdict, c, &judgement, proofs);
  arena_close(scratch);
  return judgement.miss < 0 ? (Miss){0} : (Miss){c, judgement.miss, judgement.faulted};
}

// Notes the outputs whose agreement proves little, such as those that are all NaN. Returns false if it proves nothing
// about any output.
static bool note_blind_spots(Job *job, const Proof *proofs) {
  static const char *const reasons[] = {[PROOF_NAN] = "the model makes it all NaN on this data",
                                        [PROOF_CHAOTIC] =
                                            "on this data, rounding in the model's own precision changes it altogether",
                                        [PROOF_BLANK] = "it is empty or zero on this data"};
  Verdict *verdict = &job->verdict;
  bool proven = !verdict->signature->outputs.count;
  for (int i = 0; i < verdict->signature->outputs.count; ++i) {
    proven |= proofs[i] >= PROOF_BLANK;
    if (proofs[i] == PROOF_VALUES) continue;
    const char *spot = arena_printf(job->arena, "the values of output '%s': %s",
                                    verdict->signature->outputs.items[i].name, reasons[proofs[i]]);
    verdict_note(verdict, "%s", spot);
    if (!verdict->blind_spot && (proofs[i] < PROOF_BLANK || verdict->seeded)) verdict->blind_spot = spot;
  }
  if (!verdict->blind_spot) verdict->blind_spot = job->untaken;
  return proven;
}

static void note_plugins(Verdict *verdict, const Graph *graph) {
  for_each_node (node, graph) {
    for (int b = 0; b < 2 && node->bodies[b]; ++b) note_plugins(verdict, node->bodies[b]);
    if (!is_unchecked_plugin(node)) continue;
    const char *spot = arena_printf(verdict->arena, "the plugin %s's own arithmetic", node->as.plugin.use->op_type);
    verdict_note(verdict, "%s", spot);
    if (!verdict->blind_spot) verdict->blind_spot = spot;
  }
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
  verdict->excuses = arena_new(job->arena, const char *, verdict->signature->outputs.count);
  verdict->blind_spot = NULL;
  Proof *proofs = arena_new(job->arena, Proof, verdict->signature->outputs.count);
  for (int i = 0; i < job->cases.count; ++i) {
    report_progress(job->options->reporter, "checking", i, job->cases.count);
    const Miss miss = check_case(job, candidate, job->cases.items[i], proofs);
    if (!miss.c) continue;
    verdict->status = VERDICT_FAILED;
    return miss;
  }
  report_progress(job->options->reporter, "checking", job->cases.count, job->cases.count);
  verdict->status = verdict->culprits.count ? VERDICT_REPAIRED : VERDICT_PASSED;
  if (!note_blind_spots(job, proofs)) verdict->status = VERDICT_UNCHECKED;
  note_plugins(verdict, job->subject.reference->graph);
  if (shapes_vary(verdict->signature))
    verdict_note(verdict, "the whole model at shapes other than those that were run");
  if (job->place == ON_SIMULATION) verdict_note(verdict, "the kernels: the engine was built without its GPU");
  if (verdict->seeded && job->place != ON_CPU && candidate->rounding == PRECISION_FP16 && job->options->unchecked)
    verdict_note(verdict,
                 "overflow of FP16 on real data: magnitudes come from seeded inputs, and runs are not checked");
  return (Miss){0};
}

bool guard_investigate(Job *job, const Candidate *candidate, Miss miss, Choices *choices) {
  const Verdict *verdict = &job->verdict;
  miss = guard_shrink(job, candidate, miss);
  const bool found = guard_blame(job, candidate, miss, choices);
  // Finding the first wrong tensor takes many runs. A costly build that is repaired by widening skips it, since the
  // list of widened nodes already says where the error arose.
  const bool widened = found && !strcmp(verdict->culprits.items[verdict->culprits.count - 1].kind, "precision");
  if (!widened || job->options->strict || job->verifying || !case_is_costly(miss.c))
    guard_find_departure(job, candidate, miss);
  return found;
}
