// What is known of a branch before it runs.
#pragma once

#include "ir/graph.h"

// True if the condition of an OP_IF is a size, so that the host can choose the branch without reading anything.
bool if_condition_size(const Node *node, Size *condition);
