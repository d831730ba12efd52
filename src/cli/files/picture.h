// Pictures: decoding them, fitting them to an input, and turning them into its numbers.
#pragma once

#include "cli/files/files.h"

// Rows of red, green and blue.
typedef struct Picture {
  int width, height;
  int white; // the highest level: 255, or 65535 for a 16-bit PNG
  uint16_t *pixels;
} Picture;

// Refuses, naming `path`, a size too large to be meant.
Picture picture_create(Arena *arena, int64_t width, int64_t height, int white, const char *path);

// A JPEG or PNG file, whatever its name says, turned upright as its EXIF data asks. What is transparent lies on white.
Picture picture_decode(Arena *arena, Bytes bytes, const char *path);

typedef enum ResizeMode { resize_crop, resize_stretch, resize_letterbox, resize_none } ResizeMode;

// Resampling is bilinear and antialiased, with Pillow's arithmetic: rows first, then columns.
Picture picture_fit(Arena *arena, Picture picture, int width, int height, ResizeMode mode, const char *path);
