// The rewrites that take an imported graph to what a back end compiles.
#pragma once

#include "base/report.h"
#include "base/table.h"
#include "ir/graph.h"
#include "target/target.h"

typedef enum Precision { PRECISION_FP32, PRECISION_TF32, PRECISION_FP16, PRECISION_BF16 } Precision;

// The precision of the source nodes whose names match a pattern, in which * stands for any text.
typedef struct PrecisionPin {
  const char *pattern;
  Precision precision;
  bool optional; // it may match nothing
} PrecisionPin;

// What became of a product in a quantised graph. On the CPU, what would have on a GPU.
typedef struct ProductOutcome {
  Origin origin;
  DType type;         // of its input's codes; DTYPE_NONE if it multiplies floats,
  const char *reason; // and then why
  Size multiply_adds;
} ProductOutcome;
typedef Vec(ProductOutcome) ProductOutcomes;

typedef struct PassOptions {
  bool for_gpu;
  unsigned abilities; // the Ability bits of the kernels that the back end may use
  // Filled, in the module's arena, if the graph quantises anything or is `calibrated`. May be NULL.
  ProductOutcomes *products;
  bool calibrated;
  Precision precision;
  // From a value's name to a `const double *`: the largest magnitude that the reference saw in it. May be NULL.
  const Table *magnitudes;
  const PrecisionPin *pins; // the last that matches a node holds; one that matches none is refused
  int pin_count;
  const char *disabled;    // names of passes, separated by commas; may be NULL
  const char *dump_folder; // receives the graph after each pass; may be NULL
  bool verify;             // runs the verifier after each pass
  Reporter *reporter;
} PassOptions;

void passes_run(Module *module, const PassOptions *options);

int passes_count(void);
const char *passes_name(int index);
