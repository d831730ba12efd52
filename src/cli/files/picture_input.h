// How pictures become the tensor of one input.
#pragma once

#include "cli/subject.h"

typedef struct PictureInput {
  const ferrule_tensor_info *info;
  const Settings *settings;
  bool channels_last;
  int batch, channels;
  int height, width; // 0 where each picture keeps its own
  double mean[3], deviation[3];
  bool resizing_announced;
} PictureInput;

// Settles the layout, the size and the normalisation, and says what they are. `path` serves the messages.
PictureInput *picture_input_plan(const Subject *subject, int input, const char *path);

// Reads up to a batch of pictures. The last one fills any places left.
ferrule_tensor picture_input_read(Arena *arena, PictureInput *plan, const char *const *paths, int count, int batch);
