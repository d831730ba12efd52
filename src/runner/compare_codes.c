// Compares quantised tensors. A value near the middle of two codes may go either way, so one step counts as no error.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "runner/compare.h"
#include "runner/tensors.h"

enum { CHUNK = 1 << 20, LEAST_FOR_A_SHARE = 256 };
// The share of quantised values that may differ. A wrong rounding mode changes half of them, while rounding the
// operands to FP16 changes a few in a hundred.
#define MOST_MOVED 0.35

typedef struct Tally {
  int64_t live, moved, far; // not both zero; different; more than a step apart
} Tally;

typedef struct Counting {
  const HostTensor *expected, *actual;
  Tally *tallies;
} Counting;

// Neighbouring codes have neighbouring ranks. Floats keep their sign in the top bit.
static inline int rank_of(uint8_t code, int flip, bool real) {
  return real ? (code & 128 ? 128 - code : code) : code ^ flip;
}

static void count_chunk(void *argument, int64_t chunk) {
  const Counting *c = argument;
  const uint8_t *a = c->expected->data, *b = c->actual->data;
  const int flip = c->expected->type == DTYPE_I8 ? 128 : 0;
  const bool real = dtype_is_float(c->expected->type);
  const int64_t end = min_i64((chunk + 1) * CHUNK, host_tensor_count(c->expected));
  int live = 0, moved = 0, far = 0;
#pragma omp simd reduction(+ : live, moved, far)
  for (int64_t i = chunk * CHUNK; i < end; ++i) {
    const int distance = rank_of(a[i], flip, real) - rank_of(b[i], flip, real);
    live += (a[i] | b[i]) != 0;
    moved += distance != 0;
    far += distance * distance > 1;
  }
  c->tallies[chunk] = (Tally){live, moved, far};
}

static Tally count_bytes(Arena *arena, const HostTensor *expected, const HostTensor *actual) {
  const int64_t chunks = ceil_div(host_tensor_count(expected), CHUNK);
  Counting counting = {expected, actual, arena_new(arena, Tally, chunks)};
  parallel_for(chunks, count_chunk, &counting);
  Tally total = {0};
  for (const Tally *t = counting.tallies; t < counting.tallies + chunks; ++t)
    total = (Tally){total.live + t->live, total.moved + t->moved, total.far + t->far};
  return total;
}

typedef struct Widening {
  const HostTensor *expected, *actual;
  float *wanted, *got; // the second equals the first wherever the codes are within a step
} Widening;

static void widen_chunk(void *argument, int64_t chunk) {
  const Widening *w = argument;
  const HostTensor *expected = w->expected, *actual = w->actual;
  const bool real = dtype_is_float(expected->type);
  const int64_t end = min_i64((chunk + 1) * CHUNK, host_tensor_count(expected));
  for (int64_t i = chunk * CHUNK; i < end; ++i) {
    const float x = (float)element_get_double(expected->type, expected->data, i);
    const float y = (float)element_get_double(actual->type, actual->data, i);
    const bool near = real ? abs(rank_of(((const uint8_t *)expected->data)[i], 0, true) -
                                 rank_of(((const uint8_t *)actual->data)[i], 0, true)) <= 1
                           : fabsf(y - x) <= 1;
    w->wanted[i] = x;
    w->got[i] = near ? x : y;
  }
}

// What is left of each error after one step must be within the limits for floats.
static Difference compare_beyond_a_step(Arena *arena, const HostTensor *expected, const HostTensor *actual,
                                        Limits limits) {
  const int64_t count = host_tensor_count(expected);
  Arena *scratch = arena_open();
  HostTensor wanted = *expected, got = *expected;
  wanted.type = got.type = DTYPE_F32;
  wanted.data = arena_new(scratch, float, count);
  got.data = arena_new(scratch, float, count);
  parallel_for(ceil_div(count, CHUNK), widen_chunk, &(Widening){expected, actual, wanted.data, got.data});
  const Difference difference = compare(arena, &(Expected){.tensor = wanted}, &got, limits);
  arena_close(scratch);
  return difference;
}

Difference compare_codes(Arena *arena, const HostTensor *expected, const HostTensor *actual, Limits limits) {
  if (!tensor_same_shape(expected, actual)) return compare(arena, &(Expected){.tensor = *expected}, actual, limits);
  if (dtype_bytes(expected->type) > 1 || dtype_info(expected->type)->highest < INT8_MAX)
    return compare_beyond_a_step(arena, expected, actual, limits);
  const Tally tally = count_bytes(arena, expected, actual);
  if (tally.live >= LEAST_FOR_A_SHARE && (double)tally.moved > MOST_MOVED * (double)tally.live)
    return (Difference){
        sqrt((double)tally.moved / (double)tally.live), 1,
        arena_printf(arena, "%" PRId64 " of its %" PRId64 " codes differ", tally.moved, host_tensor_count(expected))};
  return tally.far ? compare_beyond_a_step(arena, expected, actual, limits) : (Difference){0};
}
