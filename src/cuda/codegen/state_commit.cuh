// Gives the parts of a state that a run replaces their next values, unless the run has met a fault. It comes after
// every kernel that can record one. The host writes commit_parts.
#pragma once

// `next` may be where `old` is.
template <class T> DEVICE void commit(T *next, const T *computed, const T *old, i64 count, bool is_sound) {
  for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
    next[i] = is_sound ? computed[i] : old[i];
}

DEVICE void commit_parts(const Arguments &args);

KERNEL(THREADS, 1) {
  release_successors();
  await_predecessors();
  commit_parts(args);
}
