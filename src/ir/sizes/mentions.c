#include "ir/sizes/mentions.h"

typedef void (*PlaceVisitor)(void *argument, Size *place);

static void visit_each(Size *sizes, int64_t count, PlaceVisitor visit, void *argument) {
  for (int64_t i = 0; i < count; ++i) visit(argument, &sizes[i]);
}

static void visit_attributes(Node *node, PlaceVisitor visit, void *argument) {
  Attributes *as = &node->as;
  switch (node->op) {
  case OP_SIZES: visit_each((Size *)as->sizes, shape_count(&node->outputs[0]->shape).constant, visit, argument); break;
  case OP_VIEW:
    visit(argument, &as->view.offset);
    visit_each(as->view.strides, node->outputs[0]->shape.rank, visit, argument);
    break;
  case OP_PAD: visit_each(as->pad.before, node->outputs[0]->shape.rank, visit, argument); break;
  case OP_WINDOW: visit_each(as->pool.window.before, as->pool.window.rank, visit, argument); break;
  case OP_CONV: visit_each(as->conv.window.before, as->conv.window.rank, visit, argument); break;
  case OP_SUPPRESS: visit(argument, &as->suppress.limit); break;
  case OP_CHECK: visit(argument, &as->check.condition); break;
  case OP_LOOP: visit(argument, &as->loop.trips); break;
  case OP_PLUGIN: visit(argument, &as->plugin.workspace); break;
  case OP_ATTENTION:
    visit(argument, &as->attention.causal_offset);
    visit(argument, &as->attention.window_offset);
    break;
  default: break;
  }
}

typedef struct SizeVisit {
  SizeVisitor visit;
  void *argument;
} SizeVisit;

static void read_place(void *argument, Size *place) {
  const SizeVisit *sizes = argument;
  sizes->visit(sizes->argument, *place);
}

void node_visit_attribute_sizes(const Node *node, SizeVisitor visit, void *argument) {
  visit_attributes((Node *)node, read_place, &(SizeVisit){visit, argument});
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
    for (int axis = 0; axis < node->outputs[i]->shape.rank; ++axis)
      visit_size(&symbols, node->outputs[i]->shape.dims[axis]);
}

typedef struct Substitution {
  Size (*replace)(const Symbol *symbol, void *argument);
  void *argument;
} Substitution;

static void substitute_place(void *argument, Size *place) {
  const Substitution *s = argument;
  *place = size_substitute(*place, s->replace, s->argument);
}

static void substitute_graph(Graph *graph, Substitution *s) {
  for_each_node (node, graph) {
    visit_attributes(node, substitute_place, s);
    for (int i = 0; i < node->output_count; ++i)
      visit_each(node->outputs[i]->shape.dims, node->outputs[i]->shape.rank, substitute_place, s);
    for (int i = 0; i < 2 && node->bodies[i]; ++i) substitute_graph(node->bodies[i], s);
  }
}

void module_substitute(Module *module, Size (*replace)(const Symbol *symbol, void *argument), void *argument) {
  Substitution s = {replace, argument};
  substitute_graph(module->graph, &s);
  vec_each (port, &module->signature.inputs) visit_each(port->shape.dims, port->shape.rank, substitute_place, &s);
  vec_each (port, &module->signature.outputs) visit_each(port->shape.dims, port->shape.rank, substitute_place, &s);
}
