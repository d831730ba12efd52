#include "ir/scalar.h"

#include <string.h>

#include "base/error.h"

enum { GIVES_SAME = false, GIVES_BOOL = true };

static const ScalarInfo scalars[SCALAR_END] = {[SCALAR_SELECT] = {"select", 3, false, NULL, NULL},
                                               [SCALAR_CAST] = {"cast", 1, false, NULL, NULL},
                                               [SCALAR_BITCAST] = {"bitcast", 1, false, NULL, NULL},
#define X(NAME, name, operands, result, on_floats, on_integers)                                                        \
  [SCALAR_##NAME] = {#name, operands, GIVES_##result, #on_floats, #on_integers},
                                               SCALAR_FUNCTIONS(X)
#undef X
};

const ScalarInfo *scalar_info(ScalarOp op) {
  ensure(op < SCALAR_END);
  return &scalars[op];
}

bool scalar_takes(ScalarOp op, DType type) {
  const ScalarInfo *info = scalar_info(op);
  if (!info->on_floats) return true;
  if (dtype_is_storage_only(type)) return false;
  if (type == DTYPE_BOOL)
    return info->gives_bool || op == SCALAR_AND || op == SCALAR_OR || op == SCALAR_XOR || op == SCALAR_MIN ||
           op == SCALAR_MAX;
  return strcmp(dtype_is_float(type) ? info->on_floats : info->on_integers, "NOT_DEFINED") != 0;
}
