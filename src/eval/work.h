// Estimates of the evaluator's work, made before it starts. A size that is not bound counts as 1.
#pragma once

#include "ir/graph.h"

double likely_extent(Size size, Bindings *bindings);
// Of the axes from `first_axis` on.
double likely_elements(const Value *value, int first_axis, Bindings *bindings);

// In operations of a matrix product. Bodies are not counted.
double node_operations(const Node *node, Bindings *bindings);
