// A device to which the evaluator hands its arithmetic. The evaluator still follows the graph and tracks when values
// die. A tensor keeps its host address, but its present bytes may be on the device alone until they are fetched.
#pragma once

#include "eval/compute.h"
#include "eval/noise.h"

typedef struct Accelerator Accelerator;

struct Accelerator {
  // As compute_node(). It leaves to the host what it has no kernel for.
  Tensor (*compute)(Accelerator *self, const Machine *machine, const Node *node, const Tensor *inputs);
  // As round_to_storage().
  Tensor (*round)(Accelerator *self, const Machine *machine, const Tensor *x, DType storage);
  // As noise_apply().
  Tensor (*disturb)(Accelerator *self, const Machine *machine, const Tensor *x, NoiseStep step);
  // Brings the tensor's bytes to the host.
  void (*fetch)(Accelerator *self, const Tensor *x);
  // Takes the largest magnitude of a float32 tensor that is on the device alone, and returns false for any other.
  bool (*measure)(Accelerator *self, const Tensor *x, const Value *value);
};
