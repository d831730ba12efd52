// Recording faults. A run keeps the first that any of its kernels records, and goes on to its end.
#pragma once

// Where one kind of fault at one node is recorded. kernel_fault writes these.
struct Fault {
  u32 *status;
  i32 number;
};

DEVICE void record_fault(Fault fault) {
  volatile u32 *status = fault.status;
  if (!*status) *status = fault.number;
}

// ---- Overflow of float16 ----
// Only a finite value overflows: an infinity or a NaN is the model's own. Adding 1 to the exponent of a float's bits
// keeps the order of finite positive values as signed integers, and makes the others negative. The checks are maxima of
// such ranks, without a branch, since a branch for each vector would keep an epilogue's vectors from overlapping.

constexpr i32 EXPONENT_STEP = 0x00800000, OVERFLOWING_RANK = 0x477FF000 + EXPONENT_STEP; // of 65520

DEVICE i32 rank_of(u32 bits) { return (i32)(bits + EXPONENT_STEP); }
DEVICE bool overflows_f16(f32 x) { return rank_of(bits_of_float(x) & 0x7FFFFFFF) >= OVERFLOWING_RANK; }

// Checks the first `count` of N values.
template <int N> DEVICE void check_f16(const f32 *values, int count, Fault fault) {
  i32 largest = 0;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count) largest = max(largest, rank_of(bits_of_float(values[i]) & 0x7FFFFFFF));
  if (largest >= OVERFLOWING_RANK) record_fault(fault);
}

// A cheaper check for the results of products, which records its fault when it goes out of scope. It ranks only the
// largest of a few neighbouring columns. That is enough, since an infinity among a product's operands reaches its whole
// row anyway.
struct OverflowWatch {
  i32 largest;
  Fault fault; // unset until something is noted, so that it takes no registers

  __device__ __forceinline__ OverflowWatch() : largest(0) {}
  __device__ __forceinline__ ~OverflowWatch() {
    if (largest >= OVERFLOWING_RANK) record_fault(fault);
  }

  // Where negative values cannot overflow, a maximum of integers will do, which Hopper takes three at a time.
  template <bool BOTH_SIGNS, int N>
  __device__ __forceinline__ void note(const f32 (&values)[N], int count, Fault where) {
    i32 bits = bits_of_float(BOTH_SIGNS ? fabsf(values[0]) : values[0]);
#pragma unroll
    for (int i = 1; i < N; ++i)
      if (i < count)
        bits = BOTH_SIGNS ? (i32)bits_of_float(fmaxf(float_of_bits(bits), fabsf(values[i])))
                          : max(bits, (i32)bits_of_float(values[i]));
    largest = max(largest, rank_of(bits));
    fault = where;
  }
};
