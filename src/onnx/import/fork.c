// Nodes whose result's rank depends on a condition: Squeeze without axes, and an If whose branches differ in rank.
//
// A graph's values have one rank each. So such a node *forks*: it, and the nodes that depend on it, are lowered once
// for each side of the condition, until all that later nodes read has the same shapes on both. The sides then become
// the bodies of one OP_IF. A side on which some node is invalid becomes a check instead. If the ranks still differ at
// the model's outputs, the node itself must settle for one side.
#include "onnx/import/importer.h"

enum { MOST_OPEN_FORKS = 3, TYPICAL_COUNT = 16 };

// ---- Decisions ----

const Decision *find_decision(const Lowering *l, Fork fork) {
  static const Decision constants[] = {{.settled = true}, {.settled = true, .holds = true}};
  if (!fork.value && size_is_constant(fork.size)) return &constants[fork.size.constant != 0];
  for (const Decision *decision = l->state->scope->decisions; decision; decision = decision->outer)
    if (fork.value ? decision->fork.value && decision->fork.node == fork.node
                   : size_same(decision->fork.size, fork.size))
      return decision;
  return NULL;
}

const Decision *require_decision(Lowering *l, Fork fork) {
  const Decision *decision = find_decision(l, fork);
  if (decision) return decision;
  importer_of(l)->fork = fork;
  fail(FERRULE_UNSUPPORTED, "the rank of its result must not vary");
}

static int open_forks(const Scope *scope) { return scope->decisions ? scope->decisions->open : 0; }

static void decide(Scope *scope, Decision decision) {
  decision.open += open_forks(scope);
  decision.outer = scope->decisions;
  scope->decisions = arena_copy(scope->importer->scratch, &decision, sizeof decision);
}

void settle_fork(Scope *scope, Fork fork, bool holds, const char *reason) {
  Size condition = fork.size;
  if (fork.value) op_read(scope->g, op_capture(scope->g, fork.value), "condition", 0, 1, &condition);
  op_check(scope->g, holds ? condition : size_sub(size_of(1), condition), "%s", reason);
  decide(scope, (Decision){.fork = fork, .settled = true, .holds = holds});
}

static bool bind_typical(const Symbol *symbol, const void *bindings) {
  if (symbol->late)
    bindings_set((Bindings *)bindings, symbol, max_i64(symbol->min, min_i64(symbol->max, TYPICAL_COUNT)));
  return false;
}

bool holds_when_tuned(const Module *module, Size condition) {
  Bindings *tuned = bindings_create(module->arena);
  if (module->signature.profiles.count) signature_bind_point(&module->signature, 0, POINT_OPT, tuned);
  size_any_symbol(condition, bind_typical, tuned);
  int64_t value;
  return size_try_eval(condition, tuned, &value) && value;
}

bool try_lowering(Importer *importer, void (*body)(void *), void *argument, Error *error) {
  const Iteration *iteration = importer->iteration;
  const Origin origin = importer->module->origin;
  if (attempt(body, argument, error)) return true;
  if (importer->malformed || (error->status != FERRULE_INVALID_MODEL && error->status != FERRULE_UNSUPPORTED))
    fail(error->status, "%s", error->message);
  importer->iteration = iteration;
  importer->module->origin = origin;
  return false;
}

// ---- What is still read ----

static void visit_reads(const OnnxNode *node, void (*visit)(void *, const char *), void *argument) {
  for (int i = 0; i < node->input_count; ++i) visit(argument, node->inputs[i]);
  for (int i = 0; i < node->attribute_count; ++i)
    if (node->attributes[i].graph)
      vec_each (name, &node->attributes[i].graph->outer_names) visit(argument, *name);
}

typedef struct Reading {
  Table *readers;
  const OnnxNode *node;
} Reading;

static void note_reader(void *argument, const char *name) {
  const Reading *reading = argument;
  table_put_string(reading->readers, name, reading->node);
}

// For each name, the last node that reads it. That of an output is the end of the nodes.
static const Table *last_readers(Importer *importer, const OnnxGraph *graph) {
  Table *readers = table_get_pointer(&importer->last_uses, graph);
  if (readers) return readers;
  readers = arena_copy(importer->scratch, &(Table){.arena = importer->scratch}, sizeof *readers);
  for (int i = 0; i < graph->node_count; ++i)
    visit_reads(&graph->nodes[i], note_reader, &(Reading){readers, &graph->nodes[i]});
  for (int i = 0; i < graph->output_count; ++i)
    table_put_string(readers, graph->outputs[i].name, graph->nodes + graph->node_count);
  table_put_pointer(&importer->last_uses, graph, readers);
  return readers;
}

// ---- Lowering both sides ----

typedef struct Side {
  Scope scope;
  const OnnxGraph *graph;
  int next;
  const char *failure;
} Side;

typedef struct Forking {
  Scope *scope;
  const OnnxGraph *graph;
  Fork fork;
  Side sides[2];          // by the condition's value
  Vec(const char *) live; // the names that the sides define, and that something has yet to read
  bool depends;
} Forking;

static void advance(void *argument) {
  Side *side = argument;
  side->next = lower_or_fork(&side->scope, side->graph, side->next, lower_node);
}

static void note_dependence(void *argument, const char *name) {
  Forking *f = argument;
  f->depends |= table_get_string(&f->sides[0].scope.names, name) || table_get_string(&f->sides[1].scope.names, name);
}

typedef struct Step {
  Scope *scope;
  const OnnxNode *node;
  void (*lower)(Scope *, const OnnxNode *);
} Step;

static void take_step(void *argument) {
  const Step *step = argument;
  if (!table_get_pointer(&step->scope->hoisted, step->node)) step->lower(step->scope, step->node);
}

// A node that reads nothing of the sides is lowered once, outside them.
static bool hoist(Forking *f, int position) {
  const OnnxNode *node = &f->graph->nodes[position];
  f->depends = f->sides[0].next > position || f->sides[1].next > position;
  visit_reads(node, note_dependence, f);
  Error error;
  if (f->depends || !try_lowering(f->scope->importer, take_step, &(Step){f->scope, node, lower_node}, &error)) {
    f->scope->importer->fork = (Fork){0};
    return false;
  }
  table_put_pointer(&f->scope->hoisted, node, node);
  f->sides[0].next = f->sides[1].next = position + 1;
  return true;
}

static void lower_on_both(Forking *f, int position) {
  Importer *importer = f->scope->importer;
  for (Side *side = f->sides; side < f->sides + 2; ++side) {
    Error error;
    if (side->next == position && !try_lowering(importer, advance, side, &error))
      side->failure = arena_string(importer->scratch, error.message);
  }
  const OnnxNode *node = &f->graph->nodes[position];
  for (int i = 0; i < node->output_count; ++i)
    if (*node->outputs[i]) vec_push(importer->scratch, &f->live, node->outputs[i]);
}

static void forget_dead_names(Forking *f, int position) {
  const Table *readers = last_readers(f->scope->importer, f->graph);
  int kept = 0;
  vec_each (name, &f->live) {
    const OnnxNode *reader = table_get_string(readers, *name);
    if (reader && reader >= f->graph->nodes + position) f->live.items[kept++] = *name;
  }
  f->live.count = kept;
}

// ---- Joining ----

static bool is_symbol(const Symbol *symbol, const void *wanted) { return symbol == wanted; }

static Size one_if_in(const Symbol *symbol, void *condition) {
  return size_any_symbol(*(Size *)condition, is_symbol, symbol) ? size_of(1) : size_of_atom(symbol);
}

// One side is mostly that of an extent of 1, where the other side's shapes hold too. Returns it, or -1.
static int special_side(Forking *f) {
  const Size condition = size_substitute(f->fork.size, one_if_in, &f->fork.size);
  return !f->fork.value && size_is_constant(condition) ? condition.constant != 0 : -1;
}

static bool shapes_agree(Forking *f, const Shape *a, const Shape *b) {
  const int special = special_side(f);
  for (int axis = 0; axis < a->rank; ++axis)
    if (!size_same(a->dims[axis], b->dims[axis]) &&
        (special < 0 || !size_same(size_substitute(a->dims[axis], one_if_in, &f->fork.size),
                                   size_substitute(b->dims[axis], one_if_in, &f->fork.size))))
      return false;
  return true;
}

// Before the end, what follows would no longer know an extent that differs, nor a shape that a tensor holds.
static bool can_join(Forking *f, bool at_end) {
  vec_each (name, &f->live) {
    const Value *a = look_up(&f->sides[0].scope, *name)->tensor, *b = look_up(&f->sides[1].scope, *name)->tensor;
    if (!a || !b) continue;
    const bool is_known = value_is(a, OP_SIZES) || value_is(a, OP_CONSTANT) ||
                          (node_is_map(a->node, SCALAR_CAST) && value_is(a->node->inputs[0], OP_SIZES));
    if (a->shape.rank != b->shape.rank || (!at_end && (is_known || !shapes_agree(f, &a->shape, &b->shape))))
      return false;
  }
  return true;
}

static void take_shape(Graph *g, Datum *datum, const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    op_check_equal(g, datum->tensor->shape.dims[axis], shape->dims[axis], "the extents of a result");
  const Strided dense = strided_dense(shape);
  datum->tensor = op_view(g, datum->tensor, shape, &dense);
}

static void join(Forking *f) {
  Arena *scratch = f->scope->importer->scratch;
  Graph *g = f->scope->g, *bodies[] = {f->sides[0].scope.g, f->sides[1].scope.g};
  const int count = f->live.count, special = special_side(f);
  Datum *results[] = {arena_new(scratch, Datum, count), arena_new(scratch, Datum, count)};
  Datum *joined = arena_new(scratch, Datum, count);
  for (int i = 0; i < count; ++i) {
    for (int side = 0; side < 2; ++side) results[side][i] = *look_up(&f->sides[side].scope, f->live.items[i]);
    const Value *a = results[0][i].tensor, *b = results[1][i].tensor;
    if (special >= 0 && a && b && !shape_same(&a->shape, &b->shape) && shapes_agree(f, &a->shape, &b->shape))
      take_shape(bodies[special], &results[special][i], special ? &a->shape : &b->shape);
  }
  Value *condition = f->fork.value ? f->fork.value : op_cast(g, op_size(g, f->fork.size), DTYPE_BOOL);
  join_branches(g, condition, bodies, results, count, joined);
  for (int i = 0; i < count; ++i) {
    if (joined[i].kind == FERRULE_TENSOR && !f->scope->function)
      joined[i].tensor->name = arena_string(g->module->arena, f->live.items[i]);
    scope_define(f->scope, f->live.items[i], joined[i]);
  }
}

static bool has_declared_ranks(Forking *f, int side) {
  for (int i = 0; i < f->graph->output_count; ++i) {
    const OnnxValue *output = &f->graph->outputs[i];
    const Value *tensor = graph_result(&f->sides[side].scope, output->name).tensor;
    if (tensor && output->type.rank >= 0 && output->type.rank != tensor->shape.rank) return false;
  }
  return true;
}

static bool is_newer(const Symbol *symbol, const void *caller) {
  return symbol->id >= ((const NodeState *)caller)->first_atom;
}

// The ranks differ at the end of the graph. If that is a function's, they may still meet beyond the call.
static void give_up(Forking *f) {
  const NodeState *caller = f->scope->inlined_by;
  if (caller && !f->fork.value && !size_any_symbol(f->fork.size, is_newer, caller)) {
    f->scope->importer->fork = f->fork;
    fail(FERRULE_UNSUPPORTED, "the rank of its result must not vary");
  }
  const bool declared[] = {has_declared_ranks(f, 0), has_declared_ranks(f, 1)};
  decide(f->scope, (Decision){.fork = f->fork, .declared = declared[0] != declared[1], .holds = declared[1]});
}

// Returns the position after the join; or else `first`, having added a decision to the scope.
static int lower_fork(Scope *scope, const OnnxGraph *graph, int first, Fork fork) {
  Importer *importer = scope->importer;
  const OnnxNode *node = &graph->nodes[first];
  const Origin origin = origin_of_source(importer->module, node->name, node->op_type);
  Forking f = {.scope = scope, .graph = graph, .fork = fork};
  for (int side = 0; side < 2; ++side) {
    Scope own = *scope;
    own.parent = scope;
    own.g = graph_create_body(scope->g);
    own.names = own.hoisted = (Table){.arena = importer->scratch};
    own.inlined_by = NULL;
    decide(&own, (Decision){.fork = fork, .settled = true, .holds = side, .open = 1});
    f.sides[side] = (Side){.scope = own, .graph = graph, .next = first};
  }
  const bool possible = !importer->problems.count && open_forks(scope) < MOST_OPEN_FORKS;
  for (int position = first; possible && importer->nodes_lowered < most_nodes_lowered(importer) / 2;) {
    if (position == first || !hoist(&f, position)) lower_on_both(&f, position);
    importer->module->origin = origin;
    if (f.sides[0].failure && f.sides[1].failure) break;
    if (f.sides[0].failure || f.sides[1].failure) {
      const bool holds = f.sides[0].failure;
      settle_fork(scope, fork, holds,
                  arena_printf(importer->scratch, "its result would have a rank that cannot be used: %s",
                               f.sides[!holds].failure));
      return first;
    }
    forget_dead_names(&f, ++position);
    const bool at_end = position == graph->node_count;
    if (f.sides[0].next == position && f.sides[1].next == position && can_join(&f, at_end)) {
      join(&f);
      return position;
    }
    if (!at_end) continue;
    give_up(&f);
    return first;
  }
  decide(scope, (Decision){.fork = fork});
  return first;
}

int lower_or_fork(Scope *scope, const OnnxGraph *graph, int position, void (*lower)(Scope *, const OnnxNode *)) {
  Importer *importer = scope->importer;
  Error error;
  while (!try_lowering(importer, take_step, &(Step){scope, &graph->nodes[position], lower}, &error)) {
    const Fork fork = importer->fork;
    importer->fork = (Fork){0};
    if (!fork.node) fail(error.status, "%s", error.message);
    const int next = lower_fork(scope, graph, position, fork);
    if (next > position) return next;
  }
  return position + 1;
}
