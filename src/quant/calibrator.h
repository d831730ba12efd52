// What the steps of calibration share.
//
// Calibration finds the sites, which are the tensors that convolutions and matmuls read. It runs the model on the
// samples to gather each site's statistics, proposes scales for each, and assembles those into a scheme. It then
// measures the scheme's error on held-out samples, and returns sites to FP16 ("widens" them) until that is within the
// budget.
//
// A code is a quantised value. A unit is the piece of the samples that is run at once, usually one row of a batch. A
// channel's spread is the equalising factor by which it is divided, and by which its weights are multiplied.
#pragma once

#include "quant/rows.h"

typedef enum Format { FORMAT_INT8, FORMAT_FP8, FORMAT_WIDE } Format;

// A tensor's scales in one format, and those of its layers.
typedef struct Proposal {
  SchemeTensor tensor;
  double noise; // the predicted power of the error in the layers' results, as a share of theirs
} Proposal;

// A tensor that convolutions or matmuls read. Those layers are quantised together or not at all.
typedef struct Site {
  Value *value;
  Vec(const Layer *) layers;
  bool residual;          // see SchemeTensor
  Statistics *statistics; // NULL without samples
  Statistics *ungated;    // those of layer_ungated_input(), or NULL
  bool only_stored;       // that tensor alone is quantised: see SchemeTensor
  double limit;           // a magnitude that was given, not measured; or 0
  // Where its one layer computes attention scores, the same two for the keys.
  Statistics *key_statistics;
  double key_limit;
  Proposal proposals[FORMAT_WIDE];
  Format format;      // as things stand
  const char *reason; // why that is FORMAT_WIDE
  bool over_budget;   // the reason is the accuracy budget
  double harm, gain_us;
} Site;

typedef struct HeldOut {
  HostTensor *inputs, *outputs;
  double blame; // its share of the squared error, when all units were last measured
} HeldOut;

// A range that was given, not measured.
typedef struct GivenScale {
  double limit;
  int line; // of the cache, or 0 for a dynamic range
} GivenScale;

typedef struct Calibrator {
  Arena *arena;
  const QuantRequest *request;
  Table given;          // GivenScales, by tensor name
  Units *units;         // NULL without samples or seeds
  bool seeded;          // the units are seeded, and so may judge scales but not shape them
  const Module *module; // that the layers and sites belong to
  Layers layers;
  Vec(Site) sites;
  Statistics **statistics; // by value id; NULL where none are kept
  Vec(HeldOut) held_out;
  bool in_sample; // those were calibrated on too, for want of others
} Calibrator;

// Runs the units: most for the statistics, and some to be held out. (observe.c)
void observe_units(Calibrator *c, Magnitudes *magnitudes);

// Samples of the size that the given scales say, either round zero or above it. (seeded.c)
SampleSource *seeded_samples(Arena *arena, const Calibrator *c, bool is_signed);

static inline bool site_is_attention(const Site *site) { return site->layers.items[0]->scores; }

static inline int count_narrow(const Calibrator *c) {
  int count = 0;
  vec_each (site, &c->sites) count += site->format != FORMAT_WIDE;
  return count;
}

// Fills in the site's proposal. Different sites may be done at once, in different arenas. (propose.c)
void propose(Arena *arena, Site *site, Format format, Method method);

// The largest magnitude in the site's statistics. (propose.c)
double site_largest(const Site *site);

// The scheme that gives each site its format, or that quantises `only` alone. (assemble.c)
Scheme *assemble(Arena *arena, const Calibrator *c, const Site *only);

// The error of the outputs on the first `count` units that were held out. With a reporter it also sets their blame.
// (measure.c)
double measure_error(const Calibrator *c, const Scheme *scheme, int count, Reporter *reporter);

// If the error is over the budget, measures each site's harm, and may give it a format that does less. meet_budget then
// need not. (budget.c)
void weigh_harms(Calibrator *c, double budget);
// Widens sites until the error is within the budget, and returns that error. (budget.c)
double meet_budget(Calibrator *c, double budget);

// What FP8 scores save in microseconds at the engine's shapes, after the cost of quantising. (speed.c)
double attention_gain(const Calibrator *c, const Layers *real, const Layer *layer);
// The layers of the module that has the engine's shapes. (speed.c)
Layers real_layers(const Calibrator *c);
// Sets each site's gain. (speed.c)
void estimate_gains(Calibrator *c);
// As meet_budget, by measured times. It widens every site unless the engine is then faster than in FP16. (speed.c)
double choose_fastest(Calibrator *c, double budget, Calibration *result);

// TensorRT's calibration cache. Reading fills `given`; the check refuses one that lacks the sites. (tensorrt_cache.c)
void cache_read(Calibrator *c, const char *path);
void cache_check(const Calibrator *c, const char *path);
void cache_save(const Calibrator *c, const char *path);
