// Encoding tensor maps, under the rules that cuda.h gives.
#include <string.h>

#include "driver/state.h"

_Static_assert(sizeof(EncodedMap) <= sizeof(CudaTensorMap), "a map has 128 bytes");

static CudaResult encode_tensor(EncodedMap *map, CudaMapType type, uint32_t rank, void *base, const uint64_t *extents,
                                const uint64_t *strides, const uint32_t *steps) {
  static const u8 element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  REQUIRE(card.arch >= 90, NOT_SUPPORTED, "sm_%d has no tensor maps", card.arch);
  REQUIRE(type >= 0 && type < (int)sizeof element_bytes, INVALID_VALUE, "unknown type %d", type);
  REQUIRE(rank >= (map->im2col ? 3u : 1u) && rank <= 5, INVALID_VALUE, "a rank of %u", rank);
  REQUIRE(base && (size_t)base % 16 == 0, INVALID_VALUE, "the address %p is null or not a multiple of 16", base);
  map->magic = MAP_MAGIC;
  map->base = base;
  map->rank = (u8)rank;
  map->element_bytes = element_bytes[type];
  map->round_to_tf32 = type >= TENSOR_MAP_TFLOAT32;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    REQUIRE(extents[axis] - 1 < 1ull << 32, INVALID_VALUE, "axis %u has an extent of %lu", axis, extents[axis]);
    REQUIRE(steps[axis] - 1 < 8, INVALID_VALUE, "axis %u has an element stride of %u", axis, steps[axis]);
    map->last[axis] = (u32)(extents[axis] - 1);
    map->steps[axis] = (u8)steps[axis];
    if (!axis) continue;
    const uint64_t stride = map->strides[axis - 1] = strides[axis - 1];
    REQUIRE(stride % 16 == 0 && stride < 1ull << 40, INVALID_VALUE, "axis %u has a stride of %lu bytes", axis, stride);
  }
  return DRIVER_SUCCESS;
}

static CudaResult finish_map(CudaTensorMap *result, EncodedMap *map, CudaMapInterleave interleave,
                             CudaMapSwizzle swizzle, CudaMapPromotion promotion, CudaMapFill fill) {
  REQUIRE((size_t)result % 64 == 0, INVALID_VALUE, "the map is not aligned to 64 bytes");
  REQUIRE(swizzle >= 0 && swizzle <= TENSOR_MAP_SWIZZLE_128 && promotion >= 0 && promotion <= 3, INVALID_VALUE,
          "unknown swizzle or promotion");
  REQUIRE(!interleave && !fill, NOT_SUPPORTED, "the stand-in neither interleaves nor fills with NaN");
  map->swizzle_bytes = (u8)(swizzle ? 16 << swizzle : 0);
  const int row_bytes = map->box[0] * map->element_bytes;
  REQUIRE(row_bytes % 16 == 0, INVALID_VALUE, "the box's rows of %d bytes are not a multiple of 16", row_bytes);
  REQUIRE(!swizzle || row_bytes <= map->swizzle_bytes, INVALID_VALUE, "rows of %d bytes under a swizzle of %d",
          row_bytes, map->swizzle_bytes);
  memset((void *)result, 0, sizeof *result);
  memcpy((void *)result, map, sizeof *map);
  return DRIVER_SUCCESS;
}

CudaResult cuTensorMapEncodeTiled(CudaTensorMap *map, CudaMapType type, uint32_t rank, void *base,
                                  const uint64_t *extents, const uint64_t *strides, const uint32_t *box,
                                  const uint32_t *element_strides, CudaMapInterleave interleave, CudaMapSwizzle swizzle,
                                  CudaMapPromotion promotion, CudaMapFill fill) {
  ENTER(IN_CONTEXT);
  EncodedMap encoded = {0};
  TRY(encode_tensor(&encoded, type, rank, base, extents, strides, element_strides));
  for (uint32_t axis = 0; axis < rank; ++axis) {
    REQUIRE(box[axis] - 1 < 256, INVALID_VALUE, "the box has %u elements on axis %u", box[axis], axis);
    encoded.box[axis] = (u16)box[axis];
  }
  return finish_map(map, &encoded, interleave, swizzle, promotion, fill);
}

CudaResult cuTensorMapEncodeIm2col(CudaTensorMap *map, CudaMapType type, uint32_t rank, void *base,
                                   const uint64_t *extents, const uint64_t *strides, const int *lower_corner,
                                   const int *upper_corner, uint32_t channels, uint32_t pixels,
                                   const uint32_t *element_strides, CudaMapInterleave interleave,
                                   CudaMapSwizzle swizzle, CudaMapPromotion promotion, CudaMapFill fill) {
  ENTER(IN_CONTEXT);
  EncodedMap encoded = {.im2col = true, .box = {(u16)channels, (u16)pixels}};
  TRY(encode_tensor(&encoded, type, rank, base, extents, strides, element_strides));
  REQUIRE(channels - 1 < 256 && pixels - 1 < 1024, INVALID_VALUE, "%u pixels of %u channels", pixels, channels);
  const int limit = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
  for (uint32_t i = 0; i < rank - 2; ++i) {
    const int lower = lower_corner[i], upper = upper_corner[i];
    REQUIRE(lower >= -limit && lower < limit && upper >= -limit && upper < limit, INVALID_VALUE,
            "the corners %d and %d are out of range", lower, upper);
    REQUIRE((i64)extents[i + 1] + upper > lower, INVALID_VALUE, "the bounding box is empty on axis %u", i + 1);
    encoded.lower[i] = (i16)lower;
    encoded.upper[i] = (i16)upper;
  }
  return finish_map(map, &encoded, interleave, swizzle, promotion, fill);
}
