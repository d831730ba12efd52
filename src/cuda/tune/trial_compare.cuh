// Compares a candidate's whole output buffer with the generic kernels'. Both started as the same poison, so what
// neither wrote is equal. The first pass finds the scale of the expected values; the second counts the misses.
KERNEL(256, 1) {
  await_predecessors();
  const f32 limit = fmaxf(TOLERANCE * float_of_bits(args.verdict[0]), STEP);
  u32 largest = 0, misses = 0;
  for (i64 i = blockIdx.x * 256 + threadIdx.x; i < args.count; i += gridDim.x * 256) {
    const f32 expected = DECODE(args.expected[i]);
    if (!COUNTING) {
      if (fabsf(expected) < float_infinity(0)) largest = max(largest, bits_of_float(fabsf(expected)));
    } else {
      const f32 actual = DECODE(args.actual[i]);
      misses +=
          !(actual == expected || (actual != actual && expected != expected) || fabsf(actual - expected) <= limit);
    }
  }
  for (int distance = 16; distance; distance /= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  if (!COUNTING && threadIdx.x % 32 == 0) atomicMax(args.verdict, largest);
  if (misses) atomicAdd(args.verdict + 1, min(misses, 1u << 12));
}
