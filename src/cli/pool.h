// A pool owns memory and handles, and releases them together, the latest first. A zeroed one is empty.
#pragma once

#include <stddef.h>

#include "cli/problem.h"

typedef struct Pool {
  struct PoolEntry *latest;
} Pool;

// Zeroed memory. Refuses when there is none.
void *pool_allocate(Pool *pool, size_t count, size_t size) __attribute__((returns_nonnull));
#define pool_array(pool, Type, count) ((Type *)pool_allocate(pool, (size_t)(count), sizeof(Type)))

char *pool_format(Pool *pool, const char *format, ...) PRINTF_LIKE(2);

// Has `release` called on `object` with the rest of the pool, or at once if this call refuses.
void pool_own(Pool *pool, void *object, void (*release)(void *));

// A pool that can be emptied early, and otherwise is with its parent.
Pool *pool_child(Pool *parent);
void pool_empty(Pool *pool);

// A growing array in a pool. A zeroed one is empty.
#define List(Type)                                                                                                     \
  struct {                                                                                                             \
    Type *items;                                                                                                       \
    int count;                                                                                                         \
  }
void *pool_grow(Pool *pool, void *items, int count, size_t size) __attribute__((returns_nonnull));
#define list_add(pool, list, ...)                                                                                      \
  do {                                                                                                                 \
    (list).items = (__typeof__((list).items))pool_grow(pool, (void *)(list).items, (list).count,                       \
                                                       sizeof(__typeof__(*(list).items)));                             \
    (list).items[(list).count] = __VA_ARGS__;                                                                          \
    (list).count++;                                                                                                    \
  } while (0)

typedef List(const char *) Texts;

#define length_of(array) ((int)(sizeof(array) / sizeof((array)[0])))
