#include "ir/graph.h"

#include <string.h>

const char *op_name(Op op) {
  static const char *const names[OP_END] = {
      "input", "output", "constant", "sizes",  "iota",    "view",      "pad",      "concat",     "map",      "reduce",
      "scan",  "window", "matmul",   "conv",   "gather",  "scatter",   "sort",     "compact",    "suppress", "read",
      "check", "if",     "loop",     "plugin", "softmax", "attention", "quantize", "dequantize", "append",   "routed"};
  return names[op];
}

Module *module_create(Arena *arena) {
  Module *module = arena_new(arena, Module, 1);
  module->arena = arena;
  module->sizes = size_pool_create(arena);
  module->graph = arena_new(arena, Graph, 1);
  module->graph->module = module;
  return module;
}

Graph *graph_create_body(Graph *parent) {
  Graph *body = arena_new(parent->module->arena, Graph, 1);
  body->module = parent->module;
  body->parent = parent;
  return body;
}

Node *graph_output(const Graph *graph) {
  ensure(graph->last && graph->last->op == OP_OUTPUT);
  return graph->last;
}

void graph_number_nodes(Graph *graph) {
  int position = 0;
  for_each_node (node, graph) node->position = position++;
}

// ---- Lists of nodes and of uses ----

static void link_node(Graph *graph, Node *node, Node *place) {
  node->graph = graph;
  node->next = place;
  node->previous = place ? place->previous : graph->last;
  *(node->previous ? &node->previous->next : &graph->first) = node;
  *(place ? &place->previous : &graph->last) = node;
}

static void unlink_node(Node *node) {
  Graph *graph = node->graph;
  if (graph->cursor == node) graph->cursor = node->next;
  *(node->previous ? &node->previous->next : &graph->first) = node->next;
  *(node->next ? &node->next->previous : &graph->last) = node->previous;
  node->graph = NULL;
}

static void link_use(Node *node, int index, Value *value) {
  Use *use = &node->uses[index];
  *use = (Use){node, index, NULL, value->uses};
  if (value->uses) value->uses->previous = use;
  value->uses = use;
  ++value->use_count;
  node->inputs[index] = value;
}

static void unlink_use(Node *node, int index) {
  Value *value = node->inputs[index];
  const Use *use = &node->uses[index];
  *(use->previous ? &use->previous->next : &value->uses) = use->next;
  if (use->next) use->next->previous = use->previous;
  --value->use_count;
}

// ---- Making and rewriting ----

Node *node_create(Graph *graph, Op op, Value *const *inputs, int input_count, int output_count) {
  Module *module = graph->module;
  Node *node = arena_new(module->arena, Node, 1);
  node->op = op;
  node->id = module->node_count++;
  node->origin = module->origin;
  node->input_count = input_count;
  node->output_count = output_count;
  node->inputs = arena_new(module->arena, Value *, input_count + output_count);
  node->outputs = node->inputs + input_count;
  node->uses = arena_new(module->arena, Use, input_count);
  for (int i = 0; i < input_count; ++i) {
    ensure(inputs[i]->node->graph == graph);
    link_use(node, i, inputs[i]);
  }
  Node *end = graph->last && graph->last->op == OP_OUTPUT ? graph->last : NULL;
  link_node(graph, node, op == OP_INPUT ? graph->first : graph->cursor ? graph->cursor : end);
  return node;
}

Value *node_define_output(Node *node, int index, DType type, const Shape *shape) {
  Module *module = node->graph->module;
  Value *value = arena_new(module->arena, Value, 1);
  *value = (Value){.node = node, .id = module->value_count++, .type = type, .storage = type, .shape = *shape};
  return node->outputs[index] = value;
}

Node *node_clone(Graph *graph, const Node *node, Value *const *inputs) {
  ensure(!node->bodies[0] && !node->binds.count);
  Node *clone = node_create(graph, node->op, inputs, node->input_count, node->output_count);
  clone->as = node->as;
  clone->arithmetic = node->arithmetic;
  clone->origin = node->origin;
  clone->fault = node->fault;
  for (int i = 0; i < node->output_count; ++i)
    node_define_output(clone, i, node->outputs[i]->type, &node->outputs[i]->shape)->storage = node->outputs[i]->storage;
  return clone;
}

Graph *rewrite_at(Node *node) {
  node->graph->cursor = node;
  node->graph->module->origin = node->origin;
  return node->graph;
}

void node_set_input(Node *node, int index, Value *value) {
  ensure(value->node->graph == node->graph);
  unlink_use(node, index);
  link_use(node, index, value);
}

void value_replace(Value *old, Value *replacement) {
  if (old == replacement) return;
  ensure(old->type == replacement->type && shape_same(&old->shape, &replacement->shape));
  while (old->uses) node_set_input(old->uses->node, old->uses->index, replacement);
  if (!replacement->name) replacement->name = old->name;
  if (!replacement->joined) replacement->joined = old->joined;
}

void value_note_part(Value *whole, const Value *part) {
  const Origin origin = part->node->origin;
  const Joined alone = {part->name, origin.count ? origin.sources[origin.count - 1] : NULL, NULL};
  for (const Joined *tensor = part->joined ? part->joined : &alone; tensor && tensor->source; tensor = tensor->next) {
    const Joined link = {tensor->name, tensor->source, whole->joined};
    whole->joined = arena_copy(whole->node->graph->module->arena, &link, sizeof link);
  }
}

void node_remove(Node *node) {
  for (int i = 0; i < node->output_count; ++i) ensure(!node->outputs[i]->uses);
  for (int i = 0; i < node->input_count; ++i) unlink_use(node, i);
  unlink_node(node);
}

void node_move_before(Node *node, Node *place) {
  ensure(node != place && node->graph == place->graph);
  unlink_node(node);
  link_node(place->graph, node, place);
}

// ---- Origins ----

Origin origin_of_source(Module *module, const char *name, const char *op_type) {
  Source *source = arena_new(module->arena, Source, 1);
  *source = (Source){arena_string(module->arena, name), arena_string(module->arena, op_type)};
  const Source **sources = arena_new(module->arena, const Source *, 1);
  sources[0] = source;
  return (Origin){1, sources};
}

Origin origin_merge(Module *module, Origin a, Origin b) {
  enum { MOST_SOURCES = 256 }; // keeps long chains of merges linear
  if (!a.count) return b;
  if (!b.count || a.sources == b.sources || a.count >= MOST_SOURCES) return a;
  const Source **sources = arena_new(module->arena, const Source *, a.count + b.count);
  int count = 0;
  for (; count < a.count; ++count) sources[count] = a.sources[count];
  for (int j = 0; j < b.count && count < MOST_SOURCES; ++j) {
    int i = 0;
    while (i < a.count && a.sources[i] != b.sources[j]) ++i;
    if (i == a.count) sources[count++] = b.sources[j];
  }
  return (Origin){count, sources};
}

// ---- Questions about values ----

Node *value_sole_user(const Value *value) {
  for_each_use (use, value) {
    if (use->node != value->uses->node) return NULL;
  }
  return value->uses ? value->uses->node : NULL;
}

Value *beneath_views(Value *value) {
  while (value_is(value, OP_VIEW)) value = value->node->inputs[0];
  return value;
}

Value *value_view_source(Value *value, Strided *walk) {
  if (!value_is(value, OP_VIEW)) {
    *walk = strided_dense(&value->shape);
    return value;
  }
  *walk = value->node->as.view;
  Value *source = value->node->inputs[0];
  while (value_is(source, OP_VIEW) &&
         strided_compose(walk, &value->shape, &source->node->as.view, &source->shape, walk))
    source = source->node->inputs[0];
  return source;
}

const void *value_constant_data(Value *value, Strided *walk) {
  const Value *source = value_view_source(value, walk);
  return value_is(source, OP_CONSTANT) ? source->node->as.constant.data : NULL;
}

const void *value_uniform_element(Value *value) {
  value = beneath_views(value);
  return value_is(value, OP_CONSTANT) && size_is(shape_count(&value->shape), 1) ? value->node->as.constant.data : NULL;
}

bool value_is_uniform(Value *value, double number) {
  const void *element = value_uniform_element(value);
  return element && element_get_double(value->type, element, 0) == number;
}
