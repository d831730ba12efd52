#include "plan/walk.h"

void plan_each_step(const Block *block, void (*visit)(void *, Step *), void *user) {
  vec_each (step, &block->steps) {
    visit(user, *step);
    for (int i = 0; i < 2; ++i) plan_each_step(&(*step)->bodies[i], visit, user);
  }
}

void step_each_address(const Step *step, void (*visit)(void *, Address, Access), void *user) {
  switch (step->kind) {
  case STEP_LAUNCH:
    vec_each (argument, &step->launch.arguments) {
      if (argument->kind == ARGUMENT_ADDRESS) visit(user, argument->address, argument->access);
      if (argument->kind == ARGUMENT_TENSOR_MAP) visit(user, argument->map->base, argument->access);
    }
    break;
  case STEP_COPY:
    visit(user, step->from, ACCESS_READ);
    visit(user, step->to, ACCESS_WRITE);
    break;
  case STEP_SWAP:
    visit(user, step->from, ACCESS_BOTH);
    visit(user, step->to, ACCESS_BOTH);
    break;
  case STEP_FILL: visit(user, step->to, ACCESS_WRITE); break;
  case STEP_READ: visit(user, step->from, ACCESS_READ); break;
  case STEP_ALLOCATE: visit(user, step->to, ACCESS_BOTH); break;
  case STEP_EXTERNAL:
    for (int i = 0; i < step->external->tensors.count; ++i)
      visit(user, step->external->tensors.items[i].address,
            i < step->external->input_count ? ACCESS_READ : ACCESS_WRITE);
    visit(user, step->to, ACCESS_WRITE);
    break;
  default: break;
  }
}

static bool is_same_symbol(const Symbol *symbol, const void *other) { return symbol == other; }

int step_read_input(const Plan *plan, const Step *step) {
  if (step->kind != STEP_READ || !size_is_constant(step->from.offset)) return -1;
  const Buffer *buffer = &plan->buffers.items[step->from.buffer];
  return buffer->kind == BUFFER_INPUT ? buffer->index : -1;
}

bool plan_counts_runs(const Plan *plan, Size size) {
  return plan->signature.run_counter && size_any_symbol(size, is_same_symbol, plan->signature.run_counter);
}

static void mark_used(void *used, Address address, Access access) {
  (void)access;
  ((bool *)used)[address.buffer] = true;
}

static void mark_block(const Plan *plan, const Block *block, Bindings *bindings, bool *used) {
  vec_each (item, &block->steps) {
    const Step *step = *item;
    step_each_address(step, mark_used, used);
    if (step->kind != STEP_IF && step->kind != STEP_WHILE) continue;
    int64_t condition = 0;
    const bool decided = !size_is_late(step->size) && !plan_counts_runs(plan, step->size) &&
                         size_try_eval(step->size, bindings, &condition);
    if (!decided || condition) mark_block(plan, &step->bodies[0], bindings, used);
    if (!decided || !condition) mark_block(plan, &step->bodies[1], bindings, used);
  }
}

void plan_mark_reached(const Plan *plan, Bindings *bindings, bool *used) {
  mark_block(plan, &plan->main, bindings, used);
}
