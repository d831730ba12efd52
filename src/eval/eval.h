// Runs a graph on the host. It is the guard's reference, the constant folder and the CPU device.
#pragma once

#include "base/report.h"
#include "ir/graph.h"

typedef struct EvalOptions {
  // Rounds each value to its storage type, and the operands of each node to its arithmetic, as a GPU engine may.
  bool simulate_precision;
  bool unchecked; // bad operands are no fault: see Node.fault
  // Sees each value of the main graph that `wants` (NULL: every one), once it is computed. The tensor does not last.
  void (*observe)(void *user, const Value *value, const HostTensor *tensor);
  bool (*wants)(void *user, const Value *value);
  // Asked about the same values, after `observe`. A tensor that it returns is copied, and used as the
  // value from then on. May be NULL.
  const HostTensor *(*substitute)(void *user, const Value *value);
  void *user;
  const struct Noise *noise; // disturbs values before they are observed; may be NULL
  // Unless it is NULL: by value id, each is raised to the largest magnitude in that float32 value, if `measures` wants
  // it. Values in bodies count too. A NaN does not.
  float *magnitudes;
  bool (*measures)(const Value *value);
  uint8_t *bodies_run;             // unless it is NULL: by node id, gains bit b once bodies[b] has run
  double *operations;              // unless it is NULL, gets the run's work, as eval/work.h counts it
  double most_operations;          // before FERRULE_LIMIT_EXCEEDED; 0 is no limit
  struct Accelerator *accelerator; // may be NULL; the same one in all of an evaluator's runs that have any
  int64_t most_iterations;         // of all loops together, before FERRULE_LIMIT_EXCEEDED; 0 is no limit
  // Unless it is NULL: where the caller will put each output. A part of the state that goes where its input is gets
  // changed there, and is not copied.
  void *const *destinations;
  Reporter *reporter; // polled for cancellation; may be NULL
} EvalOptions;

// Keeps scratch memory from one run to the next. It never changes the module, so many may share one across threads.
typedef struct Evaluator Evaluator;

Evaluator *evaluator_create(Arena *arena, const Module *module);

// `bindings` come from signature_bind, and gain the late symbols. `options` may be NULL. The outputs' data is valid
// until the evaluator's next run.
void evaluator_run(Evaluator *evaluator, Bindings *bindings, const HostTensor *inputs, HostTensor *outputs,
                   const EvalOptions *options);

// Computes a value that depends on constants alone, into `arena`. Returns false for any other value, or if it or
// something on the way to it has more than `most_elements` elements, takes many seconds, comes from an If or a Loop, or
// is hundreds of nodes away. The result's extents are known even if the value's are late, as those of a constant mask's
// OP_COMPACT are.
bool eval_constant(Arena *arena, Value *value, int64_t most_elements, HostTensor *result);
