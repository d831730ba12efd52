// What each input is to a model, and so how to seed it.
#pragma once

#include "job/options.h"
#include "runner/seed.h"

// A seed for each input, from how the imported graph uses it. Indices suit the shapes of `bindings`, or every shape in
// range if that is NULL.
Seed *seeds_infer(Arena *arena, const Module *module, const Options *options, TensorSet fixed, Bindings *bindings);
