// Memory. An arena frees all it handed out at once. Allocation never returns NULL: it fails. Not thread-safe.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

typedef struct Arena Arena;

// Opens an arena that is freed if the current attempt fails. Before the attempt ends, either close it, or keep it
// and free it later.
Arena *arena_open(void);
void arena_close(Arena *arena);
void arena_keep(Arena *arena);
void arena_free(Arena *arena);

// Frees all that the arena holds, and leaves it ready for more.
void arena_clear(Arena *arena);

// An arena that is freed with its parent, and needs neither closing nor keeping.
Arena *arena_child(Arena *parent);

// Calls `release` when the arena is freed, latest first; or at once, if this call fails.
void arena_defer(Arena *arena, void (*release)(void *), void *argument);

// Zeroed, and aligned to 16 bytes; to 64 from 1 KiB up.
void *arena_alloc(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *arena_copy(Arena *arena, const void *bytes, size_t size) __attribute__((returns_nonnull));
char *arena_string(Arena *arena, const char *text);
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2);
#define arena_new(arena, Type, count) ((Type *)arena_alloc(arena, (size_t)(count), sizeof(Type)))

// The same bytes, kept by `to`. If they are the start of a large allocation of `from`, that changes hands and nothing
// is copied.
const void *arena_take(Arena *to, Arena *from, const void *bytes, size_t size) __attribute__((returns_nonnull));

// Memory with a lifetime of its own, for free(). Not zeroed, aligned to 64 bytes.
void *heap_alloc(size_t bytes) __attribute__((returns_nonnull));

// A growing array in an arena. All zeros is an empty one. Pushing may move the items.
#define Vec(Type)                                                                                                      \
  struct {                                                                                                             \
    Type *items;                                                                                                       \
    int count, capacity;                                                                                               \
  }
#define vec_push(arena, vec, ...)                                                                                      \
  do {                                                                                                                 \
    __typeof__(*(vec)->items) pushed_ = __VA_ARGS__;                                                                   \
    (vec)->items = vec_make_room(arena, (vec)->items, (vec)->count, &(vec)->capacity, sizeof(__typeof__(pushed_)));    \
    (vec)->items[(vec)->count++] = pushed_;                                                                            \
  } while (0)
// `item` points at each element in turn.
#define vec_each(item, vec)                                                                                            \
  for (__typeof__((vec)->items + 0) item = (vec)->items; item && item < (vec)->items + (vec)->count; ++item)

void *vec_make_room(Arena *arena, void *items, int count, int *capacity, size_t size) __attribute__((returns_nonnull));
