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

// True of a finite value that rounds to an infinite float16. An infinity or a NaN is the model's own.
DEVICE bool overflows_f16(f32 x) { return (bits_of_float(x) & 0x7FFFFFFF) - 0x477FF000 < 0x7F800000 - 0x477FF000; }

// `pairs` are the N `values` as float16, of which only the first `count` matter. A sum of the pairs is finite only if
// each is, so the usual cost is one instruction for two values.
template <int N, class Word> DEVICE void check_f16(const f32 *values, const Word *pairs, int count, Fault fault) {
  u32 sum = pairs[0];
#pragma unroll
  for (int i = 1; i < N / 2; ++i) sum = add_f16x2(sum, pairs[i]);
  if (__builtin_expect(both_finite_f16x2(sum), 1)) return;
  bool overflows = false;
#pragma unroll
  for (int i = 0; i < N; ++i) overflows |= i < count && overflows_f16(values[i]);
  if (overflows) record_fault(fault);
}
