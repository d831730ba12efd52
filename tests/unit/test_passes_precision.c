// The choice of arithmetic and of storage types.
#include "rewriting.h"

static Value *named(Value *value, const char *name) {
  value->name = name;
  return value;
}

static Value *linear(Graph *g, Value *x, const char *name) {
  name_next(g, name);
  return named(op_add(g, op_matmul(g, x, weights_of(g, DIMS(8, 8))), weights_of(g, DIMS(8))), name);
}

typedef enum Twist { PLAIN, DECLARED_HALF, HUGE_WEIGHTS, MASKED, ROUNDED } Twist;

// A residual block with an RMS norm.
static Value *block(Graph *g, int twist) {
  Value *x = linear(g, input_of(g, DTYPE_F32, DIMS(4, 8)), "embed[0]");
  name_next(g, "norm");
  Value *sums = named(op_reduce(g, named(op_mul(g, x, x), "squares"), REDUCE_SUM, 2), "sums");
  Value *normal = named(op_div(g, x, named(op_unary(g, SCALAR_SQRT, sums), "roots")), "normal");
  Value *y = linear(g, normal, "inner");
  if (twist == DECLARED_HALF) y->storage = DTYPE_F16;
  name_next(g, "residual");
  if (twist == MASKED) y = op_select(g, input_of(g, DTYPE_BOOL, y->shape), y, op_number(g, DTYPE_F32, -1e9));
  if (twist == ROUNDED) y = op_unary(g, SCALAR_FLOOR, y);
  y = named(op_add(g, x, y), "stream");
  name_next(g, "head");
  Value *w = weights_of(g, DIMS(8, 8));
  return named(op_matmul(g, y, twist == HUGE_WEIGHTS ? op_binary_number(g, SCALAR_MUL, w, 1e6) : w), "logits");
}

static Module *chosen(Arena *arena, BuildGraph build, int variant, PassOptions options) {
  Module *module = built(arena, build, variant);
  options.verify = true;
  passes_run(module, &options);
  return module;
}

// The names of the values that are stored in this type, and then the arithmetic of each matmul.
static const char *summary(Arena *arena, const Module *module, DType storage) {
  static const char *const arithmetics[] = {"exact", "tf32", "f16", "bf16"};
  Text text = {.arena = arena};
  for_each_node (node, module->graph) {
    if (node->op == OP_VIEW) assert_int_equal(node->outputs[0]->storage, node->inputs[0]->storage);
    if (node->op == OP_CONSTANT) assert_int_equal(node->outputs[0]->storage, node->outputs[0]->type);
    if (node->output_count && node->outputs[0]->name && node->outputs[0]->storage == storage)
      text_printf(&text, "%s ", node->outputs[0]->name);
  }
  text_printf(&text, "|");
  for_each_node (node, module->graph) {
    if (node->op == OP_MATMUL) text_printf(&text, " %s", arithmetics[node->arithmetic]);
  }
  return text_string(&text);
}

#define assert_choice(twist, options, storage, wanted)                                                                 \
  assert_string_equal(summary(arena, chosen(arena, block, twist, options), storage), wanted)

static void only_activations_are_narrowed(Arena *arena) {
  assert_choice(PLAIN, GPU(PRECISION_FP16), DTYPE_F16, "embed[0] normal inner stream | f16 f16 f16");
  assert_choice(PLAIN, GPU(PRECISION_BF16), DTYPE_BF16, "embed[0] normal inner stream | bf16 bf16 bf16");
  assert_choice(PLAIN, GPU(PRECISION_TF32), DTYPE_F16, "| tf32 tf32 tf32");
  assert_choice(ROUNDED, GPU(PRECISION_FP16), DTYPE_F16, "embed[0] normal stream | f16 f16 f16");
}

static void declared_halves_hold_under_tf32_alone(Arena *arena) {
  assert_choice(DECLARED_HALF, GPU(PRECISION_TF32), DTYPE_F16, "inner | tf32 f16 tf32");
  assert_choice(DECLARED_HALF, GPU(PRECISION_FP32), DTYPE_F16, "| exact exact exact");
}

static void huge_constants_stay_wide(Arena *arena) {
  assert_choice(HUGE_WEIGHTS, GPU(PRECISION_FP16), DTYPE_F16, "embed[0] normal inner | f16 f16 tf32");
  assert_choice(MASKED, GPU(PRECISION_FP16), DTYPE_F16, "embed[0] normal inner | f16 f16 tf32");
  assert_choice(MASKED, GPU(PRECISION_BF16), DTYPE_BF16, "embed[0] normal inner stream | bf16 bf16 bf16");
}

static void keep_line(void *text, ferrule_log_level level, const char *line) {
  (void)level;
  text_printf(text, "%s\n", line);
}

static void a_measured_range_keeps_a_tensor_wide(Arena *arena) {
  Table magnitudes = {.arena = arena};
  table_put_string(&magnitudes, "inner", &(double){30000});
  table_put_string(&magnitudes, "normal", &(double){1});
  Text log = {.arena = arena};
  PassOptions options = GPU(PRECISION_FP16);
  options.magnitudes = &magnitudes;
  options.reporter = &(Reporter){.log = keep_line, .log_user = &log};
  const Module *module = chosen(arena, block, PLAIN, options);
  assert_string_equal(summary(arena, module, DTYPE_F16), "embed[0] normal | f16 f16 tf32");
  assert_int_equal(find_op(module, OP_MATMUL, 1)->outputs[0]->storage, DTYPE_F32); // has no name of its own
  assert_non_null(strstr(text_string(&log), "tensor 'inner' stays in FP32: it reaches 3e+04"));
  assert_non_null(strstr(text_string(&log), "node 'head' multiplies in TF32"));
}

static PassOptions pinned(Precision precision, const PrecisionPin *pins, int count) {
  return (PassOptions){.for_gpu = true, .precision = precision, .pins = pins, .pin_count = count};
}

static void pin_nothing(void *arena) {
  chosen(arena, block, PLAIN, pinned(PRECISION_FP16, &(PrecisionPin){"in*x", PRECISION_FP32, false}, 1));
}

static void pins_override(Arena *arena) {
  const PrecisionPin pins[] = {
      {"embed[0]", PRECISION_FP32, false}, {"*e*d", PRECISION_FP32, false}, {"head", PRECISION_TF32, false}};
  assert_choice(PLAIN, pinned(PRECISION_FP16, pins, 1), DTYPE_F16, "normal inner stream | exact f16 f16");
  assert_choice(PLAIN, pinned(PRECISION_FP16, pins, 2), DTYPE_F16, "normal inner | exact f16 exact");
  assert_choice(PLAIN, pinned(PRECISION_FP16, pins, 3), DTYPE_F16, "normal inner | exact f16 tf32");
  assert_fails(pin_nothing, arena, FERRULE_INVALID_ARGUMENT, "'in*x'");
}

static Value *positions(Graph *g, int as_angles) {
  Value *steps = op_cast(g, input_of(g, DTYPE_I64, DIMS(4, 2)), DTYPE_F32);
  Value *product = op_matmul(g, named(steps, "steps"), weights_of(g, DIMS(2, 8)));
  return linear(g, named(op_unary(g, as_angles ? SCALAR_SIN : SCALAR_TANH, product), "waves"), "next");
}

static void positions_are_not_rounded(Arena *arena) {
  assert_string_equal(summary(arena, chosen(arena, positions, 1, GPU(PRECISION_FP16)), DTYPE_F16), "waves | exact f16");
  assert_string_equal(summary(arena, chosen(arena, positions, 0, GPU(PRECISION_FP16)), DTYPE_F16), "waves | tf32 f16");
}

static Value *first_layer(Graph *g, int variant) {
  (void)variant;
  return convolved(g, input_of(g, DTYPE_F32, DIMS(1, 3, 9, 9)), weights_of(g, DIMS(4, 3, 7, 7)));
}

static void first_filters_keep_their_sums(Arena *arena) {
  const float *exact = find_op(built(arena, first_layer, 0), OP_CONV, 0)->inputs[1]->node->as.constant.data;
  const Module *module = rewritten(arena, first_layer, 0, GPU(PRECISION_FP16), 3e-3);
  const float *rounded = find_op(module, OP_CONV, 0)->inputs[1]->node->as.constant.data;
  for (int filter = 0; filter < 12; ++filter) {
    double difference = 0;
    for (int i = 49 * filter; i < 49 * (filter + 1); ++i) {
      uint16_t half;
      element_set_double(DTYPE_F16, &half, 0, rounded[i]);
      assert_true(element_get_double(DTYPE_F16, &half, 0) == rounded[i]);
      difference += (double)rounded[i] - exact[i];
    }
    // All that is left is the rounding of the last tap.
    assert_true(fabs(difference) <= fabsf(rounded[49 * filter + 48]) * 0x1p-11 + 1e-6);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(first_filters_keep_their_sums),
                                     UNIT_TEST(only_activations_are_narrowed),
                                     UNIT_TEST(declared_halves_hold_under_tf32_alone),
                                     UNIT_TEST(huge_constants_stay_wide),
                                     UNIT_TEST(a_measured_range_keeps_a_tensor_wide),
                                     UNIT_TEST(pins_override),
                                     UNIT_TEST(positions_are_not_rounded)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
