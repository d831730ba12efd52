// ONNX models through import, and ONNX values.
#include "fuzz.h"
#include "ir/verify.h"
#include "mutate.h"
#include "onnx/onnx.h"

static void import(void *bytes) {
  Arena *arena = arena_open();
  module_verify(onnx_import(arena, onnx_parse(arena, *(Bytes *)bytes, "model", NULL), &(ImportOptions){0}));
  arena_close(arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Error error;
  if (!attempt(import, &(Bytes){data, size}, &error)) accepted(error.status, error.message);
  for (int kind = FERRULE_TENSOR; kind <= FERRULE_OPTIONAL_SEQUENCE; ++kind) {
    ferrule_tensor *tensors;
    int32_t count;
    if (succeeded(ferrule_decode_onnx_value(data, size, (ferrule_value_kind)kind, "value", &tensors, &count)))
      ferrule_free(tensors);
  }
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
  return mutate_with(mutate_message, data, size, room, seed);
}
