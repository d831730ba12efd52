// The part of the zip format that NumPy writes: stored or deflated members, with or without 64-bit sizes.
#include <limits.h>
#include <string.h>
#define ZLIB_CONST
#include <zlib.h>

#include "cli/files/npy.h"

enum { END_RECORD = 0x06054b50, END_LOCATOR_64 = 0x07064b50, DIRECTORY_ENTRY = 0x02014b50, LOCAL_HEADER = 0x04034b50 };
enum { STORED = 0, DEFLATED = 8, BEST_DEFLATE_RATIO = 1032 };

typedef struct Archive {
  Bytes bytes;
  const char *path;
} Archive;

typedef struct Entry {
  uint64_t size, packed_size, offset, method, checksum;
} Entry;

static _Noreturn void refuse_damaged(const Archive *archive) { refuse("%s is damaged or cut short", archive->path); }

static const uint8_t *span(const Archive *archive, uint64_t offset, uint64_t size) {
  if (offset > archive->bytes.size || size > archive->bytes.size - offset) refuse_damaged(archive);
  return archive->bytes.data + offset;
}

static uint64_t field(const Archive *archive, uint64_t offset, size_t size) {
  uint64_t value = 0;
  memcpy(&value, span(archive, offset, size), size);
  return value;
}

static uint64_t find_directory(const Archive *archive) {
  uint64_t end = archive->bytes.size - 22;
  while (field(archive, end, 4) != END_RECORD) end--;
  if (end >= 20 && field(archive, end - 20, 4) == END_LOCATOR_64)
    return field(archive, field(archive, end - 12, 8) + 48, 8);
  return field(archive, end + 16, 4);
}

// Extra field 1 holds, in this order, the numbers that did not fit 32 bits.
static void read_wide_sizes(const Archive *archive, uint64_t at, uint64_t end, Entry *entry) {
  while (at + 4 <= end && field(archive, at, 2) != 1) at += 4 + field(archive, at + 2, 2);
  if (at + 4 > end) return;
  uint64_t *numbers[] = {&entry->size, &entry->packed_size, &entry->offset};
  at += 4;
  for (int i = 0; i < COUNT_OF(numbers); i++)
    if (*numbers[i] == UINT32_MAX) {
      *numbers[i] = field(archive, at, 8);
      at += 8;
    }
}

static uInt chunk(uint64_t bytes) { return bytes < UINT_MAX ? (uInt)bytes : UINT_MAX; }

static const uint8_t *expand(Arena *arena, const Archive *archive, const uint8_t *packed, const Entry *entry) {
  if (entry->size / BEST_DEFLATE_RATIO > entry->packed_size) refuse_damaged(archive);
  uint8_t *data = arena_new(arena, uint8_t, entry->size);
  z_stream stream = {.next_in = packed, .next_out = data};
  int status = inflateInit2(&stream, -MAX_WBITS);
  while (status == Z_OK) {
    stream.avail_in = chunk(entry->packed_size - stream.total_in);
    stream.avail_out = chunk(entry->size - stream.total_out);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  if (status == Z_MEM_ERROR) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  if (status != Z_STREAM_END || stream.total_out != entry->size) refuse_damaged(archive);
  return data;
}

static Bytes extract(Arena *arena, const Archive *archive, const Entry *entry) {
  uint64_t at = entry->offset;
  if (field(archive, at, 4) != LOCAL_HEADER) refuse_damaged(archive);
  at += 30 + field(archive, at + 26, 2) + field(archive, at + 28, 2);
  if (entry->method != STORED && entry->method != DEFLATED)
    refuse("%s is compressed in a way that NumPy does not write (method %d)", archive->path, (int)entry->method);
  const uint8_t *data = entry->method == STORED ? span(archive, at, entry->size)
                                                : expand(arena, archive, span(archive, at, entry->packed_size), entry);
  if (crc32_z(0, data, entry->size) != entry->checksum) refuse_damaged(archive);
  return (Bytes){data, entry->size};
}

NpzMembers npz_unpack(Arena *arena, Bytes bytes, const char *path) {
  if (!bytes_start_with(bytes, "PK")) refuse_contents(path, bytes, "a .npz file");
  const Archive *archive = &(Archive){bytes, path};
  NpzMembers members = {0};
  for (uint64_t at = find_directory(archive); field(archive, at, 4) == DIRECTORY_ENTRY;) {
    Entry entry = {.method = field(archive, at + 10, 2),
                   .checksum = field(archive, at + 16, 4),
                   .packed_size = field(archive, at + 20, 4),
                   .size = field(archive, at + 24, 4),
                   .offset = field(archive, at + 42, 4)};
    uint64_t length = field(archive, at + 28, 2), extras = at + 46 + length, end = extras + field(archive, at + 30, 2);
    const uint8_t *spelling = span(archive, at + 46, length);
    char *name = memcpy(arena_new(arena, char, length + 1), spelling, length);
    read_wide_sizes(archive, extras, end, &entry);
    at = end + field(archive, at + 32, 2);
    if (!path_has_extension(name, ".npy")) continue;
    name[strlen(name) - 4] = 0;
    vec_push(arena, &members, (NpzMember){name, extract(arena, archive, &entry)});
  }
  if (!members.count) refuse("%s holds no arrays", path);
  return members;
}
