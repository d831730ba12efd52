// The files that hold a model's external data.
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "onnx/format/model.h"

static const char *real_path(Arena *arena, const char *path) {
  char resolved[PATH_MAX], reason[128];
  if (!realpath(path, resolved))
    fail(FERRULE_IO_ERROR, "cannot open the external data %s: %s", path, strerror_r(errno, reason, sizeof reason));
  return arena_string(arena, resolved);
}

static bool lies_within(const char *path, const char *folder) {
  const size_t length = strlen(folder);
  return !strncmp(path, folder, length) && (path[length] == '/' || folder[length - 1] == '/');
}

// A hub's cache keeps a model in REPOSITORY/snapshots/REVISION, as links into REPOSITORY/blobs.
static bool is_blob_of_snapshot(Arena *arena, const char *path, const char *folder) {
  for (const char *at = strstr(folder, "/snapshots/"); at; at = strstr(at + 1, "/snapshots/"))
    if (lies_within(path, arena_printf(arena, "%.*s/blobs", (int)(at - folder), folder))) return true;
  return false;
}

static bool climbs(const char *location) {
  for (const char *at = strstr(location, ".."); at; at = strstr(at + 1, ".."))
    if ((at == location || at[-1] == '/') && (!at[2] || at[2] == '/')) return true;
  return false;
}

static const char *confined_path(Arena *arena, const char *folder, const char *location) {
  if (*location == '/' || climbs(location))
    fail(FERRULE_INVALID_MODEL, "the external data '%s' is outside the model's folder", location);
  const char *root = real_path(arena, *folder ? folder : ".");
  const char *path = real_path(arena, arena_printf(arena, "%s/%s", root, location));
  if (!lies_within(path, root) && !is_blob_of_snapshot(arena, path, root))
    fail(FERRULE_INVALID_MODEL, "the external data '%s' is a link to a file outside the model's folder", location);
  return path;
}

static void add_file(ExternalFiles *files, ExternalFile added) {
  const ExternalFile *file = arena_copy(files->arena, &added, sizeof added);
  table_put_string(&files->by_location, file->location, file);
  vec_push(files->arena, &files->all, file);
}

void external_add(ExternalFiles *files, const char *location, Bytes bytes) {
  add_file(files, (ExternalFile){location, bytes, NULL});
}

const char *onnx_external_path(const OnnxModel *model, int index) {
  return index >= 0 && index < model->files.all.count ? model->files.all.items[index]->path : NULL;
}

Bytes external_file(ExternalFiles *files, const char *location) {
  const ExternalFile *known = table_get_string(&files->by_location, location);
  if (known) return known->bytes;
  if (!files->folder)
    fail(FERRULE_INVALID_ARGUMENT, "its data is in the file '%s', but no folder was given to look in", location);
  const char *path = confined_path(files->arena, files->folder, location);
  const Bytes bytes = file_map(files->arena, path);
  static const char pointer[] = "version https://git-lfs";
  if (bytes.size >= strlen(pointer) && !memcmp(bytes.data, pointer, strlen(pointer)))
    fail(FERRULE_INVALID_MODEL, "the external data '%s' is a Git LFS pointer; fetch it with 'git lfs pull'", location);
  add_file(files, (ExternalFile){location, bytes, path});
  return bytes;
}

void onnx_release_pages(const OnnxModel *model) {
  file_release_pages(model->bytes);
  vec_each (file, &model->files.all) file_release_pages((*file)->bytes);
}
