// Fits the inputs' dimensions to what the model can take, which the checks of its imported graph say.
//
// A check that always runs is *refuted* over some extents if, worked out again for symbols with only those extents, it
// simplifies to 0. Such extents are cut off the ends of a span, and an extent that can only equal others becomes their
// sum. Nothing that the model could run is lost, and the next import proves more with the tighter bounds.
#include <stdlib.h>

#include "onnx/import/dimensions.h"

// An open span stays open if its limit is above this: no input of that size has memory for its results either.
enum { LARGEST_LIMIT = 1 << 21 };
// An end moves past at most this many separate runs of bad extents, as it does to find a multiple of some number.
enum { MOST_RUNS = 4096, MOST_RELATED = 3 };

typedef struct Constraint {
  Size condition;
  const char *message;
  Vec(Dimension *) dimensions; // those that it mentions
} Constraint;

typedef struct Fit {
  Arena *arena;
  Entrances *entrances;
  const Module *module;
  Table by_symbol; // -> Dimension
  Vec(Constraint) constraints;
  bool changed;
} Fit;

typedef struct Collector {
  Fit *fit;
  Constraint *constraint;
} Collector;

static bool mentions(const Constraint *constraint, const Dimension *dimension) {
  vec_each (own, &constraint->dimensions) {
    if (*own == dimension) return true;
  }
  return false;
}

static bool note_dimension(const Symbol *symbol, const void *argument) {
  const Collector *collector = argument;
  Dimension *dimension = table_get_pointer(&collector->fit->by_symbol, symbol);
  if (dimension && !mentions(collector->constraint, dimension))
    vec_push(collector->fit->arena, &collector->constraint->dimensions, dimension);
  return false;
}

static void collect_constraints(Fit *fit, const Table *presumed) {
  Table seen = {.arena = fit->arena};
  for_each_node (node, fit->module->graph) {
    const Size *condition = &node->as.check.condition;
    if (node->op != OP_CHECK || table_get(presumed, condition, sizeof *condition) ||
        table_get(&seen, condition, sizeof *condition))
      continue;
    table_put(&seen, condition, sizeof *condition, node);
    Constraint constraint = {.condition = *condition, .message = node->as.check.message};
    size_any_symbol(*condition, note_dimension, &(Collector){fit, &constraint});
    if (constraint.dimensions.count) vec_push(fit->arena, &fit->constraints, constraint);
  }
}

// ---- Refuting ----

// Is the constraint false wherever the dimension is the sum of the terms and something from `low` to `high`?
typedef struct Question {
  const Fit *fit;
  const Constraint *constraint;
  int profile;
  const Dimension *dimension;
  int64_t low, high;
  Dimension *const *terms;
  int term_count;
  SizePool *pool;
  Table sizes; // Symbol -> Size
  bool refuted;
} Question;

static Size stand_in(const Symbol *symbol, void *argument) {
  Question *q = argument;
  const Size *known = table_get_pointer(&q->sizes, symbol);
  if (known) return *known;
  const Dimension *dimension = table_get_pointer(&q->fit->by_symbol, symbol);
  Span span = dimension ? dimension_span(dimension, q->profile) : (Span){symbol->min, 0, symbol->max};
  if (dimension == q->dimension) span = (Span){q->low, 0, q->high};
  Size size = size_of_atom(symbol_create(q->pool, "", span.min, span.max, false));
  for (int i = 0; dimension == q->dimension && i < q->term_count; ++i)
    size = size_add(size, stand_in(size_as_symbol(q->terms[i]->size), q));
  table_put_pointer(&q->sizes, symbol, arena_copy(q->sizes.arena, &size, sizeof size));
  return size;
}

static void answer(void *argument) {
  Question *q = argument;
  q->sizes = (Table){.arena = arena_open()};
  q->pool = size_pool_create(q->sizes.arena);
  const Size condition = size_substitute(q->constraint->condition, stand_in, q);
  q->refuted = size_lower_bound(condition) == 0 && size_upper_bound(condition) == 0;
  arena_close(q->sizes.arena);
}

// Sizes may overflow at the top of a span, which refutes nothing.
static bool try_with_sizes(void (*body)(void *), void *argument) {
  Error error;
  if (attempt(body, argument, &error)) return true;
  if (error.status != FERRULE_LIMIT_EXCEEDED) fail(error.status, "%s", error.message);
  return false;
}

static bool refutes(Question q, int64_t a, int64_t b) {
  q.low = min_i64(a, b);
  q.high = max_i64(a, b);
  return try_with_sizes(answer, &q) && q.refuted;
}

// ---- Narrowing ----

// The extent nearest to `far` such that all from `end` to there are refuted, given that those up to `near` are.
static int64_t last_refuted(const Question *q, int64_t end, int64_t near, int64_t far) {
  const int64_t direction = far < near ? -1 : 1;
  for (int64_t step = 1; step;) {
    const int64_t next = near + direction * min_i64(step, llabs(far - near));
    const bool refuted = next != near && refutes(*q, end, next);
    if (refuted) near = next;
    if (!refuted) far = next == near ? near : next - direction;
    step = refuted ? step * 2 : min_i64(step / 2, llabs(far - near));
    if (!step && far != near) step = 1;
  }
  return near;
}

static void narrow_end(Fit *fit, Dimension *dimension, int profile, bool upper) {
  Extents *extents = &dimension->extents[profile];
  Span *span = &extents->span;
  const int64_t asked = upper ? span->max : span->min, far = upper ? span->min : span->max;
  Question q = {.fit = fit, .profile = profile, .dimension = dimension};
  int64_t end = asked;
  const char *reason = NULL;
  for (int runs = 0, before = -1; runs > before;) {
    before = runs;
    vec_each (constraint, &fit->constraints) {
      const int64_t near = upper && end == OPEN_EXTENT ? max_i64(LARGEST_LIMIT, far) : end;
      q.constraint = constraint;
      if (!mentions(constraint, dimension) || !refutes(q, end, near)) continue;
      end = last_refuted(&q, end, near, far);
      // A model that takes none of the span is left to say so when it runs.
      if (end == far || ++runs > MOST_RUNS) return;
      end += upper ? -1 : 1;
      reason = constraint->message;
    }
  }
  if (!reason) return;
  Bound *bound = &extents->bounds[upper];
  *bound = (Bound){arena_string(fit->entrances->arena, reason), bound->reason ? bound->asked : asked};
  *(upper ? &span->max : &span->min) = end;
  span->opt = min_i64(max_i64(span->opt, span->min), span->max);
  fit->changed = true;
}

// ---- Sums ----

static bool is_forced(const Fit *fit, const Constraint *constraint, const Dimension *dimension,
                      Dimension *const *terms) {
  Question q = {.fit = fit, .constraint = constraint, .dimension = dimension, .terms = terms};
  q.term_count = constraint->dimensions.count - 1;
  for (; q.profile < fit->entrances->profile_count; ++q.profile)
    if (!refutes(q, 1, INT64_C(1) << 42) || !refutes(q, -1, -(INT64_C(1) << 42))) return false;
  return true;
}

// When two dimensions must be equal, the one whose span is less certain is replaced by the other.
static bool gives_way(const Dimension *dimension, const Dimension *other) {
  if (dimension->extents[0].given != other->extents[0].given) return other->extents[0].given;
  return dimension->role <= other->role;
}

static void find_sum(Fit *fit, const Constraint *constraint) {
  const int count = constraint->dimensions.count;
  if (count < 2 || count > MOST_RELATED || size_is_late(constraint->condition)) return;
  vec_each (dimension, &constraint->dimensions) {
    if ((*dimension)->terms.count) return;
  }
  for (int i = 0; i < count; ++i) {
    Dimension *dimension = constraint->dimensions.items[i], *terms[MOST_RELATED];
    for (int j = 1; j < count; ++j) terms[j - 1] = constraint->dimensions.items[(i + j) % count];
    if ((count == 2 && !gives_way(dimension, terms[0])) || !is_forced(fit, constraint, dimension, terms) ||
        !dimension_define(fit->entrances, dimension, terms, count - 1))
      continue;
    fit->changed = true;
    return;
  }
}

bool fit_dimensions(Entrances *entrances, const Module *module, const Table *presumed) {
  Arena *arena = arena_open();
  Fit fit = {.arena = arena, .entrances = entrances, .module = module, .by_symbol.arena = arena};
  vec_each (dimension, &entrances->dimensions) {
    const Symbol *symbol = size_as_symbol((*dimension)->size);
    if (symbol && !(*dimension)->terms.count) table_put_pointer(&fit.by_symbol, symbol, *dimension);
  }
  if (fit.by_symbol.count) collect_constraints(&fit, presumed);
  vec_each (constraint, &fit.constraints) find_sum(&fit, constraint);
  vec_each (dimension, &entrances->dimensions)
    for (int profile = 0; profile < entrances->profile_count && !(*dimension)->terms.count; ++profile)
      for (int upper = 0; upper < 2; ++upper) narrow_end(&fit, *dimension, profile, upper);
  arena_close(arena);
  return fit.changed;
}
