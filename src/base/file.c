#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

void fail_on_file(const char *verb, const char *path) {
  char reason[128];
  fail(errno == ENOMEM ? FERRULE_OUT_OF_MEMORY : FERRULE_IO_ERROR, "cannot %s %s: %s", verb, path,
       strerror_r(errno, reason, sizeof reason));
}

static void close_descriptor(void *descriptor) { close(*(int *)descriptor); }
static void remove_file(void *path) { unlink(path); }

static void write_pieces(int descriptor, const Bytes *pieces, int count, const char *path) {
  for (int i = 0; i < count; ++i)
    for (size_t done = 0; done < pieces[i].size;) {
      const ssize_t written = write(descriptor, pieces[i].data + done, pieces[i].size - done);
      if (written < 0 && errno != EINTR) fail_on_file("write", path);
      if (written > 0) done += (size_t)written;
    }
}

typedef struct Writing {
  Arena *scratch;
  const char *path;   // as it was given, for messages
  const char *target; // where its links lead
  const Bytes *pieces;
  int count;
  bool durable;
  mode_t mode;            // that the file is created with
  const struct stat *old; // the file whose owner and permissions it takes over, or NULL
} Writing;

static bool is_same(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool path_is_stdout(const char *path) {
  struct stat named, open;
  return !stat(path, &named) && !fstat(STDOUT_FILENO, &open) && is_same(&named, &open);
}

// Renaming over a device, a pipe or the file that is the standard output would cut it off, so those are written to.
static bool write_to_stream(const char *path, const Bytes *pieces, int count) {
  struct stat status;
  const bool is_stdout = path_is_stdout(path);
  if (!is_stdout && (stat(path, &status) || S_ISREG(status.st_mode))) return false;
  int descriptor = is_stdout ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_WRONLY | O_CLOEXEC);
  if (descriptor < 0) fail_on_file("write", path);
  Cleanup opened;
  cleanup_push(&opened, close_descriptor, &descriptor);
  write_pieces(descriptor, pieces, count, path);
  cleanup_run(&opened);
  return true;
}

static const char *folder_of(Arena *arena, const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? arena_printf(arena, "%.*s", (int)(slash + 1 - path), path) : "./";
}

const char *path_resolve(Arena *arena, const char *path) {
  enum { MOST_LINKS = 40 };
  char *resolved = arena_new(arena, char, PATH_MAX);
  for (int links = 0; links < MOST_LINKS; ++links) {
    if (realpath(path, resolved)) return resolved;
    const ssize_t length = readlink(path, resolved, PATH_MAX - 1); // a link to what does not exist yet
    if (length < 0) break;
    path = arena_printf(arena, "%s%.*s", *resolved == '/' ? "" : folder_of(arena, path), (int)length, resolved);
  }
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  if (!slash) return realpath(".", resolved) ? arena_printf(arena, "%s/%s", resolved, name) : path;
  const char *folder = slash > path ? path_resolve(arena, arena_printf(arena, "%.*s", (int)(slash - path), path)) : "";
  return !*name || !strcmp(name, ".") ? folder : arena_printf(arena, "%s/%s", folder, name);
}

bool path_is_same_file(const char *path, const char *other) {
  struct stat a, b;
  const bool exists = !stat(path, &a), other_exists = !stat(other, &b);
  if (exists || other_exists) return exists && other_exists && S_ISREG(a.st_mode) && is_same(&a, &b);
  Arena *scratch = arena_open();
  const bool same = !strcmp(path_resolve(scratch, path), path_resolve(scratch, other));
  arena_close(scratch);
  return same;
}

// The new file is never open to more people than the old one was. Where its group cannot be kept, that gets no rights.
static void take_over_permissions(const Writing *w, int descriptor) {
  static const char access_list[] = "system.posix_acl_access";
  const bool same_group =
      !fchown(descriptor, w->old->st_uid, w->old->st_gid) || !fchown(descriptor, -1, w->old->st_gid);
  fchmod(descriptor, w->old->st_mode & (same_group ? 0777 : 0707));
  char list[4096];
  const ssize_t size = same_group ? getxattr(w->target, access_list, list, sizeof list) : -1;
  if (size > 0)
    fsetxattr(descriptor, access_list, list, (size_t)size, 0);
  else
    fremovexattr(descriptor, access_list); // which the folder may have handed down
}

static void fill(const Writing *w, int descriptor) {
  if (w->old) take_over_permissions(w, descriptor);
  for (int i = 0; i < w->count; ++i) {
    write_pieces(descriptor, &w->pieces[i], 1, w->path);
    // The disk takes a large piece while the next ones are copied.
    if (w->durable && w->pieces[i].size >= 1 << 20) sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
  }
  if (w->durable && fsync(descriptor) && errno != EINVAL) fail_on_file("write", w->path);
}

static char *temporary_name(const Writing *w) {
  static atomic_uint serial;
  return arena_printf(w->scratch, "%s.%d-%u.tmp", w->target, (int)getpid(), atomic_fetch_add(&serial, 1));
}

// A file that gets its name only when it is whole leaves nothing behind if the process is killed. Returns that name, or
// NULL where the system has no such files.
static char *write_then_name(const Writing *w) {
  int descriptor = open(folder_of(w->scratch, w->target), O_TMPFILE | O_WRONLY | O_CLOEXEC, w->mode);
  if (descriptor < 0) return NULL;
  Cleanup opened;
  cleanup_push(&opened, close_descriptor, &descriptor);
  fill(w, descriptor);
  char *name = temporary_name(w);
  const bool named =
      !linkat(AT_FDCWD, arena_printf(w->scratch, "/proc/self/fd/%d", descriptor), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
  cleanup_run(&opened);
  return named ? name : NULL;
}

static char *name_then_write(const Writing *w) {
  char *name;
  int descriptor;
  do {
    name = temporary_name(w);
    descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, w->mode);
  } while (descriptor < 0 && errno == EEXIST);
  if (descriptor < 0) fail_on_file("write", w->path);
  Cleanup created, opened;
  cleanup_push(&created, remove_file, name);
  cleanup_push(&opened, close_descriptor, &descriptor);
  fill(w, descriptor);
  cleanup_pop(&opened);
  if (close(descriptor)) fail_on_file("write", w->path);
  cleanup_pop(&created);
  return name;
}

static void write_and_rename(const Writing *w) {
  char *temporary = write_then_name(w);
  if (!temporary) temporary = name_then_write(w);
  Cleanup created;
  cleanup_push(&created, remove_file, temporary);
  if (rename(temporary, w->target)) fail_on_file("write", w->path);
  cleanup_pop(&created);
}

void file_replace(const char *path, const Bytes *pieces, int count, bool durable) {
  if (write_to_stream(path, pieces, count)) return;
  Arena *scratch = arena_open();
  struct stat old;
  const bool exists = !stat(path, &old);
  write_and_rename(&(Writing){scratch, path, path_resolve(scratch, path), pieces, count, durable, exists ? 0600 : 0666,
                              exists ? &old : NULL});
  arena_close(scratch);
}

static void create_folders(const char *path, mode_t mode) {
  Arena *scratch = arena_open();
  char *prefix = arena_printf(scratch, "%s/", path);
  for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    if (mkdir(prefix, mode) && errno != EEXIST) fail_on_file("create the folder", prefix);
    *slash = '/';
  }
  if (access(prefix, F_OK)) fail_on_file("create the folder", path); // the closing slash tells a folder from a file
  arena_close(scratch);
}

void folder_create(const char *path) { create_folders(path, 0777); }

void file_replace_private(const char *path, const Bytes *pieces, int count) {
  Arena *scratch = arena_open();
  create_folders(folder_of(scratch, path), 0700);
  write_and_rename(&(Writing){scratch, path, path, pieces, count, .mode = 0600});
  arena_close(scratch);
}
