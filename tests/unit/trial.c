#include "trial.h"

#include <math.h>

Trial *trial_create(Arena *arena, uint64_t seed) {
  Trial *trial = arena_new(arena, Trial, 1);
  Module *module = module_create(arena);
  *trial = (Trial){.arena = arena,
                   .g = module->graph,
                   .bindings = bindings_create(arena),
                   .evaluator = evaluator_create(arena, module),
                   .seed = seed};
  return trial;
}

int64_t trial_random(Trial *trial, int64_t least, int64_t most) {
  return least + (int64_t)(random_next(&trial->seed) % (uint64_t)(most - least + 1));
}

Value *trial_input_of(Trial *trial, DType type, int rank, const int64_t *dims, const double *elements) {
  HostTensor *input = &trial->inputs[trial->g->inputs.count];
  *input = (HostTensor){.type = type, .rank = rank};
  for (int axis = 0; axis < rank; ++axis) input->dims[axis] = dims[axis];
  input->data = arena_alloc(trial->arena, host_tensor_bytes(input), 1);
  for (int64_t i = 0, count = host_tensor_count(input); i < count; ++i)
    element_set_double(type, input->data, i, elements ? elements[i] : (double)trial_random(trial, -4, 4));
  const Shape shape = shape_of_ints(rank, dims);
  return op_input(trial->g, type, &shape);
}

Value *trial_input(Trial *trial, DType type, int rank, const int64_t *dims) {
  return trial_input_of(trial, type, rank, dims, NULL);
}

void trial_rerun(void *argument) {
  Trial *trial = argument;
  evaluator_run(trial->evaluator, trial->bindings, trial->inputs, trial->outputs, &trial->options);
}

void trial_run(Trial *trial, Value *const *outputs, int count) {
  op_output(trial->g, outputs, count);
  trial_rerun(trial);
}

void assert_same_number(double actual, double expected) {
  if (actual == expected || (isnan(actual) && isnan(expected))) return;
  print_error("%.17g is not %.17g\n", actual, expected);
  assert_true(false);
}

void assert_elements(const HostTensor *x, const double *expected, int64_t count) {
  assert_int_equal(host_tensor_count(x), count);
  for (int64_t i = 0; i < count; ++i) assert_same_number(element_of(x, i), expected[i]);
}
