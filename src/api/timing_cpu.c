#include "api/timing.h"

static void run(const Timing *timing, EvalOptions options) {
  ferrule_context *context = timing->context;
  context_bind(context);
  options.unchecked = context->engine->unchecked || timing->fault;
  evaluator_run(context->evaluator, context->bindings, timing->inputs, context->results, &options);
}

static void run_plainly(void *timing) { run(timing, (EvalOptions){0}); }

static void run_first(Timing *timing) {
  Error error;
  if (attempt(run_plainly, timing, &error)) return;
  if (error.status != FERRULE_VALUE_FAULT) fail(error.status, "%s", error.message);
  timing_note_fault(timing, error.message);
}

typedef struct Stopwatch {
  Timing *timing;
  double since;
} Stopwatch;

static bool is_computed(void *user, const Value *value) {
  (void)user;
  return value->node->input_count && !value_is(value, OP_VIEW) && value == value->node->outputs[0];
}

static void lap(void *user, const Value *value, const HostTensor *tensor) {
  (void)tensor;
  Stopwatch *watch = user;
  timing_add_kernel(watch->timing, NULL, value->node, (seconds_now() - watch->since) * 1e3);
  watch->since = seconds_now();
}

void timing_measure_cpu(Timing *timing) {
  double start = seconds_now();
  run_first(timing);
  while ((seconds_now() - start) * 1e3 < timing->options.warm_up_ms) run_plainly(timing);

  for (start = seconds_now(); timing_wants_more(timing, timing->runs.count, start);) {
    const double before = (seconds_now() - start) * 1e3;
    run_plainly(timing);
    const double after = (seconds_now() - start) * 1e3;
    vec_push(timing->arena, &timing->runs, (TimedRun){before, after, before, before, after, after});
  }
  timing->wall = (seconds_now() - start) * 1e3;

  for (start = seconds_now(); timing_wants_profile(timing, start); ++timing->profile_runs)
    run(timing, (EvalOptions){.observe = lap, .wants = is_computed, .user = &(Stopwatch){timing, seconds_now()}});
  timing->outputs = timing->context->results;
}
