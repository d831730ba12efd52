// Puts a graph's nodes in an order in which they can run. One that already is in order stays as it is.
#include "onnx/format/model.h"

typedef enum Progress { UNSEEN, OPEN, PLACED } Progress;

typedef struct Visit {
  const OnnxNode *node;
  Vec(const char *) reads; // its inputs, and what its subgraphs take from outside
  int next_read;
  Progress progress;
  struct Visit *reader; // the one that waits for it
} Visit;

typedef struct Sorter {
  Arena *arena;
  OnnxGraph *graph;
  Table producers; // name -> Visit
  Table given;     // inputs, initializers and outer names
  OnnxNode *sorted;
  int placed;
} Sorter;

static void begin_visit(Sorter *sorter, Visit *visit, const OnnxNode *node) {
  Arena *scratch = sorter->producers.arena;
  visit->node = node;
  for (int i = 0; i < node->input_count; ++i)
    if (*node->inputs[i]) vec_push(scratch, &visit->reads, node->inputs[i]);
  for (int i = 0; i < node->attribute_count; ++i) {
    if (!node->attributes[i].graph) continue;
    vec_each (name, &node->attributes[i].graph->outer_names) vec_push(scratch, &visit->reads, *name);
  }
  for (int i = 0; i < node->output_count; ++i) {
    const char *name = node->outputs[i];
    if (!*name) continue;
    if (table_get_string(&sorter->producers, name) || table_get_string(&sorter->given, name))
      fail(FERRULE_INVALID_MODEL, "node '%s' (%s) defines '%s', which is already defined", node->name, node->op_type,
           name);
    table_put_string(&sorter->producers, name, visit);
  }
}

static Visit *find_producer(Sorter *sorter, const char *name) {
  Visit *producer = table_get_string(&sorter->producers, name);
  if (!producer && !table_get_string(&sorter->given, name)) {
    table_put_string(&sorter->given, name, name);
    vec_push(sorter->arena, &sorter->graph->outer_names, name);
  }
  return producer;
}

// Depth first, without recursion: chains may be as long as the graph.
static void place(Sorter *sorter, Visit *visit) {
  while (visit && visit->progress != PLACED) {
    visit->progress = OPEN;
    if (visit->next_read == visit->reads.count) {
      visit->progress = PLACED;
      sorter->sorted[sorter->placed++] = *visit->node;
      visit = visit->reader;
      continue;
    }
    Visit *producer = find_producer(sorter, visit->reads.items[visit->next_read++]);
    if (!producer || producer->progress == PLACED) continue;
    if (producer->progress == OPEN)
      fail(FERRULE_INVALID_MODEL, "the graph has a cycle through node '%s' (%s)", visit->node->name,
           visit->node->op_type);
    producer->reader = visit;
    visit = producer;
  }
}

void graph_put_in_order(Arena *arena, OnnxGraph *graph) {
  Arena *scratch = arena_open();
  Sorter sorter = {arena, graph, {.arena = scratch}, {.arena = scratch}, NULL, 0};
  sorter.sorted = arena_new(scratch, OnnxNode, graph->node_count);
  for (int i = 0; i < graph->input_count; ++i) {
    if (table_get_string(&sorter.given, graph->inputs[i].name))
      fail(FERRULE_INVALID_MODEL, "two inputs are named '%s'", graph->inputs[i].name);
    table_put_string(&sorter.given, graph->inputs[i].name, graph);
  }
  for (int i = 0; i < graph->initializer_count; ++i)
    table_put_string(&sorter.given, graph->initializers[i].name, graph);
  Visit *visits = arena_new(scratch, Visit, graph->node_count);
  for (int i = 0; i < graph->node_count; ++i) begin_visit(&sorter, &visits[i], &graph->nodes[i]);
  for (int i = 0; i < graph->node_count; ++i) place(&sorter, &visits[i]);
  for (int i = 0; i < graph->output_count; ++i) find_producer(&sorter, graph->outputs[i].name);
  for (int i = 0; i < graph->node_count; ++i) graph->nodes[i] = sorter.sorted[i];
  arena_close(scratch);
}

Table onnx_tensor_names(Arena *arena, const OnnxModel *model) {
  const OnnxGraph *graph = &model->graph;
  Table names = {.arena = arena};
  for (int i = 0; i < graph->input_count; ++i) table_put_string(&names, graph->inputs[i].name, graph->inputs[i].name);
  for (int i = 0; i < graph->initializer_count; ++i)
    table_put_string(&names, graph->initializers[i].name, graph->initializers[i].name);
  for (int i = 0; i < graph->node_count; ++i)
    for (int j = 0; j < graph->nodes[i].output_count; ++j)
      table_put_string(&names, graph->nodes[i].outputs[j], graph->nodes[i].outputs[j]);
  return names;
}
