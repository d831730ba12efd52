// NumPy's .npy and .npz files.
#include "cli/files/npy.h"
#include "fuzz.h"

typedef struct Trial {
  Pool pool;
  Bytes bytes;
} Trial;

// Reading every element shows whether the tensor lies within its memory.
static void decode(Pool *pool, Bytes bytes) {
  const ferrule_tensor tensor = npy_decode(pool, bytes, "array", FERRULE_BFLOAT16);
  for (size_t i = 0; i < tensor_count(&tensor); ++i) tensor_get(&tensor, i);
}

static void read_array(void *argument) {
  Trial *trial = argument;
  decode(&trial->pool, trial->bytes);
}

static void read_archive(void *argument) {
  Trial *trial = argument;
  const NpzMembers members = npz_unpack(&trial->pool, trial->bytes, "archive");
  for (int i = 0; i < members.count; ++i) decode(&trial->pool, members.items[i].bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Trial trial = {.bytes = {data, size}};
  Problem problem;
  if (!survive(read_array, &trial, &problem)) accepted(problem.status, problem.message);
  if (!survive(read_archive, &trial, &problem)) accepted(problem.status, problem.message);
  pool_empty(&trial.pool);
  return 0;
}
