// The interpreter: control flow, late sizes, failures, hooks and constant folding.
#include "trial.h"

static void loops_grow_values_and_stack_slices(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *limit = trial_input_of(t, DTYPE_I64, 0, NULL, (double[]){19});
  Value *go = trial_input_of(t, DTYPE_BOOL, 0, NULL, (double[]){1});
  LoopBuilder loop = loop_begin(t->g, size_of(1000), true);
  loop_carry(&loop, go, 0);
  Value *list = loop_carry(&loop, op_iota(t->g, size_of(1)), 1), *i = op_size(loop.body, loop.iteration);
  list = op_concat(loop.body, (Value *[]){list, op_unsqueeze(loop.body, i, 0)}, 2, 0);
  op_output(loop.body, (Value *[]){op_binary(loop.body, SCALAR_LT, i, limit), list, op_mul(loop.body, i, i)}, 3);
  const Node *node = loop_end(&loop);
  trial_run(t, (Value *[]){node->outputs[1], node->outputs[2], op_size(t->g, node->outputs[1]->shape.dims[0])}, 3);
  assert_int_equal(t->outputs[1].dims[0], 20);
  for (int k = 0; k < 20; ++k) {
    assert_same_number(element_of(&t->outputs[0], k + 1), k);
    assert_same_number(element_of(&t->outputs[1], k), k * k);
  }
  assert_elements(&t->outputs[2], ELEMENTS(21));

  t->options.most_iterations = 19;
  assert_fails(trial_rerun, t, FERRULE_LIMIT_EXCEEDED, "more than 19 times");
  element_set_int(DTYPE_BOOL, t->inputs[1].data, 0, 0);
  trial_rerun(t);
  assert_elements(&t->outputs[0], ELEMENTS(0));
  assert_int_equal(t->outputs[1].dims[0], 0);
}

static void a_loop_does_not_overwrite_what_it_reads_again(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = op_unary(t->g, SCALAR_NEG, trial_input_of(t, DTYPE_F32, DIMS(2), (double[]){1, 2}));
  LoopBuilder loop = loop_begin(t->g, size_of(3), false);
  Value *total = loop_carry(&loop, x, 0);
  op_output(loop.body, (Value *[]){op_add(loop.body, op_unary(loop.body, SCALAR_ABS, x), total), total}, 2);
  trial_run(t, loop_end(&loop)->outputs, 2);
  assert_elements(&t->outputs[0], ELEMENTS(2, 4));
  assert_elements(&t->outputs[1], ELEMENTS(-1, -2, 0, 0, 1, 2));
}

static void branches_decide_extents(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *condition = trial_input_of(t, DTYPE_BOOL, 0, NULL, (double[]){1});
  Value *mask = trial_input_of(t, DTYPE_BOOL, DIMS(4), (double[]){0, 1, 0, 1});
  Value *other = trial_input_of(t, DTYPE_I64, DIMS(3), (double[]){7, 8, 9});
  Graph *yes = graph_create_body(t->g), *no = graph_create_body(t->g);
  op_output(yes, (Value *[]){op_compact(yes, mask)}, 1);
  op_output(no, &other, 1);
  trial_run(t, (Value *[]){op_unary(t->g, SCALAR_NEG, op_if(t->g, condition, yes, no)->outputs[0])}, 1);
  assert_elements(t->outputs, ELEMENTS(-1, -3));
  element_set_int(DTYPE_BOOL, t->inputs[0].data, 0, 0);
  trial_rerun(t);
  assert_elements(t->outputs, ELEMENTS(-7, -8, -9));
}

static void bad_sizes_stop_the_run(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input_of(t, DTYPE_F32, DIMS(4), (double[]){1, 2, 3, 4});
  Size start;
  op_read(t->g, trial_input_of(t, DTYPE_I64, 0, NULL, (double[]){2}), "start", -5, 50, &start);
  op_check(t->g, size_less(start, size_of(10)), "the start is too large");
  t->g->module->origin = origin_of_source(t->g->module, "cut", "Slice");
  trial_run(t, (Value *[]){op_slice(t->g, x, 0, start, size_of(2), size_of(1))}, 1);
  assert_elements(t->outputs, ELEMENTS(3, 4));
  const struct {
    int64_t start;
    const char *message;
  } cases[] = {{3, "node 'cut' (Slice): a view would read elements 3 to 4 of a tensor that has 4"},
               {-1, "elements -1 to 0"},
               {10, "the start is too large"},
               {51, "outside its range"}};
  for (int i = 0; i < COUNT_OF(cases); ++i) {
    element_set_int(DTYPE_I64, t->inputs[1].data, 0, cases[i].start);
    assert_fails(trial_rerun, t, FERRULE_INVALID_ARGUMENT, cases[i].message);
  }
}

static void runs_use_their_memory_again(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  trial_run(t, (Value *[]){op_unary(t->g, SCALAR_NEG, trial_input(t, DTYPE_F32, DIMS(1000)))}, 1);
  const void *first = t->outputs[0].data;
  trial_rerun(t);
  assert_ptr_equal(t->outputs[0].data, first);
}

typedef struct Watch {
  const Value *value;
  double seen;
  HostTensor replacement;
} Watch;

static bool is_watched(void *user, const Value *value) { return ((Watch *)user)->value == value; }

static void record(void *user, const Value *value, const HostTensor *tensor) {
  assert_true(is_watched(user, value));
  ((Watch *)user)->seen = element_of(tensor, 0);
}

static const HostTensor *replace(void *user, const Value *value) {
  assert_true(is_watched(user, value));
  return &((Watch *)user)->replacement;
}

static void a_value_is_seen_and_then_replaced(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *middle = op_unary(t->g, SCALAR_NEG, trial_input_of(t, DTYPE_F32, 0, NULL, (double[]){3}));
  float ten = 10;
  Watch watch = {middle, 0, {.type = DTYPE_F32, .data = &ten}};
  t->options = (EvalOptions){.observe = record, .wants = is_watched, .substitute = replace, .user = &watch};
  trial_run(t, (Value *[]){op_binary_number(t->g, SCALAR_ADD, middle, 1)}, 1);
  assert_same_number(watch.seen, -3);
  assert_same_number(ten, 10);
  assert_elements(t->outputs, ELEMENTS(11));
}

static void precision_is_simulated_only_on_request(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input_of(t, DTYPE_F32, DIMS(1, 1), (double[]){2049.5});
  Value *stored = op_unary(t->g, SCALAR_NEG, x), *product = op_matmul(t->g, x, x);
  stored->storage = DTYPE_BF16;
  product->node->arithmetic = ARITHMETIC_TF32;
  trial_run(t, (Value *[]){op_unary(t->g, SCALAR_ABS, stored), product}, 2);
  assert_elements(&t->outputs[0], ELEMENTS(2049.5));
  t->options.simulate_precision = true;
  trial_rerun(t);
  assert_elements(&t->outputs[0], ELEMENTS(2048));
  assert_elements(&t->outputs[1], ELEMENTS(2050 * 2050));
}

static void only_constants_fold(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Graph *g = t->g;
  HostTensor result;
  Value *counts = op_iota(g, size_of(20000)), *squares = op_mul(g, counts, counts);
  assert_true(eval_constant(arena, squares, 20000, &result));
  assert_same_number(element_of(&result, 19999), 19999.0 * 19999);
  assert_false(eval_constant(arena, op_reduce(g, squares, REDUCE_SUM, 1), 19999, &result));

  Value *found = op_compact(g, op_binary_number(g, SCALAR_LT, squares, 5));
  assert_true(eval_constant(arena, op_add(g, found, found), 20000, &result));
  assert_elements(&result, ELEMENTS(0, 2, 4));

  const Size batch = size_of_atom(symbol_create(g->module->sizes, "batch", 1, 8, false));
  assert_false(eval_constant(arena, op_size(g, batch), 100, &result));
  assert_false(eval_constant(arena, op_iota(g, batch), 100, &result));
  assert_false(eval_constant(arena, op_add(g, counts, trial_input(t, DTYPE_I64, 0, NULL)), 20000, &result));
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(loops_grow_values_and_stack_slices),
                                     UNIT_TEST(a_loop_does_not_overwrite_what_it_reads_again),
                                     UNIT_TEST(branches_decide_extents),
                                     UNIT_TEST(bad_sizes_stop_the_run),
                                     UNIT_TEST(runs_use_their_memory_again),
                                     UNIT_TEST(a_value_is_seen_and_then_replaced),
                                     UNIT_TEST(precision_is_simulated_only_on_request),
                                     UNIT_TEST(only_constants_fold)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
