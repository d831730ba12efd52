// Takes the length of the past out of a graph's sizes, so that one set of shapes serves every length.
//
// A size that mentions the past *moves*. A value is *varying* if its shape moves, or if it depends on the length and
// has no axis for the batch, so that it would differ from row to row. Such a value is computed again from a tensor of
// lengths: each moving extent is padded to what it is when the cache is full, and each row of the batch gets what it
// would with its own length. What lies in the padding is arbitrary, and is hidden from whatever would combine it.
#pragma once

#include "base/table.h"
#include "ir/graph.h"

typedef struct Padder {
  Arena *arena;
  const struct Padder *outer; // of the enclosing graph, or NULL
  Graph *g;                   // new nodes go at its cursor
  const Symbol *past;
  Size most_past; // in a full cache
  Value *lengths; // int64, with an element for each row of the batch, or one for all
  Table varying;  // values
  Table padded;   // a varying value -> where its elements are
  Table known;    // what has been computed already
} Padder;

// A padder for a body that is being built inside the outer one's graph.
Padder padder_within(const Padder *outer, Graph *body);

bool size_moves(const Padder *p, Size size);
bool shape_moves(const Padder *p, const Shape *shape);
Size size_with_past(const Padder *p, Size size, Size past);
Shape shape_padded(const Padder *p, const Shape *shape);

// True if the node mentions the past, at any depth, or reads a varying value.
bool padder_touches(const Padder *p, const Node *node);
bool padder_varies(const Padder *p, const Value *value);
// False for a composite that must be decomposed first.
bool padder_takes_whole(const Padder *p, const Node *node);

// Says that `value` varies, and that `padded` holds it.
void padder_define(Padder *p, const Value *value, Value *padded);
// What padder_define was given.
Value *padder_padded(const Padder *p, const Value *value);
// Says that a body's input varies as the outer value does.
void padder_alias(Padder *p, const Value *input, Value *outer);
// Takes the one output of a node that it touches. If that does not vary, its readers get an equal value at once.
void padder_visit(Padder *p, Node *node);

// The value with its moving extents padded. It must have an axis for the batch, unless all rows have one length.
Value *padder_realise(Padder *p, Value *value);
