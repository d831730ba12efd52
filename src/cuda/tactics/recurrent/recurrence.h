// Loops that are recurrent layers: each step multiplies its state by weights that do not change, once or twice, and
// everything else that depends on the state is a map that keeps to one hidden unit.
//
// A state is [directions, batch, hidden], or lacks the first axis. Every value that depends on a state has those rows,
// and a whole number of `hidden` columns: its gates.
#pragma once

#include "cuda/tactic.h"

enum { MOST_PHASES = 2, MOST_STATES = 4, MOST_GATES = 4 };

typedef struct Recurrence {
  Node *loop;
  Graph *body;
  int64_t directions, hidden;
  Size batch;
  const Node *products[MOST_PHASES];
  int product_count;
  const bool *stateful; // by a body node's position: it depends on a state
} Recurrence;

bool recurrence_of(Arena *arena, Node *loop, Recurrence *recurrence);

static inline bool is_stateful(const Recurrence *r, const Value *value) { return r->stateful[value->node->position]; }
static inline int gates_of(const Recurrence *r, const Value *value) {
  return (int)(value->shape.dims[value->shape.rank - 1].constant / r->hidden);
}

// If the loop is such a layer, adds the kernel that runs all of it, for the shapes and cards where that is the faster
// way. Returns the block that must run the loop step by step otherwise, or NULL if there is no such case. `inputs` are
// the places of the body's inputs, and `outputs` those of the loop's. (recurrent.c)
Block *emit_recurrent(Backend *backend, Block *block, Node *loop, const Placement *inputs, const Placement *outputs);
