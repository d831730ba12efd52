// The sizes that a node mentions.
#pragma once

#include "ir/graph.h"

typedef void (*SizeVisitor)(void *argument, Size size);

// Visits the sizes in the node's attributes, always in the same order. Shapes and bodies are not visited.
void node_visit_attribute_sizes(const Node *node, SizeVisitor visit, void *argument);

// Visits each late symbol in the node's attributes and in its outputs' shapes, perhaps more than once.
void node_visit_late_symbols(const Node *node, void (*visit)(void *argument, const Symbol *symbol), void *argument);

// Works every size of the module and of its signature out again, as size_substitute does.
void module_substitute(Module *module, Size (*replace)(const Symbol *symbol, void *argument), void *argument);
