#include "eval/staging.h"

#include <string.h>

enum { PADDING = -1 };

typedef struct StagedAxis {
  int64_t length;
  int64_t *sources; // for each staged position, the input's; or PADDING
  int64_t *taps;    // for each tap, the staged position that the first output reads
} StagedAxis;

typedef struct Copying {
  const Tensor *x;
  Tensor copy;
  StagedAxis axes[MAX_SPATIAL];
  uint64_t fill;
} Copying;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static StagedAxis stage_axis(Memory *memory, const Sliding *sliding, int axis, int64_t inputs, int64_t outputs) {
  const int64_t taps = sliding->window->taps[axis], stride = sliding->window->stride[axis];
  const int64_t dilation = sliding->window->dilation[axis];
  // Taps that are `runs` apart read the same remainder, `shift` positions on. If that is far, each gets its own run.
  const int64_t divisor = common_divisor(stride, dilation), shift = dilation / divisor;
  const int64_t runs = shift > outputs ? taps : min_i64(stride / divisor, taps);
  const int64_t run_length = checked_add(outputs, checked_mul((taps - 1) / runs, shift));
  StagedAxis staged = {.length = checked_mul(runs, run_length), .taps = memory_new(memory, int64_t, taps)};
  staged.sources = memory_new(memory, int64_t, staged.length);
  for (int64_t tap = 0; tap < taps; ++tap) staged.taps[tap] = tap % runs * run_length + tap / runs * shift;
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t start = checked_add(checked_mul(run, dilation), checked_mul(sliding->before[axis], -1));
    for (int64_t i = 0; i < run_length; ++i) {
      const int64_t source = checked_add(start, checked_mul(i, stride));
      staged.sources[run * run_length + i] = source >= 0 && source < inputs ? source : PADDING;
    }
  }
  return staged;
}

static bool moves_nothing(const StagedAxis *axis) {
  for (int64_t i = 0; i < axis->length; ++i)
    if (axis->sources[i] != i) return false;
  return true;
}

#define COPY_LINE(Type)                                                                                                \
  for (int64_t i = 0; i < length; ++i)                                                                                 \
  ((Type *)to)[i] = from && sources[i] != PADDING ? ((const Type *)from)[sources[i] * stride] : (Type)fill

// `from` is NULL within padding.
static void copy_axis(const Copying *c, int axis, int64_t bytes, const char *from, char *to) {
  const int64_t length = c->axes[axis].length, *sources = c->axes[axis].sources, stride = c->x->strides[axis + 2];
  const uint64_t fill = c->fill;
  if (axis + 3 < c->x->rank) {
    for (int64_t i = 0; i < length; ++i)
      copy_axis(c, axis + 1, bytes, from && sources[i] != PADDING ? from + sources[i] * stride * bytes : NULL,
                to + i * c->copy.strides[axis + 2] * bytes);
    return;
  }
  switch (bytes) {
  case 1: COPY_LINE(uint8_t); break;
  case 2: COPY_LINE(uint16_t); break;
  case 4: COPY_LINE(uint32_t); break;
  default: COPY_LINE(uint64_t); break;
  }
}

static void copy_planes(void *argument, int64_t first, int64_t end) {
  const Copying *c = argument;
  for (int64_t plane = first; plane < end; ++plane)
    copy_axis(c, 0, dtype_bytes(c->x->type),
              tensor_count(c->x) ? tensor_at(c->x, tensor_offset(c->x, 0, 2, plane)) : NULL,
              tensor_at(&c->copy, plane * c->copy.strides[1]));
}

Staged stage_input(Memory *memory, const Tensor *x, const Sliding *sliding, const void *fill, const Tensor *y) {
  const Window *window = sliding->window;
  Copying c = {.x = x, .copy = *x};
  memcpy(&c.fill, fill, (size_t)dtype_bytes(x->type));
  bool will_do = x->storage && x->strides[x->rank - 1] == 1;
  Staged staged = {.first_tap = *x, .tap_count = 1};
  for (int axis = 0; axis < window->rank; ++axis) {
    c.axes[axis] = stage_axis(memory, sliding, axis, x->dims[axis + 2], y->dims[axis + 2]);
    c.copy.dims[axis + 2] = c.axes[axis].length;
    will_do &= moves_nothing(&c.axes[axis]);
    staged.tap_count = checked_mul(staged.tap_count, window->taps[axis]);
  }
  if (!will_do) {
    staged.first_tap = c.copy = tensor_new(memory, x->type, &c.copy);
    share_out(x->dims[0] * x->dims[1], c.copy.strides[1], copy_planes, &c);
  }
  int64_t *offsets = memory_new(memory, int64_t, staged.tap_count);
  for (int64_t tap = 0; tap < staged.tap_count; ++tap) {
    offsets[tap] = 0;
    int64_t rest = tap;
    for (int axis = window->rank - 1; axis >= 0; rest /= window->taps[axis--])
      offsets[tap] += c.axes[axis].taps[rest % window->taps[axis]] * staged.first_tap.strides[axis + 2];
  }
  staged.tap_offsets = offsets;
  for (int axis = 2; axis < x->rank; ++axis) staged.first_tap.dims[axis] = y->dims[axis];
  return staged;
}

int64_t images_per_stage(const Tensor *x) {
  enum { STAGE_ELEMENTS = 4 << 20 };
  return max_i64(1, STAGE_ELEMENTS / max_i64(1, tensor_extent(x, 1, x->rank)));
}
