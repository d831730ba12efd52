// A short notation for the self-test's models. Each line is `NAME = OPERATOR WORD...`, and a value that no line reads
// is an output. The operator is ONNX's, of opset 23, or `input`, whose words are a shape and perhaps `half`.
//
//   x           an earlier line's value
//   ~64x3x7x7   seeded float weights, scaled to keep a product's size
//   %256x64     seeded int8 weights
//   #2,-1  0.5  int64 constants, and a float32 one
//   pads=1,1    an attribute: one integer, or a list of two or more, or of one with a comma after it
#pragma once

#include "engine/engine.h"

// `name` is for messages. The model lasts as long as the arena.
Model model_from_notation(Arena *arena, const char *name, const char *text);
