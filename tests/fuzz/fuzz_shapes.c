// The values of shape flags, as in "a:1x3,b=4", through to the ranges that they give a build. Each line is one flag:
// the least, tuned and largest shapes of one profile, then those of the next.
#include <string.h>

#include "cli/shapes.h"
#include "fuzz.h"

typedef struct Trial {
  Pool pool;
  const uint8_t *data;
  size_t size;
  ferrule_options *options;
} Trial;

static void parse(void *argument) {
  static const int64_t dims[] = {-1, 3, -1, -1};
  static ferrule_tensor_info declared[] = {
      {.name = "a", .rank = 2, .dims = dims}, {.name = "b", .rank = -1}, {.name = "data:0", .rank = 4, .dims = dims}};
  const TensorInfos inputs = {.items = declared, .count = length_of(declared)};
  Trial *trial = argument;
  Settings settings = {.pool = &trial->pool};
  char *rest = memcpy(pool_allocate(&trial->pool, trial->size + 1, 1), trial->data, trial->size);
  for (int line = 0; rest; ++line) {
    const ShapeFlag flag = {.flag = "--shape", .role = (ShapeRole)(line % 3), .profile = line / 3};
    shapes_parse(&trial->pool, strsep(&rest, "\n"), flag, &settings.shapes);
  }
  for (int i = 0; i < settings.shapes.count; ++i)
    if (settings.shapes.items[i].rank < 0 || settings.shapes.items[i].rank > MAX_RANK) abort();
  shapes_check(&settings, inputs);
  Spans spans = {0};
  spans_cover(&trial->pool, &spans, &(ferrule_tensor){.name = "a", .rank = 2, .dims = (int64_t[]){2, 3}});
  shapes_set_ranges(&settings, inputs, spans, trial->options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Trial trial = {.data = data, .size = size};
  Problem problem;
  if (ferrule_options_create(&trial.options)) abort();
  if (!survive(parse, &trial, &problem)) accepted(problem.status, problem.message);
  ferrule_options_destroy(trial.options);
  pool_empty(&trial.pool);
  return 0;
}
