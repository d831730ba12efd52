// Makes a prepared state resident. A cache that grows gets a fixed capacity, and is appended to at the lengths that a
// further input gives; a mask over the past becomes such a cache too, so callers give it for the new rows alone.
#include "passes/state/resident.h"

#include "ir/body.h"
#include "ir/composites/composite.h"
#include "ir/composites/decoding.h"
#include "ir/dead.h"
#include "passes/state/padding.h"
#include "passes/state/pairs.h"

typedef struct Converter {
  Module *module;
  Arena *scratch;
  StateLayout *layout;
  Size capacity;
  Value **old_inputs, **inputs; // by port
  Table growths;                // a node -> the StatePart that it adds rows to
} Converter;

static Size past_extent(const Converter *c, const StatePart *part) {
  return c->module->signature.inputs.items[part->input].shape.dims[part->axis];
}

// ---- The capacity ----

static bool holds_at(const Graph *graph, Bindings *bindings) {
  int64_t value;
  for_each_node (node, graph) {
    if (node->op == OP_CHECK && size_try_eval(node->as.check.condition, bindings, &value) && !value) return false;
    if (node->op == OP_IF && !holds_at(node->bodies[0], bindings)) return false;
  }
  return true;
}

// The largest past, up to `most`, that the model's own checks allow beside the fewest new rows.
static int64_t longest_past(const Converter *c, int profile, const Symbol *past, int64_t most) {
  Bindings *bindings = bindings_create(c->scratch);
  int64_t least = 0;
  while (least < most) {
    const int64_t middle = least + (most - least + 1) / 2;
    signature_bind_point(&c->module->signature, profile, POINT_MIN, bindings);
    bindings_set(bindings, past, middle);
    if (holds_at(c->module->graph, bindings))
      least = middle;
    else
      most = middle - 1;
  }
  return least;
}

static int64_t size_at(const Converter *c, int profile, RangePoint point, Size size) {
  Bindings *bindings = bindings_create(c->scratch);
  signature_bind_point(&c->module->signature, profile, point, bindings);
  return size_eval(size, bindings);
}

// The range of one extent.
typedef struct Span {
  int64_t min, opt, max;
} Span;

static Span capacity_span(const Converter *c, int profile, const StatePart *part) {
  const ShapeRange *ranges = c->module->signature.profiles.items[profile];
  const int64_t fewest = size_at(c, profile, POINT_MIN, c->layout->appended);
  const Size past = past_extent(c, part);
  int64_t most = longest_past(c, profile, size_as_symbol(past), ranges[part->input].max[part->axis]) + fewest;
  if (c->layout->mask >= 0) most = min_i64(most, ranges[c->layout->mask].max[1]);
  most = max_i64(min_i64(most, OPEN_EXTENT), 1);
  return (Span){min_i64(max_i64(fewest, 1), most),
                min_i64(max_i64(size_at(c, profile, POINT_OPT, size_add(past, c->layout->appended)), 1), most), most};
}

// ---- Ports ----

static void set_span(ShapeRange *range, int axis, Span span) {
  range->min[axis] = span.min;
  range->opt[axis] = span.opt;
  range->max[axis] = span.max;
}

// Gives an axis the range that its extent has in the model's inputs, or the capacity's.
static void fill_range(const Converter *c, const Signature *old, int profile, Span capacity, const Shape *shape,
                       ShapeRange *range) {
  range->rank = shape->rank;
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Size extent = shape->dims[axis];
    Span span = {size_lower_bound(extent), size_lower_bound(extent), min_i64(size_upper_bound(extent), OPEN_EXTENT)};
    for (int i = 0; i < old->inputs.count; ++i)
      for (int other = 0; other < old->inputs.items[i].shape.rank; ++other) {
        const ShapeRange *own = &old->profiles.items[profile][i];
        if (size_same(old->inputs.items[i].shape.dims[other], extent))
          span = (Span){own->min[other], own->opt[other], own->max[other]};
      }
    set_span(range, axis, size_same(extent, c->capacity) ? capacity : span);
  }
}

static Value *new_input(Converter *c, int index, const char *name, DType type, const Shape *shape) {
  c->inputs[index] = op_input(c->module->graph, type, shape);
  c->inputs[index]->name = name;
  return c->inputs[index];
}

// ---- The nodes ----

static Value *append_rows(const Converter *c, Padder *p, const StatePart *part, Value *rows, Value *starts) {
  Value *cache = c->inputs[part->input];
  rows = op_cast(p->g, padder_realise(p, rows), cache->type);
  return op_append(p->g, cache, rows, starts ? starts : p->lengths, c->capacity,
                   (AppendAttributes){.axis = part->axis});
}

static void convert_growth(const Converter *c, Padder *p, Node *node, const StatePart *part) {
  rewrite_at(node);
  Value *starts = node->op == OP_APPEND ? padder_realise(p, node->inputs[APPEND_STARTS]) : NULL;
  Value *next = append_rows(c, p, part, node->inputs[1], starts);
  next->name = node->outputs[0]->name;
  padder_define(p, node->outputs[0], op_cast(p->g, next, node->outputs[0]->type));
}

// What must hold of every length is checked of the longest.
static void convert_check(const Padder *p, Node *node) {
  node->as.check.condition = size_with_past(p, node->as.check.condition, p->most_past);
}

static void convert_choice(const Converter *c, Padder *p, Node *node);

static void convert_nodes(const Converter *c, Padder *p) {
  for (Node *node = p->g->first, *next; node->op != OP_OUTPUT; node = next) {
    const StatePart *part = table_get_pointer(&c->growths, node);
    next = node->next;
    if (node->op == OP_INPUT || !padder_touches(p, node) ||
        (node->output_count == 1 && padder_varies(p, node->outputs[0])))
      continue;
    if (part) {
      convert_growth(c, p, node, part);
    } else if (node->op == OP_CHECK) {
      convert_check(p, node);
    } else if (node->op == OP_IF) {
      convert_choice(c, p, node);
    } else if (!padder_takes_whole(p, node)) {
      const Node *before = node->previous;
      composite_expand(node);
      next = before->next;
    } else {
      padder_visit(p, node);
    }
  }
}

static void replace_outputs(const Converter *c, Graph *graph, Value *const *outputs, int count) {
  node_remove(graph_output(graph));
  op_output(graph, outputs, count);
  graph_remove_dead_nodes(c->scratch, graph);
}

// ---- Branches ----

static const StatePart *part_given_by(const Converter *c, const Value *value) {
  const Node *end = graph_output(c->module->graph);
  vec_each (part, &c->layout->parts) {
    if (part->output < end->input_count && beneath_conversions(end->inputs[part->output]) == value) return part;
  }
  return NULL;
}

// Puts a body back as it was before it had an owner, so that it can capture more.
static Padder reopen(const Converter *c, const Padder *outer, Graph *body) {
  Padder p = padder_within(outer, body);
  vec_each (input, &body->inputs) {
    Value *source = body_input_source(*input);
    vec_push(c->module->arena, &body->captured, source);
    if (padder_varies(outer, source)) padder_alias(&p, *input, source);
  }
  return p;
}

static void drop_unused_inputs(Graph *body) {
  int kept = 0;
  for (int i = 0; i < body->inputs.count; ++i) {
    if (!body->inputs.items[i]->uses) {
      node_remove(body->inputs.items[i]->node);
      continue;
    }
    body->inputs.items[kept] = body->inputs.items[i];
    body->captured.items[kept++] = body->captured.items[i];
  }
  body->inputs.count = body->captured.count = kept;
}

static void convert_branch(const Converter *c, Padder *p, const Node *choice) {
  Graph *body = p->g;
  convert_nodes(c, p);
  Value **outputs = arena_new(c->scratch, Value *, choice->output_count);
  for (int i = 0; i < choice->output_count; ++i) {
    const StatePart *part = part_given_by(c, choice->outputs[i]);
    Value *result = graph_output(body)->inputs[i];
    body->cursor = NULL;
    body->module->origin = result->node->origin;
    if (part && part->kind == STATE_GROWING && !padder_varies(p, result)) {
      // At the end, every layer's rows would be in memory at once.
      if (!value_is(result, OP_INPUT)) body->cursor = result->node->next;
      outputs[i] = append_rows(c, p, part, result, NULL);
    } else if (part && part->kind == STATE_KEPT && body == choice->bodies[0]) {
      outputs[i] = c->inputs[part->input];
    } else if (part || !shape_moves(p, &result->shape)) {
      outputs[i] = padder_realise(p, result);
    } else {
      fail(FERRULE_UNSUPPORTED,
           "the state cannot stay in place, since an If gives a value whose shape depends on the past");
    }
  }
  replace_outputs(c, body, outputs, choice->output_count);
  drop_unused_inputs(body);
}

static bool shape_has(const Shape *shape, const Symbol *symbol) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (size_as_symbol(shape->dims[axis]) == symbol) return true;
  return false;
}

static void convert_choice(const Converter *c, Padder *p, Node *node) {
  Padder branches[] = {reopen(c, p, node->bodies[0]), reopen(c, p, node->bodies[1])};
  rewrite_at(node);
  Value *condition = padder_realise(p, node->inputs[0]);
  for (int i = 0; i < 2; ++i) node->bodies[i]->owner = NULL;
  for (int i = 0; i < 2; ++i) convert_branch(c, &branches[i], node);
  Node *choice = op_if(rewrite_at(node), condition, node->bodies[0], node->bodies[1]);
  choice->binds.count = 0;
  for (int i = 0; i < node->output_count; ++i) {
    Value *old = node->outputs[i];
    const StatePart *part = part_given_by(c, old);
    if (part && part->kind != STATE_REPLACED) {
      choice->outputs[i]->name = old->name;
      padder_define(p, old, choice->outputs[i]);
      continue;
    }
    choice->outputs[i]->shape = old->shape;
    value_replace(old, choice->outputs[i]);
    vec_each (symbol, &node->binds) {
      if (shape_has(&old->shape, *symbol)) vec_push(c->module->arena, &choice->binds, *symbol);
    }
  }
  node->bodies[0] = node->bodies[1] = NULL;
  node->binds.count = 0;
}

// ---- The main graph ----

// Half floats are held as float32, and so is a part that stays in place until the last pass gives it its type.
static DType held_type(DType type) { return type == DTYPE_F16 || type == DTYPE_BF16 ? DTYPE_F32 : type; }

// Has the readers of a half-float input's widened value read `held`.
static void hold(Padder *p, Value *old, Value *held, bool grows) {
  for (Use *use = old->uses, *next; use && old->type != held->type; use = next) {
    next = use->next;
    if (!node_is_map(use->node, SCALAR_CAST) || use->node->outputs[0]->type != held->type) continue;
    if (grows)
      padder_define(p, use->node->outputs[0], held);
    else
      value_replace(use->node->outputs[0], held);
  }
  if (grows)
    padder_define(p, old, op_cast(p->g, held, old->type));
  else
    value_replace(old, op_cast(p->g, held, old->type));
}

static void convert_inputs(Converter *c, Padder *p, int count) {
  for (int i = 0; i < count; ++i) {
    Value *old = c->old_inputs[i];
    const StatePart *part = state_part_of_input(c->layout, i);
    const bool grows = part && part->kind == STATE_GROWING;
    Shape shape = grows || !p->past ? old->shape : shape_padded(p, &old->shape);
    if (grows) shape.dims[part->axis] = c->capacity;
    if (i == c->layout->mask) shape.dims[1] = c->layout->appended;
    if (part && part->kind != STATE_REPLACED) {
      hold(p, old, new_input(c, i, old->name, held_type(old->type), &shape), grows);
    } else if (!shape_same(&shape, &old->shape)) {
      for (int axis = 0; axis < shape.rank; ++axis)
        if (!size_is_constant(shape.dims[axis]) && !size_as_symbol(shape.dims[axis]))
          fail(FERRULE_UNSUPPORTED, "the state cannot stay in place, since the shape of input '%s' depends on the past",
               old->name);
      padder_define(p, old, new_input(c, i, old->name, old->type, &shape));
    }
  }
}

static StatePart *add_part(Converter *c, StateKind kind, int axis, int *inputs, int *outputs) {
  vec_push(c->module->arena, &c->layout->parts, (StatePart){kind, (*inputs)++, (*outputs)++, axis});
  return &c->layout->parts.items[c->layout->parts.count - 1];
}

// The rows have lengths of their own if the caches' first axis is a batch that other inputs have too.
static Size rows_with_lengths(const Converter *c, const StatePart *growing) {
  const Signature *signature = &c->module->signature;
  const Size batch = signature->inputs.items[growing->input].shape.dims[0];
  bool is_shared = false;
  for (int i = 0; i < signature->inputs.count; ++i) {
    const Shape *shape = &signature->inputs.items[i].shape;
    const StatePart *part = state_part_of_input(c->layout, i);
    const bool has_batch = shape->rank && size_same(shape->dims[0], batch) && (!part || part->axis);
    if (part && !has_batch) return size_of(1);
    is_shared |= !part && has_batch;
  }
  return is_shared && size_as_symbol(batch) ? batch : size_of(1);
}

// The lengths after the run. One that leaves no room for the new rows is a fault.
static Value *next_lengths(const Converter *c, const Padder *p) {
  Graph *g = p->g;
  const Size room = size_max(size_plus(p->most_past, 1), size_of(0));
  Value *lengths = op_select(g, op_binary_number(g, SCALAR_LT, p->lengths, 0), op_size(g, room), p->lengths);
  lengths = op_take(g, op_iota(g, room), lengths, 0);
  beneath_views(lengths)->node->fault = "the new rows do not fit in the state's capacity";
  return op_add(g, lengths, op_size(g, c->layout->appended));
}

static void write_signature(Converter *c, const Span *capacities, const char *const *output_names) {
  Signature *signature = &c->module->signature;
  const Signature old = *signature;
  const Graph *graph = c->module->graph;
  Arena *arena = c->module->arena;
  *signature = (Signature){.run_counter = old.run_counter, .state = c->layout};
  for (int i = 0; i < graph->inputs.count; ++i) {
    const Value *input = graph->inputs.items[i];
    const Port *was = i < old.inputs.count ? &old.inputs.items[i] : NULL;
    vec_push(arena, &signature->inputs,
             (Port){was ? was->name : input->name, input->type, input->shape, was ? was->kind : FERRULE_TENSOR});
  }
  for (int i = 0; i < graph_output(graph)->input_count; ++i) {
    const Value *output = graph_output(graph)->inputs[i];
    const Port *was = i < old.outputs.count ? &old.outputs.items[i] : NULL;
    vec_push(arena, &signature->outputs,
             (Port){was ? was->name : output_names[i], output->type, output->shape, was ? was->kind : FERRULE_TENSOR});
  }
  for (int profile = 0; profile < old.profiles.count; ++profile) {
    ShapeRange *ranges = arena_new(arena, ShapeRange, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; ++i)
      fill_range(c, &old, profile, capacities[profile], &graph->inputs.items[i]->shape, &ranges[i]);
    vec_push(arena, &signature->profiles, ranges);
  }
  vec_each (limit, &old.limits) {
    if (c->inputs[limit->input] == c->old_inputs[limit->input]) vec_push(arena, &signature->limits, *limit);
  }
}

// Adds the lengths, and the mask's cache. Returns the number of inputs that there then are.
static int add_growing_parts(Converter *c, Padder *p, Value **outputs, const char **names, int *output_count) {
  Graph *g = p->g;
  const int mask = c->layout->mask, model_inputs = c->module->signature.inputs.count;
  int input_count = model_inputs;
  op_check(g, size_less(c->layout->appended, size_plus(c->capacity, 1)),
           "the new rows do not fit in the state's capacity");
  const StatePart *part = add_part(c, STATE_LENGTHS, -1, &input_count, output_count);
  c->inputs[part->input] = p->lengths;
  outputs[part->output] = next_lengths(c, p);
  names[part->output] = "state.next_lengths";
  if (mask < 0) return input_count;
  Value *given = c->inputs[mask];
  part = add_part(c, STATE_GROWING, 1, &input_count, output_count);
  new_input(c, part->input, "state.mask", given->type, &SHAPE(given->shape.dims[0], c->capacity));
  outputs[part->output] = append_rows(c, p, part, given, NULL);
  names[part->output] = "state.next_mask";
  padder_define(p, c->old_inputs[mask], outputs[part->output]);
  return input_count;
}

static Span *begin_growing(Converter *c, Padder *p) {
  const Signature *signature = &c->module->signature;
  const Node *end = graph_output(p->g);
  Span *capacities = arena_new(c->scratch, Span, signature->profiles.count), all = {INT64_MAX, 0, 0};
  const StatePart *growing = NULL;
  vec_each (part, &c->layout->parts) {
    if (part->kind != STATE_GROWING) continue;
    Value *later = branch_result(end->inputs[part->output], 0);
    const Node *growth = growth_of(later ? later : end->inputs[part->output], c->old_inputs[part->input]);
    ensure(growth);
    growing = arena_copy(c->scratch, part, sizeof *part);
    table_put_pointer(&c->growths, growth, growing);
  }
  if (!growing) return capacities;
  for (int profile = 0; profile < signature->profiles.count; ++profile) {
    capacities[profile] = capacity_span(c, profile, growing);
    all = (Span){min_i64(all.min, capacities[profile].min), 0, max_i64(all.max, capacities[profile].max)};
  }
  c->capacity = size_of_atom(symbol_create(c->module->sizes, "capacity", all.min, all.max, false));
  p->past = size_as_symbol(past_extent(c, growing));
  p->most_past = size_sub(c->capacity, c->layout->appended);
  p->lengths = op_input(p->g, DTYPE_I64, &SHAPE(rows_with_lengths(c, growing)));
  p->lengths->name = "state.lengths";
  return capacities;
}

void make_state_resident(Pass *pass, Graph *graph) {
  enum { ADDED_PARTS = 2 };
  Module *module = pass->module;
  if (graph->parent || !module->signature.state) return;
  const int model_inputs = graph->inputs.count, model_outputs = graph_output(graph)->input_count;
  int input_count = model_inputs, output_count = model_outputs;
  const Table empty = {.arena = pass->scratch};
  Converter c = {.module = module, .scratch = pass->scratch, .growths = empty};
  c.layout = (StateLayout *)module->signature.state;
  c.old_inputs = arena_copy(c.scratch, graph->inputs.items, (size_t)model_inputs * sizeof(Value *));
  c.inputs = arena_new(c.scratch, Value *, model_inputs + ADDED_PARTS);
  memcpy(c.inputs, c.old_inputs, (size_t)model_inputs * sizeof(Value *));
  Value **outputs = arena_new(c.scratch, Value *, model_outputs + ADDED_PARTS);
  const char **names = arena_new(c.scratch, const char *, model_outputs + ADDED_PARTS);
  Padder p = {.arena = c.scratch, .g = graph, .varying = empty, .padded = empty, .known = empty};
  for (graph->cursor = graph->first; graph->cursor->op == OP_INPUT;) graph->cursor = graph->cursor->next;
  module->origin = (Origin){0};
  const Span *capacities = begin_growing(&c, &p);
  convert_inputs(&c, &p, model_inputs);
  if (p.past) {
    input_count = add_growing_parts(&c, &p, outputs, names, &output_count);
    convert_nodes(&c, &p);
  }
  graph->cursor = NULL;
  for (int i = 0; i < model_outputs; ++i) {
    const StatePart *part = state_part_of_output(c.layout, i);
    Value *output = graph_output(graph)->inputs[i];
    if (part && part->kind != STATE_REPLACED) output = beneath_conversions(output);
    module->origin = output->node->origin;
    outputs[i] = padder_varies(&p, output) && part ? beneath_conversions(padder_padded(&p, output))
                 : p.past                          ? padder_realise(&p, output)
                                                   : output;
  }
  replace_outputs(&c, graph, outputs, output_count);
  for (int i = 0; i < model_inputs; ++i)
    if (c.inputs[i] != c.old_inputs[i]) node_remove(c.old_inputs[i]->node);
  memcpy(graph->inputs.items, c.inputs, (size_t)input_count * sizeof(Value *));
  graph->inputs.count = input_count;
  c.layout->resident = true;
  write_signature(&c, capacities, names);
}

// ---- Types ----

typedef struct Holders {
  Arena *arena;
  Vec(Value *) values;
  Arithmetic arithmetic; // of the attention that reads them
  bool has_readers, is_mixed;
} Holders;

// Gathers the values that are the same memory as this one, or views of it.
static void follow(Holders *h, Value *value) {
  vec_each (known, &h->values) {
    if (*known == value) return;
  }
  vec_push(h->arena, &h->values, value);
  for_each_use (use, value) {
    Node *reader = use->node;
    if (reader->op == OP_VIEW || (reader->op == OP_APPEND && use->index == APPEND_CACHE)) {
      follow(h, reader->outputs[0]);
    } else if (reader->op == OP_IF) {
      const int first = reader->bodies[0]->inputs.count, index = use->index - 1;
      follow(h,
             index < first ? reader->bodies[0]->inputs.items[index] : reader->bodies[1]->inputs.items[index - first]);
    } else if (reader->op == OP_OUTPUT) {
      const Node *choice = reader->graph->owner;
      if (choice) follow(h, choice->outputs[use->index]);
      Value *first = choice ? beneath_views(graph_output(choice->bodies[1])->inputs[use->index]) : NULL;
      if (first && first->node->op > OP_CONSTANT) follow(h, first);
    } else {
      h->is_mixed |=
          reader->op != OP_ATTENTION || use->index > 2 || (h->has_readers && h->arithmetic != reader->arithmetic);
      h->has_readers = true;
      h->arithmetic = reader->arithmetic;
    }
  }
}

void narrow_state(Pass *pass, Graph *graph) {
  const StateLayout *layout = pass->module->signature.state;
  if (graph->parent || !layout) return;
  vec_each (part, &layout->parts) {
    Value *input = graph->inputs.items[part->input];
    if (!state_is_in_place(part) || input->type != DTYPE_F32) continue;
    Holders h = {.arena = pass->scratch};
    follow(&h, input);
    const DType type = h.is_mixed                        ? DTYPE_F32
                       : h.arithmetic == ARITHMETIC_F16  ? DTYPE_F16
                       : h.arithmetic == ARITHMETIC_BF16 ? DTYPE_BF16
                                                         : DTYPE_F32;
    vec_each (value, &h.values) (*value)->storage = type;
  }
}
