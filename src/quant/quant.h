// Calibration: from a model and samples of its inputs to a scheme. docs/quantisation.md tells the whole story.
#pragma once

#include "onnx/onnx.h"
#include "passes/passes.h"
#include "quant/scheme.h"
#include "quant/statistics.h"

typedef enum QuantGoal { GOAL_NONE, GOAL_INT8, GOAL_FP8, GOAL_BEST } QuantGoal;

#define DEFAULT_MAX_ERROR 0.1

typedef struct QuantOptions {
  QuantGoal goal;
  Method method;
  double max_error; // 0 for the default
  bool timing_only;
  const char *cache, *export_path; // NULL if not set
} QuantOptions;

// The samples that were added, and then those of the callback.
typedef struct SampleSource {
  const TensorSet *added;
  int added_count;
  ferrule_sample_fn fetch;
  void *user;
  int64_t fetched_count;
} SampleSource;

static inline int64_t sample_count(const SampleSource *source) { return source->added_count + source->fetched_count; }

// What the first gives lasts until the next call of either; what the second gives, as long as the arena. (samples.c)
TensorSet sample_get(Arena *arena, const SampleSource *source, int64_t index);
TensorSet sample_keep(Arena *arena, const SampleSource *source, int64_t index);

// The first extent of the sample's largest input, if that has more axes; or 0.
int64_t sample_rows(TensorSet sample);

// The rows that the model needs in each batch, if the sample's will not do; or 0.
int64_t rows_needed(const OnnxModel *model, const ImportOptions *import, TensorSet sample);

// Up to `most` samples for the guard. Where the model needs another batch than the samples have, their rows are dealt
// into batches of that size. Returns how many it wrote.
int samples_for_guard(Arena *arena, const SampleSource *source, const OnnxModel *model, const ImportOptions *import,
                      TensorSet *samples, int most);

typedef struct QuantRequest {
  const OnnxModel *model;
  const Module *module; // imported for the shapes of the engine
  const QuantOptions *options;
  const SampleSource *samples;
  const PrecisionPin *pins;
  int pin_count;
  bool may_choose_fp8;
  Reporter *reporter;
} QuantRequest;

// What was decided for a layer.
typedef struct LayerNote {
  const char *reason; // why it stays wide, or NULL
  double harm;        // the outputs' error if only this layer's input is quantised; NaN if that was not measured
  double gain_us;     // estimated
} LayerNote;

typedef struct Calibration {
  const Scheme *scheme;
  const char *scales_from; // "samples", "cache" or "timing-only"
  const char *method;      // NULL unless they are from samples
  int64_t calibrated_rows, held_out_rows;
  double error;     // on the rows that were held out; NaN if none were
  double max_error; // NaN if no budget applied
  Table notes;      // from a source node's name to its LayerNote
} Calibration;

// (calibrate.c)
Calibration *calibrate(Arena *arena, const QuantRequest *request);

const char *method_name(Method method);
const char *goal_name(QuantGoal goal);

// Writes the model with the scheme's Q/DQ nodes. `module` is an import of it without them. (export.c)
void scheme_export(const Scheme *scheme, const OnnxModel *model, const Module *module, const char *path);
