// A miss is not always the engine's fault. Two near-equal scores swap places under any rounding, and some models turn
// the last bit of FP32 into a different answer. Those explanations are tried only after a miss, and each needs
// evidence.
#include "guard/judge.h"

#include <math.h>

// How much further than the reference moves under noise an engine may be from it.
enum { NOISE_MARGIN = 4 };

typedef struct Hearing {
  Arena *arena;
  Job *job;
  const Candidate *candidate;
  Case *c;
  Limits limits;
  int count;
  const HostTensor *actual;
  Judgement judgement;
} Hearing;

static void run(void *argument) {
  Hearing *h = argument;
  h->actual = candidate_run(h->arena, h->job, h->candidate, h->c->profile, h->c->inputs);
}

// Returns true if there is one.
static bool find_miss(Hearing *h) {
  h->judgement.miss = -1;
  for (int i = h->count - 1; i >= 0; --i)
    if (h->judgement.outputs[i].problem) h->judgement.miss = i;
  return h->judgement.miss >= 0;
}

static bool compare_outputs(Hearing *h) {
  for (int i = 0; i < h->count; ++i)
    h->judgement.outputs[i] = compare(h->arena, &h->c->expected[i], &h->actual[i], h->limits);
  return find_miss(h);
}

static bool explains(Difference movement, Difference miss, Limits limits) {
  return movement.relative > 0 && miss.relative <= fmax(limits.relative, NOISE_MARGIN * movement.relative) &&
         miss.worst <= fmax(limits.worst, NOISE_MARGIN * movement.worst);
}

static void excuse(Hearing *h, int output, Difference instead, const char *reason) {
  h->judgement.outputs[output] = (Difference){instead.relative, instead.worst, NULL};
  h->judgement.excuses[output] = reason;
}

// Noise of the size that the probes showed, and of the candidate's rounding, just before the jumps.
static Noise noise_at_probes(const Hearing *h, Probes probes, const ProbeResult *result) {
  static const double units[] = {
      [PRECISION_FP32] = 0x1p-22, [PRECISION_TF32] = 0x1p-22, [PRECISION_FP16] = 0x1p-10, [PRECISION_BF16] = 0x1p-7};
  const int count = h->c->subject->reference->value_count;
  Noise noise = {arena_new(h->arena, double, count), arena_new(h->arena, double, count), false};
  for (int i = 0; i < probes.count; ++i) {
    const Value *value = value_is(probes.items[i], OP_QUANTIZE) ? probes.items[i]->node->inputs[0] : probes.items[i];
    noise.relative[value->id] = units[h->candidate->rounding];
    noise.absolute[value->id] = 3 * result->deviations[i];
  }
  return noise;
}

// The candidate is built again to show its operands of each discontinuous operation. They must be within the limits,
// and its outputs must be what the reference makes of them. That build may round differently from the real one, whose
// output must then either match as well, or differ by no more than such rounding is seen to move it.
static void consider_jumps(Hearing *h) {
  const Probes probes = probes_before_jumps(h->arena, h->c->subject->reference);
  ProbeResult result;
  if (!probes.count || !h->candidate->subject ||
      !probe_run(h->arena, h->job, h->candidate, h->c, probes, true, h->limits, &result))
    return;
  bool quantises = false;
  for (int i = 0; i < probes.count; ++i) {
    if (result.differences[i].problem) {
      report_log(h->job->options->reporter, FERRULE_LOG_VERBOSE,
                 "tensor '%s' is off before any decision is made of it: %s",
                 probes.items[i]->name ? probes.items[i]->name : "", result.differences[i].problem);
      return;
    }
    quantises |= value_is(probes.items[i], OP_QUANTIZE);
  }

  const Difference *response = NULL;
  for (int i = 0; i < h->count; ++i) {
    const Difference miss = h->judgement.outputs[i];
    if (!miss.problem) continue;
    const Difference own = compare(h->arena, &result.expected[i], &h->actual[i], h->limits);
    if (!own.problem) {
      h->judgement.outputs[i] = own;
      continue;
    }
    const Difference probed = compare(h->arena, &result.expected[i], &result.outputs[i], h->limits);
    if (probed.problem) continue;
    Difference movement = compare(h->arena, &h->c->expected[i], &result.expected[i].tensor, h->limits);
    // A code that flips makes others flip, so quantised outputs drift by degrees where other jumps are all or nothing.
    if (!(movement.problem || quantises) || !explains(movement, miss, h->limits)) {
      if (!response) response = noise_response(h->arena, h->job, h->c, noise_at_probes(h, probes, &result), h->limits);
      movement = response[i];
    }
    if ((movement.problem || quantises) && explains(movement, miss, h->limits))
      excuse(h, i, probed, "rounding decides it on this data, so it was judged in a build with extra outputs");
  }
}

// Only the model's own precision counts here: where FP16 alone makes a result wander, FP16 is at fault.
static void consider_conditioning(Hearing *h) {
  Arena *arena = h->job->arena;
  if (!h->c->sensitivity)
    h->c->sensitivity =
        noise_response(arena, h->job, h->c, noise_of_rounding(arena, h->c->subject->reference), h->limits);
  for (int i = 0; i < h->count; ++i)
    if (h->judgement.outputs[i].problem && explains(h->c->sensitivity[i], h->judgement.outputs[i], h->limits))
      excuse(h, i, (Difference){0},
             "on this data, rounding in the model's own precision moves it as far as the engine is off");
}

Judgement judge(Arena *arena, Job *job, const Candidate *candidate, Case *c, Limits limits) {
  const int count = c->subject->reference->signature.outputs.count;
  Hearing h = {
      arena,  job,   candidate, c,
      limits, count, NULL,      {arena_new(arena, Difference, count), arena_new(arena, const char *, count), -1}};
  Error error;
  if (!job_try(run, &h, &error)) {
    if (error.status == FERRULE_INVALID_ENGINE || !count) fail(error.status, "%s", error.message);
    for (int i = 0; i < count; ++i)
      h.judgement.outputs[i] =
          (Difference){INFINITY, INFINITY, arena_printf(arena, "the run fails: %s", error.message)};
    find_miss(&h);
    return h.judgement;
  }
  if (!compare_outputs(&h) || (case_confirm(job, c) && !compare_outputs(&h))) return h.judgement;
  if (c->too_large) return h.judgement;
  consider_jumps(&h);
  if (find_miss(&h)) consider_conditioning(&h);
  find_miss(&h);
  return h.judgement;
}
