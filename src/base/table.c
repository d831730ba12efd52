#include "base/table.h"

#include <xxhash.h>

typedef struct TableEntry {
  const void *key, *value;
  size_t size;
  uint64_t hash;
} TableEntry;

Digest digest_of(const void *bytes, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(bytes, size);
  return (Digest){hash.low64, hash.high64};
}

static TableEntry *find_slot(const Table *table, const void *key, size_t size, uint64_t hash) {
  for (size_t i = hash;; ++i) {
    TableEntry *entry = &table->entries[i & (table->capacity - 1)];
    if (!entry->key || (entry->hash == hash && entry->size == size && (!size || !memcmp(entry->key, key, size))))
      return entry;
  }
}

void *table_get(const Table *table, const void *key, size_t size) {
  return table->count ? (void *)find_slot(table, key, size, XXH3_64bits(key, size))->value : NULL;
}

static void grow(Table *table) {
  const Table old = *table;
  const size_t capacity = old.capacity ? 2 * old.capacity : 16;
  table->entries = arena_new(table->arena, TableEntry, capacity);
  table->capacity = capacity;
  for (size_t i = 0; i < old.capacity; ++i) {
    const TableEntry *entry = &old.entries[i];
    if (entry->key) *find_slot(table, entry->key, entry->size, entry->hash) = *entry;
  }
}

void table_put(Table *table, const void *key, size_t size, const void *value) {
  if (2 * table->count >= table->capacity) grow(table);
  const uint64_t hash = XXH3_64bits(key, size);
  TableEntry *entry = find_slot(table, key, size, hash);
  if (!entry->key) {
    *entry = (TableEntry){arena_copy(table->arena, key, size), NULL, size, hash};
    ++table->count;
  }
  entry->value = value;
}
