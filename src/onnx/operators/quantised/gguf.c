// DequantizePacked: the block formats of GGUF files. Every tensor here is [blocks, n].
#include <string.h>

#include "onnx/operators/common/shorthand.h"

typedef struct Blocks {
  Graph *g;
  Value *bytes; // int32
} Blocks;

static Value *columns(Blocks b, Value *x, int start, int count) {
  return part_of(b.g, x, 1, size_of(start), size_of(count));
}
static Value *bytes_at(Blocks b, int offset, int count) { return columns(b, b.bytes, offset, count); }
static Value *joined(Blocks b, Value *first, Value *second) { return op_concat(b.g, (Value *[]){first, second}, 2, 1); }
static Value *above(Blocks b, Value *low, Value *high, int shift) {
  return op_add(b.g, low, times(b.g, high, 1 << shift));
}

static Value *signed_bytes(Blocks b, int offset, int count) {
  return op_bitcast(b.g, op_cast(b.g, bytes_at(b, offset, count), DTYPE_U8), DTYPE_I8);
}

static Value *word_at(Blocks b, int offset) { return above(b, bytes_at(b, offset, 1), bytes_at(b, offset + 1, 1), 8); }
static Value *half_at(Blocks b, int offset) {
  return op_bitcast(b.g, op_cast(b.g, word_at(b, offset), DTYPE_U16), DTYPE_F16);
}

// The fields of `bits` bits in `count` bytes. Each run of `run` bytes gives its lowest fields first, then the next.
static Value *fields(Blocks b, int offset, int count, int bits, int run) {
  Graph *g = b.g;
  const Size blocks = extent(b.bytes, 0);
  Value *runs = RESHAPED(g, bytes_at(b, offset, count), blocks, size_of(count / run), ONE, size_of(run));
  Value *shifts = times(g, op_cast(g, op_iota_along(g, size_of(8 / bits), 0, 2), DTYPE_I32), bits);
  Value *all = op_binary_number(g, SCALAR_AND, op_binary(g, SCALAR_SHR, runs, shifts), (1 << bits) - 1);
  return RESHAPED(g, all, blocks, size_of(count * 8 / bits));
}

static Value *spread(Blocks b, Value *few, const Value *many) {
  return repeat_each(b.g, op_cast(b.g, few, DTYPE_F32), 1, size_div(extent(many, 1), extent(few, 1)));
}

// Each scale serves an equal share of the codes, as does each offset.
static Value *scaled(Blocks b, Value *scales, Value *codes) {
  return op_mul(b.g, spread(b, scales, codes), op_cast(b.g, codes, DTYPE_F32));
}
static Value *raised(Blocks b, Value *x, Value *offsets) { return op_add(b.g, x, spread(b, offsets, x)); }
static Value *lowered(Blocks b, Value *x, Value *offsets) { return op_sub(b.g, x, spread(b, offsets, x)); }

static Value *looked_up(Blocks b, const float table[16], Value *codes) {
  return op_take(b.g, op_constant(b.g, DTYPE_F32, &SHAPE(size_of(16)), table), codes, 0);
}

static const float nonlinear_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const float doubled_float4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static Value *nibbles(Blocks b, int offset) { return fields(b, offset, 16, 4, 16); }
static Value *five_bits(Blocks b, int offset) {
  return above(b, nibbles(b, offset + 4), fields(b, offset, 4, 1, 1), 4);
}

static Value *q4_0(Blocks b) { return scaled(b, half_at(b, 0), plus(b.g, nibbles(b, 2), -8)); }
static Value *q4_1(Blocks b) { return raised(b, scaled(b, half_at(b, 0), nibbles(b, 4)), half_at(b, 2)); }
static Value *q5_0(Blocks b) { return scaled(b, half_at(b, 0), plus(b.g, five_bits(b, 2), -16)); }
static Value *q5_1(Blocks b) { return raised(b, scaled(b, half_at(b, 0), five_bits(b, 4)), half_at(b, 2)); }
static Value *q8_0(Blocks b) { return scaled(b, half_at(b, 0), signed_bytes(b, 2, 32)); }
static Value *q8_1(Blocks b) { return scaled(b, half_at(b, 0), signed_bytes(b, 4, 32)); }
static Value *q1_0(Blocks b) { return scaled(b, half_at(b, 0), plus(b.g, times(b.g, fields(b, 2, 16, 1, 1), 2), -1)); }
static Value *q2_0(Blocks b) { return scaled(b, half_at(b, 0), plus(b.g, fields(b, 2, 16, 2, 1), -1)); }
static Value *tq2_0(Blocks b) { return scaled(b, half_at(b, 64), plus(b.g, fields(b, 0, 64, 2, 32), -1)); }
static Value *iq4_nl(Blocks b) { return scaled(b, half_at(b, 0), looked_up(b, nonlinear_levels, nibbles(b, 2))); }

static Value *q8_k(Blocks b) {
  return scaled(b, op_bitcast(b.g, above(b, word_at(b, 0), word_at(b, 2), 16), DTYPE_F32), signed_bytes(b, 4, 256));
}

static Value *q2_k(Blocks b) {
  Value *pairs = nibbles(b, 0),
        *y = scaled(b, scaled(b, half_at(b, 80), columns(b, pairs, 0, 16)), fields(b, 16, 64, 2, 32));
  return lowered(b, y, scaled(b, half_at(b, 82), columns(b, pairs, 16, 16)));
}

static Value *q3_k(Blocks b) {
  Value *scales = plus(b.g, above(b, fields(b, 96, 8, 4, 8), fields(b, 104, 4, 2, 4), 4), -32);
  Value *codes = plus(b.g, above(b, fields(b, 32, 64, 2, 32), fields(b, 0, 32, 1, 32), 2), -4);
  return scaled(b, scaled(b, half_at(b, 108), scales), codes);
}

// Eight scales, or (`which` is 1) eight minima, of 6 bits: four in bytes of their own, and four in the bits left over.
static Value *six_bit_factors(Blocks b, int which) {
  Value *own = bytes_at(b, 4 + 4 * which, 4), *low = columns(b, fields(b, 12, 4, 4, 4), 4 * which, 4);
  Value *all = joined(b, op_binary_number(b.g, SCALAR_AND, own, 63),
                      above(b, low, op_binary_number(b.g, SCALAR_SHR, own, 6), 4));
  return scaled(b, half_at(b, 2 * which), all);
}

static Value *with_minima(Blocks b, Value *codes) {
  Value *y = scaled(b, six_bit_factors(b, 0), codes);
  return lowered(b, y, six_bit_factors(b, 1));
}

static Value *q4_k(Blocks b) { return with_minima(b, fields(b, 16, 128, 4, 32)); }
static Value *q5_k(Blocks b) {
  return with_minima(b, above(b, fields(b, 48, 128, 4, 32), fields(b, 16, 32, 1, 32), 4));
}

static Value *q6_k(Blocks b) {
  Value *codes = plus(b.g, above(b, fields(b, 0, 128, 4, 64), fields(b, 128, 64, 2, 32), 4), -32);
  return scaled(b, scaled(b, half_at(b, 208), signed_bytes(b, 192, 16)), codes);
}

static Value *iq4_xs(Blocks b) {
  Value *scales = plus(b.g, above(b, fields(b, 4, 4, 4, 1), fields(b, 2, 2, 2, 1), 4), -32);
  return scaled(b, scaled(b, half_at(b, 0), scales), looked_up(b, nonlinear_levels, fields(b, 8, 128, 4, 16)));
}

// A byte is a fraction of 256, whose leading digits in base 3 are the codes.
static Value *trits(Blocks b, int offset, int count, int digits) {
  Value *planes[5], *fraction = bytes_at(b, offset, count);
  for (int i = 0; i < digits; ++i) {
    Value *tripled = times(b.g, fraction, 3);
    planes[i] = op_binary_number(b.g, SCALAR_SHR, tripled, 8);
    fraction = op_binary_number(b.g, SCALAR_AND, tripled, 255);
  }
  return op_concat(b.g, planes, digits, 1);
}

static Value *tq1_0(Blocks b) {
  Value *codes = op_concat(b.g, (Value *[]){trits(b, 0, 32, 5), trits(b, 32, 16, 5), trits(b, 48, 4, 4)}, 3, 1);
  return scaled(b, half_at(b, 52), plus(b.g, codes, -1));
}

// The scale is 2^(byte - 128): a float32's exponent field, or for the two smallest a bit of its mantissa.
static Value *mxfp4(Blocks b) {
  Graph *g = b.g;
  Value *exponent = bytes_at(b, 0, 1), *tiny = op_binary(g, SCALAR_SHL, op_integer(g, DTYPE_I32, 1 << 21), exponent);
  Value *bits =
      op_select(g, op_binary_number(g, SCALAR_LT, exponent, 2), tiny, times(g, plus(g, exponent, -1), 1 << 23));
  return scaled(b, op_bitcast(g, bits, DTYPE_F32), looked_up(b, doubled_float4, nibbles(b, 1)));
}

// The scales are float8 without a sign. Their NaN means 0, except with the unused top bit set.
static Value *nvfp4(Blocks b) {
  Graph *g = b.g;
  Value *bytes = bytes_at(b, 0, 4), *magnitude = op_cast(g, op_binary_number(g, SCALAR_AND, bytes, 127), DTYPE_U8);
  Value *scales = op_cast(g, op_bitcast(g, magnitude, DTYPE_F8_E4M3FN), DTYPE_F32);
  scales =
      or_else(g, op_binary_number(g, SCALAR_NE, bytes, 127), or_else(g, is_equal(g, scales, scales), scales, 480), 0);
  return scaled(b, times(g, scales, 0.5), looked_up(b, doubled_float4, fields(b, 4, 32, 4, 8)));
}

static const struct {
  const char *name;
  int elements, bytes;
  Value *(*decode)(Blocks b);
} formats[] = {
#define FORMAT(name, elements, bytes)                                                                                  \
  { "gguf:" #name, elements, bytes, name }
    FORMAT(q4_0, 32, 18),   FORMAT(q4_1, 32, 20),     FORMAT(q5_0, 32, 22),   FORMAT(q5_1, 32, 24),
    FORMAT(q8_0, 32, 34),   FORMAT(q8_1, 32, 36),     FORMAT(q2_k, 256, 84),  FORMAT(q3_k, 256, 110),
    FORMAT(q4_k, 256, 144), FORMAT(q5_k, 256, 176),   FORMAT(q6_k, 256, 210), FORMAT(q8_k, 256, 292),
    FORMAT(iq4_nl, 32, 18), FORMAT(iq4_xs, 256, 136), FORMAT(tq1_0, 256, 54), FORMAT(tq2_0, 256, 66),
    FORMAT(mxfp4, 32, 17),  FORMAT(nvfp4, 64, 36),    FORMAT(q1_0, 128, 18),  FORMAT(q2_0, 64, 18),
};

static void lower_dequantize_packed(Lowering *l) {
  Graph *g = l->g;
  const char *name = attribute_string(l, "format", "");
  int format = 0;
  while (format < COUNT_OF(formats) && strcmp(formats[format].name, name) != 0) ++format;
  if (format == COUNT_OF(formats)) fail(FERRULE_UNSUPPORTED, "the format '%s' is not supported", name);
  const Shape shape = shape_attribute(l, "shape");
  if (!shape.rank || shape.dims[shape.rank - 1].constant % formats[format].elements)
    INVALID("the last extent must be a multiple of %d", formats[format].elements);
  if (input(l, 0)->type != DTYPE_U8) INVALID("the input is %s, not uint8", dtype_name(declared_type(l, 0)));
  const Size blocks = size_div(shape_count(&shape), size_of(formats[format].elements)),
             width = size_of(formats[format].bytes);
  Value *bytes = RESHAPED(g, expect_shape(g, input(l, 0), SHAPE(size_mul(blocks, width)), "the input"), blocks, width);
  Value *y = op_reshape(g, formats[format].decode((Blocks){g, op_cast(g, bytes, DTYPE_I32)}), &shape);
  set_output_as(l, 0, y, attribute_dtype(l, "output_dtype", DTYPE_F32));
}

const Operator gguf_operators[] = {
    {"DequantizePacked", 29, .lower = lower_dequantize_packed, .note = "Not the IQ1, IQ2 and IQ3 formats."},
    {0},
};
