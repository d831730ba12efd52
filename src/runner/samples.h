// The caller's samples of a model's inputs. They are fetched one at a time, so their number takes no memory.
#pragma once

#include "onnx/onnx.h"

// The samples that were added, and then those of the callback.
typedef struct SampleSource {
  const TensorSet *added;
  int added_count;
  ferrule_sample_fn fetch;
  void *user;
  int64_t fetched_count;
} SampleSource;

static inline int64_t sample_count(const SampleSource *source) { return source->added_count + source->fetched_count; }

// What it gives lasts until the next call.
TensorSet sample_get(Arena *arena, const SampleSource *source, int64_t index);
TensorSet sample_copy(Arena *arena, TensorSet sample);

// The first extent of the sample's largest input, if that has more axes; or 0.
int64_t sample_rows(TensorSet sample);

// The rows that the model needs in each batch, if the sample's will not do; or 0.
int64_t rows_needed(const OnnxModel *model, const ImportOptions *import, TensorSet sample);

// A place among the samples' rows.
typedef struct RowCursor {
  int64_t sample, row;
} RowCursor;

// A batch of `count` rows from the cursor on, which moves past them. Where the samples end or change their shape
// before it is full, it repeats its rows. Unless it is NULL, `*distinct` is how many it took.
TensorSet rows_deal(Arena *arena, const SampleSource *source, RowCursor *cursor, int64_t count, int64_t *distinct);

// The next sample as it is or, where the model needs another batch, rows dealt into one. It lasts as long as the arena.
TensorSet sample_next(Arena *arena, const SampleSource *source, RowCursor *cursor, const OnnxModel *model,
                      const ImportOptions *import);
