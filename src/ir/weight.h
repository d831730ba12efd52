// Weights: values that are made from the model's constants element by element, such as a float16 matrix that is widened
// and transposed, or 4-bit values that are unpacked, shifted and scaled. A large one stays such an expression, so that
// its bytes keep the type that the file gave them until a kernel packs them. eval/weight.h reads any part of one.
#pragma once

#include "ir/graph.h"

// Smaller weights are folded into constants like anything else.
enum { LARGE_WEIGHT = 1 << 16 };

// True for a constant, and for views, maps, concatenations, dequantising and look-ups in small tables that start from
// constants alone, unless they make far more elements than the constants have. Only an outermost view may have extents
// that vary.
bool value_is_weight(Value *value);
// True for a weight that has more than LARGE_WEIGHT distinct elements.
bool value_is_large_weight(Value *value);

// True if its constants take less memory than its values would.
bool weight_is_compact(Value *weight);

// uint8 [..., n] as [..., 2n] of a 4-bit type, each byte's low half first.
Value *op_unpack_nibbles(Graph *g, Value *bytes, DType type);

// If the value is the last map of that function on a constant, the constant's bytes; or NULL.
const uint8_t *nibbles_source(const Value *value);

// Makes the weight again at the cursor of `graph`. The constants' bytes are shared.
Value *weight_clone(Graph *graph, Value *weight);

// A quantised weight's values are (codes - zero points) * scales, each of the weight's own shape.
typedef enum WeightField { WEIGHT_VALUES, WEIGHT_CODES, WEIGHT_SCALES, WEIGHT_ZERO_POINTS } WeightField;

typedef struct WeightForm {
  DType type;     // of a quantised weight's codes; else the type that its values were last widened from
  bool quantised; // it is integers of 8 or 4 bits, or floats that narrow, with or without scales
  bool has_zero_points, has_scales;
  const float *levels; // unless it is NULL, each 4-bit code stands for one of these WEIGHT_LEVELS values
} WeightForm;

enum { WEIGHT_LEVELS = 16 };

WeightForm weight_form(Value *weight);

// A quantised weight's scales and zero points are the same within each aligned run of this many elements along the
// axis. The last run may be shorter.
int64_t weight_block(Value *weight, int axis);

// How one field of a quantised map's result comes from its operands, for those who walk a weight.
typedef struct FieldSource {
  Value *coded; // has the same field, which passes through this node; or NULL where the codes begin
  Value *plain; // its values are the field or, if there is a `coded` too, multiply that one's; may be NULL
} FieldSource;

// For a quantised weight whose node is a map or dequantises. With neither operand, scales are 1 and zero points 0.
FieldSource weight_field_source(Value *weight, WeightField field);
