#include "ir/dtype.h"

#include <float.h>
#include <string.h>

#include "base/error.h"
#include "ir/scalar_math.h"

static const DTypeInfo types[DTYPE_END] = {
    [DTYPE_BOOL] = {"bool", "boolean", 1, KIND_BOOL, DTYPE_BOOL, 0, 1},
    [DTYPE_I4] = {"int4", "i4", 1, KIND_SIGNED, DTYPE_I8, -8, 7},
    [DTYPE_I8] = {"int8", "i8", 1, KIND_SIGNED, DTYPE_I8, INT8_MIN, INT8_MAX},
    [DTYPE_I16] = {"int16", "i16", 2, KIND_SIGNED, DTYPE_I16, INT16_MIN, INT16_MAX},
    [DTYPE_I32] = {"int32", "i32", 4, KIND_SIGNED, DTYPE_I32, INT32_MIN, INT32_MAX},
    [DTYPE_I64] = {"int64", "i64", 8, KIND_SIGNED, DTYPE_I64, (double)INT64_MIN, (double)INT64_MAX},
    [DTYPE_U4] = {"uint4", "u4", 1, KIND_UNSIGNED, DTYPE_U8, 0, 15},
    [DTYPE_U8] = {"uint8", "u8", 1, KIND_UNSIGNED, DTYPE_U8, 0, UINT8_MAX},
    [DTYPE_U16] = {"uint16", "u16", 2, KIND_UNSIGNED, DTYPE_U16, 0, UINT16_MAX},
    [DTYPE_U32] = {"uint32", "u32", 4, KIND_UNSIGNED, DTYPE_U32, 0, UINT32_MAX},
    [DTYPE_U64] = {"uint64", "u64", 8, KIND_UNSIGNED, DTYPE_U64, 0, (double)UINT64_MAX},
    [DTYPE_F4_E2M1] = {"float4_e2m1", "e2m1", 1, KIND_FLOAT, DTYPE_F32, -6, 6},
    [DTYPE_F8_E4M3FN] = {"float8_e4m3fn", "e4m3fn", 1, KIND_FLOAT, DTYPE_F32, -448, 448},
    [DTYPE_F8_E4M3FNUZ] = {"float8_e4m3fnuz", "e4m3fnuz", 1, KIND_FLOAT, DTYPE_F32, -240, 240},
    [DTYPE_F8_E5M2] = {"float8_e5m2", "e5m2", 1, KIND_FLOAT, DTYPE_F32, -57344, 57344},
    [DTYPE_F8_E5M2FNUZ] = {"float8_e5m2fnuz", "e5m2fnuz", 1, KIND_FLOAT, DTYPE_F32, -57344, 57344},
    [DTYPE_F8_E8M0] = {"float8_e8m0", "e8m0", 1, KIND_FLOAT, DTYPE_F32, 0x1p-127, 0x1p127},
    [DTYPE_F16] = {"float16", "f16", 2, KIND_FLOAT, DTYPE_F32, -65504, 65504},
    [DTYPE_BF16] = {"bfloat16", "bf16", 2, KIND_FLOAT, DTYPE_F32, -0x1.FEp127, 0x1.FEp127},
    [DTYPE_F32] = {"float32", "f32", 4, KIND_FLOAT, DTYPE_F32, -FLT_MAX, FLT_MAX},
    [DTYPE_F64] = {"float64", "f64", 8, KIND_FLOAT, DTYPE_F64, -DBL_MAX, DBL_MAX},
};

bool dtype_is_valid(int64_t number) { return number > 0 && number < DTYPE_END && types[number].name; }

const DTypeInfo *dtype_info(DType type) {
  ensure(dtype_is_valid(type));
  return &types[type];
}

// clang-format off
#define SMALL_FLOATS(X) \
  X(F16, f16) X(BF16, bf16) X(F8_E4M3FN, e4m3fn) X(F8_E4M3FNUZ, e4m3fnuz) X(F8_E5M2, e5m2) \
  X(F8_E5M2FNUZ, e5m2fnuz) X(F8_E8M0, e8m0) X(F4_E2M1, e2m1)
// clang-format on

// Elements go through a u64 (the host is little-endian), so that arrays need no alignment.
static u64 load_bits(DType type, const void *array, int64_t index) {
  u64 bits = 0;
  memcpy(&bits, (const char *)array + index * dtype_bytes(type), (size_t)dtype_bytes(type));
  return bits;
}

static void store_bits(DType type, void *array, int64_t index, u64 bits) {
  memcpy((char *)array + index * dtype_bytes(type), &bits, (size_t)dtype_bytes(type));
}

double element_get_double(DType type, const void *array, int64_t index) {
  const u64 bits = load_bits(type, array, index);
  double wide;
  switch (type) {
#define X(NAME, tag)                                                                                                   \
  case DTYPE_##NAME: return tag##_decode((tag)bits);
    SMALL_FLOATS(X)
#undef X
  case DTYPE_F32: return float_of_bits((u32)bits);
  case DTYPE_F64: memcpy(&wide, &bits, sizeof wide); return wide;
  case DTYPE_U64: return (double)bits;
  default: return (double)element_get_int(type, array, index);
  }
}

int64_t element_get_int(DType type, const void *array, int64_t index) {
  if (dtype_is_float(type)) return f64_to_i64(element_get_double(type, array, index));
  const u64 bits = load_bits(type, array, index);
  switch (type) {
  case DTYPE_BOOL: return bits != 0;
  case DTYPE_I4: return i4_decode((i4)bits);
  case DTYPE_U4: return u4_decode((u4)bits);
  case DTYPE_I8: return (i8)bits;
  case DTYPE_I16: return (i16)bits;
  case DTYPE_I32: return (i32)bits;
  default: return (int64_t)bits;
  }
}

void element_set_double(DType type, void *array, int64_t index, double value) {
  u64 bits;
  switch (type) {
#define X(NAME, tag)                                                                                                   \
  case DTYPE_##NAME: bits = tag##_encode((f32)value); break;
    SMALL_FLOATS(X)
#undef X
  case DTYPE_F32: bits = bits_of_float((f32)value); break;
  case DTYPE_F64: memcpy(&bits, &value, sizeof bits); break;
  case DTYPE_BOOL: bits = value != 0; break;
  case DTYPE_U32: bits = f64_to_u32(value); break;
  case DTYPE_I64: bits = (u64)f64_to_i64(value); break;
  case DTYPE_U64: bits = f64_to_u64(value); break;
  default: element_set_int(type, array, index, f64_to_i32(value)); return;
  }
  store_bits(type, array, index, bits);
}

void element_set_int(DType type, void *array, int64_t index, int64_t value) {
  if (dtype_is_float(type))
    element_set_double(type, array, index, type == DTYPE_F64 ? (f64)value : (f32)value);
  else if (type == DTYPE_BOOL)
    store_bits(type, array, index, value != 0);
  else
    store_bits(type, array, index, type == DTYPE_I4 || type == DTYPE_U4 ? (u64)value & 15 : (u64)value);
}
