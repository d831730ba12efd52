#include "ir/sizes/size_float.h"

#include <math.h>
#include <string.h>

enum { MOST_FACTORS = 8, MOST_CHOICES = 4 };

#define LARGEST_INTEGER 0x1p62

static int64_t code_of(double number) {
  const double magnitude = fabs(number);
  int64_t bits;
  memcpy(&bits, &magnitude, sizeof bits);
  return number < 0 ? -bits : bits;
}

double float_of_code(int64_t code) {
  if (code == INT64_MIN || code == INT64_MAX) return code < 0 ? -INFINITY : INFINITY;
  const int64_t bits = code < 0 ? -code : code;
  double magnitude;
  memcpy(&magnitude, &bits, sizeof magnitude);
  return code < 0 ? -magnitude : magnitude;
}

Size float_size_of(double number) { return size_of(code_of(number)); }

static double least(Size code) { return float_of_code(size_lower_bound(code)); }
static double greatest(Size code) { return float_of_code(size_upper_bound(code)); }

bool float_size_is_finite(Size code) { return isfinite(least(code)) && isfinite(greatest(code)); }

static bool gives_integer(AtomKind kind) { return kind == ATOM_FLOAT_FLOOR || kind == ATOM_FLOAT_ROUND; }

static double compute(AtomKind kind, int64_t a, int64_t b) {
  const double x = float_of_code(a), y = float_of_code(b);
  switch (kind) {
  case ATOM_FLOAT_OF_INTEGER: return (double)a;
  case ATOM_FLOAT_ADD: return x + y;
  case ATOM_FLOAT_MUL: return x * y;
  case ATOM_FLOAT_DIV: return x / y;
  case ATOM_FLOAT_SQRT: return sqrt(x);
  case ATOM_FLOAT_NARROW: return (float)x;
  case ATOM_FLOAT_FLOOR: return floor(x);
  default: return rint(x);
  }
}

int64_t float_atom_value(AtomKind kind, int64_t a, int64_t b) {
  const double result = compute(kind, a, b);
  if (!gives_integer(kind)) return code_of(result);
  if (!(fabs(result) <= LARGEST_INTEGER)) fail_size_overflow();
  return (int64_t)result;
}

// ---- Bounds ----

// A product of codes that are not negative, over another.
typedef struct Quotient {
  Size factors[2][MOST_FACTORS];
  int counts[2];
} Quotient;

enum { ABOVE, BELOW };

// The atom that a code is, past any roundings to float32.
static const Atom *unrounded_atom(Size code) {
  const Atom *atom = size_as_atom(code);
  return atom && atom->kind == ATOM_FLOAT_NARROW ? unrounded_atom(atom->a) : atom;
}

static bool gather_factors(Quotient *quotient, Size code, int side) {
  const Atom *atom = unrounded_atom(code);
  if (atom && (atom->kind == ATOM_FLOAT_MUL || atom->kind == ATOM_FLOAT_DIV))
    return gather_factors(quotient, atom->a, side) &&
           gather_factors(quotient, atom->b, atom->kind == ATOM_FLOAT_MUL ? side : !side);
  if (size_lower_bound(code) < 0 || quotient->counts[side] == MOST_FACTORS) return false;
  quotient->factors[side][quotient->counts[side]++] = code;
  return true;
}

// True if a <= b, apart from rounding.
static bool is_at_most(Size a, Size b, int choices) {
  const Atom *x = unrounded_atom(a), *y = unrounded_atom(b);
  if (!x || !y || x == y) return x && y;
  if (x->kind == ATOM_FLOAT_OF_INTEGER && y->kind == ATOM_FLOAT_OF_INTEGER) return size_proves_le(x->a, y->a);
  return choices && y->kind == ATOM_MAX && (is_at_most(a, y->a, choices - 1) || is_at_most(a, y->b, choices - 1));
}

// An upper bound that knows of factors which cancel: h * min(800 / min(h, w), 1333 / max(h, w)) is at most 1333.
static double quotient_bound(Quotient quotient, int choices) {
  Size *above = quotient.factors[ABOVE], *below = quotient.factors[BELOW];
  for (int i = 0; i < quotient.counts[ABOVE] && choices; ++i) {
    const Atom *atom = unrounded_atom(above[i]);
    if (!atom || atom->kind != ATOM_MIN) continue;
    above[i] = above[--quotient.counts[ABOVE]];
    Quotient other = quotient;
    return fmin(gather_factors(&quotient, atom->a, ABOVE) ? quotient_bound(quotient, choices - 1) : INFINITY,
                gather_factors(&other, atom->b, ABOVE) ? quotient_bound(other, choices - 1) : INFINITY);
  }
  double bound = 1 + 0x1p-16; // covers every rounding on the way
  for (int i = 0; i < quotient.counts[ABOVE]; ++i) {
    int match = 0;
    while (match < quotient.counts[BELOW] && !is_at_most(above[i], below[match], MOST_CHOICES)) ++match;
    if (match < quotient.counts[BELOW])
      below[match] = below[--quotient.counts[BELOW]];
    else
      bound *= greatest(above[i]);
  }
  for (int i = 0; i < quotient.counts[BELOW]; ++i) bound /= least(below[i]);
  return bound;
}

static int64_t bound_of(AtomKind kind, double number) {
  if (!(fabs(number) <= (gives_integer(kind) ? LARGEST_INTEGER : 0x1p1023))) return number < 0 ? INT64_MIN : INT64_MAX;
  return gives_integer(kind) ? (int64_t)number : code_of(number);
}

// Each kind is monotonic in each operand, so its extremes are at the corners.
Size float_size_apply(AtomKind kind, Size a, Size b) {
  if (size_is_constant(a) && size_is_constant(b)) return size_of(float_atom_value(kind, a.constant, b.constant));
  double low = INFINITY, high = -INFINITY;
  bool bounded = kind != ATOM_FLOAT_DIV || size_lower_bound(b) > 0 || size_upper_bound(b) < 0;
  for (int corner = 0; corner < 4; ++corner) {
    const double result = compute(kind, corner & 1 ? size_upper_bound(a) : size_lower_bound(a),
                                  corner & 2 ? size_upper_bound(b) : size_lower_bound(b));
    bounded &= !isnan(result);
    low = fmin(low, result);
    high = fmax(high, result);
  }
  if (!bounded) return size_intern_atom(kind, a, b, INT64_MIN, INT64_MAX);
  Quotient quotient = {0};
  if ((kind == ATOM_FLOAT_MUL || kind == ATOM_FLOAT_DIV) && gather_factors(&quotient, a, ABOVE) &&
      gather_factors(&quotient, b, kind == ATOM_FLOAT_MUL ? ABOVE : BELOW))
    high = fmax(low, fmin(high, quotient_bound(quotient, MOST_CHOICES)));
  return size_intern_atom(kind, a, b, bound_of(kind, low), bound_of(kind, high));
}
