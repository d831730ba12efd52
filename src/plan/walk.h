// Visiting a plan's steps and the memory that they use.
#pragma once

#include "plan/plan.h"

// Visits every step of a block and of the blocks within it, in the order in which they are written.
void plan_each_step(const Block *block, void (*visit)(void *user, Step *step), void *user);

// Visits the addresses that the step itself uses, but not those of its bodies.
void step_each_address(const Step *step, void (*visit)(void *user, Address address, Access access), void *user);

// For a STEP_READ at a fixed place in one of the inputs, that input; otherwise -1.
int step_read_input(const Plan *plan, const Step *step);

// True if the size changes from one run to the next at the same shapes.
bool plan_counts_runs(const Plan *plan, Size size);

// Sets used[b] for each buffer that a run at the bound shapes could use: branches that the shapes rule out are left
// out.
void plan_mark_reached(const Plan *plan, Bindings *bindings, bool *used);
