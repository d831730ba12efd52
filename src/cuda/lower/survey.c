// What is decided before scheduling: which values are computed once and kept, the layouts that their readers want, and
// the places that they could be computed straight into.
#include <math.h>

#include "cuda/lower/lowering.h"

enum {
  MOST_INLINED_COST = 200,
  MOST_INLINED_LOADS = 16,
  MOST_INLINED_PARTS = 8,
  CHEAP_COST = 2,        // worth repeating to save a trip through memory
  CHEAP_INDEX_COST = 32, // the same, when nothing is loaded at all
  CHEAP_WORK = 1 << 22   // operations that take less time than a launch
};

static bool is_computed(const Value *value) { return value->node->op > OP_CONSTANT; }

// True if the value has as many elements as what it views.
static bool views_whole(Value *value) {
  return size_same(shape_count(&value->shape), shape_count(&beneath_views(value)->shape));
}

// ---- Demands and destinations ----

static void note_demand(Lowering *l, Value *value, const Demand *demand) {
  ValueState *slot = slot_of(l, beneath_views(value));
  Layout layout;
  if (value_is_weight(value) || !layout_for_demand(l, value, demand, &layout)) return;
  slot->kept = true;
  if (slot->demanded || !(demand->type || demand->vector_rows)) return;
  slot->demanded = value;
  slot->demand = *demand;
  slot->wish = layout;
}

static void note_demands(Lowering *l, Node *node) {
  const Group *group = l->owners[node->id];
  if (group && node == group->nodes.items[0]) {
    vec_each (input, &group->inputs) note_demand(l, input->value, &input->demand);
  }
  if (!node->bodies[0]) return;
  for (int i = node->op == OP_IF ? 1 : node->as.loop.carried; i < node->input_count; ++i)
    note_demand(l, node->inputs[i], &(Demand){0});
}

static void note_destination(Lowering *l, const Destination *to) {
  Value *source = beneath_views(to->value);
  ValueState *slot = slot_of(l, source);
  Placement at;
  // A view's extents may be bound only after what it views is computed.
  if (slot->destination || !is_computed(source) || (source != to->value && shape_is_late(&to->value->shape))) return;
  if (to->at.type != source->type && source->type != DTYPE_F32) return;
  if (!placement_beneath_views(l->backend, to->value, &to->at, &at)) return;
  slot->destination = to;
  slot->kept = true;
}

// ---- What is computed on the spot ----

static double typical_count(Lowering *l, const Value *value) {
  return fmax((double)backend_typical(l->backend, shape_count(&value->shape)), 1);
}

static bool is_first_use_by_node(const Use *use) {
  for (int i = 0; i < use->index && use->node->op == OP_MAP; ++i)
    if (use->node->inputs[i] == use->node->inputs[use->index]) return false;
  return true;
}

// Products take infinity.
double survey_evaluations(Lowering *l, const Value *value) {
  double total = 0;
  for_each_use (use, value) {
    const Node *user = use->node;
    if (l->owners[user->id] || !user->output_count || node_is_opaque(user)) {
      total += 1;
      continue;
    }
    const double ratio = typical_count(l, user->outputs[0]) / typical_count(l, value);
    double taps = 1;
    switch (user->op) {
    case OP_VIEW: total += ratio * survey_evaluations(l, user->outputs[0]); break;
    case OP_GATHER: total += ratio; break;
    case OP_WINDOW:
      for (int i = 0; i < user->as.pool.window.rank; ++i) taps *= (double)user->as.pool.window.taps[i];
      total += ratio * taps;
      break;
    case OP_CONV:
    case OP_MATMUL:
    case OP_SUPPRESS: total = INFINITY; break;
    default: total += is_first_use_by_node(use);
    }
  }
  return total;
}

static int cost_of(const Node *node) {
  if (node->op != OP_MAP) return node->op == OP_VIEW ? 0 : node->op == OP_GATHER ? 4 : 1;
  const ScalarOp op = node->as.scalar;
  if (op >= SCALAR_SQRT && op <= SCALAR_GELU) return 8;
  return op == SCALAR_POW || op == SCALAR_REM ? 16 : op == SCALAR_DIV ? 4 : 1;
}

// True for one axis of a resize, if the next does not enlarge it much: doing both at once is quicker than memory.
static bool is_resampled_again(const Value *value, const ValueState *slot, double times) {
  enum { MOST_TIMES = 8, MOST_COST = 16, MOST_LOADS = 6 };
  for_each_use (use, value) {
    if (use->node->op != OP_GATHER || use->index) return false;
  }
  return times <= MOST_TIMES && slot->cost <= MOST_COST && slot->loads <= MOST_LOADS;
}

static bool is_worth_keeping(Lowering *l, const Value *value, const ValueState *slot) {
  enum { TOLERATED_GROWTH = 64 }; // past the tuned shapes, since a range may have no end
  if (slot->cost > MOST_INLINED_COST || slot->loads > MOST_INLINED_LOADS) return true;
  const double times = survey_evaluations(l, value);
  if (times < 1.1 || is_resampled_again(value, slot, times)) return false;
  if (!slot->loads) return slot->cost > CHEAP_INDEX_COST;
  // What is read through a broadcast cannot join its reader's kernel, and would need one of its own.
  const Size count = shape_count(&value->shape);
  const double elements =
      fmin((double)size_upper_bound(count), TOLERATED_GROWTH * (double)backend_typical(l->backend, count));
  const double work = times * slot->cost * elements;
  if (times >= 8 && work <= CHEAP_WORK && slot->cost <= CHEAP_INDEX_COST) return false;
  return isinf(times) || slot->loads > 1 || slot->cost > CHEAP_COST;
}

static bool is_worth_assembling(Lowering *l, const Node *concat, const ValueState *slot) {
  if (concat->input_count > MOST_INLINED_PARTS || slot->loads > 2 * MOST_INLINED_LOADS) return true;
  if (shape_is_late(&concat->outputs[0]->shape)) return false;
  for (int i = 0; i < concat->input_count; ++i) {
    Value *part = concat->inputs[i], *source = beneath_views(part);
    const ValueState *own = slot_of(l, source);
    const bool has_own_kernel = l->owners[source->node->id] || own->assembled || op_is_contraction(source->node->op);
    if (has_own_kernel && views_whole(part)) return true;
  }
  return false;
}

static void weigh(Lowering *l, Node *node) {
  // What is in memory already is loaded from there, and no kernel makes it.
  if (node->op == OP_MAP && placement_of(l, node->outputs[0])) {
    *slot_of(l, node->outputs[0]) = (ValueState){.loads = 1};
    return;
  }
  const Op op = node->op;
  const bool inlines = op >= OP_SIZES && (op <= OP_MAP || op == OP_GATHER) && !l->owners[node->id];
  for (int i = 0; i < node->output_count && !inlines; ++i)
    slot_of(l, node->outputs[i])->kept = op != OP_CONSTANT || !value_uniform_element(node->outputs[i]);
  if (!inlines || !node->outputs[0]->use_count) return;
  ValueState *slot = slot_of(l, node->outputs[0]);
  slot->cost = cost_of(node);
  for (int i = 0; i < node->input_count; ++i) {
    const ValueState *input = slot_of(l, node->inputs[i]);
    if (!is_first_use_by_node(&node->uses[i])) continue;
    slot->cost += input->kept ? 0 : input->cost;
    slot->loads += input->kept ? 1 : input->loads;
  }
  // A weight is packed when the engine is built, or else computed by each kernel that reads it.
  if (value_is_weight(node->outputs[0])) return;
  if (op == OP_CONCAT) slot->assembled = is_worth_assembling(l, node, slot);
  if (op != OP_VIEW) slot->kept |= slot->assembled || is_worth_keeping(l, node->outputs[0], slot);
}

// ---- Concatenations ----

// If the parts already lie side by side in a later concatenation, this one is that stretch of it.
static bool lies_within_later(Lowering *l, Node *concat) {
  const ValueState *first = slot_of(l, beneath_views(concat->inputs[0]));
  ValueState *slot = slot_of(l, concat->outputs[0]);
  if (slot->whole || slot->destination || !first->whole || first->whole->node->as.axis != concat->as.axis) return false;
  Size start = first->start;
  for (int i = 0; i < concat->input_count; ++i) {
    const ValueState *part = slot_of(l, beneath_views(concat->inputs[i]));
    if (part->whole != first->whole || part->part != concat->inputs[i] || !size_same(part->start, start)) return false;
    start = size_add(start, concat->inputs[i]->shape.dims[concat->as.axis]);
  }
  slot->whole = first->whole;
  slot->part = concat->outputs[0];
  slot->start = first->start;
  return true;
}

static void offer_places(Lowering *l, Node *concat) {
  if (shape_is_late(&concat->outputs[0]->shape) || lies_within_later(l, concat)) return;
  Size start = size_of(0);
  for (int i = 0; i < concat->input_count; ++i) {
    ValueState *slot = slot_of(l, beneath_views(concat->inputs[i]));
    if (!slot->whole && views_whole(concat->inputs[i])) {
      slot->whole = concat->outputs[0];
      slot->part = concat->inputs[i];
      slot->start = start;
      // Its other readers can load it from there, and need not compute it too.
      slot->kept |= value_is(concat->inputs[i], OP_MAP) && concat->inputs[i]->use_count > 1 && slot->cost;
    }
    start = size_add(start, concat->inputs[i]->shape.dims[concat->as.axis]);
  }
}

// A half-precision input of the engine is also the float32 value that it is widened to, as the graph would store that.
static void read_in_place(Lowering *l, const Node *node) {
  if (!node_is_map(node, SCALAR_CAST)) return;
  const Value *input = node->inputs[0];
  if (!value_is(input, OP_INPUT) || l->owners[node->id] || l->graph->parent ||
      (input->type != DTYPE_F16 && input->type != DTYPE_BF16) || node->outputs[0]->type != DTYPE_F32)
    return;
  node->outputs[0]->storage = input->type;
  placement_record(l, node->outputs[0], placement_of(l, input));
}

void survey_graph(Lowering *l, const Destinations *destinations) {
  for_each_node (node, l->graph) read_in_place(l, node);
  for_each_node (node, l->graph) note_demands(l, node);
  vec_each (to, &destinations->list) note_destination(l, to);
  for_each_node (node, l->graph) weigh(l, node);
  for_each_node_backwards (node, l->graph) {
    if (node->op == OP_CONCAT && slot_of(l, node->outputs[0])->assembled) offer_places(l, node);
  }
}
