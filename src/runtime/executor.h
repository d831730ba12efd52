// Following a plan on a GPU. Everything here runs with the right CUDA context current: see runtime/device.h.
#pragma once

#include "plan/plan.h"

// A plan's kernels and weights, loaded into one CUDA context. Threads may share it. It is unloaded with the arena,
// and the plan must last as long.
typedef struct Program Program;

Program *program_load(Arena *arena, const Plan *plan);

// The same program with its own copy of each weight of more than `least_bytes`. `program` must last as long.
Program *program_with_copied_weights(Arena *arena, const Program *program, size_t least_bytes);

// One inference at a time: bindings, addresses, activations and captured graphs. It is released with the arena.
typedef struct Executor Executor;

Executor *executor_create(Arena *arena, Program *program);

// Bind the symbols that are not late here before a run. Afterwards the late ones are bound too.
Bindings *executor_bindings(Executor *executor);

void executor_set_input(Executor *executor, int index, uint64_t address);
// After executor_set_input: the input's bytes on the host, so that a shape or a branch that depends on them needs no
// wait. They must last until the enqueue. If the input has no address, they are also uploaded for the kernels.
void executor_set_value(Executor *executor, int index, const void *bytes, size_t size);
// The output of a part of the state may be where its input is.
void executor_set_output(Executor *executor, int index, uint64_t address);

// Asked for the memory of an output of late size, unless that output has an address. Returns 0 to fail the run.
typedef uint64_t (*OutputAllocator)(void *user, int output, size_t bytes);
void executor_set_allocator(Executor *executor, OutputAllocator allocate, void *user);

// The caller's memory for the activations, or 0 for the executor's own.
void executor_set_memory(Executor *executor, uint64_t address, size_t bytes);

typedef enum LaunchMode {
  LAUNCH_AUTOMATIC, // directly at first; from a CUDA graph once the shapes repeat
  LAUNCH_DIRECTLY
} LaunchMode;

// `stream` is a CUstream, which the caller may be capturing.
void executor_enqueue(Executor *executor, void *stream, LaunchMode mode);

// The message of a fault that a finished run has met, or NULL. Each is returned once. It calls no driver function.
const char *executor_take_fault(Executor *executor);

typedef struct StepTimes {
  // Microseconds within a whole run, whose steps add up to its time; or `alone`, in a run that data steers.
  double within;
  double alone; // repeated back to back, so with its operands and its code in the caches
} StepTimes;

// Reports the times of each step that works on the device. Steps are repeated to time them, so the outputs may be
// wrong.
typedef void (*StepObserver)(void *user, const Step *step, StepTimes times);
void executor_profile(Executor *executor, void *stream, StepObserver observe, void *user);
