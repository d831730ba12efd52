// Values that must be known while the engine is built: constants, and inputs that take their sample's value.
#include "eval/eval.h"
#include "onnx/import/importer.h"

enum { MOST_CONSTANT_ELEMENTS = 1 << 20, MOST_FIXED_ELEMENTS = 1 << 16, MOST_DEPTH = 200 };

bool known_constant(Lowering *l, Value *value, HostTensor *tensor) {
  return eval_constant(l->arena, value, MOST_CONSTANT_ELEMENTS, tensor);
}

static _Noreturn void fail_computed(const char *name) {
  fail(FERRULE_UNSUPPORTED, "'%s' must be known when the engine is built, but is computed while it runs", name);
}

static void check_at_run_time(Graph *g, Value *given, Value *built_in, const char *name) {
  if (size_is(shape_count(&built_in->shape), 0) && shape_same(&given->shape, &built_in->shape)) return;
  const DType type = dtype_info(given->type)->widened;
  Value *same =
      op_binary(g, SCALAR_EQ, op_cast(g, op_reshape(g, given, &built_in->shape), type), op_cast(g, built_in, type));
  Size all_same;
  op_read(g, op_reduce(g, flatten_all(g, same), REDUCE_MIN, 1), "unchanged", 0, 1, &all_same);
  op_check(g, all_same,
           "input '%s' decides a rank, an axis or a filter, and must keep the value that the engine was built with",
           name);
}

// The constant that stands for one of the main graph's inputs.
static Value *fix_graph_input(Importer *importer, Value *given) {
  Value *built_in = table_get_pointer(&importer->fixed_inputs, given);
  if (built_in) return built_in;
  const HostTensor *sample = sample_of(importer->options, given->name);
  if (!sample)
    fail(FERRULE_INVALID_ARGUMENT,
         "the value of input '%s' must be known when the engine is built: give a sample that holds it", given->name);
  if (sample->type != given->type)
    fail(FERRULE_INVALID_ARGUMENT, "the sample's '%s' is %s, but the model takes %s", given->name,
         dtype_name(sample->type), dtype_name(given->type));
  if (host_tensor_count(sample) > MOST_FIXED_ELEMENTS) fail_computed(given->name);
  NamedTensor copy = {given->name, *sample};
  copy.tensor.data = arena_alloc(importer->arena, host_tensor_bytes(sample) + 1, 1);
  if (host_tensor_bytes(sample)) memcpy(copy.tensor.data, sample->data, host_tensor_bytes(sample));
  vec_push(importer->arena, &importer->fixed, copy);
  importer_log(importer, FERRULE_LOG_INFO,
               arena_printf(importer->scratch,
                            "input '%s' is fixed to its sample's value, since the graph's structure depends on it",
                            given->name));

  built_in = constant_of(importer->module->graph, &copy.tensor);
  check_at_run_time(importer->module->graph, given, built_in, given->name);
  table_put_pointer(&importer->fixed_inputs, given, built_in);
  return built_in;
}

typedef struct Copier {
  Lowering *l;
  const char *name;
  Table copies;
} Copier;

// The value's computation, over again with constants in place of the graph's inputs.
static Value *copy_with_samples(Copier *copier, Value *value, int depth) {
  Value *copy = table_get_pointer(&copier->copies, value);
  if (copy) return copy;
  const Node *node = value->node;
  Graph *g = copier->l->g;
  if (node->op == OP_INPUT && !node->graph->parent)
    return op_capture(g, fix_graph_input(importer_of(copier->l), value));
  if (node->op == OP_INPUT && captured_value(value)) return copy_with_samples(copier, captured_value(value), depth);
  if (depth > MOST_DEPTH || node->op == OP_INPUT || node_is_opaque(node) || node->binds.count ||
      !shape_is_constant(&value->shape))
    fail_computed(copier->name);
  Value **inputs = arena_new(copier->copies.arena, Value *, node->input_count);
  for (int i = 0; i < node->input_count; ++i) {
    inputs[i] = copy_with_samples(copier, node->inputs[i], depth + 1);
    if (!shape_same(&inputs[i]->shape, &node->inputs[i]->shape)) fail_computed(copier->name);
  }
  copy = node_clone(g, node, inputs)->outputs[0];
  table_put_pointer(&copier->copies, value, copy);
  return copy;
}

HostTensor fixed_input(Lowering *l, int index) {
  Value *value = input(l, index);
  HostTensor tensor;
  if (size_is(shape_count(&value->shape), 0) && shape_is_constant(&value->shape))
    value = op_constant(l->g, value->type, &value->shape, arena_new(l->arena, int64_t, 1));
  if (known_constant(l, value, &tensor)) return tensor;
  Copier copier = {l, l->state->node->inputs[index], {.arena = importer_of(l)->scratch}};
  if (!known_constant(l, copy_with_samples(&copier, value, 0), &tensor)) fail_computed(copier.name);
  return tensor;
}

IntList fixed_ints(Lowering *l, int index) {
  if (!dtype_is_integer(declared_type(l, index)))
    fail(FERRULE_INVALID_MODEL, "input %d must hold integers, not %s", index, dtype_name(declared_type(l, index)));
  const HostTensor tensor = fixed_input(l, index);
  const int count = (int)host_tensor_count(&tensor);
  int64_t *items = arena_new(l->arena, int64_t, count);
  for (int i = 0; i < count; ++i) items[i] = element_get_int(tensor.type, tensor.data, i);
  return (IntList){items, count};
}
