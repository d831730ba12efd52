// Drops an attention's mask if it is all zeros, and turns the part of it that hides later keys into the causal flag.
#include <math.h>

#include "eval/eval.h"
#include "ir/attention.h"
#include "ir/ramp.h"
#include "passes/pass.h"

enum { MOST_ELEMENTS = 1 << 24, MOST_DEPTH = 4 };

// A mask, as a causal rule and the rest of it.
typedef struct Split {
  bool found, causal;
  Size offset;
  Value *rest; // NULL if nothing is left
} Split;

// The map that the value is, or is one view of; or NULL.
static const Node *map_beneath(const Value *value) {
  const Node *node = value_is(value, OP_VIEW) ? operand(value, 0)->node : value->node;
  return node->op == OP_MAP ? node : NULL;
}

// That map's input, seen as the value sees its result.
static Value *input_seen(Graph *g, Value *value, int index) {
  Value *input = map_beneath(value)->inputs[index];
  return value_is(value, OP_VIEW) ? op_view(g, input, &value->shape, &value->node->as.view) : input;
}

// ---- Constants ----

typedef enum Entry { ENTRY_SHOWS, ENTRY_HIDES, ENTRY_OUTWEIGHS, ENTRY_OTHER } Entry;

// A finite number this low hides a key from any query that sees another.
static Entry entry_of_number(double number) {
  return number == 0           ? ENTRY_SHOWS
         : number == -INFINITY ? ENTRY_HIDES
         : number <= -1e12     ? ENTRY_OUTWEIGHS
                               : ENTRY_OTHER;
}

static Entry entry_at(const HostTensor *tensor, int64_t index, bool shown) {
  if (tensor->type != DTYPE_BOOL) return entry_of_number(((const float *)tensor->data)[index]);
  return ((const uint8_t *)tensor->data)[index] == shown ? ENTRY_SHOWS : ENTRY_HIDES;
}

static Split split_tensor(const HostTensor *tensor, const Shape *shape, bool shown, bool alone) {
  const int64_t count = host_tensor_count(tensor), rows = tensor->dims[2], columns = tensor->dims[3];
  int64_t seen = 0;
  while (seen < count && entry_at(tensor, seen, shown) == ENTRY_SHOWS) ++seen;
  if (seen == count) return (Split){.found = tensor->type != DTYPE_BOOL};
  if (!seen || seen >= columns || !size_is(shape->dims[2], rows) || !size_is(shape->dims[3], columns))
    return (Split){0};
  for (int64_t i = 0; i < count; ++i) {
    const Entry entry = entry_at(tensor, i, shown);
    const bool hides = entry == ENTRY_HIDES || (entry == ENTRY_OUTWEIGHS && alone);
    if (i % columns < i / columns % rows + seen ? entry != ENTRY_SHOWS : !hides) return (Split){0};
  }
  return (Split){true, true, size_of(seen - 1), NULL};
}

// For a float32 mask, or for a condition that is `shown` where a key is seen. `alone` if no other mask is added.
static Split split_constant(Graph *g, Value *value, bool shown, bool alone) {
  Value *core = first_along(g, value, repeated_axes(value));
  if (!shape_is_constant(&core->shape) || size_is(shape_count(&core->shape), 0)) return (Split){0};
  Arena *arena = arena_open();
  HostTensor tensor;
  Split split = {0};
  if (eval_constant(arena, core, MOST_ELEMENTS, &tensor)) split = split_tensor(&tensor, &value->shape, shown, alone);
  arena_close(arena);
  return split;
}

// ---- Expressions ----

// key <= query + offset, from a comparison of ramps.
static Split split_comparison(Graph *g, Value *condition, bool shown) {
  Strided margin; // not negative where the key is seen
  if (!ramp_difference(input_seen(g, condition, !shown), input_seen(g, condition, shown), &margin)) return (Split){0};
  static const int64_t wanted[] = {0, 0, 1, -1};
  for (int axis = 0; axis < 4; ++axis)
    if (!size_is(condition->shape.dims[axis], 1) && !size_is(margin.strides[axis], wanted[axis])) return (Split){0};
  const bool strict = node_is_map(map_beneath(condition), SCALAR_LT) == shown;
  return (Split){true, true, size_plus(margin.offset, -strict), NULL};
}

// The rest is a condition too, with the same meaning of `shown`.
static Split split_condition(Graph *g, Value *condition, bool shown, int depth) {
  const Node *map = depth < MOST_DEPTH ? map_beneath(condition) : NULL;
  if (!map) return split_constant(g, condition, shown, true);
  if (node_is_map(map, SCALAR_LE) || node_is_map(map, SCALAR_LT)) return split_comparison(g, condition, shown);
  if (node_is_map(map, SCALAR_XOR) && value_is_uniform(map->inputs[1], 1)) {
    Split split = split_condition(g, input_seen(g, condition, 0), !shown, depth + 1);
    if (split.rest) split.rest = op_binary_number(g, SCALAR_XOR, split.rest, 1);
    return split;
  }
  for (int side = 0; side < 2 && node_is_map(map, shown ? SCALAR_AND : SCALAR_OR); ++side) {
    Split split = split_condition(g, input_seen(g, condition, side), shown, depth + 1);
    if (!split.found) continue;
    Value *other = input_seen(g, condition, !side);
    split.rest = split.rest ? op_binary(g, map->as.scalar, split.rest, other) : other;
    return split;
  }
  return (Split){0};
}

// A finite fill gives a query whose keys are all hidden the mean of every value, later ones included. So it is causal
// only if each query is sure to see a key.
static Split split_select(Graph *g, Value *mask, int fill_side, bool alone) {
  double fill;
  if (!uniform_number(map_beneath(mask)->inputs[fill_side], &fill)) return (Split){0};
  const Entry entry = entry_of_number(fill);
  if (entry != ENTRY_HIDES && entry != ENTRY_OUTWEIGHS) return (Split){0};
  Split split = split_condition(g, input_seen(g, mask, 0), fill_side == 2, 0);
  if (!split.found) return split;
  Value *inputs[] = {split.rest, input_seen(g, mask, 1), input_seen(g, mask, 2)}, *kept = inputs[3 - fill_side];
  split.rest = split.rest ? op_map(g, SCALAR_SELECT, inputs) : value_is_uniform(kept, 0) ? NULL : kept;
  const bool sees_a_key = alone && !split.rest && size_proves_le(size_of(0), split.offset);
  return entry == ENTRY_HIDES || sees_a_key ? split : (Split){0};
}

static Split split_mask(Graph *g, Value *mask, int depth) {
  const Node *map = depth < MOST_DEPTH ? map_beneath(mask) : NULL;
  for (int side = 0; map && side < 2; ++side) {
    Split split = {0};
    if (node_is_map(map, SCALAR_SELECT)) split = split_select(g, mask, side + 1, !depth);
    if (node_is_map(map, SCALAR_ADD) && (split = split_mask(g, input_seen(g, mask, side), depth + 1)).found) {
      Value *other = input_seen(g, mask, !side);
      split.rest = split.rest ? op_add(g, split.rest, other) : other;
    }
    if (split.found) return split;
  }
  return split_constant(g, mask, true, !depth);
}

void simplify_masks(Pass *pass, Graph *graph) {
  Table splits = {.arena = pass->scratch}; // layers share their masks
  for_each_node (node, graph) {
    if (node->op != OP_ATTENTION || node->as.attention.extras != 1u << ATTENTION_MASK ||
        node->outputs[0]->type != DTYPE_F32)
      continue;
    Graph *g = rewrite_at(node);
    Split *split = table_get_pointer(&splits, node->inputs[3]);
    if (!split) {
      split = arena_new(pass->scratch, Split, 1);
      pass->module->origin = beneath_views(node->inputs[3])->node->origin;
      *split = split_mask(g, node->inputs[3], 0);
      pass->module->origin = node->origin;
      table_put_pointer(&splits, node->inputs[3], split);
    }
    AttentionAttributes attention = node->as.attention;
    if (!split->found || (split->causal && attention.causal)) continue;
    if (split->causal) attention.causal = true, attention.causal_offset = split->offset;
    // The old node is left for the removal of dead nodes, so that no mask in the table goes with it.
    value_replace(node->outputs[0],
                  op_attention(g, node->inputs[0], node->inputs[1], node->inputs[2], split->rest, attention));
  }
}
