// A .npz file is a zip archive of .npy files.
#include <string.h>
#include <zip.h>

#include "cli/files/npy.h"

// No deflated member is smaller than this share of its content, so a larger claim is refused before memory is taken.
enum { BEST_DEFLATE_RATIO = 1032 };

static _Noreturn void refuse_archive(const char *path, int code) {
  if (code == ZIP_ER_MEMORY) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  if (code == ZIP_ER_COMPNOTSUPP || code == ZIP_ER_NOPASSWD || code == ZIP_ER_ENCRNOTSUPP)
    refuse("%s is encrypted, or compressed in a way that NumPy does not write", path);
  refuse("%s is damaged or cut short", path);
}

static void discard_archive(void *archive) { zip_discard(archive); }

static zip_t *open_archive(Arena *arena, Bytes bytes, const char *path) {
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t *source = zip_source_buffer_create(bytes.data, bytes.size, 0, &error);
  zip_t *archive = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : NULL;
  const int code = zip_error_code_zip(&error);
  zip_error_fini(&error);
  if (!archive) {
    zip_source_free(source);
    refuse_archive(path, code);
  }
  arena_defer(arena, discard_archive, archive);
  return archive;
}

// libzip compares the checksum when a read meets the member's end, so one byte more is asked for.
static Bytes extract(Arena *arena, zip_t *archive, const zip_stat_t *member, const char *path) {
  uint8_t *data = arena_new(arena, uint8_t, member->size + 1);
  zip_file_t *file = zip_fopen_index(archive, member->index, 0);
  if (!file) refuse_archive(path, zip_error_code_zip(zip_get_error(archive)));
  const bool whole =
      zip_fread(file, data, member->size) == (zip_int64_t)member->size && !zip_fread(file, data + member->size, 1);
  const int code = zip_fclose(file);
  if (!whole || code) refuse_archive(path, code);
  return (Bytes){data, member->size};
}

NpzMembers npz_unpack(Arena *arena, Bytes bytes, const char *path) {
  if (!bytes_start_with(bytes, "PK")) refuse_contents(path, bytes, "a .npz file");
  zip_t *archive = open_archive(arena, bytes, path);
  NpzMembers members = {0};
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive, 0); i++) {
    zip_stat_t member;
    if (zip_stat_index(archive, (zip_uint64_t)i, ZIP_FL_ENC_RAW, &member) ||
        member.size / BEST_DEFLATE_RATIO > bytes.size)
      refuse_archive(path, ZIP_ER_INCONS);
    // macOS adds a hidden file of the same name for each one that it packs.
    if (!path_has_extension(member.name, ".npy") || !strncmp(member.name, "__MACOSX/", strlen("__MACOSX/"))) continue;
    const char *name = arena_printf(arena, "%.*s", (int)(strlen(member.name) - strlen(".npy")), member.name);
    vec_push(arena, &members, (NpzMember){name, extract(arena, archive, &member, path)});
  }
  if (!members.count) refuse("%s holds no arrays", path);
  return members;
}
