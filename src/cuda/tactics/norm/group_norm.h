// What the files of the tactic for GroupNorm and InstanceNorm share.
#pragma once

#include "cuda/codegen/epilogue.h"

// The group's first input is the images, and the others are the epilogue's.
typedef struct GroupNorm {
  Size images, pixels;
  int channel_axis, channels, group_channels;
  float epsilon;
  Epilogue epilogue;
  int widest_atom; // that a product before it can take moments of, or 0
} GroupNorm;

// Partial moments in device memory: see group_norm.cuh.
typedef struct PartialMoments {
  int moments, counts; // buffers
  Size image_slots;    // or, from a product, the rows of its tiles that an image takes
  // From a product: the rows of a tile, and the slots that it has for each image that it touches.
  int tile_rows, tile_slots;
} PartialMoments;

extern const Tactic group_norm_tactic;

bool group_norm_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group);

// The channels in a vector of the input, and in an atom.
int group_norm_width(const Group *group);
int group_norm_atom(const Group *group);

// Makes the buffers for this many slots.
PartialMoments group_norm_slots(Backend *backend, Block *block, const Group *group, Size slots);

// Adds the steps that follow a product's partial moments, of which all images together have `slots`, and estimates
// their time.
void group_norm_finish(Backend *backend, Block *block, const Group *group, const PartialMoments *partial, Size slots);
double group_norm_finish_microseconds(Backend *backend, const Group *group, Bindings *shapes, Size slots);
