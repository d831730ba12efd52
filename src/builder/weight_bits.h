// The option weight_bits: the build's side of quant/weights.
#pragma once

#include "job/job.h"

// Gives the options a weight scheme if they ask for one and have none. Its blocks go into `arena`.
void weight_bits_choose(Arena *arena, Model model, Options *options, Place place, int arch);
