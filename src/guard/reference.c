#include "guard/reference.h"

#include "runner/tensors.h"

Expected *reference_run(Arena *arena, const Job *job, const Case *c, EvalOptions options) {
  const Module *module = c->subject->reference;
  const Node *output = graph_output(module->graph);
  Arena *scratch = arena_open();
  Bindings *bindings = bindings_create(scratch);
  HostTensor *outputs = arena_new(scratch, HostTensor, output->input_count);
  signature_bind(&module->signature, c->profile, c->inputs, bindings);
  options.most_iterations = GUARD_MOST_ITERATIONS;
  options.reporter = job->options->reporter;
  evaluator_run(evaluator_create(scratch, module), bindings, c->inputs, outputs, &options);
  Expected *expected = arena_new(arena, Expected, output->input_count);
  for (int i = 0; i < output->input_count; ++i)
    expected[i] = (Expected){tensor_clone(arena, &outputs[i]), concat_parts(arena, output->inputs[i], bindings)};
  arena_close(scratch);
  return expected;
}
