#include "cli/tensor.h"

#include <math.h>
#include <string.h>

const ferrule_tensor *tensors_find(Tensors tensors, const char *name) {
  for (int i = 0; i < tensors.count; i++)
    if (!strcmp(tensors.items[i].name, name)) return &tensors.items[i];
  return NULL;
}

size_t element_count(int rank, const int64_t *dims) {
  for (int axis = 0; axis < rank; axis++)
    if (dims[axis] == 0) return 0;
  size_t count = 1;
  for (int axis = 0; axis < rank; axis++)
    if (dims[axis] < 0 || __builtin_mul_overflow(count, dims[axis], &count) || count > SIZE_MAX / 16)
      fail(FERRULE_LIMIT_EXCEEDED, "a tensor has more elements than any memory holds");
  return count;
}

size_t tensor_count(const ferrule_tensor *tensor) { return element_count(tensor->rank, tensor->dims); }
size_t tensor_bytes(const ferrule_tensor *tensor) { return tensor_count(tensor) * ferrule_dtype_size(tensor->dtype); }

bool dtype_is_float(ferrule_dtype dtype) {
  const char *name = ferrule_dtype_name(dtype);
  return name && strstr(name, "float");
}

static bool dtype_is_signed(ferrule_dtype dtype) { return !strncmp(ferrule_dtype_name(dtype), "int", 3); }

static int integer_bits(ferrule_dtype dtype) {
  if (dtype == FERRULE_BOOL) return 1;
  return dtype == FERRULE_INT4 || dtype == FERRULE_UINT4 ? 4 : 8 * (int)ferrule_dtype_size(dtype);
}

typedef struct SmallFloat {
  int exponent_bits, mantissa_bits, bias;
  enum { specials_ieee, nan_is_all_ones, nan_is_minus_zero, specials_none } specials;
} SmallFloat;

static const SmallFloat small_floats[] = {
    [FERRULE_FLOAT16] = {5, 10, 15, specials_ieee},       [FERRULE_BFLOAT16] = {8, 7, 127, specials_ieee},
    [FERRULE_FLOAT8_E4M3FN] = {4, 3, 7, nan_is_all_ones}, [FERRULE_FLOAT8_E4M3FNUZ] = {4, 3, 8, nan_is_minus_zero},
    [FERRULE_FLOAT8_E5M2] = {5, 2, 15, specials_ieee},    [FERRULE_FLOAT8_E5M2FNUZ] = {5, 2, 16, nan_is_minus_zero},
    [FERRULE_FLOAT4_E2M1] = {2, 1, 1, specials_none},
};

static double decode_small_float(SmallFloat format, uint64_t bits) {
  uint64_t sign_bit = 1ULL << (format.exponent_bits + format.mantissa_bits), one = 1ULL << format.mantissa_bits;
  uint64_t magnitude = bits & (sign_bit - 1), mantissa = magnitude % one;
  int exponent = (int)(magnitude / one);
  double sign = bits & sign_bit ? -1 : 1;
  if (format.specials == specials_ieee && magnitude >= sign_bit - one) return mantissa ? NAN : sign * INFINITY;
  if (format.specials == nan_is_all_ones && magnitude == sign_bit - 1) return NAN;
  if (format.specials == nan_is_minus_zero && bits == sign_bit) return NAN;
  int scale = (exponent ? exponent : 1) - format.bias - format.mantissa_bits;
  return sign * ldexp((double)(exponent ? one + mantissa : mantissa), scale);
}

// Rounds to the nearest, ties to even. For the formats that have infinities.
static uint64_t encode_small_float(SmallFloat format, double value) {
  uint64_t sign_bit = 1ULL << (format.exponent_bits + format.mantissa_bits), one = 1ULL << format.mantissa_bits;
  uint64_t infinity = sign_bit - one, sign = signbit(value) ? sign_bit : 0;
  if (!isfinite(value)) return sign | infinity | (isnan(value) ? one / 2 : 0);
  int exponent = value != 0 && ilogb(value) > 1 - format.bias ? ilogb(value) : 1 - format.bias;
  uint64_t steps = (uint64_t)rint(ldexp(fabs(value), format.mantissa_bits - exponent));
  uint64_t magnitude = (uint64_t)(exponent + format.bias - 1) * one + steps;
  return sign | (magnitude < infinity ? magnitude : infinity);
}

long double tensor_get(const ferrule_tensor *tensor, size_t index) {
  ferrule_dtype dtype = tensor->dtype;
  if (dtype == FERRULE_FLOAT32) return ((const float *)tensor->data)[index];
  if (dtype == FERRULE_FLOAT64) return ((const double *)tensor->data)[index];
  size_t size = ferrule_dtype_size(dtype);
  uint64_t bits = 0;
  memcpy(&bits, (const char *)tensor->data + index * size, size);
  if (dtype == FERRULE_BOOL) return bits != 0;
  if (dtype == FERRULE_FLOAT8_E8M0) return bits == 255 ? NAN : ldexp(1, (int)bits - 127);
  if (dtype_is_float(dtype)) return decode_small_float(small_floats[dtype], bits);
  int spare = 64 - integer_bits(dtype);
  if (dtype_is_signed(dtype)) return (int64_t)(bits << spare) >> spare;
  return bits << spare >> spare;
}

const char *tensor_element_text(Arena *arena, const ferrule_tensor *tensor, size_t index) {
  return arena_printf(arena, "%.*Lg", dtype_is_float(tensor->dtype) ? 7 : 20, tensor_get(tensor, index));
}

static bool store_integer(ferrule_dtype dtype, long double value, void *element) {
  int bits = integer_bits(dtype);
  long double least = dtype_is_signed(dtype) ? -ldexpl(1, bits - 1) : 0;
  if (value < least || value >= least + ldexpl(1, bits)) return false;
  uint64_t pattern = (value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value) & (UINT64_MAX >> (64 - bits));
  memcpy(element, &pattern, ferrule_dtype_size(dtype));
  return true;
}

static bool store_float(ferrule_dtype dtype, double value, void *element) {
  double stored = value;
  if (dtype == FERRULE_FLOAT64) {
    *(double *)element = value;
  } else if (dtype == FERRULE_FLOAT32) {
    stored = *(float *)element = (float)value;
  } else {
    *(uint16_t *)element = (uint16_t)encode_small_float(small_floats[dtype], value);
    stored = decode_small_float(small_floats[dtype], *(uint16_t *)element);
  }
  return !isinf(stored) || isinf(value);
}

ferrule_tensor tensor_convert(Arena *arena, const ferrule_tensor *tensor, ferrule_dtype dtype, const char *source) {
  if (tensor->dtype == dtype) return *tensor;
  size_t count = tensor_count(tensor), size = ferrule_dtype_size(dtype);
  char *data = arena_alloc(arena, count, size);
  bool to_float = dtype_is_float(dtype);
  for (size_t i = 0; i < count; i++) {
    long double value = tensor_get(tensor, i);
    if (!(to_float ? store_float(dtype, (double)value, data + i * size) : store_integer(dtype, value, data + i * size)))
      refuse("%s: element %zu is %s, which does not fit %s", source, i, tensor_element_text(arena, tensor, i),
             ferrule_dtype_name(dtype));
  }
  return (ferrule_tensor){tensor->name, dtype, tensor->rank, tensor->dims, data};
}

const char *shape_text(Arena *arena, int rank, const int64_t *dims) {
  if (rank <= 0) return rank ? "any shape" : "scalar";
  const char *text = "";
  for (int axis = 0; axis < rank; axis++) {
    const char *extent = dims[axis] < 0 ? "?" : arena_printf(arena, "%lld", (long long)dims[axis]);
    text = arena_printf(arena, "%s%s%s", text, axis ? "x" : "", extent);
  }
  return text;
}

const char *quantity_text(Arena *arena, double amount, const char *unit) {
  static const char *const prefixes[] = {"", "k", "M", "G", "T", "P"};
  int power = 0;
  for (; amount >= 999.5 && power + 1 < COUNT_OF(prefixes); power++) amount /= 1000;
  return arena_printf(arena, "%.3g %s%s", amount, prefixes[power], unit);
}
