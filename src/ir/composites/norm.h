// Recognises a normalisation among the primitives, whichever operator or spelling it was imported from.
#pragma once

#include "ir/graph.h"

enum { MOST_NORM_NODES = 24 };

// output = d / sqrt(mean(d * d) + epsilon), where d is the input less its mean if `centres`, and otherwise the input.
typedef struct Norm {
  Value *input, *output;
  unsigned axes; // that the means are over, a bit each
  bool centres;
  float epsilon;
  // All that lies between the input and the output, views included. Nothing else reads any of them but the output.
  Node *nodes[MOST_NORM_NODES];
  int node_count;
} Norm;

bool match_norm(Value *output, Norm *norm);

// Sees the norm's elements, in their order, as a batch of images of this shape with its channels on `channel_axis`,
// which is 1 or the last. Returns the number of groups of channels if the statistics are those of one group of one
// image, as in GroupNorm and InstanceNorm. Returns 0 otherwise.
int64_t norm_groups(const Norm *norm, const Shape *images, int channel_axis);

// If the value is a sum divided by its number of terms, returns the node that sums.
const Node *sum_of_mean(Value *value);

// True for a view that shows all of its source in the same order.
bool value_is_reshape(const Value *value);
