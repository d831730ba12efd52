// Values that only move elements about, or map them, are computed at the coordinates at which they are wanted, which is
// right by construction. The others are computed whole, on padded operands, and then read like any tensor.
#include "passes/state/padding.h"

#include <math.h>

#include "ir/composites/attention.h"
#include "ir/ops.h"
#include "ir/sizes/mentions.h"

// Where a varying value's elements are. With `has_rows`, there is a further first axis for the batch.
typedef struct Padded {
  Value *value;
  bool has_rows;
} Padded;

// An int64 tensor that broadcasts to the domain, and is below `extent` wherever it matters; 0 if that is not known.
typedef struct Variable {
  Value *value;
  Size extent;
  int64_t axis; // of the domain, if it counts along one; else -1
} Variable;

typedef struct Summand {
  Variable variable;
  Size coefficient;
} Summand;

// A sum of multiples of variables. Its sizes may move.
typedef struct Coordinate {
  Size constant;
  int count;
  const Summand *summands;
} Coordinate;

// The tensor that is being computed.
typedef struct Domain {
  Padder *p;
  Shape shape;
  Coordinate row; // of the batch
  Value *length;  // of that row's past
  bool is_loose;  // some coordinates are those of the padding, or of a part that a selection will drop
} Domain;

static Value *pull(const Domain *d, Value *value, const Coordinate *at);
static Value *realise(Padder *p, Value *value, bool has_rows);

// ---- Sizes ----

static bool is_symbol(const Symbol *symbol, const void *other) { return symbol == other; }
bool size_moves(const Padder *p, Size size) { return size_any_symbol(size, is_symbol, p->past); }

bool shape_moves(const Padder *p, const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (size_moves(p, shape->dims[axis])) return true;
  return false;
}

typedef struct Replacement {
  const Symbol *symbol;
  Size with;
} Replacement;

static Size replace_symbol(const Symbol *symbol, void *argument) {
  const Replacement *r = argument;
  return symbol == r->symbol ? r->with : size_of_atom(symbol);
}

Size size_with_past(const Padder *p, Size size, Size past) {
  return size_moves(p, size) ? size_substitute(size, replace_symbol, &(Replacement){p->past, past}) : size;
}

static _Noreturn void refuse(const Padder *p, const char *what) {
  const Origin origin = p->g->module->origin;
  fail(FERRULE_UNSUPPORTED, "the state cannot stay in place, since node '%s' (%s) %s; build the engine without state",
       origin.count ? origin.sources[0]->name : "?", origin.count ? origin.sources[0]->op_type : "?", what);
}

static Size size_padded(const Padder *p, Size extent) {
  if (!size_moves(p, extent)) return extent;
  const Size at_first = size_with_past(p, extent, size_of(0));
  if (size_proves_le(extent, at_first)) return at_first;
  return size_with_past(p, extent, p->most_past);
}

Shape shape_padded(const Padder *p, const Shape *shape) {
  Shape padded = *shape;
  for (int axis = 0; axis < shape->rank; ++axis) padded.dims[axis] = size_padded(p, shape->dims[axis]);
  return padded;
}

static Value *floor_divide(Graph *g, Value *a, Value *b, bool may_be_negative) {
  if (may_be_negative) {
    Value *rest = op_binary(g, SCALAR_REM, op_add(g, op_binary(g, SCALAR_REM, a, b), b), b);
    a = op_sub(g, a, rest);
  }
  return op_div(g, a, b);
}

static Value *size_value(const Domain *d, Size size);

static Value *atom_value(const Domain *d, const Atom *atom) {
  Graph *g = d->p->g;
  if (atom == d->p->past) return d->length;
  if (!size_moves(d->p, size_of_atom(atom))) return op_size(g, size_of_atom(atom));
  if (atom->kind > ATOM_PRODUCT) refuse(d->p, "works out a size from the past's length in floating point");
  Value *a = size_value(d, atom->a), *b = size_value(d, atom->b);
  if (atom->kind == ATOM_DIV)
    return floor_divide(g, a, b, size_lower_bound(atom->a) < 0 || size_lower_bound(atom->b) < 0);
  return op_binary(g, atom->kind == ATOM_MIN ? SCALAR_MIN : atom->kind == ATOM_MAX ? SCALAR_MAX : SCALAR_MUL, a, b);
}

static Value *times_size(const Domain *d, Value *x, Size factor) {
  return size_is(factor, 1) ? x : op_mul(d->p->g, x, size_value(d, factor));
}

static Value *size_value(const Domain *d, Size size) {
  Graph *g = d->p->g;
  if (!size_moves(d->p, size)) return op_size(g, size);
  Value *sum = size.constant ? op_size(g, size_of(size.constant)) : NULL;
  for (const Term *term = size.sum->terms; term < size.sum->terms + size.sum->count; ++term) {
    Value *product = atom_value(d, term->factors[0]);
    for (int i = 1; i < term->degree; ++i) product = op_mul(g, product, atom_value(d, term->factors[i]));
    product = times_size(d, product, size_of(term->coefficient));
    sum = sum ? op_add(g, sum, product) : product;
  }
  return sum;
}

// ---- Coordinates ----

static Coordinate coordinate_of(const Padder *p, Variable variable) {
  const Summand summand = {variable, size_of(1)};
  return (Coordinate){.count = 1, .summands = arena_copy(p->arena, &summand, sizeof summand)};
}

// a + b * scale.
static Coordinate add_scaled(const Padder *p, Coordinate a, Coordinate b, Size scale) {
  Summand *summands = arena_new(p->arena, Summand, a.count + b.count);
  Coordinate sum = {size_add(a.constant, size_mul(b.constant, scale)), a.count, summands};
  for (int i = 0; i < a.count; ++i) summands[i] = a.summands[i];
  for (int j = 0; j < b.count && !size_is(scale, 0); ++j) {
    int i = 0;
    while (i < sum.count && summands[i].variable.value != b.summands[j].variable.value) ++i;
    if (i == sum.count) summands[sum.count++].variable = b.summands[j].variable;
    summands[i].coefficient = size_add(summands[i].coefficient, size_mul(b.summands[j].coefficient, scale));
  }
  return sum;
}

static Coordinate shifted(Coordinate x, Size by) {
  x.constant = size_add(x.constant, by);
  return x;
}

static Coordinate walk_to(const Padder *p, const Strided *walk, const Shape *shape, const Coordinate *at) {
  Coordinate place = {.constant = walk->offset};
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1)) place = add_scaled(p, place, at[axis], walk->strides[axis]);
  return place;
}

static Value *coordinate_value(const Domain *d, Coordinate x) {
  Value *sum = !x.count || !size_is(x.constant, 0) ? size_value(d, x.constant) : NULL;
  for (const Summand *s = x.summands; s < x.summands + x.count; ++s) {
    Value *product = times_size(d, s->variable.value, s->coefficient);
    sum = sum ? op_add(d->p->g, sum, product) : product;
  }
  return sum;
}

// True if 0 <= x < end can be proved: where it matters, or with `padding` everywhere in the domain.
static bool is_below(const Domain *d, Coordinate x, Size end, bool padding) {
  Size low = x.constant, high = x.constant;
  for (const Summand *s = x.summands; s < x.summands + x.count; ++s) {
    const Size extent = padding ? size_padded(d->p, s->variable.extent) : s->variable.extent;
    Size *moved = size_lower_bound(s->coefficient) >= 0 ? &high : size_upper_bound(s->coefficient) <= 0 ? &low : NULL;
    if (!moved || size_is(extent, 0)) return false;
    *moved = size_add(*moved, size_mul(s->coefficient, size_plus(extent, -1)));
  }
  return size_proves_le(size_of(0), low) && size_proves_le(size_plus(high, 1), end);
}

// Returns the quotient, and leaves the remainder in `*x`.
static Coordinate divide(const Domain *d, Coordinate *x, Size divisor) {
  const Padder *p = d->p;
  Coordinate high = {.constant = size_div(x->constant, divisor)};
  Coordinate low = {.constant = size_sub(x->constant, size_mul(high.constant, divisor))};
  for (const Summand *s = x->summands; s < x->summands + x->count; ++s) {
    Size quotient;
    if (size_divides(s->coefficient, divisor, &quotient))
      high = add_scaled(p, high, coordinate_of(p, s->variable), quotient);
    else
      low = add_scaled(p, low, coordinate_of(p, s->variable), s->coefficient);
  }
  if (!low.count || is_below(d, low, divisor, false)) {
    *x = low;
    return high;
  }
  Value *whole = coordinate_value(d, *x), *by = size_value(d, divisor);
  *x = coordinate_of(p, (Variable){op_binary(p->g, SCALAR_REM, whole, by), divisor, -1});
  return coordinate_of(p, (Variable){op_div(p->g, whole, by), size_of(0), -1});
}

static Value *is_within(const Domain *d, Coordinate x, Size extent) {
  Graph *g = d->p->g;
  Value *place = coordinate_value(d, x);
  return op_binary(g, SCALAR_AND, op_binary(g, SCALAR_LE, op_size(g, size_of(0)), place),
                   op_binary(g, SCALAR_LT, place, size_value(d, extent)));
}

// ---- Elements ----

// The elements of a tensor that does not vary, at a place in its row-major order: a view where that will do.
static Value *read_tensor(const Domain *d, Value *x, Coordinate place) {
  Graph *g = d->p->g;
  const Size count = shape_count(&x->shape);
  if (size_is(count, 1)) return op_reshape(g, x, &(Shape){0});
  Shape shape = {.rank = d->shape.rank};
  Strided walk = {.offset = place.constant};
  bool is_view = !size_moves(d->p, place.constant);
  for (int axis = 0; axis < shape.rank; ++axis) shape.dims[axis] = size_of(1);
  for (const Summand *s = place.summands; s < place.summands + place.count; ++s) {
    is_view &= s->variable.axis >= 0 && !size_moves(d->p, s->coefficient);
    if (!is_view) break;
    shape.dims[s->variable.axis] = d->shape.dims[s->variable.axis];
    walk.strides[s->variable.axis] = s->coefficient;
  }
  if (is_view && (!d->is_loose || is_below(d, place, count, true))) return op_view(g, x, &shape, &walk);
  return op_take(g, op_reshape(g, x, &SHAPE(count)), coordinate_value(d, place), 0);
}

static Value *read_padded(const Domain *d, const Padded *padded, const Coordinate *at) {
  Coordinate all[MAX_RANK + 1] = {d->row};
  const Shape *shape = &padded->value->shape;
  const Strided dense = strided_dense(shape);
  for (int axis = padded->has_rows; axis < shape->rank; ++axis) all[axis] = at[axis - padded->has_rows];
  return read_tensor(d, padded->value, walk_to(d->p, &dense, shape, all));
}

static Value *pull_view(const Domain *d, const Node *view, const Coordinate *at) {
  Value *source = view->inputs[0];
  Coordinate place = walk_to(d->p, &view->as.view, &view->outputs[0]->shape, at), inner[MAX_RANK] = {0};
  if (!padder_varies(d->p, source) && !value_is(source, OP_VIEW) && !value_is(source, OP_IOTA))
    return read_tensor(d, source, place);
  int first = 0;
  while (first < source->shape.rank - 1 && size_is(source->shape.dims[first], 1)) ++first;
  for (int axis = source->shape.rank - 1; axis > first; --axis) {
    if (size_is(source->shape.dims[axis], 1)) continue;
    inner[axis] = place;
    place = divide(d, &inner[axis], source->shape.dims[axis]);
  }
  inner[first] = place;
  return pull(d, source, inner);
}

static Value *pull_sizes(const Domain *d, const Node *node, const Coordinate *at) {
  const Shape *shape = &node->outputs[0]->shape;
  const Strided dense = strided_dense(shape);
  const Coordinate place = walk_to(d->p, &dense, shape, at);
  Value *result = size_value(d, node->as.sizes[0]);
  for (int64_t i = 1; i < shape_count(shape).constant; ++i)
    result = op_select(d->p->g, op_binary_number(d->p->g, SCALAR_EQ, coordinate_value(d, place), (double)i),
                       size_value(d, node->as.sizes[i]), result);
  return result;
}

static Value *pull_map(const Domain *d, const Node *node, const Coordinate *at) {
  Graph *g = d->p->g;
  Value *operands[3] = {0};
  const DType type = node->outputs[0]->type;
  for (int i = 0; i < node->input_count; ++i) operands[i] = pull(d, node->inputs[i], at);
  Value *result = node->as.scalar == SCALAR_CAST      ? op_cast(g, operands[0], type)
                  : node->as.scalar == SCALAR_BITCAST ? op_bitcast(g, operands[0], type)
                                                      : op_map(g, node->as.scalar, operands);
  if (!d->is_loose && result != operands[0]) result->node->fault = node->fault;
  return result;
}

// A pad is a concatenation along several axes at once, with a fill for the other parts.
static Value *pull_joined(const Domain *d, const Node *node, const Coordinate *at) {
  Graph *g = d->p->g;
  Domain loose = *d;
  loose.is_loose = true;
  Coordinate inner[MAX_RANK];
  const int rank = node->outputs[0]->shape.rank;
  memcpy(inner, at, (size_t)rank * sizeof *at);
  Value *result = node->op == OP_PAD ? pull(d, node->inputs[1], at) : NULL;
  for (int i = 0; i < (node->op == OP_PAD ? 1 : node->input_count); ++i) {
    Value *part = node->inputs[i], *inside = NULL;
    for (int axis = 0; axis < rank; ++axis) {
      if (node->op == OP_PAD) inner[axis] = shifted(at[axis], size_times(node->as.pad.before[axis], -1));
      if (node->op == OP_PAD ? is_below(d, inner[axis], part->shape.dims[axis], false) : axis != node->as.axis)
        continue;
      Value *within = is_within(d, inner[axis], part->shape.dims[axis]);
      inside = inside ? op_binary(g, SCALAR_AND, inside, within) : within;
    }
    Value *element = pull(&loose, part, inner);
    result = result && inside ? op_select(g, inside, element, result) : element;
    if (node->op == OP_CONCAT)
      inner[node->as.axis] = shifted(inner[node->as.axis], size_times(part->shape.dims[node->as.axis], -1));
  }
  return result;
}

// An index as a place along an axis; still negative if it is out of range that way.
static Value *wrapped_index(const Domain *d, Value *index, Size extent) {
  Graph *g = d->p->g;
  index = op_cast(g, index, DTYPE_I64);
  return op_select(g, op_binary_number(g, SCALAR_LT, index, 0), op_add(g, index, size_value(d, extent)), index);
}

static Value *pull_gather(const Domain *d, const Node *node, const Coordinate *at) {
  Graph *g = d->p->g;
  Value *table = node->inputs[0];
  const int axis = node->as.axis;
  const Size extent = table->shape.dims[axis];
  Value *index = pull(d, node->inputs[1], at);
  if (node->fault && !d->is_loose && !size_moves(d->p, extent)) {
    index = op_take(g, op_iota(g, extent), index, 0);
    beneath_views(index)->node->fault = node->fault;
  }
  Domain loose = *d;
  loose.is_loose = true;
  Coordinate inner[MAX_RANK];
  memcpy(inner, at, (size_t)table->shape.rank * sizeof *at);
  inner[axis] = coordinate_of(d->p, (Variable){wrapped_index(d, index, extent), extent, -1});
  return op_select(g, is_within(d, inner[axis], extent), pull(&loose, table, inner), op_number(g, table->type, 0));
}

static const Padded *materialise(Padder *p, Node *node);

static const void *look_outwards(const Padder *p, size_t table, const Value *value) {
  for (; p; p = p->outer) {
    const void *found = table_get_pointer((const Table *)((const char *)p + table), value);
    if (found) return found;
  }
  return NULL;
}

static Value *pull_anew(const Domain *d, Value *value, const Coordinate *at) {
  Node *node = value->node;
  const Padded *padded = look_outwards(d->p, offsetof(Padder, padded), value);
  Value *source = (Value *)look_outwards(d->p, offsetof(Padder, varying), value);
  if (padded) return read_padded(d, padded, at);
  if (node->op == OP_VIEW) return pull_view(d, node, at);
  if (node->op == OP_IOTA) return coordinate_value(d, at[0]);
  if (!source) return read_padded(d, &(Padded){value, false}, at);
  switch (node->op) {
  case OP_INPUT: return pull(d, source, at);
  case OP_SIZES: return pull_sizes(d, node, at);
  case OP_MAP: return pull_map(d, node, at);
  case OP_PAD:
  case OP_CONCAT: return pull_joined(d, node, at);
  case OP_GATHER: return pull_gather(d, node, at);
  default: return read_padded(d, materialise(d->p, node), at);
  }
}

// The elements of a value at these coordinates, as a tensor that broadcasts to the domain.
static Value *pull(const Domain *d, Value *value, const Coordinate *at) {
  Padder *p = d->p;
  Module *module = p->g->module;
  Text key = {.arena = p->arena};
  const uintptr_t head[] = {(uintptr_t)value, (uintptr_t)d->length, d->is_loose, (uintptr_t)d->shape.rank};
  text_append(&key, head, sizeof head);
  for (int axis = 0; axis < value->shape.rank; ++axis) {
    if (size_is(value->shape.dims[axis], 1)) continue;
    text_append(&key, &at[axis].constant, sizeof(Size));
    text_append(&key, &at[axis].count, sizeof(int));
    if (at[axis].count) text_append(&key, at[axis].summands, (size_t)at[axis].count * sizeof(Summand));
  }
  Value *result = table_get(&p->known, key.chars, key.length);
  if (result) return result;
  const Origin origin = module->origin;
  if (value->node->origin.count) module->origin = value->node->origin;
  result = pull_anew(d, value, at);
  module->origin = origin;
  // The magnitudes that the reference saw go by name.
  if (!result->name && value_is(result, OP_MAP)) result->name = value->name;
  table_put(&p->known, key.chars, key.length, result);
  return result;
}

// ---- Domains ----

static bool rows_differ(const Padder *p) { return !size_is(p->lengths->shape.dims[0], 1); }

// The axis that counts the batch's rows, each `*repeats` times in a row; or -1.
static int batch_axis(const Padder *p, const Shape *shape, Size *repeats) {
  const Size batch = p->lengths->shape.dims[0];
  for (int exact = 1; exact >= 0; --exact)
    for (int axis = 0; axis < shape->rank; ++axis)
      if (size_divides(shape->dims[axis], batch, repeats) && (exact ? size_is(*repeats, 1) : !size_moves(p, *repeats)))
        return axis;
  return -1;
}

static bool lacks_batch(const Padder *p, const Shape *shape) {
  Size repeats;
  return rows_differ(p) && batch_axis(p, shape, &repeats) < 0;
}

static Shape with_rows(const Padder *p, const Shape *shape, bool has_rows) {
  Shape all = {0};
  if (has_rows) shape_append(&all, p->lengths->shape.dims[0]);
  for (int axis = 0; axis < shape->rank; ++axis) shape_append(&all, shape->dims[axis]);
  return all;
}

// `at` gets the coordinates of `shape`.
static Domain domain_of(Padder *p, const Shape *shape, bool has_rows, Coordinate *at) {
  const Shape all = with_rows(p, shape, has_rows);
  Domain d = {.p = p, .shape = shape_padded(p, &all)};
  Coordinate counted[MAX_RANK] = {0};
  for (int axis = 0; axis < all.rank; ++axis) {
    const Size key[] = {all.dims[axis], size_of(axis), size_of(all.rank)};
    Value *counter = table_get(&p->known, key, sizeof key);
    if (!counter)
      table_put(&p->known, key, sizeof key, counter = op_iota_along(p->g, d.shape.dims[axis], axis, all.rank));
    if (!size_is(all.dims[axis], 1)) counted[axis] = coordinate_of(p, (Variable){counter, all.dims[axis], axis});
    if (axis >= has_rows) at[axis - has_rows] = counted[axis];
  }
  Size repeats = size_of(1);
  const int axis = !rows_differ(p) ? -1 : has_rows ? 0 : batch_axis(p, &all, &repeats);
  if (rows_differ(p) && axis < 0)
    refuse(p, "gives a value that depends on the past's length, and has no axis for the batch");
  if (axis >= 0) d.row = divide(&d, &counted[axis], repeats);
  const Size key[] = {repeats, size_of(axis), size_of(all.rank), size_of(0)};
  d.length = table_get(&p->known, key, sizeof key);
  if (!d.length) table_put(&p->known, key, sizeof key, d.length = read_tensor(&d, p->lengths, d.row));
  d.is_loose = shape_moves(p, shape);
  return d;
}

static Value *realise(Padder *p, Value *value, bool has_rows) {
  if (!padder_varies(p, value)) {
    const Shape all = with_rows(p, &value->shape, has_rows);
    return op_broadcast(p->g, value, &all);
  }
  Coordinate at[MAX_RANK];
  const Domain d = domain_of(p, &value->shape, has_rows, at);
  return op_broadcast(p->g, pull(&d, value, at), &d.shape);
}

Value *padder_realise(Padder *p, Value *value) { return realise(p, value, false); }

// The value realised, with `fill` in the padding of these axes (a bit each).
static Value *realise_filled(Padder *p, Value *value, bool has_rows, unsigned axes, double fill) {
  Value *result = realise(p, value, has_rows);
  for (int axis = 0; axis < value->shape.rank; ++axis) {
    if (!(axes >> axis & 1) || !size_moves(p, value->shape.dims[axis])) continue;
    Coordinate at[MAX_RANK];
    const Domain d = domain_of(p, &value->shape, has_rows, at);
    Value *real = op_binary(p->g, SCALAR_LT, coordinate_value(&d, at[axis]), size_value(&d, value->shape.dims[axis]));
    result = op_select(p->g, real, result, op_number(p->g, result->type, fill));
  }
  return result;
}

// ---- Values that are computed whole ----

static double identity_of(Reduction kind, DType type) {
  if (kind == REDUCE_SUM || kind == REDUCE_PRODUCT) return kind == REDUCE_PRODUCT;
  const bool least = kind == REDUCE_MIN || kind == REDUCE_ARGMIN;
  if (dtype_is_float(type)) return least ? INFINITY : -INFINITY;
  return least ? dtype_info(type)->highest : dtype_info(type)->lowest;
}

static Value *pad_attention(Padder *p, const Node *node) {
  Graph *g = p->g;
  Value *inputs[ATTENTION_INPUTS];
  for (int i = 0; i < node->input_count; ++i)
    inputs[i] = i == attention_input_index(node, ATTENTION_BLOCKS) ? NULL : realise(p, node->inputs[i], false);
  AttentionOperands o = attention_operands(node, inputs);
  AttentionAttributes as = node->as.attention;
  const Size keys = node->inputs[ATTENTION_KEYS]->shape.dims[2], padding = size_sub(size_padded(p, keys), keys);
  if (as.causal) as.causal_offset = size_add(as.causal_offset, padding);
  if (as.windowed) as.window_offset = size_add(as.window_offset, padding);
  if (size_moves(p, keys)) {
    Coordinate at[MAX_RANK];
    const Domain d = domain_of(p, &SHAPE(o.q->shape.dims[0]), false, at);
    Value *count = op_broadcast(g, op_cast(g, size_value(&d, keys), DTYPE_I32), &d.shape);
    o.lengths = o.lengths ? op_binary(g, SCALAR_MIN, o.lengths, count) : count;
  }
  return op_attention_of(g, &o, as);
}

bool padder_takes_whole(const Padder *p, const Node *node) {
  if (node->op != OP_ATTENTION) return node->op == OP_SOFTMAX || !op_is_composite(node->op);
  const AttentionAttributes *as = &node->as.attention;
  const Size keys = node->inputs[ATTENTION_KEYS]->shape.dims[2];
  const Value *sinks = attention_input(node, ATTENTION_SINKS);
  return !shape_moves(p, &node->outputs[0]->shape) && !size_moves(p, node->inputs[ATTENTION_QUERIES]->shape.dims[3]) &&
         !lacks_batch(p, &SHAPE(node->outputs[0]->shape.dims[0])) && !(sinks && padder_varies(p, sinks)) &&
         !(as->causal && size_moves(p, size_sub(as->causal_offset, keys))) &&
         !(as->windowed && size_moves(p, size_sub(as->window_offset, keys)));
}

// An update from the padding, or to it, goes nowhere.
static Value *pad_scatter(Padder *p, const Node *node, bool has_rows) {
  Graph *g = p->g;
  const int axis = node->as.scatter.axis;
  const Size extent = node->inputs[0]->shape.dims[axis];
  Coordinate at[MAX_RANK];
  const Domain d = domain_of(p, &node->inputs[1]->shape, has_rows, at);
  Value *index = wrapped_index(&d, realise(p, node->inputs[1], has_rows), extent);
  Value *real = op_binary(g, SCALAR_AND, is_within(&d, at[axis], node->inputs[1]->shape.dims[axis]),
                          is_within(&d, coordinate_of(p, (Variable){index, extent, -1}), extent));
  index = op_select(g, real, index, op_size(g, size_padded(p, extent)));
  return op_scatter(g, realise(p, node->inputs[0], has_rows), index, realise(p, node->inputs[2], has_rows),
                    axis + has_rows, node->as.scatter.kind);
}

static Value *pad_node(Padder *p, const Node *node, bool has_rows) {
  Graph *g = p->g;
  Value *x = node->inputs[0];
  Attributes as = node->as;
  switch (node->op) {
  case OP_REDUCE:
    x = realise_filled(p, x, has_rows, as.reduce.axes, identity_of(as.reduce.kind, x->type));
    if (as.reduce.kind <= REDUCE_MAX) return op_reduce(g, x, as.reduce.kind, as.reduce.axes << has_rows);
    return op_arg_reduce(g, x, as.reduce.kind, __builtin_ctz(as.reduce.axes) + has_rows, as.reduce.last);
  case OP_SCAN:
    x = realise_filled(p, x, has_rows, 1u << as.scan.axis, identity_of(as.scan.kind, x->type));
    as.scan.axis += has_rows;
    return op_scan(g, x, as.scan);
  case OP_SOFTMAX: return op_softmax(g, realise_filled(p, x, has_rows, 1u << as.axis, -INFINITY), as.axis + has_rows);
  case OP_MATMUL:
    return op_matmul(g, realise_filled(p, x, has_rows, 1u << (x->shape.rank - 1), 0),
                     realise_filled(p, node->inputs[1], has_rows, 1u << (x->shape.rank - 2), 0));
  case OP_SORT:
    if (size_moves(p, x->shape.dims[as.sort.axis])) refuse(p, "sorts along the past");
    return op_sort(g, realise(p, x, has_rows), as.sort.axis + has_rows, as.sort.descending);
  case OP_SCATTER: return pad_scatter(p, node, has_rows);
  case OP_ATTENTION: return pad_attention(p, node);
  default: refuse(p, "depends on the past's length");
  }
}

static const Padded *materialise(Padder *p, Node *node) {
  Padded *padded = arena_new(p->arena, Padded, 1);
  padded->has_rows = lacks_batch(p, &node->outputs[0]->shape);
  for (int i = 0; i < node->input_count; ++i)
    padded->has_rows |= padder_varies(p, node->inputs[i]) && lacks_batch(p, &node->inputs[i]->shape);
  padded->value = pad_node(p, node, padded->has_rows);
  if (!padded->value->name) padded->value->name = node->outputs[0]->name;
  table_put_pointer(&p->padded, node->outputs[0], padded);
  return padded;
}

// ---- Walking a graph ----

Padder padder_within(const Padder *outer, Graph *body) {
  const Table empty = {.arena = outer->arena};
  return (Padder){outer->arena, outer, body, outer->past, outer->most_past, outer->lengths, empty, empty, empty};
}

bool padder_varies(const Padder *p, const Value *value) { return look_outwards(p, offsetof(Padder, varying), value); }

void padder_define(Padder *p, const Value *value, Value *padded) {
  table_put_pointer(&p->varying, value, value);
  table_put_pointer(&p->padded, value, arena_copy(p->arena, &(Padded){padded, false}, sizeof(Padded)));
}

Value *padder_padded(const Padder *p, const Value *value) {
  const Padded *padded = look_outwards(p, offsetof(Padder, padded), value);
  ensure(padded && !padded->has_rows);
  return padded->value;
}

void padder_alias(Padder *p, const Value *input, Value *outer) { table_put_pointer(&p->varying, input, outer); }

typedef struct Mention {
  const Padder *p;
  bool found;
} Mention;

static void note_size(void *argument, Size size) {
  Mention *mention = argument;
  mention->found |= size_moves(mention->p, size);
}

bool padder_touches(const Padder *p, const Node *node) {
  Mention mention = {p, false};
  node_visit_attribute_sizes(node, note_size, &mention);
  for (int i = 0; i < node->input_count; ++i) mention.found |= padder_varies(p, node->inputs[i]);
  for (int i = 0; i < node->output_count; ++i) mention.found |= shape_moves(p, &node->outputs[i]->shape);
  for (int i = 0; i < 2 && node->bodies[i]; ++i)
    for_each_node (inner, node->bodies[i]) mention.found = mention.found || padder_touches(p, inner);
  return mention.found;
}

void padder_visit(Padder *p, Node *node) {
  rewrite_at(node);
  if (node->output_count != 1 || node->binds.count || node_is_opaque(node)) refuse(p, "depends on the past's length");
  Value *value = node->outputs[0];
  table_put_pointer(&p->varying, value, value);
  if (!shape_moves(p, &value->shape) && !lacks_batch(p, &value->shape)) value_replace(value, realise(p, value, false));
}
