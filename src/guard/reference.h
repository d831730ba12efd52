// Running the model as it was imported: what engines are compared with.
#pragma once

#include "job/job.h"

// What a run of the reference showed besides its outputs.
typedef struct Trace {
  float *magnitudes;   // see EvalOptions; NULL unless the job needs them
  uint8_t *bodies_run; // likewise
  double operations;
  LateValues late_sizes;
} Trace;

// One set of inputs, and what the reference made of it.
struct Case {
  const Subject *subject;
  int profile;
  HostTensor *inputs;
  Expected *expected;
  Trace trace;
  bool cached; // `expected` came from the cache
  // If it is set, `inputs` repeat the few rows of that smaller case, and `expected` repeats its results.
  Case *rows;
  bool too_large; // the reference cannot run the whole batch in the memory that there is
  bool confirmed; // see case_confirm
  bool blank;     // no output shows anything, as when a detector finds nothing in noise
  // See judge.c.
  Difference *sensitivity; // NULL until it is needed
  bool has_floors;
};

// ---- reference.c ----

// From this call until the arena is freed, runs of the reference share their memory and the GPU's copy of the weights.
// It does nothing if an earlier call still holds.
void reference_hold(Arena *arena, const Job *job);

// `options` may give the observer.
Expected *reference_run(Arena *arena, const Job *job, const Case *c, EvalOptions options);

// An empty trace.
Trace trace_create(Arena *arena, const Job *job, const Module *module);
// Sets the case's `expected` and fills its empty trace.
void reference_run_traced(Arena *arena, const Job *job, Case *c);

// Runs the reference for its trace alone. Returns false if the model refuses the inputs, or would take more than
// `most_operations`, unless that is 0.
bool reference_trace(Arena *arena, const Job *job, Case *c, double most_operations, Error *error);

// Fills in `expected` and `trace`, in `arena`. Slow results are cached by content. (reference_cache.c)
void reference_compute(Arena *arena, const Job *job, Case *c, bool may_read_cache);

// ---- reference_rows.c ----

// If the inputs are a large batch and the model can be imported for a small one, replaces them with their first few
// rows, repeated, and sets c->rows.
void rows_reduce(Arena *arena, const Job *job, Case *c);
// Sets c->expected from c->rows->expected.
void rows_expand(Arena *arena, Case *c);
// Overwrites the inputs of `part`, which rows_reduce made of `whole`, with the rows from `first` on. Returns the row
// after those, or 0 if it was the last.
int64_t rows_take(Case *part, const Case *whole, int64_t first);
