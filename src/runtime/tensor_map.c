#include "runtime/tensor_map.h"

#include <inttypes.h>
#include <string.h>

static int corner(int64_t value) {
  if (value < INT16_MIN || value > INT16_MAX)
    fail(FERRULE_LIMIT_EXCEEDED, "a tensor map's corner, %" PRId64 ", is out of range", value);
  return (int)value;
}

MapGeometry tensor_map_geometry(const TensorMap *map, int64_t (*evaluate)(void *, Size), void *user) {
  MapGeometry geometry = {.map = map, .span = map->element_bytes};
  for (int axis = 0; axis < map->rank; ++axis) {
    const int64_t extent = evaluate(user, map->extents[axis]);
    const int64_t stride = axis ? evaluate(user, map->strides[axis]) : map->element_bytes;
    geometry.empty |= extent <= 0;
    geometry.extents[axis] = (uint64_t)max_i64(extent, 1);
    if (axis) geometry.strides[axis - 1] = (uint64_t)stride;
    geometry.span = checked_add(geometry.span, checked_mul(max_i64(extent, 1) - 1, stride));
  }
  for (int axis = 0; map->im2col && axis < map->rank - 2; ++axis) {
    geometry.lower_corner[axis] = corner(evaluate(user, map->lower_corner[axis]));
    geometry.upper_corner[axis] = corner(evaluate(user, map->upper_corner[axis]));
  }
  return geometry;
}

static CudaMapType element_type(const TensorMap *map) {
  switch (map->element_bytes) {
  case 1: return TENSOR_MAP_UINT8;
  case 2: return TENSOR_MAP_UINT16;
  case 4: return map->round_to_tf32 ? TENSOR_MAP_TFLOAT32 : TENSOR_MAP_UINT32;
  default: return TENSOR_MAP_UINT64;
  }
}

static CudaMapSwizzle swizzle(const TensorMap *map) {
  switch (map->swizzle_bytes) {
  case 32: return TENSOR_MAP_SWIZZLE_32;
  case 64: return TENSOR_MAP_SWIZZLE_64;
  case 128: return TENSOR_MAP_SWIZZLE_128;
  default: return TENSOR_MAP_SWIZZLE_NONE;
  }
}

static CudaResult encode(const MapGeometry *geometry, DeviceAddress base, CudaTensorMap *encoded) {
  const TensorMap *map = geometry->map;
  uint32_t box[5] = {0}, steps[5] = {0};
  for (int axis = 0; axis < map->rank; ++axis) {
    box[axis] = (uint32_t)map->box[axis];
    steps[axis] = map->element_strides[axis] ? (uint32_t)map->element_strides[axis] : 1;
  }
  void *address = (void *)(uintptr_t)base;
  if (map->im2col)
    return driver()->TensorMapEncodeIm2col(encoded, element_type(map), (uint32_t)map->rank, address, geometry->extents,
                                           geometry->strides, geometry->lower_corner, geometry->upper_corner, box[0],
                                           box[1], steps, TENSOR_MAP_INTERLEAVE_NONE, swizzle(map),
                                           TENSOR_MAP_PROMOTE_128, TENSOR_MAP_FILL_ZERO);
  return driver()->TensorMapEncodeTiled(encoded, element_type(map), (uint32_t)map->rank, address, geometry->extents,
                                        geometry->strides, box, steps, TENSOR_MAP_INTERLEAVE_NONE, swizzle(map),
                                        TENSOR_MAP_PROMOTE_128, TENSOR_MAP_FILL_ZERO);
}

static _Noreturn void fail_to_encode(const MapGeometry *geometry, DeviceAddress base, CudaResult result) {
  const TensorMap *map = geometry->map;
  Text text = {.arena = arena_open()};
  text_printf(&text, "tensor map at %#" PRIx64 " (%d-byte elements, swizzle %d; extent/stride/box", base,
              map->element_bytes, map->swizzle_bytes);
  for (int axis = 0; axis < map->rank; ++axis)
    text_printf(&text, " %" PRIu64 "/%" PRIu64 "/%d", geometry->extents[axis],
                axis ? geometry->strides[axis - 1] : (uint64_t)map->element_bytes, map->box[axis]);
  text_printf(&text, ")");
  Cleanup note;
  note_push(&note, text_string(&text));
  driver_fail(map->im2col ? "cuTensorMapEncodeIm2col" : "cuTensorMapEncodeTiled", result);
}

void tensor_map_encode(const MapGeometry *geometry, DeviceAddress base, void *to) {
  CudaTensorMap encoded = {0};
  const CudaResult result = encode(geometry, base, &encoded);
  // No kernel uses the map of an empty tensor, whose strides and corners need not make sense.
  if (result != DRIVER_SUCCESS && !geometry->empty) fail_to_encode(geometry, base, result);
  // Drivers up to CUDA 13.1 set a bit that is unsafe for tensors under 128 KiB. CUTLASS clears it too.
  if (driver()->version <= 13010 && geometry->span < (int64_t)128 * 1024) encoded.words[1] &= ~((uint64_t)1 << 21);
  memcpy(to, &encoded, sizeof encoded);
}
