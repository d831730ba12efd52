// The scalar functions, on symbolic elements.
#include <math.h>

#include "onnx/import/symbolic.h"

static const Element unknown = {0};

// An extent without a bound is taken to be of a size that memory can hold. Evaluating a size checks for overflow.
static double magnitude(Size size) {
  const int64_t low = size_lower_bound(size), high = size_upper_bound(size);
  if (!size_is_constant(size) && (low == INT64_MIN || high == INT64_MAX)) return 0x1p30 + fabs((double)size.constant);
  return fmax(fabs((double)low), fabs((double)high));
}

static bool is_tame(double bound) { return bound < 0x1p61; }

// The integers up to here are exact in the type.
static double exact_limit(DType type) { return type == DTYPE_F64 ? 0x1p52 : 0x1p24; }

Element element_of_constant(DType type, const void *array, int64_t index) {
  if (!dtype_is_float(type)) {
    const int64_t number = element_get_int(type, array, index);
    return type == DTYPE_U64 && number < 0 ? unknown : element_of(size_of(number));
  }
  double top = element_get_double(type, array, index);
  int64_t bottom = 1;
  for (; top != floor(top) && bottom < 1 << 16; bottom *= 2) top *= 2;
  if (top != floor(top) || !(fabs(top) <= 0x1p40)) return unknown;
  return (Element){true, false, size_of((int64_t)top), size_of(bottom)};
}

static Element integer_of_type(Size size, DType type) {
  const DTypeInfo *info = dtype_info(type);
  if (type == DTYPE_I64 || (magnitude(size) <= info->highest && (info->lowest < 0 || size_lower_bound(size) >= 0)))
    return element_of(size);
  return unknown;
}

static Size truncated_quotient(Size a, Size b) {
  if (size_lower_bound(a) >= 0) return size_div(a, b);
  return size_sub(size_div(size_max(a, size_of(0)), b), size_div(size_max(size_times(a, -1), size_of(0)), b));
}

// `a op b`, where one of them is too large to do arithmetic with.
static Element compare_by_bounds(ScalarOp op, Size a, Size b) {
  const bool below = size_upper_bound(a)<size_lower_bound(b), above = size_lower_bound(a)> size_upper_bound(b);
  if (!below && !above) return unknown;
  switch (op) {
  case SCALAR_MIN: return element_of(below ? a : b);
  case SCALAR_MAX: return element_of(below ? b : a);
  case SCALAR_EQ: return element_of(size_of(0));
  case SCALAR_NE: return element_of(size_of(1));
  case SCALAR_LT:
  case SCALAR_LE: return element_of(size_of(below));
  default: return unknown;
  }
}

static Element apply_to_bools(ScalarOp op, Size a, Size b) {
  switch (op) {
  case SCALAR_AND: return element_of(size_min(a, b));
  case SCALAR_OR: return element_of(size_max(a, b));
  default: return element_of(size_sub(size_of(1), size_equal(a, b)));
  }
}

static Element apply_to_integers(ScalarOp op, DType from, Size a, Size b) {
  const Size one = size_of(1);
  if (!is_tame(magnitude(a) + magnitude(b))) return compare_by_bounds(op, a, b);
  switch (op) {
  case SCALAR_NEG: return element_of(size_times(a, -1));
  case SCALAR_ABS: return element_of(size_max(a, size_times(a, -1)));
  case SCALAR_SIGN: return element_of(size_min(size_max(a, size_of(-1)), one));
  case SCALAR_ADD: return element_of(size_add(a, b));
  case SCALAR_SUB: return element_of(size_sub(a, b));
  case SCALAR_MUL: return is_tame(magnitude(a) * magnitude(b)) ? element_of(size_mul(a, b)) : unknown;
  case SCALAR_POW: return size_is(b, 2) ? apply_to_integers(SCALAR_MUL, from, a, a) : unknown;
  case SCALAR_DIV:
    if (size_upper_bound(b) < 0) return element_of(truncated_quotient(size_times(a, -1), size_times(b, -1)));
    return size_lower_bound(b) > 0 ? element_of(truncated_quotient(a, b)) : unknown;
  case SCALAR_REM:
    if (size_lower_bound(b) <= 0) return unknown;
    return element_of(size_lower_bound(a) >= 0 ? size_mod(a, b) : size_sub(a, size_mul(b, truncated_quotient(a, b))));
  case SCALAR_MIN: return element_of(size_min(a, b));
  case SCALAR_MAX: return element_of(size_max(a, b));
  case SCALAR_EQ: return element_of(size_equal(a, b));
  case SCALAR_NE: return element_of(size_sub(one, size_equal(a, b)));
  case SCALAR_LT: return element_of(size_less(a, b));
  case SCALAR_LE: return element_of(size_less(size_sub(a, b), one));
  case SCALAR_AND:
  case SCALAR_OR:
  case SCALAR_XOR: return from == DTYPE_BOOL ? apply_to_bools(op, a, b) : unknown;
  default: return unknown;
  }
}

// A float holds the fraction exactly if its top is small enough and its bottom is a power of two.
static Element fraction(Size top, Size bottom, DType type) {
  if (magnitude(top) > exact_limit(type) || magnitude(bottom) > 0x1p24) return unknown;
  Size whole;
  if (size_divides(top, bottom, &whole)) return element_of(whole);
  const bool exact = size_is_constant(bottom) && !(bottom.constant & (bottom.constant - 1));
  return (Element){true, !exact, top, bottom};
}

static Element apply_to_floats(ScalarOp op, DType type, Element a, Element b) {
  if (op == SCALAR_FLOOR) return element_of(size_div(a.top, a.bottom));
  if (op == SCALAR_CEIL) return element_of(size_ceil_div(a.top, a.bottom));
  const double bound = (magnitude(a.top) + magnitude(a.bottom)) * (magnitude(b.top) + magnitude(b.bottom));
  if (op == SCALAR_NEG) return (Element){true, a.rounded, size_times(a.top, -1), a.bottom};
  if (a.rounded || b.rounded || !is_tame(bound)) return unknown;
  if (op == SCALAR_MUL) return fraction(size_mul(a.top, b.top), size_mul(a.bottom, b.bottom), type);
  const Size bottom = size_max(a.bottom, b.bottom);
  const Size x = size_mul(a.top, size_div(bottom, a.bottom)), y = size_mul(b.top, size_div(bottom, b.bottom));
  if (op == SCALAR_DIV) return size_lower_bound(y) > 0 ? fraction(x, y, type) : unknown;
  if (op == SCALAR_POW || op == SCALAR_SIGN) return unknown;
  const Element result = apply_to_integers(op, DTYPE_I64, x, y);
  return !result.known || scalar_info(op)->gives_bool ? result : fraction(result.top, bottom, type);
}

static Element cast(Element x, DType from, DType type) {
  if (dtype_is_storage_only(type) || dtype_is_storage_only(from)) return unknown;
  if (dtype_is_float(type)) return magnitude(x.top) <= exact_limit(type) ? x : unknown;
  if (type == DTYPE_BOOL) return apply_to_integers(SCALAR_NE, DTYPE_I64, x.top, size_of(0));
  return integer_of_type(dtype_is_float(from) ? truncated_quotient(x.top, x.bottom) : x.top, type);
}

static Element choose(Element condition, Element if_true, Element if_false, DType type) {
  if (condition.known && size_is_constant(condition.top)) return condition.top.constant ? if_true : if_false;
  if (!condition.known || !if_true.known || !if_false.known || dtype_is_float(type)) return unknown;
  if (!is_tame(magnitude(if_true.top) + magnitude(if_false.top))) return unknown;
  // The clamp changes no value; it gives the result its bounds.
  const Size low = size_of(min_i64(size_lower_bound(if_true.top), size_lower_bound(if_false.top)));
  const Size chosen = size_select(condition.top, if_true.top, if_false.top);
  return element_of(low.constant == INT64_MIN ? chosen : size_max(chosen, low));
}

Element element_apply(ScalarOp op, DType from, DType type, const Element *operands) {
  if (op == SCALAR_SELECT) return choose(operands[0], operands[1], operands[2], type);
  const Element a = operands[0], b = operands[scalar_info(op)->operands - 1];
  if (!a.known || !b.known || op == SCALAR_BITCAST) return unknown;
  if (op == SCALAR_CAST) return cast(a, from, type);
  if (dtype_is_float(from)) return apply_to_floats(op, from, a, b);
  const Element result = apply_to_integers(op, from, a.top, b.top);
  return result.known && type != DTYPE_BOOL ? integer_of_type(result.top, type) : result;
}
