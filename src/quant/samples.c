// Fetching samples, and dealing their rows into batches of another size.
#include <inttypes.h>

#include "quant/rows.h"
#include "runner/tensors.h"

TensorSet sample_get(Arena *arena, const SampleSource *source, int64_t index) {
  if (index < source->added_count) return source->added[index];
  const ferrule_tensor *inputs = NULL;
  const int32_t count = source->fetch(source->user, index - source->added_count, &inputs);
  if (count < 0 || (count && !inputs))
    fail(FERRULE_CANCELLED, "the sample callback did not supply sample %" PRId64, index + 1);
  TensorSet sample = {arena_new(arena, NamedTensor, count), count};
  for (int i = 0; i < count; ++i) sample.items[i] = (NamedTensor){inputs[i].name, tensor_from_public(&inputs[i])};
  return sample;
}

TensorSet sample_keep(Arena *arena, const SampleSource *source, int64_t index) {
  const TensorSet sample = sample_get(arena, source, index);
  for (int i = 0; index >= source->added_count && i < sample.count; ++i)
    sample.items[i] =
        (NamedTensor){arena_string(arena, sample.items[i].name), tensor_clone(arena, &sample.items[i].tensor)};
  return sample;
}

static const NamedTensor *largest_input(TensorSet sample) {
  const NamedTensor *largest = NULL;
  for (int i = 0; i < sample.count; ++i)
    if (!largest || host_tensor_count(&sample.items[i].tensor) > host_tensor_count(&largest->tensor))
      largest = &sample.items[i];
  return largest;
}

int64_t sample_rows(TensorSet sample) {
  const NamedTensor *largest = largest_input(sample);
  return largest && largest->tensor.rank > 1 ? largest->tensor.dims[0] : 0;
}

int64_t rows_needed(const OnnxModel *model, const ImportOptions *import, TensorSet sample) {
  const int64_t rows = sample_rows(sample);
  if (!rows) return 0;
  const char *name = largest_input(sample)->name;
  int64_t needed = 0;
  for (const NamedRange *r = import->ranges; r && r < import->ranges + import->range_count; ++r) {
    if (strcmp(r->input, name) != 0 || r->range.rank < 1) continue;
    if (rows >= r->range.min[0] && rows <= r->range.max[0]) return 0;
    if (!needed) needed = rows < r->range.min[0] ? r->range.min[0] : r->range.max[0];
  }
  for (int i = 0; !needed && i < onnx_value_count(model, FERRULE_INPUT); ++i) {
    const ferrule_tensor_info info = onnx_value_info(model, FERRULE_INPUT, i);
    if (!strcmp(info.name, name) && info.kind == FERRULE_TENSOR && info.rank > 0 && info.dims[0] > 0)
      needed = info.dims[0];
  }
  return needed == rows ? 0 : needed;
}

static bool has_rows(const HostTensor *tensor, int64_t rows) { return tensor->rank && tensor->dims[0] == rows; }

static TensorSet empty_batch(Arena *arena, TensorSet like, int64_t count) {
  TensorSet batch = {arena_new(arena, NamedTensor, like.count), like.count};
  for (int i = 0; i < like.count; ++i) {
    HostTensor tensor = like.items[i].tensor;
    if (has_rows(&tensor, sample_rows(like))) {
      tensor.dims[0] = count;
      tensor.data = arena_alloc(arena, host_tensor_bytes(&tensor), 1);
    } else {
      tensor = tensor_clone(arena, &tensor);
    }
    batch.items[i] = (NamedTensor){arena_string(arena, like.items[i].name), tensor};
  }
  return batch;
}

static bool copy_rows(TensorSet batch, int64_t place, TensorSet sample, int64_t first, int64_t count) {
  for (const NamedTensor *to = batch.items; to < batch.items + batch.count; ++to) {
    const HostTensor *from = tensor_set_find(sample, to->name);
    if (!from) return false;
    if (!has_rows(from, sample_rows(sample))) continue;
    HostTensor row = *from;
    row.dims[0] = to->tensor.dims[0];
    if (row.type != to->tensor.type || !tensor_same_shape(&row, &to->tensor)) return false;
    const size_t bytes = host_tensor_bytes(from) / (size_t)from->dims[0];
    memcpy((char *)to->tensor.data + (size_t)place * bytes, (const char *)from->data + (size_t)first * bytes,
           (size_t)count * bytes);
  }
  return true;
}

TensorSet rows_gather(Arena *arena, const SampleSource *source, const int64_t *row_ends, int64_t first, int64_t count) {
  TensorSet batch = {0};
  bool alike = true;
  for (int64_t done = 0; alike && done < count;) {
    const int64_t row = (first + done) % row_ends[sample_count(source) - 1];
    int64_t index = 0;
    while (row_ends[index] <= row) ++index;
    const int64_t start = index ? row_ends[index - 1] : 0, taken = min_i64(count - done, row_ends[index] - row);
    Arena *scratch = arena_open();
    const TensorSet sample = sample_get(scratch, source, index);
    if (sample_rows(sample) != row_ends[index] - start)
      fail(FERRULE_INVALID_ARGUMENT, "the sample callback gave sample %" PRId64 " two different shapes", index + 1);
    if (!done) batch = empty_batch(arena, sample, count);
    alike = copy_rows(batch, done, sample, row - start, taken);
    arena_close(scratch);
    done += taken;
  }
  return alike ? batch : (TensorSet){0};
}

// The first samples, which have enough rows between them, or all.
static SampleSource count_rows(const SampleSource *source, int64_t enough, int64_t *row_ends) {
  int64_t count = 0;
  for (int64_t rows = 0; rows < enough && count < sample_count(source); ++count) {
    Arena *scratch = arena_open();
    row_ends[count] = rows += sample_rows(sample_get(scratch, source, count));
    arena_close(scratch);
  }
  SampleSource first = *source;
  first.added_count = (int)min_i64(count, source->added_count);
  first.fetched_count = count - first.added_count;
  return first;
}

int samples_for_guard(Arena *arena, const SampleSource *source, const OnnxModel *model, const ImportOptions *import,
                      TensorSet *samples, int most) {
  if (!sample_count(source)) return 0;
  const int64_t batch = rows_needed(model, import, sample_get(arena, source, 0));
  int count = 0;
  if (batch) {
    int64_t *row_ends = arena_new(arena, int64_t, sample_count(source));
    const SampleSource first = count_rows(source, checked_mul(batch, most), row_ends);
    for (; count < most && count * batch < row_ends[sample_count(&first) - 1]; ++count) {
      samples[count] = rows_gather(arena, &first, row_ends, count * batch, batch);
      if (!samples[count].count) break;
    }
    if (count) return count;
  }
  for (; count < most && count < sample_count(source); ++count) samples[count] = sample_keep(arena, source, count);
  return count;
}
