// Fourier transforms, windows and the mel matrix. All work in float64, since small bins are differences of large sums.
#include <math.h>

#include "onnx/operators/common/shorthand.h"

// Up to this length a transform is one matrix product. A longer one is split into its factors.
enum { LONGEST_DIRECT = 64 };

typedef struct Complex {
  Value *real, *imaginary; // an imaginary part of NULL is 0
} Complex;

static Value *real_iota(Graph *g, Size count, int axis, int rank) {
  return op_cast(g, op_iota_along(g, count, axis, rank), DTYPE_F64);
}

// [rows, columns]: exp(sign * 2 pi i * row * column / period)
static Complex roots_of_unity(Graph *g, Size rows, Size columns, Size period, int sign) {
  Value *steps = op_mul(g, op_iota_along(g, rows, 0, 2), op_iota_along(g, columns, 1, 2));
  Value *turns = with_size(g, SCALAR_DIV, op_cast(g, with_size(g, SCALAR_REM, steps, period), DTYPE_F64), period);
  Value *angles = times(g, turns, sign * 2 * M_PI);
  return (Complex){op_unary(g, SCALAR_COS, angles), op_unary(g, SCALAR_SIN, angles)};
}

static Complex complex_product(Graph *g, Value *(*multiply)(Graph *, Value *, Value *), Complex a, Complex b) {
  Complex product = {multiply(g, a.real, b.real), multiply(g, a.real, b.imaginary)};
  if (!a.imaginary) return product;
  return (Complex){op_sub(g, product.real, multiply(g, a.imaginary, b.imaginary)),
                   op_add(g, product.imaginary, multiply(g, a.imaginary, b.real))};
}

static Complex reshaped(Graph *g, Complex z, Shape shape) {
  return (Complex){op_reshape(g, z.real, &shape), z.imaginary ? op_reshape(g, z.imaginary, &shape) : NULL};
}

// Reads z as [count, rows, columns], and gives [count * columns, rows].
static Complex columns_as_rows(Graph *g, Complex z, Size count, Size rows, Size columns) {
  z = reshaped(g, z, SHAPE(count, rows, columns));
  z = (Complex){op_swap_axes(g, z.real, 1, 2), z.imaginary ? op_swap_axes(g, z.imaginary, 1, 2) : NULL};
  return reshaped(g, z, SHAPE(size_mul(count, columns), rows));
}

// The divisor nearest below the square root, or 1 if the length is not to be split.
static int64_t splitting_factor(Size length) {
  if (!size_is_constant(length) || length.constant <= LONGEST_DIRECT) return 1;
  int64_t factor = (int64_t)sqrt((double)length.constant);
  while (length.constant % factor) --factor;
  return factor;
}

// The first `bins` bins of each row's transform, by Cooley and Tukey's splitting.
static Complex transform_rows(Graph *g, Complex z, Size bins, int sign) {
  const Size count = extent(z.real, 0), length = extent(z.real, 1), first = size_of(splitting_factor(length));
  if (size_is(first, 1)) return complex_product(g, op_matmul, z, roots_of_unity(g, length, bins, length, sign));
  const Size second = size_div(length, first);
  z = transform_rows(g, columns_as_rows(g, z, count, first, second), first, sign);
  z = complex_product(g, op_mul, reshaped(g, z, SHAPE(count, second, first)),
                      roots_of_unity(g, second, first, length, sign));
  z = transform_rows(g, columns_as_rows(g, z, count, second, first), second, sign);
  z = reshaped(g, columns_as_rows(g, z, count, first, second), SHAPE(count, length));
  return (Complex){fit_axis(g, z.real, 1, bins, 0), fit_axis(g, z.imaginary, 1, bins, 0)};
}

static Size half_spectrum(Size length) { return size_plus(size_div(length, size_of(2)), 1); }

// The whole spectrum of a real signal, from its first half.
static Complex mirror_spectrum(Graph *g, Complex half, Size length) {
  Value *bins = op_iota(g, length), *mirrored = op_sub(g, op_size(g, length), bins);
  Value *source = op_binary(g, SCALAR_MIN, bins, mirrored);
  Complex whole = {op_take(g, half.real, source, 1), NULL};
  if (!half.imaginary) return whole;
  Value *imaginary = op_take(g, half.imaginary, source, 1);
  whole.imaginary = op_select(g, is_less(g, mirrored, bins), op_unary(g, SCALAR_NEG, imaginary), imaginary);
  return whole;
}

// The last axis of x holds a real part, and perhaps an imaginary one.
static Value *fourier(Graph *g, Value *x, int axis, Size length, bool inverse, bool one_sided) {
  const int last = x->shape.rank - 1;
  const int64_t parts = constant_extent(extent(x, last), "the signal's last extent");
  if (parts != 1 && parts != 2) INVALID("the signal's last extent must be 1 (real) or 2 (complex)");
  const bool to_real_signal = inverse && one_sided;
  x = fit_axis(g, move_axis(g, op_cast(g, x, DTYPE_F64), axis, last - 1), last - 1,
               to_real_signal ? half_spectrum(length) : length, 0);
  const Shape others = shape_part(&x->shape, 0, last - 1);
  Complex z = {column(g, x, last, 0), parts == 2 ? column(g, x, last, 1) : NULL};
  z = reshaped(g, z, SHAPE(shape_count(&others), extent(x, last - 1)));
  if (to_real_signal) z = mirror_spectrum(g, z, length);
  const Size bins = one_sided && !inverse ? half_spectrum(length) : length;
  z = reshaped(g, transform_rows(g, z, bins, inverse ? 1 : -1), shape_join(others, SHAPE(bins, ONE)));
  Value *y = op_concat(g, (Value *[]){z.real, z.imaginary}, to_real_signal ? 1 : 2, last);
  return move_axis(g, inverse ? with_size(g, SCALAR_DIV, y, length) : y, last - 1, axis);
}

static int64_t transform_axis(Lowering *l) {
  if (l->opset < 20) return attribute_int(l, "axis", 1);
  if (!has_input(l, 2)) return -2;
  const IntList given = fixed_ints(l, 2);
  if (given.count != 1) INVALID("the axis has %d elements", given.count);
  return given.items[0];
}

static void lower_dft(Lowering *l) {
  Value *x = input_of_least_rank(l, 0, 2);
  const bool inverse = attribute_int(l, "inverse", 0), one_sided = attribute_int(l, "onesided", 0);
  const int axis = normalize_axis(transform_axis(l), x->shape.rank);
  if (axis == x->shape.rank - 1) INVALID("the last axis holds the real and imaginary parts, and cannot be transformed");
  Size length = inverse && one_sided ? size_times(size_plus(extent(x, axis), -1), 2) : extent(x, axis);
  if (has_input(l, 1)) length = input_size(l, 1, "dft_length", 1, INT32_MAX);
  op_check(l->g, size_less(size_of(0), length), "the transform has no points");
  set_output(l, 0, op_cast(l->g, fourier(l->g, x, axis, length, inverse, one_sided), x->type));
}

static void lower_stft(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0)->shape.rank == 2 ? op_unsqueeze(g, input(l, 0), 2) : input_of_rank(l, 0, 3);
  Value *window = has_input(l, 2) ? input_of_rank(l, 2, 1) : NULL;
  const Size samples = extent(x, 1), hop = input_size(l, 1, "frame_step", 1, INT32_MAX);
  Size length = has_input(l, 3) ? input_size(l, 3, "frame_length", 1, INT32_MAX) : window ? extent(window, 0) : samples;
  if (window) length = op_check_equal(g, length, extent(window, 0), "frame_length and the window's length");
  op_check(g, size_min(size_less(size_of(0), length), size_less(length, size_plus(samples, 1))),
           "a frame is empty, or longer than the signal");
  const Size count = size_max(size_plus(size_div(size_sub(samples, length), hop), 1), ONE), parts = extent(x, 2);
  const Strided walk = {.strides = {size_mul(samples, parts), size_mul(hop, parts), parts, ONE}};
  Value *frames = op_cast(g, op_view(g, x, &SHAPE(extent(x, 0), count, length, parts), &walk), DTYPE_F64);
  if (window) frames = op_mul(g, frames, RESHAPED(g, op_cast(g, window, DTYPE_F64), length, ONE));
  set_output(l, 0, op_cast(g, fourier(g, frames, 2, length, false, attribute_int(l, "onesided", 1)), x->type));
}

static void set_output_of_chosen_type(Lowering *l, Value *y) {
  const DType type = attribute_dtype(l, "output_datatype", DTYPE_F32);
  set_output_as(l, 0, op_cast(l->g, y, dtype_info(type)->widened), type);
}

enum { HANN, HAMMING, BLACKMAN };

static void lower_window(Lowering *l) {
  Graph *g = l->g;
  double terms[][3] = {[HANN] = {0.5, 0.5, 0}, [HAMMING] = {25.0 / 46, 21.0 / 46, 0}, [BLACKMAN] = {0.42, 0.5, 0.08}};
  double *term = terms[l->variant];
  if (l->variant == HAMMING && l->opset >= 29) {
    term[0] = attribute_float(l, "alpha", 0.54f);
    term[1] = attribute_float(l, "beta", 0.46f);
  }
  const Size size = input_size(l, 0, "the window's size", 0, INT32_MAX);
  const Size period = size_plus(size, attribute_int(l, "periodic", 1) ? 0 : -1);
  Value *angles = with_size(g, SCALAR_DIV, times(g, real_iota(g, size, 0, 1), 2 * M_PI), period);
  Value *y = plus(g, times(g, op_unary(g, SCALAR_COS, angles), -term[1]), term[0]);
  if (term[2] != 0) y = op_add(g, y, times(g, op_unary(g, SCALAR_COS, times(g, angles, 2)), term[2]));
  set_output_of_chosen_type(l, y);
}

static Value *real_input(Lowering *l, int index) {
  input(l, index);
  return op_cast(l->g, scalar_input(l, index, DTYPE_F64, 0), DTYPE_F64);
}

// Mels are log(1 + hertz / 700), but for a factor that cancels.
static void lower_mel_weight_matrix(Lowering *l) {
  Graph *g = l->g;
  const Size bands = input_size(l, 0, "num_mel_bins", 0, INT32_MAX),
             length = input_size(l, 1, "dft_length", 0, INT32_MAX);
  const Size edge_count = size_plus(bands, 2);
  Value *low = op_unary(g, SCALAR_LOG1P, op_binary_number(g, SCALAR_DIV, real_input(l, 3), 700));
  Value *high = op_unary(g, SCALAR_LOG1P, op_binary_number(g, SCALAR_DIV, real_input(l, 4), 700));
  Value *spacing = with_size(g, SCALAR_DIV, op_sub(g, high, low), edge_count);
  Value *hertz =
      times(g, op_unary(g, SCALAR_EXPM1, op_add(g, op_mul(g, real_iota(g, edge_count, 0, 1), spacing), low)), 700);
  Value *edges =
      op_unary(g, SCALAR_FLOOR, op_div(g, with_size(g, SCALAR_MUL, hertz, size_plus(length, 1)), real_input(l, 2)));

  Value *bins = real_iota(g, half_spectrum(length), 0, 2), *peak = part_of(g, edges, 0, ONE, bands);
  Value *foot = op_select(g, is_less(g, bins, peak), part_of(g, edges, 0, size_of(0), bands),
                          part_of(g, edges, 0, size_of(2), bands));
  Value *slope = op_div(g, op_sub(g, bins, foot), op_sub(g, peak, foot));
  Value *on_slope = both(g, op_binary(g, SCALAR_NE, peak, foot), is_less(g, op_number(g, DTYPE_F64, 0), slope));
  set_output_of_chosen_type(l, or_else(g, op_binary(g, SCALAR_NE, bins, peak), or_else(g, on_slope, slope, 0), 1));
}

#define QUADRATIC "A length that is prime, or not known at build time, costs its square in time and memory."

const Operator signal_operators[] = {
    {"BlackmanWindow", 17, .lower = lower_window, .variant = BLACKMAN},
    {"DFT", 17, .lower = lower_dft, .note = QUADRATIC},
    {"HammingWindow", 17, .lower = lower_window, .variant = HAMMING},
    {"HannWindow", 17, .lower = lower_window, .variant = HANN},
    {"MelWeightMatrix", 17, .lower = lower_mel_weight_matrix},
    {"STFT", 17, .lower = lower_stft, .note = QUADRATIC},
    {0},
};
