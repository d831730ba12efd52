// The copy engine. A load poisons its destination at once, and lands only when no thread can go on without it.
#include <stdlib.h>
#include <string.h>

#include "machine/threads.h"

typedef struct Copy {
  struct Copy *next;
  Block *block;
  u32 address, bytes, swizzle_bytes;
  Barrier *barrier;
  u8 data[]; // unswizzled
} Copy;

static Copy *loads;               // oldest first
static Copy **load_link = &loads; // at or ahead of the end of `loads`

// Swizzling moves bytes within a row of the box, so they stay within the copy's range.
static u8 *shared_chunk(const Copy *copy, u8 *start, u32 offset) {
  return start + (swizzled(copy->address + offset, copy->swizzle_bytes) - copy->address);
}

static Copy *add_load(Block *block, u32 to, u32 bytes, u32 barrier) {
  memset(shared_bytes(block, to, bytes), POISON, bytes);
  Copy *copy = allocate(sizeof *copy + bytes);
  copy->block = block;
  copy->address = to & 0xFFFFFF;
  copy->bytes = bytes;
  while (*load_link) load_link = &(*load_link)->next;
  *load_link = copy;
  load_link = &copy->next;
  copy->barrier = barrier_at(block, barrier);
  return copy;
}

static Block *destination(u32 to, u32 barrier) {
  if (to >> 24 != barrier >> 24) standin_fault("the data at %#x and barrier at %#x are in two blocks", to, barrier);
  return block_of(to);
}

bool copies_land(void) {
  const Copy *wanted = loads;
  while (wanted && !wanted->barrier->waiters.first) wanted = wanted->next;
  if (!wanted && !loads) return false;
  Barrier *barrier = (wanted ? wanted : loads)->barrier;
  const u32 phase = barrier->phase;
  load_link = &loads;
  for (Copy **link = &loads; *link && barrier->phase == phase;) {
    Copy *copy = *link;
    if (copy->barrier != barrier) {
      link = &copy->next;
      continue;
    }
    u8 *start = shared_bytes(copy->block, copy->address, copy->bytes);
    for (u32 offset = 0; offset < copy->bytes; offset += 16)
      memcpy(shared_chunk(copy, start, offset), copy->data + offset, 16);
    barrier_count_bytes(barrier, -(int)copy->bytes);
    *link = copy->next;
    free(copy);
  }
  return true;
}

void standin_store_remote(u32 to, const u32 *words, u32 barrier) {
  if (to % 16) standin_fault("a remote store to %#x is not aligned to 16 bytes", to);
  memcpy(add_load(destination(to, barrier), to, 16, barrier)->data, words, 16);
}

void standin_bulk_load(u32 to, const void *from, u32 bytes, u32 barrier, int blocks) {
  if ((to | (u64)from | bytes) % 16) standin_fault("a copy of %u bytes from %p to %#x is not aligned", bytes, from, to);
  if (!memory_holds(from, bytes)) standin_fault("%u bytes at %p are not device memory", bytes, from);
  if (blocks < 0) memcpy(add_load(destination(to, barrier), to, bytes, barrier)->data, from, bytes);
  for (u32 rank = 0; blocks > 0 && rank < MAX_CLUSTER; ++rank)
    if (blocks >> rank & 1) memcpy(add_load(block_of(rank << 24), to, bytes, barrier)->data, from, bytes);
}

// ---- Tensor maps ----

static u32 row_bytes(const EncodedMap *map) { return (u32)map->box[0] * map->element_bytes; }
static int box_steps(const EncodedMap *map, int axis) {
  return (map->box[axis] + map->steps[axis] - 1) / map->steps[axis];
}

static u32 box_bytes(const EncodedMap *map) {
  if (map->im2col) return row_bytes(map) * map->box[1];
  u32 bytes = row_bytes(map);
  for (int axis = 1; axis < map->rank; ++axis) bytes *= (u32)box_steps(map, axis);
  return bytes;
}

static i64 last_corner(const EncodedMap *map, int axis) { return (i64)map->last[axis] + map->upper[axis - 1]; }

static void check_box(const EncodedMap *map, const StandinBox *box, u32 address) {
  if (map->magic != MAP_MAGIC) standin_fault("that is not a tensor map");
  if ((u64)map - (u64)cluster.grid->arguments >= 32768 && !memory_holds(map, 128))
    standin_fault("a tensor map must lie in the arguments or in device memory, and not be copied");
  if (map->rank != box->rank || map->im2col != box->im2col)
    standin_fault("the instruction does not fit a%s map of rank %d", map->im2col ? "n im2col" : " tiled", map->rank);
  if (address % 128) standin_fault("a box at %#x is not aligned to 128 bytes", address);
  if ((i64)box->at[0] * map->element_bytes % 16)
    standin_fault("a box that starts at element %d of a row is not aligned to 16 bytes", box->at[0]);
  if (map->swizzle_bytes && row_bytes(map) != map->swizzle_bytes)
    standin_fault("rows of %u bytes under a swizzle of %d are not modelled", row_bytes(map), map->swizzle_bytes);
  for (int axis = 1; map->im2col && axis < map->rank - 1; ++axis) {
    if (box->at[axis] < map->lower[axis - 1] || box->at[axis] > last_corner(map, axis))
      standin_fault("the window at %d on axis %d is outside the bounding box", box->at[axis], axis);
    if (box->tap[axis - 1] >> (map->rank == 3 ? 16 : map->rank == 4 ? 8 : 5))
      standin_fault("an im2col offset of %d is too large", box->tap[axis - 1]);
  }
}

static void next_row(const EncodedMap *map, const StandinBox *box, i64 *at) {
  for (int axis = 1; axis < map->rank; ++axis) {
    at[axis] += map->steps[axis];
    if (axis == map->rank - 1) return;
    if (map->im2col ? at[axis] <= last_corner(map, axis) : at[axis] - box->at[axis] < map->box[axis]) return;
    at[axis] = map->im2col ? map->lower[axis - 1] : box->at[axis];
  }
}

// Copies the part of a box that is inside the tensor, to its rows laid end to end.
static void transfer(const EncodedMap *map, const StandinBox *box, u8 *rows) {
  i64 at[5];
  for (int axis = 0; axis < 5; ++axis) at[axis] = box->at[axis];
  const i64 first = at[0] < 0 ? 0 : at[0], extent = (i64)map->last[0] + 1;
  const i64 end = at[0] + map->box[0] < extent ? at[0] + map->box[0] : extent;
  const size_t bytes = (size_t)(end - first) * map->element_bytes;
  for (u8 *row = rows, *stop = rows + box_bytes(map); row < stop && first < end; row += row_bytes(map)) {
    u64 offset = (u64)first * map->element_bytes;
    bool inside = true;
    for (int axis = 1; axis < map->rank; ++axis) {
      const u64 index = (u64)(at[axis] + (axis < 4 ? box->tap[axis - 1] : 0));
      inside &= index <= map->last[axis];
      offset += index * map->strides[axis - 1];
    }
    next_row(map, box, at);
    if (!inside) continue;
    u8 *global = map->base + offset, *local = row + (first - at[0]) * map->element_bytes;
    if (!memory_holds(global, bytes)) standin_fault("a tensor map reaches outside device memory, at %p", global);
    memcpy(local, global, bytes);
  }
}

static void round_rows_to_tf32(u8 *rows, u32 bytes) {
  for (u32 offset = 0, bits; offset < bytes; offset += 4) {
    memcpy(&bits, rows + offset, 4);
    if ((bits & 0x7FFFFFFF) <= 0x7F800000) bits = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
    memcpy(rows + offset, &bits, 4);
  }
}

static void load_box(Block *block, u32 to, const EncodedMap *map, u32 barrier, const StandinBox *box) {
  Copy *copy = add_load(block, to, box_bytes(map), barrier);
  copy->swizzle_bytes = map->swizzle_bytes;
  transfer(map, box, copy->data);
  if (map->round_to_tf32) round_rows_to_tf32(copy->data, copy->bytes);
}

void standin_tma_load(u32 to, const void *map, u32 barrier, int blocks, const StandinBox *box) {
  check_box(map, box, to);
  if (blocks < 0) load_box(destination(to, barrier), to, map, barrier, box);
  for (u32 rank = 0; blocks > 0 && rank < MAX_CLUSTER; ++rank)
    if (blocks >> rank & 1) load_box(block_of(rank << 24), to, map, barrier, box);
}

void copies_end_block(const Block *block) {
  for (const Copy *copy = loads; copy; copy = copy->next)
    if (copy->block == block) standin_fault("the block ends with a load to %#x in flight", copy->address);
}

void copies_reset(void) {
  load_link = &loads;
  while (loads) {
    Copy *copy = loads;
    loads = copy->next;
    free(copy);
  }
}
