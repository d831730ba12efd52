// Independent steps in lanes. The stand-in runs a graph's nodes as late first as their edges allow.
#include "unit.h"

#include <string.h>

#include "cuda/schedule/lanes.h"
#include "plans.h"
#include "runtime/device.h"
#include "runtime/executor.h"
#include "standin.h"

enum { WORDS = 64, HALF = WORDS / 2, BUFFERS = 24 };

typedef struct Copies {
  Sample sample;
  int32_t contents[2 + BUFFERS][WORDS]; // of each buffer, once the steps so far have run in order
  uint32_t random;
} Copies;

static int draw(Copies *c, int count) { return (int)((c->random = c->random * 1664525 + 1013904223) >> 16) % count; }

static void copy_words(Copies *c, Block *block, int to, int to_word, int from, int from_word, int count) {
  static const Label label = {.microseconds = 10};
  add_copy(c->sample.plan, block, (Address){to, size_of(4ll * to_word)}, (Address){from, size_of(4ll * from_word)},
           size_of(4ll * count))
      ->label = &label;
  memcpy(&c->contents[to][to_word], &c->contents[from][from_word], 4 * (size_t)count);
}

// Each buffer is made of parts of earlier ones, some of which are written over again, and gives a little to y.
static void add_random_copies(Copies *c) {
  Plan *plan = c->sample.plan;
  for (int i = 0; i < BUFFERS; ++i) {
    const int buffer = add_activation(plan, size_of(4ll * WORDS));
    for (int half = 0; half < 2; ++half) {
      Block *block = draw(c, 4) ? &plan->main : &add_conditional(plan, &plan->main, STEP_IF, c->sample.n)->bodies[0];
      copy_words(c, block, buffer, half * HALF, i && draw(c, 2) ? buffer - 1 - draw(c, (int)min_i64(i, 5)) : SAMPLE_X,
                 draw(c, HALF), HALF);
    }
    if (!draw(c, 5)) add_conditional(plan, &plan->main, STEP_IF, size_of(0));
    if (i && !draw(c, 3)) copy_words(c, &plan->main, buffer - 1, 0, SAMPLE_X, draw(c, HALF), HALF);
    if (i % 3 == 2) copy_words(c, &plan->main, SAMPLE_Y, i / 3 * 8, buffer - draw(c, 2), draw(c, HALF), 8);
  }
}

static void lanes_and_their_memory_plan_keep_the_results(Arena *arena) {
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  for (uint32_t seed = 0; seed < 50; ++seed) {
    Copies c = {sample_plan(arena, WORDS, WORDS), .random = seed};
    for (int i = 0; i < WORDS; ++i) c.contents[SAMPLE_X][i] = i + 1;
    add_random_copies(&c);
    Backend backend = {.plan = c.sample.plan, .typical = bindings_create(arena), .target = target_typical(90)};
    bindings_set(backend.typical, c.sample.symbol, WORDS);
    assert_true(lanes_assign(&backend, 1 << 20) > 0.1);

    Executor *executor = executor_create(arena, program_load(arena, c.sample.plan));
    CudaStream stream = device_stream(arena);
    const DeviceAddress x = device_alloc(arena, 4ll * WORDS), y = device_alloc(arena, 4ll * WORDS);
    executor_set_input(executor, 0, x);
    executor_set_output(executor, 0, y);
    bindings_set(executor_bindings(executor), c.sample.symbol, WORDS);
    const long edges = standin_calls("cuStreamUpdateCaptureDependencies");
    // The first run is on zeros, so that the graph's finds nothing right left over.
    device_fill(x, 0, 4ll * WORDS, stream);
    executor_enqueue(executor, stream, LAUNCH_AUTOMATIC);
    device_upload(x, c.contents[SAMPLE_X], 4ll * WORDS, stream);
    executor_enqueue(executor, stream, LAUNCH_AUTOMATIC);
    int32_t results[WORDS];
    device_download(results, y, sizeof results, stream);
    device_wait(stream);
    assert_memory_equal(results, c.contents[SAMPLE_Y], sizeof results);
    assert_true(standin_calls("cuStreamUpdateCaptureDependencies") > edges);
  }
  device_leave(&scope);
  assert_int_equal(standin_violations(), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(lanes_and_their_memory_plan_keep_the_results)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
