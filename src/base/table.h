// A hash table from byte strings to pointers, in an arena. Start one with `Table table = {.arena = arena};`.
// It cannot be iterated, so that no result depends on its order.
#pragma once

#include <string.h>

#include "base/arena.h"

typedef struct Table {
  Arena *arena;
  struct TableEntry *entries;
  size_t count, capacity;
} Table;

// NULL if the key is absent.
void *table_get(const Table *table, const void *key, size_t size);
// Copies the key, and replaces any earlier value.
void table_put(Table *table, const void *key, size_t size, const void *value);

static inline void *table_get_string(const Table *table, const char *key) { return table_get(table, key, strlen(key)); }
static inline void table_put_string(Table *table, const char *key, const void *value) {
  table_put(table, key, strlen(key), value);
}
static inline void *table_get_pointer(const Table *table, const void *key) {
  return table_get(table, &key, sizeof key);
}
static inline void table_put_pointer(Table *table, const void *key, const void *value) {
  table_put(table, &key, sizeof key, value);
}

// 128 bits of XXH3: enough to stand for the content in caches and checksums.
typedef struct Digest {
  uint64_t low, high;
} Digest;

Digest digest_of(const void *bytes, size_t size);
