// The sizes of a module that only a run decides, and carrying their values from one import of a model to another.
#pragma once

#include "ir/graph.h"

// What stands in for a late size that no run has shown, or has shown only as an empty list.
enum { GUESSED_EXTENT = 64 };

typedef struct LateSymbol {
  const Symbol *symbol;
  const Node *binder;
} LateSymbol;

typedef Vec(LateSymbol) LateSymbols;

// In the order of the nodes, and so alike in every import of a model.
LateSymbols late_symbols(Arena *arena, const Module *module);

// A value for each of those, or UNSEEN.
typedef struct LateValues {
  int64_t *items;
  int count;
} LateValues;
#define UNSEEN INT64_MIN

LateValues late_values_blank(Arena *arena, const Module *module);
// Fills them from the bindings that a run left.
void late_values_read(LateValues values, const Module *module, const Bindings *bindings);
// Takes those of `more` that say more. Values of a module of another form are ignored, here and below.
void late_values_merge(LateValues values, LateValues more);
// Makes them the likely values of the module's symbols.
void late_values_apply(LateValues values, const Module *module);
