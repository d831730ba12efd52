// Finds the band of diagonals outside which an attention's mask hides every key, makes that the node's causal limit and
// window, and simplifies the mask to what it says within the band. A mask of zeros goes altogether.
#include <math.h>

#include "eval/eval.h"
#include "ir/sizes/ramp.h"
#include "passes/recover/mask_terms.h"

enum { MOST_ELEMENTS = 1 << 24, MOST_DEPTH = 6 };

// The places where first <= key - query <= last. All zeros is every place.
typedef struct Band {
  bool has_first, has_last;
  Size first, last;
} Band;

static const Band EVERYWHERE = {0};

static Band intersect(Band a, Band b) {
  if (b.has_first) a.first = a.has_first ? size_max(a.first, b.first) : b.first;
  if (b.has_last) a.last = a.has_last ? size_min(a.last, b.last) : b.last;
  return (Band){a.has_first || b.has_first, a.has_last || b.has_last, a.first, a.last};
}

// Drops a limit of the band if it is too far out to hide any key.
static Band trim(Band band, const Shape *scores) {
  if (band.has_first && size_proves_le(band.first, size_sub(size_of(1), scores->dims[2])))
    band.has_first = false, band.first = size_of(0);
  if (band.has_last && size_proves_le(size_plus(scores->dims[3], -1), band.last))
    band.has_last = false, band.last = size_of(0);
  return band;
}

static bool contains(Band outer, Band inner) {
  return (!outer.has_first || (inner.has_first && size_proves_le(outer.first, inner.first))) &&
         (!outer.has_last || (inner.has_last && size_proves_le(inner.last, outer.last)));
}

static bool gives_each_query_a_key(Band band, const Shape *scores) {
  return (!band.has_last || size_proves_le(size_of(0), band.last)) &&
         (!band.has_first || size_proves_le(size_add(band.first, scores->dims[2]), scores->dims[3])) &&
         (!band.has_first || !band.has_last || size_proves_le(band.first, band.last));
}

// ---- Comparisons of positions ----

static bool slopes_by(const Strided *ramp, const Shape *shape, int64_t per_key) {
  const int64_t wanted[] = {0, 0, -per_key, per_key};
  for (int axis = 0; axis < 4; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_is(ramp->strides[axis], wanted[axis])) return false;
  return true;
}

// Where low * low_sign + gap <= high, for ramps.
static bool band_of_order(Value *low, int64_t gap, Value *high, int64_t low_sign, Band *band) {
  Strided lower, margin;
  if (!value_as_ramp(low, &lower) || !value_as_ramp(high, &margin)) return false;
  margin.offset = size_plus(size_sub(margin.offset, size_times(lower.offset, low_sign)), -gap);
  for (int axis = 0; axis < 4; ++axis)
    margin.strides[axis] = size_sub(margin.strides[axis], size_times(lower.strides[axis], low_sign));
  const bool falls = slopes_by(&margin, &low->shape, -1);
  *band = falls ? (Band){.has_last = true, .last = margin.offset}
                : (Band){.has_first = true, .first = size_times(margin.offset, -1)};
  return falls || slopes_by(&margin, &low->shape, 1);
}

// True if the condition has that truth in a band, and nowhere else.
static bool band_of_comparison(Graph *g, Value *condition, bool truth, Band *band) {
  const Node *map = map_beneath(condition);
  if (!map || !(node_is_map(map, SCALAR_LE) || node_is_map(map, SCALAR_LT))) return false;
  Value *low = input_seen(g, condition, !truth), *high = input_seen(g, condition, truth);
  const int64_t gap = node_is_map(map, SCALAR_LT) == truth;
  if (!map_beneath(low) || !node_is_map(map_beneath(low), SCALAR_ABS)) return band_of_order(low, gap, high, 1, band);
  Band other;
  low = input_seen(g, low, 0);
  if (!band_of_order(low, gap, high, 1, band) || !band_of_order(low, gap, high, -1, &other)) return false;
  *band = intersect(*band, other);
  return true;
}

// ---- Constants ----

// A constant mask, row by row.
typedef struct Rows {
  HostTensor tensor;
  int64_t count, queries, keys;
} Rows;

static bool evaluate(Arena *arena, Graph *g, Value *value, Rows *rows) {
  Value *core = without_repeats(g, value);
  if (!shape_is_constant(&core->shape) || size_is(shape_count(&core->shape), 0) ||
      !eval_constant(arena, core, MOST_ELEMENTS, &rows->tensor))
    return false;
  rows->queries = rows->tensor.dims[2];
  rows->keys = rows->tensor.dims[3];
  rows->count = host_tensor_count(&rows->tensor) / rows->keys;
  return true;
}

static double entry(const Rows *rows, int64_t row, int64_t key) {
  const int64_t index = row * rows->keys + key;
  return rows->tensor.type == DTYPE_BOOL ? (double)((const uint8_t *)rows->tensor.data)[index]
                                         : ((const float *)rows->tensor.data)[index];
}

static bool has_every_place(const Rows *rows, const Value *value) {
  return size_is(value->shape.dims[2], rows->queries) && size_is(value->shape.dims[3], rows->keys);
}

// The band that holds all the entries outside [lowest, highest], if it holds no others.
static Band band_of_constant(Graph *g, Value *value, double lowest, double highest) {
  Arena *arena = arena_open();
  Rows rows;
  int64_t first = INT32_MAX, last = -INT32_MAX, shown = 0, within = 0;
  const int64_t count = evaluate(arena, g, value, &rows) && has_every_place(&rows, value) ? rows.count : 0;
  for (int64_t row = 0; row < count; ++row)
    for (int64_t key = 0, query = row % rows.queries; key < rows.keys; ++key) {
      if (entry(&rows, row, key) >= lowest && entry(&rows, row, key) <= highest) continue;
      first = min_i64(first, key - query), last = max_i64(last, key - query), ++shown;
    }
  for (int64_t row = 0; row < count; ++row)
    within += max_i64(min_i64(row % rows.queries + last + 1, rows.keys) - max_i64(row % rows.queries + first, 0), 0);
  arena_close(arena);
  return shown && shown == within ? (Band){true, true, size_of(first), size_of(last)} : EVERYWHERE;
}

static Value *number_like(Graph *g, const Value *value, double number) {
  return op_broadcast(g, op_number(g, value->type, number), &value->shape);
}

// One number, if the constant is that throughout the band. Otherwise a mask loses what it has outside the band.
static Value *constant_within(Graph *g, Value *value, Band band) {
  Arena *arena = arena_open();
  Rows rows = {0};
  bool uniform = evaluate(arena, g, value, &rows), any = false, cleared = false;
  if (!has_every_place(&rows, value) || !size_is_constant(band.first) || !size_is_constant(band.last))
    band = EVERYWHERE;
  float *kept = arena_new(arena, float, value->type == DTYPE_F32 ? rows.count * rows.keys : 0);
  double number = 0;
  for (int64_t row = 0; row < rows.count; ++row)
    for (int64_t key = 0, query = row % rows.queries; key < rows.keys; ++key) {
      const double x = entry(&rows, row, key);
      if ((band.has_first && key - query < band.first.constant) ||
          (band.has_last && key - query > band.last.constant)) {
        cleared |= x <= OUTWEIGHING;
        continue;
      }
      if (value->type == DTYPE_F32) kept[row * rows.keys + key] = (float)x;
      uniform &= !any || x == number;
      number = x, any = true;
    }
  if (uniform && any) {
    value = number_like(g, value, number);
  } else if (cleared) {
    const Shape shape = shape_of_ints(4, rows.tensor.dims);
    const float *data = arena_copy(g->module->arena, kept, host_tensor_bytes(&rows.tensor));
    value = op_broadcast(g, op_constant(g, DTYPE_F32, &shape, data), &value->shape);
  }
  arena_close(arena);
  return value;
}

// ---- Finding the band ----

// A band outside which the condition never has that truth.
static Band band_where(Graph *g, Value *condition, bool truth, int depth) {
  Choice choice;
  Band band = EVERYWHERE;
  if (depth == MOST_DEPTH || !value_as_choice(g, condition, &choice) || choice.yes == choice.no) return band;
  condition = choice.condition;
  truth = truth == (choice.yes != 0);
  if (band_of_comparison(g, condition, truth, &band)) return band;
  const Node *map = map_beneath(condition);
  if (!map || !node_is_map(map, truth ? SCALAR_AND : SCALAR_OR)) return band_of_constant(g, condition, !truth, !truth);
  return intersect(band_where(g, input_seen(g, condition, 0), truth, depth + 1),
                   band_where(g, input_seen(g, condition, 1), truth, depth + 1));
}

// A band outside which the mask is at most `limit`.
static Band band_of_mask(Graph *g, Value *mask, double limit, int depth) {
  Choice choice;
  if (depth == MOST_DEPTH) return EVERYWHERE;
  if (value_as_choice(g, mask, &choice))
    return (choice.yes <= limit) == (choice.no <= limit) ? EVERYWHERE
                                                         : band_where(g, choice.condition, choice.no <= limit, 0);
  const Node *map = map_beneath(mask);
  if (map && node_is_map(map, SCALAR_ADD))
    return intersect(band_of_mask(g, input_seen(g, mask, 0), limit, depth + 1),
                     band_of_mask(g, input_seen(g, mask, 1), limit, depth + 1));
  double fill;
  for (int side = 1; map && node_is_map(map, SCALAR_SELECT) && side <= 2; ++side)
    if (uniform_number(map->inputs[side], &fill) && fill <= limit)
      return intersect(band_where(g, input_seen(g, mask, 0), side == 2, 0),
                       band_of_mask(g, input_seen(g, mask, 3 - side), limit, depth + 1));
  return band_of_constant(g, mask, -INFINITY, limit);
}

// ---- What is left within it ----

static Value *within(Graph *g, Value *value, Band band, int depth);

static Value *choice_within(Graph *g, Value *value, const Choice *choice, Band band, int depth) {
  Value *condition = within(g, choice->condition, band, depth + 1);
  double truth;
  if (uniform_number(condition, &truth)) return number_like(g, value, truth != 0 ? choice->yes : choice->no);
  if (value->type == DTYPE_BOOL && choice->yes != 0 && choice->no == 0) return condition;
  if (condition == choice->condition) return value;
  return op_select(g, condition, op_number(g, value->type, choice->yes), op_number(g, value->type, choice->no));
}

static Value *map_within(Graph *g, Value *value, Band band, int depth) {
  const Node *map = map_beneath(value);
  const ScalarOp op = map->as.scalar;
  Value *inputs[3] = {0};
  bool changed = false;
  for (int i = 0; i < map->input_count; ++i) {
    Value *seen = input_seen(g, value, i);
    inputs[i] = within(g, seen, band, depth + 1);
    changed |= inputs[i] != seen;
  }
  double number;
  if (op == SCALAR_SELECT && uniform_number(inputs[0], &number)) return inputs[number != 0 ? 1 : 2];
  for (int side = 0; op != SCALAR_SELECT && side < 2; ++side)
    if (value_is_uniform(inputs[side], op == SCALAR_AND)) return inputs[!side];
  return changed ? op_map(g, op, inputs) : value;
}

// A mask or a condition that equals this one within the band: the same value, if nothing is gained.
static Value *within(Graph *g, Value *value, Band band, int depth) {
  if (depth == 2 * MOST_DEPTH || value_uniform_element(value)) return value;
  Choice choice;
  if (value_as_choice(g, value, &choice) && choice.condition != value)
    return choice_within(g, value, &choice, band, depth);
  Band own;
  for (int truth = 0; truth < 2; ++truth)
    if (band_of_comparison(g, value, truth, &own) && contains(trim(own, &value->shape), band))
      return number_like(g, value, truth);
  const Node *map = map_beneath(value);
  const bool combines = map && (node_is_map(map, SCALAR_AND) || node_is_map(map, SCALAR_OR) ||
                                node_is_map(map, SCALAR_ADD) || node_is_map(map, SCALAR_SELECT));
  return combines ? map_within(g, value, band, depth) : constant_within(g, value, band);
}

// ---- The pass ----

typedef struct Masking {
  Value *mask, *kept;
  Band band;
} Masking;

// A finite fill gives a query whose keys are all hidden the mean of every value, those outside the band included. So it
// makes a band only if nothing hides the keys within, and each query has one.
static Masking simplify_masking(Graph *g, Masking given) {
  const Shape *scores = &given.mask->shape;
  const Band hard = trim(intersect(given.band, band_of_mask(g, given.mask, -INFINITY, 0)), scores);
  const Band soft = trim(intersect(hard, band_of_mask(g, given.mask, OUTWEIGHING, 0)), scores);
  Masking simpler = {within(g, given.mask, soft, 0), NULL, soft};
  if (!contains(soft, hard) && !(is_bias(simpler.mask) && gives_each_query_a_key(soft, scores)))
    simpler = (Masking){within(g, given.mask, hard, 0), NULL, hard};
  if (given.kept) simpler.kept = within(g, given.kept, simpler.band, 0);
  if (simpler.kept && value_is_uniform(simpler.kept, 1)) simpler.kept = NULL;
  if (!simpler.kept && value_is_uniform(simpler.mask, 0)) simpler.mask = NULL;
  return simpler;
}

// Layers share their masks.
static const Masking *simplified(Pass *pass, Table *known, Graph *g, Masking given) {
  const Band *band = &given.band;
  const Size key[] = {size_of(given.mask->id),
                      size_of(given.kept ? given.kept->id : -1),
                      size_of(band->has_first),
                      size_of(band->has_last),
                      band->first,
                      band->last};
  Masking *simpler = table_get(known, key, sizeof key);
  if (simpler) return simpler;
  const Origin origin = pass->module->origin;
  pass->module->origin = beneath_views(given.mask)->node->origin;
  simpler = arena_new(pass->scratch, Masking, 1);
  *simpler = simplify_masking(g, given);
  pass->module->origin = origin;
  table_put(known, key, sizeof key, simpler);
  return simpler;
}

void simplify_masks(Pass *pass, Graph *graph) {
  Table known = {.arena = pass->scratch};
  for_each_node (node, graph) {
    if (node->op != OP_ATTENTION || node->outputs[0]->type != DTYPE_F32) continue;
    AttentionOperands o = attention_operands(node, node->inputs);
    AttentionAttributes as = node->as.attention;
    if (!o.mask || o.lengths) continue;
    Graph *g = rewrite_at(node);
    const Band band = {as.windowed, as.causal, as.window_offset, as.causal_offset};
    const Masking *simpler = simplified(pass, &known, g, (Masking){o.mask, o.kept, band});
    if (simpler->mask == o.mask && simpler->kept == o.kept && contains(simpler->band, band)) continue;
    o.mask = simpler->mask, o.kept = simpler->kept;
    as.windowed = simpler->band.has_first, as.window_offset = simpler->band.first;
    as.causal = simpler->band.has_last, as.causal_offset = simpler->band.last;
    // The old node is left for the removal of dead nodes, so that no mask in the table goes with it.
    value_replace(node->outputs[0], op_attention_of(g, &o, as));
  }
}
