// The gate of a squeeze-and-excite block: the mean of each channel over an image, and two small layers.
//
// A block, or a cluster, takes one image. Each block of a cluster has a slice of the channels, which it pools and
// multiplies by the first layer's weights, and a slice of the second layer's columns. So all that blocks exchange is
// their partial sums of the few hidden values. The weights come into shared memory while the kernel before still runs.
// What is pooled is the image's pixels, or the sums of tiles of them that a depthwise convolution left. Quantised
// pixels are pooled as they are, and their means are dequantised.
//
// Barriers: each block sends its partial sums to all with st.async, and waits on its own mbarrier until all have come.
// The cluster barrier at the start shows that every mbarrier has been initialised.
#include "mma.cuh"
#if __CUDA_ARCH__ >= 900
#include "hopper.cuh"
#endif

constexpr ExciteLayer FIRST = excite_layer(P, 0), SECOND = excite_layer(P, 1);
constexpr ExciteShared SHARED = excite_shared(P);
constexpr int WIDTH = P.element_bytes == 4 ? 4 : 8, SLICE = 8 * FIRST.vectors, LANES = P.threads / (SLICE / WIDTH);
static_assert(P.channels % 8 == 0 && LANES > 0, "a block has a thread for each vector of its slice");
static_assert(FIRST.quads <= P.threads, "and one for each quad of hidden values");

typedef Pack<f32, 4> Quad;

template <class Type> DEVICE Type &shared_at(int offset) { return *(Type *)(dynamic_shared() + offset); }

DEVICE void fetch_weights(const Arguments &args, int rank) {
  const u8 *from = args.weights + rank * SHARED.lanes;
  for (int offset = 16 * threadIdx.x; offset < SHARED.lanes; offset += 16 * P.threads) {
#if __CUDA_ARCH__ >= 800
    async_copy<false>(shared_address(dynamic_shared()) + offset, from + offset, 16);
#else
    shared_at<Quad>(offset) = *(const Quad *)(from + offset);
#endif
  }
}

DEVICE void await_weights() {
#if __CUDA_ARCH__ >= 800
  async_commit();
  async_wait<0>();
#endif
}

template <int TEAM> DEVICE f32 sum_across(f32 x) {
#pragma unroll
  for (int distance = 1; distance < TEAM; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

// Each lane of threads adds up every LANES-th row.
DEVICE void sum_rows(const Arguments &args, int image, int rank) {
  constexpr int BATCH = 8;
  const int lane = threadIdx.x / (SLICE / WIDTH), channel = rank * SLICE + threadIdx.x % (SLICE / WIDTH) * WIDTH;
  const Pooled *from = args.pooled + (i64)image * args.image_step + channel;
  Pack<f32, WIDTH> sums = {};
  const u32 rows = args.rows;
  for (u32 row = lane; lane < LANES && channel < P.channels && row < rows; row += BATCH * LANES) {
    Columns<Pooled, WIDTH> batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (row + i * LANES < rows)
        load_columns<true, true>(batch[i], from + (i64)(row + i * LANES) * args.row_step, 1, WIDTH);
#pragma unroll
    for (int i = 0; i < BATCH * WIDTH; ++i) sums.at[i % WIDTH] += DECODE_POOLED(batch[i / WIDTH], i % WIDTH);
  }
  shared_at<Pack<f32, WIDTH>>(SHARED.lanes + threadIdx.x * sizeof sums) = sums;
}

DEVICE void take_means(const Arguments &args, int rank) {
  constexpr int TEAM = P.threads >= 16 * SLICE ? 16 : P.threads >= 4 * SLICE ? 4 : 1;
#pragma unroll
  for (int first = 0; first < SLICE; first += P.threads / TEAM) {
    const int channel = first + threadIdx.x / TEAM;
    f32 sum = 0;
#pragma unroll 8
    for (int lane = threadIdx.x % TEAM; channel < SLICE && lane < LANES; lane += TEAM)
      sum += shared_at<f32>(SHARED.lanes + 4 * (lane * SLICE + channel));
    sum = sum_across<TEAM>(sum);
    if (channel >= SLICE || threadIdx.x % TEAM) continue;
    f32 mean = sum / args.pixels;
#ifdef POOLS_CODES
    const Pack<f32, 2> coding = ((const Pack<f32, 2> *)args.codings)[min(rank * SLICE + channel, P.channels - 1)];
    mean = mean * coding.at[0] + coding.at[1];
#endif
    shared_at<f32>(SHARED.means + 4 * channel) = mean;
  }
}

// Calls `take(quad, member, sums)` in each thread of the team that has multiplied a quad of columns.
template <int VECTORS, int QUADS, int TEAM, class Take> DEVICE void multiply(int weights, int inputs, Take take) {
#pragma unroll 1
  for (int first = 0; first < QUADS; first += P.threads / TEAM) {
    const int quad = first + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    Quad sums = {};
#pragma unroll 2
    for (int vector = member; quad < QUADS && vector < VECTORS; vector += TEAM) {
      const Pack<f32, 8> x = shared_at<Pack<f32, 8>>(inputs + 32 * vector);
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        const Columns<u16, 8> w =
            shared_at<Columns<u16, 8>>(weights + ((column * QUADS + quad) * VECTORS + vector) * 16);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums.at[column] += x.at[i] * DECODE(w, i);
      }
    }
#pragma unroll
    for (int column = 0; column < 4; ++column) sums.at[column] = sum_across<TEAM>(sums.at[column]);
    if (quad < QUADS) take(quad, member, sums);
  }
}

DEVICE void prepare_exchange() {
#if __CUDA_ARCH__ >= 900
  if constexpr (P.cluster > 1) {
    const u32 barrier = shared_address(dynamic_shared()) + SHARED.barrier;
    if (threadIdx.x == 0) {
      barrier_init(barrier, 1);
      barrier_arrive_expecting(barrier, P.cluster * FIRST.quads * 16);
      fence_async_proxy();
    }
    cluster_arrive(), cluster_wait();
  }
#endif
}

DEVICE void send(int rank, int quad, int member, Quad sums) {
  const int place = SHARED.inbox + (rank * FIRST.quads + quad) * 16;
#if __CUDA_ARCH__ >= 900
  if constexpr (P.cluster > 1) {
    const u32 base = shared_address(dynamic_shared());
    for (int other = member; other < P.cluster; other += FIRST.team)
      store_remote(cluster_address(base + place, other), bits_of_float(sums.at[0]), bits_of_float(sums.at[1]),
                   bits_of_float(sums.at[2]), bits_of_float(sums.at[3]), cluster_address(base + SHARED.barrier, other));
    return;
  }
#endif
  if (member == 0) shared_at<Quad>(place) = sums;
}

DEVICE void await_inbox() {
#if __CUDA_ARCH__ >= 900
  if constexpr (P.cluster > 1) return barrier_wait(shared_address(dynamic_shared()) + SHARED.barrier, 0);
#endif
  __syncthreads();
}

// `sums` starts as the bias.
DEVICE void finish_hidden(const Arguments &args, int image, Quad sums) {
  const int column = 4 * threadIdx.x;
#pragma unroll
  for (int i = 0; i < 4 * P.cluster; ++i)
    sums.at[i % 4] += shared_at<Quad>(SHARED.inbox + i / 4 * FIRST.quads * 16 + 4 * column).at[i % 4];
  Quad values = {};
  if (column < P.hidden) {
    squeeze::EpilogueShared shared;
    squeeze::EpilogueLoaded loaded;
    squeeze::epilogue_share(args, column, shared);
    squeeze::epilogue_load(args, image, column, loaded);
    const auto packed = squeeze::epilogue_finish(args, image, column, sums.at, loaded, shared);
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] = column + i < P.hidden ? column_at(packed, i) : 0;
  }
  shared_at<Quad>(SHARED.hidden + 4 * column) = values;
}

KERNEL(P.threads, 1) {
  const int image = blockIdx.x / P.cluster, rank = blockIdx.x % P.cluster;
  const Quad *biases = (const Quad *)args.bias, *own_biases = biases + FIRST.quads + rank * SECOND.quads;
  fetch_weights(args, rank);
  const Quad first_bias = biases[min((int)threadIdx.x, FIRST.quads - 1)];
  const Quad second_bias = own_biases[min((int)threadIdx.x / SECOND.team, SECOND.quads - 1)];
  prepare_exchange();
  await_predecessors();
  release_successors();

  sum_rows(args, image, rank);
  await_weights();
  __syncthreads();
  take_means(args, rank);
  __syncthreads();
  multiply<FIRST.vectors, FIRST.quads, FIRST.team>(
      SHARED.first, SHARED.means, [&](int quad, int member, Quad sums) { send(rank, quad, member, sums); });
  await_inbox();
  if (threadIdx.x < FIRST.quads) finish_hidden(args, image, first_bias);
  __syncthreads();
  multiply<SECOND.vectors, SECOND.quads, SECOND.team>(
      SHARED.second, SHARED.hidden, [&](int quad, int member, Quad sums) {
        const int column = 4 * (rank * SECOND.quads + quad);
        if (member || column >= P.outputs) return;
        const Quad bias = quad < P.threads / SECOND.team ? second_bias : own_biases[quad];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.at[i] += bias.at[i];
        epilogue_run(args, image, column, sums.at);
      });
}
