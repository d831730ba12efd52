// NumPy's .npy and .npz files.
#include "cli/files/npy.h"
#include "fuzz.h"

// Reading every element shows whether the tensor lies within its memory.
static void decode(Arena *arena, Bytes bytes) {
  const ferrule_tensor tensor = npy_decode(arena, bytes, "array", FERRULE_BFLOAT16);
  for (size_t i = 0; i < tensor_count(&tensor); ++i) tensor_get(&tensor, i);
}

static void read_array(void *bytes) {
  Arena *arena = arena_open();
  decode(arena, *(const Bytes *)bytes);
  arena_close(arena);
}

static void read_archive(void *bytes) {
  Arena *arena = arena_open();
  const NpzMembers members = npz_unpack(arena, *(const Bytes *)bytes, "archive");
  for (int i = 0; i < members.count; ++i) decode(arena, members.items[i].bytes);
  arena_close(arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Bytes bytes = {data, size};
  Error problem;
  if (!attempt(read_array, &bytes, &problem)) accepted(problem.status, problem.message);
  if (!attempt(read_archive, &bytes, &problem)) accepted(problem.status, problem.message);
  return 0;
}
