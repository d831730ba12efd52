// The graph as text for people: a line for each node, as in `%4 = map.add %2, %3 : float32[8, 64]`.
#pragma once

#include "ir/graph.h"

// One line, without its bodies or a newline.
void node_print(Text *text, const Node *node);
void module_print(Text *text, const Module *module);
