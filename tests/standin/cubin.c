#include "cubin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void *allocate(size_t bytes) {
  void *memory = calloc(1, bytes ? bytes : 1);
  if (memory) return memory;
  fputs("stand-in: the host is out of memory\n", stderr);
  abort();
}

void cache_path(char path[PATH_BYTES], u64 key, const char *suffix) {
  const char *chosen = getenv("STANDIN_CACHE"), *temporary = getenv("TMPDIR");
  const int room = PATH_BYTES - 100;
  if (chosen)
    snprintf(path, room, "%s", chosen);
  else
    snprintf(path, room, "%s/ferrule-standin-%u", temporary ? temporary : "/tmp", getuid());
  mkdir(path, 0700);
  struct stat folder;
  if (stat(path, &folder) || folder.st_uid != getuid()) {
    fprintf(stderr, "stand-in: %s is not a folder of this user's; set STANDIN_CACHE\n", path);
    abort();
  }
  snprintf(path + strlen(path), 100, "/%016llx%s", key, suffix);
}

void cache_private_path(char path[PATH_BYTES], u64 key, const char *suffix) {
  char ending[64];
  snprintf(ending, sizeof ending, ".%d%s", gettid(), suffix);
  cache_path(path, key, ending);
}

bool write_whole(const char *path, const void *bytes, size_t size) {
  FILE *file = fopen(path, "wbe");
  if (!file) return false;
  const bool written = fwrite(bytes, 1, size, file) == size;
  return !fclose(file) && written;
}

Elf64_Shdr elf_section(const u8 *object, const char *name) {
  Elf64_Ehdr header;
  Elf64_Shdr names, section;
  memcpy(&header, object, sizeof header);
  memcpy(&names, object + header.e_shoff + header.e_shstrndx * sizeof names, sizeof names);
  for (size_t i = 0; i < header.e_shnum; ++i) {
    memcpy(&section, object + header.e_shoff + i * sizeof section, sizeof section);
    if (!strcmp((const char *)object + names.sh_offset + section.sh_name, name)) return section;
  }
  return (Elf64_Shdr){0};
}

int kernel_registers(const StandinKernel *kernel) {
  const int warps = (kernel->threads + 31) / 32 * (kernel->blocks_per_processor ? kernel->blocks_per_processor : 1);
  const int registers = 512 / ((warps + 3) / 4) / 8 * 8;
  return registers < 255 ? registers : 255;
}
