// The memory of an engine's state, and its part in a context's runs.
#pragma once

#include "api/context.h"

typedef struct HeldPart {
  HostTensor whole; // all its rows; `data` is on the engine's device
  int row_axis;     // -1 if it has none
  Arena *memory;
  size_t room;
} HeldPart;

struct ferrule_state {
  Arena *arena;
  ferrule_engine *owner;
  const Signature *signature;
  CudaContext cuda;  // NULL on the CPU
  atomic_int owners; // the caller, and each context that has it
  int rows;
  Size row_extent; // in the signature; 0 if the parts have no axis for rows
  int64_t capacity;
  HeldPart *parts;
  HeldPart *lengths_part; // NULL if nothing grows
  // By row. The device has the true lengths: a run that meets a fault leaves those, and still adds to these.
  int64_t *lengths;
  bool may_be_ahead; // a fault has been seen since they were read, or could go unseen
  bool has_run;      // since it was made or reset
};

// ---- state.c. Those with a stream need the state's CUDA context to be current ----

// Binds the capacity, and the rows unless `keeps_rows`.
void state_bind_extents(const ferrule_state *state, Bindings *bindings, bool keeps_rows);
// Gives a part this shape, and fills it with zeros.
void state_reshape_part(ferrule_state *state, HeldPart *part, HostTensor shape, CudaStream stream);
// Waits, and reads the lengths from the device.
void state_read_lengths(ferrule_state *state, CudaStream stream);
// The bytes from one row to the next.
size_t held_row_bytes(const HeldPart *part);

// ---- context_state.c. These do nothing for a context without a state ----

// Sets the types and shapes of the inputs that the state gives, to suit the others.
void context_shape_state(const ferrule_context *context, HostTensor *inputs);
// For a context that is bound, and entered. Fails unless the run fits the state, and sets the addresses of its parts.
void context_lend_state(ferrule_context *context, CudaStream stream);
// After the run has been queued.
void context_advance_state(const ferrule_context *context);
