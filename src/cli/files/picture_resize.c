#include <math.h>
#include <string.h>

#include "cli/files/picture.h"

enum { WEIGHT_BITS = 22, LETTERBOX_GREY = 114 };

// ImageNet models are scored on the middle 224 pixels of 256.
static const double crop_fraction = 0.875;

// The source pixels that make one target pixel: a triangle as wide as two pixels of the coarser picture.
typedef struct Taps {
  int first, count;
  int32_t *weights;
} Taps;

static double triangle(double distance) { return fmax(0, 1 - fabs(distance)); }

static void compute_taps(Taps *taps, int position, int source_extent, double scale) {
  double radius = fmax(scale, 1), centre = (position + 0.5) * scale, total = 0;
  taps->first = (int)fmax(centre - radius + 0.5, 0);
  taps->count = (int)fmin(centre + radius + 0.5, source_extent) - taps->first;
  double start = taps->first + 0.5 - centre;
  for (int i = 0; i < taps->count; i++) total += triangle((start + i) / radius);
  for (int i = 0; i < taps->count; i++)
    taps->weights[i] = (int32_t)lround(ldexp(triangle((start + i) / radius) / total, WEIGHT_BITS));
}

// Scales rows to `width` pixels, keeps `kept` of them from `first`, and transposes: twice over, it scales both axes.
static Picture scale_rows(Arena *arena, Picture source, int width, int first, int kept, const char *path) {
  Picture target = picture_create(arena, source.height, kept, source.white, path);
  double scale = (double)source.width / width;
  Taps taps = {.weights = arena_new(arena, int32_t, 2 * ceil(scale) + 2)};
  uint16_t *to = target.pixels;
  for (int x = first; x < first + kept; x++) {
    compute_taps(&taps, x, source.width, scale);
    for (int y = 0; y < source.height; y++) {
      const uint16_t *from = source.pixels + ((size_t)y * source.width + taps.first) * 3;
      for (int c = 0; c < 3; c++) {
        int64_t sum = 1 << (WEIGHT_BITS - 1);
        for (int i = 0; i < taps.count; i++) sum += (int64_t)from[3 * i + c] * taps.weights[i];
        *to++ = (uint16_t)(sum >> WEIGHT_BITS > source.white ? source.white : sum >> WEIGHT_BITS);
      }
    }
  }
  return target;
}

// Scales to `scaled_width` by `scaled_height`, and keeps the middle `width` by `height`.
static Picture scale_and_crop(Arena *arena, Picture source, double scaled_width, double scaled_height, int width,
                              int height, const char *path) {
  if (fmax(scaled_width, scaled_height) > INT32_MAX) refuse("%s is too long and narrow to be cropped", path);
  int left = (int)rint((scaled_width - width) / 2), top = (int)rint((scaled_height - height) / 2);
  Picture turned = scale_rows(arena, source, (int)scaled_width, left, width, path);
  return scale_rows(arena, turned, (int)scaled_height, top, height, path);
}

static Picture crop(Arena *arena, Picture source, int width, int height, const char *path) {
  double scaled_width = floor(width / crop_fraction), scaled_height = floor(height / crop_fraction);
  if (scaled_width * source.height > scaled_height * source.width)
    scaled_height = floor(scaled_width * source.height / source.width);
  else
    scaled_width = floor(scaled_height * source.width / source.height);
  return scale_and_crop(arena, source, scaled_width, scaled_height, width, height, path);
}

static Picture letterbox(Arena *arena, Picture source, int width, int height, const char *path) {
  double scale = fmin((double)width / source.width, (double)height / source.height);
  int inner_width = (int)fmax(1, rint(source.width * scale)), inner_height = (int)fmax(1, rint(source.height * scale));
  Picture inner = scale_and_crop(arena, source, inner_width, inner_height, inner_width, inner_height, path);
  Picture target = picture_create(arena, width, height, source.white, path);
  for (size_t i = 0; i < (size_t)width * height * 3; i++) target.pixels[i] = LETTERBOX_GREY * (source.white / 255);
  int left = (width - inner_width) / 2, top = (height - inner_height) / 2;
  for (int y = 0; y < inner_height; y++)
    memcpy(target.pixels + ((size_t)(top + y) * width + left) * 3, inner.pixels + (size_t)y * inner_width * 3,
           (size_t)inner_width * 3 * sizeof *inner.pixels);
  return target;
}

Picture picture_fit(Arena *arena, Picture picture, int width, int height, ResizeMode mode, const char *path) {
  if (picture.width == width && picture.height == height) return picture;
  switch (mode) {
  case resize_crop: return crop(arena, picture, width, height, path);
  case resize_letterbox: return letterbox(arena, picture, width, height, path);
  case resize_stretch: return scale_and_crop(arena, picture, width, height, width, height, path);
  default:
    refuse("%s is %d pixels wide and %d high, but with --resize none it must be %d and %d", path, picture.width,
           picture.height, width, height);
  }
}
