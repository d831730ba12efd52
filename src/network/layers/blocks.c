// Loops and conditionals, which are both called blocks here. A block has no list of its layers. Its boundary layers
// share a number, and a layer lies within it if it depends on one of its entries by a path that does not leave through
// one of its exits. Such layers become the subgraphs of a Loop or an If, and all others stay outside.
#include "network/emitter.h"

enum { LAST_VALUE, CONCATENATE, REVERSE }; // the kinds of loop output
enum { COUNT, WHILE };                     // the kinds of trip limit
enum { MAIN_GRAPH = -1 };

static int64_t block_of(const ferrule_layer *layer) { return part_integer(&layer->part, "block", 0); }
static bool is_kind(const ferrule_layer *layer, const char *name) { return !strcmp(layer->kind->name, name); }
static int64_t variety(const ferrule_layer *layer) { return part_integer(&layer->part, "variety", 0); }

// The tensor that limits a loop in that way or, with COUNT, a conditional's condition. NULL if there is none.
static ferrule_value *steering(LayerList members, int64_t kind) {
  vec_each (member, &members) {
    if ((*member)->kind->role == ROLE_STEERING && variety(*member) == kind) return (*member)->inputs.items[0];
  }
  return NULL;
}

// ---- In a sketch, a boundary layer gives a tensor of the right shape and of unknown values ----

static void sketch_result(const Emitter *e, DType type, const Shape *shape) {
  sketch_opaque(e->network->sketch, e->layer->outputs.items[0]->key, type, shape);
}

static void sketch_recurrence(Emitter *e) {
  const ferrule_value *first = e->layer->inputs.items[0];
  sketch_result(e, first->type, &first->shape);
}

static void sketch_iterator(Emitter *e) {
  const ferrule_value *whole = e->layer->inputs.items[0];
  const int dropped = axis_of(e, "axis", whole->shape.rank);
  Shape shape = {0};
  for (int axis = 0; axis < whole->shape.rank; ++axis)
    if (axis != dropped) shape_append(&shape, whole->shape.dims[axis]);
  sketch_result(e, whole->type, &shape);
}

static void sketch_loop_output(Emitter *e) {
  const ferrule_value *x = e->layer->inputs.items[0];
  if (variety(e->layer) == LAST_VALUE) {
    sketch_recurrence(e);
    return;
  }
  if (!has_operand(e, 1)) REFUSE("it needs its length, as input 1");
  int count = 0;
  const Size *length = sketch_elements(e->network->sketch, e->layer->inputs.items[1]->key, &count);
  const int added = axis_of(e, "axis", x->shape.rank + 1);
  Shape shape = {0};
  for (int axis = 0; axis <= x->shape.rank; ++axis)
    shape_append(&shape, axis != added     ? x->shape.dims[axis - (axis > added)]
                         : length && count ? *length
                                           : sketch_extent(e->network->sketch, NULL));
  sketch_result(e, x->type, &shape);
}

static void sketch_conditional_output(Emitter *e) {
  const ferrule_value *a = e->layer->inputs.items[0], *b = e->layer->inputs.items[1];
  if (a->shape.rank != b->shape.rank || a->type != b->type) REFUSE("its two inputs differ in type or in rank");
  Shape shape = a->shape;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (!size_same(shape.dims[axis], b->shape.dims[axis])) shape.dims[axis] = sketch_extent(e->network->sketch, NULL);
  sketch_result(e, a->type, &shape);
}

static void emit_nothing(Emitter *e) { (void)e; }
static void emit_conditional_input(Emitter *e) { set_result(e, 0, operand_at(e, 0).name); }

// ---- Which block a layer lies in ----

static bool lies_within(const ferrule_layer *layer, int64_t block) {
  vec_each (own, &layer->blocks) {
    if (*own == block) return true;
  }
  return false;
}

void find_blocks(Emitter *e, LayerList roots) {
  const LayerList order = layers_in_order(e->arena, e->network, roots, false);
  vec_each (item, &order) {
    ferrule_layer *layer = *item;
    layer->blocks.count = layer->blocks.capacity = 0;
    if (layer->kind->role == ROLE_ENTRY) vec_push(e->arena, &layer->blocks, block_of(layer));
    const Values needs = layer_needs(e->arena, layer);
    vec_each (need, &needs) {
      if (!(*need)->producer) continue;
      vec_each (block, &(*need)->producer->blocks) {
        if (!lies_within(layer, *block) && !(layer->kind->role == ROLE_EXIT && *block == block_of(layer)))
          vec_push(e->arena, &layer->blocks, *block);
      }
    }
    if (layer->kind->role == ROLE_EXIT) table_put(&e->exits, &(int64_t){block_of(layer)}, sizeof(int64_t), layer);
  }
}

static int depth_of(const Emitter *e, int64_t block, int above) {
  const ferrule_layer *exit = table_get(&e->exits, &block, sizeof block);
  if (!exit) REFUSE("a tensor from within a loop or a conditional is read outside it");
  if (above > MOST_NESTING) REFUSE("loops and conditionals lie within each other, or nest too deep");
  int depth = 0;
  vec_each (outer, &exit->blocks) depth = (int)max_i64(depth, 1 + depth_of(e, *outer, above + 1));
  return depth;
}

static int64_t innermost_block(const Emitter *e, const ferrule_layer *layer) {
  int64_t best = MAIN_GRAPH;
  vec_each (block, &layer->blocks) {
    if (depth_of(e, *block, 0) > (best == MAIN_GRAPH ? -1 : depth_of(e, best, 0))) best = *block;
  }
  return best;
}

// ---- Subgraphs ----

typedef struct Body {
  Nodes nodes, *outer;
  Vec(OnnxValue) inputs, outputs;
} Body;

static void open_body(Emitter *e, Body *body, const char *label) {
  *body = (Body){.outer = e->nodes};
  e->nodes = &body->nodes;
  begin_nodes(e, label);
}

static Name body_input(Emitter *e, Body *body, Name name) {
  vec_push(e->arena, &body->inputs, (OnnxValue){.name = name, .type.rank = -1});
  return name;
}

// A subgraph's result must be made within it.
static void body_output(Emitter *e, Body *body, Name name) {
  const Name own = NODE(e, "Identity", name);
  vec_push(e->arena, &body->outputs, (OnnxValue){.name = own, .type.rank = -1});
}

static OnnxAttribute close_body(Emitter *e, const Body *body, const char *name) {
  const OnnxGraph graph = {.nodes = body->nodes.items,
                           .inputs = body->inputs.items,
                           .outputs = body->outputs.items,
                           .node_count = body->nodes.count,
                           .input_count = body->inputs.count,
                           .output_count = body->outputs.count};
  e->nodes = body->outer;
  return (OnnxAttribute){name, .type = ATTRIBUTE_GRAPH, .graph = arena_copy(e->arena, &graph, sizeof graph)};
}

// Writes what those values need within the block, and goes on under `label`.
static void emit_values(Emitter *e, Values values, LayerList more, int64_t block, const char *label) {
  vec_each (value, &values) {
    if ((*value)->producer) vec_push(e->arena, &more, (*value)->producer);
  }
  emit_layers(e, more, block);
  begin_nodes(e, label);
}

static Name output_number(Emitter *e, Name node, int index) { return index ? another_output(e, node) : node; }

// ---- Conditionals ----

static OnnxAttribute branch(Emitter *e, LayerList exits, int side) {
  const char *label = layer_name(exits.items[0]);
  Body body;
  Values results = {0};
  open_body(e, &body, label);
  vec_each (exit, &exits) vec_push(e->arena, &results, (*exit)->inputs.items[side]);
  emit_values(e, results, (LayerList){0}, block_of(exits.items[0]), label);
  vec_each (result, &results) body_output(e, &body, (*result)->symbol);
  return close_body(e, &body, side ? "else_branch" : "then_branch");
}

static void emit_conditional(Emitter *e, LayerList members, LayerList exits) {
  const ferrule_value *condition = steering(members, COUNT);
  if (!condition) REFUSE("its conditional has no condition");
  const OnnxAttribute when_true = branch(e, exits, 0), when_false = branch(e, exits, 1);
  begin_nodes(e, layer_name(exits.items[0]));
  const Name node = with_attribute(e, with_attribute(e, NODE(e, "If", condition->symbol), when_true), when_false);
  for (int i = 0; i < exits.count; ++i) {
    const Name result = output_number(e, node, i);
    e->layer = exits.items[i];
    set_result(e, 0, NODE(e, "Identity", result));
  }
  end_nodes(e);
}

// ---- Loops ----

typedef struct Loop {
  int64_t block;
  const char *label;
  LayerList recurrences, iterators;
  ferrule_value *count, *condition; // either may be NULL
} Loop;

// Gives the entries the values of one iteration. A condition is worked out an iteration ahead, which may be past the
// end of what is iterated over.
static void enter_iteration(Emitter *e, const Loop *loop, Name iteration, const Name *carried, bool is_ahead) {
  for (int i = 0; i < loop->recurrences.count; ++i) {
    e->layer = loop->recurrences.items[i];
    set_result(e, 0, NODE(e, "Identity", carried[i]));
  }
  vec_each (iterator, &loop->iterators) {
    e->layer = *iterator;
    const Operand whole = operand_at(e, 0);
    const int axis = axis_of(e, "axis", whole.rank);
    const Name length = extent_at(e, whole.name, axis), last = NODE(e, "Sub", length, constant_integer(e, 1));
    Name index = is_ahead ? NODE(e, "Min", iteration, last) : iteration;
    if (integer_of(e, "reverse")) index = NODE(e, "Sub", last, index);
    set_result(e, 0, with_int(e, NODE(e, "Gather", whole.name, index), "axis", axis));
  }
}

static Name condition_at(Emitter *e, const Loop *loop, Name iteration, const Name *carried) {
  enter_iteration(e, loop, iteration, carried, true);
  emit_values(e, (Values){(ferrule_value **)&loop->condition, 1, 1}, (LayerList){0}, loop->block, loop->label);
  return loop->condition->symbol;
}

static Name *recurrence_inputs(Emitter *e, const Loop *loop, int index) {
  Name *names = arena_new(e->arena, Name, loop->recurrences.count);
  for (int i = 0; i < loop->recurrences.count; ++i) {
    const ferrule_layer *layer = loop->recurrences.items[i];
    if (layer->inputs.count <= index) REFUSE("recurrence '%s' has no input 1, its next value", layer_name(layer));
    names[i] = layer->inputs.items[index]->symbol;
  }
  return names;
}

static OnnxAttribute loop_body(Emitter *e, const Loop *loop, LayerList exits) {
  Body body;
  open_body(e, &body, loop->label);
  const Name iteration = body_input(e, &body, fresh_name(e, "iteration"));
  Name goes_on = body_input(e, &body, fresh_name(e, "goes on")), *carried = recurrence_inputs(e, loop, 1);
  const Name *first = recurrence_inputs(e, loop, 0);
  Values needed = {0};
  LayerList assertions = {0};
  for (int i = 0; i < loop->recurrences.count; ++i) {
    carried[i] = body_input(e, &body, fresh_name(e, "carried"));
    vec_push(e->arena, &needed, loop->recurrences.items[i]->inputs.items[1]);
  }
  vec_each (exit, &exits) vec_push(e->arena, &needed, (*exit)->inputs.items[0]);
  vec_each (layer, &e->network->layers) {
    if (is_kind(*layer, "assertion") && lies_within(*layer, loop->block)) vec_push(e->arena, &assertions, *layer);
  }
  enter_iteration(e, loop, iteration, carried, false);
  emit_values(e, needed, assertions, loop->block, loop->label);
  Vec(Name) results = {0};
  carried = recurrence_inputs(e, loop, 1);
  for (int i = 0; i < loop->recurrences.count; ++i) { // a recurrence keeps its shape
    carried[i] = reshaped(e, carried[i], NODE(e, "Shape", first[i]));
    vec_push(e->arena, &results, carried[i]);
  }
  vec_each (exit, &exits) {
    if (variety(*exit) != LAST_VALUE) vec_push(e->arena, &results, (*exit)->inputs.items[0]->symbol);
  }
  if (loop->condition) goes_on = condition_at(e, loop, NODE(e, "Add", iteration, constant_integer(e, 1)), carried);
  body_output(e, &body, goes_on);
  vec_each (result, &results) body_output(e, &body, *result);
  return close_body(e, &body, "body");
}

// The iterations' values, along the exit's axis and at its length. What the loop did not reach is zero.
static Name stacked(Emitter *e, Name rows) {
  const int rank = operand_at(e, 0).rank + 1;
  const Name zero = INTS(e, 0), length = reshaped(e, converted(e, operand_at(e, 1), DTYPE_I64), INTS(e, 1));
  if (variety(e->layer) == REVERSE) {
    const Name back = INTS(e, -1);
    rows = NODE(e, "Slice", rows, back, INTS(e, INT64_MIN), zero, back);
  }
  const Name missing = NODE(e, "Sub", length, extents(e, rows, 0, 1));
  rows = NODE(e, "Pad", rows, JOINED(e, 0, zero, missing), NULL, zero);
  return axis_moved(e, rows, rank, 0, axis_of(e, "axis", rank));
}

static Name last_value(const Emitter *e, const Loop *loop, const Name *finals) {
  for (int i = 0; i < loop->recurrences.count; ++i)
    if (loop->recurrences.items[i] == e->layer->inputs.items[0]->producer) return finals[i];
  REFUSE("the last value of a loop must be that of one of its recurrences");
}

static void emit_loop(Emitter *e, LayerList members, LayerList exits) {
  Loop loop = {block_of(exits.items[0]), layer_name(exits.items[0]), .count = steering(members, COUNT),
               .condition = steering(members, WHILE)};
  if (!loop.count && !loop.condition) REFUSE("its loop has no trip limit");
  vec_each (member, &members) {
    if ((*member)->kind->role == ROLE_ENTRY)
      vec_push(e->arena, is_kind(*member, "iterator") ? &loop.iterators : &loop.recurrences, *member);
  }
  begin_nodes(e, loop.label);
  Name *inputs = arena_new(e->arena, Name, loop.recurrences.count + 2), *first = recurrence_inputs(e, &loop, 0);
  memcpy((void *)(inputs + 2), (const void *)first, (size_t)loop.recurrences.count * sizeof *first);
  if (loop.count) inputs[0] = cast_to(e, loop.count->symbol, DTYPE_I64);
  if (loop.condition) inputs[1] = condition_at(e, &loop, constant_integer(e, 0), first);
  const OnnxAttribute body = loop_body(e, &loop, exits);
  begin_nodes(e, loop.label);
  const Name node = with_attribute(e, add_node(e, "Loop", inputs, loop.recurrences.count + 2), body);
  int outputs = 0;
  for (; outputs < loop.recurrences.count; ++outputs) first[outputs] = output_number(e, node, outputs);
  vec_each (exit, &exits) {
    e->layer = *exit;
    const Name y =
        variety(*exit) == LAST_VALUE ? last_value(e, &loop, first) : stacked(e, output_number(e, node, outputs++));
    set_result(e, 0, NODE(e, "Identity", y));
  }
  end_nodes(e);
}

// ---- The walk ----

// All the block's exits are written at once.
static void emit_block(Emitter *e, const ferrule_layer *first) {
  const LayerList members = block_members(e->arena, e->network, block_of(first));
  LayerList exits = {0};
  vec_each (member, &members) {
    if ((*member)->kind->role != ROLE_EXIT) continue;
    value_require((*member)->outputs.items[0]);
    vec_push(e->arena, &exits, *member);
  }
  Cleanup note;
  note_push(&note, layer_title(e->arena, first));
  (is_kind(first, "loop_output") ? emit_loop : emit_conditional)(e, members, exits);
  cleanup_pop(&note);
}

void emit_layers(Emitter *e, LayerList roots, int64_t block) {
  const LayerList order = layers_in_order(e->arena, e->network, roots, false);
  Table written = {.arena = e->arena};
  vec_each (item, &order) {
    ferrule_layer *layer = *item;
    const int64_t own = block_of(layer);
    if (innermost_block(e, layer) != block || is_kind(layer, "recurrence") || is_kind(layer, "iterator")) continue;
    if (layer->kind->role != ROLE_EXIT) {
      emit_layer(e, layer);
    } else if (!table_get(&written, &own, sizeof own)) {
      table_put(&written, &own, sizeof own, layer);
      emit_block(e, layer);
    }
  }
}

// ---- The table ----

static const Property plain[] = {{"block", .kind = FERRULE_INTEGER}, {0}};
static const Property trip_limit[] = {
    {"block", .kind = FERRULE_INTEGER}, {"variety", FERRULE_INTEGER, .choices = "count|while"}, {0}};
static const Property iterator[] = {
    {"block", .kind = FERRULE_INTEGER}, {"axis", .kind = FERRULE_INTEGER}, {"reverse", .kind = FERRULE_INTEGER}, {0}};
static const Property loop_output[] = {{"block", .kind = FERRULE_INTEGER},
                                       {"variety", FERRULE_INTEGER, .choices = "last_value|concatenate|reverse"},
                                       {"axis", .kind = FERRULE_INTEGER},
                                       {0}};

const LayerKind block_kinds[] = {
    {"trip_limit", "TripLimit", .emit = emit_nothing, 1, 1, 0, trip_limit, .role = ROLE_STEERING},
    {"recurrence", "Recurrence", .emit = sketch_recurrence, 1, 2, 1, plain, .role = ROLE_ENTRY},
    {"iterator", "Iterator", .emit = sketch_iterator, 1, 1, 1, iterator, .role = ROLE_ENTRY},
    {"loop_output", "LoopOutput", .emit = sketch_loop_output, 1, 2, 1, loop_output, .role = ROLE_EXIT},
    {"condition", "Condition", .emit = emit_nothing, 1, 1, 0, plain, .role = ROLE_STEERING},
    {"conditional_input", "ConditionalInput", .emit = emit_conditional_input, 1, 1, 1, plain, .role = ROLE_ENTRY},
    {"conditional_output", "ConditionalOutput", .emit = sketch_conditional_output, 2, 2, 1, plain, .role = ROLE_EXIT},
    {0},
};
