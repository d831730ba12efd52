// A list scheduler. Steps are taken in order, and each goes to the lane where it could start first.
#include "cuda/schedule/lanes.h"

#include <math.h>

#include "plan/order.h"
#include "plan/walk.h"

// In microseconds. Across lanes a kernel cannot overlap its predecessor, and a long one fills the card by itself.
static const double CROSSING = 2, SHORTEST_STEP = 2, LONGEST_SHARING_STEP = 40;
// A step does not run ahead of one this much earlier, which would keep all that lies between them in memory.
enum { REACH = 64 };

typedef struct Users {
  int writer;       // the latest, plus 1
  Vec(int) readers; // since then
} Users;

typedef struct Scheduler {
  Backend *backend;
  Arena *arena;
  Users *users;      // by buffer
  LaneClock *clocks; // by step, as it starts
  double *ends;      // by step
  LaneClock lanes[MOST_STEP_LANES];
  int tails[MOST_STEP_LANES]; // each lane's latest step, plus 1
  int barrier;                // the latest step that runs alone, plus 1
  // Of the step that is being placed:
  int index;
  int needs[MOST_STEP_LANES]; // the latest step of each lane that must end first, plus 1
  int64_t bytes;
  bool alone;
} Scheduler;

static Step *step_at(const Scheduler *s, int index) { return s->backend->plan->main.steps.items[index]; }

static void need(Scheduler *s, int index) {
  if (index < 0 || index == s->index) return;
  int *latest = &s->needs[step_at(s, index)->lane];
  *latest = (int)max_i64(*latest, index + 1);
}

static void note_address(void *scheduler, Address address, Access access) {
  Scheduler *s = scheduler;
  const Buffer *buffer = &s->backend->plan->buffers.items[address.buffer];
  if (buffer->kind == BUFFER_WEIGHT || buffer->kind == BUFFER_STATUS) return;
  // A replaced part of the state may lie where its input does, and waits for every fault.
  const StatePart *part =
      buffer->kind == BUFFER_OUTPUT ? state_part_of_output(s->backend->plan->signature.state, buffer->index) : NULL;
  s->alone |= buffer->kind == BUFFER_REPORT || (part && !state_is_in_place(part));
  if (buffer->kind == BUFFER_ACTIVATION) s->bytes = max_i64(s->bytes, backend_typical(s->backend, buffer->bytes));
  Users *users = &s->users[address.buffer];
  need(s, users->writer - 1);
  if (!(access & ACCESS_WRITE)) {
    vec_push(s->arena, &users->readers, s->index);
    return;
  }
  vec_each (reader, &users->readers) need(s, *reader);
  users->readers.count = 0;
  users->writer = s->index + 1;
}

static void note_step(void *scheduler, Step *step) {
  Scheduler *s = scheduler;
  const StepKind kind = step->kind;
  const bool plain =
      kind == STEP_LAUNCH || kind == STEP_COPY || kind == STEP_FILL || kind == STEP_IF || kind == STEP_CHECK;
  s->alone |= !plain || step->launch.cooperative;
  step_each_address(step, note_address, s);
}

static double microseconds_of(const Backend *backend, const Step *step) {
  if (step->kind == STEP_IF) {
    double total = 0;
    vec_each (inner, &step->bodies[!backend_typical(backend, step->size)].steps)
      total += microseconds_of(backend, *inner);
    return total;
  }
  if (step->kind != STEP_LAUNCH && step->kind != STEP_COPY && step->kind != STEP_FILL) return 0;
  if (step->label && step->label->microseconds > 0) return step->label->microseconds;
  const int64_t bytes = step->label ? backend_typical(backend, step->label->bytes) : 0;
  return SHORTEST_STEP + 1e6 * (double)bytes / backend->target.bytes_per_second;
}

static double start_in(const Scheduler *s, int lane) {
  double start = s->tails[lane] ? s->ends[s->tails[lane] - 1] : 0;
  for (int other = 0; other < MOST_STEP_LANES; ++other)
    if (s->needs[other] > s->lanes[lane].ended[other]) start = fmax(start, s->ends[s->needs[other] - 1] + CROSSING);
  return start;
}

// Leaving the previous step's lane must also pay for coming back.
static int choose_lane(const Scheduler *s) {
  const int usual = s->index ? step_at(s, s->index - 1)->lane : 0;
  int best = usual;
  double earliest = start_in(s, usual) - (s->needs[usual] == s->tails[usual] ? 0 : CROSSING);
  for (int lane = 0; lane < MOST_STEP_LANES; ++lane)
    if (start_in(s, lane) < earliest) earliest = start_in(s, lane), best = lane;
  return best;
}

// Returns the step's time.
static double place(Scheduler *s, int64_t largest_bytes) {
  Step *step = step_at(s, s->index);
  const double microseconds = microseconds_of(s->backend, step);
  memset(s->needs, 0, sizeof s->needs);
  s->bytes = 0;
  s->alone = microseconds > LONGEST_SHARING_STEP;
  plan_each_step(&(Block){{&step, 1, 1}}, note_step, s);
  s->alone |= s->bytes > largest_bytes;
  need(s, s->barrier - 1);
  for (int i = (int)max_i64(s->index - 2 * REACH, 0); i <= s->index - REACH; ++i) need(s, i);
  if (s->alone) memcpy(s->needs, s->tails, sizeof s->needs), s->barrier = s->index + 1;

  step->lane = microseconds || s->alone ? choose_lane(s) : s->index ? step_at(s, s->index - 1)->lane : 0;
  s->ends[s->index] = start_in(s, step->lane) + microseconds;
  LaneClock *clock = &s->lanes[step->lane];
  for (int lane = 0; lane < MOST_STEP_LANES; ++lane) {
    const int earlier = s->needs[lane] - 1;
    if (earlier < clock->ended[lane]) continue;
    vec_push(s->backend->plan->arena, &step->after, earlier);
    clock_wait_for(clock, step_at(s, earlier), earlier, &s->clocks[earlier]);
  }
  s->clocks[s->index] = *clock;
  clock_wait_for(clock, step, s->index, &s->clocks[s->index]);
  s->tails[step->lane] = s->index + 1;
  return microseconds;
}

static void forget_lanes(Plan *plan) {
  vec_each (step, &plan->main.steps) (*step)->lane = (*step)->after.count = 0;
}

double lanes_assign(Backend *backend, int64_t largest_bytes) {
  Plan *plan = backend->plan;
  const int count = plan->main.steps.count;
  Arena *arena = arena_open();
  Scheduler s = {.backend = backend,
                 .arena = arena,
                 .users = arena_new(arena, Users, plan->buffers.count),
                 .clocks = arena_new(arena, LaneClock, count),
                 .ends = arena_new(arena, double, count)};
  forget_lanes(plan);
  double in_a_row = 0, in_lanes = 0;
  for (; s.index < count; ++s.index) {
    in_a_row += place(&s, largest_bytes);
    in_lanes = fmax(in_lanes, s.ends[s.index]);
  }
  arena_close(arena);
  plan_memory(plan);
  return in_a_row > 0 ? 1 - in_lanes / in_a_row : 0;
}

void lanes_clear(Backend *backend) {
  forget_lanes(backend->plan);
  plan_memory(backend->plan);
}
