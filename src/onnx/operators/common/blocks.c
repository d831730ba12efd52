#include "onnx/operators/common/blocks.h"

#include <inttypes.h>

#include "ir/weight.h"

int attribute_bits(Lowering *l, const char *name, int absent) {
  const int64_t bits = attribute_int(l, name, absent);
  if (bits != 2 && bits != 4 && bits != 8)
    fail(FERRULE_UNSUPPORTED, "%s is %" PRId64 ", and only 2, 4 and 8 are supported", name, bits);
  return (int)bits;
}

// Two bits are held as four.
static Value *unpack_pairs(Graph *g, Value *bytes) {
  static const uint8_t shifts[] = {0, 2, 4, 6};
  const int last = bytes->shape.rank - 1;
  Value *shifted = op_binary(g, SCALAR_SHR, op_unsqueeze(g, bytes, last + 1),
                             op_constant(g, DTYPE_U8, &SHAPE(size_of(COUNT_OF(shifts))), shifts));
  const Shape shape = shape_with(bytes->shape, last, size_times(extent(bytes, last), COUNT_OF(shifts)));
  return op_reshape(g, op_cast(g, op_binary_number(g, SCALAR_AND, shifted, 3), DTYPE_U4), &shape);
}

Value *unpack_codes(Graph *g, Value *bytes, int bits, Size count) {
  if (bytes->type != DTYPE_U8 || !bytes->shape.rank) INVALID("packed values must be a tensor of uint8");
  Value *codes = bits == 8 ? bytes : bits == 4 ? op_unpack_nibbles(g, bytes, DTYPE_U4) : unpack_pairs(g, bytes);
  op_check(g, size_less(count, size_plus(extent(codes, -1), 1)), "there are too few packed values");
  return part_of(g, codes, codes->shape.rank - 1, size_of(0), count);
}

Value *spread_over_blocks(Graph *g, Value *parameter, int axis, int64_t block, Size size) {
  op_check_equal(g, extent(parameter, axis), size_ceil_div(size, size_of(block)),
                 "the numbers of scales and of blocks");
  return part_of(g, repeat_each(g, parameter, axis, size_of(block)), axis, size_of(0), size);
}

Value *dequantise_blocks(Graph *g, Value *codes, Value *scales, Value *zero_points, int usual_zero_point, int axis,
                         int64_t block) {
  const Size size = extent(codes, axis);
  scales = spread_over_blocks(g, op_cast(g, scales, DTYPE_F32), axis, block, size);
  zero_points =
      zero_points ? spread_over_blocks(g, zero_points, axis, block, size) : op_number(g, codes->type, usual_zero_point);
  if (zero_points->type == codes->type) return op_dequantize(g, codes, scales, zero_points);
  return op_mul(g, op_sub(g, op_cast(g, codes, DTYPE_F32), op_cast(g, zero_points, DTYPE_F32)), scales);
}
