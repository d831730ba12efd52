// Finds the values whose elements decide the shapes of others, which TensorRT calls shape tensors.
#include "network/network.h"

// A kind of layer or an ONNX operator, and a bit for each input that gives it sizes or axes.
typedef struct SizeOperands {
  const char *name;
  unsigned inputs;
} SizeOperands;

static const SizeOperands size_operands[] = {
    {"shuffle", 0x2}, {"resize", 0x2},          {"slice", 0x2E},  {"fill", 0x1},      {"topk", 0x2},
    {"one_hot", 0x4}, {"Reshape", 0x2},         {"Expand", 0x2},  {"Tile", 0x2},      {"Resize", 0x8},
    {"Slice", 0x1E},  {"ConstantOfShape", 0x1}, {"Range", 0x7},   {"TopK", 0x2},      {"OneHot", 0x2},
    {"Pad", 0xA},     {"Split", 0x2},           {"Squeeze", 0x2}, {"Unsqueeze", 0x2},
};

static const char *operator_of(const ferrule_layer *layer) {
  return layer->kind == &node_kind ? layer->node.op_type : layer->kind->name;
}

static void add_inputs(Arena *arena, Values *values, const ferrule_layer *layer, uint64_t mask) {
  for (int i = 0; i < layer->inputs.count; ++i)
    if (layer->inputs.items[i] && mask >> min_i64(i, 63) & 1) vec_push(arena, values, layer->inputs.items[i]);
}

static bool is_short_list(ferrule_value *value) {
  value_resolve(value);
  const Shape *shape = &value->shape;
  return !value->problem &&
         (!shape->rank || (shape->rank == 1 && size_is_constant(shape->dims[0]) && shape->dims[0].constant < MAX_RANK));
}

// A size that is worked out from a larger tensor depends on data, and is no shape tensor's.
static bool decides_shapes(Arena *arena, const ferrule_value *wanted) {
  Values pending = {0};
  Table seen = {.arena = arena};
  vec_each (layer, &wanted->part.network->layers) {
    for (int i = 0; i < COUNT_OF(size_operands); ++i)
      if (!strcmp(size_operands[i].name, operator_of(*layer)))
        add_inputs(arena, &pending, *layer, size_operands[i].inputs);
  }
  while (pending.count) {
    ferrule_value *value = pending.items[--pending.count];
    if (value == wanted) return true;
    if (!value->producer || table_get_pointer(&seen, value)) continue;
    table_put_pointer(&seen, value, value);
    const char *name = operator_of(value->producer);
    const bool reads_elements = strcmp(name, "shape") != 0 && strcmp(name, "Shape") != 0 && strcmp(name, "Size") != 0;
    if (reads_elements && is_short_list(value)) add_inputs(arena, &pending, value->producer, UINT64_MAX);
  }
  return false;
}

bool value_is_shape_tensor(ferrule_value *value) {
  if (part_find(&value->part, "shape_values")) return true;
  if (!is_short_list(value) || (value->type != DTYPE_I32 && value->type != DTYPE_I64)) return false;
  Arena *scratch = arena_open();
  const bool decides = decides_shapes(scratch, value);
  arena_close(scratch);
  return decides;
}
