#include "cli/files/files.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/terminal.h"

static _Noreturn void refuse_io(const char *verb, const char *path, int error) {
  refuse_as(FERRULE_IO_ERROR, "cannot %s %s: %s", verb, path, strerror(error));
}

static void close_file(void *file) { fclose(file); }
static void close_folder(void *folder) { closedir(folder); }

Bytes file_read(Pool *pool, const char *path) {
  Pool *open_files = pool_child(pool);
  FILE *file = fopen(path, "rb");
  if (!file) refuse_io("read", path, errno);
  pool_own(open_files, file, close_file);
  struct stat status;
  size_t capacity = !fstat(fileno(file), &status) && S_ISREG(status.st_mode) ? (size_t)status.st_size + 1 : 65536;
  uint8_t *data = pool_array(pool, uint8_t, capacity);
  size_t size = 0;
  while ((size += fread(data + size, 1, capacity - size, file)) == capacity) {
    capacity *= 2;
    data = memcpy(pool_array(pool, uint8_t, capacity), data, size);
  }
  if (ferror(file)) refuse_io("read", path, errno);
  pool_empty(open_files);
  return (Bytes){data, size};
}

// Returns errno, or 0.
static int write_parts(const char *path, const Bytes *parts, int count) {
  FILE *file = fopen(path, "wb");
  if (!file) return errno;
  int error = 0;
  for (int i = 0; i < count && !error; i++)
    if (parts[i].size && fwrite(parts[i].data, parts[i].size, 1, file) != 1) error = errno;
  return fclose(file) && !error ? errno : error;
}

void file_write(Pool *pool, const char *path, const Bytes *parts, int count) {
  struct stat status;
  bool is_stream = !stat(path, &status) && !S_ISREG(status.st_mode); // such as /dev/stdout: not to be replaced
  const char *target = is_stream ? path : pool_format(pool, "%s.%d.tmp", path, (int)getpid());
  terminal_begin_work();
  int error = write_parts(target, parts, count);
  if (!is_stream && !error && rename(target, path)) error = errno;
  if (!is_stream && error) unlink(target);
  terminal_end_work();
  if (error) refuse_io("write", path, error);
}

static bool same_file(const char *path, const char *other) {
  struct stat a, b;
  return !stat(path, &a) && !stat(other, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

void check_result_path(Pool *pool, const char *path, const char *source) {
  if (same_file(path, source)) refuse_usage("writing %s would overwrite what is being read", path);
  struct stat status;
  if (is_folder(path)) refuse_io("write", path, EISDIR);
  if (!stat(path, &status) && !S_ISREG(status.st_mode)) return;
  if (access(dirname(pool_format(pool, "%s", path)), W_OK | X_OK)) refuse_io("write", path, errno);
}

// NULL if the bytes are not in that encoding.
static char *to_utf8(Pool *pool, Bytes bytes, const char *encoding) {
  size_t left = bytes.size, room = 3 * left;
  char *from = (char *)bytes.data, *text = pool_array(pool, char, room + 1), *to = text;
  iconv_t converter = iconv_open("UTF-8", encoding);
  if ((intptr_t)converter == -1) return NULL;
  bool whole = iconv(converter, &from, &left, &to, &room) != (size_t)-1;
  iconv_close(converter);
  return whole && !memchr(text, 0, (size_t)(to - text)) ? text : NULL;
}

char *file_text(Pool *pool, const char *path) {
  Bytes bytes = file_read(pool, path);
  if (is_failed_download(bytes)) refuse_contents(path, bytes, "the text that was meant");
  bool wide = bytes_start_with(bytes, "\xff\xfe") || bytes_start_with(bytes, "\xfe\xff");
  char *text = to_utf8(pool, bytes, wide ? "UTF-16" : "UTF-8");
  if (!text && !wide && (text = to_utf8(pool, bytes, "WINDOWS-1252")))
    warn("%s is not UTF-8, so it is read as Windows-1252", path);
  if (!text) refuse("%s is not text: it holds a zero byte, or is in an unknown encoding", path);
  return text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3);
}

Texts file_lines(Pool *pool, const char *path) {
  char *text = file_text(pool, path), *rest;
  Texts lines = {0};
  for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
    line += strspn(line, " \t");
    for (size_t end = strlen(line); end && isblank((unsigned char)line[end - 1]);) line[--end] = 0;
    if (*line) list_add(pool, lines, line);
  }
  return lines;
}

bool file_exists(const char *path) { return !access(path, F_OK); }

bool is_folder(const char *path) {
  struct stat status;
  return !stat(path, &status) && S_ISDIR(status.st_mode);
}

void folder_create(Pool *pool, const char *path) {
  if (is_folder(path)) return;
  const char *parent = dirname(pool_format(pool, "%s", path));
  if (!file_exists(parent) && strlen(parent) < strlen(path)) folder_create(pool, parent);
  if (mkdir(path, 0777) == 0) return;
  int error = errno;
  if (!is_folder(path)) refuse_io("create the folder", path, error);
}

static int natural_order(const void *a, const void *b) {
  return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

Texts folder_list(Pool *pool, const char *path) {
  Pool *open_folders = pool_child(pool);
  DIR *folder = opendir(path);
  if (!folder) refuse_io("list", path, errno);
  pool_own(open_folders, folder, close_folder);
  const char *separator = path[strlen(path) - 1] == '/' ? "" : "/";
  Texts paths = {0};
  for (const struct dirent *entry; (entry = readdir(folder));)
    if (entry->d_name[0] != '.') list_add(pool, paths, pool_format(pool, "%s%s%s", path, separator, entry->d_name));
  pool_empty(open_folders);
  if (paths.count) qsort((void *)paths.items, (size_t)paths.count, sizeof *paths.items, natural_order);
  return paths;
}

bool path_has_extension(const char *path, const char *extension) {
  const char *dot = strrchr(path, '.');
  return dot && !strcasecmp(dot, extension);
}

const char *path_name(Pool *pool, const char *path) { return basename(pool_format(pool, "%s", path)); }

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
  for (int i = 0; i < length_of(kinds); i++)
    if (bytes_start_with(bytes, kinds[i].start)) refuse("%s is %s, not %s", path, kinds[i].kind, expected);
  refuse("%s is not %s", path, expected);
}
