// What is known of the sizes of a model's numbers, by tensor name. The choice of FP16 rests on it.
#pragma once

#include "base/table.h"
#include "ir/graph.h"
#include "runner/json.h"

typedef struct Magnitude {
  double largest; // first, so that PassOptions can read the table
  const char *name;
} Magnitude;

// Start one with `{.by_name.arena = arena}`.
typedef struct Magnitudes {
  Table by_name;
  Vec(Magnitude *) all;
} Magnitudes;

// For EvalOptions: a record by value id in which nothing is seen yet, and the values that are worth measuring.
float *magnitudes_blank(Arena *arena, const Module *module);
bool is_named_activation(const Value *value);

// Raises a tensor's magnitude.
void magnitudes_raise(Magnitudes *magnitudes, const char *name, double largest);
// Takes in one run's record.
void magnitudes_add(Magnitudes *magnitudes, const Module *module, const float *seen);
// Takes in only those that are too large for FP16 once they are multiplied by `weight`. It is for made-up extremes,
// which must not hide that a tensor is tiny on likelier data.
void magnitudes_add_large(Magnitudes *magnitudes, const Module *module, const float *seen, double weight);

// An engine keeps those that FP16 cannot hold. Reading them back overrides any that it can.
void magnitudes_write(json_t *list, const Magnitudes *magnitudes);
void magnitudes_read(Magnitudes *magnitudes, const json_t *list);
