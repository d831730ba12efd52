#include "machine/tensor_core.h"

#include <math.h>
#include <string.h>

static const f32 *f16_table(void) {
  static f32 table[1 << 16];
  if (table[1] == 0)
    for (int code = 0; code < 1 << 16; ++code) table[code] = f16_decode((f16)code);
  return table;
}

void decode_elements(StandinType type, const void *bytes, int count, f32 *values) {
  const f32 *halves = f16_table();
  const u8 *narrow = bytes;
  const u16 *half = bytes;
  const u32 *wide = bytes;
  // clang-format off
  switch (type) {
  case STANDIN_f16: for (int i = 0; i < count; ++i) values[i] = halves[half[i]]; break;
  case STANDIN_bf16: for (int i = 0; i < count; ++i) values[i] = bf16_decode(half[i]); break;
  case STANDIN_tf32: for (int i = 0; i < count; ++i) values[i] = float_of_bits(wide[i] & ~0x1FFFu); break;
  case STANDIN_i8: for (int i = 0; i < count; ++i) values[i] = (i8)narrow[i]; break;
  case STANDIN_u8: for (int i = 0; i < count; ++i) values[i] = narrow[i]; break;
  case STANDIN_e4m3fn: for (int i = 0; i < count; ++i) values[i] = e4m3fn_decode(narrow[i]); break;
  case STANDIN_e5m2: for (int i = 0; i < count; ++i) values[i] = halves[narrow[i] << 8]; break;
  }
  // clang-format on
}

// Hopper aligns the sum so far and each term to the largest of them, and truncates them all to 14 bits. For positive
// terms, this gives a card's results bit for bit.
__attribute__((no_sanitize("address", "undefined"))) static f32 add_fp8_terms(f32 sum, const f32 *terms, int count) {
  f32 largest = fabsf(sum), exact = sum;
  for (int k = 0; k < count; ++k) {
    if (fabsf(terms[k]) > largest) largest = fabsf(terms[k]);
    exact += terms[k];
  }
  if (!isfinite(exact) || largest == 0) return exact;
  const f32 unit = float_of_bits(bits_of_float(largest) & 0x7F800000) * 0x1p-13f, scale = 1 / unit;
  i32 units = (i32)(sum * scale);
  for (int k = 0; k < count; ++k) units += (i32)(terms[k] * scale);
  return kept_of_fp8_sum((f32)units * unit);
}

typedef f32 Floats __attribute__((vector_size(32), may_alias));

__attribute__((no_sanitize("address", "undefined"))) void multiply_lane(const StandinProduct *product, const f32 *upper,
                                                                        const f32 *lower, const Planes *b, int lane,
                                                                        void *d, int accumulate) {
  const int depth = 32 / type_bytes(product->a_type), count = product->columns / 2;
  Floats a[MAX_DEPTH], sums[MAX_COLUMNS / 16];
  for (int k = 0; k < depth; ++k)
    a[k] = (Floats){upper[k], upper[k], lower[k], lower[k], upper[k], upper[k], lower[k], lower[k]};
  if (!accumulate) memset(d, 0, (size_t)count * 4);
  if (type_bytes(product->a_type) == 1 && !type_is_integer(product->a_type)) {
    for (int i = 0; i < count; ++i) {
      f32 terms[MAX_DEPTH];
      for (int k = 0; k < depth; ++k) terms[k] = a[k][i % 8] * b->at[lane % 4][k][i];
      ((f32 *)d)[i] = add_fp8_terms(((f32 *)d)[i], terms, depth);
    }
    return;
  }
  for (int first = 0; first < count; first += 32) {
    Floats s0 = {0}, s1 = {0}, s2 = {0}, s3 = {0};
    for (int k = 0; k < depth; ++k) {
      const Floats *row = (const Floats *)&b->at[lane % 4][k][first];
      s0 += a[k] * row[0], s1 += a[k] * row[1], s2 += a[k] * row[2], s3 += a[k] * row[3];
    }
    Floats *to = sums + first / 8;
    to[0] = s0, to[1] = s1, to[2] = s2, to[3] = s3;
  }
  const f32 *sum = (const f32 *)sums;
  if (type_is_integer(product->a_type))
    for (int i = 0; i < count; ++i) ((u32 *)d)[i] += (u32)(i32)sum[i];
  else
    for (int i = 0; i < count; ++i) ((f32 *)d)[i] += sum[i];
}

__attribute__((no_sanitize("address", "undefined"))) void multiply_tile(const f32 *rows, const f32 *columns, int depth,
                                                                        f32 sums[16][8]) {
  Floats tile[16] = {0};
  for (int k = 0; k < depth; ++k) {
    Floats b;
    for (int column = 0; column < 8; ++column) b[column] = columns[column * depth + k];
    for (int row = 0; row < 16; ++row) tile[row] += rows[row * depth + k] * b;
  }
  memcpy(sums, tile, sizeof tile);
}
