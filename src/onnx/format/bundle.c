// A model and its external data as one run of bytes. Numbers are 64-bit and little-endian:
//   the number of entries; an Entry for each; their names and contents. The first entry is the model.
#include "onnx/format/model.h"

enum { CONTENT_ALIGNMENT = 64 };

// Offsets count from the start of the bundle. A name ends in a zero byte, which its size includes.
typedef struct Entry {
  uint64_t name_offset, name_size, offset, size;
} Entry;

static ExternalFile file_at(const OnnxModel *model, int index) {
  return index ? *model->files.all.items[index - 1] : (ExternalFile){"", model->bytes, NULL};
}

Bytes onnx_bundle(Arena *arena, const OnnxModel *model) {
  const int count = model->files.all.count + 1;
  const uint64_t stored_count = (uint64_t)count;
  Entry *entries = arena_new(arena, Entry, count);
  uint64_t end = sizeof stored_count + stored_count * sizeof *entries;
  for (int i = 0; i < count; ++i) {
    const ExternalFile file = file_at(model, i);
    const uint64_t name_size = strlen(file.location) + 1;
    entries[i] =
        (Entry){end, name_size, (uint64_t)round_up((int64_t)(end + name_size), CONTENT_ALIGNMENT), file.bytes.size};
    end = entries[i].offset + entries[i].size;
  }
  uint8_t *bundle = arena_alloc(arena, end, 1);
  memcpy(bundle, &stored_count, sizeof stored_count);
  memcpy(bundle + sizeof stored_count, entries, stored_count * sizeof *entries);
  for (int i = 0; i < count; ++i) {
    const ExternalFile file = file_at(model, i);
    memcpy(bundle + entries[i].name_offset, file.location, entries[i].name_size);
    memcpy(bundle + entries[i].offset, file.bytes.data, entries[i].size);
  }
  return (Bytes){bundle, end};
}

static _Noreturn void fail_damaged(const char *name) {
  fail(FERRULE_INVALID_ENGINE, "%s: the stored model is damaged", name);
}

static Bytes part_of(Bytes bundle, uint64_t offset, uint64_t size, const char *name) {
  if (offset > bundle.size || size > bundle.size - offset) fail_damaged(name);
  return (Bytes){bundle.data + offset, size};
}

OnnxModel *onnx_unbundle(Arena *arena, Bytes bundle, const char *name) {
  ExternalFiles files = {.arena = arena, .by_location.arena = arena};
  Bytes model = {0};
  uint64_t count;
  memcpy(&count, part_of(bundle, 0, sizeof count, name).data, sizeof count);
  if (!count) fail_damaged(name);
  for (uint64_t i = 0; i < count; ++i) {
    Entry entry;
    memcpy(&entry, part_of(bundle, sizeof count + i * sizeof entry, sizeof entry, name).data, sizeof entry);
    const Bytes location = part_of(bundle, entry.name_offset, entry.name_size, name);
    const Bytes content = part_of(bundle, entry.offset, entry.size, name);
    if (!location.size || location.data[location.size - 1]) fail_damaged(name);
    if (i)
      external_add(&files, (const char *)location.data, content);
    else
      model = content;
  }
  return model_parse(model, name, files);
}
