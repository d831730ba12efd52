// Casts. To avoid a kernel for every pair of types, each type widens without loss to one of four hub types, and each
// hub converts to every type.
#include "base/error.h"
#include "eval/kernels/block_loops.h"
#include "ir/scalar_math.h"

// clang-format off
// X(NAME, type, hub, its value in the hub)
#define SPOKES(X) \
  X(BOOL, boolean, i64, a != 0) X(I4, i4, i64, i4_decode(a)) X(U4, u4, i64, u4_decode(a)) \
  X(I8, i8, i64, a) X(U8, u8, i64, a) X(I16, i16, i64, a) X(U16, u16, i64, a) X(I32, i32, i64, a) X(U32, u32, i64, a) \
  X(F16, f16, f32, f16_decode(a)) X(BF16, bf16, f32, bf16_decode(a)) \
  X(F8_E4M3FN, e4m3fn, f32, e4m3fn_decode(a)) X(F8_E4M3FNUZ, e4m3fnuz, f32, e4m3fnuz_decode(a)) \
  X(F8_E5M2, e5m2, f32, e5m2_decode(a)) X(F8_E5M2FNUZ, e5m2fnuz, f32, e5m2fnuz_decode(a)) \
  X(F8_E8M0, e8m0, f32, e8m0_decode(a)) X(F4_E2M1, e2m1, f32, e2m1_decode(a))

// X(hub, NAME, type, the hub's value in the type). AS(hub, integer type) converts `a`.
#define TARGETS(X, hub, AS) \
  X(hub, BOOL, boolean, a != 0) X(hub, I4, i4, i4_encode((i8)AS(hub, i32))) X(hub, U4, u4, u4_encode((u8)AS(hub, i32))) \
  X(hub, I8, i8, AS(hub, i32)) X(hub, U8, u8, AS(hub, i32)) X(hub, I16, i16, AS(hub, i32)) \
  X(hub, U16, u16, AS(hub, i32)) X(hub, I32, i32, AS(hub, i32)) X(hub, U32, u32, AS(hub, u32)) \
  X(hub, I64, i64, AS(hub, i64)) X(hub, U64, u64, AS(hub, u64)) X(hub, F32, f32, a) X(hub, F64, f64, a) \
  X(hub, F16, f16, f16_encode((f32)a)) X(hub, BF16, bf16, bf16_encode((f32)a)) \
  X(hub, F8_E4M3FN, e4m3fn, e4m3fn_encode((f32)a)) X(hub, F8_E4M3FNUZ, e4m3fnuz, e4m3fnuz_encode((f32)a)) \
  X(hub, F8_E5M2, e5m2, e5m2_encode((f32)a)) X(hub, F8_E5M2FNUZ, e5m2fnuz, e5m2fnuz_encode((f32)a)) \
  X(hub, F8_E8M0, e8m0, e8m0_encode((f32)a)) X(hub, F4_E2M1, e2m1, e2m1_encode((f32)a))

#define SATURATED(hub, Integer) hub##_to_##Integer(a)
#define WRAPPED(hub, Integer) (Integer)a

#define X(NAME, Type, hub, value) BLOCK_KERNEL(widen_##Type, 1, Type, hub, value)
SPOKES(X)
#undef X

#define X(hub, NAME, Type, value) BLOCK_KERNEL(cast_##hub##_##Type, 1, hub, Type, value)
TARGETS(X, f32, SATURATED)
TARGETS(X, f64, SATURATED)
TARGETS(X, i64, WRAPPED)
TARGETS(X, u64, WRAPPED)
#undef X

VECTOR_KERNEL(f16_vectors_to_f32, 1, f16, f32, f16_decode(a))
VECTOR_KERNEL(bf16_vectors_to_f32, 1, bf16, f32, bf16_decode(a))
VECTOR_KERNEL(f32_vectors_to_f16, 1, f32, f16, f16_encode(a))
VECTOR_KERNEL(f32_vectors_to_f64, 1, f32, f64, a)

// Quantised weights are expanded by these, which skip the hub.
VECTOR_KERNEL(i4_vectors_to_f32, 1, i4, f32, i4_decode(a))
VECTOR_KERNEL(u4_vectors_to_f32, 1, u4, f32, u4_decode(a))
VECTOR_KERNEL(i8_vectors_to_f32, 1, i8, f32, a)
VECTOR_KERNEL(u8_vectors_to_f32, 1, u8, f32, a)

static const BlockKernel vectors_to_f32[DTYPE_END] = {
  [DTYPE_F16] = f16_vectors_to_f32, [DTYPE_BF16] = bf16_vectors_to_f32, [DTYPE_I4] = i4_vectors_to_f32,
  [DTYPE_U4] = u4_vectors_to_f32, [DTYPE_I8] = i8_vectors_to_f32, [DTYPE_U8] = u8_vectors_to_f32};

static const BlockKernel widenings[DTYPE_END] = {
#define X(NAME, Type, hub, value) [DTYPE_##NAME] = widen_##Type,
  SPOKES(X)
#undef X
};

static const BlockKernel from_hubs[DTYPE_U64 + 1][DTYPE_END] = {
#define X(hub, NAME, Type, value) [DTYPE_##NAME] = cast_##hub##_##Type,
  [DTYPE_F32] = {TARGETS(X, f32, SATURATED)}, [DTYPE_F64] = {TARGETS(X, f64, SATURATED)},
  [DTYPE_I64] = {TARGETS(X, i64, WRAPPED)}, [DTYPE_U64] = {TARGETS(X, u64, WRAPPED)},
#undef X
};
// clang-format on

DType block_cast_stop(DType from, DType to) {
  if (to == DTYPE_F32 && vectors_to_f32[from]) return to;
  return !widenings[from] ? to : dtype_is_float(from) ? DTYPE_F32 : DTYPE_I64;
}

BlockKernel block_cast_kernel(DType from, DType to) {
  if (from == to) return block_kernel(SCALAR_BITCAST, to);
  ensure(block_cast_stop(from, to) == to);
  if (to == DTYPE_F32 && vectors_to_f32[from]) return vectors_to_f32[from];
  if (from == DTYPE_F32 && to == DTYPE_F16) return f32_vectors_to_f16;
  if (from == DTYPE_F32 && to == DTYPE_F64) return f32_vectors_to_f64;
  return widenings[from] ? widenings[from] : from_hubs[from][to];
}
