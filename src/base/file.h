// Whole files. Failures are FERRULE_IO_ERROR and name the path.
#pragma once

#include "base/arena.h"

typedef struct Bytes {
  const uint8_t *data;
  size_t size;
} Bytes;

// A regular file's bytes as they are now, until the arena is freed, whatever becomes of the file. (file_map.c)
Bytes file_map(Arena *arena, const char *path);

// Lets go of the memory behind some of those bytes, if it can be read from the file again. Any bytes may be passed.
void file_release_pages(Bytes part);

// Writes the pieces under a temporary name and renames the result, so that `path` is either whole or as it was. Links
// are followed, and a file that is replaced keeps its owner and permissions. `durable` also waits for the disk.
void file_replace(const char *path, const Bytes *pieces, int count, bool durable);

// The same for an entry of a cache, which may hold results of the user's data. Only its owner can read it, or enter the
// folders that are created for it.
void file_replace_private(const char *path, const Bytes *pieces, int count);

// Creates a folder and its missing parents.
void folder_create(const char *path);

// The absolute path without links. The file need not exist.
const char *path_resolve(Arena *arena, const char *path);

// Whether the two name one regular file, or would once it is written.
bool path_is_same_file(const char *path, const char *other);
bool path_is_stdout(const char *path);

// Fails with "cannot VERB PATH" and errno's words.
_Noreturn void fail_on_file(const char *verb, const char *path);
