#include "target/target.h"

#include <string.h>

#include "base/arena.h"

#define BIT(type) (1u << DTYPE_##type)
#define TURING_TYPES (BIT(F16) | BIT(I8) | BIT(U8))
#define AMPERE_TYPES (TURING_TYPES | BIT(BF16) | BIT(F32))
#define ADA_TYPES (AMPERE_TYPES | BIT(F8_E4M3FN))

enum { KIB = 1 << 10 };

// The cards' figures are NVIDIA's nominal ones. The portable kernels' rates are those that their cost model assumes:
// fitted to an H100's timings for sm_90 and sm_100, and taken from the peaks elsewhere.
// clang-format off
static const Target targets[] = {
    {.arch = 75, .tensor_types = TURING_TYPES,
     .block_shared_bytes = 64 * KIB, .processor_shared_bytes = 64 * KIB, .reserved_shared_bytes = 0,
     .half_rate = 512, .float_rate = 64, .mma_rate = 512, .simt_rate = 56,
     .name = "T4", .processors = 40, .l2_bytes = 4 << 20, .clock_hertz = 1.59e9, .bytes_per_second = 0.32e12},

    {.arch = 80, .tensor_types = AMPERE_TYPES, .async_copies = true,
     .block_shared_bytes = 163 * KIB, .processor_shared_bytes = 164 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 1024, .float_rate = 64, .mma_rate = 1024, .simt_rate = 56,
     .name = "A100 SXM", .processors = 108, .l2_bytes = 40 << 20, .clock_hertz = 1.41e9, .bytes_per_second = 2.039e12},

    {.arch = 86, .tensor_types = AMPERE_TYPES, .async_copies = true,
     .block_shared_bytes = 99 * KIB, .processor_shared_bytes = 100 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 512, .float_rate = 128, .mma_rate = 512, .simt_rate = 100,
     .name = "RTX 3080", .processors = 68, .l2_bytes = 5 << 20, .clock_hertz = 1.71e9, .bytes_per_second = 0.76e12},

    {.arch = 87, .tensor_types = AMPERE_TYPES, .async_copies = true,
     .block_shared_bytes = 163 * KIB, .processor_shared_bytes = 164 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 1024, .float_rate = 128, .mma_rate = 1024, .simt_rate = 100,
     .name = "AGX Orin", .processors = 16, .l2_bytes = 4 << 20, .clock_hertz = 1.3e9, .bytes_per_second = 0.205e12},

    {.arch = 89, .tensor_types = ADA_TYPES, .async_copies = true,
     .block_shared_bytes = 99 * KIB, .processor_shared_bytes = 100 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 512, .float_rate = 128, .mma_rate = 512, .simt_rate = 100,
     .name = "RTX 4090", .processors = 128, .l2_bytes = 72 << 20, .clock_hertz = 2.52e9, .bytes_per_second = 1.008e12},

    {.arch = 90, .tensor_types = ADA_TYPES, .async_copies = true, .dependent_launch = true, .clusters = true,
     .wgmma = true,
     .block_shared_bytes = 227 * KIB, .processor_shared_bytes = 228 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 2048, .float_rate = 128, .mma_rate = 2400, .simt_rate = 100,
     .name = "H100 SXM", .processors = 132, .l2_bytes = 50 << 20, .clock_hertz = 1.83e9, .bytes_per_second = 3.35e12},

    {.arch = 100, .tensor_types = ADA_TYPES, .async_copies = true, .dependent_launch = true, .clusters = true,
     .block_shared_bytes = 227 * KIB, .processor_shared_bytes = 228 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 4096, .float_rate = 128, .mma_rate = 2400, .simt_rate = 100,
     .name = "B200", .processors = 148, .l2_bytes = 126 << 20, .clock_hertz = 1.86e9, .bytes_per_second = 8.0e12},

    {.arch = 120, .tensor_types = ADA_TYPES, .async_copies = true, .dependent_launch = true, .clusters = true,
     .block_shared_bytes = 99 * KIB, .processor_shared_bytes = 100 * KIB, .reserved_shared_bytes = KIB,
     .half_rate = 512, .float_rate = 128, .mma_rate = 512, .simt_rate = 100,
     .name = "RTX PRO 6000", .processors = 188, .l2_bytes = 128 << 20, .clock_hertz = 2.617e9, .bytes_per_second = 1.792e12},
};
// clang-format on

Target target_typical(int arch) {
  int row = 0;
  while (row + 1 < COUNT_OF(targets) && targets[row + 1].arch <= arch) ++row;
  Target target = targets[row];
  if (target.arch == arch) return target;
  // Kernels must fit whatever card this turns out to be, and none since sm_80 has had less shared memory than this.
  const Target *smallest = &targets[target.async_copies ? COUNT_OF(targets) - 1 : 0];
  target.arch = arch;
  target.wgmma = false;
  target.block_shared_bytes = smallest->block_shared_bytes;
  target.processor_shared_bytes = smallest->processor_shared_bytes;
  return target;
}

double target_peak_operations(const Target *target, DType type) {
  const double rate =
      target_multiplies(target, type) ? 2.0 * target->half_rate / dtype_bytes(type) : target->float_rate;
  return 2 * rate * target->clock_hertz * target->processors;
}

DType target_type_of_precision(const char *precision) {
  if (!strcmp(precision, "fp32")) return DTYPE_NONE;
  return !strcmp(precision, "tf32") ? DTYPE_F32 : !strcmp(precision, "bf16") ? DTYPE_BF16 : DTYPE_F16;
}
