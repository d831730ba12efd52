// The kernels with which the runner computes a graph node by node. Each takes any shapes, strides and types as
// arguments, so five kernels serve every model and are compiled once. They share nothing with an engine's kernels but
// the scalar functions' text, so one fault cannot be in both. The host defines apply(), the numbers of the types and of
// the other enumerations, and one of the IS_ macros.

DEVICE f32 load(const RunnerOperand &x, i64 at) {
  if (!x.address) return x.uniform;
  if (x.type == TYPE_f32) return ((const f32 *)x.address)[at];
  if (x.type == TYPE_f16) return f16_decode(((const f16 *)x.address)[at]);
  if (x.type == TYPE_bf16) return bf16_decode(((const bf16 *)x.address)[at]);
  const u8 byte = ((const u8 *)x.address)[at];
  switch (x.type) {
  case TYPE_i8: return (i8)byte;
  case TYPE_i4: return i4_decode(byte);
  case TYPE_e4m3fn: return e4m3fn_decode(byte);
  default: return byte;
  }
}

DEVICE f32 rounded_to(i32 type, f32 x) {
  return type == TYPE_f16 ? f16_decode(f16_encode(x)) : bf16_decode(bf16_encode(x));
}

// Adds to each offset that of the index'th position in the space.
template <int N>
DEVICE void locate(const RunnerSpace &space, i64 index, const i64 *const (&strides)[N], i64 (&offsets)[N]) {
  for (int axis = space.rank - 1; axis >= 0; --axis) {
    const i64 rest = axis ? index / space.dims[axis] : 0, coordinate = index - rest * space.dims[axis];
#pragma unroll
    for (int i = 0; i < N; ++i) offsets[i] += coordinate * strides[i][axis];
    index = rest;
  }
}

#define FOR_EACH_INDEX(i, count)                                                                                       \
  for (i64 i = (i64)blockIdx.x * RUNNER_THREADS + threadIdx.x; i < (count); i += (i64)gridDim.x * RUNNER_THREADS)

#if IS_MAP

DEVICE void store(const RunnerOperand &y, i64 at, f32 x) {
  switch (y.type) {
  case TYPE_f32: ((f32 *)y.address)[at] = x; break;
  case TYPE_f16: ((f16 *)y.address)[at] = f16_encode(x); break;
  case TYPE_bf16: ((bf16 *)y.address)[at] = bf16_encode(x); break;
  case TYPE_e4m3fn: ((u8 *)y.address)[at] = e4m3fn_encode(x); break;
  case TYPE_boolean: ((u8 *)y.address)[at] = x != 0; break;
  default: ((u8 *)y.address)[at] = (u8)f32_to_i32(x);
  }
}

template <class T> DEVICE void copy(const RunnerMap &args, i64 to, i64 from, bool exists) {
  ((T *)args.y.address)[to] = exists ? ((const T *)args.x[0].address)[from] : 0;
}

DEVICE void move(const RunnerMap &args, const i64 (&at)[4]) {
  i64 from = at[1];
  bool exists = true;
  if (args.function == MAP_GATHER) {
    i64 index =
        args.x[1].bytes == 8 ? ((const i64 *)args.x[1].address)[at[2]] : ((const i32 *)args.x[1].address)[at[2]];
    if (index < 0) index += args.extent;
    exists = index >= 0 && index < args.extent;
    if (exists) from += index * args.stride;
  }
  switch (args.y.bytes) {
  case 1: copy<u8>(args, at[0], from, exists); break;
  case 2: copy<u16>(args, at[0], from, exists); break;
  case 4: copy<u32>(args, at[0], from, exists); break;
  default: copy<u64>(args, at[0], from, exists);
  }
}

DEVICE f32 evaluate(const RunnerMap &args, f32 a, f32 b, f32 c) {
  switch (args.function) {
  case MAP_SELECT: return a != 0 ? b : c;
  case MAP_CAST: return a;
  case MAP_ROUND: return rounded_to(args.through, a);
  case MAP_DISTURB: return (f32)noise_move(args.noise, a);
  case MAP_DEQUANTIZE: return (a - c) * b;
  case MAP_SHIFT_BYTE: return b < 8 ? (int)a >> (int)b : 0;
  case MAP_MASK_BYTE: return (int)a & (int)b;
  case MAP_QUANTIZE:
    a = args.y.type == TYPE_e4m3fn ? a / b : rintf(a / b);
    if (c != 0) a += c;
    return a < args.lowest ? args.lowest : a > args.highest ? args.highest : a;
  default: return apply(args.function, a, b);
  }
}

KERNEL(RUNNER_THREADS, 1) {
  FOR_EACH_INDEX(i, args.space.count) {
    i64 at[4] = {};
    locate<4>(args.space, i, {args.y.strides, args.x[0].strides, args.x[1].strides, args.x[2].strides}, at);
    if (args.function == MAP_COPY || args.function == MAP_GATHER)
      move(args, at);
    else
      store(args.y, at[0], evaluate(args, load(args.x[0], at[1]), load(args.x[1], at[2]), load(args.x[2], at[3])));
  }
}

#elif IS_MAGNITUDE

// The bits of floats that are not negative are ordered as the floats are. The host reads one more than those bits, so
// that 0 says that the value was not seen.
KERNEL(RUNNER_THREADS, 1) {
  f32 largest = 0;
  FOR_EACH_INDEX(i, args.space.count) {
    i64 at[1] = {};
    locate<1>(args.space, i, {args.x[0].strides}, at);
    largest = fmaxf(largest, fabsf(((const f32 *)args.x[0].address)[at[0]]));
  }
  for (int distance = 16; distance; distance /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
  if (threadIdx.x % 32 == 0) atomicMax((u32 *)args.y.address, bits_of_float(largest) + 1);
}

#elif IS_REDUCE

DEVICE f64 combine(i32 kind, f64 a, f64 b) {
  return kind == KIND_SUM ? a + b : (kind == KIND_MAX ? a > b : a < b) || a != a ? a : b;
}

KERNEL(RUNNER_THREADS, 1) {
  __shared__ f64 partial[RUNNER_THREADS];
  const i64 result = ((i64)blockIdx.x * RUNNER_THREADS + threadIdx.x) / args.lanes;
  const int lane = threadIdx.x % args.lanes;
  f64 total = args.kind == KIND_SUM ? 0 : float_infinity(args.kind == KIND_MAX);
  i64 start[1] = {};
  locate<1>(args.kept, result, {args.x.strides}, start);
  for (i64 i = lane; result < args.kept.count && i < args.reduced.count; i += args.lanes) {
    i64 at[1] = {start[0]};
    locate<1>(args.reduced, i, {args.steps}, at);
    total = combine(args.kind, total, ((const f32 *)args.x.address)[at[0]]);
  }
  for (int distance = args.lanes / 2; distance; distance /= 2) {
    partial[threadIdx.x] = total;
    __syncthreads();
    if (lane < distance) total = combine(args.kind, total, partial[threadIdx.x + distance]);
    __syncthreads();
  }
  if (!lane && result < args.kept.count) ((f32 *)args.y)[result] = (f32)total;
}

#else

DEVICE f32 factor(const RunnerProduct &args, const RunnerOperand &x, i64 at) {
  const f32 value = ((const f32 *)x.address)[at];
  if (args.arithmetic == ROUNDS_TO_F16) return rounded_to(TYPE_f16, value);
  if (args.arithmetic == ROUNDS_TO_BF16) return rounded_to(TYPE_bf16, value);
  return args.arithmetic == ROUNDS_TO_TF32 && value == value
             ? float_of_bits((bits_of_float(value) + 0x1000u) & ~0x1FFFu)
             : value;
}

DEVICE i32 volume(const i32 (&extents)[RUNNER_SPATIAL]) { return extents[0] * extents[1] * extents[2]; }

// One column of a convolution.
struct Place {
  i64 image;
  i32 position, at[RUNNER_SPATIAL];
};

DEVICE Place place_of(const RunnerWindow &window, i64 column) {
  Place place;
  place.image = column / volume(window.output);
  place.position = (i32)(column - place.image * volume(window.output));
  place.at[2] = place.position % window.output[2];
  place.at[1] = place.position / window.output[2] % window.output[1];
  place.at[0] = place.position / window.output[2] / window.output[1];
  return place;
}

// The position in one channel of the input that a tap meets, or -1 for padding.
DEVICE i32 source_of(const RunnerWindow &window, const Place &place, i32 tap) {
  const i32 row = tap / window.taps[2], sheet = row / window.taps[1];
  const i32 taps[RUNNER_SPATIAL] = {sheet, row - sheet * window.taps[1], tap - row * window.taps[2]};
  i32 source = 0;
#pragma unroll
  for (int axis = 0; axis < RUNNER_SPATIAL; ++axis) {
    const i32 shift = taps[axis] * window.dilation[axis] - window.before[axis];
    i32 at = window.transposed ? place.at[axis] - shift : place.at[axis] * window.stride[axis] + shift;
    if (window.transposed) at = at % window.stride[axis] ? -1 : at / window.stride[axis];
    if (at < 0 || at >= window.input[axis]) return -1;
    source = source * window.input[axis] + at;
  }
  return source;
}

DEVICE i64 filter_offset(const RunnerProduct &args, i64 group, i64 row, i32 channel, i32 tap) {
  const i32 taps = volume(args.window.taps);
  const i64 within = args.window.transposed ? (channel * args.rows + row) * taps : row * args.depth + channel * taps;
  return group * args.rows * args.depth + within + tap;
}

DEVICE i64 channel_offset(const RunnerProduct &args, i64 group, const Place &place, i32 channel) {
  const i32 channels = (i32)args.depth / volume(args.window.taps);
  return ((place.image * args.batch.count + group) * channels + channel) * volume(args.window.input);
}

#if IS_WINDOW

// A thread for each result: pools, and convolutions with too few filters in a group to fill a tile.
KERNEL(RUNNER_THREADS, 1) {
  const i32 positions = volume(args.window.output), taps = volume(args.window.taps);
  FOR_EACH_INDEX(i, args.batch.count * args.rows * args.columns) {
    const i64 plane = i / positions, filter = plane % (args.batch.count * args.rows), group = filter / args.rows;
    const Place place = place_of(args.window, plane / (args.batch.count * args.rows) * positions + i % positions);
    f32 total = args.takes_largest ? float_infinity(1) : 0;
    for (i32 tap = 0; tap < taps; ++tap) {
      const i32 source = source_of(args.window, place, tap);
      for (i32 channel = 0; source >= 0 && channel * taps < args.depth; ++channel) {
        const f32 x = factor(args, args.b, channel_offset(args, group, place, channel) + source);
        if (args.a.address)
          total += x * factor(args, args.a, filter_offset(args, group, filter - group * args.rows, channel, tap));
        else
          total = args.takes_largest ? max_or_nan(total, x) : total + x;
      }
    }
    ((f32 *)args.y)[i] = total;
  }
}

#else

// A block computes a tile of 64 x 64 results, 4 x 4 to a thread, from slices of depth 16 in shared memory. Sums start
// again every 128 terms, which keeps long ones accurate.
enum { SLICE = 16, EACH = 4, SPREAD = RUNNER_TILE / EACH, RUN = 128, LOADS = SLICE * RUNNER_TILE / RUNNER_THREADS };
typedef f32 Slice[SLICE][RUNNER_TILE + 4];

// Neighbouring threads read neighbouring elements, along whichever axis has the stride 1.
template <class Read>
DEVICE void fill(Slice &slice, bool along_depth, i64 first, i64 end, i64 k, i64 depth, Read read) {
#pragma unroll
  for (int n = 0; n < LOADS; ++n) {
    const int index = n * RUNNER_THREADS + threadIdx.x;
    const int deep = along_depth ? index % SLICE : index / RUNNER_TILE;
    const int across = along_depth ? index / SLICE : index % RUNNER_TILE;
    slice[deep][across] = first + across < end && k + deep < depth ? read(first + across, k + deep) : 0;
  }
}

KERNEL(RUNNER_THREADS, 2) {
  __shared__ Slice left, right;
  const i64 down = (args.rows + RUNNER_TILE - 1) / RUNNER_TILE, across = (args.columns + RUNNER_TILE - 1) / RUNNER_TILE;
  const i64 batch = blockIdx.x / (down * across), first_row = blockIdx.x % down * RUNNER_TILE;
  const i64 first_column = blockIdx.x / down % across * RUNNER_TILE;
  const int x = threadIdx.x % SPREAD, y = threadIdx.x / SPREAD;
  const i32 taps = args.convolves ? volume(args.window.taps) : 1;
  i64 start[2] = {};
  locate<2>(args.batch, batch, {args.a.strides, args.b.strides}, start);
  Place place = {};
  if (args.convolves) place = place_of(args.window, first_column + threadIdx.x % RUNNER_TILE);

  f32 sums[EACH][EACH] = {}, totals[EACH][EACH] = {};
  for (i64 k = 0; k < args.depth; k += SLICE) {
    if (args.convolves) {
      fill(left, true, first_row, args.rows, k, args.depth, [&](i64 row, i64 at) {
        return factor(args, args.a, filter_offset(args, batch, row, (i32)at / taps, (i32)at % taps));
      });
      fill(right, false, first_column, args.columns, k, args.depth, [&](i64, i64 at) {
        const i32 source = source_of(args.window, place, (i32)at % taps);
        return source < 0 ? 0.f : factor(args, args.b, channel_offset(args, batch, place, (i32)at / taps) + source);
      });
    } else {
      fill(left, args.a_depth_stride == 1, first_row, args.rows, k, args.depth, [&](i64 row, i64 at) {
        return factor(args, args.a, start[0] + row * args.row_stride + at * args.a_depth_stride);
      });
      fill(right, args.b_depth_stride == 1, first_column, args.columns, k, args.depth, [&](i64 column, i64 at) {
        return factor(args, args.b, start[1] + column * args.column_stride + at * args.b_depth_stride);
      });
    }
    __syncthreads();
#pragma unroll
    for (int deep = 0; deep < SLICE; ++deep)
#pragma unroll
      for (int i = 0; i < EACH * EACH; ++i)
        sums[i / EACH][i % EACH] += left[deep][y * EACH + i / EACH] * right[deep][x + i % EACH * SPREAD];
    __syncthreads();
    if ((k + SLICE) % RUN && k + SLICE < args.depth) continue;
#pragma unroll
    for (int i = 0; i < EACH * EACH; ++i) {
      totals[i / EACH][i % EACH] += sums[i / EACH][i % EACH];
      sums[i / EACH][i % EACH] = 0;
    }
  }

  const i64 width = args.convolves ? volume(args.window.output) : args.columns;
#pragma unroll
  for (int j = 0; j < EACH; ++j) {
    const i64 column = first_column + x + j * SPREAD, image = column / width;
    f32 *results = (f32 *)args.y + (image * args.batch.count + batch) * args.rows * width + (column - image * width);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (column < args.columns && first_row + y * EACH + i < args.rows)
        results[(first_row + y * EACH + i) * width] = totals[i][j];
  }
}

#endif
#endif
