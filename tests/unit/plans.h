// Making plans by hand.
#pragma once

#include "plan/plan.h"

// An sm_90 plan with an input "x" and an output "y" of `n` int32 values, as buffers 0 and 1, and one profile.
typedef struct Sample {
  Plan *plan;
  const Symbol *symbol;
  Size n, bytes;
} Sample;

enum { SAMPLE_X, SAMPLE_Y };

Sample sample_plan(Arena *arena, int64_t tuned, int64_t most);

static inline Address start_of(int buffer) { return (Address){.buffer = buffer}; }
static inline int add_activation(Plan *plan, Size bytes) { return plan_add_buffer(plan, BUFFER_ACTIVATION, 0, bytes); }
int add_weight(Plan *plan, const void *data, size_t size);

Step *add_copy(Plan *plan, Block *block, Address to, Address from, Size bytes);
Step *add_fill(Plan *plan, Block *block, Address to, Size bytes);
// An IF, a WHILE or a CHECK.
Step *add_conditional(Plan *plan, Block *block, StepKind kind, Size condition);
void add_bind(Plan *plan, Block *block, const Symbol *symbol, Size value);
// Loops `trips` times with `counter` going up from 0. The body must end with close_loop.
Block *open_loop(Plan *plan, Block *block, const Symbol *counter, Size trips);
void close_loop(Plan *plan, Block *body, const Symbol *counter);

// Places the argument after the launch's others.
void add_argument(Plan *plan, Step *step, Argument argument);
