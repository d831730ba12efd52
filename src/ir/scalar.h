// What a map computes at each element.
#pragma once

#include "ir/dtype.h"
#include "ir/scalar_table.h"

typedef enum ScalarOp {
#define X(NAME, ...) SCALAR_##NAME,
  SCALAR_FUNCTIONS(X)
#undef X
  // The three that take any type, storage-only ones too:
  SCALAR_SELECT,  // (bool, T, T): the second operand where the first is true, else the third
  SCALAR_CAST,    // decodes a storage-only operand, converts as C does (see ir/scalar_math.h for floats to integers;
                  // to bool is != 0), and encodes a storage-only result
  SCALAR_BITCAST, // between types of one size
  SCALAR_END
} ScalarOp;

typedef struct ScalarInfo {
  const char *name;
  int operands;
  bool gives_bool;
  const char *on_floats, *on_integers; // the expressions of ir/scalar_table.h, or NULL
} ScalarInfo;

const ScalarInfo *scalar_info(ScalarOp op);
bool scalar_takes(ScalarOp op, DType type);
