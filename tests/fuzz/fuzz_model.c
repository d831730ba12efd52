// ONNX models through import and the passes, and ONNX values.
#include "eval/work.h"
#include "fuzz.h"
#include "ir/verify.h"
#include "mutate.h"
#include "onnx/onnx.h"
#include "passes/passes.h"

// The passes fold constants, which instrumentation slows a hundredfold. So a larger model stops at import.
#define MOST_OPERATIONS 1e8

static bool is_small(const Graph *graph, Bindings *bindings) {
  double operations = 0;
  for_each_node (node, graph) {
    operations += node_operations(node, bindings);
    for (int i = 0; i < 2; ++i)
      if (node->bodies[i] && !is_small(node->bodies[i], bindings)) return false;
  }
  return operations <= MOST_OPERATIONS;
}

static void import(void *bytes) {
  Arena *arena = arena_open();
  Module *module = onnx_import(arena, onnx_parse(arena, *(Bytes *)bytes, "model", NULL), &(ImportOptions){0});
  module_verify(module);
  if (is_small(module->graph, bindings_create(arena)))
    passes_run(module,
               &(PassOptions){.for_gpu = true, .abilities = ABILITY_INT8 | ABILITY_FP8, .precision = PRECISION_FP16});
  module_verify(module);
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
