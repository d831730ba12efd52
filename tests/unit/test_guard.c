// The guard: faults are planted in a pass and in a tactic by wrapping them at link time.
#include "models.h"

#include <dirent.h>
#include <math.h>
#include <string.h>

#include "base/file.h"
#include "cuda/tactic.h"
#include "passes/pass.h"
#include "standin.h"

// While `source` is set, the pass "simplify" turns that node's map from one function into another.
static struct {
  const char *source;
  ScalarOp from, to;
} pass_fault;

// While it is set, the first tactic to claim a group zeroes the start of its results.
static bool tactic_fault;
static const char *faulty_tactic;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names
void __real_simplify(Pass *pass, Graph *graph);
Group *__real_tactics_claim(Backend *backend, Node *anchor, Group *const *owners);

void __wrap_simplify(Pass *pass, Graph *graph) {
  __real_simplify(pass, graph);
  for_each_node (node, graph) {
    if (pass_fault.source && node_is_map(node, pass_fault.from) &&
        !strcmp(node->origin.sources[0]->name, pass_fault.source))
      node->as.scalar = pass_fault.to;
  }
}

typedef struct Spoiled {
  Tactic tactic;
  const Tactic *original;
} Spoiled;

static void emit_and_spoil(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  ((const Spoiled *)group->tactic)->original->emit(backend, block, group, configuration);
  Step *step = plan_add_step(backend->plan, block, STEP_FILL);
  step->to = (Address){group->outputs.items[0].at.buffer, size_of(0)};
  step->size = size_of(512);
}

Group *__wrap_tactics_claim(Backend *backend, Node *anchor, Group *const *owners) {
  Group *group = __real_tactics_claim(backend, anchor, owners);
  if (!group || !tactic_fault) return group;
  if (!faulty_tactic) faulty_tactic = group->tactic->name;
  if (strcmp(faulty_tactic, group->tactic->name) != 0) return group;
  Spoiled *spoiled = arena_copy(backend->arena, &(Spoiled){*group->tactic, group->tactic}, sizeof *spoiled);
  spoiled->tactic.emit = emit_and_spoil;
  group->tactic = &spoiled->tactic;
  return group;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void remove_faults(void *unused) {
  (void)unused;
  pass_fault.source = NULL;
  tactic_fault = false;
}

static void plant_in_pass(Arena *arena, const char *source, ScalarOp from, ScalarOp to) {
  arena_defer(arena, remove_faults, NULL);
  pass_fault.source = source;
  pass_fault.from = from;
  pass_fault.to = to;
}

static json_t *verdict_of(Arena *arena, const ferrule_model *model, const ferrule_options *options) {
  return report_at(describe_engine(arena, make_engine(arena, model, options)), "verdict");
}

static void assert_miss(const ferrule_model *model, const ferrule_options *options, const char *part) {
  ferrule_engine *engine = NULL;
  assert_refused(ferrule_build(model, options, &engine), FERRULE_CHECK_FAILED, part);
  assert_null(engine);
}

// t0 = x, and then t1 to t40 = the cosine or the negation of the one before.
static ferrule_model *chain_model(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "t0", FERRULE_FLOAT32, "64");
  for (int i = 1; i <= 40; ++i)
    sketch_node(s,
                i == 23 ? "Cos"
                : i % 2 ? "Sin"
                        : "Neg",
                arena_printf(arena, "t%d", i - 1), arena_printf(arena, "t%d", i), "");
  sketch_output(s, "t40");
  return sketch_model(s);
}

static void a_faulty_pass_is_named_and_left_out(Arena *arena) {
  static const char *const places[] = {"device=cpu", "device=cuda", "arch=sm_90"};
  const ferrule_model *model = chain_model(arena);
  plant_in_pass(arena, "make_t23", SCALAR_COS, SCALAR_SIN);
  for (int i = 0; i < COUNT_OF(places); ++i) {
    assert_miss(model, make_options(arena, arena_printf(arena, "%s strict=true", places[i])),
                "The first tensor that departs is 't23', from node 'make_t23' (Cos). At fault: pass 'simplify'");
    ferrule_options *options = make_options(arena, places[i]);
    const Text *log = capture_log(arena, options);
    ferrule_engine *engine = reload_engine(arena, make_engine(arena, model, options), NULL);
    assert_contains(text_string(log), "1 guard: agrees");
    json_t *verdict = report_at(describe_engine(arena, engine), "verdict");
    assert_string_equal(text_at(verdict, "status"), "repaired");
    assert_string_equal(text_at(verdict, "culprits.0.name"), "simplify");
    assert_string_equal(text_at(verdict, "first_departure.tensor"), "t23");

    const ferrule_tensor *y = NULL;
    assert_ok(ferrule_context_run(make_context(arena, engine),
                                  &(ferrule_tensor){"t0", FERRULE_FLOAT32, 1, &(int64_t){64}, (float[64]){0}}, 1, &y));
    float expected = -1;
    for (int step = 25; step < 40; step += 2) expected = -sinf(expected);
    assert_true(fabsf(((const float *)y->data)[63] - expected) < 1e-5F);
  }
}

static void verify_blames_an_engine_that_was_built_unchecked(Arena *arena) {
  const ferrule_model *model = chain_model(arena);
  plant_in_pass(arena, "make_t23", SCALAR_COS, SCALAR_SIN);
  const ferrule_engine *engine = make_engine(arena, model, make_options(arena, "device=cpu guard=off"));
  assert_string_equal(text_at(describe_engine(arena, engine), "verdict.summary"), "unchecked: the guard is off");
  char *text = NULL;
  assert_refused(ferrule_engine_verify(engine, NULL, NULL, &text), FERRULE_CHECK_FAILED, "pass 'simplify'");
  json_t *verdict = parse_report(arena, text);
  assert_string_equal(text_at(verdict, "status"), "failed");
  assert_string_equal(text_at(verdict, "first_departure.node"), "make_t23");
  assert_true(json_is_false(report_at(verdict, "outputs.0.passed")));

  remove_faults(NULL);
  assert_refused(ferrule_engine_verify(engine, model, NULL, &text), FERRULE_CHECK_FAILED,
                 "A new build of the model agrees");
  ferrule_free(text);
  assert_refused(ferrule_engine_verify(engine, affine_model(arena, "64"), NULL, &text), FERRULE_INVALID_ARGUMENT,
                 "'t0'");
}

static Sketch *dense_sketch(Arena *arena, const char *shape) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, shape);
  sketch_weight(s, "w", "64,64", 0.2F);
  sketch_node(s, "MatMul", "x,w", "product", "");
  return s;
}

static void a_faulty_tactic_is_named_and_left_out(Arena *arena) {
  Sketch *s = dense_sketch(arena, "64,64");
  sketch_node(s, "Relu", "product", "y", "");
  sketch_output(s, "y");
  const ferrule_model *model = sketch_model(s);
  arena_defer(arena, remove_faults, NULL);
  tactic_fault = true;
  assert_miss(model, make_options(arena, "precision=fp16 strict=true"), "tactic");
  assert_contains(ferrule_last_error(), faulty_tactic);
  json_t *description = describe_engine(arena, make_engine(arena, model, make_options(arena, "precision=fp16")));
  assert_string_equal(text_at(description, "verdict.status"), "repaired");
  assert_string_equal(text_at(description, "verdict.culprits.0.kind"), "tactic");
  assert_string_equal(text_at(description, "verdict.culprits.0.name"), faulty_tactic);
  for (size_t i = 0; i < json_array_size(report_at(description, "kernels")); ++i)
    assert_string_not_equal(text_at(description, arena_printf(arena, "kernels.%zu.tactic", i)), faulty_tactic);
}

// The difference of two products that agree in all the digits that FP16 has, and then one more product.
static void a_precision_that_loses_the_answer_is_widened_there_alone(Arena *arena) {
  Sketch *s = dense_sketch(arena, "32,64");
  sketch_weight(s, "nudge", "64,64", 1e-4F);
  sketch_weight(s, "v", "64,64", 200);
  sketch_node(s, "Add", "w,nudge", "near_w", "");
  sketch_node(s, "MatMul", "x,near_w", "near_product", "");
  sketch_node(s, "Sub", "near_product,product", "gap", "");
  sketch_node(s, "MatMul", "gap,v", "y", "");
  sketch_output(s, "y");
  const ferrule_model *model = sketch_model(s);
  assert_miss(model, make_options(arena, "arch=sm_90 precision=fp16 strict=true"), "At fault: precision 'fp16 in");
  json_t *verdict = verdict_of(arena, model, make_options(arena, "precision=fp16"));
  assert_string_equal(text_at(verdict, "status"), "repaired");
  assert_contains(text_at(verdict, "culprits.0.name"), "from make_product");
  assert_null(strstr(text_at(verdict, "culprits.0.name"), "make_y"));
  verdict =
      verdict_of(arena, model, make_options(arena, "arch=sm_90 precision=fp16 strict=true pin=*=fp32 pin=make_y=fp16"));
  assert_string_equal(text_at(verdict, "status"), "passed");
}

static void wrong_scores_do_not_hide_beside_large_boxes(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "32,4");
  sketch_constant(s, "large", FERRULE_FLOAT32, "", &(float){1e6F});
  sketch_node(s, "Mul", "x,large", "boxes", "");
  sketch_node(s, "Cos", "x", "scores", "");
  sketch_node(s, "Concat", "boxes,scores", "joined", "axis=1");
  sketch_node(s, "Transpose", "joined", "y", "");
  sketch_output(s, "y");
  plant_in_pass(arena, "make_scores", SCALAR_COS, SCALAR_SIN);
  assert_miss(sketch_model(s), make_options(arena, "device=cpu strict=true"), "one concatenated part");
}

static void a_nan_where_the_model_has_none_is_a_miss(Arena *arena) {
  plant_in_pass(arena, "make_t23", SCALAR_COS, SCALAR_ACOSH);
  assert_miss(chain_model(arena), make_options(arena, "device=cpu strict=true"), "nan, and should be");
}

// Among thousands of rows of 64 scores, rounding is sure to change some of these decisions.
static ferrule_model *deciding_model(Arena *arena, const char *op_type, const char *inputs, const char *outputs,
                                     const char *attributes) {
  Sketch *s = dense_sketch(arena, "2048,64");
  sketch_constant(s, "k", FERRULE_INT64, "1", &(int64_t){5});
  sketch_constant(s, "zero", FERRULE_FLOAT32, "", &(float){0});
  sketch_node(s, "Sinh", "product", "scores", "");
  sketch_node(s, op_type, inputs, outputs, attributes);
  sketch_output(s, "y");
  return sketch_model(s);
}

static void decisions_that_rounding_changes_are_no_alarm(Arena *arena) {
  static const char *const nodes[][4] = {{"ArgMax", "scores", "y", "axis=1"},
                                         {"TopK", "scores,k", "best,y", ""},
                                         {"Greater", "scores,zero", "y", ""},
                                         {"Floor", "scores", "y", ""},
                                         {"Cast", "scores", "y", "to=6"}};
  for (int i = 0; i < COUNT_OF(nodes); ++i) {
    const ferrule_model *model = deciding_model(arena, nodes[i][0], nodes[i][1], nodes[i][2], nodes[i][3]);
    assert_string_equal(
        text_at(verdict_of(arena, model, make_options(arena, "arch=sm_90 precision=fp16 strict=true")), "status"),
        "passed");
    if (i == 0)
      assert_string_equal(
          text_at(verdict_of(arena, model, make_options(arena, "precision=fp16 strict=true")), "status"), "passed");
  }
}

static void a_fault_before_or_in_a_decision_is_still_a_miss(Arena *arena) {
  const ferrule_options *options = make_options(arena, "arch=sm_90 precision=fp16 strict=true");
  plant_in_pass(arena, "make_scores", SCALAR_SINH, SCALAR_COSH);
  assert_miss(deciding_model(arena, "ArgMax", "scores", "y", "axis=1"), options, "departs is 'scores'");
  plant_in_pass(arena, "make_y", SCALAR_FLOOR, SCALAR_ROUND);
  assert_miss(deciding_model(arena, "Floor", "scores", "y", ""), options, "pass 'simplify'");
}

// The last bit of a sum of products decides the sine of ten million times it.
static void a_model_that_fp32_cannot_pin_down_is_noted_and_not_blamed(Arena *arena) {
  Sketch *s = dense_sketch(arena, "64,64");
  sketch_constant(s, "large", FERRULE_FLOAT32, "", &(float){1e7F});
  sketch_node(s, "Mul", "product,large", "angle", "");
  sketch_node(s, "Sin", "angle", "y", "");
  sketch_output(s, "y");
  json_t *verdict = verdict_of(arena, sketch_model(s), make_options(arena, "precision=fp32"));
  assert_string_equal(text_at(verdict, "status"), "unchecked");
  assert_contains(text_at(verdict, "summary"), "rounding in the model's own precision changes it altogether");
  assert_true(number_at(verdict, "relative_error") > 0.1);
  assert_int_equal(json_array_size(report_at(verdict, "culprits")), 0);
  assert_miss(sketch_model(s), make_options(arena, "precision=fp32 strict=true"), "the engine is unchecked");
}

// No score comes near the threshold, so the model and the faulty engine both find nothing.
static void finding_nothing_does_not_hide_wrong_scores(Arena *arena) {
  Sketch *s = dense_sketch(arena, "64,64");
  sketch_constant(s, "threshold", FERRULE_FLOAT32, "", &(float){2});
  sketch_node(s, "Cos", "product", "scores", "");
  sketch_node(s, "Greater", "scores,threshold", "found", "");
  sketch_node(s, "NonZero", "found", "y", "");
  sketch_output(s, "y");
  const ferrule_options *options = make_options(arena, "device=cpu strict=true");
  assert_contains(text_at(verdict_of(arena, sketch_model(s), options), "summary"), "it is empty or zero on this data");
  plant_in_pass(arena, "make_scores", SCALAR_COS, SCALAR_SIN);
  assert_miss(sketch_model(s), options, "tensor 'scores' is off");
}

static const ferrule_tensor *seeded_inputs(Arena *arena, const Sketch *s, const char *settings) {
  ferrule_engine *engine = make_engine(arena, sketch_model(s), make_options(arena, settings));
  assert_string_equal(text_at(describe_engine(arena, engine), "verdict.status"), "passed");
  const ferrule_tensor *inputs = NULL;
  assert_ok(ferrule_context_seed_inputs(make_context(arena, reload_engine(arena, engine, NULL)), &inputs));
  return inputs;
}

static void seeds_suit_what_the_model_does_with_them(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "ids", FERRULE_INT64, "4,100");
  sketch_input(s, "mask", FERRULE_INT64, "4,100");
  sketch_input(s, "gain", FERRULE_FLOAT32, "4,100");
  sketch_weight(s, "table", "12", 1);
  sketch_constant(s, "two", FERRULE_INT64, "", &(int64_t){2});
  sketch_node(s, "Add", "ids,two", "rows", "");
  sketch_node(s, "Gather", "table,rows", "words", "");
  sketch_node(s, "Cast", "mask", "keep", "to=9");
  sketch_node(s, "Where", "keep,words,gain", "y", "");
  sketch_output(s, "y");
  const ferrule_tensor *inputs = seeded_inputs(arena, s, "device=cpu input_range=gain=5:6");
  const int64_t *ids = inputs[0].data, *mask = inputs[1].data;
  const float *gain = inputs[2].data;
  int64_t largest = 0, kept = 0;
  for (int i = 0; i < 400; ++i) {
    assert_in_range(ids[i], 0, 9);
    assert_in_range(mask[i], i % 100 <= 50, 1);
    assert_true(gain[i] >= 5 && gain[i] <= 6);
    largest = max_i64(largest, ids[i]);
    kept += mask[i];
  }
  assert_int_equal(largest, 9);
  assert_true(kept < 400);
}

static void other_seeds_are_tried_until_the_model_takes_them(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "5,7");
  sketch_input(s, "shape", FERRULE_INT64, "2");
  sketch_node(s, "Reshape", "x,shape", "y", "");
  sketch_output(s, "y");
  assert_memory_equal(seeded_inputs(arena, s, "device=cpu")[1].data, ((int64_t[]){1, -1}), 2 * sizeof(int64_t));
  json_t *verdict = verdict_of(arena, sketch_model(s), make_options(arena, "device=cpu input_range=shape=2:3"));
  assert_string_equal(text_at(verdict, "status"), "unchecked");
  assert_contains(text_at(verdict, "summary"), "make_y");

  s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "50");
  sketch_node(s, "Log", "x", "y", "");
  sketch_output(s, "y");
  const float *x = seeded_inputs(arena, s, "device=cpu")->data;
  for (int i = 0; i < 50; ++i) assert_true(x[i] > 0);
}

static void samples_are_used_where_they_fit(Arena *arena) {
  const ferrule_model *model = affine_model(arena, "n");
  ferrule_options *options = make_options(arena, "device=cpu");
  assert_ok(ferrule_options_set_shape_range(options, 0, "x", 1, &(int64_t){2}, &(int64_t){4}, &(int64_t){9}));
  for (int64_t n = 1; n <= 3; n += 2)
    assert_ok(
        ferrule_options_add_sample(options, &(ferrule_tensor){"x", FERRULE_FLOAT32, 1, &n, (float[]){1, 2, 3}}, 1));
  json_t *verdict = verdict_of(arena, model, options);
  assert_string_equal(text_at(verdict, "data"), "samples");
  assert_int_equal(number_at(verdict, "runs.0.x.0"), 3);
  assert_contains(text_at(verdict, "unchecked.0"), "sample 1: input 'x' has shape 1");
}

static void the_full_guard_runs_the_ends_of_the_range(Arena *arena) {
  ferrule_options *options = make_options(arena, "device=cpu guard=full");
  assert_ok(ferrule_options_set_shape_range(options, 0, "x", 1, &(int64_t){1}, &(int64_t){4}, &(int64_t){100}));
  json_t *runs = report_at(verdict_of(arena, affine_model(arena, "n"), options), "runs");
  static const int expected[] = {4, 5, 1, 100};
  assert_int_equal(json_array_size(runs), COUNT_OF(expected));
  for (int i = 0; i < COUNT_OF(expected); ++i)
    assert_int_equal(number_at(runs, arena_printf(arena, "%d.x.0", i)), expected[i]);
}

// Each row looks like a billion operations, but they are in a branch that the first seeds do not take.
static ferrule_model *heavy_model(Arena *arena, const char *shape, bool mixes_rows) {
  Sketch *s = sketch_create(arena), *light = sketch_create(arena), *heavy = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, shape);
  sketch_input(s, "hurry", FERRULE_BOOL, "");
  sketch_node(light, "Neg", "x", "negated", "");
  sketch_output(light, "negated");
  sketch_weight(heavy, "left", "800,1", 1);
  sketch_weight(heavy, "w", "800,800", 0.05F);
  sketch_constant(heavy, "axes", FERRULE_INT64, "1", &(int64_t){1});
  sketch_node(heavy, "Mul", "x,left", "spread", "");
  sketch_node(heavy, "MatMul", "spread,w", "product", "");
  sketch_node(heavy, "ReduceMean", "product,axes", "means", "");
  sketch_output(heavy, "means");
  sketch_if(s, "hurry", "chosen", light, heavy);
  sketch_node(s, "Cos", "chosen", "waves", "");
  sketch_node(s, "Softmax", "waves", "y", mixes_rows ? "axis=0" : "axis=2");
  sketch_output(s, "y");
  return sketch_model(s);
}

static void a_large_batch_is_checked_on_a_few_rows(Arena *arena) {
  ferrule_options *options = make_options(arena, "device=cpu");
  assert_ok(ferrule_options_set_shape_range(options, 0, "x", 3, (int64_t[]){1, 1, 800}, (int64_t[]){512, 1, 800},
                                            (int64_t[]){1024, 1, 800}));
  assert_int_equal(number_at(verdict_of(arena, heavy_model(arena, "n,1,800", false), options), "runs.0.x.0"), 3);
  const ferrule_model *fixed = heavy_model(arena, "4096,1,800", false);
  json_t *verdict = verdict_of(arena, fixed, make_options(arena, "device=cpu"));
  assert_int_equal(number_at(verdict, "runs.0.x.0"), 3);
  assert_contains(text_at(verdict, "unchecked.0"), "the whole batch");
  plant_in_pass(arena, "make_waves", SCALAR_COS, SCALAR_SIN);
  assert_miss(fixed, make_options(arena, "device=cpu strict=true"), "departs is 'waves'");
}

static void repeated_rows_check_a_whole_batch_even_if_the_model_mixes_them(Arena *arena) {
  const ferrule_options *options = make_options(arena, "device=cpu");
  for (int mixes_rows = 0; mixes_rows < 2; ++mixes_rows) {
    char *text = NULL;
    const ferrule_engine *engine = make_engine(arena, heavy_model(arena, "80,1,800", mixes_rows), options);
    assert_ok(ferrule_engine_verify(engine, NULL, options, &text));
    json_t *verdict = parse_report(arena, text);
    assert_string_equal(text_at(verdict, "status"), "passed");
    assert_int_equal(number_at(verdict, "runs.0.x.0"), 80);
    assert_int_equal(json_array_size(report_at(verdict, "unchecked")), 0);
  }
}

static const char *only_entry(Arena *arena, const char *cache) {
  DIR *folder = opendir(arena_printf(arena, "%s/reference", cache));
  assert_non_null(folder);
  const char *path = NULL;
  for (const struct dirent *entry; (entry = readdir(folder));) {
    if (entry->d_name[0] == '.') continue;
    assert_null(path);
    path = arena_printf(arena, "%s/reference/%s", cache, entry->d_name);
  }
  closedir(folder);
  assert_non_null(path);
  return path;
}

static void a_damaged_or_stale_reference_only_costs_time(Arena *arena) {
  const char *cache = make_folder(arena);
  const ferrule_model *model = heavy_model(arena, "2,1,800", false);
  const ferrule_options *options =
      make_options(arena, arena_printf(arena, "device=cpu strict=true input_range=hurry=1:1 cache=%s", cache));
  make_engine(arena, model, options);
  const char *path = only_entry(arena, cache);
  const Bytes good = file_map(arena, path);
  uint8_t *wrong = arena_copy(arena, good.data, good.size);
  memset(wrong + good.size / 2, 0, good.size / 2);
  for (int sealed = 0; sealed < 2; ++sealed) {
    const Digest digest = digest_of(wrong + sizeof(Digest), good.size - sizeof(Digest));
    if (sealed) memcpy(wrong, &digest, sizeof digest);
    file_replace(path, &(Bytes){wrong, good.size}, 1, false);
    assert_string_equal(text_at(verdict_of(arena, model, options), "status"), "passed");
    assert_memory_equal(file_map(arena, only_entry(arena, cache)).data, good.data, good.size);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(a_faulty_pass_is_named_and_left_out),
      UNIT_TEST(verify_blames_an_engine_that_was_built_unchecked),
      UNIT_TEST(a_faulty_tactic_is_named_and_left_out),
      UNIT_TEST(a_precision_that_loses_the_answer_is_widened_there_alone),
      UNIT_TEST(wrong_scores_do_not_hide_beside_large_boxes),
      UNIT_TEST(a_nan_where_the_model_has_none_is_a_miss),
      UNIT_TEST(decisions_that_rounding_changes_are_no_alarm),
      UNIT_TEST(a_fault_before_or_in_a_decision_is_still_a_miss),
      UNIT_TEST(a_model_that_fp32_cannot_pin_down_is_noted_and_not_blamed),
      UNIT_TEST(finding_nothing_does_not_hide_wrong_scores),
      UNIT_TEST(seeds_suit_what_the_model_does_with_them),
      UNIT_TEST(other_seeds_are_tried_until_the_model_takes_them),
      UNIT_TEST(samples_are_used_where_they_fit),
      UNIT_TEST(the_full_guard_runs_the_ends_of_the_range),
      SLOW_TEST(a_large_batch_is_checked_on_a_few_rows),
      SLOW_TEST(repeated_rows_check_a_whole_batch_even_if_the_model_mixes_them),
      UNIT_TEST(a_damaged_or_stale_reference_only_costs_time),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
