#include "cli/files/picture_input.h"

#include <string.h>

#include "cli/terminal.h"

enum { DEFAULT_SIDE = 224, LARGEST_EXTENT = 1 << 20 };

static bool is_channel_count(int64_t extent) { return extent == 1 || extent == 3; }

static bool takes_bytes(const PictureInput *plan) { return plan->info->dtype == FERRULE_UINT8; }

// The input's extents as far as anything decides them, else -1. A batch stays as small as it may be.
static void choose_extents(const Subject *subject, int input, int64_t *dims) {
  const Settings *settings = subject->settings;
  const ferrule_tensor_info *info = &subject->inputs.items[input];
  int profile = settings->profile_in_use > 0 ? settings->profile_in_use : 0;
  int64_t min[4] = {1, 1, 1, 1}, opt[4] = {-1, -1, -1, -1};
  size_t size = (size_t)info->rank * sizeof *dims;
  if (!subject->model) check(ferrule_engine_shape_range(subject->engine, profile, info->name, min, opt, NULL));
  static const ShapeRole rising_preference[] = {shape_min, shape_max, shape_opt};
  for (int i = 0; subject->model && i < COUNT_OF(rising_preference); i++) {
    const ShapeFlag *shape = shapes_find(settings, subject->inputs, input, rising_preference[i], profile);
    if (shape) memcpy(shape->role == shape_min ? min : opt, shape->dims, size);
    if (shape && opt[0] < 0) memcpy(opt, shape->dims, size);
  }
  const ShapeFlag *in_use = shapes_find(settings, subject->inputs, input, shape_in_use, 0);
  for (int axis = 0; axis < info->rank; axis++) {
    bool is_batch = info->rank == 4 && axis == 0;
    int64_t usual = is_batch ? (min[0] > 1 ? min[0] : 1) : settings->resize == resize_none ? -1 : opt[axis];
    dims[axis] = in_use ? in_use->dims[axis] : info->dims[axis] >= 0 ? info->dims[axis] : usual;
  }
}

// Pixels run from 0 to 1, unless a mean or deviation above 1 shows that they are meant to run to 255.
static void choose_normalisation(PictureInput *plan) {
  static const double imagenet[2][4] = {{0.485, 0.456, 0.406, 0.449}, {0.229, 0.224, 0.225, 0.226}};
  const Numbers given[2] = {plan->settings->mean, plan->settings->deviation};
  double *chosen[2] = {plan->mean, plan->deviation}, scale = 255;
  for (int i = 0; i < 2; i++)
    for (int c = 0; c < given[i].count; c++)
      if (given[i].items[c] > 1) scale = 1;
  if (takes_bytes(plan) && (given[0].count || given[1].count))
    refuse("--mean and --std do not apply to input '%s', which takes uint8 pixels", plan->info->name);
  for (int i = 0; i < 2; i++)
    for (int c = 0; c < 3; c++) {
      int colour = plan->channels == 1 ? 3 : plan->settings->bgr ? 2 - c : c;
      chosen[i][c] = given[i].count ? given[i].items[c % given[i].count] * scale : imagenet[i][colour] * 255;
    }
}

static const char *channels_text(Arena *arena, const PictureInput *plan, const double *values) {
  const char *first = arena_printf(arena, "%.4g", values[0] / 255);
  return plan->channels == 1 ? first : arena_printf(arena, "%s,%.4g,%.4g", first, values[1] / 255, values[2] / 255);
}

static void announce(Arena *arena, const PictureInput *plan) {
  const char *colours = plan->channels == 1 ? "grey" : plan->settings->bgr ? "BGR" : "RGB";
  const char *values = takes_bytes(plan) ? "from 0 to 255"
                                         : arena_printf(arena, "from 0 to 1, less mean %s, over std %s",
                                                        channels_text(arena, plan, plan->mean),
                                                        channels_text(arena, plan, plan->deviation));
  note("pictures for '%s': %s, channels %s, %s", plan->info->name, colours, plan->channels_last ? "last" : "first",
       values);
}

PictureInput *picture_input_plan(const Subject *subject, int input, const char *path) {
  const ferrule_tensor_info *info = &subject->inputs.items[input];
  PictureInput *plan = arena_new(subject->arena, PictureInput, 1);
  *plan = (PictureInput){info, subject->settings, .batch = 1};
  bool takes_pixels = takes_bytes(plan) || (dtype_is_float(info->dtype) && ferrule_dtype_size(info->dtype) > 1);
  bool fits = takes_pixels && info->kind == FERRULE_TENSOR && (info->rank == 3 || info->rank == 4);
  int64_t dims[4] = {1, 3, -1, -1}, *image = dims + 1;
  if (fits) choose_extents(subject, input, dims + 4 - info->rank);
  plan->channels_last = !is_channel_count(image[0]) && is_channel_count(image[2]);
  int64_t channels = image[plan->channels_last ? 2 : 0], *sides = image + !plan->channels_last;
  for (int axis = 0; axis < 4; axis++) fits &= dims[axis] != 0 && dims[axis] <= LARGEST_EXTENT;
  if (!fits || (channels >= 0 && !is_channel_count(channels)))
    refuse("%s is a picture, which input '%s' (%s %s) cannot take", path, info->name,
           ferrule_dtype_name(info->dtype) ? ferrule_dtype_name(info->dtype) : "not numbers",
           shape_text(subject->arena, info->rank, info->dims));
  int open_side = subject->settings->resize == resize_none ? 0 : DEFAULT_SIDE;
  plan->batch = (int)dims[0];
  plan->channels = channels < 0 ? 3 : (int)channels;
  plan->height = sides[0] < 0 ? open_side : (int)sides[0];
  plan->width = sides[1] < 0 ? open_side : (int)sides[1];
  choose_normalisation(plan);
  announce(subject->arena, plan);
  return plan;
}

static void announce_resizing(PictureInput *plan, int height, int width) {
  static const char *const ways[] = {
      [resize_crop] = "resized and centre-cropped", [resize_stretch] = "stretched", [resize_letterbox] = "letterboxed"};
  if (plan->resizing_announced || plan->settings->resize == resize_none) return;
  plan->resizing_announced = true;
  note("pictures of another size are %s to %dx%d", ways[plan->settings->resize], height, width);
}

static void refuse_lost_levels(const PictureInput *plan, Picture picture, const char *path) {
  const size_t count = takes_bytes(plan) && picture.white > 255 ? (size_t)picture.width * picture.height * 3 : 0;
  for (size_t i = 0; i < count; i++)
    if (picture.pixels[i] % (picture.white / 255))
      refuse("%s has 16-bit levels, which input '%s' cannot hold, since it takes uint8. Save the picture with 8 bits",
             path, plan->info->name);
}

static void store_pixels(const PictureInput *plan, Picture picture, void *data, size_t first) {
  size_t count = (size_t)picture.width * picture.height;
  const int step = picture.white / 255; // the levels that make one of 8 bits
  for (int c = 0; c < plan->channels; c++)
    for (size_t i = 0; i < count; i++) {
      const uint16_t *rgb = picture.pixels + 3 * i;
      int value = plan->channels == 1 ? (299 * rgb[0] + 587 * rgb[1] + 114 * rgb[2] + 500) / 1000
                                      : rgb[plan->settings->bgr ? 2 - c : c];
      size_t index = first + (plan->channels_last ? i * plan->channels + c : c * count + i);
      if (takes_bytes(plan))
        ((uint8_t *)data)[index] = (uint8_t)((value + step / 2) / step);
      else
        ((float *)data)[index] = (float)(((double)value / step - plan->mean[c]) / plan->deviation[c]);
    }
}

ferrule_tensor picture_input_read(Arena *arena, PictureInput *plan, const char *const *paths, int count, int batch) {
  Arena *scratch = arena_child(arena);
  Picture picture = picture_decode(scratch, file_read(scratch, paths[0]), paths[0]);
  int height = plan->height ? plan->height : picture.height, width = plan->width ? plan->width : picture.width;
  const int64_t layouts[2][4] = {{batch, plan->channels, height, width}, {batch, height, width, plan->channels}};
  const int64_t *dims = memcpy(arena_new(arena, int64_t, 4), layouts[plan->channels_last], sizeof layouts[0]);
  ferrule_tensor tensor = {plan->info->name, takes_bytes(plan) ? FERRULE_UINT8 : FERRULE_FLOAT32, plan->info->rank,
                           dims + 4 - plan->info->rank, NULL};
  void *data = arena_alloc(arena, tensor_bytes(&tensor), 1);
  tensor.data = data;
  for (int i = 0; i < batch; i++) {
    const char *path = paths[i < count ? i : count - 1];
    if (i > 0 && i < count) {
      arena_clear(scratch);
      picture = picture_decode(scratch, file_read(scratch, path), path);
    }
    if (i < count) refuse_lost_levels(plan, picture, path);
    if (picture.width != width || picture.height != height) announce_resizing(plan, height, width);
    picture = picture_fit(scratch, picture, width, height, plan->settings->resize, path);
    store_pixels(plan, picture, data, (size_t)i * element_count(3, dims + 1));
  }
  arena_clear(scratch);
  return tensor_convert(arena, &tensor, plan->info->dtype, paths[0]);
}
