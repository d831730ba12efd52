// A network's first convolution, on an image of a few channels in any type and layout, with the maps that prepare the
// image, its scale and bias, a lower clamp and a max pool of stride 2. It follows hopper_stem.cuh or mma_stem.cuh,
// which do the products.
//
// A block converts a band of the image into shared memory once, as 16-byte cells. A cell holds what lies between one
// output pixel's window and the next one's, or one plane of that if it takes several, so the cells that neighbouring
// pixels need for a given tap are neighbours too, and nothing is unfolded. The pixels are the product's N and 64
// filters its M, which leaves a filter's row in four threads' registers, where it is pooled.
//
// Signed 8-bit codes are multiplied as integers where a cell can then hold as many lines as the stride, which saves
// products.
//
// Barriers: shared memory is written once and then only read, with one barrier of the block between. That barrier also
// tells every thread whether the band holds a NaN or an infinity.

constexpr bool POOLED = P.y.pool_taps > 0;

static_assert(P.y.pool_taps <= 3 && P.x.pool_taps <= 3, "neighbouring windows of the pool share at most one pixel");

DEVICE Sum lowest_sum() { return INTEGERS ? Sum(-0x7FFFFFFF) : Sum(float_infinity(1)); }
DEVICE f32 larger(f32 a, f32 b) { return max_or_nan(a, b); }
DEVICE i32 larger(i32 a, i32 b) { return max(a, b); }

// The place in the sums, for the first filter, of the thread's n-th pixel from the left.
DEVICE int nth_pixel(int n) { return IN_RUNS ? n % BLOCKS * 4 + n / BLOCKS : n / 2 * 4 + n % 2; }

// Which window of the pool starts at the thread's pixel 2 * k.
DEVICE int window_of(int k) { return pixel_of(nth_pixel(2 * k) / 4, nth_pixel(2 * k) % 2) / 2; }

// Leaves out the pixels that lie in the pool's padding. `left` is the row's first.
DEVICE void mask_row(const Arguments &args, Sums &sums, int left) {
  const bool overhangs = 2 * (args.out_width - 1) - P.x.pool_before + P.x.pool_taps > args.conv_width;
#pragma unroll
  for (int j = 0; j < BLOCKS; ++j)
    if ((j == 0 && P.x.pool_before) || (overhangs && left + (IN_RUNS ? PIXELS : 8 * j + 8) > args.conv_width)) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if ((u32)(left + pixel_of(j, i % 2)) >= (u32)args.conv_width) sums[4 * j + i] = lowest_sum();
    }
}

// The maximum of window_of(k) for filter f. Its third pixel may be the next thread's.
DEVICE Sum pool_across(const Sums &sums, int k, int f) {
  const auto pixel = [&](int n) { return sums[nth_pixel(n % (2 * BLOCKS)) + 2 * f]; };
  const Sum pair = larger(pixel(2 * k), pixel(2 * k + 1));
  if (P.x.pool_taps < 3) return pair;
  if (IN_RUNS && k + 1 < BLOCKS) return larger(pair, pixel(2 * k + 2));
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const Sum offered = IN_RUNS || quarter == 0 ? pixel(2 * k + 2) : pixel(2 * k);
  return larger(pair, __shfl_sync(~0u, offered, lane - quarter + (quarter + 1) % 4));
}

KERNEL(STEM_THREADS, P.occupancy) {
  u8 *const band = dynamic_shared() + L.band, *const weights = dynamic_shared() + L.weights;
  fetch_weights(args.weights + blockIdx.y * L.steps * STEM_STEP_BYTES);
  const u32 strips = (args.out_width + L.strip - 1) / L.strip;
  const u32 bands = (args.out_height + P.band.rows - 1) / P.band.rows;
  const u32 place = args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int out_x = place % strips * L.strip, out_y = place / strips % bands * P.band.rows;
  const int image = place / strips / bands;
  const int conv_x = POOLED ? 2 * out_x - P.x.pool_before : out_x;
  const int conv_y = POOLED ? 2 * out_y - P.y.pool_before : out_y;
  const int filter = blockIdx.y * STEM_FILTERS + threadIdx.x / 4 * 2;
  const Pack<f32, 4> affine = *(const Pack<f32, 4> *)(args.bias + 2 * filter);

  await_predecessors();
  const bool met = load_band(args, band, image, conv_y * P.y.stride - P.y.before, conv_x * P.x.stride - P.x.before);
  after_loading_band(args);
  const bool spoilt = __syncthreads_or(met);
  if (!await_weights()) return;

  const bool has_filters = P.filters % STEM_FILTERS == 0 || filter < P.filters;
  EpilogueShared shared;
  if (has_filters) epilogue_share(args, filter, shared);
  const auto finish = [&](int y, int x, f32 first, f32 second) {
    if (x >= L.strip || out_x + x >= args.out_width) return;
    const f32 results[] = {clamp_below(first * affine.at[2] + affine.at[0]),
                           clamp_below(second * affine.at[3] + affine.at[1])};
    const int row = (image * args.out_height + out_y + y) * args.out_width + out_x + x;
    EpilogueLoaded loaded;
    epilogue_load(args, row, filter, loaded);
    epilogue_finish(args, row, filter, results, loaded, shared);
  };

  // Every register starts with a value: with some left unset until the first row, NVRTC 13.0 lost an assignment below.
  Sums sums = {}, running = {};
#pragma unroll
  for (int i = 0; i < PIXELS / 2; ++i) running[i] = lowest_sum();
  const int rows = min(P.band.rows, args.out_height - out_y);
#pragma unroll 1
  for (int y = 0; y < stem_conv_rows(P, rows); ++y) {
    const int line = y * (P.y.stride / P.fold) * L.planes * LINE_BYTES;
    const bool inside = !POOLED || (u32)(conv_y + y) < (u32)args.conv_height;
    if (inside) {
      convolve_row(sums, shared_address(weights), shared_address(band) + line);
      if (!INTEGERS && __builtin_expect(spoilt, 0)) repair_row(sums, weights, band + line);
        // Pooling goes down first, so that it goes across only once for each row of the result.
#pragma unroll
      for (int i = 0; POOLED && i < PIXELS / 2; ++i) running[i] = larger(running[i], sums[i]);
    }
    if (!POOLED) {
      if (!has_filters) continue;
#pragma unroll
      for (int i = 0; i < PIXELS / 4; ++i)
        finish(y, pixel_of(i / 2, i % 2), sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
      continue;
    }
    if (y >= P.y.pool_taps - 1 && (y - P.y.pool_taps + 1) % 2 == 0) {
      mask_row(args, running, conv_x);
      Sum pooled[2 * BLOCKS];
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; ++i) pooled[i] = pool_across(running, i / 2, i % 2);
      if (has_filters) {
#pragma unroll
        for (int k = 0; k < BLOCKS; ++k)
          finish((y - P.y.pool_taps + 1) / 2, window_of(k), pooled[2 * k], pooled[2 * k + 1]);
      }
      // A window of three rows shares its last with the next one.
#pragma unroll
      for (int i = 0; i < PIXELS / 2; ++i) running[i] = P.y.pool_taps == 3 && inside ? sums[i] : lowest_sum();
    }
  }
}
