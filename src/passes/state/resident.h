// The passes that follow state_prepare. They do nothing to a module without state.
#pragma once

#include "passes/pass.h"

void make_state_resident(Pass *pass, Graph *graph);
// Stores each cache in the type that its attention multiplies in.
void narrow_state(Pass *pass, Graph *graph);
