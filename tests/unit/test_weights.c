// Weights that stay expressions: reading parts of them, and what is known of their form.
#include "rewriting.h"

#include "eval/eval.h"
#include "eval/weight.h"

static Value *seeded(Graph *g, DType type, Shape shape) {
  const int64_t count = shape_count(&shape).constant;
  void *data = arena_alloc(g->module->arena, (size_t)count, (size_t)dtype_bytes(type));
  uint64_t state = (uint64_t)g->module->value_count;
  for (int64_t i = 0; i < count; ++i)
    if (dtype_is_float(type))
      element_set_double(type, data, i, (double)(random_next(&state) % 2001) / 1000 - 1);
    else
      element_set_int(type, data, i, (int64_t)(random_next(&state) % 256));
  return op_constant(g, type, &shape, data);
}

static Value *halves(Graph *g, Shape shape) { return op_cast(g, seeded(g, DTYPE_F16, shape), DTYPE_F32); }

// [depth, columns], from 4-bit codes that lie as [columns, blocks, block], and of which the last block may be cut.
static Value *in_blocks(Graph *g, int64_t depth, int64_t columns, int64_t block) {
  const int64_t blocks = ceil_div(depth, block);
  Value *codes = op_unpack_nibbles(g, seeded(g, DTYPE_U8, DIMS(columns, blocks, block / 2)), DTYPE_U4);
  Value *zero_points = op_unpack_nibbles(g, seeded(g, DTYPE_U8, DIMS(columns, blocks / 2)), DTYPE_U4);
  Value *w = op_dequantize(g, codes, halves(g, DIMS(columns, blocks, 1)), op_unsqueeze(g, zero_points, 2));
  w = op_slice(g, reshaped(g, w, DIMS(columns, blocks * block)), 1, size_of(0), size_of(depth), size_of(1));
  return op_swap_axes(g, w, 0, 1);
}

static Value *repeated_rows(Graph *g, Value *few, int64_t block) {
  const int64_t rows = few->shape.dims[0].constant, columns = few->shape.dims[1].constant;
  const Shape spread = DIMS(rows, block, columns);
  return reshaped(g, op_broadcast(g, op_unsqueeze(g, few, 1), &spread), DIMS(rows * block, columns));
}

enum { WIDENED, SCALED, BLOCKS, CUT_BLOCKS, BY_HAND, PER_COLUMN, JOINED, UNEQUAL, TABLE, SCRAMBLED, KINDS };

static Value *weight_of_kind(Graph *g, int kind) {
  switch (kind) {
  case WIDENED: return op_swap_axes(g, halves(g, DIMS(24, 64)), 0, 1);
  case SCALED: return op_mul(g, halves(g, DIMS(64, 24)), halves(g, DIMS(64, 1)));
  case BLOCKS: return in_blocks(g, 64, 24, 16);
  case CUT_BLOCKS: return in_blocks(g, 56, 24, 16);
  case BY_HAND: {
    Value *codes = op_cast(g, op_cast(g, seeded(g, DTYPE_I8, DIMS(64, 24)), DTYPE_F16), DTYPE_F32);
    return op_mul(g, op_mul(g, repeated_rows(g, halves(g, DIMS(2, 24)), 32), codes), halves(g, DIMS(24)));
  }
  case PER_COLUMN:
    return op_dequantize(g, seeded(g, DTYPE_I8, DIMS(64, 24)), halves(g, DIMS(24)), op_number(g, DTYPE_I8, 0));
  case JOINED: return op_concat(g, (Value *[]){in_blocks(g, 64, 8, 32), in_blocks(g, 64, 16, 16)}, 2, 1);
  case UNEQUAL: return op_concat(g, (Value *[]){in_blocks(g, 64, 8, 32), halves(g, DIMS(64, 3))}, 2, 1);
  case TABLE: {
    Value *codes = op_unpack_nibbles(g, seeded(g, DTYPE_U8, DIMS(64, 12)), DTYPE_U4);
    Value *levels = op_take(g, seeded(g, DTYPE_F32, DIMS(16)), op_cast(g, codes, DTYPE_I32), 0);
    return op_add(g, levels, op_cast(g, op_iota(g, size_of(24)), DTYPE_F32));
  }
  default: { // views that do not compose, at offsets that fit nothing
    Value *w = op_swap_axes(g, op_mul(g, halves(g, DIMS(35, 11, 4)), halves(g, DIMS(11, 1))), 0, 1);
    w = op_slice(g, reshaped(g, w, DIMS(1540)), 0, size_of(1538), size_of(1536), size_of(-1));
    return op_swap_axes(g, reshaped(g, w, DIMS(48, 32)), 0, 1);
  }
  }
}

// Returns [columns][rows] of a part.
static const float *read_part(Arena *arena, Value *w, WeightField field, WeightPart part, int64_t rows,
                              int64_t columns) {
  Tensor to = tensor_swap_axes(tensor_shaped(DTYPE_F32, 2, (int64_t[]){columns, rows}), 0, 1);
  to.data = arena_alloc(arena, (size_t)(rows * columns), sizeof(float));
  weight_read(memory_create(arena), w, field, &part, &to);
  return (const float *)to.data;
}

static void any_part_has_the_bits_of_the_whole(Arena *arena) {
  uint64_t state = 1;
  for (int kind = 0; kind < KINDS; ++kind) {
    Value *w = weight_of_kind(module_create(arena)->graph, kind);
    HostTensor whole;
    assert_true(eval_constant(arena, w, INT64_MAX, &whole));
    assert_true(value_is_weight(w));
    const float *expected = whole.data;
    for (int trial = 0; trial < 40; ++trial) {
      WeightPart part = {0};
      int64_t counts[2];
      for (int axis = 0; axis < 2; ++axis) {
        part.start[axis] = trial ? (int64_t)(random_next(&state) % (uint64_t)whole.dims[axis]) : 0;
        part.step[axis] = trial % 4 == 3 ? 3 : 1;
        counts[axis] = ceil_div(whole.dims[axis] - part.start[axis], part.step[axis]);
        if (trial) counts[axis] = 1 + (int64_t)(random_next(&state) % (uint64_t)counts[axis]);
      }
      const float *read = read_part(arena, w, WEIGHT_VALUES, part, counts[0], counts[1]);
      for (int64_t i = 0; i < counts[0] * counts[1]; ++i) {
        const int64_t row = part.start[0] + i % counts[0] * part.step[0],
                      column = part.start[1] + i / counts[0] * part.step[1];
        assert_memory_equal(&read[i], &expected[row * whole.dims[1] + column], sizeof(float));
      }
    }
  }
}

static void quantised_weights_show_their_codes_scales_and_blocks(Arena *arena) {
  static const struct {
    DType type;
    int64_t block; // 0 if it is not quantised
  } forms[KINDS] = {[WIDENED] = {DTYPE_F16, 0},    [SCALED] = {DTYPE_F32, 0},  [BLOCKS] = {DTYPE_U4, 16},
                    [CUT_BLOCKS] = {DTYPE_U4, 16}, [BY_HAND] = {DTYPE_I8, 32}, [PER_COLUMN] = {DTYPE_I8, 64},
                    [JOINED] = {DTYPE_U4, 16},     [UNEQUAL] = {DTYPE_F32, 0}, [TABLE] = {DTYPE_F32, 0},
                    [SCRAMBLED] = {DTYPE_F32, 0}};
  for (int kind = 0; kind < KINDS; ++kind) {
    Value *w = weight_of_kind(module_create(arena)->graph, kind);
    const WeightForm form = weight_form(w);
    const int64_t rows = w->shape.dims[0].constant, columns = w->shape.dims[1].constant, block = forms[kind].block;
    assert_int_equal(form.type, forms[kind].type);
    assert_int_equal(form.quantised ? weight_block(w, 0) : 0, block);
    if (!block) continue;
    const int64_t blocks = ceil_div(rows, block);
    const WeightPart all = {0}, firsts = {.step = {block}};
    const float *values = read_part(arena, w, WEIGHT_VALUES, all, rows, columns);
    const float *codes = read_part(arena, w, WEIGHT_CODES, all, rows, columns);
    const float *scales = read_part(arena, w, WEIGHT_SCALES, firsts, blocks, columns);
    const float *zero_points = read_part(arena, w, WEIGHT_ZERO_POINTS, firsts, blocks, columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t own = i / rows * blocks + i % rows / block;
      assert_true(codes[i] == rintf(codes[i]) && (form.has_zero_points || zero_points[own] == 0));
      assert_true(fabsf((codes[i] - zero_points[own]) * scales[own] - values[i]) <= 1e-6F * fabsf(values[i]));
    }
  }
}

static void what_varies_or_outgrows_its_constants_is_no_weight(Arena *arena) {
  Graph *g = module_create(arena)->graph;
  Value *w = halves(g, DIMS(64, 64));
  assert_false(value_is_weight(op_mul(g, w, input_of(g, DTYPE_F32, DIMS(64)))));
  assert_false(value_is_weight(op_mul(g, halves(g, DIMS(64, 1)), halves(g, DIMS(64)))));
  assert_false(value_is_weight(op_reduce(g, w, REDUCE_SUM, 1)));
  assert_true(value_is_weight(op_broadcast(g, w, &SHAPE(varying_size(g), size_of(64), size_of(64)))));
  assert_true(value_is_weight(op_capture(graph_create_body(g), w)));
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(any_part_has_the_bits_of_the_whole),
                                     UNIT_TEST(quantised_weights_show_their_codes_scales_and_blocks),
                                     UNIT_TEST(what_varies_or_outgrows_its_constants_is_no_weight)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
