// The scalar functions, on symbolic elements.
#include <math.h>

#include "ir/sizes/size_float.h"
#include "onnx/import/symbolic.h"

static const Element unknown = {0};

static bool is_open(const Symbol *symbol, const void *unused) {
  (void)unused;
  return symbol->late ? symbol->max >= OPEN_EXTENT : symbol->max == INT64_MAX || symbol->max == OPEN_EXTENT;
}

static bool has_no_limit(Size size) { return size_any_symbol(size, is_open, NULL); }

static double bound_on(Size size) {
  return fmax(fabs((double)size_lower_bound(size)), fabs((double)size_upper_bound(size)));
}

// For judging whether 64 bits are enough. A size without a limit is taken to be of a tensor that memory can hold, and
// evaluating it checks for overflow.
static double magnitude(Size size) {
  if (bound_on(size) < 0x1p24 || !has_no_limit(size)) return bound_on(size);
  double coefficients = 0;
  for (int i = 0; i < size.sum->count; ++i) coefficients += fabs((double)size.sum->terms[i].coefficient);
  return 256 * coefficients + fabs((double)size.constant);
}

static bool is_tame(double bound) { return bound < 0x1p61; }

// The integers up to here are exact in the type.
static double exact_limit(DType type) { return type == DTYPE_F64 ? 0x1p52 : 0x1p24; }

static bool has_fraction(Element x) { return !size_is(x.bottom, 0); }
static Size differs(Size a, Size b) { return size_sub(size_of(1), size_equal(a, b)); }
static Size on_code(AtomKind kind, Size a) { return float_size_apply(kind, a, size_of(0)); }
static Size rounded_to(DType type, Size code) { return type == DTYPE_F64 ? code : on_code(ATOM_FLOAT_NARROW, code); }
static Element element_of_code(Size code) { return (Element){.known = float_size_is_finite(code), .code = code}; }

static Size code_of(Element x, DType type) {
  if (x.presumed || !has_fraction(x)) return x.code;
  const Size top = on_code(ATOM_FLOAT_OF_INTEGER, x.top);
  if (size_is(x.bottom, 1)) return top;
  const Size quotient = float_size_apply(ATOM_FLOAT_DIV, top, on_code(ATOM_FLOAT_OF_INTEGER, x.bottom));
  return x.rounded ? rounded_to(type, quotient) : quotient;
}

Element element_of_constant(DType type, const void *array, int64_t index) {
  if (!dtype_is_float(type)) {
    const int64_t number = element_get_int(type, array, index);
    return type == DTYPE_U64 && number < 0 ? unknown : element_of(size_of(number));
  }
  const double number = element_get_double(type, array, index);
  double top = number;
  int64_t bottom = 1;
  for (; top != floor(top) && bottom < 1 << 16; bottom *= 2) top *= 2;
  if (top != floor(top) || !(fabs(top) <= 0x1p40)) return element_of_code(float_size_of(number));
  return (Element){.known = true, .top = size_of((int64_t)top), .bottom = size_of(bottom)};
}

bool element_number(Element element, DType type, double *number) {
  const Size code = element.known ? code_of(element, type) : size_of(0);
  *number = float_of_code(code.constant);
  return element.known && size_is_constant(code) && size_is(element.doubt, 0);
}

static Element integer_of_type(Element x, DType type) {
  const DTypeInfo *info = dtype_info(type);
  if (type == DTYPE_I64 || (bound_on(x.top) <= info->highest && (info->lowest < 0 || size_lower_bound(x.top) >= 0)))
    return x;
  if (type != DTYPE_I32 || magnitude(x.top) > info->highest || !has_no_limit(x.top)) return unknown;
  x.doubt = size_max(x.doubt, size_max(size_less(size_of(INT32_MAX), x.top), size_less(x.top, size_of(INT32_MIN))));
  return x;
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
  const bool large_top = bound_on(top) > exact_limit(type), large_bottom = bound_on(bottom) > 0x1p24;
  if ((large_top && (magnitude(top) > exact_limit(type) || !has_no_limit(top))) ||
      (large_bottom && !has_no_limit(bottom)))
    return unknown;
  Element x = {.known = true, .presumed = large_top || large_bottom, .bottom = size_of(1)};
  if (size_divides(top, bottom, &x.top)) return x;
  x.top = top;
  x.bottom = bottom;
  x.rounded = !size_is_constant(bottom) || (bottom.constant & (bottom.constant - 1));
  return x;
}

static Element apply_to_fractions(ScalarOp op, DType type, Element a, Element b) {
  if (!has_fraction(a) || !has_fraction(b)) return unknown;
  if (op == SCALAR_FLOOR) return element_of(size_div(a.top, a.bottom));
  if (op == SCALAR_CEIL) return element_of(size_ceil_div(a.top, a.bottom));
  const double bound = (magnitude(a.top) + magnitude(a.bottom)) * (magnitude(b.top) + magnitude(b.bottom));
  if (op == SCALAR_NEG)
    return (Element){.known = true, .rounded = a.rounded, .top = size_times(a.top, -1), .bottom = a.bottom};
  if (a.rounded || b.rounded || !is_tame(bound)) return unknown;
  if (op == SCALAR_MUL) return fraction(size_mul(a.top, b.top), size_mul(a.bottom, b.bottom), type);
  const Size bottom = size_max(a.bottom, b.bottom);
  const Size x = size_mul(a.top, size_div(bottom, a.bottom)), y = size_mul(b.top, size_div(bottom, b.bottom));
  if (op == SCALAR_DIV) return size_lower_bound(y) > 0 ? fraction(x, y, type) : unknown;
  if (op == SCALAR_POW || op == SCALAR_SIGN) return unknown;
  const Element result = apply_to_integers(op, DTYPE_I64, x, y);
  return !result.known || scalar_info(op)->gives_bool ? result : fraction(result.top, bottom, type);
}

static Size negated(Size size) { return size_times(size, -1); }

static Element computed(AtomKind kind, DType type, Size a, Size b) {
  return element_of_code(rounded_to(type, float_size_apply(kind, a, b)));
}

// Floats are compared through the sign of their difference, since a difference of codes could overflow.
static Size code_is_less(Size a, Size b) {
  return size_less(float_size_apply(ATOM_FLOAT_ADD, a, negated(b)), size_of(0));
}

static Element rounded_code(AtomKind kind, Size code, int64_t sign) {
  if (size_is_constant(code) && !is_tame(fabs(float_of_code(code.constant)))) return unknown;
  return element_of(size_times(on_code(kind, size_times(code, sign)), sign));
}

static Element apply_to_codes(ScalarOp op, DType type, Size a, Size b) {
  const Size one = size_of(1);
  switch (op) {
  case SCALAR_NEG: return element_of_code(negated(a));
  case SCALAR_ABS: return element_of_code(size_max(a, negated(a)));
  case SCALAR_FLOOR: return rounded_code(ATOM_FLOAT_FLOOR, a, 1);
  case SCALAR_CEIL: return rounded_code(ATOM_FLOAT_FLOOR, a, -1);
  case SCALAR_ROUND: return rounded_code(ATOM_FLOAT_ROUND, a, 1);
  case SCALAR_SQRT: return computed(ATOM_FLOAT_SQRT, type, a, size_of(0));
  case SCALAR_ADD: return computed(ATOM_FLOAT_ADD, type, a, b);
  case SCALAR_SUB: return computed(ATOM_FLOAT_ADD, type, a, negated(b));
  case SCALAR_MUL: return computed(ATOM_FLOAT_MUL, type, a, b);
  case SCALAR_DIV: return computed(ATOM_FLOAT_DIV, type, a, b);
  case SCALAR_MIN: return element_of_code(size_min(a, b));
  case SCALAR_MAX: return element_of_code(size_max(a, b));
  case SCALAR_LT: return element_of(code_is_less(a, b));
  case SCALAR_LE: return element_of(size_sub(one, code_is_less(b, a)));
  case SCALAR_NE: return element_of(size_max(code_is_less(a, b), code_is_less(b, a)));
  case SCALAR_EQ: return element_of(size_sub(one, size_max(code_is_less(a, b), code_is_less(b, a))));
  default: return unknown;
  }
}

// Of two forms of one result, the first is simpler but presumed, and the second is exact.
static Element presume(Element simple, Element exact, DType type) {
  if (!simple.known || !exact.known) return exact;
  if (!dtype_is_float(type)) {
    simple.doubt = differs(simple.top, exact.top);
    return simple;
  }
  simple.presumed = true;
  simple.code = code_of(exact, type);
  return simple;
}

static Element apply_to_floats(ScalarOp op, DType from, DType type, Element a, Element b) {
  const Element simple = apply_to_fractions(op, from, a, b);
  if (simple.known && !simple.presumed && !a.presumed && !b.presumed) return simple;
  return presume(simple, apply_to_codes(op, from, code_of(a, from), code_of(b, from)), type);
}

static Element truncated(Element x, DType from) {
  const Element simple = has_fraction(x) ? element_of(truncated_quotient(x.top, x.bottom)) : unknown;
  if (simple.known && !x.presumed) return simple;
  const Size code = code_of(x, from), zero = size_of(0);
  const Element up = rounded_code(ATOM_FLOAT_FLOOR, size_max(code, zero), 1);
  const Element down = rounded_code(ATOM_FLOAT_FLOOR, size_min(code, zero), -1);
  return presume(simple, up.known && down.known ? element_of(size_add(up.top, down.top)) : unknown, DTYPE_I64);
}

static Element to_float(Element x, DType from, DType type) {
  // A float64 that a rounded float32 widens to is no longer the nearest to the fraction.
  const bool keeps_fraction = has_fraction(x) && !x.rounded;
  const Element simple = keeps_fraction ? fraction(x.top, x.bottom, type) : unknown;
  if (simple.known && !simple.presumed && !x.presumed) return simple;
  const Size code = code_of(x, from);
  return presume(simple, element_of_code(rounded_to(type, code)), type);
}

static Element cast(Element x, DType from, DType type) {
  if (dtype_is_storage_only(type) || dtype_is_storage_only(from)) return unknown;
  if (dtype_is_float(type)) return to_float(x, from, type);
  if (type == DTYPE_BOOL && dtype_is_float(from))
    return apply_to_floats(SCALAR_NE, from, type, x, element_of(size_of(0)));
  if (type == DTYPE_BOOL) return apply_to_integers(SCALAR_NE, DTYPE_I64, x.top, size_of(0));
  const Element whole = dtype_is_float(from) ? truncated(x, from) : x;
  return whole.known ? integer_of_type(whole, type) : unknown;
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

static Element apply(ScalarOp op, DType from, DType type, const Element *operands) {
  if (op == SCALAR_SELECT) return choose(operands[0], operands[1], operands[2], type);
  const Element a = operands[0], b = operands[scalar_info(op)->operands - 1];
  if (!a.known || !b.known || op == SCALAR_BITCAST) return unknown;
  if (op == SCALAR_CAST) return cast(a, from, type);
  if (dtype_is_float(from)) return dtype_is_storage_only(from) ? unknown : apply_to_floats(op, from, type, a, b);
  const Element result = apply_to_integers(op, from, a.top, b.top);
  return result.known && type != DTYPE_BOOL ? integer_of_type(result, type) : result;
}

Element element_apply(ScalarOp op, DType from, DType type, const Element *operands) {
  Element result = apply(op, from, type, operands);
  for (int i = 0; result.known && i < scalar_info(op)->operands; ++i)
    if (!size_same(result.doubt, operands[i].doubt)) result.doubt = size_max(result.doubt, operands[i].doubt);
  return result;
}
