// Builds small graphs on seeded inputs and runs them in the evaluator.
#pragma once

#include "eval/eval.h"
#include "ir/ops.h"
#include "unit.h"

enum { TRIAL_MOST_TENSORS = 8 };

typedef struct Trial {
  Arena *arena;
  Graph *g;
  Bindings *bindings;
  Evaluator *evaluator;
  EvalOptions options;
  uint64_t seed;
  HostTensor inputs[TRIAL_MOST_TENSORS], outputs[TRIAL_MOST_TENSORS];
} Trial;

#define DIMS(...) COUNT_OF(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})

Trial *trial_create(Arena *arena, uint64_t seed);
int64_t trial_random(Trial *trial, int64_t least, int64_t most);
// An input of small whole numbers, whose sums and products are exact in any order.
Value *trial_input(Trial *trial, DType type, int rank, const int64_t *dims);
Value *trial_input_of(Trial *trial, DType type, int rank, const int64_t *dims, const double *elements);
// Makes these the graph's outputs, and runs it. `trial_rerun` takes a Trial, and suits assert_fails().
void trial_run(Trial *trial, Value *const *outputs, int count);
void trial_rerun(void *trial);

static inline double element_of(const HostTensor *x, int64_t i) { return element_get_double(x->type, x->data, i); }
void assert_same_number(double actual, double expected);
void assert_elements(const HostTensor *x, const double *expected, int64_t count);
#define ELEMENTS(...) (const double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__}))
