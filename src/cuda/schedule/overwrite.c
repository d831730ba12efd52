// Lets a group write its result over an operand that nothing reads afterwards, such as a block's residual. That saves
// a tensor of activation memory, and of L2. It works on the finished steps of the main block, by renaming buffers.
#include "cuda/layout.h"
#include "plan/walk.h"

// The first and last steps of the main block that use a buffer, and the buffer that takes its place.
typedef struct Life {
  int first, last, home;
} Life;

typedef struct Walk {
  Life *lives;
  Arena *arena;
  int step;
  bool external;
  const Table *late_readers;
  bool *reads_late; // by step of the main block
} Walk;

// A plugin's buffers, and those that a loop swaps, are left as they are.
static void note_address(void *argument, Address address, Access access) {
  (void)access;
  const Walk *walk = argument;
  Life *life = &walk->lives[address.buffer];
  life->first = walk->external ? -1 : (int)min_i64(life->first, walk->step);
  life->last = walk->step;
}

static void note_step(void *argument, Step *step) {
  Walk *walk = argument;
  walk->external = step->kind == STEP_EXTERNAL || step->kind == STEP_SWAP;
  walk->reads_late[walk->step] |= table_get_pointer(walk->late_readers, step) != NULL;
  step_each_address(step, note_address, argument);
}

static void rename_step(void *user, Step *step) {
  const Walk *walk = user;
  vec_each (argument, &step->launch.arguments) {
    argument->address.buffer = argument->kind == ARGUMENT_ADDRESS ? walk->lives[argument->address.buffer].home : 0;
    if (!argument->map) continue;
    TensorMap *map = arena_copy(walk->arena, argument->map, sizeof *map);
    map->base.buffer = walk->lives[map->base.buffer].home;
    argument->map = map;
  }
  const bool has_both = step->kind == STEP_COPY || step->kind == STEP_SWAP;
  if (has_both || step->kind == STEP_READ) step->from.buffer = walk->lives[step->from.buffer].home;
  if (has_both || step->kind == STEP_FILL) step->to.buffer = walk->lives[step->to.buffer].home;
}

static bool is_only_user(const Group *group, const Operand *operand) {
  int users = 0;
  vec_each (input, &group->inputs) users += input->at.buffer == operand->at.buffer;
  vec_each (output, &group->outputs) users += output->at.buffer == operand->at.buffer;
  return users == 1;
}

static void try_group(const Plan *plan, const Group *group, Life *lives, int step) {
  const Operand *output = &group->outputs.items[group->overwriter];
  const Buffer *written = &plan->buffers.items[output->at.buffer];
  if (written->kind != BUFFER_ACTIVATION || lives[output->at.buffer].first != step || !is_only_user(group, output))
    return;
  for (int i = group->first_overwritable; i < group->end_overwritable; ++i) {
    const Operand *input = &group->inputs.items[i];
    const Buffer *read = &plan->buffers.items[input->at.buffer];
    Placement moved = input->at;
    moved.buffer = output->at.buffer;
    if (read->kind == BUFFER_ACTIVATION && lives[input->at.buffer].last == step && is_only_user(group, input) &&
        size_same(read->bytes, written->bytes) && placement_same(&moved, &output->at, &output->value->shape)) {
      lives[output->at.buffer].home = lives[input->at.buffer].home;
      return;
    }
  }
}

void overwrite_dead_operands(Backend *backend) {
  Plan *plan = backend->plan;
  Arena *scratch = arena_open();
  Table groups = {.arena = scratch};
  vec_each (pending, &backend->pending) table_put_pointer(&groups, pending->block, pending->group);
  Walk walk = {arena_new(scratch, Life, plan->buffers.count),   backend->arena, 0, false, &backend->late_readers,
               arena_new(scratch, bool, plan->main.steps.count)};
  for (int i = 0; i < plan->buffers.count; ++i) walk.lives[i] = (Life){INT32_MAX, -1, i};
  for (; walk.step < plan->main.steps.count; ++walk.step)
    plan_each_step(&(Block){{&plan->main.steps.items[walk.step], 1, 1}}, note_step, &walk);
  for (int i = 0; i < plan->main.steps.count; ++i) {
    const Group *group = table_get_pointer(&groups, &plan->main.steps.items[i]->bodies[0]);
    if (group && !walk.reads_late[i]) try_group(plan, group, walk.lives, i);
  }
  plan_each_step(&plan->main, rename_step, &walk);
  arena_close(scratch);
}
