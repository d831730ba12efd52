// Conversions between element types.
#include <math.h>

#include "onnx/import/importer.h"

enum { ROUND_UP, ROUND_DOWN, ROUND_NEAREST };

static bool is_float8(DType type) { return type >= DTYPE_F8_E4M3FN && type <= DTYPE_F8_E5M2FNUZ; }
static bool is_4_bit(DType type) { return type == DTYPE_U4 || type == DTYPE_I4 || type == DTYPE_F4_E2M1; }

// A float8e8m0 is the exponent field of a float32, so rounding is an addition that may carry into that field.
static Value *to_exponent(Graph *g, Value *x, int rounding, bool saturate) {
  enum { MANTISSA_BITS = 23, HALF = 1 << (MANTISSA_BITS - 1), NOT_A_NUMBER = 255 };
  static const int carries[] = {[ROUND_UP] = 2 * HALF - 1, [ROUND_DOWN] = 0, [ROUND_NEAREST] = HALF};
  // Below the normal numbers there is one code, 0 for 2^-127, and the next starts at these bits.
  static const int first_of_code_1[] = {
      [ROUND_UP] = HALF + 1, [ROUND_DOWN] = 2 * HALF, [ROUND_NEAREST] = HALF + HALF / 2};
  Value *magnitude = op_unary(g, SCALAR_ABS, op_cast(g, x, DTYPE_F32)), *bits = op_bitcast(g, magnitude, DTYPE_U32);
  Value *code =
      op_binary_number(g, SCALAR_SHR, op_binary_number(g, SCALAR_ADD, bits, carries[rounding]), MANTISSA_BITS);
  Value *tiny = op_binary_number(g, SCALAR_LT, bits, first_of_code_1[rounding]);
  code = op_select(g, tiny, op_integer(g, DTYPE_U32, 0), code);
  code = op_binary_number(g, SCALAR_MIN, code, NOT_A_NUMBER - saturate);
  Value *finite = op_binary_number(g, SCALAR_LT, magnitude, INFINITY);
  code = op_select(g, finite, code, op_integer(g, DTYPE_U32, NOT_A_NUMBER));
  return op_bitcast(g, op_cast(g, code, DTYPE_U8), DTYPE_F8_E8M0);
}

// ONNX leaves the result undefined, and its reference gives 0.
static Value *zero_outside(Graph *g, Value *x, const DTypeInfo *range) {
  Value *above_lowest = op_binary(g, SCALAR_LT, op_number(g, x->type, range->lowest - 1), x);
  Value *inside = op_binary(g, SCALAR_AND, above_lowest, op_binary_number(g, SCALAR_LT, x, range->highest + 1));
  return op_select(g, inside, x, op_number(g, x->type, 0));
}

static void cast_to(Lowering *l, DType type) {
  Graph *g = l->g;
  const bool saturate = attribute_int(l, "saturate", 1);
  const int rounding = attribute_choice(l, "round_mode", "up|down|nearest");
  Value *x = input(l, 0);
  if (declared_type(l, 0) == type) {
    set_output_datum(l, 0, *input_datum(l, 0));
    return;
  }
  if (type == DTYPE_F8_E8M0) {
    x = to_exponent(g, x, rounding, saturate);
  } else if (is_float8(type) && saturate) {
    x = op_binary_number(g, SCALAR_MAX, op_cast(g, x, DTYPE_F32), dtype_info(type)->lowest);
    x = op_binary_number(g, SCALAR_MIN, x, dtype_info(type)->highest);
  } else if (is_4_bit(type) && dtype_is_integer(type) && dtype_is_float(x->type)) {
    x = zero_outside(g, op_cast(g, x, dtype_info(x->type)->widened), dtype_info(type));
  }
  set_output_as(l, 0, op_cast(g, x, type), type);
}

static void lower_cast(Lowering *l) { cast_to(l, require_element_type(required_int(l, "to"))); }
static void lower_cast_like(Lowering *l) { cast_to(l, declared_type(l, 1)); }

static void lower_bit_cast(Lowering *l) {
  const DType from = declared_type(l, 0), type = require_element_type(required_int(l, "to"));
  if (is_4_bit(from) != is_4_bit(type))
    fail(FERRULE_INVALID_MODEL, "%s and %s differ in size", dtype_name(from), dtype_name(type));
  Value *x = narrow_to(l->g, input(l, 0), from);
  // A bool must be 0 or 1.
  set_output_as(l, 0, op_bitcast(l->g, x, type == DTYPE_BOOL ? DTYPE_U8 : type), type);
}

const Operator cast_operators[] = {
    {"BitCast", 26, .lower = lower_bit_cast, .flags = TAKES_STORAGE_TYPES},
    {"Cast", 6, .lower = lower_cast, .flags = TAKES_STORAGE_TYPES,
     .note = "A float outside an integer type's range saturates at 32 or 64 bits, and gives 0 in a 4-bit type. NaN "
             "gives 0."},
    {"CastLike", 15, .lower = lower_cast_like, .flags = TAKES_STORAGE_TYPES},
    {0},
};
