#include "onnx/format/wire.h"

#include <string.h>

static _Noreturn void fail_truncated(void) {
  fail(FERRULE_INVALID_MODEL, "the file is truncated or damaged: a field runs past the end");
}

static _Noreturn void fail_damaged(const char *what) {
  fail(FERRULE_INVALID_MODEL, "the file is damaged, or is not ONNX: %s", what);
}

static Bytes take(Bytes *from, uint64_t size) {
  if (size > from->size) fail_truncated();
  const Bytes taken = {from->data, size};
  *from = (Bytes){from->data + size, from->size - size};
  return taken;
}

static uint64_t take_varint(Bytes *from) {
  uint64_t value = 0;
  for (int shift = 0; shift < 70; shift += 7) {
    const uint8_t byte = *take(from, 1).data;
    value |= (uint64_t)(byte & 0x7F) << shift;
    if (byte < 0x80) return value;
  }
  fail_damaged("a number is too long");
}

static uint64_t take_number(Bytes *from, WireType type) {
  if (type == WIRE_VARINT) return take_varint(from);
  uint64_t bits = 0;
  const Bytes bytes = take(from, type == WIRE_FIXED32 ? 4 : 8);
  memcpy(&bits, bytes.data, bytes.size);
  return bits;
}

bool wire_next(Field *field) {
  if (!field->rest.size) return false;
  const uint64_t key = take_varint(&field->rest), type = key & 7;
  if (key >> 3 == 0 || key > UINT32_MAX) fail_damaged("a field has an invalid number");
  if (type != WIRE_VARINT && type != WIRE_FIXED64 && type != WIRE_BYTES && type != WIRE_FIXED32)
    fail_damaged("a field has an unknown encoding");
  field->number = (int)(key >> 3);
  field->type = (WireType)type;
  if (type == WIRE_BYTES)
    field->bytes = take(&field->rest, take_varint(&field->rest));
  else
    field->bits = take_number(&field->rest, field->type);
  return true;
}

static void require_type(const Field *field, WireType type) {
  if (field->type != type) fail_damaged("a field has the wrong encoding");
}

int64_t field_int(const Field *field) {
  require_type(field, WIRE_VARINT);
  return (int64_t)field->bits;
}

float field_float(const Field *field) {
  require_type(field, WIRE_FIXED32);
  float value;
  memcpy(&value, &field->bits, sizeof value);
  return value;
}

Bytes field_bytes(const Field *field) {
  require_type(field, WIRE_BYTES);
  return field->bytes;
}

const char *field_string(Arena *arena, const Field *field) {
  const Bytes bytes = field_bytes(field);
  if (!bytes.size) return "";
  if (memchr(bytes.data, 0, bytes.size)) fail_damaged("a name holds a zero byte");
  return memcpy(arena_alloc(arena, bytes.size + 1, 1), bytes.data, bytes.size);
}

int64_t wire_count(Bytes message, int number) {
  int64_t count = 0;
  for_each_field (field, message) count += field.number == number;
  return count;
}

bool numbers_next(Numbers *numbers, uint64_t *bits) {
  while (!numbers->packed.size) {
    if (!wire_next(&numbers->field)) return false;
    if (numbers->field.number != numbers->number) continue;
    if (numbers->field.type == numbers->type) {
      *bits = numbers->field.bits;
      return true;
    }
    numbers->packed = field_bytes(&numbers->field);
  }
  *bits = take_number(&numbers->packed, numbers->type);
  return true;
}

int64_t numbers_count(Numbers numbers) {
  int64_t count = 0;
  for (uint64_t bits; numbers_next(&numbers, &bits);) ++count;
  return count;
}
