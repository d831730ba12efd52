// The arithmetic on eight neighbouring elements of a head, the first of which is `element`.
//
// S is a struct that rotary_write defines. It has the RotaryParameters R; Place, the coordinates of a head; the types,
// pointers and decoders of the tables; `epsilon`; `adjust`, for the steps after the norm; and `store`, the epilogue.
#pragma once

template <class S> struct Angles {
  static constexpr int ENTRIES = S::R.pair_tables && S::R.interleaved && !S::R.spaced_tables ? 4 : 8;
  Columns<typename S::Cosine, ENTRIES> cosines;
  Columns<typename S::Sine, ENTRIES> sines;

  __device__ __forceinline__ void load(const Arguments &args, typename S::Place place, int element) {
    constexpr RotaryParameters R = S::R;
    if (!R.rotated || (R.rotated < R.head && element >= R.rotated)) return;
    const int half = R.rotated / 2;
    const int entry = R.interleaved ? element / 8 * ENTRIES : element - (R.pair_tables && element >= half ? half : 0);
    load_columns<true>(cosines, S::cosines_of(args, place) + entry, 1, ENTRIES);
    load_columns<true>(sines, S::sines_of(args, place) + entry, 1, ENTRIES);
  }
};

// TEAM neighbouring lanes have the head between them, N vectors each. A lane that is not `active` adds nothing.
template <class S, int TEAM, int N> DEVICE void normalise(f32 (&x)[N][8], bool active) {
  constexpr RotaryParameters R = S::R;
  const auto mean_of = [&](bool squares) {
    f32 sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * N; ++i) sum = fmaf(x[i / 8][i % 8], squares ? x[i / 8][i % 8] : 1.f, sum);
    if (!active) sum = 0;
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return squares ? sum * (1.f / R.head) : sum / R.head; // a constant head must equal its mean exactly
  };
  const f32 mean = R.centres ? mean_of(false) : 0.f;
#pragma unroll
  for (int i = 0; R.centres && i < 8 * N; ++i) x[i / 8][i % 8] -= mean;
  const f32 factor = rsqrtf(mean_of(true) + S::epsilon());
#pragma unroll
  for (int i = 0; i < 8 * N; ++i) x[i / 8][i % 8] *= factor;
}

// `across` has the elements in the other half of the rotation.
template <class S>
DEVICE void rotate_and_store(const Arguments &args, typename S::Place place, int element, const f32 (&x)[8],
                             const f32 (&across)[8], const Angles<S> &angles) {
  constexpr RotaryParameters R = S::R;
  f32 results[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    results[i] = x[i];
    if (!R.rotated || (R.rotated < R.head && element >= R.rotated)) continue;
    const int entry = R.spaced_tables ? i / 2 * 2 : i * Angles<S>::ENTRIES / 8;
    const bool first = R.interleaved ? i % 2 == 0 : element < R.rotated / 2;
    const f32 term =
        (R.interleaved ? x[i ^ 1] : across[i]) * S::decode_sine(column_at(angles.sines, entry + R.first_sine));
    const f32 cosine = S::decode_cosine(column_at(angles.cosines, entry + R.first_cosine));
    results[i] = fmaf(x[i], cosine, R.negates && first ? -term : term);
  }
  S::store(args, place, element, results);
}
