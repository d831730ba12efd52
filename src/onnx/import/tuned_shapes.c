// Moves the tuned extents that nobody gave to where the model runs, and does real work.
#include "ir/sizes/branch.h"
#include "onnx/import/dimensions.h"

// Sound is lengthened until the convolutions that shorten it leave this many frames.
enum { FEWEST_FRAMES = 32, LONGEST_TUNED = 1 << 17 };
enum { NEIGHBOURS = 32, MOST_SUMMED = 12, MOST_MOVES = 64 };

typedef struct Search {
  Entrances *entrances;
  const Module *module;
  int profile;
  Bindings *bindings;
  Vec(const Node *) nodes; // the main graph's checks and branches
} Search;

// How many checks fail. Those of the branches that data chooses between count for less, unless all branches have some.
typedef struct Failures {
  int fatal, avoidable;
} Failures;

static bool is_better(Failures a, Failures b) {
  return a.fatal != b.fatal ? a.fatal < b.fatal : a.avoidable < b.avoidable;
}

static void count_failures(const Node *node, Bindings *bindings, Failures *failures) {
  int64_t value;
  if (node->op == OP_CHECK) failures->fatal += size_try_eval(node->as.check.condition, bindings, &value) && !value;
  if (node->op != OP_IF) return;
  Size condition;
  const bool decided = if_condition_size(node, &condition) && size_try_eval(condition, bindings, &value);
  Failures branches[2] = {0};
  for (int b = 0; b < 2; ++b)
    for_each_node (inner, node->bodies[decided ? !value : b]) count_failures(inner, bindings, &branches[b]);
  failures->fatal += (int)min_i64(branches[0].fatal, branches[1].fatal);
  failures->avoidable += branches[0].fatal + branches[1].fatal + branches[0].avoidable + branches[1].avoidable;
}

typedef struct Count {
  const Search *search;
  Failures failures;
} Count;

static void count_all(void *argument) {
  Count *count = argument;
  vec_each (node, &count->search->nodes) count_failures(*node, count->search->bindings, &count->failures);
}

static Span *span_of(const Search *search, Dimension *dimension) { return &dimension->extents[search->profile].span; }

static Failures failures_at(const Search *search, const Dimension *dimension, int64_t extent) {
  if (dimension) bindings_set(search->bindings, size_as_symbol(dimension->size), extent);
  Count count = {.search = search};
  Error error;
  if (attempt(count_all, &count, &error)) return count.failures;
  if (error.status != FERRULE_LIMIT_EXCEEDED) fail(error.status, "%s", error.message);
  return (Failures){INT32_MAX, 0};
}

static bool is_free(const Search *search, const Dimension *dimension) {
  return !dimension->terms.count && size_as_symbol(dimension->size) && dimension->sampled < 0 &&
         !dimension->extents[search->profile].given;
}

// ---- Lengths that the model shortens ----

static bool is_symbol(const Symbol *symbol, const void *wanted) { return symbol == wanted; }

static int64_t fewest_frames(const Search *search, const Symbol *symbol) {
  int64_t fewest = INT64_MAX, frames;
  for_each_node (node, search->module->graph) {
    if (node->op != OP_CONV || node->as.conv.window.rank != 1) continue;
    const Size extent = node->outputs[0]->shape.dims[2];
    if (size_upper_bound(extent) > FEWEST_FRAMES && size_any_symbol(extent, is_symbol, symbol) &&
        size_try_eval(extent, search->bindings, &frames))
      fewest = min_i64(fewest, frames);
  }
  return fewest;
}

static void lengthen(const Search *search, Dimension *dimension) {
  Span *span = span_of(search, dimension);
  const Symbol *symbol = size_as_symbol(dimension->size);
  while (span->opt >= FEWEST_FRAMES && 2 * span->opt <= min_i64(span->max, LONGEST_TUNED) &&
         fewest_frames(search, symbol) < FEWEST_FRAMES)
    bindings_set(search->bindings, symbol, span->opt *= 2);
}

// ---- Shapes that pass the checks ----

typedef struct Move {
  Dimension *dimension;
  int64_t extent;
  Failures failures;
} Move;

static void consider(const Search *search, Dimension *dimension, int64_t extent, Move *best) {
  const Span *span = span_of(search, dimension);
  if (extent < max_i64(span->min, 1) || extent > span->max || (!best->failures.fatal && !best->failures.avoidable))
    return;
  const Failures failures = failures_at(search, dimension, extent);
  if (is_better(failures, best->failures)) *best = (Move){dimension, extent, failures};
}

// The likelier extents come first, and win a tie.
static void consider_all(const Search *search, Dimension *dimension, Move *best) {
  Dimension *const *all = search->entrances->dimensions.items;
  const int count = search->entrances->dimensions.count;
  const int64_t own = span_of(search, dimension)->opt;
  for (int i = 0; i < count; ++i) {
    const int64_t other = dimension_span(all[i], search->profile).opt;
    if (other != own) consider(search, dimension, other, best);
    for (int j = 0; j < (count <= MOST_SUMMED ? i : 0); ++j)
      consider(search, dimension, other + dimension_span(all[j], search->profile).opt, best);
  }
  for (int doublings = 0; doublings < 16; ++doublings) {
    const int64_t power = INT64_C(1) << doublings;
    consider(search, dimension, round_up(own + 1, power), best);
    consider(search, dimension, own / power, best);
    consider(search, dimension, 16 * power, best);
  }
  for (int64_t step = 1; step <= NEIGHBOURS; ++step) {
    consider(search, dimension, round_up(own, step), best);
    consider(search, dimension, own + step, best);
    consider(search, dimension, own - step, best);
  }
  bindings_set(search->bindings, size_as_symbol(dimension->size), own);
}

static void pass_checks(const Search *search) {
  Failures failures = failures_at(search, NULL, 0);
  for (int moves = 0; moves < MOST_MOVES && (failures.fatal || failures.avoidable); ++moves) {
    Move best = {.failures = failures};
    for (AxisRole role = 0; role <= AXIS_PAST; ++role)
      vec_each (dimension, &search->entrances->dimensions) {
        if ((*dimension)->role == role && is_free(search, *dimension)) consider_all(search, *dimension, &best);
      }
    if (!best.dimension) return;
    span_of(search, best.dimension)->opt = best.extent;
    failures = failures_at(search, best.dimension, best.extent);
  }
}

// A batch of 1 broadcasts against anything, so an unnamed axis is only seen to be a batch at a larger one.
static void find_batches(Arena *arena, const Search *search) {
  enum { PROBE = 3 };
  const Failures usual = failures_at(search, NULL, 0);
  Dimension *const *all = search->entrances->dimensions.items;
  const int count = search->entrances->dimensions.count;
  int64_t *before = arena_new(arena, int64_t, count);
  for (int i = 0; i < count; ++i) {
    Span *span = span_of(search, all[i]);
    before[i] = span->opt;
    if (is_free(search, all[i]) && all[i]->role == AXIS_BATCH && span->opt == 1 && span->max >= PROBE)
      bindings_set(search->bindings, size_as_symbol(all[i]->size), span->opt = PROBE);
  }
  if (is_better(usual, failures_at(search, NULL, 0))) pass_checks(search);
  for (int i = 0; i < count; ++i) {
    Span *span = span_of(search, all[i]);
    if (span->opt == before[i]) continue;
    span->opt = span->opt == PROBE && span->min <= 1 ? 1 : before[i];
    bindings_set(search->bindings, size_as_symbol(all[i]->size), span->opt);
  }
}

// Where the model takes only a band of extents, the one that it was made for is more likely within than at an end.
static void centre(const Search *search, Dimension *dimension) {
  enum { MULTIPLE = 16 };
  Extents *extents = &dimension->extents[search->profile];
  Span *span = &extents->span;
  if (!extents->bounds[0].reason || !extents->bounds[1].reason || span->opt != span->max || span->max > 4 * span->min)
    return;
  span->opt = max_i64((span->min + span->max) / 2 / MULTIPLE * MULTIPLE, span->min);
  bindings_set(search->bindings, size_as_symbol(dimension->size), span->opt);
}

bool fit_tuned_shapes(Entrances *entrances, const Module *module) {
  Arena *arena = arena_open();
  Search search = {.entrances = entrances, .module = module, .bindings = bindings_create(arena)};
  for_each_node (node, module->graph)
    if (node->op == OP_CHECK || node->op == OP_IF) vec_push(arena, &search.nodes, node);
  int64_t *before = arena_new(arena, int64_t, entrances->dimensions.count);
  bool changed = false;
  for (; search.profile < entrances->profile_count; ++search.profile) {
    signature_bind_point(&module->signature, search.profile, POINT_OPT, search.bindings);
    for (int i = 0; i < entrances->dimensions.count; ++i) {
      Dimension *dimension = entrances->dimensions.items[i];
      before[i] = span_of(&search, dimension)->opt;
      if (!is_free(&search, dimension)) continue;
      centre(&search, dimension);
      if (dimension->role == AXIS_LENGTH) lengthen(&search, dimension);
    }
    find_batches(arena, &search);
    pass_checks(&search);
    for (int i = 0; i < entrances->dimensions.count; ++i)
      changed |= span_of(&search, entrances->dimensions.items[i])->opt != before[i];
  }
  arena_close(arena);
  return changed;
}
