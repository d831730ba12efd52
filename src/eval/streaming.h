// Nodes that read a large weight a part at a time, so that the whole of it is never computed: a matmul takes its second
// operand in bands of columns, and a gather takes the rows that it is asked for.
#pragma once

#include "eval/compute.h"

// The operand that the node could read in that way, if it were a large weight; or -1.
int streamed_operand(const Node *node);

// Like compute_node. The tensor of the streamed operand has its extents, and no data.
Tensor compute_streaming(const Machine *machine, const Node *node, const Tensor *inputs);
