// The kernels that rank elements: sorting, the position of the best, and suppression of overlapping boxes.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "eval/kernels/kernels.h"
#include "ir/scalar_math.h"
// After the types that it uses.
#include "ir/overlap.cuh"

typedef struct Ranking {
  Tensor x; // of a 64-bit type
  const Tensor *y;
  int axis;
  bool descending, last;
  bool nan_is_first; // else it is the largest value
} Ranking;

typedef struct Ranked {
  uint64_t key;
  int64_t position;
} Ranked;

// A number that is smaller for the element that comes first.
static uint64_t key_of(const Ranking *r, int64_t offset) {
  const uint64_t top = UINT64_C(1) << 63;
  uint64_t key;
  memcpy(&key, r->x.data + offset * (int64_t)sizeof key, sizeof key);
  if (r->x.type == DTYPE_I64) key ^= top;
  if (r->x.type == DTYPE_F64) {
    const double value = ((const double *)r->x.data)[offset];
    if (isnan(value) && r->nan_is_first) return 0;
    key = isnan(value) ? UINT64_MAX : value == 0 ? top : key & top ? ~key : key | top;
  }
  return r->descending ? ~key : key;
}

static void find_best(void *argument, int64_t first, int64_t end) {
  const Ranking *r = argument;
  for (int64_t line = first; line < end; ++line) {
    const int64_t start = tensor_line_offset(&r->x, r->axis, line);
    Ranked best = {UINT64_MAX, 0};
    for (int64_t i = 0; i < r->x.dims[r->axis]; ++i) {
      const uint64_t key = key_of(r, start + i * r->x.strides[r->axis]);
      if (key < best.key || (r->last && key == best.key)) best = (Ranked){key, i};
    }
    ((int64_t *)r->y->data)[line] = best.position;
  }
}

void kernel_arg_reduce(Memory *memory, const Tensor *x, ReduceAttributes reduce, const Tensor *y) {
  Ranking r = {.x = tensor_cast(memory, x, widest_alike(x->type)),
               .y = y,
               .axis = __builtin_ctz(reduce.axes),
               .descending = reduce.kind == REDUCE_ARGMAX,
               .last = reduce.last,
               .nan_is_first = true};
  share_out(tensor_count(y), x->dims[r.axis], find_best, &r);
}

static int compare_ranked(const void *left, const void *right) {
  const Ranked *a = left, *b = right;
  return a->key != b->key ? (a->key > b->key) - (a->key < b->key)
                          : (a->position > b->position) - (a->position < b->position);
}

// When the buffer of candidates is full, only the best are kept. The worst of those is then a threshold that rejects
// most later elements.
static void sort_lines(void *argument, int64_t first, int64_t end) {
  enum { LEAST_SPARE = 64 };
  const Ranking *r = argument;
  const int64_t length = r->x.dims[r->axis], wanted = r->y->dims[r->axis];
  const int64_t room = min_i64(length, 2 * wanted + LEAST_SPARE);
  Arena *arena = arena_open();
  Ranked *ranked = arena_new(arena, Ranked, room);
  for (int64_t line = first; line < end; ++line) {
    const int64_t start = tensor_line_offset(&r->x, r->axis, line);
    int64_t count = 0;
    bool pruned = false;
    for (int64_t i = 0; i < length; ++i) {
      const uint64_t key = key_of(r, start + i * r->x.strides[r->axis]);
      if (pruned && key >= ranked[wanted - 1].key) continue;
      if (count == room) {
        qsort(ranked, (size_t)count, sizeof *ranked, compare_ranked);
        count = wanted;
        pruned = true;
      }
      ranked[count++] = (Ranked){key, i};
    }
    qsort(ranked, (size_t)count, sizeof *ranked, compare_ranked);
    int64_t *positions = (int64_t *)r->y->data + tensor_line_offset(r->y, r->axis, line);
    for (int64_t i = 0; i < wanted; ++i) positions[i * r->y->strides[r->axis]] = ranked[i].position;
  }
  arena_close(arena);
}

void kernel_sort(Memory *memory, const Tensor *x, SortAttributes sort, const Tensor *y) {
  enum { COST_PER_KEY = 32 };
  Ranking r = {
      .x = tensor_cast(memory, x, widest_alike(x->type)), .y = y, .axis = sort.axis, .descending = sort.descending};
  share_out(tensor_count(y) / y->dims[sort.axis], x->dims[sort.axis] * COST_PER_KEY, sort_lines, &r);
}

typedef struct Suppressing {
  const Tensor *boxes, *eligible, *y;
  Overlap measure;
  float threshold;
  int64_t limit;
} Suppressing;

static float lesser(float a, float b) { return a < b ? a : b; }
static float greater(float a, float b) { return a > b ? a : b; }

// The boxes kept so far, by field, so that a block of them is compared at once. The rest of a block has no area.
enum { BOX_BLOCK = 64 };
typedef struct BoxBlock {
  float low[2][BOX_BLOCK], high[2][BOX_BLOCK], area[BOX_BLOCK];
} BoxBlock;

static bool overlaps_any(const BoxBlock *kept, Box box, float area, float threshold) {
  int any = 0;
#pragma omp simd reduction(| : any)
  for (int j = 0; j < BOX_BLOCK; ++j) {
    const float height = lesser(kept->high[0][j], box.at[2]) - greater(kept->low[0][j], box.at[0]),
                width = lesser(kept->high[1][j], box.at[3]) - greater(kept->low[1][j], box.at[1]);
    const float shared = ((height > 0) & (width > 0)) ? height * width : 0;
    any |= (kept->area[j] > 0) & (shared / (kept->area[j] + area - shared) > threshold);
  }
  return any;
}

typedef struct Kept {
  Box *boxes;
  BoxBlock *blocks; // the same, for the usual measure
  int64_t count;
} Kept;

static bool is_suppressed(const Suppressing *s, const Kept *kept, Box box) {
  static float (*const measures[])(Box, Box) = {[OVERLAP_OF_PIXELS] = overlap_of_pixels,
                                                [OVERLAP_AS_IN_CAFFE] = overlap_as_in_caffe,
                                                [OVERLAP_OF_GAUSSIANS] = overlap_of_gaussians};
  const bool usual = s->measure == OVERLAP_OF_AREAS;
  const float area = box_area(box, 0);
  for (int64_t j = 0; j < kept->count; j += usual ? BOX_BLOCK : 1)
    if (usual ? area > 0 && overlaps_any(&kept->blocks[j / BOX_BLOCK], box, area, s->threshold)
              : measures[s->measure](kept->boxes[j], box) > s->threshold)
      return true;
  return false;
}

static void keep(Kept *kept, Box box) {
  BoxBlock *block = &kept->blocks[kept->count / BOX_BLOCK];
  const int64_t j = kept->count % BOX_BLOCK;
  if (!j) memset(block->area, 0, sizeof block->area);
  for (int axis = 0; axis < 2; ++axis) block->low[axis][j] = box.at[axis], block->high[axis][j] = box.at[2 + axis];
  block->area[j] = box_area(box, 0);
  kept->boxes[kept->count++] = box;
}

static void suppress_rows(void *argument, int64_t first, int64_t end) {
  const Suppressing *s = argument;
  const int64_t length = s->y->dims[1], *strides = s->boxes->strides;
  Arena *arena = arena_open();
  Kept kept = {arena_new(arena, Box, length), arena_new(arena, BoxBlock, length / BOX_BLOCK + 1), 0};
  for (int64_t row = first; row < end; ++row, kept.count = 0)
    for (int64_t i = 0; i < length; ++i) {
      const float *at = (const float *)s->boxes->data + row * strides[0] + i * strides[1];
      Box box = {0};
      for (int field = 0; field < overlap_fields(s->measure); ++field) box.at[field] = at[field * strides[2]];
      const bool keeps = kept.count < s->limit &&
                         s->eligible->data[row * s->eligible->strides[0] + i * s->eligible->strides[1]] &&
                         !is_suppressed(s, &kept, box);
      s->y->data[row * length + i] = (char)keeps;
      if (keeps) keep(&kept, box);
    }
  arena_close(arena);
}

void kernel_suppress(const Tensor *boxes, const Tensor *eligible, Overlap measure, float threshold, int64_t limit,
                     const Tensor *y) {
  enum { COST_PER_BOX = 64 };
  Suppressing s = {boxes, eligible, y, measure, threshold, limit};
  share_out(y->dims[0], y->dims[1] * COST_PER_BOX, suppress_rows, &s);
}
