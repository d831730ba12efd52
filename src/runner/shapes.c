#include "runner/shapes.h"

#include <math.h>

#include "eval/work.h"

// Lengths and picture sides are not made smaller than this, so that kernels still span several tiles.
enum { LEAST_SHRUNK = 64 };
enum { MOST_RELATED = 12 };

static double graph_operations(const Graph *graph, Bindings *bindings) {
  double operations = 0;
  for_each_node (node, graph) {
    operations += node_operations(node, bindings);
    const double trips =
        node->op == OP_LOOP && !node->as.loop.conditional ? likely_extent(node->as.loop.trips, bindings) : 1;
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) operations += trips * graph_operations(node->bodies[b], bindings);
  }
  return operations;
}

static double own_bytes(const Value *value, Bindings *bindings) {
  return value_is(value, OP_VIEW) || value_is(value, OP_CONSTANT)
             ? 0
             : likely_elements(value, 0, bindings) * dtype_bytes(value->type);
}

// Going backwards, a value comes alive at its last use. A view keeps what it reads alive in the same way.
static double peak_bytes(const Module *module, Bindings *bindings) {
  Arena *scratch = arena_open();
  bool *alive = arena_new(scratch, bool, module->value_count);
  double bytes = 0, peak = 0;
  for_each_node_backwards (node, module->graph) {
    for (int i = 0; i < node->input_count; ++i)
      for (const Value *value = node->inputs[i]; !alive[value->id]; value = value->node->inputs[0]) {
        alive[value->id] = true;
        bytes += own_bytes(value, bindings);
        if (!value_is(value, OP_VIEW)) break;
      }
    peak = fmax(peak, bytes);
    for (int i = 0; i < node->output_count; ++i)
      if (alive[node->outputs[i]->id]) bytes -= own_bytes(node->outputs[i], bindings);
  }
  arena_close(scratch);
  return peak;
}

static bool checks_hold(const Module *module, Bindings *bindings) {
  for_each_node (node, module->graph) {
    if (node->op == OP_CHECK && likely_extent(node->as.check.condition, bindings) == 0) return false;
    for (int i = 0; i < node->output_count; ++i)
      for (int axis = 0; axis < node->outputs[i]->shape.rank; ++axis)
        if (likely_extent(node->outputs[i]->shape.dims[axis], bindings) < 0) return false;
  }
  return true;
}

typedef struct Estimate {
  const Module *module;
  Bindings *bindings;
  Cost cost;
} Estimate;

static void estimate(void *argument) {
  Estimate *e = argument;
  e->cost = (Cost){graph_operations(e->module->graph, e->bindings), peak_bytes(e->module, e->bindings),
                   checks_hold(e->module, e->bindings)};
}

Cost cost_of(const Module *module, Bindings *bindings) {
  Estimate e = {module, bindings, {INFINITY, INFINITY, true}};
  Error error;
  // Sizes may overflow at the top of a wide range.
  if (!attempt(estimate, &e, &error) && error.status != FERRULE_LIMIT_EXCEEDED) fail(error.status, "%s", error.message);
  return e.cost;
}

// One of the inputs' symbols.
typedef struct Dimension {
  const Symbol *symbol;
  int64_t min, max, value;
  bool leading; // it is the first of several axes wherever it appears: a batch
  bool chosen;  // for chosen_to
} Dimension;

typedef struct Search {
  const Module *module;
  Bindings *bindings;
  Vec(Dimension) dimensions;
  Cost cost;
} Search;

static void add_dimension(Arena *arena, Search *search, const Symbol *symbol, const ShapeRange *range, int axis) {
  const bool leading = axis == 0 && range->rank > 1;
  vec_each (known, &search->dimensions) {
    if (known->symbol != symbol) continue;
    known->min = max_i64(known->min, range->min[axis]);
    known->max = min_i64(known->max, range->max[axis]);
    known->leading &= leading;
    return;
  }
  vec_push(arena, &search->dimensions,
           (Dimension){symbol, range->min[axis], range->max[axis], size_eval(size_of_atom(symbol), search->bindings),
                       leading, false});
}

typedef int64_t (*Move)(const Dimension *dimension, int64_t argument);

static int64_t moved(const Dimension *dimension, Move move, int64_t argument) {
  return min_i64(max_i64(move(dimension, argument), dimension->min), dimension->max);
}

// Moves all the dimensions at once, since unnamed ones often have to agree. Keeps the result if it is new and valid.
static bool try_move(Search *search, Move move, int64_t argument) {
  bool changed = false;
  vec_each (d, &search->dimensions) {
    changed |= moved(d, move, argument) != d->value;
    bindings_set(search->bindings, d->symbol, moved(d, move, argument));
  }
  if (!changed) return false;
  const Cost cost = cost_of(search->module, search->bindings);
  vec_each (d, &search->dimensions) {
    if (cost.valid) d->value = moved(d, move, argument);
    bindings_set(search->bindings, d->symbol, d->value);
  }
  if (cost.valid) search->cost = cost;
  return cost.valid;
}

static int64_t all_to(const Dimension *d, int64_t value) { return d->leading ? d->value : value; }
static int64_t batch_at_least(const Dimension *d, int64_t least) {
  return d->leading ? max_i64(d->value, least) : d->value;
}
static int64_t batch_at_most(const Dimension *d, int64_t most) {
  return d->leading ? min_i64(d->value, most) : d->value;
}
static int64_t rest_at_least(const Dimension *d, int64_t least) {
  return d->leading ? d->value : max_i64(d->value, least);
}

static int64_t rest_halved(const Dimension *d, int64_t multiple) {
  return d->leading || d->value <= LEAST_SHRUNK ? d->value : max_i64(round_up(d->value / 2, multiple), LEAST_SHRUNK);
}

static int64_t made_odd(const Dimension *d, int64_t only_batch) {
  if (only_batch && !d->leading) return d->value;
  return d->value < d->max - 1 ? (d->value + 1) | 1 : (d->value - 2) | 1;
}

static bool is_cheap(const Search *search) { return search->cost.operations <= CHEAP_OPERATIONS; }

static int64_t chosen_to(const Dimension *d, int64_t value) { return d->chosen ? value : d->value; }

// A decoder's mask is as long as its past and its new tokens together, which few models declare.
static void find_sum(Search *search) {
  if (search->dimensions.count > MOST_RELATED) return;
  vec_each (total, &search->dimensions) {
    total->chosen = true;
    for (const Dimension *a = search->dimensions.items; a < search->dimensions.items + search->dimensions.count; ++a)
      for (const Dimension *b = search->dimensions.items; b < a; ++b)
        if (!search->cost.valid && a != total && b != total) try_move(search, chosen_to, a->value + b->value);
    total->chosen = false;
  }
}

static void find_useful(Search *search) {
  find_sum(search);
  static const int64_t common[] = {16, 32, 64, 224, 256, 512, 8, 4, 2, 1};
  for (int i = 0; i < COUNT_OF(common) && !search->cost.valid; ++i) try_move(search, all_to, common[i]);
  try_move(search, batch_at_least, 2);
  if (is_cheap(search)) try_move(search, rest_at_least, 2);
  if (!is_cheap(search)) try_move(search, batch_at_most, 3);
  if (!is_cheap(search)) try_move(search, batch_at_most, 2);
  // A model that resizes its pictures costs the same whatever their size.
  for (double before = INFINITY; !is_cheap(search) && search->cost.operations <= 0.9 * before;) {
    before = search->cost.operations;
    if (!try_move(search, rest_halved, 32)) break;
  }
}

static Search search_from(Arena *arena, const Module *module, int profile, Bindings *bindings) {
  const Signature *signature = &module->signature;
  Search search = {.module = module, .bindings = bindings};
  for (int i = 0; i < signature->inputs.count; ++i) {
    const Shape *shape = &signature->inputs.items[i].shape;
    for (int axis = 0; axis < shape->rank; ++axis)
      if (size_as_symbol(shape->dims[axis]))
        add_dimension(arena, &search, size_as_symbol(shape->dims[axis]), &signature->profiles.items[profile][i], axis);
  }
  return search;
}

static int64_t rest_divided(const Dimension *d, int64_t by) {
  return d->leading || d->value <= by ? d->value : max_i64(d->value / by, by);
}

bool shapes_shrink(const Module *module, int profile, Bindings *bindings) {
  Arena *scratch = arena_open();
  Search search = search_from(scratch, module, profile, bindings);
  const bool shrunk = try_move(&search, rest_divided, 4);
  arena_close(scratch);
  return shrunk;
}

void shapes_choose(const Module *module, int profile, ShapeChoice choice, Bindings *bindings) {
  const Signature *signature = &module->signature;
  signature_bind_point(signature, profile,
                       choice == SHAPES_MIN   ? POINT_MIN
                       : choice == SHAPES_MAX ? POINT_MAX
                                              : POINT_OPT,
                       bindings);
  if (choice != SHAPES_USEFUL && choice != SHAPES_ODD) return;
  Arena *scratch = arena_open();
  Search search = search_from(scratch, module, profile, bindings);
  if (search.dimensions.count) {
    search.cost = cost_of(module, bindings);
    find_useful(&search);
    if (choice == SHAPES_ODD && !try_move(&search, made_odd, false)) try_move(&search, made_odd, true);
  }
  arena_close(scratch);
}
