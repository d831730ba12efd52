// Inputs and outputs that callers exchange in another type than the model declares.
#pragma once

#include "job/options.h"

// The model itself if the options change no type, else a copy that points into it. Imports of it cast at its edges.
const OnnxModel *port_types_apply(Arena *arena, const OnnxModel *model, const Options *options);
