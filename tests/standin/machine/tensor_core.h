// The arithmetic of the tensor cores, on one step of K: 32 bytes.
#pragma once

#include "kernel/calls.h"

enum { MAX_DEPTH = 32, MAX_COLUMNS = 256 };

static inline int type_bytes(StandinType type) { return type == STANDIN_tf32 ? 4 : type <= STANDIN_bf16 ? 2 : 1; }
static inline int type_is_integer(StandinType type) { return type == STANDIN_i8 || type == STANDIN_u8; }

// Floats hold every operand exactly, and every sum of 32 products of bytes. TF32 is truncated.
void decode_elements(StandinType type, const void *bytes, int count, f32 *values);

// B, arranged for the lanes: lane % 4 picks a plane, whose rows match a lane's accumulators one for one.
typedef struct Planes {
  _Alignas(64) f32 at[4][MAX_DEPTH][MAX_COLUMNS / 2 + 16];
} Planes;

static inline void planes_set(Planes *b, int k, int column, f32 value) {
  f32 *pair = &b->at[column / 2 % 4][k][column / 8 * 4 + column % 2];
  pair[0] = pair[2] = value;
}

// One lane's share of the product: `upper` and `lower` are its two rows of A, eight apart.
void multiply_lane(const StandinProduct *product, const f32 *upper, const f32 *lower, const Planes *b, int lane,
                   void *d, int accumulate);

// The product of 16 rows and 8 columns, each of `depth` neighbouring values.
void multiply_tile(const f32 *rows, const f32 *columns, int depth, f32 sums[16][8]);

// An FP8 product cuts the sum that it adds to down to 14 significant bits.
static inline f32 kept_of_fp8_sum(f32 sum) { return float_of_bits(bits_of_float(sum) & ~0x3FFu); }
