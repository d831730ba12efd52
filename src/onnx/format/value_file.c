// A serialised TensorProto, SequenceProto or OptionalProto, as the tensors that stand for it.
#include "onnx/format/model.h"
#include "onnx/format/wire.h"

// SequenceProto and OptionalProto number their fields alike.
enum { HOLDS_TENSOR = 3, HOLDS_SEQUENCE = 5, HOLDS_OPTIONAL = 7 };

static void add_tensor(Arena *arena, TensorSet *set, const char *name, const char *suffix, HostTensor tensor) {
  set->items[set->count++] = (NamedTensor){arena_printf(arena, "%s%s", name, suffix), tensor};
}

static HostTensor decode_tensor(Arena *arena, Bytes message) {
  const OnnxTensor tensor = tensor_parse(arena, message, NULL);
  return tensor_decode(arena, &tensor);
}

static void add_sequence(Arena *arena, TensorSet *set, const char *name, Bytes message) {
  Vec(HostTensor) items = {0};
  for_each_field (field, message) {
    if (field.number == HOLDS_TENSOR) vec_push(arena, &items, decode_tensor(arena, field_bytes(&field)));
    if (field.number > HOLDS_TENSOR && field.number <= HOLDS_OPTIONAL)
      fail(FERRULE_UNSUPPORTED, "sequences of anything but tensors are not supported");
  }
  HostTensor flat = {.type = items.count ? items.items[0].type : DTYPE_F32, .rank = 1};
  HostTensor shapes = {.type = DTYPE_I64, .rank = 2, .dims = {items.count}};
  vec_each (item, &items) {
    if (item->type != flat.type) fail(FERRULE_INVALID_MODEL, "the sequence's elements differ in type");
    flat.dims[0] += host_tensor_count(item);
    shapes.dims[1] = max_i64(shapes.dims[1], item->rank);
  }
  uint8_t *next = flat.data = arena_alloc(arena, host_tensor_bytes(&flat) + 1, 1);
  int64_t *extent = shapes.data = arena_alloc(arena, host_tensor_bytes(&shapes) + 1, 1);
  vec_each (item, &items) {
    next = mempcpy(next, item->data, host_tensor_bytes(item));
    for (int axis = 0; axis < shapes.dims[1]; ++axis) *extent++ = axis < item->rank ? item->dims[axis] : -1;
  }
  add_tensor(arena, set, name, "", flat);
  add_tensor(arena, set, name, ".shapes", shapes);
}

static bool find_content(Bytes optional, int number, Bytes *content) {
  for_each_field (field, optional) {
    if (field.number != number) continue;
    *content = field_bytes(&field);
    return true;
  }
  return false;
}

TensorSet onnx_decode_value(Arena *arena, Bytes bytes, ferrule_value_kind kind, const char *name) {
  TensorSet set = {arena_new(arena, NamedTensor, 3), 0};
  uint8_t *present = arena_new(arena, uint8_t, 1);
  *present =
      !kind_is_optional(kind) || find_content(bytes, kind_is_sequence(kind) ? HOLDS_SEQUENCE : HOLDS_TENSOR, &bytes);
  if (*present && kind_is_sequence(kind)) add_sequence(arena, &set, name, bytes);
  if (*present && !kind_is_sequence(kind)) add_tensor(arena, &set, name, "", decode_tensor(arena, bytes));
  if (kind_is_optional(kind))
    add_tensor(arena, &set, name, ".present", (HostTensor){.type = DTYPE_BOOL, .data = present});
  return set;
}
