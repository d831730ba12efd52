// The inside of an Executor, and the state of one of its runs.
#pragma once

#include "base/table.h"
#include "runtime/schedule.h"

// Device memory of the executor's own that is replaced when it is too small.
typedef struct Store {
  DeviceBlock *block; // NULL until it is first needed
  bool captured;      // a graph of the caller's may point into it, so it has to last as long as the executor
} Store;

// An input or an output.
typedef struct Endpoint {
  DeviceAddress given;
  Bytes value; // see executor_set_value
  Store staging;
  // Of the current run:
  DeviceAddress destination; // the given address, or the allocator's
  int64_t bytes;             // -1 while it is unknown
  bool staged;
} Endpoint;

struct Executor {
  Arena *arena;
  const Program *program;
  Bindings *bindings;
  ScheduleCache *schedules;
  CudaStream private_stream;
  Endpoint *endpoints;
  uint64_t *slots; // 0 for an input or output that has no address yet
  OutputAllocator allocate;
  void *allocator_user;
  DeviceAddress given_memory;
  size_t given_bytes;
  Store activations;
  int *homes;                // for each buffer, the one whose memory it has: see STEP_SWAP
  Store *growing;            // for each buffer
  DeviceAddress *counters;   // for each buffer
  DeviceAddress status;      // see BUFFER_STATUS
  volatile uint32_t *report; // pinned: the word of BUFFER_REPORT, and one to download the status into; may be NULL
  DeviceAddress nowhere;     // a valid address for empty tensors
  uint8_t *arguments;        // for launches that are not recorded
  int64_t *values;           // for STEP_BIND
  int64_t *read_back;        // pinned; NULL until it is first needed
  Table plugin_states;       // External -> PluginState
  CudaEvent marks[2];        // NULL until they are first needed
};

typedef struct Enqueue {
  Executor *executor;
  Schedule *schedule;
  CudaStream stream;
  bool capturing; // the caller is capturing `stream`
  StepObserver observe;
  void *observer_user;
} Enqueue;

// ---- Memory (run_memory.c) ----

// Gives the arena, the inputs and the outputs of known size their slots, and queues the staging of inputs.
void run_place(const Enqueue *run);
// Fails if the recording uses an input or an output that has no address.
void run_check_addresses(const Enqueue *run, const Recording *recording);
// Queues the copies of staged outputs to their destinations.
void run_deliver(const Enqueue *run);

// A buffer's memory in the current run.
typedef struct Region {
  int slot; // -1 if it never moves, or moves only in steered runs
  DeviceAddress start;
  int64_t bytes;
} Region;

Region run_region(const Enqueue *run, int buffer);
void run_allocate(const Enqueue *run, int buffer, int64_t bytes, int64_t kept);

// ---- Steps (run_steps.c) ----

// True if the host has what a STEP_READ would wait for. `values` gets that, or else zeros.
bool run_knows_values(const Enqueue *run, const Step *read, int64_t *values);

// Follows the plan, queuing each step as it comes.
void run_steps(const Enqueue *run);

// Follows the plan without queuing anything. Returns NULL if the steps depend on more than the shapes, or are too many.
Recording *run_record(const Enqueue *run);

// Waits, and fails with the fault that the unfinished run has met, if there is one. It is then cleared. (faults.c)
void run_raise_fault(const Enqueue *run);

// ---- Timing (profile.c) ----

// Queues the command, waits, and tells the run's observer. It may run many times.
void run_observe_command(const Enqueue *run, const Command *command);
// The same for each command of the run's recording, which is up to date. `replay` queues the whole run.
void run_observe_recording(const Enqueue *run, void (*replay)(const Enqueue *run));
