// The memory plan: that nothing is overwritten while it is needed, at any shape, and that memory is shared.
#include "unit.h"

#include "plan/lifetime.h"
#include "plans.h"

typedef struct PlannedArena {
  Bindings *bindings;
  int64_t *offsets, total;
} PlannedArena;

static PlannedArena layout_at(Sample sample, int64_t n) {
  Arena *arena = sample.plan->arena;
  PlannedArena layout = {bindings_create(arena), arena_new(arena, int64_t, sample.plan->buffers.count), 0};
  bindings_set(layout.bindings, sample.symbol, n);
  layout.total = plan_arena_layout(sample.plan, layout.bindings, layout.offsets);
  return layout;
}

static void use(Plan *plan, Block *block, int to, int from) {
  add_copy(plan, block, start_of(to), start_of(from), size_of(1));
}

// ---- Random plans, run by brute force ----

typedef struct Maker {
  Sample sample;
  uint64_t random;
  Vec(int) written; // the buffers that are certain to hold something here
} Maker;

static int pick(Maker *maker, int count) { return (int)(random_next(&maker->random) % (uint64_t)count); }

static int new_activation(Maker *maker) {
  const Size n = maker->sample.n;
  const Size sizes[] = {size_of(300), size_times(n, 100), size_mul(n, size_times(n, 10)),
                        size_sub(size_of(700), size_times(n, 10))};
  const Size size = sizes[pick(maker, 4)];
  return add_activation(maker->sample.plan, size_times(size, 1 + pick(maker, 4)));
}

static void make_block(Maker *maker, Block *block, int depth) {
  Plan *plan = maker->sample.plan;
  const int visible = maker->written.count;
  for (int steps = 1 + pick(maker, depth ? 5 : 30); steps; --steps) {
    const int kind = depth < 3 ? pick(maker, 12) : 11;
    const int recent = maker->written.count - 1 -
                       pick(maker, pick(maker, 3) ? (int)min_i64(3, maker->written.count) : maker->written.count);
    const int from = maker->written.items[recent], to = kind == 3 && from != SAMPLE_X ? from : new_activation(maker);
    if (kind == 0) {
      const Symbol *trip = symbol_create(plan->sizes, "trip", 0, 3, true);
      Block *body = open_loop(plan, block, trip, size_of(3));
      make_block(maker, body, depth + 1);
      // Written on the first trip alone, and read on all of them.
      use(plan, &add_conditional(plan, body, STEP_IF, size_of_atom(trip))->bodies[1], to, from);
      use(plan, body, SAMPLE_Y, to);
      make_block(maker, body, depth + 1);
      close_loop(plan, body, trip);
      if (pick(maker, 2)) continue;
    } else if (kind <= 2) {
      Step *branch = add_conditional(plan, block, STEP_IF, size_less(maker->sample.n, size_of(pick(maker, 64))));
      for (int side = 0; side < 2; ++side) {
        make_block(maker, &branch->bodies[side], depth + 1);
        use(plan, &branch->bodies[side], to, from);
      }
    } else {
      use(plan, block, to, from);
    }
    vec_push(plan->arena, &maker->written, to);
  }
  maker->written.count = visible;
}

typedef struct Simulation {
  const Plan *plan;
  PlannedArena layout;
  int *owners; // of each 256 bytes of the arena
} Simulation;

static void touch(const Simulation *simulation, int buffer, bool write) {
  if (simulation->plan->buffers.items[buffer].kind != BUFFER_ACTIVATION) return;
  const int64_t start = simulation->layout.offsets[buffer];
  const int64_t end = start + size_eval(simulation->plan->buffers.items[buffer].bytes, simulation->layout.bindings);
  assert_true(start % 256 == 0 && end <= simulation->layout.total);
  for (int64_t at = start; at < end; at += 256) {
    if (write) simulation->owners[at / 256] = buffer;
    assert_int_equal(simulation->owners[at / 256], buffer);
  }
}

static void simulate(const Simulation *simulation, const Block *block) {
  Bindings *bindings = simulation->layout.bindings;
  vec_each (item, &block->steps) {
    const Step *step = *item;
    if (step->kind == STEP_BIND)
      bindings_set(bindings, step->symbols.items[0], size_eval(step->values.items[0], bindings));
    if (step->kind == STEP_IF) simulate(simulation, &step->bodies[!size_eval(step->size, bindings)]);
    while (step->kind == STEP_WHILE && size_eval(step->size, bindings)) simulate(simulation, &step->bodies[0]);
    if (step->kind != STEP_COPY) continue;
    touch(simulation, step->to.buffer, true);
    touch(simulation, step->from.buffer, false);
  }
}

static void assert_safe(Sample sample, int64_t n) {
  Simulation simulation = {sample.plan, layout_at(sample, n), NULL};
  simulation.owners = arena_new(sample.plan->arena, int, simulation.layout.total / 256);
  simulate(&simulation, &sample.plan->main);
}

static void random_plans_never_lose_a_value(Arena *unused) {
  (void)unused;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    Arena *arena = arena_open();
    Maker maker = {.sample = sample_plan(arena, (int64_t)seed % 64, 64), .random = seed};
    vec_push(arena, &maker.written, SAMPLE_X);
    make_block(&maker, &maker.sample.plan->main, 0);
    plan_memory(maker.sample.plan);
    for (int64_t n = 0; n <= 64; n += 1 + n / 2) assert_safe(maker.sample, n);
    arena_close(arena);
  }
}

// ---- Particular plans ----

static void residual_blocks_take_no_more_than_their_peak(Arena *arena) {
  const Sample sample = sample_plan(arena, 32, 1024);
  Plan *plan = sample.plan;
  int x = SAMPLE_X;
  for (int block = 0; block < 16; ++block) {
    const Size narrow = size_times(sample.n, 4096 >> block / 4);
    const int a = add_activation(plan, narrow), b = add_activation(plan, narrow);
    const int y = add_activation(plan, size_times(narrow, 4));
    use(plan, &plan->main, a, x);
    use(plan, &plan->main, b, a);
    Step *sum = plan_add_step(plan, &plan->main, STEP_IF);
    sum->size = size_of(1);
    use(plan, &sum->bodies[0], y, x);
    use(plan, &sum->bodies[0], y, b);
    x = y;
  }
  plan_memory(plan);
  for (int64_t n = 1; n <= 1024; n *= 32) assert_int_equal(layout_at(sample, n).total, n * 4096 * (4 + 1 + 4));
}

static void a_branch_for_other_shapes_takes_no_room(Arena *arena) {
  const Sample sample = sample_plan(arena, 32, 1024);
  Plan *plan = sample.plan;
  const int result = add_activation(plan, size_times(sample.n, 256));
  Step *branch = add_conditional(plan, &plan->main, STEP_IF, size_less(sample.n, size_of(2)));
  int last = SAMPLE_X;
  for (int i = 0; i < 10; ++i) {
    const int scratch = add_activation(plan, size_times(sample.n, 1 << 20));
    use(plan, &branch->bodies[0], scratch, last);
    last = scratch;
  }
  use(plan, &branch->bodies[0], result, last);
  use(plan, &branch->bodies[1], result, SAMPLE_X);
  use(plan, &plan->main, SAMPLE_Y, result);
  plan_memory(plan);
  assert_int_equal(layout_at(sample, 1024).total, 1024 * 256);
  assert_in_range(layout_at(sample, 1).total, 2 << 20, (2 << 20) + 256);
  assert_safe(sample, 1);
}

static void loops_keep_what_crosses_their_edges(Arena *arena) {
  const Sample sample = sample_plan(arena, 1, 4);
  Plan *plan = sample.plan;
  const Symbol *trip = symbol_create(plan->sizes, "trip", 0, 4, true);
  const int in = add_activation(plan, size_of(1)), local = add_activation(plan, size_of(1));
  const int out = add_activation(plan, size_of(1)), carried = add_activation(plan, size_of(1));
  use(plan, &plan->main, in, SAMPLE_X);                       // step 1
  Block *body = open_loop(plan, &plan->main, trip, sample.n); // 2 and 3
  use(plan, body, local, in);                                 // 4
  use(plan, body, out, carried);                              // 5
  use(plan, body, carried, local);                            // 6
  close_loop(plan, body, trip);                               // 7
  use(plan, &plan->main, SAMPLE_Y, out);                      // 8
  const Lifetime expected[] = {{1, 7}, {4, 6}, {3, 8}, {3, 7}};
  assert_memory_equal(plan_lifetimes(arena, plan) + in, expected, sizeof expected);
}

// Every other value stays live to the end, so most windows of the packer start with more than they can hold.
static void a_long_plan_has_few_links(Arena *arena) {
  enum { PAIRS = 33000 };
  const Sample sample = sample_plan(arena, 1, 4);
  Plan *plan = sample.plan;
  for (int i = 0; i < PAIRS; ++i) {
    const int passing = add_activation(plan, size_times(sample.n, 256)), kept = add_activation(plan, size_of(256));
    use(plan, &plan->main, passing, SAMPLE_X);
    use(plan, &plan->main, kept, passing);
  }
  for (int i = 0; i < PAIRS; ++i) use(plan, &plan->main, SAMPLE_Y, 3 + 2 * i);
  plan_memory(plan);
  int links = 0;
  vec_each (buffer, &plan->buffers) links += buffer->above.count;
  assert_in_range(links, PAIRS, 4 * PAIRS);
  assert_in_range(layout_at(sample, 1).total, 256 * PAIRS, 260 * PAIRS);
  assert_safe(sample, 1);
  assert_safe(sample, 4);
}

static void unused_kernels_and_weights_are_dropped(Arena *arena) {
  Plan *plan = sample_plan(arena, 1, 4).plan;
  add_weight(plan, "a", 1);
  const int b = add_weight(plan, "b", 1), c = add_weight(plan, "c", 1);
  vec_push(arena, &plan->kernels, (Kernel){.name = "unused"});
  vec_push(arena, &plan->kernels, (Kernel){.name = "used"});
  use(plan, &plan->main, SAMPLE_Y, c);
  use(plan, &plan->main, SAMPLE_Y, b);
  Step *launch = plan_add_step(plan, &plan->main, STEP_LAUNCH);
  launch->launch.kernel = 1;
  vec_push(arena, &plan->main.steps, launch);
  for (int round = 0; round < 2; ++round) {
    plan_memory(plan);
    assert_int_equal(plan->kernels.count, 1);
    assert_string_equal(plan->kernels.items[launch->launch.kernel].name, "used");
    assert_int_equal(plan->weights.count, 2);
    assert_int_equal(plan->weights.items[plan->buffers.items[b].index].data[0], 'b');
    assert_int_equal(plan->weights.items[plan->buffers.items[c].index].data[0], 'c');
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(random_plans_never_lose_a_value),
                                     UNIT_TEST(residual_blocks_take_no_more_than_their_peak),
                                     UNIT_TEST(a_branch_for_other_shapes_takes_no_room),
                                     UNIT_TEST(loops_keep_what_crosses_their_edges),
                                     UNIT_TEST(a_long_plan_has_few_links),
                                     UNIT_TEST(unused_kernels_and_weights_are_dropped)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
