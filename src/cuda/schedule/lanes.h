// Spreads the independent steps of a plan's main block over lanes, which run at once.
#pragma once

#include "cuda/backend.h"

// Gives each step its lane and its dependencies, and plans the memory again. A step that touches more than
// `largest_bytes` of activations runs alone. Returns the share of the run's time that should be saved.
double lanes_assign(Backend *backend, int64_t largest_bytes);

// Puts the steps in a row again.
void lanes_clear(Backend *backend);
