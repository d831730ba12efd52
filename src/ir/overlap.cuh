// The measures of how much two boxes overlap. Both C and CUDA compile this text, after ir/scalar_math.h.
#pragma once

#ifdef __cplusplus
#define UNFUSED_PRODUCT(a, b) __fmul_rn(a, b)
#else
#define UNFUSED_PRODUCT(a, b) ((a) * (b))
#endif

enum { MOST_BOX_FIELDS = 5 };

// Corners are (low0, low1, high0, high1). A Gaussian is its mean (m0, m1), its variances (v0, v1) and their covariance.
typedef struct Box {
  f32 at[MOST_BOX_FIELDS];
} Box;

SCALAR_INLINE f32 box_side(Box box, int axis) { return box.at[2 + axis] - box.at[axis]; }

// With `edge` added to each side.
SCALAR_INLINE f32 box_area(Box box, f32 edge) {
  const f32 height = box_side(box, 0) + edge, width = box_side(box, 1) + edge;
  return height > 0 && width > 0 ? UNFUSED_PRODUCT(height, width) : 0;
}

SCALAR_INLINE Box box_common(Box a, Box b) {
  for (int i = 0; i < 4; ++i) a.at[i] = (a.at[i] > b.at[i]) == (i < 2) ? a.at[i] : b.at[i];
  return a;
}

// Intersection over union. A box with no area overlaps nothing.
SCALAR_INLINE f32 overlap_of_areas(Box a, Box b) {
  const f32 shared = box_area(box_common(a, b), 0), first = box_area(a, 0), second = box_area(b, 0);
  if (!(first > 0 && second > 0)) return -1e30f;
  return shared > 0 ? shared / (first + second - shared) : 0; // most boxes lie apart, and dividing is slow
}

// The boxes include their far edges, and what they share does not.
SCALAR_INLINE f32 overlap_of_pixels(Box a, Box b) {
  const f32 shared = box_area(box_common(a, b), 0);
  return shared / (box_area(a, 1) + box_area(b, 1) - shared);
}

// What they share includes its far edges too, and boxes that lie apart share one pixel, as in Caffe.
SCALAR_INLINE f32 overlap_as_in_caffe(Box a, Box b) {
  const Box common = box_common(a, b);
  const f32 shared = box_side(common, 0) < 0 || box_side(common, 1) < 0 ? 1 : box_area(common, 1);
  return shared / (box_area(a, 1) + box_area(b, 1) - shared);
}

SCALAR_INLINE f32 gaussian_determinant(f32 v0, f32 v1, f32 covariance) { return v0 * v1 - covariance * covariance; }

// One less a Hellinger distance, with the weights that the EfficientRotatedNMS plugin gives its three terms. They
// differ from those of the published ProbIoU, and thresholds in models were chosen for them.
SCALAR_INLINE f32 overlap_of_gaussians(Box a, Box b) {
  const f32 d0 = a.at[0] - b.at[0], d1 = a.at[1] - b.at[1];
  const f32 v0 = a.at[2] + b.at[2], v1 = a.at[3] + b.at[3], covariance = a.at[4] + b.at[4];
  const f32 both = fmaxf(gaussian_determinant(v0, v1, covariance), 1e-7f);
  const f32 each = fmaxf(gaussian_determinant(a.at[2], a.at[3], a.at[4]), 0) *
                   fmaxf(gaussian_determinant(b.at[2], b.at[3], b.at[4]), 0);
  const f32 apart = 0.25f * (v1 * d0 * d0 + v0 * d1 * d1 + covariance * d0 * d1);
  const f32 distance = (apart + 0.5f * logf(both / (4 * each))) / both;
  return 1 - sqrtf(1 - expf(-fmaxf(fminf(distance, 100), 1e-7f)));
}
