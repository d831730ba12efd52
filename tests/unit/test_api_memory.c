// Each host allocation, and each driver call of the tuner, fails in turn.
// Under AddressSanitizer this also shows that nothing leaks when one does.
#include "models.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/integer.h"
#include "standin.h"

// The allocation that takes this to 0 fails.
static atomic_long countdown;

static bool is_refused(void) { return atomic_fetch_sub(&countdown, 1) == 1; }

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
int __real_posix_memalign(void **memory, size_t alignment, size_t size);

// The linker wants these visible when a sanitizer's library also names the functions.
#pragma GCC visibility push(default)
void *__wrap_malloc(size_t size) { return is_refused() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return is_refused() ? NULL : __real_calloc(count, size); }
int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
  return is_refused() ? ENOMEM : __real_posix_memalign(memory, alignment, size);
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static ferrule_status use_everything(const ferrule_model *model, const ferrule_options *options) {
  const ferrule_tensor x = {"x", FERRULE_FLOAT32, 1, &(int64_t){2}, (float[]){3, 4}}, *y = NULL;
  const ferrule_timing_options timing = {.struct_size = sizeof timing, .iterations = 1};
  ferrule_engine *built = NULL, *loaded = NULL;
  ferrule_context *context = NULL;
  void *bytes = NULL;
  size_t size = 0;
  char *reports[3] = {0};
  ferrule_status status = ferrule_build(model, options, &built);
  if (!status) status = ferrule_engine_serialize(built, &bytes, &size);
  if (!status) status = ferrule_engine_deserialize(bytes, size, options, &loaded);
  if (!status) status = ferrule_context_create(loaded, &context);
  if (!status) status = ferrule_context_run(context, &x, 1, &y);
  if (!status) assert_memory_equal(y->data, ((float[]){7, 9}), 2 * sizeof(float));
  if (!status) status = ferrule_engine_describe(loaded, &reports[0]);
  if (!status) status = ferrule_engine_verify(loaded, model, options, &reports[1]);
  if (!status) status = ferrule_context_time(context, NULL, 0, &timing, &reports[2]);
  for (int i = 0; i < COUNT_OF(reports); ++i) ferrule_free(reports[i]);
  ferrule_free(bytes);
  ferrule_context_destroy(context);
  ferrule_engine_destroy(loaded);
  ferrule_engine_destroy(built);
  return status;
}

static void fail_each_allocation(Arena *arena, const char *device) {
  const ferrule_model *model = affine_model(arena, "2");
  const ferrule_options *options =
      make_options(arena, arena_printf(arena, "device=%s cache=%s", device, make_folder(arena)));
  assert_ok(use_everything(model, options));
  const long objects = standin_live_objects();
  int failures = 0;
  for (long nth = 1, ahead = 0; ahead <= 0; ++nth) {
    countdown = nth;
    const ferrule_status status = use_everything(model, options);
    ahead = atomic_exchange(&countdown, 0);
    if (status != FERRULE_OUT_OF_MEMORY) assert_ok(status);
    failures += status != FERRULE_OK;
    assert_int_equal(standin_live_objects(), objects);
  }
  assert_true(failures > 100);
}

static void a_cpu_engine_survives_any_failed_allocation(Arena *arena) { fail_each_allocation(arena, "cpu"); }
static void a_gpu_engine_survives_any_failed_allocation(Arena *arena) { fail_each_allocation(arena, "cuda"); }

// Fails each host allocation or each driver call of a build that checks and times candidates.
static void fail_each_step_of_tuning(Arena *arena, bool in_driver) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "2,8");
  sketch_weight(s, "w", "8,8", 1);
  sketch_node(s, "MatMul", "x,w", "y", "");
  sketch_output(s, "y");
  const ferrule_model *model = sketch_model(s);
  const char *folder = make_folder(arena), *timings = arena_printf(arena, "%s/timings.txt", folder);
  const ferrule_options *options = make_options(
      arena, arena_printf(arena, "device=cuda precision=fp32 level=1 guard=off strict=true cache=%s", folder));
  const long objects = standin_live_objects();
  int failures = 0;
  for (long nth = 0, ahead = 0; ahead <= 0; ++nth) {
    ferrule_engine *engine = NULL;
    unlink(timings);
    standin_fail("cu", in_driver ? nth : 0, nth % 2 ? DRIVER_OUT_OF_MEMORY : 0);
    countdown = in_driver ? 0 : nth;
    const ferrule_status status = ferrule_build(model, options, &engine);
    ahead = max_i64(atomic_exchange(&countdown, 0), standin_fail("cu", 0, 0));
    if (!nth || ahead > 0 || (status != FERRULE_OUT_OF_MEMORY && status != FERRULE_DEVICE_ERROR)) assert_ok(status);
    failures += status != FERRULE_OK;
    ferrule_engine_destroy(engine);
    assert_int_equal(standin_live_objects(), objects);
  }
  assert_true(failures > 50);
  assert_int_equal(standin_violations(), 0);
}

static void the_tuner_survives_any_failed_allocation(Arena *arena) { fail_each_step_of_tuning(arena, false); }
static void the_tuner_survives_any_failed_driver_call(Arena *arena) { fail_each_step_of_tuning(arena, true); }

int main(void) {
  setenv("STANDIN_SKIP_REPLAYS", "1", 1);
  json_set_alloc_funcs(__wrap_malloc, free);
  const struct CMUnitTest tests[] = {
      UNIT_TEST(a_cpu_engine_survives_any_failed_allocation), UNIT_TEST(a_gpu_engine_survives_any_failed_allocation),
      UNIT_TEST(the_tuner_survives_any_failed_allocation), UNIT_TEST(the_tuner_survives_any_failed_driver_call)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
