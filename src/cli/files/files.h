// Files and folders. Every refusal names the path.
#pragma once

#include "base/file.h"
#include "cli/refusal.h"

typedef Vec(const char *) Texts;

// The whole file, followed by a zero byte. Pipes work too.
Bytes file_read(Arena *arena, const char *path);

// Writes the parts in order. An existing file is replaced in one step, or left as it was.
void file_write(const char *path, const Bytes *parts, int count);

// A UTF-8 file's text, without its byte order mark.
char *file_text(Arena *arena, const char *path);

// Its lines, trimmed, without the blank ones.
Texts file_lines(Arena *arena, const char *path);

bool file_exists(const char *path);
bool is_folder(const char *path);

// The paths of a folder's entries, hidden ones aside, in natural order (2 before 10).
Texts folder_list(Arena *arena, const char *path);

// `extension` has its dot, and matches in either case.
bool path_has_extension(const char *path, const char *extension);
const char *path_name(Arena *arena, const char *path);

bool bytes_start_with(Bytes bytes, const char *prefix);

// A Git LFS pointer or a web page, in place of the file.
bool is_failed_download(Bytes bytes);

// Refuses a file that is not `expected` (such as "a .npy file"), saying what it is instead where that is plain.
_Noreturn void refuse_contents(const char *path, Bytes bytes, const char *expected);
