// The evaluator's memory: reference-counted blocks that are used again once nothing refers to them.
#pragma once

#include "base/arena.h"

// So many bytes past the end of any block may be read, which lets vector loads run over.
enum { STORAGE_SLACK = 64 };

// Only an accelerator makes it anything but the first.
typedef enum Whereabouts { ON_HOST_ALONE, ON_BOTH_SIDES, ON_DEVICE_ALONE } Whereabouts;

typedef struct Storage {
  char *data;
  size_t capacity, bytes; // the second are in use
  Whereabouts where;
  void *twin; // the accelerator's memory for it, or NULL
  int references;
  struct Storage *next, *next_idle;
} Storage;

typedef struct Memory Memory;

Memory *memory_create(Arena *arena);
// Drops every reference, such as those that a failed run left.
void memory_reset(Memory *memory);

// A new block is held: it has one reference, which lasts until memory_release_to() is given an earlier mark. Kernels
// therefore never free what they allocate.
Storage *memory_allocate(Memory *memory, int64_t count, int64_t size);
#define memory_new(memory, Type, count) ((Type *)memory_allocate(memory, count, sizeof(Type))->data)
int memory_mark(const Memory *memory);
void memory_release_to(Memory *memory, int mark);

// These accept NULL, which stands for memory that is someone else's.
void memory_hold(Memory *memory, Storage *storage);
void storage_retain(Storage *storage);
void storage_release(Memory *memory, Storage *storage);

// Makes the block's bytes last as long as `arena`. The Memory must allocate nothing afterwards.
void storage_give_away(Storage *storage, Arena *arena);
