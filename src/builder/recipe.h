// The options that an engine keeps, so that its model can be imported and built in the same way again.
#pragma once

#include "job/job.h"

// `choices` are those of the candidate that became the engine. No path, device or real data is written, except the
// values of inputs that were built in.
void recipe_write(json_t *object, const Job *job, const Choices *choices);

// Options with the recipe's settings, and `local`'s device, caches and callbacks.
Options *recipe_read(Arena *arena, const json_t *about, const Options *local);
