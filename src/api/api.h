// What the public handles are, and what every public function shares.
#pragma once

#include <stdatomic.h>

#include "builder/builder.h"
#include "eval/eval.h"
#include "runner/host_io.h"
#include "runner/tensors.h"

// Runs a public function's body. A failure becomes its status and this thread's last error.
ferrule_status api_call(void (*body)(void *argument), void *argument);

// Refuses a NULL argument.
void api_require(const void *argument, const char *name);

// Refuses an index that is not below `count`.
void api_require_index(int32_t index, int count, const char *what);

// Checks a caller's rank and extents, and copies them.
void api_read_extents(int32_t rank, const int64_t *dims, int64_t *copy, const char *tensor);

// Fills the part of `to` that the caller's version of the structure has.
void api_write_info(ferrule_tensor_info *to, ferrule_tensor_info info);

struct ferrule_model {
  Arena *arena;
  Bytes bytes;
  const char *name;
  const char *path; // resolved; NULL for a model from memory
  const OnnxModel *onnx;
};

Model api_model(const ferrule_model *model);

struct ferrule_options {
  Options *options;
};

// The defaults, in `arena`, for NULL.
const Options *api_options(Arena *arena, const ferrule_options *options);

// An engine's kernels and weights in one CUDA context.
typedef struct Loaded {
  struct Loaded *next;
  Arena *arena;
  CudaContext cuda;
  Program *program;
} Loaded;

struct ferrule_engine {
  Arena *arena;
  const Engine *engine;
  int ordinal;
  int64_t (*extents[2])[MAX_RANK]; // of each port on each side, as ferrule_tensor_info gives them
  atomic_int owners;               // the caller, and each context
  pthread_mutex_t lock;            // of `loaded`
  Loaded *loaded;
};

// `files` is the model whose files the build must not overwrite, or NULL.
ferrule_engine *api_build(Model model, const ferrule_model *files, const Options *options);

// Loads the program on first use. `cuda` must be current.
Program *api_engine_program(ferrule_engine *engine, CudaContext cuda);
