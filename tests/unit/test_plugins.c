// Plugins, on the CPU and on the stand-in driver.
#include "models.h"

#include <string.h>

#include "ferrule_plugin.h"
#include "runtime/device.h"
#include "standin.h"

// Halves (x [n, ...]) -> (the second half of its rows, the first half), by way of the workspace.

static const char *infer_halves(ferrule_plugin_node *node) {
  const ferrule_plugin_shape *x = node->inputs;
  if (x->rank != 2) return "the input must be a matrix";
  const ferrule_extent half = node->combine(node, FERRULE_EXTENT_DIVIDE, x->dims[0], node->constant(node, 2));
  const ferrule_extent twice = node->combine(node, FERRULE_EXTENT_ADD, half, half);
  node->require(node, node->combine(node, FERRULE_EXTENT_EQUAL, twice, x->dims[0]), "the rows must be even");
  for (int i = 0; i < 2; ++i)
    node->set_output(node, i, &(ferrule_plugin_shape){x->dtype, 2, (ferrule_extent[]){half, x->dims[1]}});
  const ferrule_extent count = node->combine(node, FERRULE_EXTENT_MULTIPLY, half, x->dims[1]);
  node->set_workspace(node, node->combine(node, FERRULE_EXTENT_MULTIPLY, count, node->constant(node, 8)));
  return NULL;
}

static size_t half_bytes(const ferrule_plugin_call *call) {
  return (size_t)(call->outputs->dims[0] * call->outputs->dims[1]) * ferrule_dtype_size(call->outputs->dtype);
}

static const char *halves_on_host(const ferrule_plugin_call *call) {
  const size_t bytes = half_bytes(call);
  memcpy(call->workspace, (char *)call->inputs->data + bytes, bytes);
  memcpy(call->outputs[0].data, call->workspace, bytes);
  memcpy(call->outputs[1].data, call->inputs->data, bytes);
  return NULL;
}

static const char *halves_on_device(const ferrule_plugin_call *call, void *stream) {
  const size_t bytes = half_bytes(call);
  const DeviceAddress x = (uintptr_t)call->inputs->data, workspace = (uintptr_t)call->workspace;
  const bool failed = cuMemcpyDtoDAsync_v2(workspace, x + bytes, bytes, stream) ||
                      cuMemcpyDtoDAsync_v2((uintptr_t)call->outputs[0].data, workspace, bytes, stream) ||
                      cuMemcpyDtoDAsync_v2((uintptr_t)call->outputs[1].data, x, bytes, stream);
  return failed ? "a copy failed" : NULL;
}

static const char *halves_in_the_wrong_order(const ferrule_plugin_call *call, void *stream) {
  ferrule_plugin_call swapped = *call;
  swapped.outputs = (ferrule_plugin_tensor[]){call->outputs[1], call->outputs[0]};
  return halves_on_device(&swapped, stream);
}

static const char *infer_carelessly(ferrule_plugin_node *node) {
  node->set_output(node, 0, &(ferrule_plugin_shape){FERRULE_FLOAT32, 1, &(ferrule_extent){1000}});
  return NULL;
}

#define PLUGIN(name, flags, infer, enqueue, reference)                                                                 \
  { sizeof(ferrule_plugin), FERRULE_PLUGIN_INTERFACE, 1, "", name, flags, infer, enqueue, reference, .release = NULL }

static ferrule_plugin plugins[] = {
    PLUGIN("Halves", FERRULE_PLUGIN_CAPTURABLE, infer_halves, halves_on_device, halves_on_host),
    PLUGIN("DirectHalves", 0, infer_halves, halves_on_device, NULL),
    PLUGIN("HostHalves", 0, infer_halves, NULL, halves_on_host),
    PLUGIN("WrongHalves", 0, infer_halves, halves_in_the_wrong_order, halves_on_host),
    PLUGIN("Careless", 0, infer_carelessly, NULL, halves_on_host)};

// y = the second half of x's rows minus the first half, computed in `type`.
static ferrule_model *model_of(Arena *arena, const char *op_type, const char *shape, ferrule_dtype type) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, shape);
  sketch_node(s, "Cast", "x", "cast", arena_printf(arena, "to=%d", type));
  sketch_node(s, op_type, "cast", "second,first", "");
  sketch_node(s, "Sub", "second,first", "gap", "");
  sketch_node(s, "Cast", "gap", "y", "to=1");
  sketch_output(s, "y");
  return sketch_model(s);
}

static ferrule_status run(ferrule_context *context, int64_t rows) {
  static const float x[12] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const ferrule_tensor *y = NULL;
  const ferrule_status status =
      ferrule_context_run(context, &(ferrule_tensor){"x", FERRULE_FLOAT32, 2, (int64_t[]){rows, 2}, x}, 1, &y);
  if (status) return status;
  assert_int_equal(y->dims[0], rows / 2);
  for (int i = 0; i < rows; ++i) assert_true(((const float *)y->data)[i] == (float)rows);
  return status;
}

static void a_plugin_runs_at_every_shape_on_both_devices(Arena *arena) {
  static const ferrule_dtype types[] = {FERRULE_FLOAT32, FERRULE_FLOAT16, FERRULE_INT64};
  for (int i = 0; i < 2 * COUNT_OF(types); ++i) {
    ferrule_options *options = make_options(arena, i % 2 ? "precision=fp16 strict=true" : "device=cpu strict=true");
    assert_ok(
        ferrule_options_set_shape_range(options, 0, "x", 2, (int64_t[]){2, 2}, (int64_t[]){4, 2}, (int64_t[]){6, 2}));
    ferrule_engine *engine =
        reload_engine(arena, make_engine(arena, model_of(arena, "Halves", "n,2", types[i / 2]), options), NULL);
    assert_string_equal(text_at(describe_engine(arena, engine), "verdict.status"), "passed");
    ferrule_context *context = make_context(arena, engine);
    const long replays = standin_calls("cuGraphLaunch");
    // The staging memory moves as the shapes grow, after the smaller ones have their graphs.
    for (int step = 0; step < 18; ++step) assert_ok(run(context, 2 + step / 3 % 3 * 2));
    assert_int_equal(standin_calls("cuGraphLaunch") > replays, i % 2);
    assert_refused(run(context, 3), FERRULE_INVALID_ARGUMENT, "the rows must be even");
  }
  assert_int_equal(standin_violations(), 0);
}

static void a_plugin_with_no_reference_is_unchecked_and_one_that_cannot_be_captured_is_not(Arena *arena) {
  const ferrule_model *model = model_of(arena, "DirectHalves", "4,2", FERRULE_FLOAT32);
  ferrule_engine *engine = NULL;
  assert_refused(ferrule_build(model, make_options(arena, "strict=true"), &engine), FERRULE_CHECK_FAILED, "unchecked");
  engine = make_engine(arena, model, make_options(arena, "strict=false"));
  json_t *description = describe_engine(arena, engine);
  assert_contains(text_at(description, "verdict.summary"), "unchecked: ");
  assert_contains(text_at(description, "verdict.summary"), "it has no reference");
  assert_string_equal(text_at(description, "kernels.0.name"), "DirectHalves");
  ferrule_context *context = make_context(arena, engine);
  const long captures = standin_calls("cuStreamBeginCapture");
  for (int i = 0; i < 4; ++i) assert_ok(run(context, 4));
  assert_int_equal(standin_calls("cuStreamBeginCapture"), captures);
  assert_refused(ferrule_build(model, make_options(arena, "device=cpu"), &engine), FERRULE_UNSUPPORTED,
                 "it has no reference");
}

static void faults_in_a_plugin_fail_the_build(Arena *arena) {
  static const struct {
    const char *op_type, *shape;
    ferrule_status status;
    const char *message;
  } faults[] = {{"HostHalves", "4,2", FERRULE_UNSUPPORTED, "cannot run on a GPU"},
                {"WrongHalves", "4,2", FERRULE_CHECK_FAILED, "from node 'make_second' (WrongHalves)"},
                {"Careless", "4,2", FERRULE_INVALID_ARGUMENT, "an extent that it was not given"},
                {"Halves", "4", FERRULE_INVALID_MODEL, "the plugin Halves says: the input must be a matrix"},
                {"Halves", "3,2", FERRULE_INVALID_MODEL, "the rows must be even"}};
  for (int i = 0; i < COUNT_OF(faults); ++i) {
    ferrule_engine *engine = NULL;
    assert_refused(ferrule_build(model_of(arena, faults[i].op_type, faults[i].shape, FERRULE_FLOAT32),
                                 make_options(arena, ""), &engine),
                   faults[i].status, faults[i].message);
  }
}

static void an_engine_needs_the_version_that_it_was_built_with(Arena *arena) {
  ferrule_engine *engine =
      make_engine(arena, model_of(arena, "Halves", "4,2", FERRULE_FLOAT32), make_options(arena, ""));
  ferrule_context *context = NULL;
  plugins[0].version = 2;
  const ferrule_status status = ferrule_context_create(engine, &context);
  plugins[0].version = 1;
  assert_refused(status, FERRULE_UNSUPPORTED, "needs version 1 of the plugin Halves, but version 2 is loaded");
}

static void bad_plugins_are_not_registered(Arena *arena) {
  (void)arena;
  ferrule_plugin other = plugins[0];
  assert_ok(ferrule_plugin_register(&plugins[0]));
  assert_refused(ferrule_plugin_register(&other), FERRULE_INVALID_ARGUMENT, "registered already");
  other.infer = NULL;
  assert_refused(ferrule_plugin_register(&other), FERRULE_INVALID_ARGUMENT, "needs");
  other.interface_version = 2;
  assert_refused(ferrule_plugin_register(&other), FERRULE_UNSUPPORTED, "version 2 of the interface");
  other.struct_size = 8;
  assert_refused(ferrule_plugin_register(&other), FERRULE_INVALID_ARGUMENT, "struct_size");
  assert_refused(ferrule_plugin_load("no_such_plugin.so"), FERRULE_IO_ERROR, "no_such_plugin.so");
}

int main(void) {
  for (int i = 0; i < COUNT_OF(plugins); ++i)
    if (ferrule_plugin_register(&plugins[i])) return 1;
  const struct CMUnitTest tests[] = {
      UNIT_TEST(a_plugin_runs_at_every_shape_on_both_devices),
      UNIT_TEST(a_plugin_with_no_reference_is_unchecked_and_one_that_cannot_be_captured_is_not),
      UNIT_TEST(faults_in_a_plugin_fail_the_build), UNIT_TEST(an_engine_needs_the_version_that_it_was_built_with),
      UNIT_TEST(bad_plugins_are_not_registered)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
