// What the weights alone prove about a graph's values, whatever its inputs.
#pragma once

#include "passes/pass.h"

// Sets `fits_f16` where it can. `weights` has, by position, the largest finite magnitude of each weight, and INFINITY
// for every other node.
void prove_bounds(Pass *pass, Graph *graph, const double *weights);
