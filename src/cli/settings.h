// What the command line asks for, in either spelling.
#pragma once

#include <string.h>

#include "cli/files/picture.h"
#include "cli/tensor.h"

// Bits, so that a flag can list the commands that take it.
typedef enum CommandBit {
  for_build = 1,
  for_run = 2,
  for_bench = 4,
  for_inspect = 8,
  for_verify = 16,
  for_test = 32,
  for_trtexec = 64,
  for_refit = 128,
  for_eval = 256,
  for_all = 511, // that take a model
  for_selftest = 512,
} CommandBit;

typedef enum ShapeRole { shape_min, shape_opt, shape_max, shape_in_use } ShapeRole;

typedef struct ShapeFlag {
  const char *flag;
  const char *pattern; // an input's name, perhaps with one *; NULL for the first input
  ShapeRole role;
  int profile, rank;
  const int64_t *dims;
} ShapeFlag;
typedef Vec(ShapeFlag) ShapeFlags;

// For ferrule_options_set.
typedef struct LibraryOption {
  const char *flag, *name, *value;
} LibraryOption;

typedef Vec(double) Numbers;

// A number that was not given is negative.
typedef struct Settings {
  Arena *arena;
  struct Ledger *ledger;
  CommandBit command;
  Texts operands;
  bool help, json, verbose, quiet;

  Vec(LibraryOption) options;
  const char *only; // the parts of the self-test
  ShapeFlags shapes;
  int shape_profile; // the one that the next shape flags belong to
  int profile_in_use;
  const char *output, *model, *samples;

  Texts plugins, weights;

  Texts inputs; // each FILE or NAME=FILE
  ResizeMode resize;
  Numbers mean, deviation;
  bool bgr;
  const char *output_folder, *labels, *html;
  int top;

  int iterations;
  double duration_s, warm_up_ms;
  bool transfers, no_graph, per_kernel;

  double rtol, atol;
  int jobs;

  struct {
    const char *load_engine, *refit_model, *export_output, *export_times, *export_profile, *export_layers;
    Texts raw_inputs, raw_references;
    Texts formats[2];        // by side
    Vec(LibraryOption) pins; // each is a flag, a layer's name and a precision or NULL
    const char *accuracy_algorithm;
    double accuracy_threshold; // 0 if none is given
    const char *lowering_flag; // one that allows a narrower type than the model's
    bool strongly_typed, unconstrained;
    Numbers percentiles;
    int precision_rank, streams, averaged_runs;
    bool skip_inference, dump_output, dump_layers, dump_profiles, dump_weights, dump_raw, dump_version;
  } trtexec;
} Settings;

// The setting that counts for a library option that takes one value, or NULL.
static inline const LibraryOption *last_option(const Settings *settings, const char *name) {
  for (int i = settings->options.count; i-- > 0;)
    if (!strcmp(settings->options.items[i].name, name)) return &settings->options.items[i];
  return NULL;
}
