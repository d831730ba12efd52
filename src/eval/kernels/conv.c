#include <string.h>

#include "eval/kernels/product.h"
#include "eval/kernels/tile.h"
#include "eval/kernels/window_input.h"

enum { THIN_ROWS = 2, THIN_DEPTH = 128 };

// Each group is a product of its filters, [filters, channels * taps], with the staged input.
static void convolve_images(Memory *memory, const Tensor *x, const Tensor *filters, const Sliding *sliding,
                            const Chain *finish, const Tensor *y) {
  const Tensor wide = tensor_cast(memory, x, filters->type);
  const Staged staged = stage_input(memory, &wide, sliding, &(int64_t){0}, y);
  const int64_t groups = filters->dims[0], depth = filters->dims[2], channels = x->dims[1] / groups;
  int64_t *offsets = memory_new(memory, int64_t, depth);
  for (int64_t channel = 0, k = 0; channel < channels; ++channel)
    for (int64_t tap = 0; tap < staged.tap_count; ++tap)
      offsets[k++] = channel * staged.first_tap.strides[1] + staged.tap_offsets[tap];
  Product product = {.left = *filters,
                     .right = tensor_swap_axes(staged.first_tap, 0, 1),
                     .depth_offsets = offsets,
                     .finish = finish,
                     .thin = filters->dims[1] <= THIN_ROWS && depth <= THIN_DEPTH};
  product.right.dims[0] = groups;
  product.right.strides[0] *= channels;
  for (int axis = product.right.rank - 2; axis >= 1; --axis)
    if (tensor_can_merge(&product.right, axis)) tensor_merge(&product.right, axis);
  product_run(&product);
}

void kernel_conv(Memory *memory, const Tensor *x, const Tensor *w, const Sliding *sliding, int64_t groups,
                 Chain *finish, const Tensor *y) {
  const DType type = tile_type(x->type);
  if (type != x->type) {
    chain_begin(finish, type);
    chain_unary(finish, SCALAR_CAST, x->type, NULL);
  }
  chain_end(finish, y);
  for (int i = 0; i < finish->tensor_count; ++i)
    finish->tensors[i] = tensor_split_axis(tensor_flatten(memory, &finish->tensors[i], 2), 1, groups);
  const Tensor wide = tensor_cast(memory, w, type);
  const Tensor filters = tensor_split_axis(tensor_flatten(memory, &wide, 1), 0, groups);

  for (int64_t done = 0, count; done < x->dims[0]; done += count) {
    count = min_i64(images_per_stage(x), x->dims[0] - done);
    const int mark = memory_mark(memory);
    const Tensor images = tensor_slice(*x, 0, done, count);
    convolve_images(memory, &images, &filters, sliding, finish, y);
    memory_release_to(memory, mark);
    for (int i = 0; i < finish->tensor_count; ++i)
      finish->tensors[i] = tensor_slice(finish->tensors[i], 0, count, x->dims[0] - done - count);
  }
}

// A transposed convolution first finds what each input position gives to each tap, and then adds those into place.
typedef struct Spreading {
  Tensor shares; // [N, K, taps, input positions], dense
  const Tensor *x, *y;
  const Sliding *sliding;
  BlockKernel add;
} Spreading;

static void spread_tap(const Spreading *s, int axis, const int64_t *tap, char *from, char *to) {
  const Span span = sliding_span(s->sliding, axis, tap[axis], s->x->dims[axis + 2], s->y->dims[axis + 2]);
  const int64_t bytes = dtype_bytes(s->y->type), stride = span.count > 1 ? s->sliding->window->stride[axis] : 0;
  const int64_t from_step = tensor_extent(s->x, axis + 3, s->x->rank) * bytes,
                to_step = s->y->strides[axis + 2] * bytes;
  const Block shares = {from + span.first * from_step, 0, from_step},
              sums = {to + span.met * to_step, 0, stride * to_step};
  if (axis + 3 == s->x->rank) {
    s->add((Block[]){sums, sums, shares}, 1, span.count);
    return;
  }
  for (int64_t i = 0; i < span.count; ++i)
    spread_tap(s, axis + 1, tap, shares.data + i * shares.step, sums.data + i * sums.step);
}

static void spread_planes(void *argument, int64_t first, int64_t end) {
  const Spreading *s = argument;
  const Window *window = s->sliding->window;
  const int64_t taps = s->shares.dims[2];
  for (int64_t share = first * taps; share < end * taps; ++share) {
    int64_t tap[MAX_SPATIAL] = {0}, rest = share;
    for (int axis = window->rank - 1; axis >= 0; rest /= window->taps[axis--]) tap[axis] = rest % window->taps[axis];
    spread_tap(s, 0, tap, tensor_at(&s->shares, share * s->shares.dims[3]),
               tensor_at(s->y, share / taps * s->y->strides[1]));
  }
}

void kernel_conv_transposed(Memory *memory, const Tensor *x, const Tensor *w, const Sliding *sliding, int64_t groups,
                            const Tensor *y) {
  memset(y->data, 0, (size_t)(tensor_count(y) * dtype_bytes(y->type)));
  if (!tensor_count(x)) return;
  const Tensor filters = tensor_swap_axes(tensor_split_axis(tensor_flatten(memory, w, 1), 0, groups), 1, 2);
  const Tensor images = tensor_split_axis(tensor_flatten(memory, x, 2), 1, groups);
  const int64_t taps = tensor_extent(w, 2, w->rank), positions = images.dims[3];
  const Tensor shares = tensor_new(memory, y->type, &(Tensor){.rank = 4, .dims = {1, y->dims[1], taps, positions}});
  Tensor product = tensor_shaped(y->type, 3, (int64_t[]){groups, filters.dims[1], positions});
  product.data = shares.data;
  for (int64_t n = 0; n < x->dims[0]; ++n) {
    const int mark = memory_mark(memory);
    Tensor image = tensor_slice(images, 0, n, 1);
    tensor_merge(&image, 0);
    Chain finish;
    chain_begin(&finish, y->type);
    kernel_matmul(memory, &filters, &image, &finish, &product);
    const Tensor result = tensor_slice(*y, 0, n, 1);
    Spreading s = {shares, x, &result, sliding, block_kernel(SCALAR_ADD, y->type)};
    share_out(y->dims[1], taps * positions, spread_planes, &s);
    memory_release_to(memory, mark);
  }
}
