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
  SEED_FIXED    // `fixed`, which was built into the engine or which the caller gave
} SeedKind;

// How to fill one input.
typedef struct Seed {
  SeedKind kind;
  double low, high;
  HostTensor fixed;
  bool steers; // its values decide shapes or trip counts, and the caller gave no range
  bool given;  // the caller gave the range
} Seed;

// Other guesses, for when the model refuses the seeds or gives NaN. Variation 0 changes nothing. Those from
// SEED_LAST_RESORTS on take the variety out of all integers and masks, and suit only a model that fails on the others.
enum { SEED_LAST_RESORTS = 6, SEED_VARIATIONS = 9 };
// Returns false if the variation would repeat an earlier one.
bool seeds_vary(Seed *seeds, int count, int variation);

// Allocates and fills the data of a tensor that has its type and shape. Equal streams give equal data.
void seed_fill(Arena *arena, const Seed *seed, uint64_t stream, HostTensor *tensor);

// Whether a tensor's type and extents are those of pictures or video frames.
typedef enum PictureLayout { NOT_A_PICTURE, CHANNELS_FIRST, CHANNELS_LAST } PictureLayout;
PictureLayout picture_layout(const HostTensor *tensor);

// Likewise fills such a tensor with patches between `low` and `high`. White noise would excite a network's fine filters
// far more than photographs do.
void seed_picture(Arena *arena, double low, double high, uint64_t stream, HostTensor *tensor);

void seeds_write(json_t *list, const Seed *seeds, int count);
Seed *seeds_read(Arena *arena, const json_t *list, const Signature *signature);
