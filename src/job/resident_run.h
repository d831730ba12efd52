// Lets the guard compare an engine whose state is resident with the model, whose caches have no room to spare.
#pragma once

#include "ir/signature.h"

// The engine's inputs for those of the model. Each cache is followed by room for the new rows, and then by rubbish that
// no result may depend on.
HostTensor *resident_inputs(Arena *arena, const Signature *engine, const Signature *model, int profile,
                            const HostTensor *inputs);

// The model's outputs within the engine's, for the same inputs of the model.
HostTensor *resident_outputs(Arena *arena, const Signature *engine, const Signature *model, int profile,
                             const HostTensor *inputs, const HostTensor *outputs);
