// The GPUs that engines are built for: each architecture's features, memory and rates. Nothing else compares
// architecture numbers, so supporting a new one starts with a row in target.c.
#pragma once

#include "ir/dtype.h"

enum { OLDEST_ARCH = 75 };

// The same on every architecture.
enum { PROCESSOR_REGISTERS = 1 << 16, MOST_THREAD_REGISTERS = 255 };

typedef struct Target {
  int arch; // 90 for sm_90

  // ---- Features ----
  unsigned tensor_types; // what tensor cores multiply, a bit for each DType; float32 stands for TF32
  bool async_copies;     // cp.async
  bool dependent_launch; // programmatic dependent launch: a kernel may start before its predecessor ends
  bool clusters;         // thread block clusters, with distributed shared memory, and TMA
  bool wgmma;            // warpgroup products and setmaxnreg, which need the architecture's own "a" instruction set

  // ---- Memory ----
  int block_shared_bytes, processor_shared_bytes;
  int reserved_shared_bytes; // that the driver keeps for each block, out of the multiprocessor's

  // ---- Rates, in multiply-adds of one multiprocessor in one clock ----
  int half_rate;  // the tensor cores' peak, for dense FP16 with FP32 sums. Consumer cards reach half of it
  int float_rate; // the peak of the FP32 units
  int mma_rate;   // what a good kernel on mma.sync reaches in FP16
  int simt_rate;  // and one in exact FP32

  // ---- The card. A build on a GPU replaces these, and the shared memory, with that GPU's own ----
  const char *name;
  int processors;
  int64_t l2_bytes;
  double clock_hertz, bytes_per_second; // nominal peaks
} Target;

// The architecture with a common card of it. One that is not listed has the features and the rates of the one before
// it, less those that only that one has.
Target target_typical(int arch);

// `type` is that of both operands in memory.
static inline bool target_multiplies(const Target *target, DType type) { return target->tensor_types >> type & 1; }

// The card's peak in operations a second, where a multiply-add is two, for operands of that type. DTYPE_NONE asks for
// exact FP32, whose rate is also that of any type that the tensor cores lack.
double target_peak_operations(const Target *target, DType type);

// The type that target_peak_operations takes for a precision's name. 8-bit precisions multiply the rest in FP16.
DType target_type_of_precision(const char *precision);

// The blocks of a kernel that one multiprocessor holds at once, as far as shared memory decides.
static inline int target_blocks_that_fit(const Target *target, int64_t shared_bytes) {
  const int64_t taken = shared_bytes + target->reserved_shared_bytes;
  return shared_bytes > target->block_shared_bytes ? 0 : (int)(target->processor_shared_bytes / (taken ? taken : 1));
}

// The warps that it holds at once, as far as registers decide. Each of its four schedulers has a quarter of those, and
// gives them to a thread in eights.
static inline int64_t target_warps_that_fit(int64_t thread_registers) {
  return 4 * (PROCESSOR_REGISTERS / 4 / 32 / 8 / ((thread_registers + 7) / 8));
}

// What the kernels that a build may use can do, beyond the generic ones. Passes shape the graph to suit them.
typedef enum Ability {
  ABILITY_STEM = 1, // a convolution over a picture of a few channels, without padding them
  ABILITY_INT8 = 2,
  ABILITY_FP8 = 4,
  ABILITY_FP8_ATTENTION = 8, // scores from queries and keys in FP8
  ABILITY_GATED_CODES = 16,  // a convolution in FP16 that dequantises its input and applies a gate to it
} Ability;
