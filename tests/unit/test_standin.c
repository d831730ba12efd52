// The stand-in itself: that it computes what a card does, and that it notices what a card would not forgive.
#include "unit.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cuda/codegen/nvrtc.h"
#include "ir/scalar_math.h"
#include "runtime/device.h"
#include "standin.h"

#define CODE(...) #__VA_ARGS__

typedef struct Arguments {
  CudaTensorMap first, second;
  DeviceAddress in, out;
} Arguments;

typedef struct Trial {
  const char *code;
  unsigned blocks, threads, shared_bytes, cluster;
  Arguments arguments;
  char complaint[4096]; // what the stand-in said
} Trial;

static void unload(void *module) { cuModuleUnload(module); }

static CudaResult launch(Arena *arena, Trial *trial) {
  const char *text = arena_printf(arena,
                                  "#define KERNEL_NAME trial\n#include \"device.cuh\"\n#include \"hopper.cuh\"\n"
                                  "struct Arguments { TensorMap first, second; f32 *in, *out; };\n"
                                  "constexpr int THREADS = %u;\n%s",
                                  trial->threads, trial->code);
  CudaModule module;
  CudaFunction function;
  DRIVER_CALL(ModuleLoadData, &module, nvrtc_compile(nvrtc_load(13000), arena, "trial", text, 90).cubin.data);
  device_defer(arena, unload, module);
  DRIVER_CALL(ModuleGetFunction, &function, module, "trial");
  CudaLaunchAttribute cluster = {LAUNCH_CLUSTER, {.cluster = {trial->cluster, 1, 1}}};
  const CudaLaunchConfig config = {{trial->blocks, 1, 1}, {trial->threads, 1, 1}, trial->shared_bytes, NULL, &cluster,
                                   trial->cluster != 0};

  FILE *log = tmpfile();
  const int usual = dup(STDERR_FILENO);
  assert_true(log && usual >= 0);
  dup2(fileno(log), STDERR_FILENO);
  CudaResult result = cuLaunchKernelEx(&config, function, (void *[]){&trial->arguments}, NULL);
  if (!result) result = cuStreamSynchronize(NULL);
  dup2(usual, STDERR_FILENO);
  close(usual);
  trial->complaint[pread(fileno(log), trial->complaint, sizeof trial->complaint - 1, 0)] = 0;
  fclose(log);
  standin_clear_fault();
  return result;
}

static f32 *run(Arena *arena, Trial *trial, int outputs) {
  trial->arguments.out = device_alloc(arena, sizeof(f32) * (size_t)outputs);
  launch(arena, trial);
  assert_string_equal(trial->complaint, "");
  f32 *out = arena_new(arena, f32, outputs);
  device_download(out, trial->arguments.out, sizeof(f32) * (size_t)outputs, NULL);
  return out;
}

static void *upload(Arena *arena, const void *bytes, size_t size) {
  const DeviceAddress address = device_alloc(arena, size);
  device_upload(address, bytes, size, NULL);
  return (void *)address;
}

static f16 *small_integers(Arena *arena, int count) {
  static u32 state;
  f16 *values = arena_new(arena, f16, count);
  for (int i = 0; i < count; ++i) values[i] = f16_encode((f32)((state = state * 1664525 + 1013904223) >> 29) - 3);
  return values;
}

// clang-format off
static void threads_meet_in_warps_and_blocks(Arena *arena) {
  Trial trial = {.blocks = 3, .threads = 96, .code = CODE(
    KERNEL(THREADS, 1) {
      __shared__ f32 sums[3];
      f32 sum = threadIdx.x + blockIdx.x;
      for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
      if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
      const int odd = __syncthreads_count(threadIdx.x % 2), fifths = __popc(__ballot_sync(~0u, threadIdx.x % 5 == 0));
      if (threadIdx.x == 0) args.out[blockIdx.x] = sums[0] + sums[1] + sums[2] + 1000 * odd + sqrt(1e10f) * fifths;
    })};
  const f32 *out = run(arena, &trial, 3);
  for (int block = 0; block < 3; ++block) assert_int_equal(out[block], 95 * 48 + 96 * block + 48000 + 700000);
}

static void a_missing_barrier_reads_poison(Arena *arena) {
  Trial trial = {.blocks = 2, .threads = 64, .code = CODE(
    KERNEL(THREADS, 1) {
      __shared__ f32 value;
      if (threadIdx.x == 0) value = 1;
      if (threadIdx.x == 63) args.out[blockIdx.x] = value;
    })};
  const f32 *out = run(arena, &trial, 2);
  assert_true(isnan(out[0] + out[1]));
}

static void blocks_of_a_cluster_have_their_own_shared_memory(Arena *arena) {
  Trial trial = {.blocks = 8, .threads = 32, .cluster = 4, .code = CODE(
    KERNEL(THREADS, 1) {
      __shared__ Pack<f32, 4> inbox;
      __shared__ u64 barrier;
      const u32 at = shared_address(&barrier), next = (cluster_rank() + 1) % 4;
      if (threadIdx.x == 0) barrier_init(at, 1), barrier_arrive_expecting(at, 16);
      cluster_arrive(), cluster_wait();
      if (threadIdx.x == 5)
        store_remote(cluster_address(shared_address(&inbox), next), 0, 0, bits_of_float(blockIdx.x), 0,
                     cluster_address(at, next));
      barrier_wait(at, 0);
      args.out[blockIdx.x] = inbox.at[2];
    })};
  const f32 *out = run(arena, &trial, 8);
  for (int block = 0; block < 8; ++block) assert_int_equal(out[block], block / 4 * 4 + (block + 3) % 4);
}

static void faults_are_explained(Arena *arena) {
  static const char *const cases[][2] = {
    {"named_barrier_sync(3, 96);", "threads 0 to 63: at named barrier 3"},
    {"if (!threadIdx.x) barrier_init(s, 1), barrier_arrive_expecting(s, 32), bulk_load(s + 16, args.out, 16, s);"
     "__syncthreads(); barrier_wait(s, 0);", "lacks 0 of 1 arrivals and 16 bytes"},
    {"barrier_wait(s, 0);", "has not initialised a barrier"},
    {"barrier_init(s, 1); bulk_load(s + 48, args.out, 32, s);", "out of range"},
    {"registers_raise<256>(); registers_lower<24>(); registers_raise<16>();", "cannot raise"},
#ifndef __SANITIZE_ADDRESS__
    {"*(Pack<f32, 4> *)(args.out + 2) = {};", "misaligned access"},
    {"args.out[10] = 0;", "wrote past an allocation of 40 bytes"},
    {"args.out[0] = args.out[64];", "illegal address"},
    {"dynamic_shared()[64] = 0;", "wrote past its 64 bytes"},
    {"__shared__ int a[8]; a[threadIdx.x] = 1; args.out[0] = a[0];", "index 8 is outside"},
#endif
  };
  for (int i = 0; i < COUNT_OF(cases); ++i) {
    Trial trial = {.blocks = 1, .threads = 64, .shared_bytes = 64, .arguments.out = device_alloc(arena, 40)};
    trial.code = arena_printf(arena, "KERNEL(THREADS, 1) { const u32 s = shared_address(dynamic_shared()); %s }",
                              cases[i][0]);
    assert_int_not_equal(launch(arena, &trial), 0);
    if (!strstr(trial.complaint, cases[i][1])) assert_string_equal(trial.complaint, cases[i][1]);
  }
}

// The instruction sequence, descriptors and tensor maps of a convolution that gave right results on an H100.
static const char convolution_code[] = CODE(
  DEFINE_WGMMA(mma, f32, f16, f16, 16, 0, "")
  DEVICE u64 tile(u32 address) {
    return (address & 0x3FFFF) >> 4 | 1ull << 16 | u64(8 * KB >> 4) << 32 | u64(KB == 128 ? 1 : 2) << 62;
  }
  KERNEL(THREADS, 1) {
    constexpr int STAGE = 80 * KB, P = 5;
    const u32 stages = shared_address(dynamic_shared()), full = stages + 2 * STAGE, empty = full + 16;
    const int row = 64 * blockIdx.x, lane = threadIdx.x % 32;
    if (threadIdx.x < 2) barrier_init(full + 8 * threadIdx.x, 1), barrier_init(empty + 8 * threadIdx.x, 4);
    __syncthreads();
    for (int step = 0; threadIdx.x == 128 && step < 9; ++step) {
      const u32 a = stages + step % 2 * STAGE, barrier = full + step % 2 * 8;
      barrier_wait(empty + step % 2 * 8, step / 2 % 2 ^ 1);
      barrier_arrive_expecting(barrier, STAGE);
      tma_load_im2col(a, args.first, barrier, 0, row % P * 2 - 1, row / P % P * 2 - 1, row / P / P, step % 3, step / 3);
      tma_load(a + 64 * KB, args.second, barrier, step * KB / 2, 0);
    }
    if (threadIdx.x >= 128) return;
    f32 sum[8];
    for (int step = 0; step < 9; ++step) {
      const u32 a = stages + step % 2 * STAGE;
      barrier_wait(full + step % 2 * 8, step / 2 % 2);
      wgmma_fence();
      for (int i = 0; i < KB / 32; ++i) mma(sum, tile(a) + 2 * i, tile(a + 64 * KB) + 2 * i, step + i);
      wgmma_commit();
      wgmma_wait<1>();
      if (step >= LAG && lane == 0) barrier_arrive(empty + (step - LAG) % 2 * 8);
    }
    wgmma_wait<0>();
    for (int i = 0; i < 8; ++i)
      args.out[(row + threadIdx.x / 32 * 16 + lane / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = sum[i];
  });
// clang-format on

// Four 9 x 9 images, 3 x 3 filters, stride 2, padding 1. A consumer releases a stage `lag` steps after it used it.
static int convolution_errors(Arena *arena, int channels, int lag) {
  const uint64_t pixel = 2 * (uint64_t)channels;
  const f16 *image = small_integers(arena, 4 * 81 * channels), *weights = small_integers(arena, 16 * 9 * channels);
  Trial trial = {.blocks = 2, .threads = 160, .shared_bytes = 160 * (unsigned)pixel + 32};
  trial.code = arena_printf(arena, "constexpr int KB = %d, LAG = %d; %s", 2 * channels, lag, convolution_code);
  const int swizzle = channels == 64 ? TENSOR_MAP_SWIZZLE_128 : TENSOR_MAP_SWIZZLE_64;
  DRIVER_CALL(TensorMapEncodeIm2col, &trial.arguments.first, TENSOR_MAP_UINT16, 4, upload(arena, image, pixel * 4 * 81),
              (uint64_t[]){pixel / 2, 9, 9, 4}, (uint64_t[]){pixel, 9 * pixel, 81 * pixel}, (int[]){-1, -1},
              (int[]){-1, -1}, (uint32_t)channels, 64, (uint32_t[]){1, 2, 2, 1}, 0, swizzle, 2, 0);
  DRIVER_CALL(TensorMapEncodeTiled, &trial.arguments.second, TENSOR_MAP_UINT16, 2,
              upload(arena, weights, pixel * 16 * 9), (uint64_t[]){9 * pixel / 2, 16}, (uint64_t[]){9 * pixel},
              (uint32_t[]){(uint32_t)channels, 16}, (uint32_t[]){1, 1}, 0, swizzle, 2, 0);
  const f32 *out = run(arena, &trial, 128 * 16);
  int errors = 0;
  for (int i = 0; i < 128 * 16; ++i) {
    f32 sum = 0;
    for (int row = i / 16, k = 0; row < 100 && k < 9 * channels; ++k) {
      const int y = row / 5 % 5 * 2 - 1 + k / channels / 3, x = row % 5 * 2 - 1 + k / channels % 3;
      if (y >= 0 && y < 9 && x >= 0 && x < 9)
        sum += f16_decode(image[(row / 25 * 81 + y * 9 + x) * channels + k % channels]) *
               f16_decode(weights[i % 16 * 9 * channels + k]);
    }
    errors += out[i] != sum;
  }
  return errors;
}

static void a_convolution_proven_on_a_card_is_right(Arena *arena) {
  assert_int_equal(convolution_errors(arena, 64, 1), 0);
  assert_int_equal(convolution_errors(arena, 32, 1), 0);
}

static void releasing_a_stage_early_spoils_the_result(Arena *arena) {
  assert_true(convolution_errors(arena, 64, 0) > 0);
}

// clang-format off
static void registers_multiply_a_transposed_tile(Arena *arena) {
  Trial trial = {.blocks = 1, .threads = 128, .shared_bytes = 4104, .code = CODE(
    DEFINE_WGMMA_FROM_REGISTERS(mma, f32, f16, f16, 128, 1, "")
    KERNEL(THREADS, 1) {
      const u32 b = shared_address(dynamic_shared()), barrier = b + 4096;
      const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
      if (threadIdx.x == 0) {
        barrier_init(barrier, 1), barrier_arrive_expecting(barrier, 4096);
        tma_load(b, args.first, barrier, 0, 0), tma_load(b + 2048, args.first, barrier, 64, 0);
      }
      __syncthreads();
      barrier_wait(barrier, 0);
      u32 a[4];
      for (int i = 0; i < 4; ++i) a[i] = ((const u32 *)args.in)[(row + i % 2 * 8) * 8 + i / 2 * 4 + pair];
      f32 sum[64];
      wgmma_fence();
      mma(sum, a, b >> 4 | 128ull << 16 | 64ull << 32 | 1ull << 62, 0);
      wgmma_commit();
      wgmma_wait<0>();
      for (int i = 0; i < 64; ++i) args.out[(row + i / 2 % 2 * 8) * 128 + i / 4 * 8 + pair * 2 + i % 2] = sum[i];
    })};
  // clang-format on
  const f16 *a = small_integers(arena, 64 * 16), *b = small_integers(arena, 16 * 128);
  trial.arguments.in = (DeviceAddress)upload(arena, a, 2048);
  DRIVER_CALL(TensorMapEncodeTiled, &trial.arguments.first, TENSOR_MAP_UINT16, 2, upload(arena, b, 4096),
              (uint64_t[]){128, 16}, (uint64_t[]){256}, (uint32_t[]){64, 16}, (uint32_t[]){1, 1}, 0,
              TENSOR_MAP_SWIZZLE_128, 0, 0);
  const f32 *out = run(arena, &trial, 64 * 128);
  for (int i = 0; i < 64 * 128; ++i) {
    f32 sum = 0;
    for (int k = 0; k < 16; ++k) sum += f16_decode(a[i / 128 * 16 + k]) * f16_decode(b[k * 128 + i % 128]);
    assert_true(out[i] == sum);
  }
}

static void work_is_done_only_when_awaited(Arena *arena) {
  const long objects = standin_live_objects();
  Arena *scratch = arena_open();
  CudaStream stream = device_stream(scratch);
  u8 *pinned = device_alloc_pinned(scratch, 1);
  const DeviceAddress address = device_alloc(arena, 1);
  device_fill(address, 7, 1, stream);
  device_download(pinned, address, 1, stream);
  assert_int_equal(*pinned, 0xFF);
  device_wait(stream);
  assert_int_equal(*pinned, 7);
  arena_close(scratch);
  assert_int_equal(standin_live_objects(), objects + 1);
}

static void a_capture_forbids_allocation(Arena *arena) {
  CudaStream stream = device_stream(arena);
  CudaGraph graph;
  DeviceAddress address;
  assert_int_equal(cuStreamBeginCapture_v2(stream, CAPTURE_MODE_THREAD_LOCAL), 0);
  assert_int_equal(cuMemAlloc_v2(&address, 1), 900);
  assert_int_equal(cuStreamEndCapture(stream, &graph), 901);
}

static void the_nth_call_can_be_made_to_fail(Arena *arena) {
  DeviceAddress address;
  standin_fail("cuMemAlloc", 2, 0);
  device_alloc(arena, 1);
  assert_int_equal(cuMemAlloc_v2(&address, 1), DRIVER_OUT_OF_MEMORY);
  assert_int_equal(standin_fail("", 0, 0), 0);
}

int main(void) {
  CudaContext context;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  const struct CMUnitTest tests[] = {UNIT_TEST(threads_meet_in_warps_and_blocks),
                                     UNIT_TEST(a_missing_barrier_reads_poison),
                                     UNIT_TEST(blocks_of_a_cluster_have_their_own_shared_memory),
                                     UNIT_TEST(faults_are_explained),
                                     UNIT_TEST(a_convolution_proven_on_a_card_is_right),
                                     UNIT_TEST(releasing_a_stage_early_spoils_the_result),
                                     UNIT_TEST(registers_multiply_a_transposed_tile),
                                     UNIT_TEST(work_is_done_only_when_awaited),
                                     UNIT_TEST(a_capture_forbids_allocation),
                                     UNIT_TEST(the_nth_call_can_be_made_to_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
