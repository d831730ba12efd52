// Rounds a matrix to blocks. The largest weight of a block goes near the lowest code, which has no positive twin, so
// the scale may be negative. In 4 bits several such scales are tried, and the one of least squared error is fitted to
// its codes. Scales are bfloat16, which has the range of any weights and which float16 arithmetic takes exactly.
//
// An engine records only which matrices were rounded. One that holds its model rounds them again when it is loaded, so
// these results are part of the engine's format.
#include <math.h>

#include "base/integer.h"
#include "base/parallel.h"
#include "eval/weight.h"
#include "quant/weights/matrices.h"

// A task's columns are worked on side by side, so that no sum's order depends on the processor's vectors.
enum { LANES = 256, TASK_DEPTH = 256 };
#define LARGEST_WEIGHT 1e30f
#define SMALLEST_WEIGHT 1e-30f // a block of smaller ones is zeros

typedef struct Rounding {
  const Matrix *matrix;
  int bits, block;
  uint8_t *codes;
  bf16 *scales;
  bool *unfit; // for each task
} Rounding;

typedef float Lanes[LANES];

static inline float nearest_code(float x, float half) {
  const float shift = 0x1.8p23f; // adding it rounds to a whole number
  x = x < -half ? -half : x;
  x = x > half - 1 ? half - 1 : x;
  return x + shift - shift;
}

// Returns false if a weight is too large or NaN.
static bool find_peaks(const Lanes *x, int count, Lanes peaks) {
  int unfit = 0;
  for (int lane = 0; lane < LANES; ++lane) peaks[lane] = 0;
  for (int k = 0; k < count; ++k)
#pragma omp simd reduction(| : unfit)
    for (int lane = 0; lane < LANES; ++lane) {
      unfit |= !(fabsf(x[k][lane]) < LARGEST_WEIGHT);
      peaks[lane] = fabsf(x[k][lane]) > fabsf(peaks[lane]) ? x[k][lane] : peaks[lane];
    }
  return !unfit;
}

// For weights that have been divided by their peak, the 4-bit scale of least squared error.
static void fit_scales(const Lanes *x, int count, const Lanes inverse_peaks, Lanes scales) {
  static const float peak_codes[] = {-8, -7, -7.5f, -8.5f, -9};
  Lanes best = {0};
  for (int i = 0; i < COUNT_OF(peak_codes); ++i) {
    Lanes products = {0}, squares = {0};
    for (int k = 0; k < count; ++k) {
#pragma omp simd
      for (int lane = 0; lane < LANES; ++lane) {
        const float unit = x[k][lane] * inverse_peaks[lane], code = nearest_code(unit * peak_codes[i], 8);
        products[lane] += unit * code;
        squares[lane] += code * code;
      }
    }
#pragma omp simd
    for (int lane = 0; lane < LANES; ++lane) {
      const float scale = products[lane] / (squares[lane] > 1 ? squares[lane] : 1), explained = scale * products[lane];
      scales[lane] = explained > best[lane] ? scale : scales[lane];
      best[lane] = explained > best[lane] ? explained : best[lane];
    }
  }
}

// Turns the block's weights into their codes.
static bool round_block(const Rounding *r, Lanes *x, bf16 *scales) {
  const float half = (float)(1 << (r->bits - 1));
  Lanes peaks, inverses, shares;
  if (!find_peaks((const Lanes *)x, r->block, peaks)) return false;
  for (int lane = 0; lane < LANES; ++lane) {
    inverses[lane] = fabsf(peaks[lane]) > SMALLEST_WEIGHT ? 1 / peaks[lane] : 0;
    shares[lane] = -1 / half;
  }
  if (r->bits == 4) fit_scales((const Lanes *)x, r->block, inverses, shares);
  for (int lane = 0; lane < LANES; ++lane) {
    scales[lane] = bf16_encode(inverses[lane] != 0 ? shares[lane] * peaks[lane] : 0);
    inverses[lane] = inverses[lane] != 0 ? 1 / bf16_decode(scales[lane]) : 0;
  }
  for (int k = 0; k < r->block; ++k)
#pragma omp simd
    for (int lane = 0; lane < LANES; ++lane) x[k][lane] = nearest_code(x[k][lane] * inverses[lane], half) + half;
  return true;
}

// As [TASK_DEPTH][LANES], with zeros past the matrix's ends.
static Lanes *read_piece(Arena *arena, const Matrix *matrix, int64_t expert, int64_t channel, int64_t column) {
  const int last = matrix->weight->shape.rank - 1;
  int64_t dims[MAX_RANK];
  for (int axis = 0; axis <= last; ++axis) dims[axis] = 1;
  dims[last - 1] = min_i64(TASK_DEPTH, matrix->depth - channel);
  dims[last] = min_i64(LANES, matrix->columns - column);
  Tensor to = tensor_shaped(DTYPE_F32, last + 1, dims);
  to.strides[last - 1] = LANES;
  to.data = arena_alloc(arena, TASK_DEPTH, sizeof(Lanes));
  WeightPart part = {.start = {expert}};
  part.start[last - 1] = channel;
  part.start[last] = column;
  weight_read(memory_create(arena), matrix->weight, WEIGHT_VALUES, &part, &to);
  return (Lanes *)to.data;
}

static void write_codes(const Rounding *r, const Lanes *x, int lane, uint8_t *to) {
  for (int k = 0; r->bits == 8 && k < r->block; ++k) to[k] = (uint8_t)x[k][lane];
  for (int k = 0; r->bits == 4 && k < r->block; k += 2) to[k / 2] = (uint8_t)(x[k][lane] + 16 * x[k + 1][lane]);
}

static void round_task(void *argument, int64_t task) {
  const Rounding *r = argument;
  const Matrix *m = r->matrix;
  const int64_t deep = ceil_div(m->depth, TASK_DEPTH), wide = ceil_div(m->columns, LANES);
  const int64_t expert = task / deep / wide, column = task / deep % wide * LANES, first = task % deep * TASK_DEPTH;
  Arena *arena = arena_open();
  Lanes *x = read_piece(arena, m, expert, first, column);
  for (int64_t k = 0; k < min_i64(TASK_DEPTH, m->depth - first); k += r->block) {
    bf16 scales[LANES];
    r->unfit[task] = !round_block(r, x + k, scales);
    if (r->unfit[task]) break;
    for (int lane = 0; lane < min_i64(LANES, m->columns - column); ++lane) {
      const int64_t place =
          (expert * m->columns + column + lane) * ceil_div(m->depth, r->block) + (first + k) / r->block;
      r->scales[place] = scales[lane];
      write_codes(r, (const Lanes *)x + k, lane, r->codes + place * (r->block * r->bits / 8));
    }
  }
  arena_close(arena);
}

static size_t block_count(const Matrix *m, int block) {
  return (size_t)(m->experts * m->columns * ceil_div(m->depth, block));
}

int64_t blocks_bytes(const Matrix *matrix, int bits, int block) {
  return (int64_t)(block_count(matrix, block) * ((size_t)(block * bits / 8) + sizeof(bf16)));
}

const Blocks *blocks_round(Arena *arena, const Matrix *matrix, int bits, int block) {
  ensure(TASK_DEPTH % block == 0);
  const int64_t tasks = matrix->experts * ceil_div(matrix->depth, TASK_DEPTH) * ceil_div(matrix->columns, LANES);
  const size_t count = block_count(matrix, block);
  Rounding r = {matrix,
                bits,
                block,
                arena_alloc(arena, count, (size_t)(block * bits / 8)),
                arena_new(arena, bf16, count),
                arena_new(arena, bool, tasks)};
  parallel_for(tasks, round_task, &r);
  weight_release_pages(matrix->weight);
  for (int64_t task = 0; task < tasks; ++task)
    if (r.unfit[task]) return NULL;
  return arena_copy(arena, &(Blocks){bits, block, r.codes, r.scales}, sizeof(Blocks));
}

const Blocks *blocks_take(Arena *to, Arena *from, const Matrix *matrix, const Blocks *blocks) {
  const size_t count = block_count(matrix, blocks->block);
  const Blocks taken = {blocks->bits, blocks->block,
                        arena_take(to, from, blocks->codes, count * (size_t)(blocks->block * blocks->bits / 8)),
                        arena_take(to, from, blocks->scales, count * sizeof(bf16))};
  return arena_copy(to, &taken, sizeof taken);
}
