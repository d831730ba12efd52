#include "runner/compare.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "runner/tensors.h"

// A smaller part says little about its own scale, and is only judged with the whole.
enum { LEAST_PART = 16 };
// Threads take slices, whose bounds do not depend on the number of threads.
enum { LEAST_SLICE = 1 << 17, MOST_SLICES = 64 };

Limits limits_for(Precision rounding) {
  switch (rounding) {
  case PRECISION_FP32: return (Limits){1e-4, 2e-3, 0};
  case PRECISION_TF32: return (Limits){2e-2, 0.2, 0};
  case PRECISION_FP16: return (Limits){3e-2, 0.3, 0};
  default: return (Limits){0.15, 1.5, 0};
  }
}

static Precision coarser(Precision a, Precision b) { return a > b ? a : b; }

static Precision graph_rounding(const Graph *graph, bool on_gpu) {
  static const Precision of_arithmetic[] = {[ARITHMETIC_EXACT] = PRECISION_FP32,
                                            [ARITHMETIC_TF32] = PRECISION_TF32,
                                            [ARITHMETIC_F16] = PRECISION_FP16,
                                            [ARITHMETIC_BF16] = PRECISION_BF16,
                                            [ARITHMETIC_I8] = PRECISION_FP32,
                                            // Tensor cores keep only 14 bits of a sum of FP8 products.
                                            [ARITHMETIC_F8] = PRECISION_FP16};
  Precision rounding = PRECISION_FP32;
  for_each_node (node, graph) {
    rounding = coarser(rounding, of_arithmetic[node->arithmetic]);
    // Weights are the same narrow numbers in the reference, so they round nothing.
    for (int i = 0; i < node->output_count && !value_is(beneath_views(node->outputs[i]), OP_CONSTANT); ++i) {
      const DType kept = on_gpu ? node->outputs[i]->storage : node->outputs[i]->type;
      if (kept == DTYPE_F16) rounding = coarser(rounding, PRECISION_FP16);
      if (kept == DTYPE_BF16) rounding = PRECISION_BF16;
    }
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) rounding = coarser(rounding, graph_rounding(node->bodies[b], on_gpu));
  }
  return rounding;
}

Precision module_rounding(const Module *module, bool on_gpu) { return graph_rounding(module->graph, on_gpu); }

static double element(const HostTensor *tensor, int64_t index) {
  if (tensor->type == DTYPE_F32) return ((const float *)tensor->data)[index];
  return element_get_double(tensor->type, tensor->data, index);
}

static const char *spell_element(Arena *arena, const HostTensor *expected, const HostTensor *actual, int64_t index) {
  return arena_printf(arena, "element %" PRId64 " is %.7g, and should be %.7g", index, element(actual, index),
                      element(expected, index));
}

// The relative error is that of a tensor of ones whose differing elements are off by one.
static Difference compare_exactly(Arena *arena, const HostTensor *expected, const HostTensor *actual) {
  const int64_t count = host_tensor_count(expected), size = dtype_bytes(expected->type);
  int64_t differing = 0, first = 0;
  for (int64_t i = count - 1; i >= 0; --i) {
    if (!memcmp((const char *)expected->data + i * size, (const char *)actual->data + i * size, (size_t)size)) continue;
    ++differing;
    first = i;
  }
  if (!differing) return (Difference){0};
  return (Difference){sqrt((double)differing / (double)count), 1,
                      arena_printf(arena, "%" PRId64 " of %" PRId64 " elements differ; %s", differing, count,
                                   spell_element(arena, expected, actual, first))};
}

typedef struct Sums {
  int64_t count;
  double squares, error_squares;
} Sums;

typedef struct Slice {
  Sums sums[PART_COUNT];
  int64_t stray; // an element that is not finite on one side and differs on the other, or -1
  int64_t worst;
  double worst_error;
} Slice;

typedef struct Comparing {
  const Expected *expected;
  const HostTensor *actual;
  int64_t count, slice_count;
  Slice *slices;
  double scales[PART_COUNT];
} Comparing;

static int64_t slice_start(const Comparing *c, int64_t slice) {
  return min_i64(slice * ceil_div(c->count, c->slice_count), c->count);
}

// Magnitudes like this stand for infinity in masks, and would drown every other element.
static bool is_huge(double x) { return fabs(x) >= 1e30; }

static void add_squares(Sums *sums, Sums more) {
  *sums = (Sums){sums->count + more.count, sums->squares + more.squares, sums->error_squares + more.error_squares};
}

static void sum_slice(void *argument, int64_t index) {
  const Comparing *c = argument;
  Slice *slice = &c->slices[index];
  Sums whole = {0};
  slice->stray = -1;
  for (int64_t i = slice_start(c, index), end = slice_start(c, index + 1); i < end; ++i) {
    const double wanted = element(&c->expected->tensor, i), got = element(c->actual, i);
    if (isfinite(wanted) && isfinite(got)) {
      const double error = is_huge(wanted) ? got / wanted - 1 : got - wanted;
      const Sums one = {1, is_huge(wanted) ? 1 : wanted * wanted, error * error};
      add_squares(&whole, one);
      if (c->expected->parts) add_squares(&slice->sums[c->expected->parts[i]], one);
    } else if (wanted != got && !(isnan(wanted) && isnan(got))) {
      slice->stray = i;
      return;
    }
  }
  slice->sums[WHOLE_TENSOR] = whole;
}

static void search_slice(void *argument, int64_t index) {
  const Comparing *c = argument;
  int64_t worst = 0;
  double worst_error = 0;
  for (int64_t i = slice_start(c, index), end = slice_start(c, index + 1); i < end; ++i) {
    const double wanted = element(&c->expected->tensor, i), error = fabs(element(c->actual, i) - wanted);
    const double scale = fabs(wanted) + c->scales[c->expected->parts ? c->expected->parts[i] : WHOLE_TENSOR];
    if (!(error > worst_error * scale)) continue;
    worst_error = error / scale;
    worst = i;
  }
  c->slices[index].worst = worst;
  c->slices[index].worst_error = worst_error;
}

// Leaves the totals in the first slice.
static Comparing sum_all(Arena *arena, const Expected *expected, const HostTensor *actual) {
  Comparing c = {.expected = expected, .actual = actual, .count = host_tensor_count(actual)};
  c.slice_count = min_i64(c.count / LEAST_SLICE + 1, MOST_SLICES);
  c.slices = arena_new(arena, Slice, c.slice_count);
  parallel_for(c.slice_count, sum_slice, &c);
  for (const Slice *slice = c.slices + 1; slice < c.slices + c.slice_count; ++slice) {
    for (int part = 0; part < PART_COUNT; ++part) add_squares(&c.slices->sums[part], slice->sums[part]);
    if (c.slices->stray < 0) c.slices->stray = slice->stray;
  }
  return c;
}

static PartSize size_of_part(const Comparing *c, int part) {
  const Sums *sums = &c->slices->sums[c->slices->sums[part].count >= LEAST_PART ? part : WHOLE_TENSOR];
  const double count = (double)max_i64(sums->count, 1);
  return (PartSize){sqrt(sums->squares / count), sqrt(sums->error_squares / count)};
}

bool measure_parts(const Expected *expected, const HostTensor *actual, PartSize sizes[PART_COUNT]) {
  Arena *scratch = arena_open();
  const Comparing c = sum_all(scratch, expected, actual);
  for (int part = 0; part < PART_COUNT; ++part) sizes[part] = size_of_part(&c, part);
  const bool alike = c.slices->stray < 0;
  arena_close(scratch);
  return alike;
}

// Below this, the type's own steps no longer shrink with its values.
static double least_normal(DType type) {
  if (type == DTYPE_F64) return 1e-150; // and squares would vanish
  if (type == DTYPE_F32 || type == DTYPE_BF16 || type == DTYPE_F8_E8M0) return FLT_MIN;
  return dtype_info(type)->highest > 448 ? 0x1p-14 : 0x1p-6;
}

static Difference compare_floats(Arena *arena, const Expected *expected, const HostTensor *actual, Limits limits) {
  Arena *scratch = arena_open();
  Comparing c = sum_all(scratch, expected, actual);
  const int64_t stray = c.slices->stray;
  Difference difference = {0};
  double overall = 0;
  for (int part = 0; part < PART_COUNT; ++part) {
    const PartSize size = size_of_part(&c, part);
    c.scales[part] = fmax(fmax(size.values, expected->floors ? expected->floors[part] : 0),
                          fmax(limits.floor, least_normal(actual->type)));
    overall = size.errors / c.scales[part]; // the whole comes last
    difference.relative = fmax(difference.relative, overall);
  }
  if (stray < 0 && difference.relative > 0) parallel_for(c.slice_count, search_slice, &c);
  int64_t worst = 0;
  for (const Slice *slice = c.slices; slice < c.slices + c.slice_count; ++slice) {
    if (slice->worst_error > difference.worst) worst = slice->worst;
    difference.worst = fmax(difference.worst, slice->worst_error);
  }
  arena_close(scratch);

  const HostTensor *reference = &expected->tensor;
  if (stray >= 0) return (Difference){INFINITY, INFINITY, spell_element(arena, reference, actual, stray)};
  if (difference.relative > limits.relative)
    difference.problem = arena_printf(arena, "the relative error%s is %.2g, over the limit of %g; %s",
                                      overall > limits.relative ? "" : " of one concatenated part", difference.relative,
                                      limits.relative, spell_element(arena, reference, actual, worst));
  else if (difference.worst > limits.worst)
    difference.problem = spell_element(arena, reference, actual, worst);
  return difference;
}

Difference compare(Arena *arena, const Expected *expected, const HostTensor *actual, Limits limits) {
  const HostTensor *reference = &expected->tensor;
  ensure(reference->type == actual->type);
  if (!tensor_same_shape(reference, actual))
    return (Difference){INFINITY, INFINITY,
                        arena_printf(arena, "the shape is %s, and should be %s", tensor_spell_shape(arena, actual),
                                     tensor_spell_shape(arena, reference))};
  if (!dtype_is_float(reference->type)) return compare_exactly(arena, reference, actual);
  return compare_floats(arena, expected, actual, limits);
}
