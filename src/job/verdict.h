// What the guard found. docs/c-api.md gives the JSON.
#pragma once

#include "runner/compare.h"
#include "runner/json.h"

typedef enum VerdictStatus { VERDICT_UNCHECKED, VERDICT_PASSED, VERDICT_REPAIRED, VERDICT_FAILED } VerdictStatus;

// Where a graph runs. The last two are the host's stand-ins for a GPU: with its rounding, and without.
typedef enum Place { ON_CPU, ON_GPU, ON_SIMULATION, ON_EXACT_SIMULATION } Place;

typedef struct Culprit {
  const char *kind, *name;
} Culprit;

typedef struct Departure {
  const Value *value; // of the reference; NULL if nothing departs
  const char *name;
  double relative;
} Departure;

typedef Vec(const char *) Sentences;

typedef struct Verdict {
  Arena *arena;
  const Signature *signature;
  VerdictStatus status;
  Place place;
  bool seeded;
  bool calibrated;     // the reference is the model as calibration quantised it
  double source_error; // and that is this far from the model itself; NaN if it was not measured
  int kernels_checked;
  Limits limits;
  Vec(const HostTensor *) runs; // the inputs of each
  Difference *outputs;          // the worst of the runs; NULL if there were none
  const char **excuses;         // for each output, why it is not held to the limits, or NULL
  Sentences unchecked;
  const char *blind_spot; // what the summary must own up to, or NULL
  const char *miss;       // the first thing that was wrong, or NULL
  Departure departure;
  Vec(Culprit) culprits;
} Verdict;

// Adds a sentence about what was not checked, unless it is there already.
void verdict_note(Verdict *verdict, const char *format, ...) PRINTF_LIKE(2);

const char *verdict_summary(const Verdict *verdict);
void verdict_write(json_t *object, const Verdict *verdict);
