// Files and folders. Every refusal names the path.
#pragma once

#include <stdint.h>

#include "cli/pool.h"

typedef struct Bytes {
  const uint8_t *data;
  size_t size;
} Bytes;

// The whole file, followed by a zero byte. Pipes work too.
Bytes file_read(Pool *pool, const char *path);

// Writes the parts in order. An existing file is replaced in one step, or left as it was.
void file_write(Pool *pool, const char *path, const Bytes *parts, int count);

// Refuses a path that file_write could not write, so that no work is done in vain, or that is the file `source`.
void check_result_path(Pool *pool, const char *path, const char *source);

// A text file as UTF-8 without a byte order mark, from that, UTF-16 or Windows-1252.
char *file_text(Pool *pool, const char *path);

// Its lines, trimmed, without the blank ones.
Texts file_lines(Pool *pool, const char *path);

bool file_exists(const char *path);
bool is_folder(const char *path);
void folder_create(Pool *pool, const char *path);

// The paths of a folder's entries, hidden ones aside, in natural order (2 before 10).
Texts folder_list(Pool *pool, const char *path);

// `extension` has its dot, and matches in either case.
bool path_has_extension(const char *path, const char *extension);
const char *path_name(Pool *pool, const char *path);

bool bytes_start_with(Bytes bytes, const char *prefix);

// A Git LFS pointer or a web page, in place of the file.
bool is_failed_download(Bytes bytes);

// Refuses a file that is not `expected` (such as "a .npy file"), saying what it is instead where that is plain.
_Noreturn void refuse_contents(const char *path, Bytes bytes, const char *expected);
