#include "cli/pool.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct PoolEntry {
  struct PoolEntry *earlier;
  void *object;
  void (*release)(void *);
} PoolEntry;

static _Noreturn void out_of_memory(void) { refuse_as(FERRULE_OUT_OF_MEMORY, "out of host memory"); }

void pool_own(Pool *pool, void *object, void (*release)(void *)) {
  PoolEntry *entry = malloc(sizeof *entry);
  if (!entry) {
    release(object);
    out_of_memory();
  }
  *entry = (PoolEntry){pool->latest, object, release};
  pool->latest = entry;
}

void *pool_allocate(Pool *pool, size_t count, size_t size) {
  void *memory = count && size ? calloc(count, size) : calloc(1, 1);
  if (!memory) out_of_memory();
  pool_own(pool, memory, free);
  return memory;
}

char *pool_format(Pool *pool, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char *text;
  int length = vasprintf(&text, format, arguments);
  va_end(arguments);
  if (length < 0) out_of_memory();
  pool_own(pool, text, free);
  return text;
}

static void release_child(void *pool) { pool_empty(pool); }

Pool *pool_child(Pool *parent) {
  Pool *child = pool_array(parent, Pool, 1);
  pool_own(parent, child, release_child);
  return child;
}

void pool_empty(Pool *pool) {
  while (pool->latest) {
    PoolEntry *entry = pool->latest;
    pool->latest = entry->earlier;
    entry->release(entry->object);
    free(entry);
  }
}

// The capacity is the count rounded up to a power of two.
void *pool_grow(Pool *pool, void *items, int count, size_t size) {
  if (count & (count - 1)) return items;
  void *larger = pool_allocate(pool, count ? 2 * (size_t)count : 1, size);
  if (count) memcpy(larger, items, (size_t)count * size);
  return larger;
}
