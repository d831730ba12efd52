#include "runner/tensors.h"

#include <inttypes.h>
#include <string.h>

HostTensor tensor_from_public(const ferrule_tensor *tensor) {
  if (!tensor->name) fail(FERRULE_INVALID_ARGUMENT, "a tensor has no name");
  const char *name = tensor->name;
  if (!dtype_is_valid(tensor->dtype))
    fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' has the unknown type %d", name, (int)tensor->dtype);
  if (tensor->rank < 0 || tensor->rank > MAX_RANK)
    fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' has rank %d, which is not 0 to %d", name, tensor->rank, MAX_RANK);
  if (tensor->rank && !tensor->dims) fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' has no extents", name);
  HostTensor result = {.type = (DType)tensor->dtype, .rank = tensor->rank, .data = (void *)tensor->data};
  for (int axis = 0; axis < result.rank; ++axis) {
    if (tensor->dims[axis] < 0) fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' has a negative extent", name);
    result.dims[axis] = tensor->dims[axis];
  }
  if (host_tensor_bytes(&result) && !result.data) fail(FERRULE_INVALID_ARGUMENT, "tensor '%s' has no data", name);
  return result;
}

ferrule_tensor tensor_to_public(const char *name, const HostTensor *tensor) {
  return (ferrule_tensor){name, (ferrule_dtype)tensor->type, tensor->rank, tensor->dims, tensor->data};
}

HostTensor tensor_clone(Arena *arena, const HostTensor *tensor) {
  HostTensor copy = *tensor;
  copy.data = arena_copy(arena, tensor->data, host_tensor_bytes(tensor));
  return copy;
}

HostTensor *tensors_clone(Arena *arena, const HostTensor *tensors, int count) {
  HostTensor *copies = arena_new(arena, HostTensor, count);
  for (int i = 0; i < count; ++i) copies[i] = tensor_clone(arena, &tensors[i]);
  return copies;
}

static void tile(char *to, const HostTensor *result, const char *from, const HostTensor *source, int axis) {
  size_t to_step = (size_t)dtype_bytes(result->type), from_step = to_step;
  for (int inner = axis + 1; inner < result->rank; ++inner) {
    to_step *= (size_t)result->dims[inner];
    from_step *= (size_t)source->dims[inner];
  }
  if (axis == result->rank) memcpy(to, from, to_step);
  for (int64_t i = 0; axis < result->rank && i < result->dims[axis]; ++i)
    tile(to + (size_t)i * to_step, result, from + (size_t)(i % source->dims[axis]) * from_step, source, axis + 1);
}

void tensor_tile(Arena *arena, const HostTensor *source, HostTensor *result) {
  result->data = arena_alloc(arena, host_tensor_bytes(result), 1);
  if (host_tensor_count(source) && host_tensor_count(result)) tile(result->data, result, source->data, source, 0);
}

HostTensor tensor_of_port(const Port *port, Bindings *bindings) {
  HostTensor tensor = {.type = port->type, .rank = port->shape.rank};
  for (int axis = 0; axis < tensor.rank; ++axis)
    if (!size_try_eval(port->shape.dims[axis], bindings, &tensor.dims[axis])) tensor.dims[axis] = -1;
  return tensor;
}

bool tensor_same_shape(const HostTensor *a, const HostTensor *b) {
  return a->rank == b->rank && !memcmp(a->dims, b->dims, (size_t)a->rank * sizeof a->dims[0]);
}

const char *tensor_spell_shape(Arena *arena, const HostTensor *tensor) {
  Text text = {.arena = arena};
  for (int axis = 0; axis < tensor->rank; ++axis) text_printf(&text, "%s%" PRId64, axis ? "x" : "", tensor->dims[axis]);
  return tensor->rank ? text_string(&text) : "scalar";
}

const HostTensor *tensor_set_find(TensorSet set, const char *name) {
  for (int i = 0; i < set.count; ++i)
    if (!strcmp(set.items[i].name, name)) return &set.items[i].tensor;
  return NULL;
}

int input_index(const Signature *signature, const char *name) {
  const int index = signature_find_input(signature, name);
  if (index >= 0) return index;
  Text names = {.arena = arena_open()};
  vec_each (port, &signature->inputs) text_printf(&names, "%s'%s'", names.length ? ", " : "", port->name);
  fail(FERRULE_INVALID_ARGUMENT, "there is no input '%s'; the inputs are %s", name,
       names.length ? names.chars : "none");
}

void inputs_place(const Signature *signature, const char *name, const HostTensor *tensor, HostTensor *inputs) {
  const int index = input_index(signature, name);
  const DType type = signature->inputs.items[index].type;
  if (inputs[index].type != DTYPE_NONE) fail(FERRULE_INVALID_ARGUMENT, "input '%s' is given twice", name);
  if (tensor->type != type)
    fail(FERRULE_INVALID_ARGUMENT, "input '%s' must be %s, not %s", name, dtype_name(type), dtype_name(tensor->type));
  inputs[index] = *tensor;
}

void inputs_require_all(const Signature *signature, const HostTensor *inputs) {
  for (int i = 0; i < signature->inputs.count; ++i)
    if (inputs[i].type == DTYPE_NONE)
      fail(FERRULE_INVALID_ARGUMENT, "input '%s' is missing", signature->inputs.items[i].name);
}
