// Lets the guard compare an engine whose state is resident with the model, whose caches have no room to spare.
#pragma once

#include "ir/signature.h"

// Where the model's inputs lack those that a state supplies, adds what an empty state would: no past, and zeros.
void add_empty_state(Arena *arena, const Signature *model, HostTensor *inputs);

// The engine's inputs for those of the model. Each cache is followed by room for the new rows, and then by rubbish that
// no result may depend on.
HostTensor *resident_inputs(Arena *arena, const Signature *engine, const Signature *model, int profile,
                            const HostTensor *inputs);

// The model's outputs within the engine's, for the same inputs of the model.
HostTensor *resident_outputs(Arena *arena, const Signature *engine, const Signature *model, int profile,
                             const HostTensor *inputs, const HostTensor *outputs);
