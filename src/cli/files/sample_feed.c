#include "cli/files/sample_feed.h"

#include <math.h>
#include <string.h>

typedef struct Supplier {
  Feed *feed;
  Arena *arena;
  int item; // the one that `inputs` holds, or -1
  Tensors inputs;
  int wanted;
  bool calibrates;
} Supplier;

static bool is_calibrated(const Subject *subject) {
  const Settings *settings = subject->settings;
  if (!subject->model)
    return number_of(json_object_get(subject_describe(subject), "quantisation"), "calibrated_on") > 0;
  const char *precision = "";
  for (int i = 0; i < settings->options.count; i++)
    if (!strcmp(settings->options.items[i].name, "precision")) precision = settings->options.items[i].value;
  return !strcmp(precision, "int8") || !strcmp(precision, "fp8") || !strcmp(precision, "best");
}

static void refuse_nan(const ferrule_tensor *tensor, const char *path) {
  size_t count = dtype_is_float(tensor->dtype) ? tensor_count(tensor) : 0;
  for (size_t i = 0; i < count; i++)
    if (tensor->dtype == FERRULE_FLOAT32 ? isnan(((const float *)tensor->data)[i]) : isnan(tensor_get(tensor, i)))
      refuse("%s: element %zu of input '%s' is NaN, so it cannot be a sample for calibration", path, i, tensor->name);
}

static void read_wanted(void *argument) {
  Supplier *supplier = argument;
  supplier->item = -1;
  arena_clear(supplier->arena);
  supplier->inputs = feed_read(supplier->feed, supplier->arena, supplier->wanted).inputs;
  for (int i = 0; supplier->calibrates && i < supplier->inputs.count; i++)
    refuse_nan(&supplier->inputs.items[i], supplier->feed->items.items[supplier->wanted]);
  supplier->item = supplier->wanted;
}

// A refusal must not unwind through the library, so it waits in the subject.
static int32_t supply(void *user, int64_t index, const ferrule_tensor **inputs) {
  Supplier *supplier = user;
  supplier->wanted = (int)index;
  if (supplier->item != index && !attempt(read_wanted, supplier, supplier->feed->subject->sample_problem)) return -1;
  *inputs = supplier->inputs.items;
  return supplier->inputs.count;
}

void sample_feed_attach(Feed *samples) {
  Subject *subject = samples->subject;
  Supplier *supplier = arena_new(subject->arena, Supplier, 1);
  *supplier = (Supplier){samples, arena_child(subject->arena), .item = -1, .calibrates = is_calibrated(subject)};
  samples->any_batch = true;
  if (subject->defaulted.count) read_wanted(supplier); // the build must know which of those the samples give
  subject->sample_problem = arena_new(subject->arena, Error, 1);
  check(ferrule_options_set_sample_source(subject->options, samples->items.count, supply, supplier));
}
