// Macros that define a BlockKernel from an expression in `a` and `b`.
#pragma once

#include "eval/kernels/block.h"

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

#define BLOCK_ELEMENT(Type, block, stride) (*(Type *)((block).data + row * (block).pitch + column * (int64_t)(stride)))

#define BLOCK_LOOP(hint, In, Out, expression, y_step, a_step, b_step)                                                  \
  for (int64_t row = 0; row < rows; ++row) {                                                                           \
    hint for (int64_t column = 0; column < columns; ++column) {                                                        \
      const In a = BLOCK_ELEMENT(const In, first, a_step);                                                             \
      __attribute__((unused)) const In b = BLOCK_ELEMENT(const In, second, b_step);                                    \
      BLOCK_ELEMENT(Out, result, y_step) = (Out)(expression);                                                          \
    }                                                                                                                  \
  }

#define BLOCK_KERNEL_BODY(operands, In, Out, expression)                                                               \
  const Block result = blocks[0], first = blocks[1], second = blocks[operands];                                        \
  BLOCK_LOOP(, In, Out, expression, result.step, first.step, second.step)

#define BLOCK_KERNEL(name, operands, In, Out, expression)                                                              \
  static void name(const Block *blocks, int64_t rows, int64_t columns) {                                               \
    BLOCK_KERNEL_BODY(operands, In, Out, expression)                                                                   \
  }

// Adds vector loops for operands that are contiguous or repeat. It costs compile time, so only the commonest have it.
#define VECTOR_KERNEL(name, operands, In, Out, expression)                                                             \
  FOR_EACH_PROCESSOR static void name(const Block *blocks, int64_t rows, int64_t columns) {                            \
    const Block result = blocks[0], first = blocks[1], second = blocks[operands];                                      \
    const bool dense = result.step == sizeof(Out);                                                                     \
    if (dense && first.step == sizeof(In) && second.step == sizeof(In)) {                                              \
      BLOCK_LOOP(_Pragma("omp simd"), In, Out, expression, sizeof(Out), sizeof(In), sizeof(In))                        \
    } else if ((operands) == 2 && dense && first.step == sizeof(In) && !second.step) {                                 \
      BLOCK_LOOP(_Pragma("omp simd"), In, Out, expression, sizeof(Out), sizeof(In), 0)                                 \
    } else if (dense && !first.step && ((operands) == 1 || second.step == sizeof(In))) {                               \
      BLOCK_LOOP(_Pragma("omp simd"), In, Out, expression, sizeof(Out), 0, (operands) == 1 ? 0 : sizeof(In))           \
    } else {                                                                                                           \
      BLOCK_LOOP(, In, Out, expression, result.step, first.step, second.step)                                          \
    }                                                                                                                  \
  }
