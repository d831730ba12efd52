// Timing caches and calibration caches. Run it from the root of the repository.
#include <sys/mman.h>
#include <unistd.h>

#include "cuda/tune/timing_cache.h"
#include "fuzz.h"

static void read_timings(void *path) {
  Arena *arena = arena_open();
  const TimingCache *cache = timing_cache_open(arena, &(CudaOptions){.timing_cache = path});
  vec_each (timing, &cache->timings) {
    ensure(timing_cache_find(cache, (*timing)->key) == *timing);
    ensure((*timing)->microseconds * 1000 < MOST_TUNED_NANOSECONDS); // or an engine could not record it
  }
  arena_close(arena);
}

static void read_scales(const char *path) {
  const char *const settings[][2] = {
      {"device", "cpu"}, {"precision", "int8"}, {"guard", "off"}, {"cache", "off"}, {"calibration_cache", path}};
  ferrule_model *model;
  ferrule_options *options;
  ferrule_engine *engine;
  if (ferrule_model_open("tests/stored/model.onnx", &model) || ferrule_options_create(&options)) abort();
  for (int i = 0; i < COUNT_OF(settings); ++i)
    if (ferrule_options_set(options, settings[i][0], settings[i][1])) abort();
  if (succeeded(ferrule_build(model, options, &engine))) ferrule_engine_destroy(engine);
  ferrule_options_destroy(options);
  ferrule_model_destroy(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const int file = memfd_create("cache", 0);
  if (file < 0 || write(file, data, size) != (ssize_t)size) abort();
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  Error error;
  if (!attempt(read_timings, path, &error)) accepted(error.status, error.message);
  read_scales(path);
  close(file);
  return 0;
}
