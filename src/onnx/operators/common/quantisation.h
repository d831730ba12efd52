// What the lowerings of quantised operators share.
#pragma once

#include "onnx/import/lowering.h"

// Fails, naming the tensor, if the input is a constant with an element that cannot be a scale. Where weights have a
// scale for each channel, an empty channel's may be 0. (quantised/quantize.c)
void require_positive_scale(Lowering *l, int index, bool of_weights);

// x, rounded to the 256 levels that DynamicQuantizeLinear would give it. The elements along `axes` share their levels.
Value *rounded_dynamically(Graph *g, Value *x, unsigned axes);

// What an AveragePool with the node's attributes makes of x. (layers/pool.c)
Value *average_pool(Lowering *l, Value *x);

// An input of codes, dequantised by two other inputs that broadcast to it. The zero point may be absent.
// (quantised/qlinear.c)
Value *real_operand(Lowering *l, int codes, int scale, int zero_point);
