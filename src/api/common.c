// Errors, types, and the checks that all the public functions use.
#include <stdlib.h>

#include "api/api.h"
#include "base/interrupt.h"

static _Thread_local Error last_error;

ferrule_status api_call(void (*body)(void *), void *argument) {
  Error error;
  if (attempt(body, argument, &error)) return FERRULE_OK;
  last_error = error;
  return error.status;
}

void api_require(const void *argument, const char *name) {
  if (!argument) fail(FERRULE_INVALID_ARGUMENT, "the argument '%s' is NULL", name);
}

void api_require_index(int32_t index, int count, const char *what) {
  if (index < 0 || index >= count)
    fail(FERRULE_INVALID_ARGUMENT, "there is no %s %d: there are %d", what, index, count);
}

void api_read_extents(int32_t rank, const int64_t *dims, int64_t *copy, const char *tensor) {
  if (rank < 0 || rank > MAX_RANK)
    fail(FERRULE_INVALID_ARGUMENT, "'%s' is given rank %d, which is not 0 to %d", tensor, rank, MAX_RANK);
  if (rank && !dims) fail(FERRULE_INVALID_ARGUMENT, "'%s' is given no extents", tensor);
  for (int axis = 0; axis < rank; ++axis) copy[axis] = dims[axis];
}

void api_write_info(ferrule_tensor_info *to, ferrule_tensor_info info) {
  api_require(to, "info");
  if (to->struct_size < offsetof(ferrule_tensor_info, kind) + sizeof info.kind)
    fail(FERRULE_INVALID_ARGUMENT, "set info->struct_size to sizeof(ferrule_tensor_info) first");
  info.struct_size = to->struct_size;
  memcpy(to, &info, info.struct_size < sizeof info ? info.struct_size : sizeof info);
}

const char *ferrule_version(void) { return FERRULE_VERSION; }
const char *ferrule_last_error(void) { return last_error.message; }
void ferrule_free(void *memory) { free(memory); }
void ferrule_set_interrupt(ferrule_interrupt_fn interrupt, void *user) { interrupt_set(interrupt, user); }

size_t ferrule_dtype_size(ferrule_dtype dtype) { return dtype_is_valid(dtype) ? (size_t)dtype_bytes((DType)dtype) : 0; }
const char *ferrule_dtype_name(ferrule_dtype dtype) { return dtype_is_valid(dtype) ? dtype_name((DType)dtype) : NULL; }
