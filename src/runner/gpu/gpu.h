// The runner's GPU: an accelerator for the evaluator. Everything here needs that GPU's context to be current.
#pragma once

#include "base/file.h"
#include "eval/accelerator.h"
#include "runner/gpu/launch.h"

// What one runner keeps on the GPU.
typedef struct Offload {
  Accelerator accelerator;
  Arena *arena;
  RunnerGpu *gpu;
  const Machine *machine; // of the node in hand
  Table constants;        // DeviceAddresses, by place and size on the host
  DeviceAddress slab;     // where the next of them goes
  size_t slab_room, constant_allowance;
  DeviceBlock *passing[3];  // for each operand, a constant that there is no room to keep
  DeviceAddress magnitudes; // by value id, as the magnitude kernel leaves them
} Offload;

// ---- residence.c ----

static inline bool is_on_device_alone(const Tensor *x) { return x->storage && x->storage->where == ON_DEVICE_ALONE; }

// The device's address of a tensor's first element, once its bytes are there. `slot` tells a kernel's operands apart.
DeviceAddress offload_read(Offload *o, const Tensor *x, int slot);
// A dense tensor whose bytes are on the device alone, and not written yet.
Tensor offload_new(Offload *o, DType type, const Tensor *like);
void offload_fetch(Accelerator *self, const Tensor *x);

// ---- operations.c ----
// Each fills in `y`, which is on the device and not empty. No tensor has more than RUNNER_RANK axes.

// `map` gives the function and what goes with it.
void offload_map(Offload *o, RunnerMap map, const Tensor *inputs, int count, const Tensor *y);
void offload_copy(Offload *o, const Tensor *x, const Tensor *y);
Tensor offload_dense(Offload *o, const Tensor *x);
void offload_magnitude(Offload *o, const Tensor *x, DeviceAddress largest);
void offload_reduce(Offload *o, const Tensor *x, Reduction kind, const Tensor *y);
void offload_matmul(Offload *o, const Tensor *a, const Tensor *b, Arithmetic arithmetic, const Tensor *y);
// For an OP_CONV or an OP_WINDOW.
void offload_window(Offload *o, const Node *node, const Tensor *inputs, Arithmetic arithmetic, const Tensor *y);
// Returns each row's largest element, spread over the row.
Tensor offload_softmax(Offload *o, const Tensor *x, int axis, const Tensor *y);
void offload_attention(Offload *o, const Node *node, const Tensor *inputs, Arithmetic arithmetic, const Tensor *y);

// ---- offload.c ----

Offload *offload_create(Arena *arena, RunnerGpu *gpu, const Module *module);
// Raises each of the magnitudes, by value id, to what the GPU has seen since the last call.
void offload_collect(Offload *o, float *magnitudes, int count);
