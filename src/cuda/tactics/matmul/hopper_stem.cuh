// A network's first convolution, on an image of a few channels in any type and layout, with the maps that prepare the
// image, its scale and bias, a lower clamp and a max pool of stride 2.
//
// A block converts a band of the image into shared memory once, as 16-byte cells. A cell holds what lies between one
// output pixel's window and the next one's, or one of PLANES parts of that, so the cells that neighbouring pixels need
// for a given tap are neighbours too. That is the layout of an unswizzled wgmma operand: the tensor cores read the
// overlapping windows in place, and nothing is unfolded. The pixels are the product's N and 64 filters its M, which
// leaves a filter's row in four threads' registers, where it is pooled.

constexpr int PER_CELL = 16 / sizeof(Operand), PLANES = (STRIDE_X * CHANNELS + PER_CELL - 1) / PER_CELL;
constexpr int LINE_CELLS = PIXELS + SPAN - 1, LINE_BYTES = 16 * LINE_CELLS; // SPAN cells cover a window's width
constexpr int CONV_ROWS = POOLED ? 2 * (ROWS - 1) + POOL_Y : ROWS,
              LINES = (CONV_ROWS - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int STEPS = TAPS_Y * PLANES * SPAN / 2, WEIGHT_BYTES = STEPS * 2048, BLOCKS = PIXELS / 8;

DEVICE f32 image_value(const Arguments &args, const Image *line, int x, int channel, bool inside) {
  // Decoding comes after the choice, so that a thread's loads do not wait for one another.
  inside &= (u32)x < (u32)args.width;
  const f32 value =
      decode(inside ? line[(i64)x * args.x_stride + (i64)channel * args.channel_stride] : Image(), channel);
  return inside ? value : 0.f;
}

DEVICE void load_band(const Arguments &args, u8 *band, int image, int top, int left) {
  constexpr int CELLS = LINES * LINE_CELLS, VALUES = PLANES * PER_CELL, BATCH = STRIDE_X * CHANNELS > 8 ? 3 : 8;
  const Image *first = args.image + (i64)image * args.image_stride;
#pragma unroll 1
  for (int start = threadIdx.x; start < CELLS; start += BATCH * 128) {
    f32 values[BATCH][VALUES];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const u32 cell = start + b * 128;
      const int y = top + cell / LINE_CELLS, x = left + cell % LINE_CELLS * STRIDE_X;
      const bool inside = cell < CELLS && (u32)y < (u32)args.height;
#pragma unroll
      for (int i = 0; i < VALUES; ++i)
        values[b][i] = i < STRIDE_X * CHANNELS
                           ? image_value(args, first + (i64)y * args.y_stride, x + i / CHANNELS, i % CHANNELS, inside)
                           : 0.f;
    }
#pragma unroll
    for (int n = 0; n < BATCH * PLANES; ++n) {
      const u32 cell = start + n / PLANES * 128;
      const f32 *from = values[n / PLANES] + n % PLANES * PER_CELL;
      Pack<u32, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) words.at[i] = ENCODE_WORD(from, i);
      CHECK_CELL(from);
      if (cell < CELLS)
        *(Pack<u32, 4> *)(band + (cell / LINE_CELLS * PLANES + n % PLANES) * LINE_BYTES + cell % LINE_CELLS * 16) =
            words;
    }
  }
}

// Afterwards sums[4 * j + 2 * f + e] is this thread's filter f at pixel 8 * j + 2 * (lane % 4) + e.
DEVICE void convolve_row(f32 (&sums)[PIXELS / 2], u32 weights, u32 line) {
  const u64 a = plain_tile(weights, 1024, 128), b = plain_tile(line, 16, 128);
  pin_all(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int part = step / (SPAN / 2);
    mma(sums, a + step * 128,
        b + (part / PLANES * DILATION_Y * PLANES + part % PLANES) * LINE_CELLS + step % (SPAN / 2) * 2, step);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_all(sums);
}

// Leaves the maximum of window 4 * j + lane % 4 in pooled[2 * j + f]. `left` is the row's first pixel.
DEVICE void pool_row(const Arguments &args, f32 (&sums)[PIXELS / 2], int left, f32 (&pooled)[PIXELS / 4]) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
#pragma unroll
  for (int j = 0; j < BLOCKS; ++j)
    if (j == 0 || left + 8 * j + 8 > args.conv_width) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if ((u32)(left + 8 * j + 2 * quarter + i % 2) >= (u32)args.conv_width) sums[4 * j + i] = float_infinity(1);
    }
#pragma unroll
  for (int i = 0; i < PIXELS / 4; ++i) {
    pooled[i] = max_or_nan(sums[2 * i], sums[2 * i + 1]);
    if (POOL_X == 3) {
      const f32 offered = quarter == 0 && i + 2 < PIXELS / 4 ? sums[2 * i + 4] : sums[2 * i];
      pooled[i] = max_or_nan(pooled[i], __shfl_sync(~0u, offered, lane - quarter + (quarter + 1) % 4));
    }
  }
}

KERNEL(128, OCCUPANCY) {
  // The band comes before the weights because compute-sanitizer takes a wgmma's overlapping windows to be a dense tile,
  // and so to reach further than they do.
  u8 *const band = dynamic_shared() + 128;
  const u32 arrived = shared_address(dynamic_shared()),
            weights = arrived + 128 + (LINES * PLANES * LINE_BYTES + 127) / 128 * 128;
  if (threadIdx.x == 0) {
    barrier_init(arrived, 1);
    fence_async_proxy();
    barrier_arrive_expecting(arrived, WEIGHT_BYTES);
    bulk_load(weights, args.weights + blockIdx.y * WEIGHT_BYTES, WEIGHT_BYTES, arrived);
  }
  const u32 strips = (args.out_width + STRIP - 1) / STRIP, bands = (args.out_height + ROWS - 1) / ROWS;
  const u32 place = args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int out_x = place % strips * STRIP, out_y = place / strips % bands * ROWS, image = place / strips / bands;
  const int conv_x = POOLED ? 2 * out_x - POOL_BEFORE_X : out_x, conv_y = POOLED ? 2 * out_y - POOL_BEFORE_Y : out_y;
  const int quarter = threadIdx.x % 4, filter = blockIdx.y * 64 + threadIdx.x / 4 * 2;
  const Pack<f32, 4> affine = *(const Pack<f32, 4> *)(args.bias + 2 * filter);

  await_predecessors();
  load_band(args, band, image, conv_y * STRIDE_Y - BEFORE_Y, conv_x * STRIDE_X - BEFORE_X);
  if (threadIdx.x == 0) prefetch_share(args);
  fence_async_proxy();
  __syncthreads();
  barrier_wait(arrived, 0);

  const auto finish = [&](int y, int x, f32 first, f32 second) {
    if (x >= STRIP || out_x + x >= args.out_width || filter >= FILTERS) return;
    const f32 results[] = {CLAMP(first * affine.at[2] + affine.at[0]), CLAMP(second * affine.at[3] + affine.at[1])};
    const int row = (image * args.out_height + out_y + y) * args.out_width + out_x + x;
    epilogue_run(args, row, filter, results);
  };

  // Every register starts with a value: with some left unset until the first row, NVRTC 13.0 lost an assignment below.
  f32 sums[PIXELS / 2] = {}, running[PIXELS / 4];
#pragma unroll
  for (int i = 0; i < PIXELS / 4; ++i) running[i] = float_infinity(1);
  const int rows = min(ROWS, args.out_height - out_y);
#pragma unroll 1
  for (int y = 0; y < (POOLED ? 2 * (rows - 1) + POOL_Y : rows); ++y) {
    const bool inside = !POOLED || (u32)(conv_y + y) < (u32)args.conv_height;
    if (inside) convolve_row(sums, weights, shared_address(band) + y * STRIDE_Y * PLANES * LINE_BYTES);
    if (!POOLED) {
#pragma unroll
      for (int i = 0; i < PIXELS / 4; ++i)
        finish(y, i / 2 * 8 + 2 * quarter + i % 2, sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
      continue;
    }
    f32 pooled[PIXELS / 4];
#pragma unroll
    for (int i = 0; i < PIXELS / 4; ++i) pooled[i] = float_infinity(1);
    if (inside) pool_row(args, sums, conv_x, pooled);
#pragma unroll
    for (int i = 0; i < PIXELS / 4; ++i) running[i] = max_or_nan(running[i], pooled[i]);
    if (y >= POOL_Y - 1 && (y - POOL_Y + 1) % 2 == 0) {
      // A window of three rows shares its last with the next one.
#pragma unroll
      for (int j = 0; j < BLOCKS; ++j)
        finish((y - POOL_Y + 1) / 2, 4 * j + quarter, running[2 * j], running[2 * j + 1]);
#pragma unroll
      for (int i = 0; i < PIXELS / 4; ++i) running[i] = POOL_Y == 3 ? pooled[i] : float_infinity(1);
    }
  }
}
