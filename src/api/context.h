// The state of one inference at a time.
#pragma once

#include "api/api.h"

enum { MOST_VALUE_BYTES = 256 };

// An input that was given by ferrule_context_set_value.
typedef struct HeldValue {
  int64_t *bytes; // room for MOST_VALUE_BYTES, once it has been needed
  bool is_set;
} HeldValue;

struct ferrule_context {
  Arena *arena;
  ferrule_engine *owner;
  const Engine *engine;
  const Signature *signature;

  CudaContext cuda; // NULL on the CPU, as are the next two
  Executor *executor;
  HostIo *io; // made on first use
  Evaluator *evaluator;

  int profile;
  HostTensor *inputs; // their shapes, with a rank of -1 until one is set, and the caller's addresses
  HeldValue *values;  // by input
  void **output_addresses;
  ferrule_state *state; // may be NULL
  int first_row;
  Bindings *bindings;
  bool bound; // to the present shapes
  int64_t run_counter;
  ferrule_allocate_fn allocate;
  void *allocate_user;
  Reporter reporter;

  HostTensor *results; // of the latest run on the host's memory
  ferrule_tensor *public_results;
  Arena *seeded; // holds what ferrule_context_seed_inputs gave
};

// Makes the context's CUDA context current, if it has one.
void context_enter(const ferrule_context *context, DeviceScope *scope);
void context_leave(const ferrule_context *context, DeviceScope *scope);

// Binds the present shapes and the run counter. Fails if a shape is not set.
void context_bind(ferrule_context *context);

// Copies the value of an input whose shape is set.
void context_hold_value(ferrule_context *context, int input, const void *value);

// Checks the caller's tensors, and puts them in the signature's order. Those left out have no type.
HostTensor *context_gather(Arena *arena, const ferrule_context *context, const ferrule_tensor *tensors, int32_t count);
// Fills in those that were left out.
void context_seed(Arena *arena, const ferrule_context *context, HostTensor *inputs);
// Makes the shapes of a whole set of inputs the present ones, and binds them.
void context_adopt_shapes(ferrule_context *context, const HostTensor *inputs);

// Within context_enter.
HostIo *context_staging(ferrule_context *context);

// ---- Faults of queued runs (context_faults.c) ----

// Logs and returns the fault of a run that has ended, or NULL if there is none left to report.
const char *context_take_fault(ferrule_context *context);
// Fails if there is one.
void context_require_no_earlier_fault(ferrule_context *context);
