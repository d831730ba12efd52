#include "eval/kernels/window_input.h"

enum { MOST_TAPS_SUMMED_NARROW = 64 };

typedef struct Pooling {
  Staged staged;
  const Tensor *y;
  BlockKernel copy, combine;
} Pooling;

// A sheet is the last two axes.
static void pool_sheets(void *argument, int64_t first, int64_t end) {
  const Pooling *p = argument;
  const Tensor *x = &p->staged.first_tap;
  const int axis = x->rank - 2;
  const int64_t bytes = dtype_bytes(x->type), rows = x->dims[axis], columns = x->dims[axis + 1];
  for (int64_t sheet = first; sheet < end; ++sheet) {
    const Block to = {tensor_at(p->y, sheet * rows * columns), columns * bytes, bytes};
    char *start = tensor_at(x, tensor_offset(x, 0, axis, sheet));
    for (int64_t tap = 0; tap < p->staged.tap_count; ++tap) {
      const Block from = {start + p->staged.tap_offsets[tap] * bytes, x->strides[axis] * bytes, bytes};
      (tap ? p->combine : p->copy)((Block[]){to, tap ? to : from, from}, rows, columns);
    }
  }
}

static void pool_images(Memory *memory, const Tensor *x, const Sliding *sliding, Reduction kind, const Tensor *y) {
  int64_t fill = 0;
  element_set_identity(kind, x->type, &fill);
  Pooling p = {stage_input(memory, x, sliding, &fill, y), y, block_kernel(SCALAR_BITCAST, x->type),
               block_kernel(reduction_function(kind), x->type)};
  const int64_t sheets = tensor_extent(y, 0, y->rank - 2);
  share_out(sheets, checked_mul(tensor_count(y) / sheets, p.staged.tap_count), pool_sheets, &p);
}

void kernel_pool(Memory *memory, const Tensor *x, const Sliding *sliding, Reduction kind, const Tensor *y) {
  int64_t taps = 1;
  for (int axis = 0; axis < sliding->window->rank; ++axis) taps = checked_mul(taps, sliding->window->taps[axis]);
  const bool widen = kind == REDUCE_SUM && x->type == DTYPE_F32 && taps > MOST_TAPS_SUMMED_NARROW;
  for (int64_t done = 0, count; done < x->dims[0]; done += count) {
    count = min_i64(images_per_stage(x), x->dims[0] - done);
    const int mark = memory_mark(memory);
    const Tensor images = tensor_slice(*x, 0, done, count), results = tensor_slice(*y, 0, done, count);
    if (widen) {
      const Tensor wide = tensor_cast(memory, &images, DTYPE_F64), sums = tensor_new(memory, DTYPE_F64, &results);
      pool_images(memory, &wide, sliding, kind, &sums);
      tensor_assign(&results, &sums);
    } else {
      pool_images(memory, &images, sliding, kind, &results);
    }
    memory_release_to(memory, mark);
  }
}
