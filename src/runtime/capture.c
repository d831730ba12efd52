// Turning a recording into a CUDA graph. All commands are captured from one stream, whose dependencies are set by hand
// wherever the plan's steps are not simply in a row.
#include "runtime/schedule.h"

enum { SET_DEPENDENCIES = 1 }; // CU_STREAM_SET_CAPTURE_DEPENDENCIES

// The nodes that something waits for: at most one in each lane, which stands for the earlier ones too.
typedef struct Frontier {
  const Command *latest[MOST_STEP_LANES];
} Frontier;

typedef struct Capture {
  const Recording *recording;
  const Plan *plan;
  Frontier *after_step, lanes[MOST_STEP_LANES];
  bool branches;
} Capture;

// Without a node, a change to the command costs a new capture and nothing worse.
static CudaGraphNode latest_node(CudaStream stream) {
  CudaCaptureStatus status;
  const CudaGraphNode *nodes = NULL;
  size_t count = 0;
  const CudaResult result = driver()->StreamGetCaptureInfo(stream, &status, NULL, NULL, &nodes, &count);
  return result == DRIVER_SUCCESS && count == 1 ? nodes[0] : NULL;
}

static void frontier_add(Frontier *frontier, const Frontier *other) {
  for (int lane = 0; lane < MOST_STEP_LANES; ++lane) {
    const Command *own = frontier->latest[lane], *theirs = other->latest[lane];
    if (theirs && (!own || theirs->main_step > own->main_step)) frontier->latest[lane] = theirs;
  }
}

// Returns true if the next command follows nothing but one kernel of its own lane, which it may then overlap.
static bool wait_for(const Frontier *frontier, int lane, CudaStream stream) {
  CudaGraphNode nodes[MOST_STEP_LANES];
  size_t count = 0;
  for (int i = 0; i < MOST_STEP_LANES; ++i)
    if (frontier->latest[i]) nodes[count++] = frontier->latest[i]->node;
  DRIVER_CALL(StreamUpdateCaptureDependencies, stream, nodes, count, SET_DEPENDENCIES);
  return count == 1 && frontier->latest[lane] && frontier->latest[lane]->step->kind == STEP_LAUNCH;
}

static void capture_command(Capture *c, Command *command, int lane, CudaStream stream) {
  Command issued = *command;
  if (c->branches) issued.overlaps &= wait_for(&c->lanes[lane], lane, stream);
  command_issue(&issued, stream);
  if (command->movable || c->branches) command->node = latest_node(stream);
  if (c->branches && !command->node) fail(FERRULE_UNSUPPORTED, "the driver does not name the nodes of a capture");
  c->lanes[lane] = (Frontier){0};
  c->lanes[lane].latest[lane] = command;
}

static void capture_commands(void *argument, CudaStream stream) {
  Capture *c = argument;
  Command *const *next = c->recording->commands.items, *const *end = next + c->recording->commands.count;
  for (int i = 0; i < c->plan->main.steps.count; ++i) {
    const Step *step = c->plan->main.steps.items[i];
    Frontier *lane = &c->lanes[step->lane];
    vec_each (earlier, &step->after) frontier_add(lane, &c->after_step[*earlier]);
    for (; next < end && (*next)->main_step == i; ++next) capture_command(c, *next, step->lane, stream);
    c->after_step[i] = *lane;
  }
  for (int lane = 1; lane < MOST_STEP_LANES; ++lane) frontier_add(&c->lanes[0], &c->lanes[lane]);
  if (c->branches) wait_for(&c->lanes[0], 0, stream);
}

typedef struct Attempt {
  Capture capture;
  Arena *arena;
  CudaStream stream;
  CudaGraphExec graph;
} Attempt;

static void try_capture(void *argument) {
  Attempt *a = argument;
  a->graph = device_capture(a->arena, a->stream, capture_commands, &a->capture);
}

CudaGraphExec recording_capture(Arena *arena, const Recording *recording, const Plan *plan, CudaStream stream) {
  Arena *scratch = arena_open();
  Attempt a = {.capture = {.recording = recording, .plan = plan}, .arena = arena, .stream = stream};
  a.capture.after_step = arena_new(scratch, Frontier, plan->main.steps.count);
  vec_each (step, &plan->main.steps) a.capture.branches |= (*step)->lane > 0;
  // In a row, the steps are always right.
  if (!a.capture.branches || !attempt(try_capture, &a, &(Error){0})) {
    a.capture.branches = false;
    try_capture(&a);
  }
  arena_close(scratch);
  return a.graph;
}
