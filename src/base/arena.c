#include "base/arena.h"

#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

// Under AddressSanitizer every allocation is a block of its own, so that overruns are seen.
#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
enum { LARGEST_SHARED = 0 };
#else
enum { LARGEST_SHARED = 1023 };
#endif
enum { SHARED_BLOCK_BYTES = 32 * 1024 };

typedef struct Chunk {
  struct Chunk *next;
} Chunk;

typedef struct Deferred {
  struct Deferred *next;
  void (*release)(void *);
  void *argument;
} Deferred;

struct Arena {
  Cleanup on_failure;
  Chunk *chunks;
  Deferred *deferred;
  char *cursor;
  size_t room;
};

static _Noreturn void out_of_memory(size_t bytes) {
  fail(FERRULE_OUT_OF_MEMORY, "out of host memory (asked for %zu bytes)", bytes);
}

void *heap_alloc(size_t bytes) {
  void *memory = NULL;
  if (bytes > PTRDIFF_MAX / 2 || posix_memalign(&memory, 64, bytes ? bytes : 1) || !memory) out_of_memory(bytes);
  return memory;
}

static void free_arena(void *arena) { arena_free(arena); }

Arena *arena_open(void) {
  Arena *arena = heap_alloc(sizeof *arena);
  *arena = (Arena){0};
  cleanup_push(&arena->on_failure, free_arena, arena);
  return arena;
}

void arena_close(Arena *arena) { cleanup_run(&arena->on_failure); }
void arena_keep(Arena *arena) { cleanup_pop(&arena->on_failure); }

Arena *arena_child(Arena *parent) {
  Arena *child = arena_open();
  arena_keep(child);
  arena_defer(parent, free_arena, child);
  return child;
}

void arena_clear(Arena *arena) {
  for (const Deferred *d = arena->deferred; d; d = d->next) d->release(d->argument);
  for (Chunk *chunk = arena->chunks, *next; chunk; chunk = next) {
    next = chunk->next;
    free(chunk);
  }
  *arena = (Arena){.on_failure = arena->on_failure};
}

void arena_free(Arena *arena) {
  if (arena) arena_clear(arena);
  free(arena);
}

void arena_defer(Arena *arena, void (*release)(void *), void *argument) {
  Cleanup pending;
  cleanup_push(&pending, release, argument);
  Deferred *deferred = arena_new(arena, Deferred, 1);
  cleanup_pop(&pending);
  *deferred = (Deferred){arena->deferred, release, argument};
  arena->deferred = deferred;
}

static char *chunk_start(Chunk *chunk) {
  char *start = (char *)(chunk + 1);
  return start + (-(uintptr_t)start & 63);
}

static char *new_chunk(Arena *arena, size_t bytes) {
  Chunk *chunk = calloc(1, sizeof *chunk + 63 + bytes);
  if (!chunk) out_of_memory(bytes);
  chunk->next = arena->chunks;
  arena->chunks = chunk;
  return chunk_start(chunk);
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX / 2) out_of_memory(SIZE_MAX);
  if (!bytes) bytes = 1;
  if (bytes > LARGEST_SHARED) return new_chunk(arena, bytes);
  bytes = (bytes + 15) & ~(size_t)15;
  if (bytes > arena->room) {
    arena->cursor = new_chunk(arena, SHARED_BLOCK_BYTES);
    arena->room = SHARED_BLOCK_BYTES;
  }
  arena->cursor += bytes;
  arena->room -= bytes;
  return arena->cursor - bytes;
}

void *arena_copy(Arena *arena, const void *bytes, size_t size) {
  void *copy = arena_alloc(arena, size, 1);
  return size ? memcpy(copy, bytes, size) : copy;
}

const void *arena_take(Arena *to, Arena *from, const void *bytes, size_t size) {
  for (Chunk **link = &from->chunks; size > SHARED_BLOCK_BYTES && *link; link = &(*link)->next) {
    Chunk *chunk = *link;
    if (chunk_start(chunk) != bytes) continue;
    *link = chunk->next;
    chunk->next = to->chunks;
    to->chunks = chunk;
    return bytes;
  }
  return arena_copy(to, bytes, size);
}

char *arena_string(Arena *arena, const char *text) { return arena_copy(arena, text, strlen(text) + 1); }

char *arena_printf(Arena *arena, const char *format, ...) {
  Text text = {.arena = arena};
  va_list arguments;
  va_start(arguments, format);
  text_vprintf(&text, format, arguments);
  va_end(arguments);
  return text.chars;
}

void *vec_make_room(Arena *arena, void *items, int count, int *capacity, size_t size) {
  if (items && count < *capacity) return items;
  if (count > INT_MAX / 2) fail(FERRULE_LIMIT_EXCEEDED, "a list has more than %d items", INT_MAX / 2);
  const int larger = count < 2 ? 4 : 2 * count;
  void *moved = arena_alloc(arena, (size_t)larger, size);
  if (items) memcpy(moved, items, (size_t)count * size);
  *capacity = larger;
  return moved;
}
