// Writes the messages of an ONNX file. Each function appends one field to the bytes of the enclosing message.
#pragma once

#include "base/text.h"
#include "onnx/format/fields.h"
#include "onnx/format/model.h"
#include "onnx/format/wire.h"

static inline Bytes text_bytes(const Text *text) { return (Bytes){(const uint8_t *)text->chars, text->length}; }

void proto_put_int(Text *message, int number, int64_t value);
void proto_put_bytes(Text *message, int number, Bytes bytes);
void proto_put_string(Text *message, int number, const char *text);
// The start of such a field, whose bytes the caller adds.
void proto_put_length(Text *message, int number, size_t length);
// A field as it was read.
void proto_put_field(Text *message, const Field *field);

void proto_put_int_attribute(Text *node, const char *name, int64_t value);
void proto_put_opset(Text *model, const char *domain, int version);
void proto_put_initializer(Text *graph, const char *name, int64_t type, int rank, const int64_t *dims, Bytes raw);

// The first occurrence of a text field, or "".
const char *message_string(Arena *arena, Bytes message, int number);
