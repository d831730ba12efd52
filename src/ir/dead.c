#include "ir/dead.h"

#include "base/table.h"
#include "ir/sizes/mentions.h"

static void note_symbol(void *mentioned, const Symbol *symbol) { table_put_pointer(mentioned, symbol, symbol); }

static void note_mentions(Table *mentioned, const Node *node) {
  node_visit_late_symbols(node, note_symbol, mentioned);
  for (int i = 0; i < 2 && node->bodies[i]; ++i) {
    for_each_node (inner, node->bodies[i]) note_mentions(mentioned, inner);
  }
}

static bool is_needed(const Table *mentioned, const Node *node) {
  if (node->op == OP_INPUT || node->op == OP_OUTPUT || node->op == OP_CHECK || node->op == OP_READ) return true;
  for (int i = 0; i < node->output_count; ++i)
    if (node->outputs[i]->uses) return true;
  vec_each (symbol, &node->binds) {
    if (table_get_pointer(mentioned, *symbol)) return true;
  }
  return false;
}

void graph_remove_dead_nodes(Arena *scratch, Graph *graph) {
  Table mentioned = {.arena = scratch};
  for_each_node_backwards (node, graph) {
    if (is_needed(&mentioned, node))
      note_mentions(&mentioned, node);
    else
      node_remove(node);
  }
}
