// The self-test: that it reaches every tactic, and that it notices a fault which is planted in one at link time.
#include "models.h"

#include <stdlib.h>
#include <string.h>

#include "cuda/tactic.h"
#include "standin.h"

// While `reached` is set, compilations stop before the tuner, and note there the tactics that it would check.
static Table *reached;
// While it is set, that tactic zeroes the start of its results.
static const char *faulty_tactic;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names
void __real_tune_groups(Backend *backend, CudaOutcome *outcome);
Block *__real_emit_recurrent(Backend *backend, Block *block, Node *loop, const Placement *in, const Placement *out);
Group *__real_tactics_claim(Backend *backend, Node *anchor, Group *const *owners);

void __wrap_tune_groups(Backend *backend, CudaOutcome *outcome) {
  if (!reached) {
    __real_tune_groups(backend, outcome);
    return;
  }
  vec_each (pending, &backend->pending) table_put_string(reached, pending->group->tactic->name, reached);
  vec_each (offer, &backend->offers) {
    Candidates candidates = {0};
    if ((*offer)->tactic->configure) (*offer)->tactic->configure(backend, *offer, backend->typical, &candidates);
    if (candidates.list.count || !(*offer)->tactic->configure)
      table_put_string(reached, (*offer)->tactic->name, reached);
  }
  if (backend->norm_folds.count) table_put_string(reached, "hopper_folded_norm", reached);
  fail(FERRULE_UNSUPPORTED, "stopped");
}

// A loop's tactic is not the tuner's.
Block *__wrap_emit_recurrent(Backend *backend, Block *block, Node *loop, const Placement *in, const Placement *out) {
  Block *rest = __real_emit_recurrent(backend, block, loop, in, out);
  if (reached && rest != block) table_put_string(reached, "recurrent", reached);
  return rest;
}

typedef struct Spoiled {
  Tactic tactic;
  const Tactic *original;
} Spoiled;

static void emit_and_spoil(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  ((const Spoiled *)group->tactic)->original->emit(backend, block, group, configuration);
  Step *step = plan_add_step(backend->plan, block, STEP_FILL);
  step->to = (Address){group->outputs.items[0].at.buffer, size_of(0)};
  step->size = size_of(64);
}

Group *__wrap_tactics_claim(Backend *backend, Node *anchor, Group *const *owners) {
  Group *group = __real_tactics_claim(backend, anchor, owners);
  if (!group || !faulty_tactic || strcmp(faulty_tactic, group->tactic->name) != 0) return group;
  Spoiled *spoiled = arena_copy(backend->arena, &(Spoiled){*group->tactic, group->tactic}, sizeof *spoiled);
  spoiled->tactic.emit = emit_and_spoil;
  group->tactic = &spoiled->tactic;
  return group;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void restore(void *unused) {
  (void)unused;
  reached = NULL;
  faulty_tactic = NULL;
}

static void every_tactic_has_a_layer(Arena *arena) {
  arena_defer(arena, restore, NULL);
  reached = arena_copy(arena, &(Table){.arena = arena}, sizeof(Table));
  char *text = NULL;
  const char *parts = "convolutions,transformer,decoder,recurrent,int8,quantised,fp8,bf16,tf32,fp32";
  assert_refused(ferrule_selftest(NULL, parts, &text), FERRULE_CHECK_FAILED, "stopped");
  const json_t *failures = report_at(parse_report(arena, text), "failures");
  for (size_t i = 0; i < json_array_size(failures); ++i)
    assert_contains(json_string_value(json_array_get(failures, i)), "tier: stopped");
  const char *missing = "";
  for (int i = 0; tactics_at(i); ++i)
    if (!table_get_string(reached, tactics_at(i)->name))
      missing = arena_printf(arena, "%s %s", missing, tactics_at(i)->name);
  assert_string_equal(missing, ""); // add a layer to src/selftest/families.c
}

static json_t *entry_for(json_t *report, const char *tactic) {
  const json_t *list = report_at(report, "tactics");
  for (size_t i = 0; i < json_array_size(list); ++i)
    if (!strcmp(text_at(json_array_get(list, i), "name"), tactic)) return json_array_get(list, i);
  return NULL;
}

static void a_planted_fault_fails_it(Arena *arena) {
  const ferrule_options *options = make_options(arena, "tier=portable");
  char *text = NULL;
  assert_ok(ferrule_selftest(options, "linear", &text));
  json_t *report = parse_report(arena, text);
  assert_true(number_at(entry_for(report, "mma_gemm"), "checked") >= 2);
  assert_null(entry_for(report, "hopper_gemm"));

  arena_defer(arena, restore, NULL);
  faulty_tactic = "mma_gemm";
  assert_refused(ferrule_selftest(options, "linear", &text), FERRULE_CHECK_FAILED, "tactic mma_gemm");
  report = parse_report(arena, text);
  assert_true(json_is_false(report_at(report, "passed")) && json_is_false(report_at(report, "checks.0.passed")));
  assert_true(number_at(entry_for(report, "mma_gemm"), "wrong") >= 2);
}

static void bad_requests_are_refused(Arena *arena) {
  char *text = NULL;
  assert_refused(ferrule_selftest(NULL, "linear,nope", &text), FERRULE_INVALID_ARGUMENT, "no part 'nope'");
  assert_refused(ferrule_selftest(make_options(arena, "device=cpu"), NULL, &text), FERRULE_INVALID_ARGUMENT,
                 "needs a GPU");
  assert_null(text);
}

int main(void) {
  setenv("STANDIN_PROCESSORS", "132", 1); // some tactics are offered only where a layer fills the card
  const struct CMUnitTest tests[] = {UNIT_TEST(every_tactic_has_a_layer), UNIT_TEST(a_planted_fault_fails_it),
                                     UNIT_TEST(bad_requests_are_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
