// What a compilation chose, kept in its engine so that a refit needs neither the tuner nor, for kernels that stay the
// same, the compiler. docs/formats.md gives the encoding.
#pragma once

#include "cuda/tune/timing_cache.h"

typedef struct Record {
  Target target;
  Vec(Timing) choices; // of every problem; the time is 0 where the cost model chose
} Record;

// Of a finished backend.
Bytes record_write(const Backend *backend);

// Of options->record and options->recorded_plan. Gives the compiler that plan's cubins.
Record *record_read(Arena *arena, const CudaOptions *options, struct Compiler *compiler);
