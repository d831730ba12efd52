#include "plan/engine_file.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#include "base/table.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file's structures are read in place");

enum { FORMAT_VERSION = 1, SECTION_ALIGNMENT = 256, MOST_SECTIONS = 1024, SECTION_REQUIRED = 1 };
static const uint8_t MAGIC[8] = {0x89, 'F', 'E', 'R', 'R', 'U', 'L', 'E'};
static const uint8_t ZEROS[SECTION_ALIGNMENT];

typedef struct Header {
  uint8_t magic[8];
  uint32_t version, section_count;
  Digest checksum; // of the rest of the header, and the table
  uint64_t file_size;
  uint8_t reserved[24];
} Header;

typedef struct Entry {
  char name[24];
  uint32_t flags, reserved;
  uint64_t offset, size;
  Digest checksum;
} Entry;

_Static_assert(sizeof(Header) == 64 && sizeof(Entry) == 64, "the format fixes these sizes");

size_t pieces_size(const Pieces *pieces) {
  size_t size = 0;
  vec_each (piece, pieces) size += piece->size;
  return size;
}

void pieces_copy(const Pieces *pieces, void *to) {
  uint8_t *cursor = to;
  vec_each (piece, pieces) {
    if (piece->size) memcpy(cursor, piece->data, piece->size);
    cursor += piece->size;
  }
}

static size_t table_end(uint32_t section_count) { return sizeof(Header) + section_count * sizeof(Entry); }

static Digest table_checksum(const uint8_t *file, uint32_t section_count) {
  const size_t start = offsetof(Header, file_size);
  return digest_of(file + start, table_end(section_count) - start);
}

static bool same_digest(Digest a, Digest b) { return a.low == b.low && a.high == b.high; }

// ---- Writing ----

void engine_file_add(EngineFile *file, const char *name, bool required, Bytes content) {
  Section section = {.name = arena_string(file->arena, name), .required = required};
  vec_push(file->arena, &section.content, content);
  vec_push(file->arena, &file->sections, section);
}

static Digest pieces_checksum(const Pieces *pieces) {
  XXH3_state_t *state = XXH3_createState();
  if (!state) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  XXH3_128bits_reset(state);
  vec_each (piece, pieces) XXH3_128bits_update(state, piece->data, piece->size);
  const XXH128_hash_t hash = XXH3_128bits_digest(state);
  XXH3_freeState(state);
  return (Digest){hash.low64, hash.high64};
}

Pieces engine_file_write(const EngineFile *file) {
  const uint32_t count = (uint32_t)file->sections.count;
  ensure(count <= MOST_SECTIONS);
  size_t size = table_end(count);
  Header *header = arena_alloc(file->arena, size, 1);
  Pieces pieces = {0};
  vec_push(file->arena, &pieces, (Bytes){(const uint8_t *)header, size});
  Entry *entry = (Entry *)(header + 1);
  vec_each (section, &file->sections) {
    const size_t padding = -size % SECTION_ALIGNMENT;
    vec_push(file->arena, &pieces, (Bytes){ZEROS, padding});
    vec_each (piece, &section->content) vec_push(file->arena, &pieces, *piece);
    *entry = (Entry){.flags = section->required ? SECTION_REQUIRED : 0,
                     .offset = size + padding,
                     .size = pieces_size(&section->content),
                     .checksum = pieces_checksum(&section->content)};
    ensure(strlen(section->name) < sizeof entry->name);
    memcpy(entry->name, section->name, strlen(section->name));
    size = entry->offset + entry->size;
    ++entry;
  }
  *header = (Header){.version = FORMAT_VERSION, .section_count = count, .file_size = size};
  memcpy(header->magic, MAGIC, sizeof MAGIC);
  header->checksum = table_checksum((const uint8_t *)header, count);
  return pieces;
}

// ---- Reading ----

static bool starts_with(Bytes bytes, const void *prefix, size_t size) {
  return bytes.size >= size && !memcmp(bytes.data, prefix, size);
}

bool engine_file_recognise(Bytes bytes) { return starts_with(bytes, MAGIC, sizeof MAGIC); }

// A ModelProto starts with its IR version, a small number in field 1, and goes on with another of its fields.
static bool looks_like_onnx(Bytes bytes) {
  static const uint8_t next_fields[] = {0x12, 0x1A, 0x22, 0x28, 0x32, 0x3A, 0x42};
  return bytes.size > 2 && bytes.data[0] == 0x08 && bytes.data[1] < 64 &&
         memchr(next_fields, bytes.data[2], sizeof next_fields);
}

// Some tools put a length and a JSON description before a TensorRT plan.
static bool looks_like_tensorrt(Bytes bytes) {
  uint32_t length = 0;
  if (bytes.size > 4 && bytes.data[4] == '{') memcpy(&length, bytes.data, sizeof length);
  if (length && length < bytes.size - 4) bytes = (Bytes){bytes.data + 4 + length, bytes.size - 4 - length};
  return starts_with(bytes, "ftrt", 4) || starts_with(bytes, "ptrt", 4);
}

static const char *what_it_is(Bytes bytes) {
  static const char LFS[] = "version https://git-lfs";
  if (!bytes.size) return "it is empty";
  if (starts_with(bytes, "<!DOCTYPE", 9) || starts_with(bytes, "<!doctype", 9) || starts_with(bytes, "<html", 5))
    return "it is an HTML page";
  if (looks_like_tensorrt(bytes)) return "it is a TensorRT plan; build a Ferrule engine from the ONNX model instead";
  if (looks_like_onnx(bytes)) return "it is an ONNX model; build an engine from it first";
  if (starts_with(bytes, LFS, strlen(LFS))) return "it is a Git LFS pointer; fetch the file with 'git lfs pull'";
  return "it does not start with an engine's signature";
}

static Header read_header(Bytes bytes) {
  if (!engine_file_recognise(bytes)) fail(FERRULE_INVALID_ENGINE, "not a Ferrule engine: %s", what_it_is(bytes));
  Header header;
  if (bytes.size < sizeof header) fail(FERRULE_INVALID_ENGINE, "the engine is truncated within its header");
  memcpy(&header, bytes.data, sizeof header);
  if (header.version != FORMAT_VERSION)
    fail(FERRULE_INVALID_ENGINE,
         "the engine has format version %" PRIu32 ", and Ferrule " FERRULE_VERSION
         " reads version %d: it is damaged or from a later release",
         header.version, FORMAT_VERSION);
  if (header.section_count > MOST_SECTIONS || table_end(header.section_count) > bytes.size)
    fail(FERRULE_INVALID_ENGINE, "the engine is truncated or damaged: its table of sections runs past its end");
  if (!same_digest(header.checksum, table_checksum(bytes.data, header.section_count)))
    fail(FERRULE_INVALID_ENGINE, "the engine is damaged: its header has the wrong checksum");
  if (header.file_size != bytes.size)
    fail(FERRULE_INVALID_ENGINE, "the engine is %s: it has %zu bytes and should have %" PRIu64,
         bytes.size < header.file_size ? "truncated" : "damaged", bytes.size, header.file_size);
  return header;
}

static bool is_section_name(const Entry *entry) {
  const size_t length = strnlen(entry->name, sizeof entry->name);
  for (size_t i = 0; i < length; ++i)
    if (entry->name[i] < ' ' || entry->name[i] > '~') return false;
  return length && length < sizeof entry->name;
}

static bool is_among(const char *name, const char *const *names, int count) {
  for (int i = 0; i < count; ++i)
    if (!strcmp(name, names[i])) return true;
  return false;
}

// Sections follow each other with only zeros between them, so that every byte of the file is checked.
static Bytes read_section(const Entry *entry, Bytes bytes, size_t previous_end) {
  const size_t padding = -previous_end % SECTION_ALIGNMENT;
  if (entry->offset != previous_end + padding || entry->offset > bytes.size ||
      entry->size > bytes.size - entry->offset || memcmp(bytes.data + previous_end, ZEROS, padding) != 0)
    fail(FERRULE_INVALID_ENGINE, "the engine is damaged: section '%s' is out of place", entry->name);
  const Bytes content = {bytes.data + entry->offset, entry->size};
  if (!same_digest(entry->checksum, digest_of(content.data, content.size)))
    fail(FERRULE_INVALID_ENGINE, "the engine is damaged: section '%s' has the wrong checksum", entry->name);
  return content;
}

EngineFile engine_file_read(Arena *arena, Bytes bytes, const char *const *known, int known_count) {
  static const char *const plan_sections[] = {"plan", "kernels", "weights"};
  const Header header = read_header(bytes);
  EngineFile file = {.arena = arena};
  size_t end = table_end(header.section_count);
  for (uint32_t i = 0; i < header.section_count; ++i) {
    Entry entry;
    memcpy(&entry, bytes.data + table_end(i), sizeof entry);
    if (!is_section_name(&entry) || engine_file_find(&file, entry.name).data)
      fail(FERRULE_INVALID_ENGINE, "the engine is damaged: section %" PRIu32 " has no name of its own", i);
    const bool required = entry.flags & SECTION_REQUIRED;
    if (required && !is_among(entry.name, known, known_count) &&
        !is_among(entry.name, plan_sections, COUNT_OF(plan_sections)))
      fail(FERRULE_INVALID_ENGINE,
           "the engine needs section '%s', which Ferrule " FERRULE_VERSION " does not know: use a later release",
           entry.name);
    engine_file_add(&file, entry.name, required, read_section(&entry, bytes, end));
    end = entry.offset + entry.size;
  }
  if (end != bytes.size) fail(FERRULE_INVALID_ENGINE, "the engine is damaged: bytes follow its last section");
  return file;
}

Bytes engine_file_find(const EngineFile *file, const char *name) {
  vec_each (section, &file->sections) {
    if (!strcmp(section->name, name) && section->content.count == 1) return section->content.items[0];
  }
  return (Bytes){0};
}
