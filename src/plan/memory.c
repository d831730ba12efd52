// The memory plan. Activations are packed at the tuned shapes, but only their order from bottom to top is kept: two
// that are ever live together are joined by a chain of `above` links, which keeps them apart whatever their sizes.
#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "plan/lifetime.h"
#include "plan/walk.h"

enum { ALIGNMENT = 256, WINDOW = 1024 };

// Sizes that are unknown or absurd at the tuned shapes count as this, which keeps sums of them from overflowing.
static const int64_t LARGEST_PACKED = (int64_t)1 << 36;

typedef struct Item {
  int buffer;
  Lifetime life;
  int rank; // its place in arena_order
  int64_t bytes, offset;
} Item;

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int by_start(const void *left, const void *right) {
  const Item *a = left, *b = right;
  return a->life.first != b->life.first ? COMPARE(a->life.first, b->life.first) : COMPARE(a->buffer, b->buffer);
}

static int by_end(const void *left, const void *right) {
  const Item *a = left, *b = right;
  return a->life.last != b->life.last ? COMPARE(a->life.last, b->life.last) : by_start(a, b);
}

static int largest_first(const void *left, const void *right) {
  const Item *a = left, *b = right;
  return a->bytes != b->bytes ? COMPARE(b->bytes, a->bytes) : by_start(a, b);
}

static int lowest_first(const void *left, const void *right) {
  const Item *a = left, *b = right;
  return a->offset != b->offset ? COMPARE(a->offset, b->offset) : by_start(a, b);
}

// ---- Packing ----

// Items are placed a window at a time, largest first, so that the time per item is bounded.
typedef struct Packer {
  Item *placed; // those that may still be live, lowest first; at most two windows
  int count;
  int64_t floor; // nothing goes below this until after step `floor_until`: it stands for items that were left out
  int floor_until;
} Packer;

static void start_window(Packer *packer, int now) {
  if (packer->floor_until < now) packer->floor = 0;
  int live = 0, kept = 0;
  for (int i = 0; i < packer->count; ++i) live += packer->placed[i].life.last >= now;
  for (int i = 0; i < packer->count; ++i) {
    const Item item = packer->placed[i];
    if (item.life.last < now) continue;
    if (live-- <= WINDOW) {
      packer->placed[kept++] = item;
    } else {
      packer->floor = max_i64(packer->floor, item.offset + item.bytes);
      if (item.life.last > packer->floor_until) packer->floor_until = item.life.last;
    }
  }
  packer->count = kept;
}

// Takes the smallest gap that fits among the items that are live with it, or else goes on top of them.
static void place(Packer *packer, Item *item) {
  int64_t top = packer->floor, best = -1, best_gap = INT64_MAX;
  for (int i = 0; i < packer->count; ++i) {
    const Item *other = &packer->placed[i];
    if (other->life.last < item->life.first || other->life.first > item->life.last) continue;
    const int64_t gap = other->offset - top;
    if (gap >= item->bytes && gap < best_gap) {
      best = top;
      best_gap = gap;
    }
    top = max_i64(top, other->offset + other->bytes);
  }
  item->offset = best < 0 ? top : best;
  int at = packer->count++;
  for (; at && packer->placed[at - 1].offset > item->offset; --at) packer->placed[at] = packer->placed[at - 1];
  packer->placed[at] = *item;
}

// Leaves the items sorted from bottom to top.
static void pack(Arena *scratch, Item *items, int count) {
  Packer packer = {.placed = arena_new(scratch, Item, min_i64(count, (int64_t)2 * WINDOW))};
  qsort(items, (size_t)count, sizeof *items, by_start);
  for (int start = 0; start < count; start += WINDOW) {
    const int length = (int)min_i64(WINDOW, count - start);
    start_window(&packer, items[start].life.first);
    qsort(items + start, (size_t)length, sizeof *items, largest_first);
    for (int i = 0; i < length; ++i) place(&packer, &items[start + i]);
  }
  qsort(items, (size_t)count, sizeof *items, lowest_first);
}

// ---- Links ----

// A set of ranks that finds a member's neighbours in logarithmic time: a binary tree of counts.
typedef struct RankSet {
  int *counts;
  int leaves;
} RankSet;

static void rank_set_add(const RankSet *set, int rank, int change) {
  for (int node = set->leaves + rank; node; node /= 2) set->counts[node] += change;
}

// The nearest member above (`side` 1) or below (`side` 0), or -1.
static int rank_set_neighbour(const RankSet *set, int rank, int side) {
  int node = set->leaves + rank;
  while (node > 1 && (node % 2 == side || !set->counts[node ^ 1])) node /= 2;
  if (node == 1) return -1;
  for (node ^= 1; node < set->leaves;) node = set->counts[2 * node + !side] ? 2 * node + !side : 2 * node + side;
  return node - set->leaves;
}

// Each buffer is linked to its two neighbours among those that are live when it starts. Neighbours that a dead buffer
// leaves next to each other stay joined through it, so this takes at most two links a buffer.
static void link_neighbours(Plan *plan, Arena *scratch, Item *items, int count) {
  RankSet live = {.leaves = 1};
  while (live.leaves < count) live.leaves *= 2;
  live.counts = arena_new(scratch, int, 2 * (size_t)live.leaves);
  Item *ending = arena_copy(scratch, items, (size_t)count * sizeof *items);
  qsort(items, (size_t)count, sizeof *items, by_start);
  qsort(ending, (size_t)count, sizeof *ending, by_end);
  const int *order = plan->arena_order.items;
  for (const Item *item = items; item < items + count; ++item) {
    for (; ending->life.last < item->life.first; ++ending) rank_set_add(&live, ending->rank, -1);
    const int below = rank_set_neighbour(&live, item->rank, 0), above = rank_set_neighbour(&live, item->rank, 1);
    if (below >= 0) vec_push(plan->arena, &plan->buffers.items[item->buffer].above, order[below]);
    if (above >= 0) vec_push(plan->arena, &plan->buffers.items[order[above]].above, item->buffer);
    rank_set_add(&live, item->rank, 1);
  }
}

static int64_t tuned_bytes(Size size, Bindings *tuned) {
  int64_t bytes;
  if (!size_try_eval(size, tuned, &bytes)) bytes = size_upper_bound(size);
  return round_up(min_i64(max_i64(bytes, 1), LARGEST_PACKED), ALIGNMENT);
}

// Buffers that only other shapes reach are packed by themselves, at the bottom. They take no room at the tuned shapes.
static void arrange_activations(Plan *plan, Arena *scratch, const Lifetime *lifetimes) {
  Bindings *tuned = bindings_create(scratch);
  if (plan->signature.profiles.count) signature_bind_point(&plan->signature, 0, POINT_OPT, tuned);
  bool *reached = arena_new(scratch, bool, plan->buffers.count);
  plan_mark_reached(plan, tuned, reached);
  Item *items = arena_new(scratch, Item, plan->buffers.count);
  int count = 0;
  for (int layer = 0; layer < 2; ++layer) {
    const int start = count;
    for (int i = 0; i < plan->buffers.count; ++i) {
      const Buffer *buffer = &plan->buffers.items[i];
      if (buffer->kind != BUFFER_ACTIVATION || !lifetimes[i].first || reached[i] != layer) continue;
      ensure(!size_is_late(buffer->bytes));
      items[count++] = (Item){.buffer = i, .life = lifetimes[i], .bytes = tuned_bytes(buffer->bytes, tuned)};
    }
    pack(scratch, items + start, count - start);
  }
  memset(&plan->arena_order, 0, sizeof plan->arena_order);
  vec_each (buffer, &plan->buffers) memset(&buffer->above, 0, sizeof buffer->above);
  for (int i = 0; i < count; ++i) {
    items[i].rank = i;
    vec_push(plan->arena, &plan->arena_order, items[i].buffer);
  }
  link_neighbours(plan, scratch, items, count);
}

// ---- Dropping what is unused ----

typedef struct KernelCensus {
  Plan *plan;
  const Kernel *old;
  int *numbers; // the new index plus 1
  Table seen;   // a step may stand in several blocks
} KernelCensus;

static void renumber_kernel(void *argument, Step *step) {
  KernelCensus *census = argument;
  if (step->kind != STEP_LAUNCH || table_get_pointer(&census->seen, step)) return;
  table_put_pointer(&census->seen, step, step);
  int *number = &census->numbers[step->launch.kernel];
  if (!*number) {
    vec_push(census->plan->arena, &census->plan->kernels, census->old[step->launch.kernel]);
    *number = census->plan->kernels.count;
  }
  step->launch.kernel = *number - 1;
}

static void drop_kernels(Plan *plan, Arena *scratch) {
  KernelCensus census = {plan, plan->kernels.items, arena_new(scratch, int, plan->kernels.count), {.arena = scratch}};
  memset(&plan->kernels, 0, sizeof plan->kernels);
  plan_each_step(&plan->main, renumber_kernel, &census);
}

// Buffers keep their numbers: an unused weight's becomes an empty activation. Weights keep their order.
static void drop_weights(Plan *plan, Arena *scratch, const Lifetime *lifetimes) {
  const Bytes *old = plan->weights.items;
  const int count = plan->weights.count;
  int *numbers = arena_new(scratch, int, count);
  for (int i = 0; i < plan->buffers.count; ++i) {
    Buffer *buffer = &plan->buffers.items[i];
    if (buffer->kind != BUFFER_WEIGHT && buffer->kind != BUFFER_COUNTERS) continue;
    if (!lifetimes[i].first) *buffer = (Buffer){.kind = BUFFER_ACTIVATION};
    if (buffer->kind == BUFFER_WEIGHT) numbers[buffer->index] = 1;
  }
  memset(&plan->weights, 0, sizeof plan->weights);
  for (int i = 0; i < count; ++i) {
    if (!numbers[i]) continue;
    numbers[i] = plan->weights.count;
    vec_push(plan->arena, &plan->weights, old[i]);
  }
  vec_each (buffer, &plan->buffers) {
    if (buffer->kind == BUFFER_WEIGHT) buffer->index = numbers[buffer->index];
  }
}

void plan_memory(Plan *plan) {
  Arena *scratch = arena_open();
  const Lifetime *lifetimes = plan_lifetimes(scratch, plan);
  drop_kernels(plan, scratch);
  drop_weights(plan, scratch, lifetimes);
  arrange_activations(plan, scratch, lifetimes);
  arena_close(scratch);
}

int64_t plan_arena_layout(const Plan *plan, Bindings *bindings, int64_t *offsets) {
  Arena *scratch = arena_open();
  bool *reached = arena_new(scratch, bool, plan->buffers.count);
  int64_t *ends = arena_new(scratch, int64_t, plan->buffers.count);
  plan_mark_reached(plan, bindings, reached);
  for (int i = 0; offsets && i < plan->buffers.count; ++i) offsets[i] = 0;
  int64_t total = 0;
  vec_each (index, &plan->arena_order) {
    const Buffer *buffer = &plan->buffers.items[*index];
    int64_t start = 0;
    vec_each (lower, &buffer->above) start = max_i64(start, ends[*lower]);
    const int64_t bytes = reached[*index] ? max_i64(size_eval(buffer->bytes, bindings), 0) : 0;
    ends[*index] = checked_add(start, round_up(bytes, ALIGNMENT));
    total = max_i64(total, ends[*index]);
    if (offsets) offsets[*index] = start;
  }
  arena_close(scratch);
  return total;
}
