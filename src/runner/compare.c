#include "runner/compare.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runner/tensors.h"

// A smaller part says little about its own scale, and is only judged with the whole.
enum { LEAST_PART = 16, PART_COUNT = UINT8_MAX + 1 };

Limits limits_for(Precision rounding) {
  switch (rounding) {
  case PRECISION_FP32: return (Limits){1e-4, 2e-3, 1e-4};
  case PRECISION_TF32: return (Limits){2e-2, 0.2, 1e-3};
  case PRECISION_FP16: return (Limits){3e-2, 0.3, 1e-3};
  default: return (Limits){0.15, 1.5, 1e-3};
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
    for (int i = 0; i < node->output_count; ++i) {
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

// Sums of squares are long doubles, which no double's square overflows.
typedef struct Part {
  int64_t count;
  long double squares, error_squares;
  double scale;
} Part;

// Magnitudes like this stand for infinity in masks, and would drown every other element.
static bool is_huge(double x) { return fabs(x) >= 1e30; }

static void part_add(Part *part, double wanted, double got) {
  const long double scale = is_huge(wanted) ? fabs(wanted) : 1, error = (long double)got - wanted;
  part->count += 1;
  part->squares += wanted / scale * (wanted / scale);
  part->error_squares += error / scale * (error / scale);
}

// Sets the part's scale, and returns its relative error.
static double part_finish(Part *part, Limits limits) {
  const long double count = (long double)max_i64(part->count, 1);
  part->scale = fmax((double)sqrtl(part->squares / count), limits.floor);
  return (double)(sqrtl(part->error_squares / count) / part->scale);
}

static Difference compare_floats(Arena *arena, const Expected *expected, const HostTensor *actual, Limits limits) {
  const HostTensor *reference = &expected->tensor;
  const int64_t count = host_tensor_count(reference);
  Part whole = {0}, parts[PART_COUNT] = {0};
  for (int64_t i = 0; i < count; ++i) {
    const double wanted = element(reference, i), got = element(actual, i);
    if (isfinite(wanted) && isfinite(got)) {
      part_add(&whole, wanted, got);
      if (expected->parts) part_add(&parts[expected->parts[i]], wanted, got);
    } else if (wanted != got && !(isnan(wanted) && isnan(got))) {
      return (Difference){INFINITY, INFINITY, spell_element(arena, reference, actual, i)};
    }
  }

  Difference difference = {.relative = part_finish(&whole, limits)};
  const double overall = difference.relative;
  for (Part *part = parts; part < parts + PART_COUNT; ++part) {
    if (part->count >= LEAST_PART)
      difference.relative = fmax(difference.relative, part_finish(part, limits));
    else
      part->scale = whole.scale;
  }
  int64_t worst = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double wanted = element(reference, i),
                 scale = expected->parts ? parts[expected->parts[i]].scale : whole.scale;
    const double error = fabs(element(actual, i) - wanted) / (fabs(wanted) + scale);
    if (!(error > difference.worst)) continue;
    difference.worst = error;
    worst = i;
  }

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
