// What the lowerings of quantised operators share.
#pragma once

#include "onnx/import/lowering.h"

// Fails, naming the tensor, if the input is a constant with an element that cannot be a scale. Where weights have a
// scale for each channel, an empty channel's may be 0. (lower_quantize.c)
void require_positive_scale(Lowering *l, int index, bool of_weights);

// What an AveragePool with the node's attributes makes of x. (lower_pool.c)
Value *average_pool(Lowering *l, Value *x);
