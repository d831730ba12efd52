// ONNX Runtime's operators on weights that are quantised in blocks. Each spells out its weights as an expression over
// the file's own bytes, which a kernel then packs without widening them: see ir/weight.h.
#include <inttypes.h>

#include "ir/weight.h"
#include "onnx/operators/common/blocks.h"

static Value *reshaped_input(Lowering *l, int index, Shape shape, const char *what) {
  Value *x = input(l, index);
  op_check_equal(l->g, shape_count(&x->shape), shape_count(&shape), what);
  return op_reshape(l->g, x, &shape);
}

static Value *times_transposed(Graph *g, Value *x, Value *weights) {
  return matrix_product(g, x, op_swap_axes(g, weights, 0, 1));
}

static void lower_matmul_nbits(Lowering *l) {
  enum { ROWS, CODES, SCALES, ZERO_POINTS, GROUPS, BIAS };
  Graph *g = l->g;
  const Size depth = size_of(positive_attribute(l, "K", 0)), columns = size_of(positive_attribute(l, "N", 0));
  const int64_t block = positive_attribute(l, "block_size", 0);
  const int bits = attribute_bits(l, "bits", 4);
  ignore_attribute(l, "accuracy_level"); // it only allows a coarser type for the rows
  if (attribute_int(l, "weight_prepacked", 0))
    fail(FERRULE_UNSUPPORTED,
         "the weights are prepacked for ONNX Runtime's CUDA kernels: export the model without that");
  if (block * bits % 8) INVALID("a block of %" PRId64 " values is not a whole number of bytes", block);
  const Size blocks = size_ceil_div(depth, size_of(block));
  Value *bytes = reshaped_input(l, CODES, SHAPE(columns, size_times(blocks, block * bits / 8)),
                                "the bytes of B and those that K, N and block_size give");
  Value *codes = unpack_codes(g, bytes, bits, depth);
  Value *scales = reshaped_input(l, SCALES, SHAPE(columns, blocks), "the numbers of scales and of blocks");
  Value *zero_points = optional_input(l, ZERO_POINTS);
  if (zero_points) {
    const bool packed = zero_points->type == DTYPE_U8;
    const Size width = packed ? size_ceil_div(size_times(blocks, bits), size_of(8)) : blocks;
    zero_points = reshaped_input(l, ZERO_POINTS, SHAPE(columns, width), "the numbers of zero points and of blocks");
    if (packed) zero_points = unpack_codes(g, zero_points, bits, blocks);
  }
  // With group indices, each channel says which block's parameters it takes.
  if (has_input(l, GROUPS)) {
    Value *groups = expect_shape(g, fit_axis(g, input_of_rank(l, GROUPS, 1), 0, depth, 0), SHAPE(depth), "g_idx");
    scales = checking_indices(l, op_take(g, scales, groups, 1), GROUPS, SCALES);
    if (zero_points) zero_points = op_take(g, zero_points, groups, 1);
  }
  Value *weights =
      dequantise_blocks(g, codes, scales, zero_points, 1 << (bits - 1), 1, has_input(l, GROUPS) ? 1 : block);
  set_output(l, 0, sum_of(g, times_transposed(g, input(l, ROWS), weights), optional_input(l, BIAS)));
}

// The values of bitsandbytes' 4-bit float, and the quantiles of its 4-bit normal float.
static const float bnb_levels[2][16] = {{0, 0.0625f / 12, 8.f / 12, 1, 4.f / 12, 0.5f, 2.f / 12, 0.25f, -0.f,
                                         -0.0625f / 12, -8.f / 12, -1, -4.f / 12, -0.5f, -2.f / 12, -0.25f},
                                        {-1, -0.6961928f, -0.52507305f, -0.39491749f, -0.28444138f, -0.18477343f,
                                         -0.09105004f, 0, 0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f,
                                         0.562617f, 0.72295684f, 1}};

// The blocks run through the matrix [N, K] as through one line, and a byte's high half comes first.
static void lower_matmul_bnb4(Lowering *l) {
  enum { ROWS, CODES, SCALES };
  Graph *g = l->g;
  const Shape matrix = SHAPE(size_of(positive_attribute(l, "N", 0)), size_of(positive_attribute(l, "K", 0)));
  const int64_t block = positive_attribute(l, "block_size", 0), kind = required_int(l, "quant_type");
  ignore_attribute(l, "training_mode");
  if (kind < 0 || kind >= COUNT_OF(bnb_levels)) INVALID("quant_type is %" PRId64, kind);
  const Size count = shape_count(&matrix), pairs = size_ceil_div(count, size_of(2));
  Value *bytes = reshaped_input(l, CODES, SHAPE(pairs, ONE), "the bytes of B and those that K and N give");
  Value *codes = op_slice(g, unpack_codes(g, bytes, 4, size_of(2)), 1, ONE, size_of(2), size_of(-1));
  codes = op_reshape(g, part_of(g, flatten_all(g, codes), 0, size_of(0), count), &matrix);
  Value *levels =
      op_take(g, op_constant(g, DTYPE_F32, &SHAPE(size_of(16)), bnb_levels[kind]), op_cast(g, codes, DTYPE_I32), 0);
  Value *scales = spread_over_blocks(g, flatten_all(g, input(l, SCALES)), 0, block, count);
  Value *weights = op_mul(g, levels, op_reshape(g, scales, &matrix)), *x = input(l, ROWS);
  set_output(l, 0, attribute_int(l, "transB", 1) ? times_transposed(g, x, weights) : matrix_product(g, x, weights));
}

// Where the gathered axis is not the quantised one, only the chosen rows are ever unpacked. ONNX Runtime gives zeros
// for an index out of range, but that is a token which the vocabulary lacks, and a fault here as it is for Gather.
static void lower_gather_blocks(Lowering *l) {
  enum { CODES, INDICES, SCALES, ZERO_POINTS };
  Graph *g = l->g;
  Value *data = input_of_least_rank(l, CODES, 1), *indices = index_input(l, INDICES);
  const int rank = data->shape.rank, gathered = attribute_axis(l, "gather_axis", 0, rank);
  const int quantised = attribute_axis(l, "quantize_axis", 1, rank), given_bits = attribute_bits(l, "bits", 4);
  const int bits = data->type == DTYPE_U8 ? given_bits : 0;
  if (bits && (gathered || quantised != rank - 1 || rank < 2))
    INVALID("uint8 data is gathered along its first axis and quantised along its last");
  const Size size = size_times(extent(data, quantised), bits ? 8 / bits : 1);
  int64_t block = attribute_int(l, "block_size", 128);
  if (!block && dtype_is_float(data->type)) block = max_i64(constant_extent(size, "the quantised extent"), 1);
  if (block < 1 || block > INT32_MAX) INVALID("block_size is %" PRId64, block);

  Value *scales = op_cast(g, input_of_rank(l, SCALES, rank), DTYPE_F32);
  const Shape blocks = shape_with(data->shape, quantised, size_ceil_div(size, size_of(block)));
  scales = op_broadcast(g, scales, &blocks);
  Value *zero_points = has_input(l, ZERO_POINTS) ? input_of_rank(l, ZERO_POINTS, rank) : NULL;
  if (zero_points && zero_points->type != data->type) INVALID("the zero points and the data differ in type");
  if (zero_points && extent(zero_points, gathered).constant != extent(scales, gathered).constant)
    INVALID("the zero points and the scales differ in shape");
  const DType type = declared_type(l, SCALES);
  if (gathered == quantised) {
    Value *all = dequantise_blocks(g, data, scales, zero_points, 0, quantised, block);
    set_output_as(l, 0, checking_indices(l, op_take(g, all, indices, gathered), INDICES, CODES), type);
    return;
  }
  const int axis = quantised < gathered ? quantised : quantised + indices->shape.rank - 1;
  Value *codes = checking_indices(l, op_take(g, data, indices, gathered), INDICES, CODES);
  if (zero_points) zero_points = op_take(g, zero_points, indices, gathered);
  if (bits) codes = unpack_codes(g, codes, bits, size);
  if (bits && zero_points) zero_points = unpack_codes(g, zero_points, bits, blocks.dims[quantised]);
  scales = op_take(g, scales, indices, gathered);
  set_output_as(l, 0, dequantise_blocks(g, codes, scales, zero_points, bits ? 1 << (bits - 1) : 0, axis, block), type);
}

#define MICROSOFT .domain = "com.microsoft"

const Operator blockwise_operators[] = {
    {"GatherBlockQuantized", 1, .lower = lower_gather_blocks, MICROSOFT, .flags = TAKES_STORAGE_TYPES,
     .note = "An index out of range is a fault, as it is for Gather."},
    {"MatMulBnb4", 1, .lower = lower_matmul_bnb4, MICROSOFT},
    {"MatMulNBits", 1, .lower = lower_matmul_nbits, MICROSOFT,
     .note = "Without `weight_prepacked`. The rows are never quantised, whatever `accuracy_level` allows."},
    {0},
};
