// Matmuls, convolutions and windows against their definitions, written as plain loops.
#include <math.h>

#include "eval/kernels/tile.h"
#include "trial.h"

static const DType types[] = {DTYPE_F32, DTYPE_F32, DTYPE_F32, DTYPE_F64, DTYPE_I8, DTYPE_I32, DTYPE_I64};

static DType random_type(Trial *t) { return types[trial_random(t, 0, COUNT_OF(types) - 1)]; }

static double wrapped(DType type, double number) {
  int64_t element;
  element_set_double(type, &element, 0, number);
  return element_get_double(type, &element, 0);
}

static int64_t plane_of(const HostTensor *x) {
  int64_t count = 1;
  for (int axis = 2; axis < x->rank; ++axis) count *= x->dims[axis];
  return count;
}

static int64_t tap_count(const Window *window) {
  int64_t count = 1;
  for (int axis = 0; axis < window->rank; ++axis) count *= window->taps[axis];
  return count;
}

// The position in a plane of `wide` that a position of `narrow` meets at a tap, or -1.
static int64_t meets(const Window *window, const HostTensor *narrow, const HostTensor *wide, int64_t at, int64_t tap) {
  int64_t position = 0, stride = 1;
  for (int axis = window->rank - 1; axis >= 0; --axis) {
    const int64_t i = at % narrow->dims[axis + 2] * window->stride[axis] +
                      tap % window->taps[axis] * window->dilation[axis] - window->before[axis].constant;
    if (i < 0 || i >= wide->dims[axis + 2]) return -1;
    position += i * stride;
    stride *= wide->dims[axis + 2];
    at /= narrow->dims[axis + 2];
    tap /= window->taps[axis];
  }
  return position;
}

static Window random_window(Trial *t, int64_t *input_dims, Size *extents) {
  static const int64_t longest[] = {0, 90, 18, 5};
  Window window = {.rank = (int)trial_random(t, 1, 3)};
  for (int axis = 0; axis < window.rank; ++axis) {
    window.taps[axis] = trial_random(t, 1, window.rank == 3 ? 2 : 4);
    window.stride[axis] = trial_random(t, 0, 1) ? 1 : trial_random(t, 2, 4);
    window.dilation[axis] = trial_random(t, 0, 1) ? 1 : trial_random(t, 2, 6);
    window.before[axis] = size_of(trial_random(t, 0, 1) ? 0 : trial_random(t, -1, 3));
    input_dims[axis + 2] = trial_random(t, 0, longest[window.rank]);
    extents[axis] = size_of(trial_random(t, 1, max_i64(1, input_dims[axis + 2] / window.stride[axis])));
  }
  return window;
}

static double *convolve(Trial *t, const ConvAttributes *conv) {
  const HostTensor *x = &t->inputs[0], *w = &t->inputs[1], *y = &t->outputs[0];
  const HostTensor *narrow = conv->transposed ? x : y, *wide = conv->transposed ? y : x;
  const int64_t taps = tap_count(&conv->window), rows = w->dims[0], columns = w->dims[1];
  double *sums = arena_new(t->arena, double, host_tensor_count(y));
  for (int64_t at = 0; at < plane_of(narrow); ++at)
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t met = meets(&conv->window, narrow, wide, at, tap);
      for (int64_t row = 0; met >= 0 && row < x->dims[0] * rows; ++row)
        for (int64_t column = 0; column < columns; ++column) {
          const int64_t i = row * plane_of(narrow) + at;
          const int64_t j = (row / (rows / conv->groups) * columns + column) * plane_of(wide) + met;
          sums[conv->transposed ? j : i] +=
              element_of(w, (row % rows * columns + column) * taps + tap) * element_of(x, conv->transposed ? i : j);
        }
    }
  return sums;
}

static void convolutions_match_their_definition(Arena *arena) {
  for (int seed = 0; seed < 400; ++seed) {
    Trial *t = trial_create(arena, seed);
    int64_t image[5] = {trial_random(t, 1, 3)}, filter[5];
    Size extents[3];
    const ConvAttributes conv = {random_window(t, image, extents), trial_random(t, 1, 3), seed % 4 == 0};
    filter[0] = conv.groups * trial_random(t, 1, seed % 3 ? 15 : 2);
    filter[1] = trial_random(t, 0, seed % 5 ? 3 : 20);
    for (int axis = 0; axis < conv.window.rank; ++axis) filter[axis + 2] = conv.window.taps[axis];
    image[1] = conv.transposed ? filter[0] : filter[1] * conv.groups;
    const DType type = random_type(t);
    Value *x = trial_input(t, type, conv.window.rank + 2, image), *w = trial_input(t, type, x->shape.rank, filter);
    if (seed % 2) x = op_binary_number(t->g, SCALAR_ADD, x, 0); // in the evaluator's own storage
    Value *y = op_conv(t->g, x, w, &conv, extents);
    int64_t dims[5];
    for (int axis = 0; axis < y->shape.rank; ++axis) dims[axis] = y->shape.dims[axis].constant;
    Value *residual = op_unary(t->g, SCALAR_NEG, trial_input(t, type, y->shape.rank, dims));
    y = op_binary_number(t->g, SCALAR_MAX, op_sub(t->g, y, residual), -9);
    trial_run(t, &y, 1);
    double *expected = convolve(t, &conv);
    const int64_t count = host_tensor_count(t->outputs);
    for (int64_t i = 0; i < count; ++i)
      expected[i] = fmax(wrapped(type, expected[i] + element_of(&t->inputs[2], i)), -9);
    assert_elements(t->outputs, expected, count);
  }
}

static void windows_match_their_definition(Arena *arena) {
  for (int seed = 0; seed < 200; ++seed) {
    Trial *t = trial_create(arena, seed);
    int64_t image[5] = {2, trial_random(t, 1, 3)};
    Size extents[3];
    PoolAttributes pool = {seed % 2 ? REDUCE_SUM : REDUCE_MAX, random_window(t, image, extents)};
    if (seed % 9 == 0) pool.window.taps[0] = 70;
    const DType type = random_type(t);
    Value *result = op_window(t->g, trial_input(t, type, pool.window.rank + 2, image), &pool, extents);
    trial_run(t, &result, 1);
    const HostTensor *x = t->inputs, *y = t->outputs;
    for (int64_t i = 0; i < host_tensor_count(y); ++i) {
      double total = seed % 2 ? 0 : dtype_is_float(type) ? -INFINITY : dtype_info(type)->lowest;
      for (int64_t tap = 0; tap < tap_count(&pool.window); ++tap) {
        const int64_t met = meets(&pool.window, y, x, i % plane_of(y), tap);
        if (met < 0) continue;
        const double element = element_of(x, i / plane_of(y) * plane_of(x) + met);
        total = seed % 2 ? wrapped(type, total + element) : fmax(total, element);
      }
      assert_same_number(element_of(y, i), total);
    }
  }
}

static void matmuls_match_their_definition(Arena *arena) {
  for (int seed = 0; seed < 96; ++seed) {
    Trial *t = trial_create(arena, seed);
    const bool swap_a = seed & 1, swap_b = seed & 2, shared_b = seed & 4;
    const int64_t m = trial_random(t, 1, seed % 3 ? 14 : 300), k = trial_random(t, 0, seed % 3 == 1 ? 300 : 9);
    const int64_t n = trial_random(t, 1, 140);
    const DType type = random_type(t);
    Value *a = trial_input(t, type, DIMS(2, swap_a ? k : m, swap_a ? m : k));
    Value *b = trial_input(t, type, DIMS(shared_b ? 1 : 2, swap_b ? n : k, swap_b ? k : n));
    Value *bias = trial_input(t, type, DIMS(n));
    if (swap_a) a = op_swap_axes(t->g, a, 1, 2);
    if (swap_b) b = op_swap_axes(t->g, b, 1, 2);
    trial_run(t, (Value *[]){op_add(t->g, op_matmul(t->g, a, b), bias)}, 1);
    for (int64_t i = 0; i < 2 * m * n; ++i) {
      const int64_t batch = i / n / m, row = i / n % m, column = i % n;
      double sum = element_of(&t->inputs[2], column);
      for (int64_t j = 0; j < k; ++j)
        sum += element_of(&t->inputs[0], batch * m * k + (swap_a ? j * m + row : row * k + j)) *
               element_of(&t->inputs[1], (shared_b ? 0 : batch * k * n) + (swap_b ? column * k + j : j * n + column));
      assert_same_number(element_of(t->outputs, i), wrapped(type, sum));
    }
  }
}

// The tests above reach only the widest kernels that this processor has.
static void every_vector_width_multiplies(Arena *arena) {
  enum { ROWS = 9, DEPTH = 19, WIDTH = PANEL_BYTES / sizeof(float) };
  Trial *t = trial_create(arena, 1);
  trial_input(t, DTYPE_F32, DIMS(ROWS, DEPTH));
  trial_input(t, DTYPE_F32, DIMS(DEPTH, WIDTH));
  const float *a = t->inputs[0].data, *b = t->inputs[1].data;
  int64_t offsets[DEPTH];
  for (int64_t k = 0; k < DEPTH; ++k) offsets[k] = k * WIDTH;
  const Rows rows = {(const char *)b, offsets, DEPTH, (Move[]){{0, 0}, {64, 64}, {128, 128}, {192, 192}}, 4};
  const Left left = {(const char *)a, ROWS, DEPTH, 1};
  for (int bytes = 16; bytes <= 64; bytes *= 2)
    for (int columns = 1; columns <= WIDTH; ++columns) {
      const TileKernels *kernels = tile_kernels(DTYPE_F32, bytes);
      float panel[DEPTH * WIDTH], sums[ROWS + 1][WIDTH], first_row[WIDTH];
      kernels->pack(&rows, (char *)panel);
      kernels->multiply(&left, (char *)panel, DEPTH, columns, (char *)sums, false);
      kernels->multiply(&left, (char *)panel, DEPTH, columns, (char *)sums, true);
      kernels->multiply_row(&left, &rows, (char *)first_row);
      for (int row = 0; row < ROWS; ++row)
        for (int column = 0; column < columns; ++column) {
          float sum = 0;
          for (int k = 0; k < DEPTH; ++k) sum += a[row * DEPTH + k] * b[k * WIDTH + column];
          assert_same_number(sums[row][column], 2 * sum);
          if (!row) assert_same_number(first_row[column], sum);
        }
    }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(convolutions_match_their_definition), UNIT_TEST(windows_match_their_definition),
      UNIT_TEST(matmuls_match_their_definition), UNIT_TEST(every_vector_width_multiplies)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
