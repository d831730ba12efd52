// A miss is not always the engine's fault. Two near-equal scores swap places under any rounding, and some models turn
// the last bit of FP32 into a different answer. Those explanations are tried only after a miss, and each needs
// evidence.
#include "guard/judge.h"

#include <math.h>

#include "base/plugin.h"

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

bool noise_explains(Difference movement, Difference miss, Limits limits) {
  return movement.relative > 0 && miss.relative <= fmax(limits.relative, NOISE_MARGIN * movement.relative) &&
         miss.worst <= fmax(limits.worst, NOISE_MARGIN * movement.worst);
}

// The output keeps its real error.
static void excuse(Hearing *h, int output, const char *reason) {
  h->judgement.outputs[output].problem = NULL;
  h->judgement.excuses[output] = reason;
}

// Noise of the size that the probes showed, and of the candidate's rounding, just before the jumps.
static Noise noise_at_probes(const Hearing *h, Probes probes, const ProbeResult *result) {
  static const double units[] = {
      [PRECISION_FP32] = 0x1p-22, [PRECISION_TF32] = 0x1p-22, [PRECISION_FP16] = 0x1p-10, [PRECISION_BF16] = 0x1p-7};
  const int count = h->c->subject->reference->value_count;
  Noise noise = {.relative = arena_new(h->arena, double, count), .absolute = arena_new(h->arena, double, count)};
  for (int i = 0; i < probes.count; ++i) {
    const Value *value = value_is(probes.items[i], OP_QUANTIZE) ? probes.items[i]->node->inputs[0] : probes.items[i];
    noise.relative[value->id] = units[h->candidate->rounding];
    noise.absolute[value->id] = 3 * result->deviations[i];
  }
  return noise;
}

// Builds the candidate again to show its operands of each discontinuous operation. Returns false if it has none, or
// cannot be built so.
static bool probe_jumps(const Hearing *h, Probes *probes, ProbeResult *result) {
  *probes = probes_before_jumps(h->arena, h->c->subject->reference);
  return probes->count && h->candidate->subject &&
         probe_run(h->arena, h->job, h->candidate, h->c, *probes, true, h->limits, result);
}

// What is wrong with the first of them that is not within the limits, or NULL.
static const char *find_wrong_operand(const Hearing *h, Probes probes, const ProbeResult *result) {
  for (int i = 0; i < probes.count; ++i)
    if (result->differences[i].problem)
      return arena_printf(h->arena, "tensor '%s' is off before any decision is made of it: %s",
                          probes.items[i]->name ? probes.items[i]->name : "", result->differences[i].problem);
  return NULL;
}

// It proves little that the engine's outputs are empty where the model's are, as when a detector finds nothing. The
// scores that led to that must agree too.
static void look_behind_blanks(Hearing *h) {
  Probes probes;
  ProbeResult result;
  if (probe_jumps(h, &probes, &result)) h->judgement.outputs[0].problem = find_wrong_operand(h, probes, &result);
  find_miss(h);
}

// The operands must be within the limits, and the outputs must be what the reference makes of them. The probed build
// may round differently from the real one, whose output must then either match as well, or differ by no more than such
// rounding is seen to move it.
static void consider_jumps(Hearing *h) {
  Probes probes;
  ProbeResult result;
  if (!probe_jumps(h, &probes, &result)) return;
  const char *wrong = find_wrong_operand(h, probes, &result);
  if (wrong) {
    report_log(h->job->options->reporter, FERRULE_LOG_VERBOSE, "%s", wrong);
    return;
  }
  bool quantises = false;
  for (int i = 0; i < probes.count; ++i) quantises |= value_is(probes.items[i], OP_QUANTIZE);

  const Difference *response = NULL;
  for (int i = 0; i < h->count; ++i) {
    const Difference miss = h->judgement.outputs[i];
    if (!miss.problem) continue;
    const Difference own = compare(h->arena, &result.expected[i], &h->actual[i], h->limits);
    if (!own.problem) {
      excuse(h, i, "rounding within the limits changes decisions, and the output is right for those");
      continue;
    }
    const Difference probed = compare(h->arena, &result.expected[i], &result.outputs[i], h->limits);
    if (probed.problem) continue;
    Difference movement = compare(h->arena, &h->c->expected[i], &result.expected[i].tensor, h->limits);
    // One quantised value that rounds the other way changes others, so quantised outputs drift gradually, where other
    // jumps change all or nothing.
    if (!(movement.problem || quantises) || !noise_explains(movement, miss, h->limits)) {
      if (!response) response = noise_response(h->arena, h->job, h->c, noise_at_probes(h, probes, &result), h->limits);
      movement = response[i];
    }
    if ((movement.problem || quantises) && noise_explains(movement, miss, h->limits))
      excuse(h, i, "rounding within the limits changes decisions, so it was judged in a build with extra outputs");
  }
}

// An output whose terms cancel has no scale of its own: subtracting two equal attentions leaves only rounding errors.
static void consider_cancellation(Hearing *h) {
  if (!h->c->has_floors) noise_find_floors(h->job, h->c);
  h->c->has_floors = true;
  for (int i = 0; i < h->count; ++i) {
    if (!h->c->expected[i].floors || h->judgement.excuses[i]) continue;
    h->judgement.outputs[i] = compare(h->arena, &h->c->expected[i], &h->actual[i], h->limits);
  }
}

// Only the model's own precision counts here: where FP16 alone makes a result wander, FP16 is at fault.
static void consider_conditioning(Hearing *h) {
  Arena *arena = h->job->arena;
  if (!h->c->sensitivity)
    h->c->sensitivity =
        noise_response(arena, h->job, h->c, noise_of_rounding(arena, h->c->subject->reference), h->limits);
  for (int i = 0; i < h->count; ++i) {
    const Difference movement = h->c->sensitivity[i];
    if (!h->judgement.outputs[i].problem || !noise_explains(movement, h->judgement.outputs[i], h->limits)) continue;
    excuse(h, i, "rounding in the model's own precision moves it as far as the engine is off");
    h->judgement.chaotic[i] = NOISE_MARGIN * movement.relative >= 1;
  }
}

bool is_unchecked_plugin(const Node *node) {
  const PluginUse *use = node->op == OP_PLUGIN ? node->as.plugin.use : NULL;
  const ferrule_plugin *plugin = use ? plugin_find(use->domain, use->op_type) : NULL;
  return plugin && plugin->flags & FERRULE_PLUGIN_UNCHECKED;
}

static bool is_unchecked_result(const Value *value) {
  while (value_is(value, OP_VIEW) || node_is_map(value->node, SCALAR_CAST)) value = value->node->inputs[0];
  return is_unchecked_plugin(value->node);
}

// An unchecked plugin has no reference but itself, and may order its results by chance or leave some unwritten. Where
// those results are outputs, it is enough that the plugin's operands are right.
static void consider_plugins(Hearing *h) {
  const Node *outputs = graph_output(h->c->subject->reference->graph);
  bool is_concerned = false;
  for (int i = 0; i < h->count; ++i)
    is_concerned |= h->judgement.outputs[i].problem && is_unchecked_result(outputs->inputs[i]);
  Probes probes = {0};
  ProbeResult result;
  const bool is_probed = is_concerned && !h->c->too_large && probe_jumps(h, &probes, &result);
  if (is_probed && find_wrong_operand(h, probes, &result)) return;
  for (int i = 0; i < h->count; ++i) {
    if (!h->judgement.outputs[i].problem || !is_unchecked_result(outputs->inputs[i])) continue;
    excuse(h, i,
           is_probed ? "a plugin gives other results, but its inputs are within the limits"
                     : "a plugin gives other results");
    h->judgement.chaotic[i] = !is_probed && (probes.count || h->c->too_large);
  }
}

static void consider_excuses(Hearing *h) {
  Arena *held = arena_open();
  reference_hold(held, h->job);
  consider_jumps(h);
  if (find_miss(h)) consider_cancellation(h);
  if (find_miss(h)) consider_conditioning(h);
  find_miss(h);
  arena_close(held);
}

Judgement judge(Arena *arena, Job *job, const Candidate *candidate, Case *c, Limits limits) {
  const int count = c->subject->reference->signature.outputs.count;
  Hearing h = {.arena = arena, .job = job, .candidate = candidate, .c = c, .limits = limits, .count = count};
  h.judgement = (Judgement){arena_new(arena, Difference, count), arena_new(arena, const char *, count),
                            arena_new(arena, bool, count), -1, false};
  Error error;
  if (!job_try(run, &h, &error)) {
    if (error.status == FERRULE_INVALID_ENGINE || !count) fail(error.status, "%s", error.message);
    for (int i = 0; i < count; ++i)
      h.judgement.outputs[i] =
          (Difference){INFINITY, INFINITY, arena_printf(arena, "the run fails: %s", error.message)};
    h.judgement.faulted = error.status == FERRULE_VALUE_FAULT;
    find_miss(&h);
    return h.judgement;
  }
  if (!compare_outputs(&h) || (case_confirm(job, c) && !compare_outputs(&h))) {
    if (c->blank && !c->too_large) look_behind_blanks(&h);
  } else {
    consider_plugins(&h);
    if (find_miss(&h) && !c->too_large) consider_excuses(&h);
  }
  for (int i = 0; i < count; ++i)
    if (c->expected[i].floors && !h.judgement.outputs[i].problem && !h.judgement.excuses[i])
      h.judgement.excuses[i] = "terms cancel to zero but for rounding, so the error is relative to those terms";
  return h.judgement;
}
