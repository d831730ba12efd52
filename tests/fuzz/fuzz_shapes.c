// The values of shape flags, as in "a:1x3,b=4", through to the ranges that they give a build. Each line is one flag:
// the least, tuned and largest shapes of one profile, then those of the next.
#include <string.h>

#include "cli/shapes.h"
#include "fuzz.h"

typedef struct Trial {
  const uint8_t *data;
  size_t size;
  ferrule_options *options;
} Trial;

static void parse(void *argument) {
  static const int64_t dims[] = {-1, 3, -1, -1};
  static ferrule_tensor_info declared[] = {
      {.name = "a", .rank = 2, .dims = dims}, {.name = "b", .rank = -1}, {.name = "data:0", .rank = 4, .dims = dims}};
  const TensorInfos inputs = {.items = declared, .count = COUNT_OF(declared)};
  Trial *trial = argument;
  Arena *arena = arena_open();
  Settings settings = {.arena = arena};
  char *rest = memcpy(arena_alloc(arena, trial->size + 1, 1), trial->data, trial->size);
  for (int line = 0; rest; ++line) {
    const ShapeFlag flag = {.flag = "--shape", .role = (ShapeRole)(line % 3), .profile = line / 3};
    shapes_parse(arena, strsep(&rest, "\n"), flag, &settings.shapes);
  }
  for (int i = 0; i < settings.shapes.count; ++i)
    if (settings.shapes.items[i].rank < 0 || settings.shapes.items[i].rank > MAX_RANK) abort();
  shapes_check(&settings, inputs);
  Spans spans = {0};
  spans_cover(arena, &spans, &(ferrule_tensor){.name = "a", .rank = 2, .dims = (int64_t[]){2, 3}});
  shapes_set_ranges(&settings, inputs, spans, trial->options);
  arena_close(arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Trial trial = {.data = data, .size = size};
  Error problem;
  if (ferrule_options_create(&trial.options)) abort();
  if (!attempt(parse, &trial, &problem))
    accepted(problem.status == BAD_USAGE ? FERRULE_INVALID_ARGUMENT : problem.status, problem.message);
  ferrule_options_destroy(trial.options);
  return 0;
}
