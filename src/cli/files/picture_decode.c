#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>
#include <png.h>

#include "cli/files/picture.h"

enum { MAX_PIXELS = 1 << 28, EXIF_ORIENTATION = 0x112 };

Picture picture_create(Arena *arena, int64_t width, int64_t height, const char *path) {
  if (width < 1 || height < 1 || width > MAX_PIXELS / height)
    refuse("%s: a picture of %lldx%lld pixels is outside the limit of 1 to %d pixels", path, (long long)width,
           (long long)height, MAX_PIXELS);
  return (Picture){(int)width, (int)height, arena_alloc(arena, (size_t)(width * height), 3)};
}

// 0 past the end, which suits every use here.
static size_t tiff_number(Bytes tiff, size_t offset, size_t size) {
  if (offset + size > tiff.size) return 0;
  size_t value = 0;
  for (size_t i = 0; i < size; i++) value = value << 8 | tiff.data[offset + (tiff.data[0] == 'M' ? i : size - 1 - i)];
  return value;
}

static size_t exif_orientation(Bytes tiff) {
  size_t directory = tiff_number(tiff, 4, 4);
  for (size_t i = 0; i < tiff_number(tiff, directory, 2); i++) {
    size_t entry = directory + 2 + 12 * i;
    if (tiff_number(tiff, entry, 2) == EXIF_ORIENTATION) return tiff_number(tiff, entry + 8, 2);
  }
  return 1;
}

static Picture turn_upright(Arena *arena, Picture stored, size_t orientation, const char *path) {
  if (orientation < 2 || orientation > 8) return stored;
  bool transposed = orientation >= 5;
  bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Picture upright =
      picture_create(arena, transposed ? stored.height : stored.width, transposed ? stored.width : stored.height, path);
  uint8_t *to = upright.pixels;
  for (int y = 0; y < upright.height; y++)
    for (int x = 0; x < upright.width; x++, to += 3) {
      int column = transposed ? y : x, row = transposed ? x : y;
      if (from_right) column = stored.width - 1 - column;
      if (from_bottom) row = stored.height - 1 - row;
      memcpy(to, stored.pixels + ((size_t)row * stored.width + column) * 3, 3);
    }
  return upright;
}

static void jpeg_failed(j_common_ptr decoder) {
  char message[JMSG_LENGTH_MAX];
  decoder->err->format_message(decoder, message);
  refuse("%s is a damaged or unsupported JPEG: %s", (const char *)decoder->client_data, message);
}

// libjpeg only warns of missing data, and paints it grey.
static void jpeg_warned(j_common_ptr decoder, int level) {
  int code = decoder->err->msg_code;
  if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE))
    jpeg_failed(decoder);
}

static void destroy_jpeg(void *decoder) { jpeg_destroy_decompress(decoder); }

static size_t jpeg_orientation(const struct jpeg_decompress_struct *decoder) {
  for (jpeg_saved_marker_ptr marker = decoder->marker_list; marker; marker = marker->next)
    if (marker->data_length > 6 && !memcmp(marker->data, "Exif", 5))
      return exif_orientation((Bytes){marker->data + 6, marker->data_length - 6});
  return 1;
}

static Picture decode_jpeg(Arena *arena, Bytes bytes, const char *path) {
  struct jpeg_error_mgr *errors = jpeg_std_error(arena_new(arena, struct jpeg_error_mgr, 1));
  errors->error_exit = jpeg_failed;
  errors->emit_message = jpeg_warned;
  struct jpeg_decompress_struct *decoder = arena_new(arena, struct jpeg_decompress_struct, 1);
  decoder->err = errors;
  decoder->client_data = (void *)path;
  arena_defer(arena, destroy_jpeg, decoder);
  jpeg_create_decompress(decoder);
  jpeg_mem_src(decoder, bytes.data, bytes.size);
  jpeg_save_markers(decoder, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(decoder, TRUE);
  bool inks = decoder->num_components == 4;
  decoder->out_color_space = inks ? JCS_CMYK : JCS_RGB;
  Picture picture = picture_create(arena, decoder->image_width, decoder->image_height, path);
  uint8_t *cmyk = arena_alloc(arena, (size_t)picture.width, 4);
  jpeg_start_decompress(decoder);
  for (int y = 0; y < picture.height; y++) {
    uint8_t *rgb = picture.pixels + (size_t)y * picture.width * 3;
    jpeg_read_scanlines(decoder, inks ? &cmyk : &rgb, 1);
    // CMYK files store each ink inverted, as the light that it lets through.
    for (int x = 0; inks && x < picture.width; x++)
      for (int c = 0; c < 3; c++) rgb[3 * x + c] = (uint8_t)((cmyk[4 * x + c] * cmyk[4 * x + 3] + 127) / 255);
  }
  return turn_upright(arena, picture, jpeg_orientation(decoder), path);
}

typedef struct PngReader {
  png_structp png;
  png_infop info;
  Bytes rest;
} PngReader;

static void png_failed(png_structp png, const char *message) {
  refuse("%s is a damaged PNG: %s", (const char *)png_get_error_ptr(png), message);
}

// Warnings concern colour profiles and other chunks that are not used here.
static void png_warned(png_structp png, const char *message) { (void)png, (void)message; }

static void png_supply(png_structp png, uint8_t *to, size_t size) {
  Bytes *rest = png_get_io_ptr(png);
  if (size > rest->size) png_error(png, "it is cut short");
  memcpy(to, rest->data, size);
  *rest = (Bytes){rest->data + size, rest->size - size};
}

static void destroy_png(void *object) {
  PngReader *reader = object;
  png_destroy_read_struct(&reader->png, &reader->info, NULL);
}

static Picture decode_png(Arena *arena, Bytes bytes, const char *path) {
  PngReader *reader = arena_new(arena, PngReader, 1);
  arena_defer(arena, destroy_png, reader);
  png_structp png = reader->png = png_create_read_struct(PNG_LIBPNG_VER_STRING, (void *)path, png_failed, png_warned);
  png_infop info = reader->info = png ? png_create_info_struct(png) : NULL;
  if (!info) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  reader->rest = bytes;
  png_set_read_fn(png, &reader->rest, png_supply);
  png_read_info(png, info);
  Picture picture = picture_create(arena, png_get_image_width(png, info), png_get_image_height(png, info), path);
  png_set_expand(png);
  png_set_scale_16(png);
  png_set_gray_to_rgb(png);
  png_set_add_alpha(png, 0xff, PNG_FILLER_AFTER);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  size_t count = (size_t)picture.width * picture.height;
  uint8_t *rgba = arena_alloc(arena, count, 4);
  for (int pass = 0; pass < passes; pass++)
    for (int y = 0; y < picture.height; y++) png_read_row(png, rgba + (size_t)y * picture.width * 4, NULL);
  png_read_end(png, info);
  for (size_t i = 0; i < count; i++)
    for (int c = 0, alpha = rgba[4 * i + 3]; c < 3; c++)
      picture.pixels[3 * i + c] = (uint8_t)((rgba[4 * i + c] * alpha + 255 * (255 - alpha) + 127) / 255);
  png_uint_32 exif_size = 0;
  png_bytep exif = NULL;
  png_get_eXIf_1(png, info, &exif_size, &exif);
  return exif ? turn_upright(arena, picture, exif_orientation((Bytes){exif, exif_size}), path) : picture;
}

Picture picture_decode(Arena *arena, Bytes bytes, const char *path) {
  if (bytes_start_with(bytes, "\xff\xd8")) return decode_jpeg(arena, bytes, path);
  if (bytes_start_with(bytes, "\x89PNG")) return decode_png(arena, bytes, path);
  refuse_contents(path, bytes, "a JPEG or PNG picture");
}
