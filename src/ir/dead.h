#pragma once

#include "ir/graph.h"

// Removes the nodes that no output needs, but does not go into bodies. Checks stay, and so do reads, whose bounds are
// checks.
void graph_remove_dead_nodes(Arena *scratch, Graph *graph);
