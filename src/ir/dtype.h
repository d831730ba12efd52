// Element types.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Numbered as ferrule_dtype and ONNX are.
typedef enum DType {
  DTYPE_NONE = 0,
  DTYPE_F32 = 1,
  DTYPE_U8 = 2,
  DTYPE_I8 = 3,
  DTYPE_U16 = 4,
  DTYPE_I16 = 5,
  DTYPE_I32 = 6,
  DTYPE_I64 = 7,
  DTYPE_BOOL = 9,
  DTYPE_F16 = 10,
  DTYPE_F64 = 11,
  DTYPE_U32 = 12,
  DTYPE_U64 = 13,
  DTYPE_BF16 = 16,
  DTYPE_F8_E4M3FN = 17,
  DTYPE_F8_E4M3FNUZ = 18,
  DTYPE_F8_E5M2 = 19,
  DTYPE_F8_E5M2FNUZ = 20,
  DTYPE_U4 = 21,
  DTYPE_I4 = 22,
  DTYPE_F4_E2M1 = 23,
  DTYPE_F8_E8M0 = 24,
  DTYPE_END
} DType;

typedef enum DTypeKind { KIND_BOOL, KIND_SIGNED, KIND_UNSIGNED, KIND_FLOAT } DTypeKind;

typedef struct DTypeInfo {
  const char *name; // "float32"
  const char *tag;  // "f32": the type's name in device code, and the stem of its functions in ir/scalar_math.h
  int bytes;        // 4-bit types take a byte each, in its low bits; the high bits are 0
  DTypeKind kind;
  // Nothing computes in a storage-only type (floats narrower than 32 bits, and 4-bit integers): its values are only
  // moved, or cast. `widened` is the type that holds all its values, and the type itself for the others.
  DType widened;
  double lowest, highest; // finite
} DTypeInfo;

bool dtype_is_valid(int64_t number);
const DTypeInfo *dtype_info(DType type);

static inline const char *dtype_name(DType type) { return dtype_info(type)->name; }
static inline int dtype_bytes(DType type) { return dtype_info(type)->bytes; }
static inline bool dtype_is_float(DType type) { return dtype_info(type)->kind == KIND_FLOAT; }
static inline bool dtype_is_integer(DType type) { return !dtype_is_float(type) && type != DTYPE_BOOL; }
static inline bool dtype_is_storage_only(DType type) { return dtype_info(type)->widened != type; }

// One element of an array, converted as SCALAR_CAST converts it. For set-up and tests, not for inner loops.
double element_get_double(DType type, const void *array, int64_t index);
int64_t element_get_int(DType type, const void *array, int64_t index);
void element_set_double(DType type, void *array, int64_t index, double value);
void element_set_int(DType type, void *array, int64_t index, int64_t value);
