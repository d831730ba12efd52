// Encoding the tensor maps that kernels load and store through.
#pragma once

#include "plan/plan.h"
#include "runtime/driver.h"

// A tensor map's sizes at one set of shapes, in the driver's terms.
typedef struct MapGeometry {
  const TensorMap *map;
  uint64_t extents[5], strides[4];
  int lower_corner[3], upper_corner[3];
  int64_t span; // from its first byte to just past its last
  bool empty;
} MapGeometry;

MapGeometry tensor_map_geometry(const TensorMap *map, int64_t (*evaluate)(void *user, Size size), void *user);

// Writes 128 bytes.
void tensor_map_encode(const MapGeometry *geometry, DeviceAddress base, void *to);
