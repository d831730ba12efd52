// The table of all operators.
#pragma once

#include "base/table.h"
#include "onnx/import/lowering.h"

typedef struct Family {
  const char *title;
  const Operator *operators;
} Family;

// Ends with {0}.
extern const Family operator_families[];

// An index of the table, for operator_find.
Table operator_index(Arena *arena);

// The row that lowers the operator. Otherwise NULL, and `*reason` says why. The default domain is "".
const Operator *operator_find(const Table *index, const char *domain, const char *name, int opset, const char **reason);
