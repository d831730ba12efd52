#include "api/timing.h"

static void run(const Timing *timing, const EvalOptions *options) {
  ferrule_context *context = timing->context;
  context_bind(context);
  evaluator_run(context->evaluator, context->bindings, timing->inputs, context->results, options);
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
  do run(timing, NULL);
  while ((seconds_now() - start) * 1e3 < timing->options.warm_up_ms);

  for (start = seconds_now(); timing_wants_more(timing, timing->runs.count, start);) {
    const double before = (seconds_now() - start) * 1e3;
    run(timing, NULL);
    const double after = (seconds_now() - start) * 1e3;
    vec_push(timing->arena, &timing->runs, (TimedRun){before, after, before, before, after, after});
  }
  timing->wall = (seconds_now() - start) * 1e3;

  for (start = seconds_now(); timing_wants_profile(timing, start); ++timing->profile_runs)
    run(timing, &(EvalOptions){.observe = lap, .wants = is_computed, .user = &(Stopwatch){timing, seconds_now()}});
  timing->outputs = timing->context->results;
}
