// Symbolic sizes: integer polynomials over atoms, which are symbols and the few operations that are not polynomial.
// Sizes are kept in one canonical form, so equal polynomials compare equal in constant time.
//
// Making a size may add to its symbols' pool, which is not thread-safe. Reading and evaluating sizes is.
#pragma once

#include "base/integer.h"
#include "base/text.h"

typedef struct SizePool SizePool;

// The value is `constant` plus `sum`. All zeros is the constant 0.
typedef struct Size {
  const struct Sum *sum;
  int64_t constant;
} Size;

// Files hold these numbers, and use 5 for a sum.
typedef enum AtomKind {
  ATOM_SYMBOL,
  ATOM_DIV,
  ATOM_MIN,
  ATOM_MAX,
  ATOM_PRODUCT,
  // These take and give the codes of floats, as ir/sizes/size_float.h defines them, except where they name an integer.
  ATOM_FLOAT_OF_INTEGER = 6,
  ATOM_FLOAT_ADD,
  ATOM_FLOAT_MUL,
  ATOM_FLOAT_DIV,
  ATOM_FLOAT_SQRT,
  ATOM_FLOAT_NARROW, // rounds to float32
  ATOM_FLOAT_FLOOR,  // to an integer
  ATOM_FLOAT_ROUND,  // to the nearest integer, with ties to even
  ATOM_KIND_END
} AtomKind;

static inline bool atom_commutes(AtomKind kind) {
  return kind == ATOM_MIN || kind == ATOM_MAX || kind == ATOM_PRODUCT || kind == ATOM_FLOAT_ADD ||
         kind == ATOM_FLOAT_MUL;
}

// In bounds, INT64_MIN and INT64_MAX stand for none.
typedef struct Atom {
  SizePool *pool;
  AtomKind kind;
  int id;    // dense within the pool, and larger than the ids of the atoms in `a` and `b`
  Size a, b; // the operands of the kinds other than ATOM_SYMBOL
  int64_t min, max;
  bool late;        // not known from the inputs' shapes alone: a node binds it, or something in it, during the run
  const char *name; // of a symbol
  // Of a late symbol: whether a run of the model has shown a value for it, and that value. For heuristics alone.
  bool seen;
  int64_t likely;
} Atom;

typedef Atom Symbol;

enum { MAX_DEGREE = 8 };

typedef struct Term {
  int64_t coefficient;
  int degree;
  const Atom *factors[MAX_DEGREE];
} Term;

typedef struct Sum {
  SizePool *pool;
  int64_t min, max;
  bool late;
  int count;
  Term terms[];
} Sum;

SizePool *size_pool_create(Arena *arena);
int size_pool_atom_count(const SizePool *pool);
const Atom *size_pool_atom(const SizePool *pool, int id);

// Each call makes a new symbol. Simplification relies on the bounds, so binding a value outside them fails.
const Symbol *symbol_create(SizePool *pool, const char *name, int64_t min, int64_t max, bool late);
// The value is brought within the symbol's bounds.
void symbol_set_likely(const Symbol *symbol, int64_t value);

static inline Size size_of(int64_t constant) { return (Size){NULL, constant}; }
Size size_of_atom(const Atom *atom);
// The atom, or the symbol, that `size` is; or NULL if it is anything more.
const Atom *size_as_atom(Size size);
const Symbol *size_as_symbol(Size size);

static inline bool size_is_constant(Size size) { return !size.sum; }
static inline bool size_is(Size size, int64_t constant) { return !size.sum && size.constant == constant; }
static inline bool size_is_late(Size size) { return size.sum && size.sum->late; }
// False only means that they are not the same expression.
static inline bool size_same(Size a, Size b) { return a.sum == b.sum && a.constant == b.constant; }

Size size_add(Size a, Size b);
Size size_sub(Size a, Size b);
Size size_mul(Size a, Size b);
Size size_div(Size a, Size b); // rounds down; b must not be 0 where the result matters
Size size_mod(Size a, Size b); // takes the sign of b
Size size_min(Size a, Size b);
Size size_max(Size a, Size b);
Size size_ceil_div(Size a, Size b); // for b > 0
static inline Size size_plus(Size a, int64_t b) { return size_add(a, size_of(b)); }
static inline Size size_times(Size a, int64_t b) { return size_mul(a, size_of(b)); }

// The operation of any kind of atom but a symbol.
Size size_apply(AtomKind kind, Size a, Size b);
// The atom itself, with these bounds if it is new. Nothing is simplified, and an operand must not be constant.
Size size_intern_atom(AtomKind kind, Size a, Size b, int64_t min, int64_t max);

// Works the size out again, with what `replace` gives for each symbol. Those sizes must all be of one pool.
Size size_substitute(Size size, Size (*replace)(const Symbol *symbol, void *argument), void *argument);

// Conditions are sizes that are 0 or 1.
Size size_less(Size a, Size b);
Size size_equal(Size a, Size b);
Size size_select(Size condition, Size if_true, Size if_false);

// True if a is b times a polynomial, which goes to `*quotient` unless that is NULL.
bool size_divides(Size a, Size b, Size *quotient);

int64_t size_lower_bound(Size size);
int64_t size_upper_bound(Size size);
// True if a <= b can be proved for all values of the symbols.
bool size_proves_le(Size a, Size b);

// True if `test` holds for some symbol in the size.
bool size_any_symbol(Size size, bool (*test)(const Symbol *symbol, const void *argument), const void *argument);

// As in "2*batch + 1". Symbol names come from models: this text is for people, never for generated code.
void size_print(Text *text, Size size);

// ---- Evaluation ----

// Values for symbols. One thread uses it at a time. It also serves atoms made after it was.
typedef struct Bindings Bindings;

Bindings *bindings_create(Arena *arena);
void bindings_clear(Bindings *bindings);
void bindings_set(Bindings *bindings, const Symbol *symbol, int64_t value);
bool bindings_get(const Bindings *bindings, const Symbol *symbol, int64_t *value);

// size_try_eval returns false, and size_eval fails, if a symbol has no value. Both fail on overflow.
bool size_try_eval(Size size, Bindings *bindings, int64_t *value);
int64_t size_eval(Size size, Bindings *bindings);
