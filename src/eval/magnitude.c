// The largest magnitude in a tensor.
#include <math.h>

#include "base/parallel.h"
#include "eval/compute.h"

enum { CHUNK = 1 << 17, LANES = 16 };

typedef struct Scan {
  const float *data;
  int64_t count;
  float *largest; // of each chunk
} Scan;

// A NaN fails every comparison, and so is left out.
static void scan_chunk(void *argument, int64_t chunk) {
  const Scan *scan = argument;
  const float *data = scan->data + chunk * CHUNK;
  const int64_t count = min_i64(CHUNK, scan->count - chunk * CHUNK);
  float lanes[LANES] = {0}, largest = 0;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES)
    for (int k = 0; k < LANES; ++k) lanes[k] = fabsf(data[i + k]) > lanes[k] ? fabsf(data[i + k]) : lanes[k];
  for (; i < count; ++i) largest = fmaxf(largest, fabsf(data[i]));
  for (int k = 0; k < LANES; ++k) largest = fmaxf(largest, lanes[k]);
  scan->largest[chunk] = largest;
}

// The same elements, each once and in the order of memory, so that a transposed tensor needs no copy.
static Tensor in_memory_order(const Tensor *x) {
  Tensor y = tensor_without_repeats(*x);
  for (int i = 1; i < y.rank; ++i)
    for (int j = i; j > 0 && y.strides[j - 1] < y.strides[j]; --j) y = tensor_swap_axes(y, j - 1, j);
  return y;
}

float largest_magnitude(Memory *memory, const Tensor *x) {
  if (!tensor_count(x)) return 0;
  const Tensor ordered = in_memory_order(x), dense = tensor_dense(memory, &ordered);
  const int64_t count = tensor_count(&dense), chunks = ceil_div(count, CHUNK);
  Scan scan = {(const float *)dense.data, count, memory_new(memory, float, chunks)};
  parallel_for(chunks, scan_chunk, &scan);
  float largest = 0;
  for (int64_t i = 0; i < chunks; ++i) largest = fmaxf(largest, scan.largest[i]);
  return largest;
}
