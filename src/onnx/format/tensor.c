// TensorProto and SparseTensorProto.
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/file.h"
#include "onnx/format/fields.h"
#include "onnx/format/model.h"
#include "onnx/format/wire.h"

const char *element_type_refusal(int64_t type) {
  if (dtype_is_valid(type)) return NULL;
  switch (type) {
  case 0: return "the element type is not declared";
  case 8: return "string tensors are not supported";
  case 14:
  case 15: return "complex tensors are not supported";
  case 25:
  case 26: return "2-bit types are not supported";
  case 27:
  case 28: return "6-bit types are not supported";
  default: return "the element type is unknown";
  }
}

DType require_element_type(int64_t type) {
  const char *refusal = element_type_refusal(type);
  if (refusal) fail(type > 0 ? FERRULE_UNSUPPORTED : FERRULE_INVALID_MODEL, "%s", refusal);
  return (DType)type;
}

static bool is_packed(int64_t type) { return type == DTYPE_U4 || type == DTYPE_I4 || type == DTYPE_F4_E2M1; }

static int64_t element_count(const OnnxTensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; ++axis) count = checked_mul(count, tensor->dims[axis]);
  return count;
}

static int64_t stored_bytes(const OnnxTensor *tensor) {
  const int64_t count = element_count(tensor);
  return is_packed(tensor->type) ? ceil_div(count, 2) : checked_mul(count, dtype_bytes((DType)tensor->type));
}

static void parse_dims(OnnxTensor *tensor, Bytes message, int number) {
  Numbers dims = {.field.rest = message, .number = number, .type = WIRE_VARINT};
  int64_t room = MOST_TENSOR_ELEMENTS;
  for (uint64_t bits; numbers_next(&dims, &bits);) {
    const int64_t extent = (int64_t)bits;
    if (extent < 0) fail(FERRULE_INVALID_MODEL, "it has the extent %" PRId64, extent);
    if (tensor->rank == MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "it has more than %d axes", MAX_RANK);
    room /= max_i64(extent, 1);
    if (!room) fail(FERRULE_LIMIT_EXCEEDED, "it has more than %" PRId64 " elements", MOST_TENSOR_ELEMENTS);
    tensor->dims[tensor->rank++] = extent;
  }
}

static int64_t parse_decimal(const char *key, const char *text) {
  char *end;
  errno = 0;
  const int64_t value = strtoll(text, &end, 10);
  if (errno || end == text || *end || value < 0)
    fail(FERRULE_INVALID_MODEL, "the %s of its external data is '%s'", key, text);
  return value;
}

static Bytes external_bytes(Arena *arena, const OnnxTensor *tensor, ExternalFiles *files) {
  const char *location = "";
  int64_t offset = 0, length = -1;
  for_each_field (field, tensor->message) {
    if (field.number != TENSOR_EXTERNAL) continue;
    const char *key = "", *value = "";
    for_each_field (part, field_bytes(&field)) {
      if (part.number == ENTRY_KEY) key = field_string(arena, &part);
      if (part.number == ENTRY_VALUE) value = field_string(arena, &part);
    }
    if (!strcmp(key, "location")) location = value;
    if (!strcmp(key, "offset")) offset = parse_decimal(key, value);
    if (!strcmp(key, "length")) length = parse_decimal(key, value);
  }
  if (!*location) fail(FERRULE_INVALID_MODEL, "its external data has no location");
  if (!files) fail(FERRULE_UNSUPPORTED, "its data is in another file, '%s'", location);
  const Bytes file = external_file(files, location);
  if (length <= 0) length = dtype_is_valid(tensor->type) ? stored_bytes(tensor) : 0;
  if ((uint64_t)offset > file.size || (uint64_t)length > file.size - (size_t)offset)
    fail(FERRULE_INVALID_MODEL,
         "the external data '%s' is truncated: it has %zu bytes, and %" PRId64 " are needed from offset %" PRId64,
         location, file.size, length, offset);
  return (Bytes){file.data + offset, (size_t)length};
}

// Data within a protobuf may be misaligned. A model is imported more than once, so a large tensor that needs an aligned
// copy gets it here, once.
static Bytes aligned_bytes(Arena *arena, const OnnxTensor *tensor) {
  enum { LARGE_BYTES = 1 << 16 };
  const Bytes raw = tensor->raw;
  if (raw.size < LARGE_BYTES || !dtype_is_valid(tensor->type) ||
      (uintptr_t)raw.data % (size_t)dtype_bytes((DType)tensor->type) == 0)
    return raw;
  const Bytes copy = {arena_copy(arena, raw.data, raw.size), raw.size};
  file_release_pages(raw);
  return copy;
}

OnnxTensor tensor_parse(Arena *arena, Bytes message, ExternalFiles *files) {
  OnnxTensor tensor = {.name = "", .message = message};
  bool external = false;
  for_each_field (field, message) {
    if (field.number == TENSOR_NAME) tensor.name = field_string(arena, &field);
    if (field.number == TENSOR_TYPE) tensor.type = field_int(&field);
    if (field.number == TENSOR_RAW) tensor.raw = field_bytes(&field);
    if (field.number == TENSOR_LOCATION) external = field_int(&field) == 1;
  }
  Cleanup note;
  note_push(&note, arena_printf(arena, "tensor '%s'", tensor.name));
  parse_dims(&tensor, message, TENSOR_DIMS);
  if (external) tensor.raw = external_bytes(arena, &tensor, files);
  if (!tensor.raw.size) tensor.raw.data = NULL;
  if (tensor.raw.data && dtype_is_valid(tensor.type) && (int64_t)tensor.raw.size != stored_bytes(&tensor))
    fail(FERRULE_INVALID_MODEL, "it has %zu bytes of data, but its shape needs %" PRId64, tensor.raw.size,
         stored_bytes(&tensor));
  tensor.stored = tensor.raw;
  tensor.raw = aligned_bytes(arena, &tensor);
  cleanup_pop(&note);
  return tensor;
}

OnnxTensor sparse_tensor_parse(Arena *arena, Bytes message, ExternalFiles *files) {
  OnnxTensor *parts = arena_new(arena, OnnxTensor, 2);
  for_each_field (field, message) {
    if (field.number == SPARSE_VALUES) parts[0] = tensor_parse(arena, field_bytes(&field), files);
    if (field.number == SPARSE_INDICES) parts[1] = tensor_parse(arena, field_bytes(&field), files);
  }
  if (!parts[0].name || !parts[1].name) fail(FERRULE_INVALID_MODEL, "a sparse tensor lacks its values or its indices");
  OnnxTensor tensor = {.name = parts[0].name, .type = parts[0].type, .values = &parts[0], .indices = &parts[1]};
  parse_dims(&tensor, message, SPARSE_DIMS);
  return tensor;
}

static Numbers typed_field(const OnnxTensor *tensor) {
  Numbers numbers = {.field.rest = tensor->message, .number = TENSOR_INT32S, .type = WIRE_VARINT};
  if (tensor->type == DTYPE_I64) numbers.number = TENSOR_INT64S;
  if (tensor->type == DTYPE_U32 || tensor->type == DTYPE_U64) numbers.number = TENSOR_UINT64S;
  if (tensor->type == DTYPE_F32 || tensor->type == DTYPE_F64) {
    numbers.number = tensor->type == DTYPE_F32 ? TENSOR_FLOATS : TENSOR_DOUBLES;
    numbers.type = tensor->type == DTYPE_F32 ? WIRE_FIXED32 : WIRE_FIXED64;
  }
  return numbers;
}

// The typed field's numbers, as raw_data would hold them.
static const uint8_t *gather_typed_field(Arena *arena, const OnnxTensor *tensor) {
  const int width = dtype_bytes((DType)tensor->type);
  Numbers numbers = typed_field(tensor);
  const int64_t needed = stored_bytes(tensor) / width, stored = numbers_count(numbers);
  if (stored != needed)
    fail(FERRULE_INVALID_MODEL, "tensor '%s' has %" PRId64 " numbers, but its shape needs %" PRId64, tensor->name,
         stored, needed);
  uint8_t *bytes = arena_alloc(arena, (size_t)needed + 1, (size_t)width), *next = bytes;
  for (uint64_t bits; numbers_next(&numbers, &bits); next += width) memcpy(next, &bits, (size_t)width);
  return bytes;
}

static void *densify(Arena *arena, const OnnxTensor *tensor) {
  const HostTensor values = tensor_decode(arena, tensor->values), indices = tensor_decode(arena, tensor->indices);
  const int64_t count = element_count(tensor), given = host_tensor_count(&values), width = dtype_bytes(values.type);
  const int per_value = indices.rank == 2 ? tensor->rank : 1;
  if (indices.type != DTYPE_I64 || host_tensor_count(&indices) != given * per_value)
    fail(FERRULE_INVALID_MODEL, "the indices of sparse tensor '%s' do not match its values", tensor->name);
  if (count * width > MOST_SPARSE_BYTES)
    fail(FERRULE_LIMIT_EXCEEDED, "sparse tensor '%s' would take more than %" PRId64 " bytes", tensor->name,
         MOST_SPARSE_BYTES);
  uint8_t *dense = arena_alloc(arena, (size_t)count + 1, (size_t)width);
  for (int64_t i = 0; i < given; ++i) {
    int64_t place = 0;
    for (int axis = 0; axis < per_value; ++axis) {
      const int64_t index = ((const int64_t *)indices.data)[i * per_value + axis];
      const int64_t extent = indices.rank == 2 ? tensor->dims[axis] : count;
      if (index < 0 || index >= extent)
        fail(FERRULE_INVALID_MODEL, "sparse tensor '%s' has the index %" PRId64, tensor->name, index);
      place = place * extent + index;
    }
    memcpy(dense + place * width, (const uint8_t *)values.data + i * width, (size_t)width);
  }
  return dense;
}

static void *decode_elements(Arena *arena, const OnnxTensor *tensor) {
  const uint8_t *stored = tensor->raw.data ? tensor->raw.data : gather_typed_field(arena, tensor);
  if (!is_packed(tensor->type) && tensor->type != DTYPE_BOOL) {
    const bool aligned = (uintptr_t)stored % (size_t)dtype_bytes((DType)tensor->type) == 0;
    return aligned ? (void *)stored : arena_copy(arena, stored, (size_t)stored_bytes(tensor));
  }
  const int64_t count = element_count(tensor);
  uint8_t *elements = arena_new(arena, uint8_t, count + 1);
  for (int64_t i = 0; i < count; ++i)
    elements[i] = (uint8_t)(tensor->type == DTYPE_BOOL ? stored[i] != 0 : stored[i / 2] >> i % 2 * 4 & 15);
  return elements;
}

HostTensor tensor_decode(Arena *arena, const OnnxTensor *tensor) {
  HostTensor decoded = {.type = require_element_type(tensor->type), .rank = tensor->rank};
  memcpy(decoded.dims, tensor->dims, sizeof decoded.dims);
  decoded.data = tensor->values ? densify(arena, tensor) : decode_elements(arena, tensor);
  return decoded;
}

bool tensor_as_bytes(const OnnxTensor *tensor, HostTensor *bytes) {
  if (!is_packed(tensor->type) || !tensor->raw.data || !tensor->rank || tensor->dims[tensor->rank - 1] % 2)
    return false;
  *bytes = (HostTensor){.type = DTYPE_U8, .rank = tensor->rank, .data = (void *)tensor->raw.data};
  memcpy(bytes->dims, tensor->dims, sizeof bytes->dims);
  bytes->dims[tensor->rank - 1] /= 2;
  return true;
}
