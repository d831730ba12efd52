#include "cli/files/files.h"

#include <ctype.h>
#include <dirent.h>
#include <iconv.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/terminal.h"

static void close_file(void *file) { fclose(file); }
static void close_folder(void *folder) { closedir(folder); }

Bytes file_read(Arena *arena, const char *path) {
  Arena *open_files = arena_child(arena);
  FILE *file = fopen(path, "rb");
  if (!file) fail_on_file("read", path);
  arena_defer(open_files, close_file, file);
  struct stat status;
  size_t capacity = !fstat(fileno(file), &status) && S_ISREG(status.st_mode) ? (size_t)status.st_size + 1 : 65536;
  uint8_t *data = arena_new(arena, uint8_t, capacity);
  size_t size = 0;
  while ((size += fread(data + size, 1, capacity - size, file)) == capacity) {
    capacity *= 2;
    data = memcpy(arena_new(arena, uint8_t, capacity), data, size);
  }
  if (ferror(file)) fail_on_file("read", path);
  arena_clear(open_files);
  return (Bytes){data, size};
}

void file_write(const char *path, const Bytes *parts, int count) {
  terminal_begin_work();
  file_replace(path, parts, count, false);
  terminal_end_work();
}

char *file_text(Arena *arena, const char *path) {
  Bytes bytes = file_read(arena, path);
  if (is_failed_download(bytes)) refuse_contents(path, bytes, "the text that was meant");
  size_t left = bytes.size, room = left;
  char *from = (char *)bytes.data, *text = arena_new(arena, char, room + 1), *to = text;
  iconv_t decoder = iconv_open("UTF-8", "UTF-8");
  if ((intptr_t)decoder == -1) fail_on_file("decode", path);
  iconv(decoder, &from, &left, &to, &room);
  iconv_close(decoder);
  if (strlen(text) < bytes.size)
    refuse("%s is not UTF-8 text, from byte %zu on. Save it as UTF-8, or convert it from its encoding, as in: iconv -f "
           "UTF-16 -t UTF-8 (or -f WINDOWS-1252, -f SHIFT_JIS, -f GBK)",
           path, strlen(text) + 1);
  return text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3);
}

Texts file_lines(Arena *arena, const char *path) {
  char *text = file_text(arena, path), *rest;
  Texts lines = {0};
  for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
    line += strspn(line, " \t");
    for (size_t end = strlen(line); end && isblank((unsigned char)line[end - 1]);) line[--end] = 0;
    if (*line) vec_push(arena, &lines, line);
  }
  return lines;
}

bool file_exists(const char *path) { return !access(path, F_OK); }

bool is_folder(const char *path) {
  struct stat status;
  return !stat(path, &status) && S_ISDIR(status.st_mode);
}

static int natural_order(const void *a, const void *b) {
  return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

Texts folder_list(Arena *arena, const char *path) {
  Arena *open_folders = arena_child(arena);
  DIR *folder = opendir(path);
  if (!folder) fail_on_file("list", path);
  arena_defer(open_folders, close_folder, folder);
  const char *separator = path[strlen(path) - 1] == '/' ? "" : "/";
  Texts paths = {0};
  for (const struct dirent *entry; (entry = readdir(folder));)
    if (entry->d_name[0] != '.') vec_push(arena, &paths, arena_printf(arena, "%s%s%s", path, separator, entry->d_name));
  arena_clear(open_folders);
  if (paths.count) qsort((void *)paths.items, (size_t)paths.count, sizeof *paths.items, natural_order);
  return paths;
}

bool path_has_extension(const char *path, const char *extension) {
  const char *dot = strrchr(path, '.');
  return dot && !strcasecmp(dot, extension);
}

const char *path_name(Arena *arena, const char *path) { return basename(arena_string(arena, path)); }

bool bytes_start_with(Bytes bytes, const char *prefix) {
  return bytes.size >= strlen(prefix) && !memcmp(bytes.data, prefix, strlen(prefix));
}

bool is_failed_download(Bytes bytes) {
  return bytes_start_with(bytes, "version https://git-lfs") || bytes_start_with(bytes, "<!DOCTYPE") ||
         bytes_start_with(bytes, "<!doctype") || bytes_start_with(bytes, "<html");
}

void refuse_contents(const char *path, Bytes bytes, const char *expected) {
  static const struct {
    const char *start, *kind;
  } kinds[] = {
      {"version https://git-lfs", "a Git LFS pointer (run git lfs pull)"},
      {"<!DOCTYPE", "an HTML page"},
      {"<!doctype", "an HTML page"},
      {"<html", "an HTML page"},
      {"RIFF", "a WebP picture or another RIFF file"},
      {"GIF8", "a GIF picture"},
      {"BM", "a BMP picture"},
      {"\x93NUMPY", "a .npy file"},
      {"PK\x03\x04", "a zip archive"},
  };
  if (!bytes.size) refuse("%s is empty, not %s", path, expected);
  for (int i = 0; i < COUNT_OF(kinds); i++)
    if (bytes_start_with(bytes, kinds[i].start)) refuse("%s is %s, not %s", path, kinds[i].kind, expected);
  refuse("%s is not %s", path, expected);
}
