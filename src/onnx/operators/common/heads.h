// What the attention operators share.
#pragma once

#include "onnx/operators/common/shorthand.h"

// [B, L, heads * D] to [B, heads, L, D], and back.
Value *split_heads(Graph *g, Value *x, int64_t heads);
Value *merge_heads(Graph *g, Value *x);

// The scale attribute, or 1 / sqrt(D) if that is absent or 0. Where D varies, scales the queries instead and gives 1.
float attention_scale(Lowering *l, Value **queries);

// Rotates pairs of the features of x [B, H, L, D] by angles whose cosines and sines are [B, L, pairs]. A pair is two
// neighbours if `interleaved`, else features `pairs` apart. Features past the pairs stay as they are.
Value *rotate_heads(Graph *g, Value *x, Value *cosines, Value *sines, bool interleaved);
