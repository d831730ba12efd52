// Stores the rows for few_rows_streamed.cuh, in the type that it multiplies. A block has one row.
#pragma once

#include "few_rows_operand.cuh"

KERNEL(THREADS, 1) {
  release_successors();
  await_predecessors();
  const Statistics statistics = take_statistics(args, {(int)blockIdx.x, 1});
#pragma unroll 1
  for (int channel = threadIdx.x * 8; channel < P.depth; channel += THREADS * 8) {
    f32 x[8];
    operand(args, blockIdx.x, channel, statistics.of[0], x);
    store_operand(args, args.prepared + ((u64)blockIdx.x * P.depth + channel) * OPERAND_BYTES, x);
  }
}
