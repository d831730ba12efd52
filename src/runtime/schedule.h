// A plan worked out for one set of shapes: the places of its buffers and, unless data steers it, a flat list of
// commands and their CUDA graph. An executor keeps those of its latest shapes.
#pragma once

#include "runtime/command.h"
#include "runtime/program.h"
#include "runtime/tensor_map.h"

// A slot is something that can change between runs at the same shapes: the address of each input, then that of each
// output, then these two.
static inline int arena_slot(const Program *program) { return program->input_count + program->output_count; }
static inline int counter_slot(const Program *program) { return arena_slot(program) + 1; }
static inline int slot_count(const Program *program) { return arena_slot(program) + 2; }

// A place in a command that depends on a slot.
typedef struct Relocation {
  Command *command;
  void *where;
  int64_t offset;              // of an address, from the slot's
  const MapGeometry *geometry; // if the address is a tensor map's
  const Argument *counted;     // if it is no address, but an integer that depends on the run counter
} Relocation;

typedef struct PatchedValue {
  uint64_t value; // as the commands have it
  Vec(Relocation) relocations;
} PatchedValue;

typedef struct Binding {
  const Symbol *symbol;
  int64_t value;
} Binding;

typedef struct Recording {
  Arena *arena;
  Vec(Command *) commands;
  PatchedValue *slots;
  Vec(Binding) results; // the late symbols, as a run leaves them
  Vec(Command *) stale;
  Arena *graph_arena; // NULL, like `graph`, until it is captured
  CudaGraphExec graph;
} Recording;

typedef struct Schedule {
  struct Schedule *older;
  Arena *arena;
  int64_t *key; // the values of the program's shape symbols, and then schedule_key_values
  int64_t arena_bytes;
  int64_t *offsets;     // for each buffer
  int64_t *port_bytes;  // for each input and then each output; -1 if it is late
  Recording *recording; // NULL before its first run, and if it is steered
  bool steered;         // it cannot be recorded: each run follows the plan step by step
  int64_t runs;
} Schedule;

typedef struct ScheduleCache {
  const Program *program;
  Schedule *latest;
  int64_t *key;
  bool overflowed; // there have been more shapes than it holds
} ScheduleCache;

ScheduleCache *schedule_cache_create(Arena *arena, const Program *program);

// The part of the next key that the executor fills: for each of the program's input_reads, whether the host knows its
// values, and those.
int64_t *schedule_key_values(const ScheduleCache *cache);

// Finds or makes the schedule for the bound shapes, which becomes the latest.
Schedule *schedule_for(ScheduleCache *cache, Bindings *bindings);

// Frees those that were used longest ago, if there are too many. The latest always stays.
void schedule_cache_trim(ScheduleCache *cache);

// ---- Recordings (recording.c) ----

// It takes the slots' values as they are now. Free it with recording_free, which accepts NULL.
Recording *recording_create(const Program *program, const uint64_t *slots);
void recording_free(Recording *recording);

// Writes an integer argument, failing if it does not fit.
void argument_store(const Argument *argument, int64_t value, void *where);

// Rewrites what depends on the slots that changed. After a failure the recording must be freed.
void recording_relocate(Recording *recording, const Program *program, const uint64_t *slots, Bindings *bindings);

void recording_issue(const Recording *recording, CudaStream stream);

// Captures the commands as a graph, with an edge for each dependency between their steps. (capture.c)
CudaGraphExec recording_capture(Arena *arena, const Recording *recording, const Plan *plan, CudaStream stream);

// Launches the commands as a graph, which is captured on `capture_stream` if need be.
void recording_launch_graph(Recording *recording, const Program *program, CudaStream capture_stream, CudaStream stream);
