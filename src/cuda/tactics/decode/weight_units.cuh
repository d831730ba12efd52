// Weights as the first operand of mma.sync, so that the rows of the other factor, however few, are its columns. A warp
// copies units of 16 columns to shared memory, and expands them in registers, a slice at a time.
//
// A quantised unit is stored in the order of the lanes. Each lane has 16 bytes of 4-bit codes, or twice 16 bytes of
// 8-bit ones, in four groups of eight codes. A group covers 16 channels: it has a low and a high code for each of the
// operand's four registers. Half floats take both in one slice, and float32 takes the low ones and then the high ones.
// The scales follow, as a pair for columns g and g + 8, for each block, for each g. Zero points are laid out alike.
//
// The kernel defines `constexpr UnitFormat F` first.
#pragma once

#include "chunks.cuh"

constexpr int UNIT_DEPTH = unit_depth(F), UNIT_SLICES = unit_slices(F), UNIT_BYTES = unit_bytes(F);
constexpr int OPERAND_BYTES = operand_bytes(F);
static_assert(!F.halves || (F.operand == OPERAND_F16 && F.code == CODE_INTEGER), "only these expand in pairs");
static_assert(F.code != CODE_LEVEL || F.bits == 4, "a lane holds one level");

// ---- Copying to shared memory, which is addressed from its start ----

// The rest of the 16 bytes become zeros. What is read ONCE is the first to leave L2.
template <bool ONCE> DEVICE void copy_chunk(u32 to, const u8 *from, int bytes) {
#if __CUDA_ARCH__ >= 800
  if constexpr (ONCE)
    async_copy_once(shared_address(dynamic_shared()) + to, from, bytes);
  else
    async_copy<false>(shared_address(dynamic_shared()) + to, from, bytes);
#else
  *(Chunk *)(dynamic_shared() + to) = load_chunk<!ONCE>((const Chunk *)from, bytes);
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  async_commit();
#endif
}

// Returns once this thread's copies have landed, but for those of its latest PENDING commits.
template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  async_wait<PENDING>();
#endif
}

// Where a chunk of a column lies among plain weights.
DEVICE const u8 *plain_chunk(const u8 *weights, u32 column, u32 chunk) {
  constexpr u32 CHUNKS = F.code == CODE_NONE ? F.row_bytes / 16 : 1;
  const u32 row = unit_row(F, column), twist = F.swizzled ? row * CHUNKS / 8 % CHUNKS : 0;
  return weights + (u64)(chunk / CHUNKS) * F.step_stride + (u64)row * F.row_stride + (chunk % CHUNKS ^ twist) * 16;
}

// A warp copies COUNT units of a tile of 16 columns, from unit `first` of the UNITS that the tile has. Those past the
// last become zeros. Plain columns from `end_column` on, unless that is 0, repeat the one before.
template <int COUNT, int UNITS, bool ONCE = false>
DEVICE void copy_units(u32 to, const u8 *weights, u32 tile, u32 first, u32 end_column) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (F.code == CODE_NONE) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) {
      const u32 row = i % 4 * 4 + lane / 8, chunk = (first + i / 4) * 8 + lane % 8;
      const bool there =
          (UNITS % COUNT == 0 && UNITS * UNIT_ROW_BYTES == F.steps * F.row_bytes) || chunk < F.steps * F.row_bytes / 16;
      copy_chunk<ONCE>(to + i / 4 * UNIT_BYTES + row * UNIT_ROW_BYTES + (lane % 8 ^ row % 8) * 16,
                       plain_chunk(weights, min(tile * UNIT_COLUMNS + row, end_column - 1), there ? chunk : 0),
                       there * 16);
    }
  } else {
    const u8 *from = weights + ((u64)tile * UNITS + first) * UNIT_BYTES + lane * 16;
#pragma unroll
    for (int done = 0; done < COUNT * UNIT_BYTES; done += 32 * 16) {
      const u32 place = done + lane * 16;
      const bool there = UNITS % COUNT == 0 || place < (UNITS - first) * UNIT_BYTES;
      if (done + 32 * 16 <= COUNT * UNIT_BYTES || place < COUNT * UNIT_BYTES)
        copy_chunk<ONCE>(to + lane * 16 + done, there ? from + done : weights, there * 16);
    }
  }
}

// ---- Expanding ----

constexpr int CODE_CHUNKS = F.bits == 8 ? 2 : 1, SCALE_WORDS = F.code == CODE_NONE ? 1 : F.scales * (F.halves ? 1 : 2);

// A lane's part of a unit. Plain weights stay in shared memory until their slice is wanted.
struct Unit {
  u32 address;
  Chunk codes[CODE_CHUNKS];
  Pack<u32, SCALE_WORDS> scales, zero_points;
};

DEVICE Unit load_unit(u32 place) {
  const u32 lane = threadIdx.x % 32;
  Unit unit = {shared_address(dynamic_shared()) + place + lane % 16 * UNIT_ROW_BYTES};
  if constexpr (F.code != CODE_NONE) {
    const u8 *start = dynamic_shared() + place;
#pragma unroll
    for (int i = 0; i < CODE_CHUNKS; ++i) unit.codes[i] = ((const Chunk *)start)[32 * i + lane];
    const auto *pairs = (const Pack<u32, SCALE_WORDS> *)(start + unit_code_bytes(F));
    unit.scales = pairs[lane / 4];
    if (F.zero_points) unit.zero_points = pairs[8 + lane / 4];
  }
  return unit;
}

DEVICE u32 code_word(const Unit &unit, int word) { return unit.codes[word / 4 % CODE_CHUNKS].at[word % 4]; }

// The code of register `i` in a group.
DEVICE u32 code_at(const Unit &unit, int group, int i, int high) {
  return F.bits == 4 ? code_word(unit, group) >> (4 * i + 16 * high) & 15
                     : code_word(unit, 2 * group + i / 2) >> (16 * (i % 2) + 8 * high) & 255;
}

// `level` is levels[lane % 16], where codes stand for levels.
DEVICE f32 weight_at(const Unit &unit, int group, int i, int high, f32 level) {
  const int word = (group * F.scales / 4 * 2 + i % 2) % SCALE_WORDS;
  const u32 code = code_at(unit, group, i, high);
  const f32 scale = float_of_bits(unit.scales.at[word]);
  if constexpr (F.code == CODE_LEVEL) return __shfl_sync(~0u, level, code) * scale;
  if constexpr (F.code == CODE_E4M3) return e4m3fn_decode((u8)code) * scale;
  const f32 planted = float_of_bits(0x4B000000u | code); // 2^23 + code
  if constexpr (F.zero_points) return (planted - 0x1p23f - float_of_bits(unit.zero_points.at[word])) * scale;
  return (planted - (0x1p23f + F.zero_point)) * scale;
}

// A code that is *planted* in the mantissa of the float16 1024 is 1024 + code, or 1024 + 16 * code from the second
// nibble, where the upper eight columns are. The stored zero points include that offset, and are negated.
constexpr u32 HALF_ONES = 0x3C003C00;

DEVICE bool is_raised(int upper) { return F.bits == 4 && upper; }
DEVICE u32 common_offset(int upper) { return is_raised(upper) ? 0xD400 + 16 * F.zero_point : 0xE400 + F.zero_point; }

DEVICE void plant_pairs(const Unit &unit, int group, u32 (&a)[4]) {
  constexpr u32 PLANT = 0x64006400;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    a[i] = F.bits == 4 ? mask_and_set(code_word(unit, group) >> i / 2 * 8, 0x000F000F << i % 2 * 4, PLANT)
                       : __byte_perm(code_word(unit, 2 * group + i / 2), PLANT, i % 2 ? 0x5352 : 0x5150);
}

// One exact operation leaves code - zero point.
DEVICE void expand_pairs(const Unit &unit, int group, u32 (&a)[4]) {
  constexpr u32 SIXTEENTHS = 0x2C002C00;
  const int block = group * F.scales / 4 % SCALE_WORDS;
  plant_pairs(unit, group, a);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 spread = i % 2 ? 0x3232 : 0x1010;
    const u32 offset =
        F.zero_points ? __byte_perm(unit.zero_points.at[block], 0, spread) : common_offset(i % 2) * 0x10001u;
    a[i] = mul_f16x2(fma_f16x2(a[i], is_raised(i % 2) ? SIXTEENTHS : HALF_ONES, offset),
                     __byte_perm(unit.scales.at[block], 0, spread));
  }
}

// The product of some elements with a block of column lane / 4 + 8 * upper, from their sum and their product with the
// planted codes. Blocks are counted through the units from `place` on.
DEVICE f32 scale_planted_sum(u32 place, u32 block, int upper, f32 planted, f32 sum) {
  const u32 *scales = (const u32 *)(dynamic_shared() + place + block / SCALE_WORDS * UNIT_BYTES + unit_code_bytes(F)) +
                      threadIdx.x % 32 / 4 * SCALE_WORDS + block % SCALE_WORDS;
  const f32 offset = f16_decode(F.zero_points ? scales[8 * SCALE_WORDS] >> 16 * upper : common_offset(upper));
  return fmaf(offset, sum, is_raised(upper) ? planted / 16 : planted) * f16_decode(*scales >> 16 * upper);
}

DEVICE u32 pack_operands(f32 low, f32 high) {
  return F.operand == OPERAND_F16 ? pack_f16(low, high) : pack_bf16(low, high);
}

DEVICE u32 float_operand(f32 x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (F.operand == OPERAND_TF32) return round_to_tf32(x);
#endif
  return bits_of_float(x);
}

DEVICE void expand_slice(const Unit &unit, int slice, f32 level, u32 (&a)[4]) {
  if constexpr (F.code == CODE_NONE) {
    const u32 lane = threadIdx.x % 32;
    load_matrices<false>(a, unit.address + ((2 * slice + lane / 16) ^ lane % 8) * 16);
  } else if constexpr (F.halves) {
    expand_pairs(unit, slice, a);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = OPERAND_BYTES == 2
                 ? pack_operands(weight_at(unit, slice, i, 0, level), weight_at(unit, slice, i, 1, level))
                 : float_operand(weight_at(unit, slice / 2, i, slice % 2, level));
  }
}

// ---- Multiplying ----

// What mma_tf32 does, in float32.
DEVICE void mma_exactly(f32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    f32 weights[2], rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      weights[i] = float_of_bits(__shfl_sync(~0u, a[k / 4 * 2 + i], lane / 4 * 4 + k % 4));
      rows[i] = float_of_bits(__shfl_sync(~0u, k < 4 ? b0 : b1, (lane % 4 * 2 + i) * 4 + k % 4));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = fmaf(weights[i / 2], rows[i % 2], d[i]);
  }
}

// d[i] belongs to column lane / 4 + i / 2 * 8 of the unit, and to row lane % 4 * 2 + i % 2 of the eight.
DEVICE void multiply_slice(f32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (F.operand == OPERAND_F16) mma_f16(d, a, b0, b1);
  if constexpr (F.operand == OPERAND_EXACT) mma_exactly(d, a, b0, b1);
#if __CUDA_ARCH__ >= 800
  if constexpr (F.operand == OPERAND_BF16) mma_bf16(d, a, b0, b1);
  if constexpr (F.operand == OPERAND_TF32) mma_tf32(d, a, b0, b1);
#endif
}
