// The checks that kernels make while they run. faults.cuh has their device side.
#pragma once

#include "cuda/codegen/kernel.h"

// An expression of type Fault that records this message, which must last as long as the plan. NULL if the message is,
// or if the build has no checks.
const char *kernel_fault(KernelWriter *k, const char *message);

// The same, for the rounding of a value to the type that it is stored in. NULL unless that is float32 to float16, and
// the value could be too large for it.
const char *kernel_overflow_fault(KernelWriter *k, Value *value, DType stored);

// True if a float32 value is sure not to overflow float16 on the negative side, as after a ReLU.
bool is_bounded_below_for_f16(Value *value);
// True if it is sure to lie between -1 and 1, as after a sigmoid.
bool is_at_most_one_in_size(Value *value);

// A condition that is true where the operands of a map cause its fault. `result` is what the map made of them.
const char *kernel_map_fails(KernelWriter *k, const Node *map, const char *const *operands, const char *result);
