#include "ir/sizes/size.h"

#include <math.h>
#include <stdlib.h>

#include "base/table.h"
#include "ir/sizes/size_float.h"

// Products of more terms than MOST_EXPANDED stay factored. MOST_TERMS bounds the time that one operation can take.
enum { MOST_EXPANDED = 64, MOST_TERMS = 4096, PROOF_DEPTH = 3 };

struct SizePool {
  Arena *arena;
  Table sums, operations;
  Vec(const Atom *) atoms;
};

SizePool *size_pool_create(Arena *arena) {
  SizePool *pool = arena_new(arena, SizePool, 1);
  pool->arena = pool->sums.arena = pool->operations.arena = arena;
  return pool;
}

int size_pool_atom_count(const SizePool *pool) { return pool->atoms.count; }
const Atom *size_pool_atom(const SizePool *pool, int id) { return pool->atoms.items[id]; }

// ---- Bounds ----

typedef struct Interval {
  int64_t min, max;
} Interval;

static bool is_unbounded(int64_t bound) { return bound == INT64_MIN || bound == INT64_MAX; }

static int64_t saturating_add(int64_t a, int64_t b, int64_t unbounded) {
  int64_t sum;
  if (a == unbounded || b == unbounded) return unbounded;
  return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? INT64_MIN : INT64_MAX) : sum;
}

static int64_t saturating_mul(int64_t a, int64_t b) {
  int64_t product;
  if (!a || !b) return 0;
  if (is_unbounded(a) || is_unbounded(b) || __builtin_mul_overflow(a, b, &product))
    return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
  return product;
}

static Interval hull(int64_t a, int64_t b, int64_t c, int64_t d) {
  return (Interval){min_i64(min_i64(a, b), min_i64(c, d)), max_i64(max_i64(a, b), max_i64(c, d))};
}

static Interval interval_mul(Interval a, Interval b) {
  return hull(saturating_mul(a.min, b.min), saturating_mul(a.min, b.max), saturating_mul(a.max, b.min),
              saturating_mul(a.max, b.max));
}

static int64_t bound_div(int64_t a, int64_t b) { return is_unbounded(a) ? a : floor_div(a, b); }

static Interval interval_div(Interval a, Interval b) {
  if (b.min < 0) return interval_mul(a, (Interval){-1, 1});
  const int64_t least = max_i64(b.min, 1), most = max_i64(b.max, 1);
  const Interval result =
      hull(bound_div(a.min, least), bound_div(a.min, most), bound_div(a.max, least), bound_div(a.max, most));
  return b.min ? result : hull(result.min, result.max, 0, 0);
}

int64_t size_lower_bound(Size size) {
  return size.sum ? saturating_add(size.sum->min, size.constant, INT64_MIN) : size.constant;
}

int64_t size_upper_bound(Size size) {
  return size.sum ? saturating_add(size.sum->max, size.constant, INT64_MAX) : size.constant;
}

static Interval bounds_of(Size size) { return (Interval){size_lower_bound(size), size_upper_bound(size)}; }

// ---- The canonical form ----

// Higher degrees first, then later atoms first. Factors are sorted the same way.
static int compare_terms(const void *left, const void *right) {
  const Term *a = left, *b = right;
  if (a->degree != b->degree) return b->degree - a->degree;
  for (int i = 0; i < a->degree; ++i)
    if (a->factors[i] != b->factors[i]) return b->factors[i]->id - a->factors[i]->id;
  return 0;
}

// A sum with each quotient by a constant relaxed to a fraction: slopes on atoms, plus something within [low, high].
typedef struct Relaxed {
  const Atom *atoms[MAX_DEGREE];
  double slopes[MAX_DEGREE], errors[MAX_DEGREE], low, high; // a slope is known to within its error
  int count;
} Relaxed;

static bool relax(Relaxed *relaxed, const Sum *sum, double scale, int depth) {
  for (int i = 0; i < sum->count; ++i) {
    const Atom *atom = sum->terms[i].factors[0];
    const double slope = scale * (double)sum->terms[i].coefficient;
    if (sum->terms[i].degree > 1 || fabs(slope) * fmax(-(double)atom->min, (double)atom->max) > 0x1p56) return false;
    if (depth && atom->kind == ATOM_DIV && !atom->b.sum && atom->b.constant > 0) {
      const double divisor = (double)atom->b.constant, shift = slope * (double)atom->a.constant / divisor;
      const double dropped = slope * (1 / divisor - 1);
      if (fabs(slope) + fabs(shift) > 0x1p32) return false;
      relaxed->low += shift + fmin(dropped, 0);
      relaxed->high += shift + fmax(dropped, 0);
      if (!relax(relaxed, atom->a.sum, slope / divisor, depth - 1)) return false;
      continue;
    }
    int place = 0;
    while (place < relaxed->count && relaxed->atoms[place] != atom) ++place;
    if (place == MAX_DEGREE) return false;
    if (place == relaxed->count) relaxed->atoms[relaxed->count++] = atom;
    relaxed->slopes[place] += slope;
    relaxed->errors[place] += fabs(slope) * 0x1p-46;
  }
  return true;
}

// Bounding each term apart forgets that quotients of one symbol move together, as in x - div(x, 2).
static void tighten_bounds(Sum *sum) {
  const double rounding = 1e-3;
  Relaxed relaxed = {0};
  if (sum->count < 2 || sum->count > MAX_DEGREE || !relax(&relaxed, sum, 1, PROOF_DEPTH)) return;
  for (int i = 0; i < relaxed.count; ++i) {
    const double min = (double)relaxed.atoms[i]->min, max = (double)relaxed.atoms[i]->max;
    const double a = relaxed.slopes[i] * min, b = relaxed.slopes[i] * max;
    const double a_error = relaxed.errors[i] * fabs(min), b_error = relaxed.errors[i] * fabs(max);
    relaxed.low += fmin(a - a_error, b - b_error);
    relaxed.high += fmax(a + a_error, b + b_error);
  }
  if (!(fmax(fabs(relaxed.low), fabs(relaxed.high)) < 0x1p62)) return;
  sum->min = max_i64(sum->min, (int64_t)ceil(relaxed.low - rounding));
  sum->max = min_i64(sum->max, (int64_t)floor(relaxed.high + rounding));
}

static void find_bounds(Sum *sum) {
  for (int i = 0; i < sum->count; ++i) {
    const Term *term = &sum->terms[i];
    Interval range = {term->coefficient, term->coefficient};
    for (int f = 0; f < term->degree; ++f) {
      range = interval_mul(range, (Interval){term->factors[f]->min, term->factors[f]->max});
      sum->late |= term->factors[f]->late;
    }
    sum->min = saturating_add(sum->min, range.min, INT64_MIN);
    sum->max = saturating_add(sum->max, range.max, INT64_MAX);
  }
}

// Sorts and merges the terms, in place, and finds or makes their sum. A term of degree 0 is a constant.
static Size intern(Term *terms, int count) {
  qsort(terms, (size_t)count, sizeof *terms, compare_terms);
  Size result = {0};
  int kept = 0;
  for (int i = 0; i < count;) {
    Term term;
    memset(&term, 0, sizeof term); // the bytes are a key
    term.degree = terms[i].degree;
    for (int f = 0; f < term.degree; ++f) term.factors[f] = terms[i].factors[f];
    for (; i < count && !compare_terms(&term, &terms[i]); ++i)
      term.coefficient = checked_add(term.coefficient, terms[i].coefficient);
    if (!term.degree)
      result.constant = term.coefficient;
    else if (term.coefficient)
      memcpy(&terms[kept++], &term, sizeof term);
  }
  if (!kept) return result;
  if (kept > MOST_TERMS) fail(FERRULE_LIMIT_EXCEEDED, "a size has more than %d terms", MOST_TERMS);

  SizePool *pool = terms[0].factors[0]->pool;
  const size_t bytes = (size_t)kept * sizeof *terms;
  result.sum = table_get(&pool->sums, terms, bytes);
  if (!result.sum) {
    Sum *sum = arena_alloc(pool->arena, 1, sizeof *sum + bytes);
    sum->pool = pool;
    sum->count = kept;
    memcpy(sum->terms, terms, bytes);
    find_bounds(sum);
    tighten_bounds(sum);
    table_put(&pool->sums, terms, bytes, sum);
    result.sum = sum;
  }
  return result;
}

static Size size_of_term(Term term) { return intern(&term, 1); }

// A size's terms, with its constant as the last.
static int term_count(Size size) { return (size.sum ? size.sum->count : 0) + 1; }
static Term term_at(Size size, int i) {
  return size.sum && i < size.sum->count ? size.sum->terms[i] : (Term){.coefficient = size.constant};
}

Size size_of_atom(const Atom *atom) {
  return atom->min == atom->max && !is_unbounded(atom->min) ? size_of(atom->min) : size_of_term((Term){1, 1, {atom}});
}

static const Atom *sole_atom(Size size) {
  const Term first = term_at(size, 0);
  return term_count(size) == 2 && first.degree == 1 && first.coefficient == 1 ? first.factors[0] : NULL;
}

const Atom *size_as_atom(Size size) { return size.constant ? NULL : sole_atom(size); }

const Symbol *size_as_symbol(Size size) {
  const Atom *atom = size_as_atom(size);
  return atom && atom->kind == ATOM_SYMBOL ? atom : NULL;
}

static const Atom *add_atom(SizePool *pool, Atom atom) {
  atom.pool = pool;
  atom.id = pool->atoms.count;
  const Atom *added = arena_copy(pool->arena, &atom, sizeof atom);
  vec_push(pool->arena, &pool->atoms, added);
  return added;
}

const Symbol *symbol_create(SizePool *pool, const char *name, int64_t min, int64_t max, bool late) {
  ensure(min <= max);
  return add_atom(pool, (Atom){.min = min, .max = max, .late = late, .name = arena_string(pool->arena, name)});
}

void symbol_set_likely(const Symbol *symbol, int64_t value) {
  Symbol *own = (Symbol *)symbol;
  own->seen = true;
  own->likely = max_i64(symbol->min, min_i64(symbol->max, value));
}

Size size_intern_atom(AtomKind kind, Size a, Size b, int64_t min, int64_t max) {
  ensure(a.sum || b.sum);
  SizePool *pool = (a.sum ? a.sum : b.sum)->pool;
  const Size key[] = {size_of(kind), a, b}, swapped[] = {size_of(kind), b, a};
  const Atom *atom = table_get(&pool->operations, key, sizeof key);
  if (!atom && atom_commutes(kind)) atom = table_get(&pool->operations, swapped, sizeof swapped);
  if (!atom) {
    const bool late = size_is_late(a) || size_is_late(b);
    atom = add_atom(pool, (Atom){.kind = kind, .a = a, .b = b, .min = min, .max = max, .late = late});
    table_put(&pool->operations, key, sizeof key, atom);
  }
  return size_of_atom(atom);
}

static Size operation(AtomKind kind, Size a, Size b, Interval range) {
  return size_intern_atom(kind, a, b, range.min, range.max);
}

// ---- Arithmetic ----

Size size_add(Size a, Size b) {
  if (!a.sum || !b.sum) return (Size){a.sum ? a.sum : b.sum, checked_add(a.constant, b.constant)};
  const int first = term_count(a), count = first + term_count(b);
  Term *terms = heap_alloc((size_t)count * sizeof *terms);
  Cleanup allocated;
  cleanup_push(&allocated, free, terms);
  for (int i = 0; i < count; ++i) terms[i] = i < first ? term_at(a, i) : term_at(b, i - first);
  const Size sum = intern(terms, count);
  cleanup_run(&allocated);
  return sum;
}

Size size_sub(Size a, Size b) { return size_same(a, b) ? size_of(0) : size_add(a, size_times(b, -1)); }

static Term term_mul(Term a, Term b) {
  Term product = {checked_mul(a.coefficient, b.coefficient), a.degree + b.degree, {0}};
  for (int i = 0, j = 0; i + j < product.degree;) {
    const Atom **next = &product.factors[i + j];
    *next = j == b.degree || (i < a.degree && a.factors[i]->id > b.factors[j]->id) ? a.factors[i++] : b.factors[j++];
  }
  return product;
}

Size size_mul(Size a, Size b) {
  if (!a.sum && !b.sum) return size_of(checked_mul(a.constant, b.constant));
  if (size_is(a, 1) || size_is(b, 0)) return b;
  if (size_is(b, 1) || size_is(a, 0)) return a;
  const int columns = term_count(b), count = term_count(a) * columns;
  if (a.sum && b.sum && (count > MOST_EXPANDED || term_at(a, 0).degree + term_at(b, 0).degree > MAX_DEGREE))
    return operation(ATOM_PRODUCT, a, b, interval_mul(bounds_of(a), bounds_of(b)));
  Term *terms = heap_alloc((size_t)count * sizeof *terms);
  Cleanup allocated;
  cleanup_push(&allocated, free, terms);
  for (int i = 0; i < count; ++i) terms[i] = term_mul(term_at(a, i / columns), term_at(b, i % columns));
  const Size product = intern(terms, count);
  cleanup_run(&allocated);
  return product;
}

static bool term_divides(Term a, Term b, Term *quotient) {
  if (!b.coefficient || (b.coefficient != -1 && a.coefficient % b.coefficient)) return false;
  *quotient = (Term){.coefficient = floor_div(a.coefficient, b.coefficient)};
  int matched = 0;
  for (int i = 0; i < a.degree; ++i) {
    if (matched < b.degree && a.factors[i] == b.factors[matched])
      ++matched;
    else
      quotient->factors[quotient->degree++] = a.factors[i];
  }
  return matched == b.degree;
}

// Polynomial long division: returns q, and leaves a - q * b in `*remainder`.
static Size long_divide(Size a, Size b, Size *remainder) {
  Size quotient = {0};
  Term step;
  for (int i = 0, rounds = 0; i < term_count(a) && rounds < MOST_EXPANDED; ++i) {
    if (!term_at(a, i).coefficient || !term_divides(term_at(a, i), term_at(b, 0), &step)) continue;
    quotient = size_add(quotient, size_of_term(step));
    a = size_sub(a, size_mul(size_of_term(step), b));
    i = -1;
    ++rounds;
  }
  *remainder = a;
  return quotient;
}

bool size_divides(Size a, Size b, Size *quotient) {
  if (size_is(b, 0)) return false;
  Size remainder = {0};
  const Size whole = size_is(b, 1) ? a : size_same(a, b) ? size_of(1) : long_divide(a, b, &remainder);
  if (quotient) *quotient = whole;
  return size_is(remainder, 0);
}

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a < 0 ? checked_mul(a, -1) : a; }

// For b > 1, and an `a` whose constant is in [0, b) and none of whose terms b divides.
static Size divide_by_constant(Size a, int64_t b) {
  if (!a.sum) return size_of(0);
  int64_t common = b, merged;
  for (int i = 0; i < a.sum->count; ++i) common = gcd(a.sum->terms[i].coefficient, common);
  Size reduced;
  if (common > 1 && size_divides((Size){a.sum, 0}, size_of(common), &reduced))
    return size_div(size_plus(reduced, a.constant / common), size_of(b / common));
  const Atom *inner = sole_atom(a);
  if (inner && inner->kind == ATOM_DIV && !inner->b.sum && inner->b.constant > 0 &&
      !__builtin_mul_overflow(inner->b.constant, b, &merged))
    return size_div(size_plus(inner->a, a.constant * inner->b.constant), size_of(merged));
  return operation(ATOM_DIV, a, size_of(b), interval_div(bounds_of(a), (Interval){b, b}));
}

Size size_div(Size a, Size b) {
  if (!a.sum && !b.sum) return size_of(floor_div(a.constant, b.constant));
  if (size_is(b, 0) || size_is(b, 1)) return size_mul(a, b);
  if (size_upper_bound(b) < 0) return size_div(size_times(a, -1), size_times(b, -1));
  Size rest;
  const Size whole = long_divide(a, b, &rest);
  if (size_is(rest, 0)) return whole;
  if (!b.sum) {
    const int64_t carried = floor_div(rest.constant, b.constant);
    rest.constant = checked_add(rest.constant, checked_mul(carried, -b.constant));
    return size_add(size_plus(whole, carried), divide_by_constant(rest, b.constant));
  }
  if (size_proves_le(size_of(0), rest) && size_proves_le(size_plus(rest, 1), b)) return whole;
  return operation(ATOM_DIV, a, b, interval_div(bounds_of(a), bounds_of(b)));
}

Size size_mod(Size a, Size b) {
  const Size remainder = size_sub(a, size_mul(b, size_div(a, b)));
  // The clamp changes no value; it gives the result its bounds.
  return size_lower_bound(b) > 0 ? size_min(size_max(remainder, size_of(0)), size_plus(b, -1)) : remainder;
}

Size size_ceil_div(Size a, Size b) { return size_div(size_add(a, size_plus(b, -1)), b); }

Size size_min(Size a, Size b) {
  if (size_proves_le(a, b)) return a;
  if (size_proves_le(b, a)) return b;
  const Interval x = bounds_of(a), y = bounds_of(b);
  return operation(ATOM_MIN, a, b, (Interval){min_i64(x.min, y.min), min_i64(x.max, y.max)});
}

Size size_max(Size a, Size b) {
  if (size_proves_le(b, a)) return a;
  if (size_proves_le(a, b)) return b;
  const Interval x = bounds_of(a), y = bounds_of(b);
  return operation(ATOM_MAX, a, b, (Interval){max_i64(x.min, y.min), max_i64(x.max, y.max)});
}

Size size_apply(AtomKind kind, Size a, Size b) {
  switch (kind) {
  case ATOM_DIV: return size_div(a, b);
  case ATOM_MIN: return size_min(a, b);
  case ATOM_MAX: return size_max(a, b);
  case ATOM_PRODUCT: return size_mul(a, b);
  default: return float_size_apply(kind, a, b);
  }
}

Size size_less(Size a, Size b) {
  if (size_proves_le(b, a)) return size_of(0);
  if (size_upper_bound(a) < size_lower_bound(b)) return size_of(1);
  return size_min(size_max(size_sub(b, a), size_of(0)), size_of(1));
}

Size size_equal(Size a, Size b) {
  const Size difference = size_add(size_less(a, b), size_less(b, a));
  return size_sub(size_of(1), size_min(difference, size_of(1)));
}

Size size_select(Size condition, Size if_true, Size if_false) {
  if (!condition.sum) return condition.constant ? if_true : if_false;
  return size_add(if_false, size_mul(condition, size_sub(if_true, if_false)));
}

// ---- Proofs ----

// Writes each atom as its lower bound plus something non-negative, and looks for a negative coefficient.
static bool grows_from_nonnegative(Size size) {
  Size shifted = size_of(size.constant);
  for (int i = 0; i < size.sum->count; ++i) {
    const Term *term = &size.sum->terms[i];
    if (term->degree > 4 || term->coefficient > INT32_MAX || term->coefficient < -INT32_MAX) return false;
    Size product = size_of(term->coefficient);
    for (int f = 0; f < term->degree; ++f) {
      if (term->factors[f]->min < 0) return false;
      product = size_mul(product, size_plus(size_of_atom(term->factors[f]), min_i64(term->factors[f]->min, 64)));
    }
    shifted = size_add(shifted, product);
  }
  for (int i = 0; i < term_count(shifted); ++i)
    if (term_at(shifted, i).coefficient < 0) return false;
  return true;
}

static bool is_modest(Size size) {
  for (int i = 0; i < term_count(size); ++i)
    if (term_at(size, i).coefficient > INT32_MAX || term_at(size, i).coefficient < -INT32_MAX) return false;
  return term_count(size) <= 16;
}

static bool proves_nonnegative(Size size, int depth) {
  if (size_lower_bound(size) >= 0) return true;
  if (size_upper_bound(size) < 0 || !is_modest(size)) return false;
  if (term_at(size, 0).degree > 1 && grows_from_nonnegative(size)) return true;
  // Replace the latest operation that stands alone in a term with what bounds it.
  for (int i = 0; depth && i < size.sum->count; ++i) {
    const Term *term = &size.sum->terms[i];
    const Atom *atom = term->factors[0];
    if (term->degree > 1 || atom->kind == ATOM_SYMBOL || atom->kind >= ATOM_PRODUCT) continue;
    if (!is_modest(atom->a) || !is_modest(atom->b)) continue;
    const int64_t k = term->coefficient;
    const Size rest = size_sub(size, size_of_term(*term));
    if (atom->kind == ATOM_DIV) {
      if (atom->b.sum || atom->b.constant > 1 << 20) continue;
      const Size numerator = k < 0 ? atom->a : size_plus(atom->a, 1 - atom->b.constant);
      const Size scaled = size_add(size_times(rest, atom->b.constant), size_times(numerator, k));
      return proves_nonnegative(size_plus(scaled, atom->b.constant - 1), depth - 1);
    }
    const bool either_will_do = (atom->kind == ATOM_MAX) == (k > 0);
    const bool first = proves_nonnegative(size_add(rest, size_times(atom->a, k)), depth - 1);
    return first == either_will_do ? first : proves_nonnegative(size_add(rest, size_times(atom->b, k)), depth - 1);
  }
  return false;
}

bool size_proves_le(Size a, Size b) {
  if (a.sum == b.sum) return a.constant <= b.constant;
  if (size_upper_bound(a) <= size_lower_bound(b)) return true;
  if (size_lower_bound(a) > size_upper_bound(b) || !is_modest(a) || !is_modest(b)) return false;
  return proves_nonnegative(size_sub(b, a), PROOF_DEPTH);
}
