// Scales that come without samples, from a cache or as given ranges, say how large the model's inputs are. Seeded
// inputs of that size then show whether the other scales suit the model, and what error they make.
#include <math.h>

#include "quant/calibrator.h"
#include "runner/shapes.h"
#include "runner/tensors.h"

// The rows together take about this much, within the bounds.
#define SEEDED_OPERATIONS (2 * CHEAP_OPERATIONS)
enum { LEAST_ROWS = 4, MOST_ROWS = 32 };
// A calibrated range is about this many deviations of normal data.
enum { DEVIATIONS = 4 };

static void fill_within(Arena *arena, double limit, bool is_signed, uint64_t stream, HostTensor *tensor) {
  if (picture_layout(tensor)) {
    seed_picture(arena, is_signed ? -limit : 0, limit, stream, tensor);
    return;
  }
  seed_fill(arena, &(Seed){.kind = SEED_NORMAL}, stream, tensor);
  for (int64_t i = 0, count = host_tensor_count(tensor); i < count; ++i) {
    const double x = element_get_double(tensor->type, tensor->data, i) * limit / DEVIATIONS;
    element_set_double(tensor->type, tensor->data, i, is_signed ? x : fabs(x));
  }
}

static TensorSet seeded_sample(Arena *arena, const Calibrator *c, bool is_signed, int number) {
  const QuantRequest *request = c->request;
  const Signature *signature = &request->module->signature;
  TensorSet sample = {arena_new(arena, NamedTensor, signature->inputs.count), signature->inputs.count};
  for (int i = 0; i < sample.count; ++i)
    sample.items[i] = (NamedTensor){signature->inputs.items[i].name,
                                    tensor_of_port(&signature->inputs.items[i], request->seed_shapes)};
  const int64_t rows = sample_rows(sample);
  for (int i = 0; i < sample.count; ++i) {
    HostTensor *tensor = &sample.items[i].tensor;
    const uint64_t stream = (uint64_t)number << 32 | (uint64_t)i;
    if (tensor->rank && tensor->dims[0] == rows && rows > 1 && request->seeds[i].kind != SEED_FIXED)
      tensor->dims[0] = 2;
    const GivenScale *given = table_get_string(&c->given, sample.items[i].name);
    const double usual = is_signed || !picture_layout(tensor) ? DEVIATIONS : UINT8_MAX;
    if (request->seeds[i].kind == SEED_NORMAL)
      fill_within(arena, given && given->limit > 0 && given->limit < 1e30 ? given->limit : usual, is_signed, stream,
                  tensor);
    else
      seed_fill(arena, &request->seeds[i], stream, tensor);
  }
  return sample;
}

SampleSource *seeded_samples(Arena *arena, const Calibrator *c, bool is_signed) {
  TensorSet *samples = arena_new(arena, TensorSet, MOST_ROWS);
  samples[0] = seeded_sample(arena, c, is_signed, 0);
  const HostTensor batch = tensor_of_port(c->request->module->signature.inputs.items, c->request->seed_shapes);
  const double each = cost_of(c->request->module, c->request->seed_shapes).operations /
                      (batch.rank > 1 ? fmax((double)batch.dims[0], 1) : 1);
  const int rows = (int)fmin(fmax(SEEDED_OPERATIONS / (each + 1), LEAST_ROWS), MOST_ROWS);
  const int count = sample_rows(samples[0]) > 1 ? rows / 2 : rows;
  for (int number = 1; number < count; ++number) samples[number] = seeded_sample(arena, c, is_signed, number);
  return arena_copy(arena, &(SampleSource){.added = samples, .added_count = count}, sizeof(SampleSource));
}
