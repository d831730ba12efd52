// Weight-only quantisation: large matrices are rounded to 4 or 8 bits in blocks, and what they multiply stays in
// floats. Applied to the imported graph, a weight scheme makes the graph of a model that came so. docs/quantisation.md
// has more.
#pragma once

#include "passes/passes.h"
#include "quant/weights/matrices.h"
#include "runner/compare.h"
#include "runner/json.h"
#include "runner/runner.h"

enum { DEFAULT_WEIGHT_BLOCK = 32 };

typedef struct WeightChoice {
  const char *key;      // see Matrix
  int bits;             // 0 if it stays wide
  const Blocks *blocks; // NULL until it is first applied
} WeightChoice;

typedef struct WeightScheme {
  Arena *arena; // of the blocks, which must outlive every graph that the scheme is applied to
  int block;
  Vec(WeightChoice) choices;
  const json_t *account; // the engine's description has it as "weight_quantisation"
} WeightScheme;

// Fails with FERRULE_INVALID_ARGUMENT if the scheme is not for this model. NULL changes nothing. (scheme.c)
void weight_scheme_apply(WeightScheme *scheme, Module *module);

// The account names each choice, so it is all that an engine keeps. (scheme.c)
WeightScheme *weight_scheme_read(Arena *arena, const json_t *account);

// One set of inputs on which the error is measured, and what the model made of it.
typedef struct WeightTrial {
  int profile;
  const HostTensor *inputs;
  const Expected *expected;
  const uint8_t *bodies_run; // see EvalOptions
  double operations;
} WeightTrial;

typedef Vec(WeightTrial) WeightTrials;

typedef struct WeightRequest {
  Module *module; // as imported; the search changes it
  int bits, block;
  double max_error;
  WeightTrials trials;
  const char *measured_on;
  const WeightScheme *earlier; // no matrix gets fewer bits than it had there; may be NULL
  const PrecisionPin *pins;
  int pin_count;
  int64_t most_iterations;
  RunnerGpu *gpu; // may be NULL
  Reporter *reporter;
} WeightRequest;

// The mix of fewest bytes that it can find within the budget. (choose.c)
WeightScheme *weight_scheme_choose(Arena *arena, const WeightRequest *request);
