// The layers that ONNX's operators and other runtimes' have in common.
#pragma once

#include "onnx/operators/common/interpolation.h"

// What Gemm makes of the node's inputs and attributes. (layers/linear.c)
Value *general_product(Lowering *l);

// Standardises x [N, C, ...] within each of `groups` groups of channels. (layers/normalize.c)
Value *standardize_groups(Graph *g, Value *x, int64_t groups, double epsilon);

// ---- layers/sampling.c ----

typedef enum GridPadding { GRID_ZEROS, GRID_BORDER, GRID_REFLECTION } GridPadding;

Value *sample_grid(Graph *g, Value *x, Value *grid, Interpolation kind, GridPadding padding, bool align_corners);

typedef enum RegionPooling {
  REGION_MEAN,
  REGION_MAX_OF_TAPS, // the largest of the four weighted neighbours of any sample, as ONNX has it
  REGION_MAX_OF_SAMPLES
} RegionPooling;

// Pictures of any sizes, flattened and joined. The other three are int64: a scalar, or one for each region.
typedef struct Planes {
  Value *table; // [C, pixels]
  Value *start, *sides[2];
} Planes;

typedef struct RegionAlignment {
  RegionPooling pooling;
  int64_t bins[2];
  int64_t samples;     // along each side of a bin; 0 for as many as it has pixels
  double least_length; // of a region's side
} RegionAlignment;

// The pictures of x [N, C, H, W] that `images` [R] names. `index` and `data` are the inputs that those came from.
Planes planes_of(Lowering *l, Value *x, Value *images, int index, int data);
// `corners` are [R, 4]: x, y, x, y in pixels of the planes. Gives [R, C, bins, bins].
Value *align_regions(Lowering *l, Planes planes, Value *corners, RegionAlignment how);

typedef struct Deformation {
  Value *x, *w, *offsets;
  Value *mask, *bias; // may be NULL
  Sliding sliding;
  int64_t groups, offset_groups;
} Deformation;

Value *deform_convolve(Graph *g, const Deformation *d);
