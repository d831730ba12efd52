// What generated kernels build on. The generator defines WIDE_INDICES.
#pragma once

// Index arithmetic wraps, so one comparison checks both ends of a range. The result is an Offset where it is used.
#if WIDE_INDICES
typedef u64 Index;
typedef i64 Offset;
#else
typedef u32 Index;
typedef i32 Offset;
#endif

// A thread works on up to 8 neighbouring elements at once, its lanes. `l` is the lane.
#define EACH_LANE(count) _Pragma("unroll") for (Index l = 0; l < (count); ++l)

template <int N, class T> DEVICE Pack<T, N> load_pack(const T *base, Index index, bool wanted) {
  typedef Pack<u32, (sizeof(T) * N + 3) / 4> Words;
  union {
    Pack<T, N> elements;
    Words words; // moving words keeps narrow elements packed in their registers
  } both;
  both.words = Words();
  if (wanted && sizeof(T) * N < 4) both.elements = *(const Pack<T, N> *)(base + (Offset)index);
  if (wanted && sizeof(T) * N >= 4) both.words = *(const Words *)(base + (Offset)index);
  return both.elements;
}

template <int N, class T> DEVICE void store_pack(T *base, Index index, const T (&lanes)[N]) {
  Pack<T, N> pack;
  EACH_LANE(N) pack.at[l] = lanes[l];
  *(Pack<T, N> *)(base + (Offset)index) = pack;
}

// Rounds floats to float16 or bfloat16 two at a time.
template <int N, bool BFLOAT> DEVICE void store_halves(u16 *base, Index index, const f32 (&lanes)[N]) {
  Pack<u32, N / 2> pack;
  EACH_LANE(N / 2)
  pack.at[l] = BFLOAT ? pack_bf16(lanes[2 * l], lanes[2 * l + 1]) : pack_f16(lanes[2 * l], lanes[2 * l + 1]);
  *(Pack<u32, N / 2> *)(base + (Offset)index) = pack;
}

// ---- Ways of combining two values ----

struct Sum {
  template <class T> DEVICE T of(T a, T b) { return (T)((u64)a + (u64)b); }
  DEVICE f32 of(f32 a, f32 b) { return a + b; }
  DEVICE f64 of(f64 a, f64 b) { return a + b; }
};

struct Product {
  template <class T> DEVICE T of(T a, T b) { return (T)((u64)a * (u64)b); }
  DEVICE f32 of(f32 a, f32 b) { return a * b; }
  DEVICE f64 of(f64 a, f64 b) { return a * b; }
};

struct Least {
  template <class T> DEVICE T of(T a, T b) { return a < b || a != a ? a : b; }
  DEVICE f32 of(f32 a, f32 b) { return min_or_nan(a, b); }
};

struct Greatest {
  template <class T> DEVICE T of(T a, T b) { return a > b || a != a ? a : b; }
  DEVICE f32 of(f32 a, f32 b) { return max_or_nan(a, b); }
};

struct Latest {
  template <class T> DEVICE T of(T, T b) { return b; }
};

// A value and where it was found. A negative position stands for nothing.
template <class T> struct Found {
  T value;
  i64 position;
};

// NaN beats every number.
template <bool GREATEST, bool LAST> struct Best {
  template <class T> DEVICE bool beats(T a, T b) { return b == b && (a != a || (GREATEST ? a > b : a < b)); }
  template <class T> DEVICE Found<T> of(Found<T> a, Found<T> b) {
    if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
    if (beats(a.value, b.value)) return a;
    if (beats(b.value, a.value)) return b;
    return (a.position > b.position) == LAST ? a : b;
  }
};

// ---- Combining across threads ----

template <class T> union Shuffled {
  T value;
  u32 words[(sizeof(T) + 3) / 4];
};

template <class T> DEVICE T shuffle_xor(T value, int mask) {
  Shuffled<T> both = {};
  both.value = value;
  EACH_LANE((sizeof(T) + 3) / 4) both.words[l] = __shfl_xor_sync(~0u, both.words[l], mask);
  return both.value;
}

// A team is TEAM threads that lie STRIDE apart in a block of BLOCK threads; all three are powers of two. Gives the
// first thread of each team, or EVERY thread, the team's N totals, combined in a fixed order. The whole block calls
// this.
template <class How, int TEAM, int STRIDE, int BLOCK, int N, bool EVERY, class T>
DEVICE void combine_across(T *totals) {
  constexpr int SPAN = TEAM * STRIDE, STEP = STRIDE > 32 ? STRIDE : 32;
  static_assert((SPAN & (SPAN - 1)) == 0 && BLOCK % SPAN == 0 && BLOCK % 32 == 0, "a block is whole teams and warps");
#pragma unroll
  for (int mask = STRIDE; mask < (SPAN < 32 ? SPAN : 32); mask *= 2)
    EACH_LANE(N) totals[l] = How::of(totals[l], shuffle_xor(totals[l], mask));
  if constexpr (SPAN > STEP) {
    __shared__ T partial[N][BLOCK / STEP][STRIDE];
    const int part = threadIdx.x / STEP, member = threadIdx.x % STRIDE, first = threadIdx.x / SPAN * (SPAN / STEP);
    if (threadIdx.x % STEP < STRIDE) EACH_LANE(N) partial[l][part][member] = totals[l];
    __syncthreads();
    EACH_LANE(N) {
      if (!EVERY && threadIdx.x % SPAN >= STRIDE) break;
      totals[l] = partial[l][first][member];
#pragma unroll
      for (int i = 1; i < SPAN / STEP; ++i) totals[l] = How::of(totals[l], partial[l][first + i][member]);
    }
    __syncthreads();
  }
}
