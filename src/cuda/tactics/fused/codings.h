// Recognises a tensor that is dequantised by constants, for tactics that would rather read its codes.
#pragma once

#include "cuda/tactic.h"

// A channel's values are its codes times `scale`, plus `shift`.
typedef struct ChannelCoding {
  float scale, shift;
} ChannelCoding;

// Returns the codes, and fills in a coding for each channel along the axis; or NULL.
const Value *codings_find(const Value *value, int axis, ChannelCoding *codings);
