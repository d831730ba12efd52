// Index arithmetic. Coordinates stay sums of multiples of variables, and a division that cannot be done symbolically
// makes new variables. An address that needs both a quotient and its remainder gets the dividend back, which is how
// neighbouring axes collapse into one.
#include <math.h>

#include "cuda/generic/emitter.h"

static Index index_of_variable(Emitter *e, const Variable *variable) {
  const IndexTerm term = {variable, size_of(1)};
  return (Index){.count = 1, .terms = arena_copy(e->arena, &term, sizeof term)};
}

void index_append_key(Text *key, Index x) {
  text_append(key, &x.count, sizeof x.count);
  text_append(key, &x.constant, sizeof x.constant);
  if (x.count) text_append(key, x.terms, (size_t)x.count * sizeof *x.terms);
}

static Index intern(Emitter *e, Variable variable) {
  Text key = {.arena = e->arena};
  text_printf(&key, "%d %s ", variable.kind, variable.name.text ? variable.name.text : "");
  text_append(&key, &variable.extent, sizeof variable.extent);
  text_append(&key, &variable.divisor, sizeof variable.divisor);
  index_append_key(&key, variable.source);
  const Variable *known = table_get(&e->variables, key.chars, key.length);
  if (!known) {
    variable.id = e->variable_count++;
    known = arena_copy(e->arena, &variable, sizeof variable);
    table_put(&e->variables, key.chars, key.length, known);
  }
  return index_of_variable(e, known);
}

Index index_named(Emitter *e, Expression name, Size extent, Index follows) {
  return intern(e, (Variable){.name = name, .extent = extent, .source = follows, .divisor = size_of(1)});
}

Index index_define(Emitter *e, Size extent, const char *format, ...) {
  Text text = {.arena = e->arena};
  va_list arguments;
  va_start(arguments, format);
  text_vprintf(&text, format, arguments);
  va_end(arguments);
  emitter_reach(e, extent);
  return index_named(e, emit_value(e, "Index", false, "%s", text_string(&text)), extent, (Index){0});
}

Index index_add(Emitter *e, Index a, Index b, Size scale) {
  IndexTerm *terms = arena_new(e->arena, IndexTerm, a.count + b.count);
  Index sum = {size_add(a.constant, size_mul(b.constant, scale)), 0, terms};
  for (int i = 0, j = 0; i < a.count || j < b.count;) {
    const bool from_a = j == b.count || (i < a.count && a.terms[i].variable->id <= b.terms[j].variable->id);
    IndexTerm term = from_a ? a.terms[i++] : (IndexTerm){b.terms[j].variable, size_of(0)};
    if (j < b.count && b.terms[j].variable == term.variable)
      term.coefficient = size_add(term.coefficient, size_mul(b.terms[j++].coefficient, scale));
    if (!size_is(term.coefficient, 0)) terms[sum.count++] = term;
  }
  return sum;
}

Index index_lanes(Emitter *e, Index vector) {
  return e->lane ? index_add(e, index_of_variable(e, e->lane), vector, size_of(e->lanes)) : vector;
}

static Size coefficient_of(Index x, const Variable *variable) {
  for (int i = 0; i < x.count; ++i)
    if (x.terms[i].variable == variable) return x.terms[i].coefficient;
  return size_of(0);
}

bool index_same(Index a, Index b) {
  for (int i = 0; i < a.count; ++i)
    if (!size_same(a.terms[i].coefficient, coefficient_of(b, a.terms[i].variable))) return false;
  return a.count == b.count && size_same(a.constant, b.constant);
}

bool index_varies(Index x) {
  for (int i = 0; i < x.count; ++i)
    if (x.terms[i].variable->name.varies) return true;
  return false;
}

// Writes x as high * divisor + low, moving to `high` the terms that the divisor divides.
static void split(Emitter *e, Index x, Size divisor, Index *high, Index *low) {
  IndexTerm *high_terms = arena_new(e->arena, IndexTerm, 2 * x.count), *low_terms = high_terms + x.count;
  *high = (Index){.terms = high_terms};
  *low = (Index){.terms = low_terms};
  for (int i = 0; i < x.count; ++i) {
    Size quotient;
    if (size_divides(x.terms[i].coefficient, divisor, &quotient))
      high_terms[high->count++] = (IndexTerm){x.terms[i].variable, quotient};
    else
      low_terms[low->count++] = x.terms[i];
  }
  high->constant = size_div(x.constant, divisor);
  low->constant = size_sub(x.constant, size_mul(high->constant, divisor));
}

bool index_is_vector(Emitter *e, Index x, int alignment, Index *first) {
  if (!e->lane || !size_is(coefficient_of(x, e->lane), 1)) return false;
  *first = index_add(e, x, index_of_variable(e, e->lane), size_of(-1));
  for (int i = 0; i < first->count; ++i)
    if (!size_divides(first->terms[i].coefficient, size_of(alignment), NULL)) return false;
  return !index_varies(*first) && size_divides(first->constant, size_of(alignment), NULL);
}

static bool only_grows(Index x) {
  for (int i = 0; i < x.count; ++i)
    if (size_lower_bound(x.terms[i].coefficient) < 0) return false;
  return true;
}

// Finds a size that x is below.
static bool find_end(Index x, Size *end) {
  *end = size_plus(x.constant, 1);
  for (int i = 0; i < x.count; ++i) {
    const Size extent = x.terms[i].variable->extent;
    if (size_is(extent, INT64_MAX)) return false;
    *end = size_add(*end, size_mul(x.terms[i].coefficient, size_plus(extent, -1)));
  }
  return only_grows(x);
}

static bool ends_by(Index x, Size extent) {
  Size end;
  return find_end(x, &end) && size_proves_le(end, extent);
}

static Index recombine(Emitter *e, Index x) {
  for (int i = x.count - 1; i >= 0; --i) {
    const Variable *remainder = x.terms[i].variable;
    if (remainder->kind != VARIABLE_REMAINDER || !remainder->quotient.count) continue;
    const IndexTerm *quotient = &remainder->quotient.terms[remainder->quotient.count - 1];
    const Size scale = x.terms[i].coefficient, outer_scale = size_mul(scale, remainder->divisor);
    if (!size_same(coefficient_of(x, quotient->variable), size_mul(outer_scale, quotient->coefficient))) continue;
    x = index_add(e, x, index_of_variable(e, remainder), size_times(scale, -1));
    x = index_add(e, x, remainder->quotient, size_times(outer_scale, -1));
    x = index_add(e, x, remainder->source, scale);
    i = x.count;
  }
  return x;
}

static void divide_at_run_time(Emitter *e, Index x, Size divisor, Index *quotient, Index *remainder) {
  Variable variable = {.kind = VARIABLE_QUOTIENT, .name.varies = index_varies(x), .source = x, .divisor = divisor};
  const bool bare = x.count == 1 && size_is(x.terms[0].coefficient, 1) && size_is(x.constant, 0);
  if (bare && x.terms[0].variable->kind == VARIABLE_QUOTIENT) {
    // One division in place of two may be the same in all lanes.
    const Variable *inner = x.terms[0].variable;
    Index unused;
    index_divide(e, inner->source, size_mul(inner->divisor, divisor), quotient, &unused);
  } else {
    Size end;
    if (!find_end(x, &end) || !size_divides(end, divisor, &variable.extent)) variable.extent = size_of(INT64_MAX);
    *quotient = intern(e, variable);
  }
  variable.kind = VARIABLE_REMAINDER;
  variable.extent = divisor;
  variable.quotient = *quotient;
  *remainder = intern(e, variable);
}

void index_divide(Emitter *e, Index x, Size divisor, Index *quotient, Index *remainder) {
  *quotient = *remainder = (Index){0};
  if (size_is(divisor, 0)) return;
  Index high, low, first;
  split(e, x, divisor, &high, &low);
  if (!only_grows(low)) {
    high = (Index){0};
    low = x;
  }
  if (!low.count || ends_by(low, divisor)) {
    *quotient = high;
    *remainder = low;
    return;
  }
  low = recombine(e, low);
  Size vectors;
  if (index_is_vector(e, low, e->lanes, &first) && size_divides(divisor, size_of(e->lanes), &vectors)) {
    // The lanes are never parted.
    split(e, first, size_of(e->lanes), &first, &low);
    index_divide(e, first, vectors, quotient, remainder);
    *remainder = index_lanes(e, *remainder);
  } else {
    divide_at_run_time(e, low, divisor, quotient, remainder);
  }
  *quotient = index_add(e, *quotient, high, size_of(1));
}

Index index_dot(Emitter *e, const Index *at, const Size *strides, const Shape *shape) {
  Index sum = {0};
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1)) sum = index_add(e, sum, at[axis], strides[axis]);
  return recombine(e, sum);
}

Index index_flatten(Emitter *e, const Index *at, const Shape *shape) {
  const Strided dense = strided_dense(shape);
  return index_dot(e, at, dense.strides, shape);
}

void index_spread(Emitter *e, Index x, const Shape *shape, const Axes *axes, Index *at) {
  for (int i = axes->count - 1; i > 0; --i) index_divide(e, x, shape->dims[axes->at[i]], &x, &at[axes->at[i]]);
  if (axes->count) at[axes->at[0]] = x;
}

// Takes from `walk` the part that moves along the source's innermost axis, if that is sure to stay within `extent`.
static bool peel_axis(Emitter *e, const Index *at, const Shape *shape, Strided *walk, Size extent, Index *coordinate) {
  Strided outer = {.offset = size_div(walk->offset, extent)};
  Size low = size_sub(walk->offset, size_mul(outer.offset, extent)), high = low;
  Index inner = index_of(low);
  bool moves = false;
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Size stride = walk->strides[axis];
    if (size_is(shape->dims[axis], 1) || size_divides(stride, extent, &outer.strides[axis])) continue;
    outer.strides[axis] = size_of(0);
    Size *end = size_lower_bound(stride) >= 0 ? &high : size_upper_bound(stride) <= 0 ? &low : NULL;
    if (!end) return false;
    *end = size_add(*end, size_mul(stride, size_plus(shape->dims[axis], -1)));
    inner = index_add(e, inner, at[axis], stride);
    moves = true;
  }
  if (moves && !(size_proves_le(size_of(0), low) && size_proves_le(size_plus(high, 1), extent))) return false;
  *walk = outer;
  *coordinate = inner;
  return true;
}

void index_through_view(Emitter *e, const Index *at, const Shape *shape, const Strided *walk, const Shape *source,
                        Index *result) {
  const Axes all = axes_in_order(source->rank);
  Axes axes = axes_select(&all, ~0u, source);
  for (int axis = 0; axis < source->rank; ++axis) result[axis] = (Index){0};
  Strided rest = *walk;
  while (axes.count > 1) {
    const int axis = axes.at[axes.count - 1];
    if (!peel_axis(e, at, shape, &rest, source->dims[axis], &result[axis])) break;
    --axes.count;
  }
  Index position = index_of(rest.offset);
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1)) position = index_add(e, position, at[axis], rest.strides[axis]);
  index_spread(e, position, source, &axes, result);
}

double index_slope(Emitter *e, Index x, const Variable *variable) {
  Backend *backend = e->context->backend;
  double least = 0;
  for (int i = 0; i < x.count; ++i) {
    const Variable *term = x.terms[i].variable;
    double slope = term == variable ? 1 : index_slope(e, term->source, variable);
    if (slope == 0) continue;
    const double divisor = fmax((double)backend_typical(backend, term->divisor), 1);
    if (term->kind == VARIABLE_REMAINDER) slope = fmod(slope, divisor);
    if (term->kind == VARIABLE_QUOTIENT) slope = fmax(slope / divisor, 1);
    slope *= fabs((double)backend_typical(backend, x.terms[i].coefficient));
    if (slope != 0 && (least == 0 || slope < least)) least = slope;
  }
  return least;
}

static const char *variable_text(Emitter *e, const Variable *variable) {
  if (variable->kind == VARIABLE_NAMED) return variable->name.text;
  const Expression dividend = index_text(e, variable->source);
  // Nothing is read of a tensor with an extent of 0, but its coordinates may still be worked out.
  const char *divisor = emit_size(e, size_max(variable->divisor, size_of(1)));
  const char operation = variable->kind == VARIABLE_QUOTIENT ? '/' : '%';
  return emit_value(e, "Index", dividend.varies, "%s %c %s", dividend.text, operation, divisor).text;
}

Expression index_text(Emitter *e, Index x) {
  Text text = {.arena = e->arena};
  for (int i = 0; i < x.count; ++i) {
    const IndexTerm *term = &x.terms[i];
    text_printf(&text, "%s%s", i ? " + " : "", variable_text(e, term->variable));
    if (!size_is(term->coefficient, 1)) text_printf(&text, " * %s", emit_size(e, term->coefficient));
  }
  if (!x.count) return (Expression){emit_text(e, "(Index)%s", emit_size(e, x.constant)), false};
  if (!size_is(x.constant, 0)) text_printf(&text, " + %s", emit_size(e, x.constant));
  const char *sum = text_string(&text);
  return (Expression){strchr(sum, ' ') ? emit_text(e, "(%s)", sum) : sum, index_varies(x)};
}

Expression index_within(Emitter *e, Index x, Size extent) {
  if (size_proves_le(size_of(0), x.constant) && ends_by(x, extent)) return ALWAYS;
  Size end;
  if (find_end(x, &end)) emitter_reach(e, end);
  Index first;
  if (index_is_vector(e, x, e->lanes, &first) && size_divides(extent, size_of(e->lanes), NULL)) x = first;
  const Expression position = index_text(e, x);
  return emit_value(e, "bool", position.varies, "%s < %s", position.text, emit_size(e, extent));
}
