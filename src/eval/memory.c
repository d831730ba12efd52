#include "eval/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/integer.h"

// Capacities come in four classes to each doubling. A request may be served by a block up to twice as large.
enum { CLASSES_PER_DOUBLING = 4, CLASS_COUNT = 64 * CLASSES_PER_DOUBLING, SMALLEST_LOG2 = 6 };
enum { HUGE_PAGE = 2 << 20, IDLE_ALLOWANCE = 64 << 20 };

struct Memory {
  Arena *arena;
  Storage *all, *emptied, *idle[CLASS_COUNT];
  Vec(Storage *) held;
  size_t owned_bytes, live_bytes, most_live_bytes;
};

static size_t class_capacity(int size_class) {
  return (size_t)(CLASSES_PER_DOUBLING + size_class % CLASSES_PER_DOUBLING)
         << (size_class / CLASSES_PER_DOUBLING + SMALLEST_LOG2 - 2);
}

static int class_of(size_t bytes) {
  if (bytes <= 1u << SMALLEST_LOG2) return 0;
  int size_class = (63 - __builtin_clzll(bytes) - SMALLEST_LOG2) * CLASSES_PER_DOUBLING;
  while (class_capacity(size_class) < bytes) ++size_class;
  return size_class;
}

static void free_blocks(void *memory) {
  for (Storage *storage = ((Memory *)memory)->all; storage; storage = storage->next) free(storage->data);
}

Memory *memory_create(Arena *arena) {
  Memory *memory = arena_new(arena, Memory, 1);
  memory->arena = arena;
  arena_defer(arena, free_blocks, memory);
  return memory;
}

static void push(Storage **list, Storage *storage) {
  storage->next_idle = *list;
  *list = storage;
}

static Storage *pop(Storage **list) {
  Storage *storage = *list;
  if (storage) *list = storage->next_idle;
  return storage;
}

void memory_reset(Memory *memory) {
  memory->held.count = 0;
  for (Storage *storage = memory->all; storage; storage = storage->next) {
    if (!storage->references) continue;
    storage->references = 1;
    storage_release(memory, storage);
  }
}

// Frees idle blocks, largest first, so that what is owned stays near the most that was ever needed at once.
static void make_room(Memory *memory, size_t wanted) {
  const size_t live = memory->live_bytes + wanted;
  const size_t needed = live > memory->most_live_bytes ? live : memory->most_live_bytes;
  const size_t allowed = needed + needed / 8 + IDLE_ALLOWANCE;
  for (int size_class = CLASS_COUNT - 1; size_class >= 0 && memory->owned_bytes + wanted > allowed;) {
    Storage *storage = pop(&memory->idle[size_class]);
    if (!storage) {
      --size_class;
      continue;
    }
    free(storage->data);
    storage->data = NULL;
    memory->owned_bytes -= storage->capacity;
    push(&memory->emptied, storage);
  }
}

static Storage *new_block(Memory *memory, size_t capacity) {
  make_room(memory, capacity);
  Storage *storage = pop(&memory->emptied);
  if (!storage) {
    storage = arena_new(memory->arena, Storage, 1);
    storage->next = memory->all;
    memory->all = storage;
  }
  storage->data = heap_alloc(capacity + STORAGE_SLACK);
  storage->capacity = capacity;
  memory->owned_bytes += capacity;
  if (capacity >= 2 * (size_t)HUGE_PAGE) { // otherwise page faults cost more than most kernels
    const size_t skipped = -(uintptr_t)storage->data % HUGE_PAGE;
    madvise(storage->data + skipped, (capacity - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  }
  return storage;
}

Storage *memory_allocate(Memory *memory, int64_t count, int64_t size) {
  const int size_class = class_of((size_t)checked_mul(count, size));
  Storage *storage = NULL;
  for (int larger = 0; !storage && larger <= CLASSES_PER_DOUBLING; ++larger)
    storage = pop(&memory->idle[size_class + larger]);
  if (!storage) storage = new_block(memory, class_capacity(size_class));
  storage->bytes = (size_t)(count * size);
  storage->where = ON_HOST_ALONE;
  memory->live_bytes += storage->capacity;
  if (memory->live_bytes > memory->most_live_bytes) memory->most_live_bytes = memory->live_bytes;
  memory_hold(memory, storage);
  return storage;
}

int memory_mark(const Memory *memory) { return memory->held.count; }

void memory_release_to(Memory *memory, int mark) {
  while (memory->held.count > mark) storage_release(memory, memory->held.items[--memory->held.count]);
}

void memory_hold(Memory *memory, Storage *storage) {
  if (!storage) return;
  ++storage->references;
  vec_push(memory->arena, &memory->held, storage);
}

void storage_retain(Storage *storage) {
  if (storage) ++storage->references;
}

void storage_release(Memory *memory, Storage *storage) {
  if (!storage || --storage->references) return;
  memory->live_bytes -= storage->capacity;
  push(&memory->idle[class_of(storage->capacity)], storage);
}

void storage_give_away(Storage *storage, Arena *arena) {
  char *data = storage->data;
  storage->data = NULL;
  arena_defer(arena, free, data);
}
