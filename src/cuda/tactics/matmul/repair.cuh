// Keeps a NaN or an infinity within its own group of a grouped convolution.
//
// To fill a tile of the tensor cores, several groups are multiplied as one, with zeros for the weights between them.
// Zero times an infinity is NaN, so one such input spoils the neighbouring groups too. It then spoils every column of
// its rows in that tile, so one sum of each vector shows it, and only then are those sums computed again, one product
// at a time, from their own group alone.
#pragma once

DEVICE f32 sum_of_own_group(const Arguments &args, u32 row, int column) {
  f32 sum = args.repair_bias[column];
#pragma unroll 1
  for (int tap = 0; tap < REPAIR.taps; ++tap) {
    u32 rest = row, taps_left = tap;
    i64 offset = column / REPAIR.columns * REPAIR.channels;
    bool inside = true;
#pragma unroll
    for (int i = REPAIR.spatial - 1; i >= 0; --i) {
      const Axis axis = repair_axis(args, i);
      const int position = rest % axis.output, reach = int(taps_left % axis.taps) * axis.dilation - axis.before;
      const int read = REPAIR.transposed ? (position - reach) / axis.stride : position * axis.stride + reach;
      inside &= (u32)read < (u32)axis.input && (!REPAIR.transposed || (position - reach) % axis.stride == 0);
      offset += read * axis.step;
      rest /= axis.output, taps_left /= axis.taps;
    }
    const auto *input = args.repair_input + (i64)rest * args.repair_image_stride;
    const auto *weights = args.repair_weights + ((i64)tap * REPAIR.groups * REPAIR.columns + column) * REPAIR.channels;
#pragma unroll 1
    for (int c = 0; inside && c < REPAIR.channels; ++c)
      sum += repair_widen(input[offset + c]) * repair_widen(weights[c]);
  }
  return sum;
}

// `sums` are those of neighbouring columns of one row of the result, all from one tile.
template <int N> DEVICE void repair_columns(const Arguments &args, int row, int column, f32 (&sums)[N]) {
  if (__builtin_expect(fabsf(sums[0]) < float_infinity(0), 1)) return;
#pragma unroll 1
  for (int n = 0; n < N && column + n < REPAIR.groups * REPAIR.columns; ++n) {
    const f32 sum = sum_of_own_group(args, row, column + n);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = i == n ? sum : sums[i];
  }
}
