// Running the model as it was imported: what engines are compared with.
#pragma once

#include "eval/eval.h"
#include "job/job.h"

// One set of inputs, and what the reference made of it.
struct Case {
  const Subject *subject;
  int profile;
  HostTensor *inputs;
  Expected *expected;
  double *magnitudes; // by value id, negative where none was seen; NULL for a CPU engine
  bool cached;        // `expected` came from the cache
  // If it is set, `inputs` repeat the few rows of that smaller case, and `expected` repeats its results.
  Case *rows;
  bool too_large;          // the reference cannot run the whole batch in the memory that there is
  bool confirmed;          // see case_confirm
  Difference *sensitivity; // see judge.c; NULL until it is needed
};

// `options` may give the callbacks.
Expected *reference_run(Arena *arena, const Job *job, const Case *c, EvalOptions options);

// Fills in `expected` and `magnitudes`, in `arena`. Slow results are cached by content. (reference_cache.c)
void reference_compute(Arena *arena, const Job *job, Case *c, bool may_read_cache);

// If the inputs are a large batch and the model can be imported for a small one, overwrites them with their first few
// rows, repeated, and sets c->rows. (reference_rows.c)
void rows_reduce(Arena *arena, const Job *job, Case *c);
// Sets c->expected from c->rows->expected.
void rows_expand(Arena *arena, Case *c);

// ---- Cases (cases.c) ----

// Makes the job's cases from the samples or from seeds, and its magnitudes. The verdict notes what could not be made.
void cases_prepare(Job *job);

// After a miss: runs the reference itself where the cache or repeated rows stood in for it, if memory allows. Returns
// false if there was nothing to do.
bool case_confirm(Job *job, Case *c);
