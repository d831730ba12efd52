// The part of an engine's description that says where its tensors lie, and so which kernel feeds which.
#include "engine/engine.h"
#include "plan/lifetime.h"
#include "plan/walk.h"

static void add_once(json_t *list, int number) {
  for (size_t i = 0; i < json_array_size(list); ++i)
    if (json_integer_value(json_array_get(list, i)) == number) return;
  json_add(list, json_integer(number));
}

static const char *kind_name(BufferKind kind) {
  switch (kind) {
  case BUFFER_INPUT: return "input";
  case BUFFER_OUTPUT: return "output";
  case BUFFER_ACTIVATION: return "activation";
  case BUFFER_GROWING: return "growing";
  default: return NULL;
  }
}

typedef struct Accesses {
  const Plan *plan;
  json_t *reads, *writes;
} Accesses;

static void note_access(void *user, Address address, Access access) {
  const Accesses *accesses = user;
  if (!kind_name(accesses->plan->buffers.items[address.buffer].kind)) return;
  if (access & ACCESS_READ) add_once(accesses->reads, address.buffer);
  if (access & ACCESS_WRITE) add_once(accesses->writes, address.buffer);
}

// On the CPU a buffer is a value, and a view is its source.
static int buffer_of(const Value *value) {
  while (value_is(value, OP_VIEW)) value = value->node->inputs[0];
  return value->id;
}

void describe_accesses(json_t *kernel, const Plan *plan, const Step *step, const Node *node) {
  Accesses accesses = {plan, json_put(kernel, "reads", json_array()), NULL};
  accesses.writes = json_put(kernel, "writes", json_array());
  if (step) step_each_address(step, note_access, &accesses);
  for (int i = 0; node && i < node->input_count; ++i) add_once(accesses.reads, buffer_of(node->inputs[i]));
  for (int i = 0; node && i < node->output_count; ++i) add_once(accesses.writes, node->outputs[i]->id);
}

static json_t *add_buffer(json_t *list, int number, const char *kind, const char *name) {
  json_t *entry = json_add(list, json_object());
  json_put(entry, "number", json_integer(number));
  json_put(entry, "kind", json_text(kind));
  if (name) json_put(entry, "name", json_text(name));
  return entry;
}

// For each step, numbered as lifetimes number them, how many listed kernels there are up to and including it.
typedef struct Numbering {
  Arena *arena;
  Vec(int) listed;
} Numbering;

static void number_step(void *user, Step *step) {
  Numbering *numbering = user;
  vec_push(numbering->arena, &numbering->listed,
           numbering->listed.items[numbering->listed.count - 1] + step_is_listed(step));
}

static void describe_planned(json_t *list, const Plan *plan, Bindings *bindings) {
  Numbering numbering = {.arena = arena_open()};
  vec_push(numbering.arena, &numbering.listed, 0);
  plan_each_step(&plan->main, number_step, &numbering);
  const Lifetime *lifetimes = plan_lifetimes(numbering.arena, plan);
  int64_t *offsets = arena_new(numbering.arena, int64_t, plan->buffers.count);
  plan_arena_layout(plan, bindings, offsets);
  for (int i = 0; i < plan->buffers.count; ++i) {
    const Buffer *buffer = &plan->buffers.items[i];
    if (!kind_name(buffer->kind) || !lifetimes[i].first) continue;
    const int first = numbering.listed.items[lifetimes[i].first - 1],
              last = numbering.listed.items[lifetimes[i].last] - 1;
    if (last < first) continue;
    const char *name = buffer->kind == BUFFER_INPUT    ? plan->signature.inputs.items[buffer->index].name
                       : buffer->kind == BUFFER_OUTPUT ? plan->signature.outputs.items[buffer->index].name
                                                       : NULL;
    json_t *entry = add_buffer(list, i, kind_name(buffer->kind), name);
    if (buffer->kind != BUFFER_ACTIVATION) continue;
    json_put(entry, "offset", json_integer(offsets[i]));
    json_put(entry, "bytes", json_integer(size_eval(buffer->bytes, bindings)));
    json_put(entry, "first", json_integer(first));
    json_put(entry, "last", json_integer(last));
  }
  arena_close(numbering.arena);
}

void describe_buffers(json_t *list, const Engine *engine, Bindings *bindings) {
  const Signature *signature = engine->signature;
  signature_bind_point(signature, 0, POINT_OPT, bindings);
  if (engine->plan) {
    describe_planned(list, engine->plan, bindings);
    return;
  }
  const Graph *graph = engine->module->graph;
  for (int i = 0; i < signature->inputs.count; ++i)
    add_buffer(list, graph->inputs.items[i]->id, "input", signature->inputs.items[i].name);
  for (int i = 0; i < signature->outputs.count; ++i)
    add_buffer(list, buffer_of(graph_output(graph)->inputs[i]), "output", signature->outputs.items[i].name);
}
