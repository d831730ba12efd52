// Pack and Unpack. Both are changes of base: from codes to groups, from groups to bits, and from bits to words.
#include <inttypes.h>

#include "onnx/operators/common/shorthand.h"

typedef struct Packing {
  int64_t radix, group_size;
  int64_t group_bits;
} Packing;

static Packing read_packing(Lowering *l) {
  if (has_attribute(l, "bits") == has_attribute(l, "radix")) INVALID("exactly one of bits and radix must be given");
  if (has_attribute(l, "bits")) {
    const int64_t bits = positive_attribute(l, "bits", 0);
    if (bits > 8) INVALID("bits is %" PRId64 ", and must be from 1 to 8", bits);
    return (Packing){INT64_C(1) << bits, 1, bits};
  }
  Packing packing = {positive_attribute(l, "radix", 0), positive_attribute(l, "group_size", 0), 0};
  if (packing.radix < 2 || packing.radix > 256) INVALID("the radix must be from 2 to 256");
  int64_t values = 1;
  for (int64_t i = 0; i < packing.group_size; ++i)
    if (__builtin_mul_overflow(values, packing.radix, &values)) INVALID("a group does not fit in 63 bits");
  while ((values - 1) >> packing.group_bits) ++packing.group_bits;
  return packing;
}

// int64 [count]: 1, base, base^2, ...
static Value *place_values(Graph *g, int64_t base, int64_t count) {
  int64_t *powers = arena_new(g->module->arena, int64_t, count);
  for (int64_t i = 0; i < count; ++i) powers[i] = i ? powers[i - 1] * base : 1;
  return op_constant(g, DTYPE_I64, &SHAPE(size_of(count)), powers);
}

// Along the last axis, makes `numbers` numbers of `count` digits each, the least significant first.
static Value *join_digits(Graph *g, Value *digits, int64_t base, int64_t count, Size numbers) {
  const int last = digits->shape.rank - 1;
  const Shape shape = shape_join(shape_with(digits->shape, last, numbers), SHAPE(size_of(count)));
  digits = op_reshape(g, fit_axis(g, digits, last, size_times(numbers, count), 0), &shape);
  Value *terms = op_mul(g, digits, place_values(g, base, count));
  return op_squeeze(g, op_reduce(g, terms, REDUCE_SUM, 1u << (last + 1)), last + 1);
}

static Value *split_digits(Graph *g, Value *numbers, int64_t base, int64_t count) {
  const int last = numbers->shape.rank - 1;
  Value *shifted = op_div(g, op_unsqueeze(g, numbers, last + 1), place_values(g, base, count));
  const Shape shape = shape_with(numbers->shape, last, size_times(extent(numbers, last), count));
  return op_reshape(g, with_size(g, SCALAR_REM, shifted, size_of(base)), &shape);
}

static int64_t word_bits(DType type) {
  if (type != DTYPE_U8 && type != DTYPE_U32) INVALID("words are uint8 or uint32, not %s", dtype_name(type));
  return 8 * (int64_t)dtype_bytes(type);
}

static void lower_pack(Lowering *l) {
  Graph *g = l->g;
  const Packing packing = read_packing(l);
  const DType type = attribute_dtype(l, "output_type", DTYPE_U8);
  Value *x = op_cast(g, input(l, 0), DTYPE_I64);
  const int last = x->shape.rank - 1, axis = attribute_axis(l, "axis", -1, x->shape.rank);
  const Size groups = size_ceil_div(extent(x, axis), size_of(packing.group_size));
  x = join_digits(g, move_axis(g, x, axis, last), packing.radix, packing.group_size, groups);
  x = split_digits(g, x, 2, packing.group_bits);
  x = join_digits(g, x, 2, word_bits(type), size_ceil_div(extent(x, last), size_of(word_bits(type))));
  set_output(l, 0, op_cast(g, move_axis(g, x, last, axis), type));
}

static void lower_unpack(Lowering *l) {
  Graph *g = l->g;
  const Packing packing = read_packing(l);
  const int64_t bits = word_bits(input(l, 0)->type);
  Value *x = op_cast(g, input(l, 0), DTYPE_I64);
  const int last = x->shape.rank - 1, axis = attribute_axis(l, "axis", -1, x->shape.rank);
  const Size count = input_size(l, 1, "the count", 0, MOST_EXTENT);
  const Size groups = size_ceil_div(count, size_of(packing.group_size));
  op_check_equal(g, extent(x, axis), size_ceil_div(size_times(groups, packing.group_bits), size_of(bits)),
                 "the words that there are and that the count needs");
  x = join_digits(g, split_digits(g, move_axis(g, x, axis, last), 2, bits), 2, packing.group_bits, groups);
  x = fit_axis(g, split_digits(g, x, packing.radix, packing.group_size), last, count, 0);
  set_output(l, 0, op_cast(g, move_axis(g, x, last, axis), DTYPE_U8));
}

const Operator packing_operators[] = {
    {"Pack", 29, .lower = lower_pack},
    {"Unpack", 29, .lower = lower_unpack},
    {0},
};
