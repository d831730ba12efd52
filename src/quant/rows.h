// Runs a model over the samples. Where the model treats the rows of a batch apart, each row is a unit of its own, so
// that memory is bounded whatever the batch. On the host each thread takes units of its own; a GPU takes several at
// once.
#pragma once

#include "quant/quant.h"
#include "runner/shapes.h"

enum { MOST_PACKED = 16 };

// A unit is a row, a batch dealt from rows, or a sample as it came.
typedef struct Units {
  const OnnxModel *model;
  const SampleSource *source;
  ImportOptions import;
  Module *module; // without a scheme
  RunnerGpu *gpu; // NULL if they run on the host
  int pack;       // the units of one run
  bool *splits;   // for each output, whether it has a part for each of them
  bool all_alike; // every unit is the same as the first
  int64_t count;
  int64_t rows_each; // 0 for samples as they came
  int64_t *row_ends; // for each sample, the number of rows up to its end
  Cost cost;         // of a run
  Reporter *reporter;
} Units;

// Checks every sample. Fails, naming it, if one does not suit the model or is not finite, and if all are
// blank.
Units *units_create(Arena *arena, const QuantRequest *request, const SampleSource *source);

// The unit's inputs, in the order of the signature.
HostTensor *unit_inputs(Arena *arena, const Units *units, int64_t unit);

// For messages: the sample that the unit starts in, counting from 1.
int64_t unit_sample(const Units *units, int64_t unit);

// How many runs may go on at once.
int units_width(const Units *units);
// Calls `lane` that many times at once, or `most` if that is fewer. A GPU's one lane is on the calling thread.
void units_share_out(const Units *units, int64_t most, void (*lane)(void *argument, int64_t index), void *argument);

// Runs from 1 to `pack` units, and sets each one's outputs, which last until the runner's next run.
void units_run(Arena *arena, const Units *units, Runner *runner, const HostTensor *const *inputs, int count,
               EvalOptions options, HostTensor **outputs);
