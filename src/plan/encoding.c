// Numbers as zigzag LEB128, and strings as a length and bytes.
#include <limits.h>

#include "plan/format.h"

void fail_damaged(const char *what) { fail(FERRULE_INVALID_ENGINE, "the engine's plan is invalid: bad %s", what); }

void put_int(Text *out, int64_t value) {
  uint64_t bits = (uint64_t)value << 1 ^ (value < 0 ? UINT64_MAX : 0);
  uint8_t bytes[10];
  size_t count = 0;
  for (; bits > 0x7F; bits >>= 7) bytes[count++] = (uint8_t)(bits | 0x80);
  bytes[count++] = (uint8_t)bits;
  text_append(out, bytes, count);
}

void put_string(Text *out, const char *string) {
  put_int(out, string ? (int64_t)strlen(string) : -1);
  if (string) text_append(out, string, strlen(string));
}

int64_t get_int(Decoder *in) {
  uint64_t bits = 0;
  for (int shift = 0;; shift += 7) {
    expect(in->cursor < in->end, "length");
    const uint8_t byte = *in->cursor++;
    expect(shift < 63 || byte <= 1, "number");
    bits |= (uint64_t)(byte & 0x7F) << shift;
    if (byte < 0x80) return (int64_t)(bits >> 1 ^ -(bits & 1));
  }
}

int get_bounded(Decoder *in, int min, int max, const char *what) {
  const int64_t value = get_int(in);
  expect(value >= min && value <= max, what);
  return (int)value;
}

int get_count(Decoder *in) {
  const int count = get_bounded(in, 0, INT_MAX / 2, "count");
  expect(count <= in->end - in->cursor, "count");
  return count;
}

const char *get_string(Decoder *in) {
  const int64_t length = get_int(in);
  if (length == -1) return NULL;
  expect(length >= 0 && length <= in->end - in->cursor && !memchr(in->cursor, 0, (size_t)length), "string");
  char *string = memcpy(arena_alloc(in->arena, (size_t)length + 1, 1), in->cursor, (size_t)length);
  in->cursor += length;
  return string;
}
