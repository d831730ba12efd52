// What the caller asks of a build. docs/c-api.md gives each option's meaning.
#pragma once

#include "cuda/cuda.h"
#include "onnx/onnx.h"
#include "passes/passes.h"
#include "passes/state/state.h"
#include "quant/quant.h"
#include "quant/weights/weights.h"

typedef enum DeviceChoice { CHOICE_ANY, CHOICE_CPU, CHOICE_CUDA } DeviceChoice;
typedef enum GuardLevel { GUARD_OFF, GUARD_QUICK, GUARD_FULL } GuardLevel;

// The options that the guard may change to repair an engine.
typedef struct Choices {
  Precision precision;
  Vec(PrecisionPin) pins;
  const char *disabled_passes, *disabled_tactics; // names with commas between; may be NULL
} Choices;

typedef struct ValueRange {
  const char *input;
  double low, high;
  Vec(double) values; // if there are any, the input is seeded with exactly these
} ValueRange;

typedef struct PortType {
  ferrule_side side;
  const char *name;
  DType type;
} PortType;

typedef struct Options {
  Arena *arena;
  DeviceChoice device;
  bool awaits_gpu; // the CPU is chosen only because the engine that is being refitted has no GPU yet
  int ordinal;     // of the GPU; -1 if the caller named none
  int arch;        // 0 for the GPU's own
  Choices choices;
  QuantOptions quant;
  // What an earlier build calibrated, and its account of that. NULL unless the options come from an engine.
  const Scheme *scheme;
  const json_t *scales_account;
  int weight_bits, weight_block;             // 0 if not set
  WeightScheme *weight_scheme;               // applied to every import; NULL until it is chosen or read from an engine
  const WeightScheme *earlier_weight_scheme; // of the engine that is being refitted, or NULL
  const json_t *about;                       // of the engine that is being built again or verified, or NULL
  GuardLevel guard;
  bool strict, check_nans, portable;
  bool unchecked; // the option run_checks is false
  Tier tier;
  int level;
  const char *cache, *timing_cache, *dump; // NULL if not set
  Vec(ValueRange) value_ranges;
  Vec(PortType) port_types;
  StateRequest state;
  Vec(NamedRange) ranges;
  Vec(TensorSet) samples;
  ferrule_sample_fn fetch_sample; // gives `fetch_count` more
  void *fetch_user;
  int64_t fetch_count;
  TensorSet import_sample; // the first sample, or what an engine recorded of it
  Bytes record;            // with `recorded_plan`, of the GPU engine that is being refitted
  const Plan *recorded_plan;
  Reporter *reporter;
} Options;

Options *options_create(Arena *arena);
// A copy that can be changed on its own. It points into the original.
Options *options_derive(Arena *arena, const Options *options);

// Each leaves the options as they were if it fails.
void options_set(Options *options, const char *name, const char *value);
void options_set_range(Options *options, const char *input, int profile, const ShapeRange *range);
void options_add_sample(Options *options, const ferrule_tensor *inputs, int count);

// Adds the other options' samples, sample source and input ranges.
void options_take_data(Options *options, const Options *given);

// NULL if caching is off.
const char *options_cache_folder(Arena *arena, const Options *options);

const char *precision_name(Precision precision);
const char *tier_name(Tier tier);
const char *guard_level_name(GuardLevel level);

// A copy that can be changed on its own.
Choices choices_copy(const Choices *choices);

// Lists of names with commas between. NULL is the empty list.
const char *name_list_add(Arena *arena, const char *list, const char *name);
bool name_list_has(const char *list, const char *name);
