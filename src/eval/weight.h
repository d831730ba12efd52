// Reading part of a weight (see ir/weight.h) without computing the rest of it.
#pragma once

#include "eval/tensor.h"
#include "ir/weight.h"

// The elements at start + i * step along each axis. A step of 0 counts as 1.
typedef struct WeightPart {
  int64_t start[MAX_RANK], step[MAX_RANK];
} WeightPart;

// Fills `to`, which has the weight's rank, the extents of the part, any strides and any type that the elements are to
// be cast to. Fields other than the values need a quantised weight. Scratch memory of a few times the part's size comes
// from `memory`, and goes back to it. Threads that have a Memory each may read at once.
void weight_read(Memory *memory, Value *weight, WeightField field, const WeightPart *part, const Tensor *to);

// Fills a tensor of the whole weight's extents, in bands on all threads. An axis that only repeats may have extent 1.
void weight_read_whole(Value *weight, const Tensor *to);

// The largest finite magnitude among the weight's values.
double weight_magnitude(Value *weight);

// Lets the system take back the memory of the mapped files that the weight lies in. It can still be read.
void weight_release_pages(Value *weight);
