#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static _Noreturn void fail_on(const char *verb, const char *path) {
  char reason[128];
  fail(errno == ENOMEM ? FERRULE_OUT_OF_MEMORY : FERRULE_IO_ERROR, "cannot %s %s: %s", verb, path,
       strerror_r(errno, reason, sizeof reason));
}

static void close_descriptor(void *descriptor) { close(*(int *)descriptor); }
static void remove_file(void *path) { unlink(path); }

static void unmap(void *argument) {
  const Bytes *mapping = argument;
  munmap((void *)mapping->data, mapping->size);
}

Bytes file_map(Arena *arena, const char *path) {
  Bytes *mapping = arena_new(arena, Bytes, 1);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_on("open", path);
  Cleanup opened;
  cleanup_push(&opened, close_descriptor, &descriptor);
  struct stat status;
  if (fstat(descriptor, &status)) fail_on("read", path);
  if (!S_ISREG(status.st_mode))
    fail(FERRULE_IO_ERROR, "cannot read %s: it is %s", path, S_ISDIR(status.st_mode) ? "a folder" : "not a plain file");
  *mapping = (Bytes){(const uint8_t *)"", (size_t)status.st_size};
  if (mapping->size) {
    mapping->data = mmap(NULL, mapping->size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (mapping->data == MAP_FAILED) fail_on("map", path);
    arena_defer(arena, unmap, mapping);
  }
  cleanup_run(&opened);
  return *mapping;
}

static void write_pieces(int descriptor, const Bytes *pieces, int count, const char *path) {
  for (int i = 0; i < count; ++i)
    for (size_t done = 0; done < pieces[i].size;) {
      const ssize_t written = write(descriptor, pieces[i].data + done, pieces[i].size - done);
      if (written < 0 && errno != EINTR) fail_on("write", path);
      if (written > 0) done += (size_t)written;
    }
}

// Renaming over a device or a pipe would replace it, so those are written to instead.
static bool write_to_special_file(const char *path, const Bytes *pieces, int count) {
  struct stat status;
  if (stat(path, &status) || S_ISREG(status.st_mode)) return false;
  int descriptor = open(path, O_WRONLY | O_CLOEXEC);
  if (descriptor < 0) fail_on("write", path);
  Cleanup opened;
  cleanup_push(&opened, close_descriptor, &descriptor);
  write_pieces(descriptor, pieces, count, path);
  cleanup_run(&opened);
  return true;
}

static char *temporary_name(Arena *arena, const char *path) {
  static atomic_uint serial;
  return arena_printf(arena, "%s.%d-%u.tmp", path, (int)getpid(), atomic_fetch_add(&serial, 1));
}

static void write_and_flush(int descriptor, const Bytes *pieces, int count, bool durable, const char *path) {
  write_pieces(descriptor, pieces, count, path);
  if (durable && fsync(descriptor) && errno != EINVAL) fail_on("write", path);
}

// A file that gets its name only when it is whole leaves nothing behind if the process is killed. Returns that name, or
// NULL where the system has no such files.
static char *write_then_name(Arena *arena, const char *path, const Bytes *pieces, int count, bool durable) {
  const char *slash = strrchr(path, '/');
  const char *folder = slash ? arena_printf(arena, "%.*s", (int)(slash + 1 - path), path) : ".";
  int descriptor = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor < 0) return NULL;
  Cleanup opened;
  cleanup_push(&opened, close_descriptor, &descriptor);
  write_and_flush(descriptor, pieces, count, durable, path);
  char *name = temporary_name(arena, path);
  const bool named =
      !linkat(AT_FDCWD, arena_printf(arena, "/proc/self/fd/%d", descriptor), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
  cleanup_run(&opened);
  return named ? name : NULL;
}

static char *name_then_write(Arena *arena, const char *path, const Bytes *pieces, int count, bool durable) {
  char *name;
  int descriptor;
  do {
    name = temporary_name(arena, path);
    descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor < 0 && errno == EEXIST);
  if (descriptor < 0) fail_on("write", path);
  Cleanup created, opened;
  cleanup_push(&created, remove_file, name);
  cleanup_push(&opened, close_descriptor, &descriptor);
  write_and_flush(descriptor, pieces, count, durable, path);
  cleanup_pop(&opened);
  if (close(descriptor)) fail_on("write", path);
  cleanup_pop(&created);
  return name;
}

void file_replace(const char *path, const Bytes *pieces, int count, bool durable) {
  if (write_to_special_file(path, pieces, count)) return;
  Arena *scratch = arena_open();
  char *temporary = write_then_name(scratch, path, pieces, count, durable);
  if (!temporary) temporary = name_then_write(scratch, path, pieces, count, durable);
  Cleanup created;
  cleanup_push(&created, remove_file, temporary);
  if (rename(temporary, path)) fail_on("write", path);
  cleanup_pop(&created);
  arena_close(scratch);
}

void folder_create(const char *path) {
  Arena *scratch = arena_open();
  char *prefix = arena_printf(scratch, "%s/", path);
  for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    if (mkdir(prefix, 0777) && errno != EEXIST) fail_on("create the folder", prefix);
    *slash = '/';
  }
  if (access(prefix, F_OK)) fail_on("create the folder", path); // the closing slash tells a folder from a file
  arena_close(scratch);
}
