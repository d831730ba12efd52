// Calibration: from a model and samples of its inputs to a scheme. docs/quantisation.md tells the whole story.
#pragma once

#include "onnx/onnx.h"
#include "passes/passes.h"
#include "quant/scheme.h"
#include "quant/statistics.h"
#include "runner/magnitudes.h"
#include "runner/runner.h"
#include "runner/samples.h"
#include "runner/seed.h"
#include "target/target.h"

typedef enum QuantGoal { GOAL_NONE, GOAL_INT8, GOAL_FP8, GOAL_BEST } QuantGoal;

#define DEFAULT_MAX_ERROR 0.1

// The largest magnitude that a tensor's codes are to stand for.
typedef struct DynamicRange {
  const char *tensor;
  double limit;
} DynamicRange;

typedef struct QuantOptions {
  QuantGoal goal;
  Method method;
  double max_error; // 0 for the default
  bool timing_only;
  const char *cache, *export_path; // NULL if not set
  Vec(DynamicRange) ranges;        // they override the cache and the samples
} QuantOptions;

typedef struct KernelTime {
  Vec(const char *) nodes; // the names of its source nodes
  double microseconds;
  double operations, bytes; // the least that it needs
} KernelTime;

typedef struct EngineTimes {
  double total; // of a run, in microseconds; NaN if the engine could not be timed
  Vec(KernelTime) kernels;
} EngineTimes;

typedef struct QuantRequest {
  const OnnxModel *model;
  const Module *module; // imported for the shapes of the engine
  const QuantOptions *options;
  const SampleSource *samples;
  const Seed *seeds; // for each input, where there are no samples
  Bindings *seed_shapes;
  const PrecisionPin *pins;
  int pin_count;
  unsigned abilities; // of the engine's kernels
  Target target;
  RunnerGpu *gpu;         // may be NULL
  Magnitudes *magnitudes; // gains those of all the samples
  // Builds the engine with a scheme, or in FP16 for NULL, and times it. Unless it is `thorough`, the tuner tries few
  // configurations. NULL if there is no GPU to time it on.
  EngineTimes (*time_engine)(void *user, Arena *arena, const Scheme *scheme, bool thorough);
  void *user;
  Reporter *reporter;
} QuantRequest;

// What was decided for a layer.
typedef struct LayerNote {
  const char *reason; // why it stays wide, or NULL
  double harm;        // the outputs' error if only this layer's input is quantised; NaN if that was not measured
  double gain_us;     // measured if the engines were timed, and else estimated
  bool over_budget;   // that is the reason
} LayerNote;

typedef struct Calibration {
  const Scheme *scheme;
  const char *scales_from; // "samples", "cache", "ranges" or "timing-only"
  const char *method;      // NULL unless they are from samples
  int64_t calibrated_rows, held_out_rows;
  const char *measured_on;   // "held-out samples", "calibration samples" or "seeded data"; NULL if the error was not
  double error;              // NaN if it was not measured
  double max_error;          // NaN if no budget applied
  double fp16_us, chosen_us; // the times of a run; NaN if they were not measured
  Table notes;               // from a source node's name to its LayerNote
} Calibration;

// (calibrate.c)
Calibration *calibrate(Arena *arena, const QuantRequest *request);

// The largest magnitude that the dynamic ranges or the cache give a tensor, or 0. (tensorrt_cache.c)
double quant_given_range(const QuantOptions *options, const char *tensor);

const char *method_name(Method method);
const char *goal_name(QuantGoal goal);

// Writes the model with the scheme's Q/DQ nodes. `module` is an import of it without them. (export.c)
void scheme_export(const Scheme *scheme, const OnnxModel *model, const Module *module, const char *path);
