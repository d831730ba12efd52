// Whole files. Failures are FERRULE_IO_ERROR and name the path.
#pragma once

#include "base/arena.h"

typedef struct Bytes {
  const uint8_t *data;
  size_t size;
} Bytes;

// Maps a regular file, read-only, until the arena is freed.
Bytes file_map(Arena *arena, const char *path);

// Writes the pieces under a temporary name and renames the result, so that `path` is either whole or as it was.
// `durable` also waits for the disk, which a cache that checks its entries can do without.
void file_replace(const char *path, const Bytes *pieces, int count, bool durable);

// Creates a folder and its missing parents.
void folder_create(const char *path);
