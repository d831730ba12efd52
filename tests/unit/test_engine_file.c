// Engine files: that plans come back as they were, and that no damage goes unnoticed or does harm.
#include "unit.h"

#include <string.h>

#include "base/table.h"
#include "plan/engine_file.h"
#include "plans.h"

static Size awkward_size(Size n, Size found) {
  const Size tiles = size_ceil_div(size_times(n, 49), size_of(128));
  return size_add(size_min(size_mul(tiles, tiles), size_max(found, n)), size_mod(n, size_plus(found, 3)));
}

static void add_labelled_launch(Sample sample, Block *block, Size found, int to, int weight) {
  Plan *plan = sample.plan;
  Label *label = arena_new(plan->arena, Label, 1);
  *label = (Label){.tactic = "tactic", .operations = sample.bytes, .microseconds = 12.5};
  vec_push(plan->arena, &label->nodes, "conv1");
  vec_push(plan->arena, &label->outputs, "int32 [n]");
  const TensorMap map = {.base = {SAMPLE_X, size_of(16)},
                         .element_bytes = 4,
                         .rank = 3,
                         .round_to_tf32 = true,
                         .swizzle_bytes = 64,
                         .extents = {size_of(16), sample.n, size_of(2)},
                         .strides = {{0}, size_of(64), sample.bytes},
                         .element_strides = {1, 2, 1},
                         .box = {16, 64},
                         .im2col = true,
                         .lower_corner = {size_of(-1)},
                         .upper_corner = {size_plus(sample.n, -3)}};
  Step *step = plan_add_step(plan, block, STEP_LAUNCH);
  step->label = label;
  step->launch = (Launch){.grid = {awkward_size(sample.n, found), size_of(2), size_of(1)},
                          .threads = 384,
                          .shared_bytes = 200000,
                          .cluster = 2,
                          .overlaps = true};
  add_argument(plan, step, (Argument){ARGUMENT_I32, .value = found});
  add_argument(
      plan, step,
      (Argument){ARGUMENT_TENSOR_MAP, .access = ACCESS_READ, .map = arena_copy(plan->arena, &map, sizeof map)});
  add_argument(plan, step, (Argument){ARGUMENT_ADDRESS, .access = ACCESS_WRITE, .address = start_of(to)});
  add_argument(plan, step, (Argument){ARGUMENT_ADDRESS, .access = ACCESS_READ, .address = start_of(weight)});
  add_argument(plan, step, (Argument){ARGUMENT_I64, .value = size_of_atom(plan->signature.run_counter)});
  add_fill(plan, block, start_of(to), size_of(8))->label = label;
}

// A plan with one of everything. `clutter` fills its pool with other sizes first, as tuning does.
static Plan *rich_plan(Arena *arena, bool clutter) {
  const Sample sample = sample_plan(arena, 8, 1000);
  Plan *plan = sample.plan;
  const Symbol *symbol = symbol_create(plan->sizes, "found", 0, INT64_MAX, true);
  const Size found = size_of_atom(symbol);
  if (clutter) {
    size_mod(sample.n, size_plus(found, 3));
    size_max(sample.n, found);
    symbol_create(plan->sizes, "phase", 0, 9, false);
  }
  plan->signature.run_counter = symbol_create(plan->sizes, "run", INT64_MIN, INT64_MAX, false);
  vec_push(arena, &plan->kernels, (Kernel){"kernel", {(const uint8_t *)"code", 4}});
  const int first = add_weight(plan, "first", 5), second = add_weight(plan, "second", 6);
  const int a = add_activation(plan, size_plus(sample.bytes, 8)), b = add_activation(plan, size_of(8));
  const int growing = plan_add_buffer(plan, BUFFER_GROWING, 0, found);
  add_conditional(plan, &plan->main, STEP_CHECK, sample.n)->message = "x is empty";
  add_copy(plan, &plan->main, start_of(b), start_of(first), size_of(5));
  Step *read = plan_add_step(plan, &plan->main, STEP_READ);
  read->from = start_of(b);
  vec_push(arena, &read->symbols, symbol);
  add_fill(plan, &plan->main, start_of(growing), found)->kind = STEP_ALLOCATE;
  const Symbol *trip = symbol_create(plan->sizes, "trip", 0, 1000, true);
  Block *body = open_loop(plan, &plan->main, trip, sample.n);
  add_labelled_launch(sample, &add_conditional(plan, body, STEP_IF, found)->bodies[1], found, a, second);
  close_loop(plan, body, trip);
  add_copy(plan, &plan->main, start_of(b), start_of(a), size_of(8));
  plan_memory(plan);
  return plan;
}

static Bytes joined(const EngineFile *file) {
  const Pieces pieces = engine_file_write(file);
  uint8_t *bytes = arena_alloc(file->arena, pieces_size(&pieces), 1);
  pieces_copy(&pieces, bytes);
  return (Bytes){bytes, pieces_size(&pieces)};
}

static Bytes serialise(Arena *arena, const Plan *plan) {
  EngineFile file = {.arena = arena};
  plan_to_sections(plan, &file);
  return joined(&file);
}

static Plan *parse(Arena *arena, Bytes bytes) {
  const EngineFile file = engine_file_read(arena, bytes, NULL, 0);
  return plan_from_sections(&file);
}

static void load(void *bytes) {
  Arena *arena = arena_open();
  parse(arena, *(Bytes *)bytes);
  arena_close(arena);
}

static void assert_same_bytes(Bytes a, Bytes b) {
  assert_int_equal(a.size, b.size);
  assert_memory_equal(a.data, b.data, a.size);
}

static const Step *the_launch(const Plan *plan) {
  return plan->main.steps.items[5]->bodies[0].steps.items[0]->bodies[1].steps.items[0];
}

static int64_t grid_at(const Plan *plan, int64_t n, int64_t found) {
  Bindings *bindings = bindings_create(plan->arena);
  bindings_set(bindings, size_as_symbol(plan->signature.inputs.items[0].shape.dims[0]), n);
  bindings_set(bindings, plan->main.steps.items[2]->symbols.items[0], found);
  return size_eval(the_launch(plan)->launch.grid[0], bindings);
}

static void assert_holds_rich_plan(Arena *arena, Bytes bytes) {
  const Plan *original = rich_plan(arena, false), *plan = parse(arena, bytes);
  for (int64_t n = 0; n <= 1000; n += 37)
    for (int64_t found = 0; found < 5000; found += 1 + found)
      assert_int_equal(grid_at(plan, n, found), grid_at(original, n, found));

  const Step *step = the_launch(plan);
  assert_true(step->launch.overlaps && step->launch.cluster == 2 && step->launch.shared_bytes == 200000);
  assert_true(step->label->microseconds == 12.5 && !step->label->configuration);
  assert_string_equal(step->label->nodes.items[0], "conv1");
  const TensorMap *map = step->launch.arguments.items[1].map;
  assert_true(map->im2col && map->round_to_tf32 && map->swizzle_bytes == 64 && map->element_strides[1] == 2);
  assert_true(size_is(map->lower_corner[0], -1) && size_is(map->strides[1], 64) && size_is(map->base.offset, 16));
  assert_ptr_equal(size_as_symbol(step->launch.arguments.items[4].value), plan->signature.run_counter);
  assert_int_equal(plan->signature.profiles.items[0]->opt[0], 8);

  const Bytes weight = plan->weights.items[1];
  assert_same_bytes(weight, (Bytes){(const uint8_t *)"second", 6});
  assert_true(weight.data > bytes.data && weight.data < bytes.data + bytes.size);
  assert_int_equal((weight.data - bytes.data) % 256, 0);
}

static void a_plan_comes_back_as_it_was(Arena *arena) {
  const Bytes bytes = serialise(arena, rich_plan(arena, false));
  assert_holds_rich_plan(arena, bytes);
  assert_same_bytes(serialise(arena, parse(arena, bytes)), bytes);
}

// The stored file is never rewritten: a change to the format needs a new version, and a file of its own.
static void version_1_still_loads(Arena *arena) {
  assert_holds_rich_plan(arena, file_map(arena, TESTS_FOLDER "/stored/plan-v1.bin"));
}

static void bytes_do_not_depend_on_the_pools_history(Arena *arena) {
  assert_same_bytes(serialise(arena, rich_plan(arena, true)), serialise(arena, rich_plan(arena, false)));
}

static void every_changed_byte_and_every_truncation_is_refused(Arena *arena) {
  Bytes bytes = serialise(arena, rich_plan(arena, false));
  for (size_t i = 0; i < bytes.size; ++i) {
    ((uint8_t *)bytes.data)[i] ^= 1 << i % 8;
    assert_fails(load, &bytes, FERRULE_INVALID_ENGINE, "engine");
    ((uint8_t *)bytes.data)[i] ^= 1 << i % 8;
    Bytes cut = {arena_copy(arena, bytes.data, i), i};
    assert_fails(load, &cut, FERRULE_INVALID_ENGINE, i < 8 ? "not a Ferrule engine" : "truncated");
  }
}

static void load_and_rewrite(void *file) {
  Arena *arena = arena_open();
  EngineFile copy = *(EngineFile *)file;
  copy.arena = arena;
  const Plan *plan = plan_from_sections(&copy);
  parse(arena, serialise(arena, plan));
  arena_close(arena);
}

static void damage_behind_the_checksum_is_refused_or_harmless(Arena *arena) {
  EngineFile file = engine_file_read(arena, serialise(arena, rich_plan(arena, false)), NULL, 0);
  const Bytes section = engine_file_find(&file, "plan");
  uint8_t *bytes = (uint8_t *)section.data;
  int refused = 0;
  for (size_t i = 0; i < section.size; ++i) {
    const uint8_t good = bytes[i], values[] = {0, 1, 2, 0x7E, 0xFF, good + 2, good - 2, good ^ 0x80};
    for (int v = 0; v < COUNT_OF(values); ++v) {
      bytes[i] = values[v];
      Error error;
      if (attempt(load_and_rewrite, &file, &error)) continue;
      assert_int_equal(error.status, FERRULE_INVALID_ENGINE);
      ++refused;
    }
    bytes[i] = good;
  }
  assert_true(refused > (int)section.size);
}

static void write_plan(void *plan) { serialise(((Plan *)plan)->arena, plan); }

static void indices_and_positions_are_validated(Arena *arena) {
  Plan *plan = rich_plan(arena, false);
  Launch *launch = &((Step *)the_launch(plan))->launch;
  const struct {
    int *field, value;
    const char *complaint;
  } faults[] = {{&launch->kernel, 1, "index of a kernel"},
                {&launch->threads, 1025, "threads"},
                {&launch->arguments.items[4].position, launch->argument_bytes, "position of an argument"},
                {&launch->arguments.items[1].position, 8, "position of an argument"},
                {&launch->arguments.items[2].address.buffer, plan->buffers.count, "index of a buffer"},
                {&launch->arguments.items[2].address.buffer, 2, "access to a weight"},
                {&plan->buffers.items[2].index, 2, "index of a weight"},
                {&plan->buffers.items[SAMPLE_X].index, -1, "index of an input"},
                {&plan->arena_order.items[0], plan->arena_order.items[1], "order of activations"}};
  for (int i = 0; i < COUNT_OF(faults); ++i) {
    const int good = *faults[i].field;
    *faults[i].field = faults[i].value;
    assert_fails(write_plan, plan, FERRULE_INVALID_ENGINE, faults[i].complaint);
    *faults[i].field = good;
  }
}

static void unknown_sections_are_skipped_unless_required(Arena *arena) {
  EngineFile file = {.arena = arena};
  engine_file_add(&file, "remark", false, (Bytes){(const uint8_t *)"hello", 5});
  engine_file_add(&file, "empty", false, (Bytes){0});
  assert_null(parse(arena, joined(&file)));
  engine_file_add(&file, "novelty", true, (Bytes){(const uint8_t *)"!", 1});
  Bytes bytes = joined(&file);
  assert_fails(load, &bytes, FERRULE_INVALID_ENGINE, "needs section 'novelty'");
  const EngineFile read = engine_file_read(arena, bytes, (const char *[]){"novelty"}, 1);
  assert_same_bytes(engine_file_find(&read, "remark"), (Bytes){(const uint8_t *)"hello", 5});
  assert_non_null(engine_file_find(&read, "empty").data);
  assert_null(engine_file_find(&read, "absent").data);
}

static void other_kinds_of_file_are_named(Arena *arena) {
  (void)arena;
#define LITERAL(text) &(Bytes){(const uint8_t *)(text), sizeof(text) - 1}
  assert_fails(load, LITERAL("ftrt\0\0\0\0"), FERRULE_INVALID_ENGINE, "TensorRT plan");
  assert_fails(load, LITERAL("\2\0\0\0{}ftrt\0\0"), FERRULE_INVALID_ENGINE, "TensorRT plan");
  assert_fails(load, LITERAL("\x08\x08\x12\x07pytorch"), FERRULE_INVALID_ENGINE, "ONNX model");
  assert_fails(load, LITERAL("version https://git-lfs.github.com/spec/v1\n"), FERRULE_INVALID_ENGINE, "Git LFS");
  assert_fails(load, LITERAL(""), FERRULE_INVALID_ENGINE, "empty");
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(a_plan_comes_back_as_it_was),
                                     UNIT_TEST(version_1_still_loads),
                                     UNIT_TEST(bytes_do_not_depend_on_the_pools_history),
                                     UNIT_TEST(every_changed_byte_and_every_truncation_is_refused),
                                     UNIT_TEST(damage_behind_the_checksum_is_refused_or_harmless),
                                     UNIT_TEST(indices_and_positions_are_validated),
                                     UNIT_TEST(unknown_sections_are_skipped_unless_required),
                                     UNIT_TEST(other_kinds_of_file_are_named)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
