// Reading the expression of an attention's mask, for the passes that work on it.
#pragma once

#include "ir/composites/attention.h"
#include "passes/pass.h"

// A mask entry this low gives its key no weight, whatever the scores, provided that the query has an unmasked key.
static const double OUTWEIGHING = -1e12;

// The map that the value is, or is one view of; or NULL.
const Node *map_beneath(const Value *value);

// That map's input, seen as the value sees its result.
Value *input_seen(Graph *g, Value *value, int index);

// The value with extent 1 along each axis on which it repeats.
static inline Value *without_repeats(Graph *g, Value *value) { return first_along(g, value, repeated_axes(value)); }

// A value that is one of two numbers, as a condition decides.
typedef struct Choice {
  Value *condition;
  double yes, no;
} Choice;

// Looks through any maps whose other operands are numbers. A bool is at least a choice by itself.
bool value_as_choice(Graph *g, Value *value, Choice *choice);

// True for a term that is of the size of a score, and so hides nothing: it is made of products and small constants.
bool is_bias(Value *value);
