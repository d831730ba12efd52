#include "runner/samples.h"

#include <inttypes.h>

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

TensorSet sample_copy(Arena *arena, TensorSet sample) {
  TensorSet copy = {arena_new(arena, NamedTensor, sample.count), sample.count};
  for (int i = 0; i < sample.count; ++i)
    copy.items[i] =
        (NamedTensor){arena_string(arena, sample.items[i].name), tensor_clone(arena, &sample.items[i].tensor)};
  return copy;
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

static bool is_alike(TensorSet batch, TensorSet sample) {
  for (const NamedTensor *to = batch.items; to < batch.items + batch.count; ++to) {
    const HostTensor *from = tensor_set_find(sample, to->name);
    if (!from) return false;
    HostTensor resized = *from;
    if (has_rows(from, sample_rows(sample))) resized.dims[0] = sample_rows(batch);
    if (resized.type != to->tensor.type || !tensor_same_shape(&resized, &to->tensor)) return false;
    // An input without rows is one for the whole batch.
    if (!has_rows(from, sample_rows(sample)) && memcmp(from->data, to->tensor.data, host_tensor_bytes(from)) != 0)
      return false;
  }
  return sample_rows(sample) > 0;
}

static void copy_rows(TensorSet batch, int64_t place, TensorSet sample, int64_t first, int64_t count) {
  for (const NamedTensor *to = batch.items; to < batch.items + batch.count; ++to) {
    const HostTensor *from = tensor_set_find(sample, to->name);
    if (!has_rows(from, sample_rows(sample))) continue;
    const size_t bytes = host_tensor_bytes(from) / (size_t)from->dims[0];
    if (bytes)
      memcpy((char *)to->tensor.data + (size_t)place * bytes, (const char *)from->data + (size_t)first * bytes,
             (size_t)count * bytes);
  }
}

TensorSet rows_deal(Arena *arena, const SampleSource *source, RowCursor *cursor, int64_t count, int64_t *distinct) {
  TensorSet batch = {0};
  int64_t done = 0;
  for (bool alike = true; alike && done < count && cursor->sample < sample_count(source);) {
    Arena *scratch = arena_open();
    const TensorSet sample = sample_get(scratch, source, cursor->sample);
    const int64_t rows = sample_rows(sample), taken = min_i64(count - done, rows - cursor->row);
    if (!done && taken <= 0)
      fail(FERRULE_INVALID_ARGUMENT, "the sample callback gave sample %" PRId64 " two different shapes",
           cursor->sample + 1);
    if (!done) batch = empty_batch(arena, sample, count);
    alike = !done || is_alike(batch, sample);
    if (alike) {
      copy_rows(batch, done, sample, cursor->row, taken);
      done += taken;
      cursor->row += taken;
      if (cursor->row == rows) *cursor = (RowCursor){cursor->sample + 1, 0};
    }
    arena_close(scratch);
  }
  if (distinct) *distinct = done;
  for (; done && done < count; done *= 2) copy_rows(batch, done, batch, 0, min_i64(done, count - done));
  return batch;
}

TensorSet sample_next(Arena *arena, const SampleSource *source, RowCursor *cursor, const OnnxModel *model,
                      const ImportOptions *import) {
  const TensorSet sample = sample_get(arena, source, cursor->sample);
  const int64_t needed = rows_needed(model, import, sample);
  if (needed || cursor->row) return rows_deal(arena, source, cursor, needed ? needed : sample_rows(sample), NULL);
  return cursor->sample++ < source->added_count ? sample : sample_copy(arena, sample);
}
