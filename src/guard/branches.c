// Looks for inputs that take the branches, and run the loops, that no case has. It follows a condition back to the
// inputs that decide it and to the constants that they meet on the way, and tries values round those constants.
#include <math.h>

#include "guard/cases.h"
#include "guard/seed_roles.h"
#include "ir/body.h"
#include "ir/sizes/mentions.h"
#include "runner/tensors.h"

enum { MOST_CONSTANTS = 4, MOST_TRIALS = 96, FEW_ELEMENTS = 16 };
// All trials together may take this much, or as much as this many of the first case.
#define TRIAL_OPERATIONS (2 * CHEAP_OPERATIONS)
enum { TRIAL_RUNS = 4 };

// ---- What has run ----

// By its source's name, which is the same in every import. NULL for a body that the importer made up.
static const char *body_key(Arena *arena, const Node *node, int body) {
  const Source *source = node->origin.count ? node->origin.sources[0] : NULL;
  if (!source || (strcmp(source->op_type, "If") != 0 && strcmp(source->op_type, "Loop") != 0)) return NULL;
  const char *part = node->op == OP_LOOP ? "body" : body ? "else branch" : "then branch";
  return arena_printf(arena, "the %s of node '%s'", part, source->name);
}

static bool visit_bodies(Job *job, const Graph *graph, const uint8_t *bodies_run, Case *record) {
  bool found = false;
  for_each_node (node, graph) {
    for (int b = 0; b < 2 && node->bodies[b]; ++b) {
      if (!(bodies_run[node->id] >> b & 1)) continue;
      Arena *scratch = arena_open();
      const char *key = body_key(scratch, node, b);
      const bool is_new = key && !table_get_string(&job->bodies_run, key);
      if (is_new && record) table_put_string(&job->bodies_run, key, record);
      arena_close(scratch);
      found |= visit_bodies(job, node->bodies[b], bodies_run, record) || is_new;
    }
  }
  return found;
}

static bool visit_case(Job *job, const Case *c, Case *record) {
  if (c->rows) c = c->rows;
  return visit_bodies(job, c->subject->reference->graph, c->trace.bodies_run, record);
}

bool branches_are_new(Job *job, const Case *c) { return visit_case(job, c, NULL); }
void branches_learn(Job *job, Case *c) { visit_case(job, c, c); }

// ---- What decides a condition ----

typedef struct Causes {
  Arena *arena;
  Vec(const Value *) values; // nearest first
  bool *seen;                // by value id
  bool *inputs;
  Vec(double) constants;
  bool by_shapes, by_products;
} Causes;

static void add_cause(Causes *causes, const Value *value) {
  if (!causes->seen[value->id]) vec_push(causes->arena, &causes->values, value);
  causes->seen[value->id] = true;
}

static void follow_input(Causes *causes, const Value *value) {
  const Graph *graph = value->node->graph;
  int index = 0;
  while (graph->inputs.items[index] != value) ++index;
  if (graph->owner)
    add_cause(causes, body_input_source(value));
  else
    causes->inputs[index] = true;
}

static void add_constant(Causes *causes, Value *value) {
  const void *element = value_uniform_element(value);
  const double number = element ? element_get_double(value->type, element, 0) : NAN;
  vec_each (known, &causes->constants)
    if (*known == number) return;
  if (fabs(number) < 1e9 && causes->constants.count < MOST_CONSTANTS)
    vec_push(causes->arena, &causes->constants, number);
}

// A size that data decides may come from any node that reads one.
static void add_size_readers(Causes *causes, const Graph *graph) {
  for (; graph; graph = graph->parent)
    for_each_node (node, graph)
      if (node->op == OP_READ) add_cause(causes, node->inputs[0]);
}

static void note_late(void *found, Size size) { *(bool *)found |= size_is_late(size); }

static void follow_sizes(Causes *causes, const Node *node) {
  bool late = false;
  node_visit_attribute_sizes(node, note_late, &late);
  causes->by_shapes = true;
  if (late) add_size_readers(causes, node->graph);
}

static Causes find_causes(Arena *arena, const Node *control) {
  const Module *module = control->graph->module;
  Causes causes = {.arena = arena,
                   .seen = arena_new(arena, bool, module->value_count),
                   .inputs = arena_new(arena, bool, module->signature.inputs.count)};
  if (control->op == OP_IF || control->as.loop.conditional) add_cause(&causes, control->inputs[0]);
  if (control->op == OP_LOOP) follow_sizes(&causes, control);
  for (int i = 0; i < causes.values.count; ++i) {
    const Node *node = causes.values.items[i]->node;
    if (node->op == OP_INPUT) follow_input(&causes, node->outputs[0]);
    if (node->op == OP_CONSTANT) add_constant(&causes, node->outputs[0]);
    if (node->op == OP_SIZES) follow_sizes(&causes, node);
    causes.by_products |= node->op == OP_MATMUL || node->op == OP_CONV;
    for (int k = 0; k < node->input_count; ++k) add_cause(&causes, node->inputs[k]);
  }
  return causes;
}

// ---- The search ----

typedef struct Search {
  Job *job;
  Seed *seeds;
  int trials_left;
  double operations_left;
  Table tried;
} Search;

static bool may_try(const Search *search) { return search->trials_left > 0 && search->operations_left > 0; }

// A large float tensor gets values round the number, so that it is still worth comparing.
static bool seed_near(const Seed *usual, const HostTensor *input, double number, Seed *seed) {
  const DTypeInfo *info = dtype_info(input->type);
  const bool real = dtype_is_float(input->type);
  const double spread = real && host_tensor_count(input) > FEW_ELEMENTS ? fabs(number) / 2 : 0;
  if (!real) number = rint(number);
  *seed = (Seed){.kind = SEED_REAL, .low = number - spread, .high = number + spread};
  if (usual->given)
    *seed = (Seed){.kind = SEED_REAL, .low = fmax(seed->low, usual->low), .high = fmin(seed->high, usual->high)};
  return usual->kind != SEED_FIXED && seed->low <= seed->high && seed->low >= info->lowest &&
         seed->high <= info->highest;
}

// Sets one of the inputs that decide, or all of them if `which` is -1, and keeps the case if it takes a new branch.
static void try_number(Search *search, const Case *base, const Causes *causes, int which, double number) {
  Job *job = search->job;
  const int count = base->subject->reference->signature.inputs.count;
  Arena *scratch = arena_open();
  Case c = {.subject = base->subject, .profile = base->profile};
  c.inputs = arena_copy(scratch, base->inputs, (size_t)count * sizeof *c.inputs);
  Text key = {.arena = scratch};
  for (int i = 0; i < count; ++i) {
    Seed seed;
    if (!causes->inputs[i] || (which >= 0 && i != which) || !seed_near(&search->seeds[i], &c.inputs[i], number, &seed))
      continue;
    seed_fill(scratch, &seed, (uint64_t)i, &c.inputs[i]);
    text_printf(&key, "%p %d %a;", (const void *)base, i, seed.low);
  }
  Error error;
  if (key.length && !table_get_string(&search->tried, key.chars)) {
    table_put_string(&search->tried, key.chars, search);
    const bool ran = reference_trace(scratch, job, &c, search->operations_left, &error);
    search->trials_left -= 1;
    search->operations_left -= c.trace.operations;
    if (ran && branches_are_new(job, &c)) {
      Case *kept = arena_copy(job->arena, &c, sizeof c);
      kept->inputs = tensors_clone(job->arena, c.inputs, count);
      if (case_compute(job, kept, CASE_SEEDED, &error)) case_add(job, kept);
    }
  }
  arena_close(scratch);
}

static void try_numbers(Search *search, const Case *base, Causes *causes, const char *wanted) {
  const int count = base->subject->reference->signature.inputs.count;
  vec_push(causes->arena, &causes->constants, 0);
  for (int step = 0; step < 5; ++step)
    vec_each (c, &causes->constants) {
      const double far = 4 * (fabs(*c) + 1), numbers[] = {*c, *c + 1, *c - 1, far, -far};
      for (int which = count - 1; which >= -1; --which)
        if (may_try(search) && !table_get_string(&search->job->bodies_run, wanted))
          try_number(search, base, causes, which, numbers[step]);
    }
}

static void try_shapes(Search *search, int profile, const char *wanted) {
  static const ShapeChoice choices[] = {SHAPES_MIN, SHAPES_USEFUL, SHAPES_ODD, SHAPES_MAX};
  Job *job = search->job;
  for (int i = 0; i < COUNT_OF(choices) && may_try(search) && !table_get_string(&job->bodies_run, wanted); ++i) {
    Bindings *bindings = bindings_create(job->arena);
    shapes_choose(job->subject.reference, profile, choices[i], bindings);
    const char *shapes = case_spell_shapes(job->arena, case_shaped(job->arena, job, profile, bindings));
    const Cost cost = cost_of(job->subject.reference, bindings);
    if (table_get_string(&search->tried, shapes) || !cost.valid || cost.operations > CHEAP_OPERATIONS) continue;
    table_put_string(&search->tried, shapes, search);
    Error error;
    Case *c = seeded_case(job, profile, bindings, CASE_EXTRA, &error);
    search->trials_left -= 1;
    search->operations_left -= c ? fmax(c->trace.operations, cost.operations) : cost.operations;
    if (c && branches_are_new(job, c)) case_add(job, c);
  }
}

// Exporters' branches often only choose a shape.
static bool computes(const Graph *body) {
  for_each_node (node, body)
    if (node->op > OP_VIEW && node->op != OP_CHECK) return true;
  return false;
}

// `base` is a case in which the graph ran, or NULL if there is none.
static void cover_graph(Search *search, const Graph *graph, const Case *base) {
  if (!base) return;
  Job *job = search->job;
  for_each_node (node, graph) {
    for (int b = 0; b < 2 && node->bodies[b]; ++b) {
      const char *key = body_key(job->arena, node, b);
      if (key && !table_get_string(&job->bodies_run, key) && computes(node->bodies[b]) && may_try(search)) {
        Arena *scratch = arena_open();
        Causes causes = find_causes(scratch, node);
        // If the condition depends on the results of convolutions or matmuls, guessing inputs seldom changes it, so
        // that is tried only where runs are very cheap.
        if (!causes.by_products || (base->rows ? base->rows : base)->trace.operations < CHEAP_OPERATIONS / 40) {
          if (causes.by_shapes && base->subject == &job->subject) try_shapes(search, base->profile, key);
          try_numbers(search, base, &causes, key);
        }
        arena_close(scratch);
      }
      cover_graph(search, node->bodies[b], key ? table_get_string(&job->bodies_run, key) : base);
    }
  }
}

static void note_untaken(Job *job, const Graph *graph) {
  for_each_node (node, graph) {
    for (int b = 0; b < 2 && node->bodies[b]; ++b) {
      const char *key = body_key(job->arena, node, b);
      if (!key || table_get_string(&job->bodies_run, key)) {
        note_untaken(job, node->bodies[b]);
        continue;
      }
      verdict_note(&job->verdict, "%s: no input that was tried takes it", key);
      if (!job->untaken && computes(node->bodies[b])) job->untaken = key;
    }
  }
}

void add_branches(Job *job) {
  const Module *module = job->subject.reference;
  const Case *first = job->cases.items[0];
  Search search = {.job = job,
                   .seeds = seeds_infer(job->arena, module, job->options, job->fixed, NULL),
                   .trials_left = MOST_TRIALS,
                   .operations_left = fmax(TRIAL_OPERATIONS, TRIAL_RUNS * case_cost(job->arena, first).operations),
                   .tried.arena = job->arena};
  cover_graph(&search, module->graph, first);
  note_untaken(job, module->graph);
}
