// What the stand-in's two libraries share: its "cubin", which is a header and a shared object, and the folder where
// shared objects are kept.
#pragma once

#include <elf.h>
#include <stdbool.h>
#include <stddef.h>

#include "kernel/calls.h"

#define EXPORT __attribute__((visibility("default")))
#define CUBIN_MAGIC "stand-in"

typedef struct Cubin {
  char magic[8];
  u64 key;  // names the shared object in the cache
  u64 size; // of the shared object, which follows
  int arch, sanitized;
} Cubin;

#ifdef __SANITIZE_ADDRESS__
enum { SANITIZED = 1 };
#else
enum { SANITIZED = 0 };
#endif

enum { PATH_BYTES = 4096 };

// Zeroed. The stand-in gives up if the host has no memory.
void *allocate(size_t bytes) __attribute__((returns_nonnull));

// A file in $STANDIN_CACHE, or else in a folder of this user's under $TMPDIR.
void cache_path(char path[PATH_BYTES], u64 key, const char *suffix);
// The same, with a name that no other thread or process uses.
void cache_private_path(char path[PATH_BYTES], u64 key, const char *suffix);
bool write_whole(const char *path, const void *bytes, size_t size);

// All zeros if there is none of that name.
Elf64_Shdr elf_section(const u8 *object, const char *name);

// The most that the launch bounds allow, which is what a kernel that moves registers between warps is given.
int kernel_registers(const StandinKernel *kernel);
