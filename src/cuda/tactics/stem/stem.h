// What the files of the two tactics for stem.cuh share.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/product.h"

#include "cuda/tactics/stem/stem_parameters.cuh"

enum { STEM_MOST_MAPS = 12, STEM_NARROWEST_BAND = 24 };

typedef struct Stem {
  LinearSum sum;
  Epilogue epilogue;
  OperandFormat format;
  StemParameters problem;           // with the smallest band
  Value *scale, *shift;             // constants for each filter, which come between the sum and the clamp; or NULL
  Value *floor;                     // the uniform constant that results are clamped to from below, or NULL
  const Node *maps[STEM_MOST_MAPS]; // that prepare the image, last first
  int map_count;
  Arena *arena;
  Bytes weights, bias; // packed on first use
} Stem;

bool stem_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group);

// The element of a constant that varies by channel alone, or NULL for any other value.
const void *stem_channel_element(Value *value, int64_t channel);
