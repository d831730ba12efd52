// The executor, on the stand-in driver.
#include "unit.h"

#include <pthread.h>
#include <string.h>

#include "cuda/codegen/nvrtc.h"
#include "plans.h"
#include "runtime/device.h"
#include "runtime/executor.h"
#include "standin.h"

#define CODE(...) #__VA_ARGS__

enum { MOST = 256, ROOM = 4 * MOST + 16 };

// clang-format off
static const char ADD[] = CODE(
  struct Arguments { const i32 *in; i32 *out; i64 addend; i32 count; };
  KERNEL(32, 1) {
    await_predecessors();
    if ((u64)args.in % 4 || (u64)args.out % 4) return;
    const int i = blockIdx.x * 32 + threadIdx.x;
    if (i < args.count) args.out[i] = args.in[i] + (i32)args.addend;
  });

// Copies one row of four elements a block, through its tensor map.
static const char FETCH[] = CODE(
  struct Arguments { TensorMap in; i32 *out; };
  KERNEL(32, 1) {
    await_predecessors();
    if (threadIdx.x) return;
    const u32 row = shared_address(dynamic_shared()), barrier = row + 128;
    barrier_init(barrier, 1), barrier_arrive_expecting(barrier, 16);
    tma_load(row, args.in, barrier, 0, blockIdx.x);
    barrier_wait(barrier, 0);
    for (int i = 0; i < 4; ++i) args.out[4 * blockIdx.x + i] = ((const i32 *)dynamic_shared())[i];
  });
// clang-format on

static Step *add_launch(Plan *plan, Block *block, const char *name, const char *code, Size blocks) {
  int kernel = 0;
  while (kernel < plan->kernels.count && strcmp(plan->kernels.items[kernel].name, name) != 0) ++kernel;
  if (kernel == plan->kernels.count) {
    const char *text = arena_printf(
        plan->arena, "#define KERNEL_NAME %s\n#include \"device.cuh\"\n#include \"hopper.cuh\"\n%s", name, code);
    vec_push(plan->arena, &plan->kernels,
             (Kernel){name, nvrtc_compile(nvrtc_load(13000), plan->arena, name, text, 90).cubin});
  }
  Step *step = plan_add_step(plan, block, STEP_LAUNCH);
  step->launch = (Launch){.kernel = kernel, .grid = {blocks, size_of(1), size_of(1)}, .threads = 32, .overlaps = true};
  return step;
}

static void add_sum(Plan *plan, Block *block, Address to, Address from, Size count, Size addend) {
  Step *step = add_launch(plan, block, "add", ADD, size_ceil_div(count, size_of(32)));
  add_argument(plan, step, (Argument){ARGUMENT_ADDRESS, .access = ACCESS_READ, .address = from});
  add_argument(plan, step, (Argument){ARGUMENT_ADDRESS, .access = ACCESS_WRITE, .address = to});
  add_argument(plan, step, (Argument){ARGUMENT_I64, .value = addend});
  add_argument(plan, step, (Argument){ARGUMENT_I32, .value = count});
}

// y = x + length, in as many launches.
static Sample chain_plan(Arena *arena, int length) {
  const Sample sample = sample_plan(arena, 64, MOST);
  for (int i = 0, from = SAMPLE_X; i < length; ++i) {
    const int to = i == length - 1 ? SAMPLE_Y : add_activation(sample.plan, sample.bytes);
    add_sum(sample.plan, &sample.plan->main, start_of(to), start_of(from), sample.n, size_of(1));
    from = to;
  }
  return sample;
}

// ---- A rig: an executor, its stream, and room for x and y ----

typedef struct Rig {
  Sample sample;
  Executor *executor;
  CudaStream stream;
  DeviceAddress x, y;
  int n, base; // x[i] is base + i
} Rig;

static void move(Rig *rig, Arena *arena, int misalignment) {
  executor_set_input(rig->executor, 0, rig->x = device_alloc(arena, ROOM) + (unsigned)misalignment);
  executor_set_output(rig->executor, 0, rig->y = device_alloc(arena, ROOM) + (unsigned)misalignment);
}

static Rig rig_of(Arena *arena, Sample sample, Program *program) {
  Rig rig = {.sample = sample, .executor = executor_create(arena, program), .stream = device_stream(arena)};
  move(&rig, arena, 0);
  return rig;
}

static Rig rig_create(Arena *arena, Sample sample) {
  plan_memory(sample.plan);
  return rig_of(arena, sample, program_load(arena, sample.plan));
}

static void feed(Rig *rig, int n) {
  int32_t values[MOST];
  rig->n = n;
  rig->base += 1000;
  for (int i = 0; i < n; ++i) values[i] = rig->base + i;
  device_upload(rig->x, values, 4 * (size_t)n, rig->stream);
  bindings_set(executor_bindings(rig->executor), rig->sample.symbol, n);
}

static void enqueue(void *rig) { executor_enqueue(((Rig *)rig)->executor, ((Rig *)rig)->stream, LAUNCH_AUTOMATIC); }

// These fail with fail(), not through cmocka, so that any thread may use them.
static void expect_sum(const Rig *rig, DeviceAddress address, int count, int addend) {
  int32_t values[MOST];
  device_download(values, address, 4 * (size_t)count, rig->stream);
  device_wait(rig->stream);
  for (int i = 0; i < count; ++i)
    if (values[i] != rig->base + i + addend)
      fail(FERRULE_CHECK_FAILED, "y[%d] is %d, not %d", i, values[i], rig->base + i + addend);
}

static void run(Rig *rig, int n, int addend) {
  feed(rig, n);
  enqueue(rig);
  expect_sum(rig, rig->y, n, addend);
}

#define assert_calls(function, expected, ...)                                                                          \
  do {                                                                                                                 \
    const long before_ = standin_calls(function);                                                                      \
    __VA_ARGS__;                                                                                                       \
    assert_int_equal(standin_calls(function) - before_, expected);                                                     \
  } while (0)

// ---- Graphs and addresses ----

static void a_repeated_shape_runs_from_a_graph(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 5));
  assert_calls("cuGraph", 0, run(&rig, 100, 5); run(&rig, 7, 5));
  assert_calls("cuGraphInstantiate", 2, run(&rig, 100, 5); run(&rig, 7, 5));
  feed(&rig, 100);
  assert_calls("cu", 2, enqueue(&rig)); // cuStreamIsCapturing and cuGraphLaunch
  expect_sum(&rig, rig.y, 100, 5);
  assert_calls("cuGraph", 0, executor_enqueue(rig.executor, rig.stream, LAUNCH_DIRECTLY));
  // A larger arena moves the activations under both graphs.
  assert_calls("cuGraphInstantiate", 0, run(&rig, MOST, 5); run(&rig, 100, 5); run(&rig, 7, 5));
}

static void a_new_address_patches_only_its_nodes(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 6));
  for (int i = 0; i < 2; ++i) run(&rig, 50, 6);
  move(&rig, arena, 0);
  assert_calls("cuGraphExecKernelNodeSetParams", 2, run(&rig, 50, 6));
  move(&rig, arena, 0);
  executor_enqueue(rig.executor, rig.stream, LAUNCH_DIRECTLY);
  assert_calls("cuLaunchKernel", 0, run(&rig, 50, 6));
}

static void copies_fills_and_tensor_maps_follow_their_addresses(Arena *arena) {
  const Sample sample = sample_plan(arena, 64, MOST);
  Plan *plan = sample.plan;
  const Size rows = size_div(sample.n, size_of(4));
  const int fetched = add_activation(plan, sample.bytes);
  const TensorMap map = {.base = start_of(SAMPLE_X),
                         .element_bytes = 4,
                         .rank = 2,
                         .extents = {size_of(4), rows},
                         .strides = {{0}, size_of(16)},
                         .box = {4, 1}};
  Step *step = add_launch(plan, &plan->main, "fetch", FETCH, rows);
  step->launch.shared_bytes = 100000;
  step->launch.cluster = 2;
  add_argument(plan, step, (Argument){ARGUMENT_TENSOR_MAP, .access = ACCESS_READ, .map = &map});
  add_argument(plan, step, (Argument){ARGUMENT_ADDRESS, .access = ACCESS_WRITE, .address = start_of(fetched)});
  add_copy(plan, &plan->main, start_of(SAMPLE_Y), start_of(fetched), sample.bytes);
  add_fill(plan, &plan->main, (Address){SAMPLE_Y, size_plus(sample.bytes, -4)}, size_of(4));
  Rig rig = rig_create(arena, sample);
  const long graphs = standin_calls("cuGraphInstantiate");
  for (int i = 0; i < 4; ++i) {
    move(&rig, arena, 0);
    feed(&rig, 16);
    enqueue(&rig);
    expect_sum(&rig, rig.y, 15, 0);
    expect_sum(&rig, rig.y + 60, 1, -rig.base);
  }
  assert_int_equal(standin_calls("cuGraphInstantiate") - graphs, 1);
}

static void a_patch_that_is_refused_costs_a_new_graph(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 3));
  for (int i = 0; i < 2; ++i) run(&rig, 9, 3);
  move(&rig, arena, 0);
  standin_fail("cuGraphExecKernelNodeSetParams", 2, 1);
  assert_calls("cuGraphInstantiate", 1, run(&rig, 9, 3));
}

static void misaligned_addresses_are_staged(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 2));
  for (int i = 0; i < 8; ++i) {
    move(&rig, arena, i % 3 * 5);
    assert_calls("cuMemcpyDtoD", i % 3 ? 2 : 0, run(&rig, 33 + i / 4, 2));
  }
}

static void only_empty_tensors_need_no_address(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 2));
  run(&rig, 3, 2);
  executor_set_output(rig.executor, 0, 0);
  assert_calls("cuLaunchKernel", 0, run(&rig, 0, 2));
  for (int n = 3; n < 5; ++n) {
    feed(&rig, n);
    assert_calls("cuLaunchKernel", 0,
                 assert_fails(enqueue, &rig, FERRULE_INVALID_ARGUMENT, "output 'y' has no address"));
  }
}

static void the_cache_of_graphs_is_bounded(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 2));
  long objects[2];
  for (int n = 1; n <= 200; ++n) {
    for (int i = 0; i < 6; ++i) run(&rig, n, 2);
    objects[n > 100] = standin_live_objects();
  }
  assert_int_equal(objects[1], objects[0]);
}

static void past_the_cache_a_shape_gets_its_graph_on_the_fifth_run(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 3));
  for (int n = 100; n > 20; --n) assert_calls("cuLaunchKernel", 3, run(&rig, n, 3));
  assert_calls("cuGraph", 0, for (int i = 0; i < 4; ++i) run(&rig, 7, 3));
  assert_calls("cuGraphInstantiate", 1, run(&rig, 7, 3));
}

static void the_callers_memory_is_used_and_checked(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 3));
  for (int i = 0; i < 2; ++i) run(&rig, 64, 3);
  const DeviceAddress memory = device_alloc(arena, 512);
  const long objects = standin_live_objects();
  executor_set_memory(rig.executor, memory, 512);
  assert_calls("cuMemAlloc", 0, run(&rig, 64, 3));
  assert_int_equal(standin_live_objects(), objects - 1);
  feed(&rig, 65);
  assert_fails(enqueue, &rig, FERRULE_INVALID_ARGUMENT, "need 1024 bytes of activation memory, but 512 were given");
  executor_set_memory(rig.executor, 0, 0);
  run(&rig, 65, 3);
}

// ---- Control ----

static void the_run_counter_reaches_a_graph(Arena *arena) {
  const Sample sample = sample_plan(arena, 64, MOST);
  Plan *plan = sample.plan;
  const Symbol *counter = plan->signature.run_counter = symbol_create(plan->sizes, "run", 0, INT64_MAX, false);
  add_sum(plan, &plan->main, start_of(SAMPLE_Y), start_of(SAMPLE_X), sample.n, size_times(size_of_atom(counter), 3));
  Rig rig = rig_create(arena, sample);
  assert_calls(
      "cuGraphLaunch", 4, for (int i = 0; i < 5; ++i) {
        bindings_set(executor_bindings(rig.executor), counter, i);
        run(&rig, 10, 3 * i);
      });
}

static void a_counted_loop_is_unrolled_into_the_graph(Arena *arena) {
  const Sample sample = sample_plan(arena, 64, MOST);
  Plan *plan = sample.plan;
  const Symbol *trip = symbol_create(plan->sizes, "trip", 0, MOST, true);
  const int32_t unit = 0;
  const int zero = add_weight(plan, &unit, sizeof unit);
  add_conditional(plan, &plan->main, STEP_CHECK, size_less(sample.n, size_of(50)))->message = "x is too long";
  add_copy(plan, &plan->main, start_of(SAMPLE_Y), start_of(SAMPLE_X), sample.bytes);
  Block *body = open_loop(plan, &plan->main, trip, sample.n);
  Step *odd = add_conditional(plan, body, STEP_IF, size_mod(size_of_atom(trip), size_of(2)));
  add_sum(plan, &odd->bodies[0], start_of(SAMPLE_Y), start_of(SAMPLE_Y), sample.n, size_of_atom(trip));
  add_sum(plan, &odd->bodies[1], start_of(add_activation(plan, size_of(4))), start_of(zero), size_of(1), size_of(0));
  close_loop(plan, body, trip);
  Rig rig = rig_create(arena, sample);
  assert_calls(
      "cuGraphLaunch", 4, for (int i = 0; i < 6; ++i) {
        run(&rig, i % 2 ? 6 : 4, i % 2 ? 1 + 3 + 5 : 1 + 3);
        assert_int_equal(size_eval(size_of_atom(trip), executor_bindings(rig.executor)), rig.n);
      });
  feed(&rig, 50);
  assert_fails(enqueue, &rig, FERRULE_INVALID_ARGUMENT, "x is too long");
}

static void add_allocation(Plan *plan, Block *block, int buffer, Size bytes, Size kept) {
  add_fill(plan, block, (Address){buffer, kept}, bytes)->kind = STEP_ALLOCATE;
}

// Reads k = n - 1 back from the device, and gathers y = x[:k] + 1 an element at a time, in a growing buffer or in y.
static Sample steered_plan(Arena *arena, bool in_place) {
  const Sample sample = sample_plan(arena, 64, MOST);
  Plan *plan = sample.plan;
  const Symbol *found = symbol_create(plan->sizes, "found", 0, MOST, true);
  const Symbol *trip = symbol_create(plan->sizes, "trip", 0, MOST, true);
  const Size bytes = size_times(size_of_atom(found), 4), done = size_times(size_of_atom(trip), 4);
  plan->buffers.items[SAMPLE_Y].bytes = bytes;
  const int count = add_activation(plan, size_of(8)), zeros = plan_add_buffer(plan, BUFFER_COUNTERS, 0, size_of(8));
  const int gathered = in_place ? SAMPLE_Y : plan_add_buffer(plan, BUFFER_GROWING, 0, bytes);
  add_fill(plan, &plan->main, start_of(count), size_of(8));
  add_sum(plan, &plan->main, start_of(count), start_of(zeros), size_of(1), size_plus(sample.n, -1));
  Step *read = plan_add_step(plan, &plan->main, STEP_READ);
  read->from = start_of(count);
  vec_push(arena, &read->symbols, found);
  Block *body = open_loop(plan, &plan->main, trip, size_of_atom(found));
  add_allocation(plan, body, gathered, size_plus(done, 4), done);
  add_sum(plan, body, (Address){gathered, done}, (Address){SAMPLE_X, done}, size_of(1), size_of(1));
  close_loop(plan, body, trip);
  add_allocation(plan, &plan->main, SAMPLE_Y, bytes, in_place ? bytes : size_of(0));
  if (!in_place) add_copy(plan, &plan->main, start_of(SAMPLE_Y), start_of(gathered), bytes);
  return sample;
}

// Frees what it gave before, as an allocator may.
static uint64_t reallocate(void *block, int output, size_t bytes) {
  ensure(output == 0);
  device_block_clear(block);
  device_block_reserve(block, bytes, 0, NULL);
  return ((DeviceBlock *)block)->address;
}

static uint64_t refuse(void *user, int output, size_t bytes) {
  (void)user, (void)output, (void)bytes;
  return 0;
}

static void data_steers_loops_and_sizes(Arena *arena) {
  for (int in_place = 0; in_place < 2; ++in_place) {
    Rig rig = rig_create(arena, steered_plan(arena, in_place));
    for (int misalignment = 0; misalignment <= 4; misalignment += 4) {
      move(&rig, arena, misalignment);
      feed(&rig, 200);
      assert_calls("cuGraph", 0, enqueue(&rig));
      expect_sum(&rig, rig.y, 199, 1);
    }
    executor_set_output(rig.executor, 0, 0);
    assert_fails(enqueue, &rig, FERRULE_INVALID_ARGUMENT, "output 'y' has no address, and there is no allocator");
    executor_set_allocator(rig.executor, refuse, NULL);
    assert_fails(enqueue, &rig, FERRULE_OUT_OF_MEMORY, "no memory for output 'y'");
    DeviceBlock *block = device_block(arena);
    executor_set_allocator(rig.executor, reallocate, block);
    for (int n = 1; n < MOST; n *= 3) {
      feed(&rig, n);
      enqueue(&rig);
      assert_int_equal(block->bytes, 4 * (n - 1));
      expect_sum(&rig, block->address, n - 1, 1);
    }
  }
}

static void a_copy_past_its_buffer_is_refused(Arena *arena) {
  const Sample sample = sample_plan(arena, 64, MOST);
  add_copy(sample.plan, &sample.plan->main, (Address){SAMPLE_Y, size_of(4)}, start_of(SAMPLE_X), sample.bytes);
  Rig rig = rig_create(arena, sample);
  feed(&rig, 3);
  assert_fails(enqueue, &rig, FERRULE_INVALID_ENGINE, "12 bytes at offset 4 of a buffer of 12");
}

static void count_step(void *count, const Step *step, StepTimes times) {
  *(int *)count += step->kind == STEP_LAUNCH && times.within > 0 && times.alone > 0;
}

static void profiling_reports_each_launch(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 4));
  int count = 0;
  feed(&rig, 5);
  executor_profile(rig.executor, rig.stream, count_step, &count);
  assert_int_equal(count, 4);
  expect_sum(&rig, rig.y, 5, 4);
}

// ---- The caller's capture ----

static void enqueue_on(void *rig, CudaStream stream) {
  executor_enqueue(((Rig *)rig)->executor, stream, LAUNCH_AUTOMATIC);
}

static void capture(void *rig) {
  Arena *arena = arena_open();
  device_capture(arena, ((Rig *)rig)->stream, enqueue_on, rig);
  arena_close(arena);
}

static void the_callers_graph_outlasts_a_larger_shape(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 3));
  feed(&rig, 10);
  assert_fails(capture, &rig, FERRULE_INVALID_ARGUMENT, "run these shapes once before capturing");
  run(&rig, 10, 3);
  CudaGraphExec graph;
  assert_calls("cuMem", 0, graph = device_capture(arena, rig.stream, enqueue_on, &rig));
  run(&rig, MOST, 3);
  feed(&rig, 10);
  DRIVER_CALL(GraphLaunch, graph, rig.stream);
  expect_sum(&rig, rig.y, 10, 3);
}

static void a_plan_that_reads_back_cannot_be_captured(Arena *arena) {
  Rig rig = rig_create(arena, steered_plan(arena, false));
  feed(&rig, 10);
  enqueue(&rig);
  assert_fails(capture, &rig, FERRULE_INVALID_ARGUMENT, "waits for data");
  assert_false(device_is_capturing(rig.stream));
}

// ---- Faults, contexts and threads ----

static void load(void *plan) { program_load(((Plan *)plan)->arena, plan); }

static void another_architecture_is_refused(Arena *arena) {
  Plan *plan = sample_plan(arena, 1, 1).plan;
  plan->arch = 80;
  assert_fails(load, plan, FERRULE_INVALID_ENGINE, "built for sm_80, but GPU 0");
}

static void running_out_of_memory_is_recoverable(Arena *arena) {
  Rig rig = rig_create(arena, chain_plan(arena, 3));
  feed(&rig, 10);
  standin_fail("cuMemAlloc", 1, DRIVER_OUT_OF_MEMORY);
  assert_fails(enqueue, &rig, FERRULE_OUT_OF_MEMORY, "out of device memory");
  run(&rig, 10, 3);
  standin_fail("cuMemAlloc", 1, DRIVER_OUT_OF_MEMORY); // only the room to spare is refused
  run(&rig, MOST, 3);
}

typedef struct Life {
  Arena *arena;
  Sample chain, steered;
  Rig rigs[2];
} Life;

static void live(void *argument) {
  Life *life = argument;
  Rig *chain = &life->rigs[0], *steered = &life->rigs[1];
  if (!chain->executor) *chain = rig_of(life->arena, life->chain, program_load(life->arena, life->chain.plan));
  if (!steered->executor) *steered = rig_of(life->arena, life->steered, program_load(life->arena, life->steered.plan));
  for (int i = 0; i < 5; ++i) {
    move(chain, life->arena, i == 3 ? 4 : 0);
    run(chain, i == 2 ? 200 : 10, 3);
  }
  feed(steered, 3);
  enqueue(steered);
  expect_sum(steered, steered->y, 2, 1);
}

static void any_failed_call_leaves_a_working_executor_and_no_leak(Arena *arena) {
  const Sample chain = chain_plan(arena, 3), steered = steered_plan(arena, false);
  plan_memory(chain.plan);
  plan_memory(steered.plan);
  const long objects = standin_live_objects();
  int errors = 0;
  for (long nth = 1, ahead = 0; !ahead; ++nth) {
    Life life = {.arena = arena_open(), .chain = chain, .steered = steered};
    standin_fail("cu", nth, 999);
    Error error;
    if (!attempt(live, &life, &error)) {
      assert_int_equal(error.status, FERRULE_DEVICE_ERROR);
      ++errors;
    }
    ahead = standin_fail("cu", 0, 0);
    live(&life);
    arena_close(life.arena);
    assert_int_equal(standin_live_objects(), objects);
  }
  assert_true(errors > 100);
}

static void resources_are_released_under_their_own_context(Arena *arena) {
  (void)arena;
  CudaContext usual, own, current;
  DRIVER_CALL(CtxGetCurrent, &usual);
  const long objects = standin_live_objects();
  assert_int_equal(cuCtxCreate_v2(&own, 0, 0), 0);
  assert_ptr_equal(device_context(DEFAULT_DEVICE), own);
  Arena *owner = arena_open();
  Rig rig = rig_create(owner, chain_plan(owner, 2));
  for (int i = 0; i < 2; ++i) run(&rig, 4, 2);
  DRIVER_CALL(CtxPopCurrent, &current);
  arena_close(owner);
  DRIVER_CALL(CtxGetCurrent, &current);
  assert_ptr_equal(current, usual);
  assert_int_equal(standin_live_objects(), objects + 1);
  cuCtxDestroy_v2(own);
}

typedef struct Worker {
  pthread_t thread;
  Sample sample;
  Program *program;
  int number;
  Error error;
} Worker;

static void work(void *argument) {
  const Worker *worker = argument;
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  Arena *arena = arena_open();
  Rig rig = rig_of(arena, worker->sample, worker->program);
  for (int i = 0; i < 40; ++i) run(&rig, 1 + (i + worker->number) % 5 * 50, 3);
  arena_close(arena);
  device_leave(&scope);
  CudaContext current;
  DRIVER_CALL(CtxGetCurrent, &current);
  ensure(!current);
}

static void *start_work(void *worker) {
  attempt(work, worker, &((Worker *)worker)->error);
  return NULL;
}

static void threads_share_a_program(Arena *arena) {
  const Sample sample = chain_plan(arena, 3);
  plan_memory(sample.plan);
  Program *program = program_load(arena, sample.plan);
  Worker workers[4];
  for (int i = 0; i < COUNT_OF(workers); ++i) {
    workers[i] = (Worker){.sample = sample, .program = program, .number = i};
    assert_int_equal(pthread_create(&workers[i].thread, NULL, start_work, &workers[i]), 0);
  }
  for (int i = 0; i < COUNT_OF(workers); ++i) pthread_join(workers[i].thread, NULL);
  for (int i = 0; i < COUNT_OF(workers); ++i) assert_string_equal(workers[i].error.message, "");
}

static void nothing_leaked_and_no_rule_was_broken(Arena *arena) {
  (void)arena;
  assert_int_equal(standin_live_objects(), 0);
  assert_int_equal(standin_violations(), 0);
}

static void make_context_current(void *unused) {
  (void)unused;
  DRIVER_CALL(CtxPushCurrent, device_context(0));
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(a_repeated_shape_runs_from_a_graph),
                                     UNIT_TEST(a_new_address_patches_only_its_nodes),
                                     UNIT_TEST(copies_fills_and_tensor_maps_follow_their_addresses),
                                     UNIT_TEST(a_patch_that_is_refused_costs_a_new_graph),
                                     UNIT_TEST(misaligned_addresses_are_staged),
                                     UNIT_TEST(only_empty_tensors_need_no_address),
                                     UNIT_TEST(the_cache_of_graphs_is_bounded),
                                     UNIT_TEST(past_the_cache_a_shape_gets_its_graph_on_the_fifth_run),
                                     UNIT_TEST(the_callers_memory_is_used_and_checked),
                                     UNIT_TEST(the_run_counter_reaches_a_graph),
                                     UNIT_TEST(a_counted_loop_is_unrolled_into_the_graph),
                                     UNIT_TEST(data_steers_loops_and_sizes),
                                     UNIT_TEST(a_copy_past_its_buffer_is_refused),
                                     UNIT_TEST(profiling_reports_each_launch),
                                     UNIT_TEST(the_callers_graph_outlasts_a_larger_shape),
                                     UNIT_TEST(a_plan_that_reads_back_cannot_be_captured),
                                     UNIT_TEST(another_architecture_is_refused),
                                     UNIT_TEST(running_out_of_memory_is_recoverable),
                                     UNIT_TEST(any_failed_call_leaves_a_working_executor_and_no_leak),
                                     UNIT_TEST(resources_are_released_under_their_own_context),
                                     UNIT_TEST(threads_share_a_program),
                                     UNIT_TEST(nothing_leaked_and_no_rule_was_broken)};
  Error error;
  if (attempt(make_context_current, NULL, &error)) return cmocka_run_group_tests(tests, NULL, NULL);
  print_error("%s\n", error.message);
  return 1;
}
