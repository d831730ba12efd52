// Replaying recorded commands, directly or as a CUDA graph, at addresses that may have changed.
#include <inttypes.h>
#include <string.h>

#include "runtime/schedule.h"

Recording *recording_create(const Program *program, const uint64_t *slots) {
  Arena *arena = arena_open();
  Recording *recording = arena_new(arena, Recording, 1);
  *recording = (Recording){.arena = arena, .slots = arena_new(arena, PatchedValue, slot_count(program))};
  for (int i = 0; i < slot_count(program); ++i) recording->slots[i].value = slots[i];
  arena_keep(arena);
  return recording;
}

static void drop_graph(Recording *recording) {
  arena_free(recording->graph_arena);
  recording->graph_arena = NULL;
  recording->graph = NULL;
}

void recording_free(Recording *recording) {
  if (!recording) return;
  drop_graph(recording);
  arena_free(recording->arena);
}

void argument_store(const Argument *argument, int64_t value, void *where) {
  if (argument->kind == ARGUMENT_I64) {
    memcpy(where, &value, sizeof value);
    return;
  }
  if (value < INT32_MIN || value > INT32_MAX)
    fail(FERRULE_LIMIT_EXCEEDED, "a kernel's argument, %" PRId64 ", does not fit in 32 bits", value);
  memcpy(where, &(int32_t){(int32_t)value}, sizeof(int32_t));
}

static void relocate(const Relocation *relocation, uint64_t base, Bindings *bindings) {
  const DeviceAddress address = base + (uint64_t)relocation->offset;
  if (relocation->counted)
    argument_store(relocation->counted, size_eval(relocation->counted->value, bindings), relocation->where);
  else if (relocation->geometry)
    tensor_map_encode(relocation->geometry, address, relocation->where);
  else
    memcpy(relocation->where, &address, sizeof address);
}

void recording_relocate(Recording *recording, const Program *program, const uint64_t *slots, Bindings *bindings) {
  for (int i = 0; i < slot_count(program); ++i) {
    PatchedValue *slot = &recording->slots[i];
    if (slot->value == slots[i]) continue;
    slot->value = slots[i];
    vec_each (relocation, &slot->relocations) {
      relocate(relocation, slot->value, bindings);
      if (!relocation->command->stale) vec_push(recording->arena, &recording->stale, relocation->command);
      relocation->command->stale = true;
    }
  }
}

void recording_issue(const Recording *recording, CudaStream stream) {
  vec_each (command, &recording->commands) command_issue(*command, stream);
}

void recording_launch_graph(Recording *recording, const Program *program, CudaStream capture_stream,
                            CudaStream stream) {
  vec_each (command, &recording->stale) {
    if (recording->graph && !command_patch(*command, recording->graph, program->context)) drop_graph(recording);
    (*command)->stale = false;
  }
  recording->stale.count = 0;
  if (!recording->graph) {
    Arena *arena = arena_open();
    recording->graph = recording_capture(arena, recording, program->plan, capture_stream);
    recording->graph_arena = arena;
    arena_keep(arena);
  }
  DRIVER_CALL(GraphLaunch, recording->graph, stream);
}
