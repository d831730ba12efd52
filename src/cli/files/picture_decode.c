#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>
#include <libexif/exif-data.h>
#include <png.h>

#include "cli/files/picture.h"

enum { MAX_PIXELS = 1 << 28 };

Picture picture_create(Arena *arena, int64_t width, int64_t height, int white, const char *path) {
  if (width < 1 || height < 1 || width > MAX_PIXELS / height)
    refuse("%s: a picture of %lldx%lld pixels is outside the limit of 1 to %d pixels", path, (long long)width,
           (long long)height, MAX_PIXELS);
  return (Picture){(int)width, (int)height, white, arena_new(arena, uint16_t, 3 * width * height)};
}

// `data` starts with "Exif" and two zero bytes.
static int exif_orientation(const uint8_t *data, size_t size) {
  ExifData *exif = exif_data_new_from_data(data, (unsigned)size);
  if (!exif) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  const ExifByteOrder order = exif_data_get_byte_order(exif);
  int orientation = 1;
  if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) orientation = exif_get_short(entry->data, order);
  if (entry && entry->format == EXIF_FORMAT_LONG && entry->size >= 4)
    orientation = (int)exif_get_long(entry->data, order);
  exif_data_unref(exif);
  return orientation;
}

static Picture turn_upright(Arena *arena, Picture stored, int orientation, const char *path) {
  if (orientation < 2 || orientation > 8) return stored;
  bool transposed = orientation >= 5;
  bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Picture upright = picture_create(arena, transposed ? stored.height : stored.width,
                                   transposed ? stored.width : stored.height, stored.white, path);
  uint16_t *to = upright.pixels;
  for (int y = 0; y < upright.height; y++)
    for (int x = 0; x < upright.width; x++, to += 3) {
      int column = transposed ? y : x, row = transposed ? x : y;
      if (from_right) column = stored.width - 1 - column;
      if (from_bottom) row = stored.height - 1 - row;
      memcpy(to, stored.pixels + ((size_t)row * stored.width + column) * 3, 3 * sizeof *to);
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

static int jpeg_orientation(const struct jpeg_decompress_struct *decoder) {
  for (jpeg_saved_marker_ptr marker = decoder->marker_list; marker; marker = marker->next)
    if (marker->data_length > 6 && !memcmp(marker->data, "Exif", 5))
      return exif_orientation(marker->data, marker->data_length);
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
  Picture picture = picture_create(arena, decoder->image_width, decoder->image_height, UINT8_MAX, path);
  uint8_t *row = arena_alloc(arena, (size_t)picture.width, 4);
  uint16_t *to = picture.pixels;
  jpeg_start_decompress(decoder);
  for (int y = 0; y < picture.height; y++) {
    jpeg_read_scanlines(decoder, &row, 1);
    // CMYK files store each ink inverted, as the light that it lets through.
    for (int x = 0; x < picture.width; x++)
      for (int c = 0; c < 3; c++) *to++ = inks ? (row[4 * x + c] * row[4 * x + 3] + 127) / 255 : row[3 * x + c];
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
  const uint32_t white = png_get_bit_depth(png, info) > 8 ? UINT16_MAX : UINT8_MAX;
  Picture picture =
      picture_create(arena, png_get_image_width(png, info), png_get_image_height(png, info), (int)white, path);
  png_set_expand_16(png);
  png_set_swap(png); // to this machine's byte order
  png_set_gray_to_rgb(png);
  png_set_add_alpha(png, UINT16_MAX, PNG_FILLER_AFTER);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  size_t count = (size_t)picture.width * picture.height;
  uint16_t *rgba = arena_new(arena, uint16_t, 4 * count);
  for (int pass = 0; pass < passes; pass++)
    for (int y = 0; y < picture.height; y++) png_read_row(png, (png_bytep)(rgba + (size_t)y * picture.width * 4), NULL);
  png_read_end(png, info);
  // libpng widens a byte by repeating it, so masking gives it back.
  for (size_t i = 0; i < count; i++)
    for (uint32_t c = 0, alpha = rgba[4 * i + 3] & white; c < 3; c++)
      picture.pixels[3 * i + c] =
          (uint16_t)(((rgba[4 * i + c] & white) * alpha + white * (white - alpha) + white / 2) / white);
  png_uint_32 size = 0;
  png_bytep tiff = NULL;
  if (!png_get_eXIf_1(png, info, &size, &tiff)) return picture;
  static const char heading[6] = "Exif";
  uint8_t *exif = arena_new(arena, uint8_t, sizeof heading + size);
  memcpy(mempcpy(exif, heading, sizeof heading), tiff, size);
  return turn_upright(arena, picture, exif_orientation(exif, sizeof heading + size), path);
}

Picture picture_decode(Arena *arena, Bytes bytes, const char *path) {
  if (bytes_start_with(bytes, "\xff\xd8")) return decode_jpeg(arena, bytes, path);
  if (bytes_start_with(bytes, "\x89PNG")) return decode_png(arena, bytes, path);
  refuse_contents(path, bytes, "a JPEG or PNG picture");
}
