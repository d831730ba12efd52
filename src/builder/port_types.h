// What the options change of a model's inputs and outputs: the types in which callers exchange them, and which of the
// inputs that have a default value are inputs of the engine. Those are the ones that are given a shape range.
#pragma once

#include "job/options.h"

// The model itself, or a copy that points into it. Imports of it cast at its edges.
const OnnxModel *port_types_apply(Arena *arena, const OnnxModel *model, const Options *options);
