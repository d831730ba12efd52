// The state of one build or verification, and the making of candidates: the graphs and plans that it considers.
#pragma once

#include "cuda/audit.h"
#include "engine/engine.h"
#include "ir/sizes/late.h"
#include "job/options.h"
#include "job/verdict.h"

// One way to import the model. Every import of it numbers its values alike.
typedef struct Subject {
  ImportOptions import;
  Module *reference; // as imported, and never optimised
} Subject;

typedef struct Case Case;

// See reference_hold.
typedef struct HeldRunner {
  Arena *arena;
  Runner *runner;
} HeldRunner;

// It holds nothing if `low` is above `high`.
typedef struct Span {
  double low, high;
} Span;

typedef struct Job {
  Arena *arena;
  Model model;
  const Options *options;
  Place place; // ON_GPU only while that GPU's context is current
  int arch;
  const char *cache_folder; // may be NULL
  bool verifying;           // the engine exists already
  Subject subject;
  const Scheme *scheme;           // applied to every import; may be NULL
  const Calibration *calibration; // NULL unless this job made the scheme
  TensorSet fixed;                // the inputs whose values are built in
  Vec(Case *) cases;
  RunnerGpu *gpu; // NULL unless the place is ON_GPU
  HeldRunner *held;
  bool may_use_fp16; // here, or on a GPU that the engine moves to
  Magnitudes magnitudes;
  LateValues late_sizes;    // at which the layers that they size are tuned
  Span *sampled, *recalled; // for each input: its range in the samples, and in those of the engine's earlier builds
  Table bodies_run;         // from a description of each branch or loop body that ran to the first Case that ran it
  const char *untaken;      // one that computes something and never ran, or NULL
  int seed_variation;       // the one that the model accepted
  Verdict verdict;
} Job;

// Imports the reference. `arch` is 0 for the CPU.
Job *job_create(Arena *arena, Model model, const Options *options, Place place, int arch);

static inline bool job_is_calibrated(const Job *job) { return job->scheme || job->calibration; }

static inline SampleSource options_samples(const Options *options) {
  return (SampleSource){options->samples.items, options->samples.count, options->fetch_sample, options->fetch_user,
                        options->fetch_count};
}

// The model as the engine should compute it.
Module *job_import(Arena *arena, const Job *job, const ImportOptions *import);

// The Ability bits of the kernels that the engine may use with these choices. The CPU stands in for any GPU.
unsigned job_abilities(const Job *job, const Choices *choices);

// Returns false if `body` fails in a way that says something about the model, its inputs or a candidate. Failures of
// the machine, and cancellation, are raised again.
bool job_try(void (*body)(void *), void *argument, Error *error);

// For builds on the side, which can be cancelled but say nothing. NULL if the reporter takes no progress.
Reporter *job_quiet_reporter(Arena *arena, Reporter *reporter);

// Values of a subject's reference.
typedef Vec(const Value *) Probes;

// How much of the tuner's work a candidate needs: all, that for the tuned shapes, or none.
typedef enum Tuning { TUNING_AS_ASKED, TUNING_FOR_TIMING, TUNING_NONE } Tuning;

typedef struct Candidate {
  const Subject *subject;
  Choices choices;
  Place place;
  Probes probes; // extra outputs, after the model's
  Tuning tuning;
  Audit *audit; // may be NULL
  bool checks_nans;
  bool keeps_ports; // its state is not made resident, nor is that of one with probes
  bool is_final;    // it may become the engine, so its passes and kernels are reported

  const Module *module; // optimised; NULL once compiled
  const Plan *plan;     // NULL until then
  Precision rounding;
  ProductOutcomes products;
  CudaOutcome outcome;
} Candidate;

// Completes a candidate whose first fields are set: compiles it too if it is to run on the GPU.
void candidate_build(Arena *arena, const Job *job, Candidate *candidate);
void candidate_compile(const Job *job, Candidate *candidate);

// The outputs and the probes, in `arena`.
HostTensor *candidate_run(Arena *arena, const Job *job, const Candidate *candidate, int profile,
                          const HostTensor *inputs);

// Of all loops together, in one run of the guard.
enum { GUARD_MOST_ITERATIONS = 1000000 };
