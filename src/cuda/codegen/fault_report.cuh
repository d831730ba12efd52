// The last kernel of a run. If the run has recorded a fault, it fills the float outputs with NaN, passes the fault on
// to the host unless an earlier one still waits there, and clears the status for the next run. It is one block, so a
// barrier is all that it takes for every thread to have read the status by then. The host writes spoil_outputs.
#pragma once

template <class Bits> DEVICE void fill_with(Bits *to, i64 count, Bits nan) {
#pragma unroll 1
  for (i64 i = threadIdx.x; i < count; i += blockDim.x) to[i] = nan;
}

DEVICE void spoil_outputs(const Arguments &args);

KERNEL(THREADS, 1) {
  // Nothing else touches the status in a good run, so this early load spares the real one a miss in the TLB and in L2.
  u32 fault = *(volatile u32 *)args.status;
  await_predecessors();
  fault = *(volatile u32 *)args.status;
  if (!fault) return;
  spoil_outputs(args);
  __syncthreads();
  if (!LAST || threadIdx.x) return;
  *args.status = 0;
  if (!*(volatile u32 *)args.report) *(volatile u32 *)args.report = fault;
}
