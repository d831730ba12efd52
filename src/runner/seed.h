// Seeded inputs that are valid for a model.
#pragma once

#include "onnx/onnx.h"
#include "runner/json.h"

typedef enum SeedKind {
  SEED_NORMAL,  // mean 0, deviation 1
  SEED_REAL,    // uniform from `low` to `high`
  SEED_WHOLE,   // whole numbers from `low` to `high`
  SEED_MASK,    // along the last axis, ones for over half of it and then zeros
  SEED_FLATTEN, // ones and a last -1, which as a shape fits any tensor
  SEED_FIXED    // `fixed`, which was built into the engine
} SeedKind;

// How to fill one input.
typedef struct Seed {
  SeedKind kind;
  double low, high;
  HostTensor fixed;
  bool steers; // its values decide shapes or trip counts, and the caller gave no range
} Seed;

// Other guesses, for when the model refuses the seeds or gives NaN. Variation 0 changes nothing.
enum { SEED_VARIATIONS = 6 };
// Returns false if the variation would repeat an earlier one.
bool seeds_vary(Seed *seeds, int count, int variation);

// Allocates and fills the data of a tensor that has its type and shape. Equal streams give equal data.
void seed_fill(Arena *arena, const Seed *seed, uint64_t stream, HostTensor *tensor);

void seeds_write(json_t *list, const Seed *seeds, int count);
Seed *seeds_read(Arena *arena, const json_t *list, const Signature *signature);
