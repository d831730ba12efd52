// How values pass into the bodies of OP_IF and OP_LOOP.
#pragma once

#include "ir/graph.h"

// The value of the enclosing graph that an input of a body starts from.
static inline Value *body_input_source(const Value *input) {
  const Graph *body = input->node->graph;
  const Node *owner = body->owner;
  int index = 0;
  while (body->inputs.items[index] != input) ++index;
  if (owner->op == OP_IF) index += 1 + (body == owner->bodies[1] ? owner->bodies[0]->inputs.count : 0);
  return owner->inputs[index];
}
