#include "cli/files/npy.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const struct {
  const char *code;
  ferrule_dtype dtype;
} types[] = {
    {"b1", FERRULE_BOOL},   {"i1", FERRULE_INT8},    {"i2", FERRULE_INT16},   {"i4", FERRULE_INT32},
    {"i8", FERRULE_INT64},  {"u1", FERRULE_UINT8},   {"u2", FERRULE_UINT16},  {"u4", FERRULE_UINT32},
    {"u8", FERRULE_UINT64}, {"f2", FERRULE_FLOAT16}, {"f4", FERRULE_FLOAT32}, {"f8", FERRULE_FLOAT64},
};

// The text that follows `key` and its colon in the header, a Python dictionary.
static const char *header_field(const char *header, const char *key, const char *path) {
  const char *at = strstr(header, key);
  if (!at || !(at = strchr(at, ':'))) refuse("%s: the .npy header has no %s", path, key);
  return at + 1 + strspn(at + 1, " ");
}

static ferrule_dtype parse_type(Arena *arena, const char *field, ferrule_dtype opaque, const char *path) {
  if ((field[0] != '\'' && field[0] != '"') || !field[1]) refuse("%s holds records, not an array of numbers", path);
  const char *code = arena_printf(arena, "%.*s", (int)strcspn(field + 2, "'\""), field + 2);
  for (int i = 0; i < COUNT_OF(types); i++)
    if (!strcmp(code, types[i].code)) return types[i].dtype;
  bool numpy_lacks = opaque >= FERRULE_BFLOAT16 && (code[0] == 'V' || code[0] == 'f');
  if (numpy_lacks && strtoul(code + 1, NULL, 10) == ferrule_dtype_size(opaque)) return opaque;
  const char *kind = code[0] == 'O'                     ? "pickled Python objects"
                     : code[0] == 'U' || code[0] == 'S' ? "strings"
                     : code[0] == 'c'                   ? "complex numbers"
                                                        : "elements of an unknown type";
  refuse("%s holds %s (\"%.20s\"), which no input takes", path, kind, code);
}

static int parse_shape(const char *field, int64_t *dims, const char *path) {
  if (*field++ != '(') refuse("%s: the .npy header has a damaged shape", path);
  int rank = 0;
  for (field += strspn(field, " "); isdigit((unsigned char)*field); field += strspn(field, "L, ")) {
    if (rank == MAX_RANK) refuse("%s has more than %d axes", path, MAX_RANK);
    char *end;
    dims[rank++] = strtoll(field, &end, 10);
    field = end;
  }
  if (*field != ')') refuse("%s: the .npy header has a damaged shape", path);
  return rank;
}

static void copy_from_fortran_order(uint8_t *to, const uint8_t *from, const ferrule_tensor *tensor) {
  size_t size = ferrule_dtype_size(tensor->dtype), count = tensor_count(tensor);
  for (size_t i = 0; i < count; i++) {
    size_t rest = i, source = 0;
    for (int axis = tensor->rank; axis-- > 0;) {
      size_t extent = (size_t)tensor->dims[axis];
      source = source * extent + rest % extent;
      rest /= extent;
    }
    memcpy(to + i * size, from + source * size, size);
  }
}

static void reverse_elements(uint8_t *data, size_t bytes, size_t size) {
  for (uint8_t *element = data; element < data + bytes; element += size)
    for (size_t i = 0; i < size / 2; i++) {
      uint8_t byte = element[i];
      element[i] = element[size - 1 - i];
      element[size - 1 - i] = byte;
    }
}

ferrule_tensor npy_decode(Arena *arena, Bytes bytes, const char *path, ferrule_dtype opaque) {
  if (!bytes_start_with(bytes, "\x93NUMPY")) refuse_contents(path, bytes, "a .npy file");
  if (bytes.size < 12) refuse("%s is cut short, inside its header", path);
  size_t start = bytes.data[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  memcpy(&length, bytes.data + 8, start - 8);
  if (length > bytes.size - start) refuse("%s is cut short, inside its header", path);
  const char *header = memcpy(arena_new(arena, char, (size_t)length + 1), bytes.data + start, length);
  start += length;

  const char *type = header_field(header, "descr", path);
  int64_t *dims = arena_new(arena, int64_t, MAX_RANK);
  ferrule_tensor tensor = {.dtype = parse_type(arena, type, opaque, path), .dims = dims};
  tensor.rank = parse_shape(header_field(header, "shape", path), dims, path);
  long double needed = ferrule_dtype_size(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; axis++) needed *= dims[axis];
  if (needed > bytes.size - start)
    refuse("%s is cut short: its shape, %s, needs %.0Lf bytes and it has %zu", path,
           shape_text(arena, tensor.rank, dims), needed, bytes.size - start);

  size_t size = tensor_bytes(&tensor);
  if (bytes_start_with((Bytes){bytes.data + start + size, bytes.size - start - size}, "\x93NUMPY"))
    refuse("%s holds several arrays, one after another; save each in a file of its own", path);
  uint8_t *data = arena_new(arena, uint8_t, size);
  if (header_field(header, "fortran_order", path)[0] == 'T')
    copy_from_fortran_order(data, bytes.data + start, &tensor);
  else
    memcpy(data, bytes.data + start, size);
  if (type[1] == '>') reverse_elements(data, size, ferrule_dtype_size(tensor.dtype));
  if (tensor.dtype == FERRULE_BOOL)
    for (size_t i = 0; i < size; i++) data[i] = data[i] != 0;
  tensor.data = data;
  return tensor;
}

static const char *type_code(ferrule_dtype dtype) {
  for (int i = 0; i < COUNT_OF(types); i++)
    if (types[i].dtype == dtype) return types[i].code;
  return NULL;
}

void npy_write(Arena *arena, const char *path, const ferrule_tensor *tensor) {
  ferrule_dtype dtype = type_code(tensor->dtype)         ? tensor->dtype
                        : tensor->dtype == FERRULE_INT4  ? FERRULE_INT8
                        : tensor->dtype == FERRULE_UINT4 ? FERRULE_UINT8
                                                         : FERRULE_FLOAT32;
  ferrule_tensor array = tensor_convert(arena, tensor, dtype, path);
  const char *shape = "";
  for (int axis = 0; axis < array.rank; axis++)
    shape = arena_printf(arena, "%s%lld, ", shape, (long long)array.dims[axis]);
  const char *fields = arena_printf(arena, "{'descr': '%c%s', 'fortran_order': False, 'shape': (%s), }",
                                    ferrule_dtype_size(dtype) == 1 ? '|' : '<', type_code(dtype), shape);
  uint8_t magic[10] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0};
  size_t length = (sizeof magic + strlen(fields) + 64) / 64 * 64 - sizeof magic;
  memcpy(magic + 8, &(uint16_t){(uint16_t)length}, 2);
  const char *header = arena_printf(arena, "%-*s\n", (int)length - 1, fields);
  Bytes parts[] = {{magic, sizeof magic}, {(const uint8_t *)header, length}, {array.data, tensor_bytes(&array)}};
  file_write(path, parts, COUNT_OF(parts));
}
