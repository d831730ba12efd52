#include "cuda/tune/timing_cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

enum { MOST_TIMINGS = 20000, LONGEST_LINE = 511 };
static const char heading[] = "ferrule timing cache 1";

const Timing *timing_cache_find(const TimingCache *cache, Digest key) {
  return table_get(&cache->by_key, &key, sizeof key);
}

static void insert(TimingCache *cache, const Timing *timing) {
  if (timing_cache_find(cache, timing->key)) return;
  Timing *kept = arena_copy(cache->arena, timing, sizeof *timing);
  table_put(&cache->by_key, &kept->key, sizeof kept->key, kept);
  vec_push(cache->arena, &cache->timings, kept);
}

void timing_cache_add(TimingCache *cache, const Timing *timing) {
  insert(cache, timing);
  cache->changed = true;
}

static bool parse_line(const char *line, Timing *timing) {
  char *end;
  uint64_t numbers[3 + COUNT_OF(timing->configuration.knobs)];
  for (int i = 0; i < COUNT_OF(numbers); ++i, line = end) {
    numbers[i] = strtoull(line, &end, i < 2 ? 16 : 10);
    if (end == line) return false;
  }
  if (numbers[2] >= MOST_TUNED_NANOSECONDS) return false;
  *timing = (Timing){.key = {numbers[1], numbers[0]}, .microseconds = (double)numbers[2] / 1000};
  for (int i = 3; i < COUNT_OF(numbers); ++i) timing->configuration.knobs[i - 3] = (int)numbers[i];
  return true;
}

static void read_file(void *argument) {
  TimingCache *cache = argument;
  Arena *scratch = arena_open();
  const Bytes file = file_map(scratch, cache->path);
  const char *at = (const char *)file.data, *end = at + file.size;
  if (file.size >= 3 && !memcmp(at, "\xEF\xBB\xBF", 3)) at += 3;
  for (bool headed = false; at < end;) {
    const char *newline = memchr(at, '\n', (size_t)(end - at));
    char line[LONGEST_LINE + 1] = {0};
    memcpy(line, at, (size_t)min_i64((newline ? newline : end) - at, LONGEST_LINE));
    line[strcspn(line, "\r")] = 0;
    Timing timing;
    if (headed && newline && parse_line(line, &timing)) insert(cache, &timing);
    if (!headed && *line && strcmp(line, heading) != 0)
      fail(FERRULE_INVALID_ARGUMENT, "%s is not a timing cache of this version of Ferrule", cache->path);
    headed |= *line != 0;
    at = newline ? newline + 1 : end;
  }
  arena_close(scratch);
}

// A file that the user named and that holds something else is left as it is.
static void load(TimingCache *cache) {
  Error error;
  if (!cache->path || access(cache->path, F_OK) || attempt(read_file, cache, &error) || !cache->named) return;
  report_log(cache->reporter, FERRULE_LOG_WARNING, "%s; it is neither used nor changed", error.message);
  cache->path = NULL;
}

TimingCache *timing_cache_open(Arena *arena, const CudaOptions *options) {
  TimingCache *cache = arena_new(arena, TimingCache, 1);
  *cache = (TimingCache){.arena = arena,
                         .path = options->timing_cache,
                         .named = options->timing_cache != NULL,
                         .reporter = options->reporter,
                         .by_key.arena = arena};
  if (!cache->path && options->cache_folder) cache->path = arena_printf(arena, "%s/timings.txt", options->cache_folder);
  load(cache);
  return cache;
}

static void write_file(void *argument) {
  const TimingCache *cache = argument;
  Text text = {.arena = cache->arena};
  text_printf(&text, "%s\n", heading);
  for (int i = cache->named ? 0 : (int)max_i64(0, cache->timings.count - MOST_TIMINGS); i < cache->timings.count; ++i) {
    const Timing *timing = cache->timings.items[i];
    text_printf(&text, "%016" PRIx64 " %016" PRIx64 " %" PRIu64, timing->key.high, timing->key.low,
                (uint64_t)(timing->microseconds * 1000 + 0.5));
    for (int k = 0; k < COUNT_OF(timing->configuration.knobs); ++k)
      text_printf(&text, " %d", timing->configuration.knobs[k]);
    text_printf(&text, "\n");
  }
  const Bytes whole = {(const uint8_t *)text.chars, text.length};
  if (cache->named)
    file_replace(cache->path, &whole, 1, false);
  else
    file_replace_private(cache->path, &whole, 1);
}

void timing_cache_save(TimingCache *cache) {
  if (!cache->changed) return;
  load(cache);
  Error error;
  if (cache->path && !attempt(write_file, cache, &error))
    report_log(cache->reporter, cache->named ? FERRULE_LOG_WARNING : FERRULE_LOG_VERBOSE, "%s", error.message);
}
