#include "eval/kernels/window_input.h"

// `count` staged positions from `at` on hold the input's positions from `source` on, a stride apart.
typedef struct StagedSpan {
  int64_t at, source, count;
} StagedSpan;

typedef struct StagedAxis {
  int64_t length, stride, run_count;
  StagedSpan *runs;
  int64_t *taps; // for each tap, the staged position that the first output reads
  bool padded;
} StagedAxis;

typedef struct Copying {
  const Tensor *x;
  Tensor copy;
  StagedAxis axes[MAX_SPATIAL];
  const void *fill; // NULL if there is no padding
  BlockKernel move;
  int64_t bytes;
} Copying;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static StagedAxis stage_axis(Memory *memory, const Sliding *sliding, int axis, int64_t inputs, int64_t outputs) {
  const int64_t taps = sliding->window->taps[axis], stride = sliding->window->stride[axis];
  const int64_t dilation = sliding->window->dilation[axis];
  // Taps that are `runs` apart read the same remainder, `shift` positions on. If that is far, each gets its own run.
  const int64_t divisor = common_divisor(stride, dilation), shift = dilation / divisor;
  const int64_t runs = shift > outputs ? taps : min_i64(stride / divisor, taps);
  const int64_t run_length = checked_add(outputs, checked_mul((taps - 1) / runs, shift));
  StagedAxis staged = {.length = checked_mul(runs, run_length), .stride = min_i64(stride, inputs), .run_count = runs};
  staged.taps = memory_new(memory, int64_t, taps);
  staged.runs = memory_new(memory, StagedSpan, runs);
  for (int64_t tap = 0; tap < taps; ++tap) staged.taps[tap] = tap % runs * run_length + tap / runs * shift;
  for (int64_t run = 0; run < runs; ++run) {
    const Span inside = sliding_span(sliding, axis, run, run_length, inputs);
    staged.runs[run] = (StagedSpan){run * run_length + inside.first, inside.met, inside.count};
    staged.padded |= inside.count < run_length;
  }
  return staged;
}

Span sliding_span(const Sliding *sliding, int axis, int64_t tap, int64_t positions, int64_t extent) {
  const int64_t stride = sliding->window->stride[axis];
  const int64_t lead = checked_add(sliding->before[axis], -checked_mul(tap, sliding->window->dilation[axis]));
  const int64_t first = lead > 0 ? ceil_div(lead, stride) : 0, reach = checked_add(extent, lead);
  const int64_t end = reach > 0 ? min_i64(positions, ceil_div(reach, stride)) : 0;
  return first < end ? (Span){first, end - first, first * stride - lead} : (Span){0};
}

static bool moves_nothing(const StagedAxis *axis) {
  return axis->run_count == 1 && !axis->padded && !axis->runs[0].source && axis->stride == 1;
}

// Copies `rows` sheets of the axes from `axis` on. The last two axes go in one call.
static void copy_axis(const Copying *c, int axis, Block to, Block from, int64_t rows) {
  const StagedAxis *staged = &c->axes[axis];
  const int64_t to_step = c->copy.strides[axis + 2] * c->bytes, from_step = c->x->strides[axis + 2] * c->bytes;
  for (const StagedSpan *run = staged->runs; run < staged->runs + staged->run_count; ++run) {
    if (!run->count) continue;
    Block target = {to.data + run->at * to_step, to.pitch, to_step};
    Block source = {from.data + run->source * from_step, from.pitch, from_step * staged->stride};
    if (axis + 3 == c->x->rank) {
      c->move((Block[]){target, source}, rows, run->count);
      continue;
    }
    for (int64_t row = 0; row < rows; ++row)
      copy_axis(c, axis + 1, (Block){target.data + row * target.pitch, target.step, 0},
                (Block){source.data + row * source.pitch, source.step, 0}, run->count);
  }
}

static void copy_planes(void *argument, int64_t first, int64_t end) {
  const Copying *c = argument;
  for (int64_t plane = first; plane < end; ++plane) {
    const Block to = {tensor_at(&c->copy, plane * c->copy.strides[1]), 0, c->bytes};
    if (c->fill) c->move((Block[]){to, {(char *)c->fill, 0, 0}}, 1, c->copy.strides[1]);
    if (tensor_count(c->x)) copy_axis(c, 0, to, (Block){tensor_at(c->x, tensor_offset(c->x, 0, 2, plane)), 0, 0}, 1);
  }
}

Staged stage_input(Memory *memory, const Tensor *x, const Sliding *sliding, const void *fill, const Tensor *y) {
  const Window *window = sliding->window;
  const int rank = window->rank;
  ensure(rank >= 1);
  Copying c = {.x = x, .copy = *x, .move = block_kernel(SCALAR_BITCAST, x->type), .bytes = dtype_bytes(x->type)};
  bool will_do = x->storage && x->strides[x->rank - 1] == 1;
  Staged staged = {.first_tap = *x, .tap_count = 1};
  for (int axis = 0; axis < rank; ++axis) {
    c.axes[axis] = stage_axis(memory, sliding, axis, x->dims[axis + 2], y->dims[axis + 2]);
    c.copy.dims[axis + 2] = c.axes[axis].length;
    if (c.axes[axis].padded) c.fill = fill;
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
    for (int axis = rank - 1; axis >= 0; rest /= window->taps[axis--])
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
