// The values of shape flags, as in "a:1x3,b=4".
#include <string.h>

#include "cli/shapes.h"
#include "fuzz.h"

typedef struct Trial {
  Pool pool;
  const uint8_t *data;
  size_t size;
} Trial;

static void parse(void *argument) {
  Trial *trial = argument;
  const char *text = memcpy(pool_allocate(&trial->pool, trial->size + 1, 1), trial->data, trial->size);
  ShapeFlags shapes = {0};
  shapes_parse(&trial->pool, text, (ShapeFlag){.flag = "--shape"}, &shapes);
  for (int i = 0; i < shapes.count; ++i)
    if (shapes.items[i].rank < 0 || shapes.items[i].rank > MAX_RANK) abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Trial trial = {.data = data, .size = size};
  Problem problem;
  if (!survive(parse, &trial, &problem)) accepted(problem.status, problem.message);
  pool_empty(&trial.pool);
  return 0;
}
