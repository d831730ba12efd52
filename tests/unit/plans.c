#include "plans.h"

Sample sample_plan(Arena *arena, int64_t tuned, int64_t most) {
  Plan *plan = arena_new(arena, Plan, 1);
  *plan = (Plan){.arena = arena, .sizes = size_pool_create(arena), .arch = 90};
  const Symbol *symbol = symbol_create(plan->sizes, "n", 0, most, false);
  const Size n = size_of_atom(symbol), bytes = size_times(n, 4);
  vec_push(arena, &plan->signature.inputs, (Port){"x", DTYPE_I32, SHAPE(n), FERRULE_TENSOR});
  vec_push(arena, &plan->signature.outputs, (Port){"y", DTYPE_I32, SHAPE(n), FERRULE_TENSOR});
  const ShapeRange range = {1, {0}, {tuned}, {most}};
  vec_push(arena, &plan->signature.profiles, arena_copy(arena, &range, sizeof range));
  plan_add_buffer(plan, BUFFER_INPUT, 0, bytes);
  plan_add_buffer(plan, BUFFER_OUTPUT, 0, bytes);
  return (Sample){plan, symbol, n, bytes};
}

int add_weight(Plan *plan, const void *data, size_t size) {
  vec_push(plan->arena, &plan->weights, (Bytes){arena_copy(plan->arena, data, size), size});
  return plan_add_buffer(plan, BUFFER_WEIGHT, plan->weights.count - 1, size_of((int64_t)size));
}

Step *add_fill(Plan *plan, Block *block, Address to, Size bytes) {
  Step *step = plan_add_step(plan, block, STEP_FILL);
  step->to = to;
  step->size = bytes;
  return step;
}

Step *add_copy(Plan *plan, Block *block, Address to, Address from, Size bytes) {
  Step *step = add_fill(plan, block, to, bytes);
  step->kind = STEP_COPY;
  step->from = from;
  return step;
}

Step *add_conditional(Plan *plan, Block *block, StepKind kind, Size condition) {
  Step *step = plan_add_step(plan, block, kind);
  step->size = condition;
  return step;
}

void add_bind(Plan *plan, Block *block, const Symbol *symbol, Size value) {
  Step *step = plan_add_step(plan, block, STEP_BIND);
  vec_push(plan->arena, &step->symbols, symbol);
  vec_push(plan->arena, &step->values, value);
}

Block *open_loop(Plan *plan, Block *block, const Symbol *counter, Size trips) {
  add_bind(plan, block, counter, size_of(0));
  return &add_conditional(plan, block, STEP_WHILE, size_less(size_of_atom(counter), trips))->bodies[0];
}

void close_loop(Plan *plan, Block *body, const Symbol *counter) {
  add_bind(plan, body, counter, size_plus(size_of_atom(counter), 1));
}

void add_argument(Plan *plan, Step *step, Argument argument) {
  const int size = argument.kind == ARGUMENT_TENSOR_MAP ? 128 : argument.kind == ARGUMENT_I32 ? 4 : 8;
  argument.position = (int)round_up(step->launch.argument_bytes, min_i64(size, 64));
  step->launch.argument_bytes = argument.position + size;
  vec_push(plan->arena, &step->launch.arguments, argument);
}
