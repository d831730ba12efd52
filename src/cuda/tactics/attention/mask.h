// An attention's mask, computed inside its kernel from the graph's own expression.
#pragma once

#include "cuda/tactics/attention/attention.h"

// Adds to the group the nodes of the mask that only its anchor needs, and as inputs whatever they read.
void mask_claim(Backend *backend, Group *group, Group *const *owners);

// True if there is a mask, and it is the same for all queries.
bool mask_is_padding(const Group *group);

// The elements of the mask that differ within a thread's part of a block of keys.
int mask_elements(const Group *group, int keys);

// A rough count of the instructions for each of those.
double mask_instructions(const Group *group);

// Defines mask_reader: see attention.cuh.
void mask_write(KernelWriter *k, const Group *group, const AttentionParameters *a);
