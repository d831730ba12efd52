#include "guard/reference.h"

#include "runner/tensors.h"

static void let_go(void *held) { *(HeldRunner *)held = (HeldRunner){0}; }

void reference_hold(Arena *arena, const Job *job) {
  if (job->held->arena) return;
  job->held->arena = arena_child(arena);
  arena_defer(arena, let_go, job->held);
}

// Only the job's own subject shares the held runner. Any other may be freed before reference_hold ends.
static Runner *runner_for(Arena *scratch, const Job *job, const Subject *subject) {
  HeldRunner *held = job->held;
  if (!held->arena || subject != &job->subject) return runner_create(scratch, subject->reference, job->gpu);
  if (!held->runner) held->runner = runner_create(held->arena, subject->reference, job->gpu);
  return held->runner;
}

static const HostTensor *run(Arena *scratch, const Job *job, const Case *c, Bindings *bindings, EvalOptions options) {
  signature_bind(&c->subject->reference->signature, c->profile, c->inputs, bindings);
  options.most_iterations = GUARD_MOST_ITERATIONS;
  options.reporter = job->options->reporter;
  options.unchecked = job->options->unchecked;
  return runner_run(runner_for(scratch, job, c->subject), bindings, c->inputs, options);
}

static Expected *run_for_outputs(Arena *arena, const Job *job, const Case *c, EvalOptions options, const Trace *trace) {
  const Node *output = graph_output(c->subject->reference->graph);
  Arena *scratch = arena_open();
  Bindings *bindings = bindings_create(scratch);
  const HostTensor *outputs = run(scratch, job, c, bindings, options);
  Expected *expected = arena_new(arena, Expected, output->input_count);
  for (int i = 0; i < output->input_count; ++i)
    expected[i] = (Expected){tensor_clone(arena, &outputs[i]), concat_parts(arena, output->inputs[i], bindings), NULL};
  if (trace) late_values_read(trace->late_sizes, c->subject->reference, bindings);
  arena_close(scratch);
  return expected;
}

Expected *reference_run(Arena *arena, const Job *job, const Case *c, EvalOptions options) {
  return run_for_outputs(arena, job, c, options, NULL);
}

Trace trace_create(Arena *arena, const Job *job, const Module *module) {
  return (Trace){job->may_use_fp16 ? magnitudes_blank(arena, module) : NULL,
                 arena_new(arena, uint8_t, module->node_count), 0, late_values_blank(arena, module)};
}

static EvalOptions trace_options(Trace *trace) {
  return (EvalOptions){.magnitudes = trace->magnitudes,
                       .measures = is_named_activation,
                       .bodies_run = trace->bodies_run,
                       .operations = &trace->operations};
}

void reference_run_traced(Arena *arena, const Job *job, Case *c) {
  c->expected = run_for_outputs(arena, job, c, trace_options(&c->trace), &c->trace);
}

typedef struct Tracing {
  const Job *job;
  Case *c;
  double most_operations;
} Tracing;

static void run_for_trace(void *argument) {
  const Tracing *t = argument;
  Arena *scratch = arena_open();
  EvalOptions options = trace_options(&t->c->trace);
  options.most_operations = t->most_operations;
  run(scratch, t->job, t->c, bindings_create(scratch), options);
  arena_close(scratch);
}

bool reference_trace(Arena *arena, const Job *job, Case *c, double most_operations, Error *error) {
  c->trace = trace_create(arena, job, c->subject->reference);
  return job_try(run_for_trace, &(Tracing){job, c, most_operations}, error);
}
