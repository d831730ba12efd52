#include "eval/kernels/tile.h"

#include "base/integer.h"

enum { PACK_AHEAD = 16 };

#define VECTOR_BYTES 16
#define MOST_VECTORS 2
#define TARGET
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))

#define ELEMENT float
#define NAMED(name) name##_f32
#include "eval/kernels/tile_template.h"

#define ELEMENT double
#define NAMED(name) name##_f64
#include "eval/kernels/tile_template.h"

#define ELEMENT uint32_t
#define NAMED(name) name##_u32
#include "eval/kernels/tile_template.h"

#define ELEMENT uint64_t
#define NAMED(name) name##_u64
#include "eval/kernels/tile_template.h"

#ifdef __x86_64__
#include <immintrin.h>

#undef VECTOR_BYTES
#undef TARGET
#undef MULTIPLY_ADD
#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,fma")))
#define MULTIPLY_ADD _mm256_fmadd_ps
#define ELEMENT float
#define NAMED(name) name##_avx2
#include "eval/kernels/tile_template.h"

#undef VECTOR_BYTES
#undef MOST_VECTORS
#undef TARGET
#undef MULTIPLY_ADD
#define VECTOR_BYTES 64
#define MOST_VECTORS 4
#define TARGET __attribute__((target("avx512f")))
#define MULTIPLY_ADD _mm512_fmadd_ps
#define ELEMENT float
#define NAMED(name) name##_avx512
#include "eval/kernels/tile_template.h"
#endif

DType tile_type(DType type) { return dtype_bytes(type) < 4 ? DTYPE_I32 : type; }

const TileKernels *tile_kernels(DType type, int most_vector_bytes) {
  if (type == DTYPE_F64) return &kernels_f64;
  if (type != DTYPE_F32) return dtype_bytes(type) == 4 ? &kernels_u32 : &kernels_u64;
#ifdef __x86_64__
  if (most_vector_bytes >= 64 && __builtin_cpu_supports("avx512f")) return &kernels_avx512;
  if (most_vector_bytes >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &kernels_avx2;
#endif
  (void)most_vector_bytes;
  return &kernels_f32;
}
