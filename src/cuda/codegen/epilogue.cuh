// Moving the neighbouring columns of one row, for generated epilogues.
#pragma once

template <int BYTES> struct WordOf { typedef u32 Type; };
template <> struct WordOf<1> { typedef u8 Type; };
template <> struct WordOf<2> { typedef u16 Type; };

// N elements, kept in whole words so that narrow ones share registers.
template <class T, int N> struct Columns {
  typedef typename WordOf<sizeof(T) * N>::Type Word;
  typedef Pack<Word, sizeof(T) * N / sizeof(Word)> Words;
  Words words;
};

template <class T, int N> DEVICE T column_at(const Columns<T, N> &columns, int i) {
  if constexpr (sizeof(T) < 4) {
    return (T)(columns.words.at[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
  } else {
    union {
      u32 words[sizeof(T) / 4];
      T value;
    } both;
#pragma unroll
    for (int w = 0; w < (int)sizeof(T) / 4; ++w) both.words[w] = columns.words.at[i * sizeof(T) / 4 + w];
    return both.value;
  }
}

template <class T, int N> DEVICE Columns<T, N> same_columns(const T (&values)[N]) {
  Columns<T, N> columns = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) < 4) {
      columns.words.at[i * sizeof(T) / 4] |= (u32)(typename WordOf<sizeof(T)>::Type)values[i] << i * sizeof(T) % 4 * 8;
    } else {
      union {
        T value;
        u32 words[sizeof(T) / 4];
      } both = {values[i]};
#pragma unroll
      for (int w = 0; w < (int)sizeof(T) / 4; ++w) columns.words.at[i * sizeof(T) / 4 + w] = both.words[w];
    }
  }
  return columns;
}

#define HALF_COLUMNS(Half)                                                                                             \
  template <int N> DEVICE Columns<Half, N> Half##_columns(const f32(&values)[N]) {                                     \
    Columns<Half, N> columns;                                                                                          \
    _Pragma("unroll") for (int i = 0; i < N; i += 2) columns.words.at[i / 2] =                                         \
        pack_##Half(values[i], values[N > 1 ? i + 1 : i]);                                                             \
    return columns;                                                                                                    \
  }
HALF_COLUMNS(f16)
HALF_COLUMNS(bf16)

template <int N> DEVICE Columns<f16, N> capped_columns(Columns<f16, N> columns, f32 cap) {
#pragma unroll
  for (int i = 0; i < N; i += 2)
    columns.words.at[i / 2] = min_or_nan_f16x2(columns.words.at[i / 2], pack_f16(cap, cap));
  return columns;
}

#define BYTE_COLUMNS(Byte)                                                                                             \
  template <int N> DEVICE Columns<Byte, N> Byte##_columns(const f32(&values)[N]) {                                     \
    Columns<Byte, N> columns;                                                                                          \
    _Pragma("unroll") for (int i = 0; i < N; i += 4) columns.words.at[i / 4] =                                         \
        pack_##Byte(values[i], values[(i + 1) % N], values[(i + 2) % N], values[(i + 3) % N]);                         \
    return columns;                                                                                                    \
  }
BYTE_COLUMNS(i8)
BYTE_COLUMNS(u8)
BYTE_COLUMNS(e4m3fn)

// Plants the byte in the mantissa of 2^23, which is quicker than the conversion unit.
template <class T, int N> DEVICE f32 byte_as_float(const Columns<T, N> &columns, int i) {
  constexpr bool is_signed = T(-1) < 0;
  const u32 word = columns.words.at[i / 4] ^ (is_signed ? 0x80808080u : 0);
  return float_of_bits(__byte_perm(0x4B000000u, word, 0x3214 + i % 4)) - (is_signed ? 8388736.f : 8388608.f);
}

// Neighbours share one conversion.
template <int N> DEVICE f32 e4m3fn_as_float(const Columns<e4m3fn, N> &columns, int i) {
  return f16_decode(widen_e4m3fn(columns.words.at[i / 4] >> i / 2 % 2 * 16) >> i % 2 * 16);
}

// x * sigmoid(gate), with one instruction of the special-function unit where a sigmoid takes two. The error is that of
// GELU's approximation.
DEVICE f32 rough_gating(f32 x, f32 gate) { return 0.5f * x + 0.5f * x * fast_tanh(0.5f * gate); }

// `left` is the number of columns from the first of these to the row's end. VECTOR says that the stride is 1 and the
// address aligned, and ONCE that no other row reads the same.
template <bool VECTOR, bool ONCE = false, class T, int N>
DEVICE void load_columns(Columns<T, N> &columns, const T *from, i64 stride, int left) {
  if (VECTOR && left >= N) {
    if constexpr (ONCE && sizeof(T) * N == 16)
      load_once(columns.words, from);
    else
      columns.words = *(const typename Columns<T, N>::Words *)from;
  } else {
    T values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i < left ? from[i * stride] : T();
    columns = same_columns(values);
  }
}

template <bool VECTOR, class T, int N>
DEVICE void store_columns(const Columns<T, N> &columns, T *to, i64 stride, int left) {
  if (VECTOR && left >= N) {
    if constexpr (sizeof(T) * N == 16)
      store_whole(to, columns.words);
    else
      *(typename Columns<T, N>::Words *)to = columns.words;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < left) to[i * stride] = column_at(columns, i);
  }
}
