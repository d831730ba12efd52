// The Protocol Buffers wire format. Nothing is read outside the given bytes; damage fails with FERRULE_INVALID_MODEL.
#pragma once

#include "base/file.h"

typedef enum WireType { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 } WireType;

typedef struct Field {
  Bytes rest; // what follows it in the message
  int number;
  WireType type;
  uint64_t bits; // of the types other than WIRE_BYTES
  Bytes bytes;
} Field;

// Reads the field at the start of `field->rest`. False at the end of the message.
bool wire_next(Field *field);
#define for_each_field(field, message) for (Field field = {.rest = (message)}; wire_next(&field);)

// Each fails if the field has another wire type.
int64_t field_int(const Field *field);
float field_float(const Field *field);
Bytes field_bytes(const Field *field);
// Also fails if the text holds a zero byte.
const char *field_string(Arena *arena, const Field *field);

// How often a field occurs.
int64_t wire_count(Bytes message, int number);

// The elements of a repeated number field, packed or not. Start with {.field.rest = message, .number, .type}.
typedef struct Numbers {
  Field field;
  Bytes packed;
  int number;
  WireType type;
} Numbers;

bool numbers_next(Numbers *numbers, uint64_t *bits);
int64_t numbers_count(Numbers numbers);
