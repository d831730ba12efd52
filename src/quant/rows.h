// Runs a model on the host over the samples. Where the model treats the rows of a batch apart it is imported for one
// row, so that memory is bounded whatever the batch, and each thread takes rows of its own.
#pragma once

#include "quant/quant.h"

// A unit is what one run takes: a row, a batch dealt from rows, or a sample as it came.
typedef struct Units {
  const OnnxModel *model;
  const SampleSource *source;
  ImportOptions import;
  Module *module; // without a scheme
  int64_t count;
  int64_t rows_each; // 0 for samples as they came
  int64_t *row_ends; // for each sample, the number of rows up to its end
  double bytes_each; // that a run needs
  Reporter *reporter;
} Units;

// Checks every sample. Fails, naming it, if one does not suit the model or is not finite.
Units *units_create(Arena *arena, const QuantRequest *request);

// The unit's inputs, in the order of the signature.
HostTensor *unit_inputs(Arena *arena, const Units *units, int64_t unit);

// For messages: the sample that the unit starts in, counting from 1.
int64_t unit_sample(const Units *units, int64_t unit);

// How many runs may go on at once.
int units_width(const Units *units);

// ---- For samples.c and rows.c ----

// `count` rows from `first` on, going round after the last. `row_ends` is as above. Returns an empty set if the rows'
// shapes differ.
TensorSet rows_gather(Arena *arena, const SampleSource *source, const int64_t *row_ends, int64_t first, int64_t count);
