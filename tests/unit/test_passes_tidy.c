// The passes that remove and simplify, and the verifier.
#include "ir/print.h"
#include "ir/verify.h"
#include "rewriting.h"

static const PassOptions plain = {0};

static Value *identities(Graph *g, int variant) {
  Value *x = input_of(g, DTYPE_F32, DIMS(8));
  switch (variant) {
  case 0: return op_binary_number(g, SCALAR_DIV, op_mul(g, op_number(g, DTYPE_F32, 1), x), 1);
  case 1: return op_binary_number(g, SCALAR_SUB, op_binary_number(g, SCALAR_ADD, x, -0.0), 0);
  case 2: return op_cast(g, op_cast(g, op_unary(g, SCALAR_NEG, op_unary(g, SCALAR_NEG, x)), DTYPE_F64), DTYPE_F32);
  case 3: return op_binary_number(g, SCALAR_MIN, op_binary_number(g, SCALAR_MAX, x, -INFINITY), INFINITY);
  case 4: return op_select(g, op_integer(g, DTYPE_BOOL, 0), op_unary(g, SCALAR_EXP, x), x);
  // These only look like identities.
  case 5: return op_binary_number(g, SCALAR_ADD, x, 0);
  case 6: return op_binary_number(g, SCALAR_MUL, x, 0);
  case 7: return op_sub(g, x, x);
  case 8: return op_cast(g, op_cast(g, x, DTYPE_F16), DTYPE_F32);
  case 9: return op_cast(g, op_cast(g, x, DTYPE_I32), DTYPE_F32);
  case 10: return op_div(g, op_number(g, DTYPE_F32, 1), x);
  default: return op_cast(g, op_cast(g, op_cast(g, x, DTYPE_I32), DTYPE_U8), DTYPE_I32);
  }
}

static void only_exact_identities_go(Arena *arena) {
  for (int variant = 0; variant < 12; ++variant)
    assert_int_equal(count_ops(rewritten(arena, identities, variant, plain, 0), OP_MAP) == 0, variant < 5);
}

static Value *power(Graph *g, int variant) {
  static const double exponents[] = {1, 2, 3, 0.5, -0.5, -1, 2.5};
  return op_binary_number(g, SCALAR_POW, input_of(g, DTYPE_F32, DIMS(8)), exponents[variant]);
}

static void small_powers_are_spelled_out(Arena *arena) {
  for (int variant = 0; variant < 7; ++variant)
    assert_int_equal(count_maps(rewritten(arena, power, variant, plain, 1e-7), SCALAR_POW), variant == 6);
}

// Odd variants differ from the even one before in one attribute of the second node.
static Value *twins(Graph *g, int variant) {
  Value *x = input_of(g, DTYPE_F32, DIMS(1, 4, 4)), *both[2];
  for (int i = 0; i < 2; ++i) {
    const bool other = i && variant % 2;
    const PoolAttributes pool = {REDUCE_MAX, {1, {2}, {1}, {1}, {size_of(other)}}};
    name_next(g, i ? "second" : "first");
    switch (variant / 2) {
    case 0: both[i] = op_scan(g, x, (ScanAttributes){REDUCE_SUM, 1, false, other}); break;
    case 1: both[i] = op_sort(g, x, 2, other); break;
    case 2: both[i] = op_softmax(g, x, 1 + other); break;
    case 3: both[i] = op_window(g, x, &pool, (Size[]){size_of(3)}); break;
    case 4: both[i] = op_arg_reduce(g, x, REDUCE_ARGMAX, 1, other); break;
    default: both[i] = op_binary_number(g, SCALAR_MUL, x, other ? -0.0 : 0.0); break;
    }
  }
  return op_concat(g, both, 2, 0);
}

static void only_equal_nodes_are_shared(Arena *arena) {
  for (int variant = 0; variant < 12; ++variant) {
    Value *const *parts = result_of(rewritten(arena, twins, variant, plain, 0))->node->inputs;
    assert_int_equal(parts[0] != parts[1], variant % 2);
    assert_true(has_source(parts[0]->node, "first") && has_source(parts[1]->node, "second"));
  }
}

static Value *counted_by_data(Graph *g, int variant) {
  Value *found = op_compact(g, input_of(g, DTYPE_BOOL, DIMS(6)));
  return op_iota(g, variant ? found->shape.dims[0] : size_of(3));
}

static void a_node_lives_while_its_size_is_used(Arena *arena) {
  for (int variant = 0; variant < 2; ++variant)
    assert_int_equal(count_ops(rewritten(arena, counted_by_data, variant, plain, 0), OP_COMPACT), variant);
}

static int64_t constant_elements(const Module *module) {
  int64_t count = 0;
  for_each_node (node, module->graph)
    count += node->op == OP_CONSTANT ? shape_count(&node->outputs[0]->shape).constant : 0;
  return count;
}

static Value *constant_work(Graph *g, int variant) {
  Value *x = input_of(g, DTYPE_F32, DIMS(400, 400)), *row = weights_of(g, DIMS(400));
  if (variant == 0) return op_add(g, x, op_unary(g, SCALAR_EXP, op_broadcast(g, row, &x->shape)));
  if (variant == 1) return op_add(g, x, op_mul(g, row, weights_of(g, DIMS(400, 1))));
  Value *zero = op_integer(g, DTYPE_I8, 0), *scale = op_number(g, DTYPE_F32, 0.01);
  return op_add(g, x, op_dequantize(g, op_quantize(g, row, scale, zero, true), scale, zero));
}

static void folding_keeps_constants_small(Arena *arena) {
  const Module *repeated = rewritten(arena, constant_work, 0, plain, 1e-7);
  assert_int_equal(count_ops(repeated, OP_MAP), 1);
  assert_int_equal(constant_elements(repeated), 400);
  assert_int_equal(constant_elements(rewritten(arena, constant_work, 1, plain, 1e-7)), 800);
  const Module *quantized = rewritten(arena, constant_work, 2, plain, 0);
  assert_int_equal(count_ops(quantized, OP_QUANTIZE) + count_ops(quantized, OP_DEQUANTIZE), 0);
  assert_int_equal(constant_elements(quantized), 400);
}

static Value *gather_by_positions(Graph *g, int variant) {
  const Size n = varying_size(g);
  Value *x = input_of(g, DTYPE_F32, SHAPE(size_times(n, 3)));
  Value *rows = op_mul(g, op_iota_along(g, size_of(3), 0, 2), op_size(g, n));
  return op_take(g, x, op_binary_number(g, SCALAR_ADD, op_add(g, rows, op_iota(g, n)), variant), 0);
}

static void a_gather_within_bounds_becomes_a_view(Arena *arena) {
  for (int shift = -1; shift <= 1; ++shift)
    assert_int_equal(count_ops(rewritten(arena, gather_by_positions, shift, plain, 0), OP_GATHER), shift != 0);
}

static Value *slice_of_parts(Graph *g, int start) {
  Value *parts[] = {input_of(g, DTYPE_F32, DIMS(2, 3, 2)), input_of(g, DTYPE_F32, DIMS(2, 4, 2))};
  return op_swap_axes(g, op_slice(g, op_concat(g, parts, 2, 1), 1, size_of(start), size_of(2), size_of(1)), 0, 2);
}

static void a_slice_of_one_part_skips_the_concatenation(Arena *arena) {
  for (int start = 0; start < 6; ++start)
    assert_int_equal(count_ops(rewritten(arena, slice_of_parts, start, plain, 0), OP_CONCAT), start == 2);
}

static Value *branches(Graph *g, int variant) {
  Value *x = input_of(g, DTYPE_F32, DIMS(8));
  Graph *bodies[] = {graph_create_body(g), graph_create_body(g)};
  for (int i = 0; i < 2; ++i) {
    Value *one = op_unary(bodies[i], SCALAR_EXP, op_number(bodies[i], DTYPE_F32, variant));
    op_output(bodies[i], (Value *[]){op_mul(bodies[i], x, one)}, 1);
  }
  return op_if(g, input_of(g, DTYPE_BOOL, (Shape){0}), bodies[0], bodies[1])->outputs[0];
}

static void bodies_are_rewritten(Arena *arena) {
  const Node *node = find_op(rewritten(arena, branches, 0, GPU(PRECISION_FP16), 0), OP_IF, 0);
  for (int i = 0; i < 2; ++i) assert_true(value_is(graph_output(node->bodies[i])->inputs[0], OP_INPUT));
}

enum { INDEPENDENT_READ, READ_OF_A_READ_SIZE, READ_OF_A_SUM };

static Value *reads_in_a_loop(Graph *g, int variant) {
  Value *x = input_of(g, DTYPE_F32, DIMS(3));
  LoopBuilder loop = loop_begin(g, size_of(2), false);
  Graph *body = loop.body;
  Value *carried = loop_carry(&loop, x, 0);
  Value *signs = op_cast(body, op_binary_number(body, SCALAR_LT, carried, 0), DTYPE_I64);
  Value *counts = op_binary_number(body, SCALAR_ADD, signs, 2);
  Size first, second;
  op_read(body, op_reduce(body, counts, REDUCE_MIN, 1), "first", 0, 20, &first);
  Value *most = op_reduce(body, counts, variant == READ_OF_A_SUM ? REDUCE_SUM : REDUCE_MAX, 1);
  op_read(body, op_add(body, most, op_size(body, variant == READ_OF_A_READ_SIZE ? first : size_of(4))), "second", 0, 20,
          &second);
  Value *step = op_cast(body, op_size(body, size_sub(size_times(first, 3), second)), DTYPE_F32);
  op_output(body, (Value *[]){op_add(body, carried, step)}, 1);
  return loop_end(&loop)->outputs[0];
}

static void a_loop_reads_independent_sizes_at_once(Arena *arena) {
  for (int variant = INDEPENDENT_READ; variant <= READ_OF_A_SUM; ++variant) {
    const Node *loop = find_op(rewritten(arena, reads_in_a_loop, variant, GPU(PRECISION_FP32), 0), OP_LOOP, 0);
    int reads = 0;
    for_each_node (node, loop->bodies[0]) reads += node->op == OP_READ;
    assert_int_equal(reads, variant == INDEPENDENT_READ ? 1 : 2);
  }
}

static Value *long_chains(Graph *g, int length) {
  Value *x = input_of(g, DTYPE_F32, DIMS(2, 2)), *constant = weights_of(g, DIMS(2, 2));
  for (int i = 0; i < length; ++i) {
    name_next(g, "link");
    constant = op_unary(g, SCALAR_SIN, constant);
    x = op_binary_number(g, SCALAR_MUL, op_unary(g, SCALAR_COS, x), 1);
  }
  return op_add(g, x, constant);
}

static void a_very_long_graph_is_handled(Arena *arena) {
  Module *module = built(arena, long_chains, 20000);
  passes_run(module, &GPU(PRECISION_FP16));
  assert_int_equal(count_ops(module, OP_MAP), 20001);
}

static void disable_nonsense(void *arena) {
  passes_run(built(arena, power, 0), &(PassOptions){.disabled = "fold,nope"});
}

static void an_unknown_pass_is_refused(Arena *arena) {
  assert_fails(disable_nonsense, arena, FERRULE_INVALID_ARGUMENT, "there is no pass 'nope'");
}

static void verify(void *module) { module_verify(module); }

static void the_verifier_finds_faults(Arena *arena) {
  Module *module = built(arena, power, 1);
  node_move_before(find_op(module, OP_MAP, 0), module->graph->first);
  assert_fails(verify, module, FERRULE_INTERNAL_ERROR, "read before it is made");
  module = built(arena, power, 1);
  result_of(module)->shape = DIMS(9);
  assert_fails(verify, module, FERRULE_INTERNAL_ERROR, "the shapes differ");
  module = built(arena, power, 1);
  find_op(module, OP_VIEW, 0)->as.view.strides[0] = size_of(1);
  assert_fails(verify, module, FERRULE_INTERNAL_ERROR, "a view leaves its source");
  module = built(arena, counted_by_data, 1);
  node_remove(find_op(module, OP_COMPACT, 0));
  assert_fails(verify, module, FERRULE_INTERNAL_ERROR, "a late size is used where it has no value");
}

static void a_graph_prints(Arena *arena) {
  Text text = {.arena = arena};
  module_print(&text, built(arena, power, 1));
  assert_string_equal(text_string(&text), "%0 = input : float32[8]\n"
                                          "%1 = constant {2} : float32[]\n"
                                          "%2 = view %1 strides(0) : float32[8]\n"
                                          "%3 = map.pow %0, %2 : float32[8]\n"
                                          "output %3\n");
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(only_exact_identities_go),
                                     UNIT_TEST(small_powers_are_spelled_out),
                                     UNIT_TEST(only_equal_nodes_are_shared),
                                     UNIT_TEST(a_node_lives_while_its_size_is_used),
                                     UNIT_TEST(folding_keeps_constants_small),
                                     UNIT_TEST(a_gather_within_bounds_becomes_a_view),
                                     UNIT_TEST(a_slice_of_one_part_skips_the_concatenation),
                                     UNIT_TEST(bodies_are_rewritten),
                                     UNIT_TEST(a_loop_reads_independent_sizes_at_once),
                                     UNIT_TEST(a_very_long_graph_is_handled),
                                     UNIT_TEST(an_unknown_pass_is_refused),
                                     UNIT_TEST(the_verifier_finds_faults),
                                     UNIT_TEST(a_graph_prints)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
