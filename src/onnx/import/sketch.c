#include "onnx/sketch.h"

#include "onnx/import/importer.h"
#include "onnx/operators/table.h"

// No lowering reads a larger constant, so those are not even decoded.
enum { MOST_DECODED_ELEMENTS = 1 << 16, LARGEST_EXTENT = 1 << 30 };

static const ImportOptions no_options = {0};

struct Sketch {
  Importer importer;
  Scope scope;
  Table extents; // name -> Size
};

Sketch *sketch_create(Arena *arena, const OnnxModel *model) {
  Sketch *sketch = arena_new(arena, Sketch, 1);
  sketch->importer = importer_create(arena, arena, model, &no_options);
  sketch->importer.node_count = MOST_NODES;
  sketch->scope = open_scope(&sketch->importer, sketch->importer.module->graph, &(OnnxGraph){0}, NULL);
  sketch->extents.arena = arena;
  return sketch;
}

void sketch_opaque(Sketch *sketch, const char *name, DType type, const Shape *shape) {
  Value *value = op_input(sketch->scope.g, type, shape);
  value->name = arena_string(sketch->importer.arena, name);
  scope_define(&sketch->scope, name, tensor_datum(widen_half(sketch->scope.g, value), type));
}

void sketch_constant(Sketch *sketch, const OnnxTensor *tensor) {
  const Shape shape = shape_of_ints(tensor->rank, tensor->dims);
  if (shape_count(&shape).constant > MOST_DECODED_ELEMENTS)
    sketch_opaque(sketch, tensor->name, require_element_type(tensor->type), &shape);
  else
    scope_define_initializer(&sketch->scope, arena_copy(sketch->importer.arena, tensor, sizeof *tensor));
}

void sketch_node(Sketch *sketch, const OnnxNode *node) {
  sketch->importer.nodes_lowered = 0;
  lower_unnoted(&sketch->scope, node);
}

Size sketch_extent(Sketch *sketch, const char *name) {
  const Size *known = name ? table_get_string(&sketch->extents, name) : NULL;
  if (known) return *known;
  const Size extent =
      size_of_atom(symbol_create(sketch->importer.module->sizes, name ? name : "?", 1, LARGEST_EXTENT, false));
  if (name) table_put_string(&sketch->extents, name, arena_copy(sketch->extents.arena, &extent, sizeof extent));
  return extent;
}

static const Datum *tensor_named(Sketch *sketch, const char *name) {
  const Datum *datum = look_up(&sketch->scope, name);
  if (!datum || datum->kind != FERRULE_TENSOR) fail(FERRULE_UNSUPPORTED, "'%s' is not a tensor", name);
  return datum;
}

DType sketch_type(Sketch *sketch, const char *name, Shape *shape) {
  const Datum *datum = tensor_named(sketch, name);
  *shape = datum->tensor->shape;
  return datum->declared;
}

const Size *sketch_elements(Sketch *sketch, const char *name, int *count) {
  NodeState state = {.scope = &sketch->scope};
  Lowering lowering = {.g = sketch->scope.g, .arena = sketch->importer.arena, .state = &state};
  SizeList sizes;
  if (!known_sizes(&lowering, tensor_named(sketch, name)->tensor, &sizes)) return NULL;
  *count = sizes.count;
  return sizes.items;
}
