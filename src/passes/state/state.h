// State: outputs that are the next values of inputs, and stay where they lie from run to run. See StateLayout.
#pragma once

#include "ir/graph.h"

typedef struct StatePair {
  const char *input, *output;
} StatePair;

typedef struct StateRequest {
  bool automatic; // also find the pairs of past and present
  Vec(StatePair) pairs;
} StateRequest;

// Finds the parts of the state and lists them in the signature, whose ports stay the model's. The extents that state
// ties together become one: all pasts have one length, and a mask over the past and the new rows has their sum. The
// module computes what it did for such shapes, so it can be the reference. The pass 'state' then makes it resident.
// Does nothing if the request is empty, and fails if it cannot be met.
void state_prepare(Module *module, const StateRequest *request);
