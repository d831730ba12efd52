// How a graph makes the next value of a part of its state.
#pragma once

#include "ir/graph.h"

// The value without the casts between float types, and the reshapes to its own rank, that lead to it.
Value *beneath_conversions(Value *value);
// The same, and then out of bodies.
Value *outermost_source(Value *value);

// The OP_CONCAT or OP_APPEND that makes `next` by adding rows to this input of the main graph, or NULL.
Node *growth_of(Value *next, const Value *input);
static inline int growth_axis(const Node *growth) {
  return growth->op == OP_APPEND ? growth->as.append.axis : growth->as.axis;
}

// If the value is an output of an OP_IF, what that branch gives for it; else NULL.
Value *branch_result(Value *value, int branch);
