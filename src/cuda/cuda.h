// Compiles an optimised graph into a plan for one GPU architecture.
#pragma once

#include "base/report.h"
#include "ir/graph.h"
#include "plan/plan.h"
#include "target/target.h"

// The fastest kinds of kernel to consider.
typedef enum Tier { TIER_HOPPER, TIER_PORTABLE, TIER_GENERIC } Tier;

typedef struct CudaOptions {
  int arch;     // 90 for sm_90
  bool use_gpu; // the current CUDA context is on such a GPU: candidates are checked and timed on it
  Tier tier;
  int level; // how many candidates are checked and timed: none at 0, all at 5
  // The plan is only to be timed. Its candidates are not checked, and the rest of a range takes the choices of the
  // tuned shapes. At level 1 each layer and each fusion is timed in one configuration.
  bool for_timing;
  bool follows_trials;      // such plans have used up part of the time that a build may take
  bool strict;              // a candidate that gives a wrong result fails the build, and is not just passed over
  bool unchecked;           // kernels record no faults
  bool check_nans;          // a run fails at the first kernel that writes a NaN
  const char *disabled;     // names of tactics, separated by commas; may be NULL
  const char *cache_folder; // for compiled kernels and timings; may be NULL
  const char *timing_cache; // a file that is used for timings instead; may be NULL
  // To refit: an earlier outcome's record, and its plan. Nothing is timed, and that plan's cubins are used again.
  Bytes record;
  const Plan *recorded_plan;
  struct Audit *audit; // see cuda/audit.h; may be NULL
  Reporter *reporter;
} CudaOptions;

typedef struct CudaOutcome {
  int kernels_checked;       // chosen kernels that were compared with the generic ones, now or when they were cached
  Vec(const char *) tactics; // the names of the tactics in the plan that could be disabled
  Vec(const char *) slow_products; // for each reason why products run on generic kernels, a sentence
  Bytes record;                    // see cuda/tune/record.h
} CudaOutcome;

// The Ability bits of the tactics that `arch`, `tier` and `disabled` allow. (tactics.c)
unsigned cuda_abilities(const CudaOptions *options);

// The plan is in the module's arena and shares its sizes. The graph is changed on the way.
Plan *cuda_compile(Module *module, const CudaOptions *options, CudaOutcome *outcome);
