#include "ir/mentions.h"

static void visit_each(const Size *sizes, int64_t count, SizeVisitor visit, void *argument) {
  for (int64_t i = 0; i < count; ++i) visit(argument, sizes[i]);
}

void node_visit_attribute_sizes(const Node *node, SizeVisitor visit, void *argument) {
  const Attributes *as = &node->as;
  switch (node->op) {
  case OP_SIZES: visit_each(as->sizes, shape_count(&node->outputs[0]->shape).constant, visit, argument); break;
  case OP_VIEW:
    visit(argument, as->view.offset);
    visit_each(as->view.strides, node->outputs[0]->shape.rank, visit, argument);
    break;
  case OP_PAD: visit_each(as->pad.before, node->outputs[0]->shape.rank, visit, argument); break;
  case OP_WINDOW: visit_each(as->pool.window.before, as->pool.window.rank, visit, argument); break;
  case OP_CONV: visit_each(as->conv.window.before, as->conv.window.rank, visit, argument); break;
  case OP_SUPPRESS: visit(argument, as->suppress.limit); break;
  case OP_CHECK: visit(argument, as->check.condition); break;
  case OP_LOOP: visit(argument, as->loop.trips); break;
  case OP_PLUGIN: visit(argument, as->plugin.workspace); break;
  case OP_ATTENTION:
    visit(argument, as->attention.causal_offset);
    visit(argument, as->attention.window_offset);
    break;
  default: break;
  }
}

typedef struct SymbolVisit {
  void (*visit)(void *argument, const Symbol *symbol);
  void *argument;
} SymbolVisit;

static bool visit_symbol(const Symbol *symbol, const void *argument) {
  const SymbolVisit *symbols = argument;
  if (symbol->late) symbols->visit(symbols->argument, symbol);
  return false;
}

static void visit_size(void *argument, Size size) {
  if (size_is_late(size)) size_any_symbol(size, visit_symbol, argument);
}

void node_visit_late_symbols(const Node *node, void (*visit)(void *argument, const Symbol *symbol), void *argument) {
  SymbolVisit symbols = {visit, argument};
  node_visit_attribute_sizes(node, visit_size, &symbols);
  for (int i = 0; i < node->output_count; ++i)
    visit_each(node->outputs[i]->shape.dims, node->outputs[i]->shape.rank, visit_size, &symbols);
}
