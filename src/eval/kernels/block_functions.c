// A kernel for each scalar function and type, from the expressions of ir/scalar_table.h.
#include <tgmath.h>

#include "base/error.h"
#include "eval/kernels/block_loops.h"
#include "ir/scalar_math.h"

// The expressions are written for all types at once.
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wsign-compare"

#define NOT_DEFINED ((void)a, 0)
#define IS_SIGNED ((T)-1 < 0)
#define RESULT_SAME T
#define RESULT_BOOL boolean

#define TYPED_KERNEL(name, operands, result, Type, Unsigned, expression)                                               \
  static void name##_##Type(const Block *blocks, int64_t rows, int64_t columns) {                                      \
    typedef Type T;                                                                                                    \
    typedef Unsigned U __attribute__((unused));                                                                        \
    BLOCK_KERNEL_BODY(operands, T, RESULT_##result, expression)                                                        \
  }

// clang-format off
#define X(NAME, name, operands, result, on_floats, on_integers) \
  TYPED_KERNEL(name, operands, result, f32, u32, on_floats) \
  TYPED_KERNEL(name, operands, result, f64, u64, on_floats) \
  TYPED_KERNEL(name, operands, result, i8, u32, on_integers) \
  TYPED_KERNEL(name, operands, result, u8, u32, on_integers) \
  TYPED_KERNEL(name, operands, result, i16, u32, on_integers) \
  TYPED_KERNEL(name, operands, result, u16, u32, on_integers) \
  TYPED_KERNEL(name, operands, result, i32, u32, on_integers) \
  TYPED_KERNEL(name, operands, result, u32, u32, on_integers) \
  TYPED_KERNEL(name, operands, result, i64, u64, on_integers) \
  TYPED_KERNEL(name, operands, result, u64, u64, on_integers)
SCALAR_FUNCTIONS(X)
#undef X

static const BlockKernel kernels[SCALAR_END][DTYPE_U64 + 1] = {
#define X(NAME, name, ...) \
  [SCALAR_##NAME] = {[DTYPE_F32] = name##_f32, [DTYPE_F64] = name##_f64, [DTYPE_I8] = name##_i8, \
                     [DTYPE_U8] = name##_u8, [DTYPE_BOOL] = name##_u8, [DTYPE_I16] = name##_i16, \
                     [DTYPE_U16] = name##_u16, [DTYPE_I32] = name##_i32, [DTYPE_U32] = name##_u32, \
                     [DTYPE_I64] = name##_i64, [DTYPE_U64] = name##_u64},
  SCALAR_FUNCTIONS(X)
#undef X
};

#define X(NAME, name, operands, result, on_floats, on_integers) \
  static inline f32 name##_of(f32 a, __attribute__((unused)) f32 b) { \
    typedef f32 T __attribute__((unused)); \
    return (f32)(on_floats); \
  }
#pragma GCC diagnostic ignored "-Wunused-function"
SCALAR_FUNCTIONS(X)
#undef X

VECTOR_KERNEL(add_vectors, 2, f32, f32, add_of(a, b))
VECTOR_KERNEL(sub_vectors, 2, f32, f32, sub_of(a, b))
VECTOR_KERNEL(mul_vectors, 2, f32, f32, mul_of(a, b))
VECTOR_KERNEL(div_vectors, 2, f32, f32, div_of(a, b))
VECTOR_KERNEL(min_vectors, 2, f32, f32, min_of(a, b))
VECTOR_KERNEL(max_vectors, 2, f32, f32, max_of(a, b))
VECTOR_KERNEL(add_double_vectors, 2, f64, f64, a + b)

static const BlockKernel vector_kernels[SCALAR_END] = {
    [SCALAR_ADD] = add_vectors, [SCALAR_SUB] = sub_vectors, [SCALAR_MUL] = mul_vectors,
    [SCALAR_DIV] = div_vectors, [SCALAR_MIN] = min_vectors, [SCALAR_MAX] = max_vectors};

#define MOVING_KERNELS(Type) \
  VECTOR_KERNEL(copy_##Type, 1, Type, Type, a) \
  static void select_##Type(const Block *blocks, int64_t rows, int64_t columns) { \
    const Block result = blocks[0], test = blocks[1], yes = blocks[2], no = blocks[3]; \
    for (int64_t row = 0; row < rows; ++row) \
      for (int64_t column = 0; column < columns; ++column) { \
        const Type a = BLOCK_ELEMENT(Type, yes, yes.step), b = BLOCK_ELEMENT(Type, no, no.step); \
        BLOCK_ELEMENT(Type, result, result.step) = BLOCK_ELEMENT(boolean, test, test.step) ? a : b; \
      } \
  }
MOVING_KERNELS(u8)
MOVING_KERNELS(u16)
MOVING_KERNELS(u32)
MOVING_KERNELS(u64)

static const BlockKernel copies[] = {[1] = copy_u8, [2] = copy_u16, [4] = copy_u32, [8] = copy_u64};
static const BlockKernel selects[] = {[1] = select_u8, [2] = select_u16, [4] = select_u32, [8] = select_u64};
// clang-format on

BlockKernel block_kernel(ScalarOp op, DType type) {
  if (op == SCALAR_BITCAST) return copies[dtype_bytes(type)];
  if (op == SCALAR_SELECT) return selects[dtype_bytes(type)];
  ensure(op != SCALAR_CAST && scalar_takes(op, type));
  if (type == DTYPE_F32 && vector_kernels[op]) return vector_kernels[op];
  return type == DTYPE_F64 && op == SCALAR_ADD ? add_double_vectors : kernels[op][type];
}
