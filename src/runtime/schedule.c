// The cache of schedules: a list, latest first.
#include "runtime/schedule.h"

#include <string.h>

// MOST_COMMANDS bounds the memory that the recordings of a long plan take.
enum { MOST_SCHEDULES = 64, MOST_COMMANDS = 100000 };

static void free_schedules(Schedule *schedule) {
  while (schedule) {
    Schedule *older = schedule->older;
    recording_free(schedule->recording);
    arena_free(schedule->arena);
    schedule = older;
  }
}

static void free_cache(void *cache) { free_schedules(((ScheduleCache *)cache)->latest); }

static int key_length(const Program *program) {
  return program->shape_symbols.count + program->input_reads.count + program->read_values;
}

int64_t *schedule_key_values(const ScheduleCache *cache) { return cache->key + cache->program->shape_symbols.count; }

ScheduleCache *schedule_cache_create(Arena *arena, const Program *program) {
  ScheduleCache *cache = arena_new(arena, ScheduleCache, 1);
  *cache = (ScheduleCache){.program = program, .key = arena_new(arena, int64_t, key_length(program))};
  device_defer(arena, free_cache, cache);
  return cache;
}

static void measure_ports(Schedule *schedule, const Program *program, Bindings *bindings) {
  schedule->port_bytes = arena_new(schedule->arena, int64_t, arena_slot(program));
  vec_each (buffer, &program->plan->buffers) {
    if (buffer->kind != BUFFER_INPUT && buffer->kind != BUFFER_OUTPUT) continue;
    int64_t *most = &schedule->port_bytes[buffer->index + (buffer->kind == BUFFER_OUTPUT ? program->input_count : 0)];
    int64_t bytes;
    if (size_is_late(buffer->bytes) || !size_try_eval(buffer->bytes, bindings, &bytes))
      *most = -1;
    else if (*most >= 0)
      *most = max_i64(*most, bytes);
  }
}

static Schedule *create_schedule(const ScheduleCache *cache, Bindings *bindings, size_t key_bytes) {
  const Plan *plan = cache->program->plan;
  Arena *arena = arena_open();
  Schedule *schedule = arena_new(arena, Schedule, 1);
  schedule->arena = arena;
  schedule->key = arena_copy(arena, cache->key, key_bytes);
  schedule->offsets = arena_new(arena, int64_t, plan->buffers.count);
  schedule->arena_bytes = plan_arena_layout(plan, bindings, schedule->offsets);
  measure_ports(schedule, cache->program, bindings);
  arena_keep(arena);
  return schedule;
}

Schedule *schedule_for(ScheduleCache *cache, Bindings *bindings) {
  const int count = cache->program->shape_symbols.count;
  for (int i = 0; i < count; ++i)
    if (!bindings_get(bindings, cache->program->shape_symbols.items[i], &cache->key[i])) cache->key[i] = INT64_MIN;
  const size_t key_bytes = (size_t)key_length(cache->program) * sizeof *cache->key;
  Schedule **link = &cache->latest;
  while (*link && memcmp((*link)->key, cache->key, key_bytes) != 0) link = &(*link)->older;
  Schedule *schedule = *link;
  if (schedule)
    *link = schedule->older;
  else
    schedule = create_schedule(cache, bindings, key_bytes);
  schedule->older = cache->latest;
  return cache->latest = schedule;
}

void schedule_cache_trim(ScheduleCache *cache) {
  int64_t count = 0, commands = 0;
  for (Schedule *schedule = cache->latest; schedule && schedule->older; schedule = schedule->older) {
    commands += schedule->recording ? schedule->recording->commands.count : cache->program->step_count;
    if (++count < MOST_SCHEDULES && commands < MOST_COMMANDS) continue;
    free_schedules(schedule->older);
    schedule->older = NULL;
    cache->overflowed = true;
  }
}
