#include "rewriting.h"

#include "eval/eval.h"

enum { VARYING_SIZE = 5 };

static float random_float(uint64_t *state) { return (float)(random_next(state) >> 40) * 0x1p-23F - 1; }

Value *input_of(Graph *g, DType type, Shape shape) { return op_input(g, type, &shape); }
Value *reshaped(Graph *g, Value *x, Shape shape) { return op_reshape(g, x, &shape); }
Size varying_size(Graph *g) { return size_of_atom(symbol_create(g->module->sizes, "n", 1, 64, false)); }
void name_next(Graph *g, const char *name) { g->module->origin = origin_of_source(g->module, name, "Test"); }

Value *weights_of(Graph *g, Shape shape) {
  const int64_t count = shape_count(&shape).constant;
  float *data = arena_new(g->module->arena, float, count);
  uint64_t state = (uint64_t)g->module->node_count;
  for (int64_t i = 0; i < count; ++i) data[i] = random_float(&state);
  return op_constant(g, DTYPE_F32, &shape, data);
}

Value *convolved(Graph *g, Value *x, Value *w) {
  const Size *taps = w->shape.dims + 2, *extents = x->shape.dims + 2;
  const ConvAttributes conv = {{2, {taps[0].constant, taps[1].constant}, {1, 1}, {1, 1}, {{0}}}, 1, false};
  return op_conv(g, x, w, &conv,
                 (Size[]){size_plus(size_sub(extents[0], taps[0]), 1), size_plus(size_sub(extents[1], taps[1]), 1)});
}

Module *built(Arena *arena, BuildGraph build, int variant) {
  Module *module = module_create(arena);
  Value *result = build(module->graph, variant);
  op_output(module->graph, &result, 1);
  return module;
}

static HostTensor make_input(Arena *arena, const Value *input, Bindings *bindings, uint64_t *state) {
  static const float awkward[] = {NAN, INFINITY, -INFINITY, 0.0F, -0.0F, 3, -2.5F, 70000.1F};
  HostTensor tensor = {.type = input->type, .rank = input->shape.rank};
  for (int axis = 0; axis < tensor.rank; ++axis) tensor.dims[axis] = size_eval(input->shape.dims[axis], bindings);
  tensor.data = arena_alloc(arena, host_tensor_bytes(&tensor), 1);
  const int64_t count = host_tensor_count(&tensor), row = tensor.rank ? tensor.dims[tensor.rank - 1] : 0;
  for (int64_t i = 0; i < count; ++i) {
    double number = 2 * random_float(state);
    if (tensor.type == DTYPE_BOOL) number = i < count - row && (number > -1 || !row);
    if (tensor.type == DTYPE_F32 && tensor.rank == 1 && count == COUNT_OF(awkward)) number = awkward[i];
    element_set_double(tensor.type, tensor.data, i, number);
  }
  return tensor;
}

static HostTensor evaluate(Arena *arena, const Module *module) {
  Bindings *bindings = bindings_create(arena);
  for (int id = 0; id < size_pool_atom_count(module->sizes); ++id) {
    const Atom *atom = size_pool_atom(module->sizes, id);
    if (atom->kind == ATOM_SYMBOL && !atom->late) bindings_set(bindings, atom, VARYING_SIZE);
  }
  HostTensor *inputs = arena_new(arena, HostTensor, module->graph->inputs.count), result;
  uint64_t state = 1;
  for (int i = 0; i < module->graph->inputs.count; ++i)
    inputs[i] = make_input(arena, module->graph->inputs.items[i], bindings, &state);
  evaluator_run(evaluator_create(arena, module), bindings, inputs, &result, NULL);
  return result;
}

static void assert_alike(const HostTensor *got, const HostTensor *wanted, double tolerance, const char *disabled) {
  assert_int_equal(got->rank, wanted->rank);
  assert_memory_equal(got->dims, wanted->dims, (size_t)got->rank * sizeof(int64_t));
  const int64_t count = host_tensor_count(wanted);
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double number = element_get_double(wanted->type, wanted->data, i);
    if (isfinite(number)) largest = fmax(largest, fabs(number));
  }
  for (int64_t i = 0; i < count; ++i) {
    const double a = element_get_double(got->type, got->data, i), b = element_get_double(wanted->type, wanted->data, i);
    const bool same = isnan(b) ? isnan(a) : a == b && !signbit(a) == !signbit(b);
    if (!same && !(tolerance > 0 && fabs(a - b) <= tolerance * largest))
      fail(FERRULE_INTERNAL_ERROR, "element %d is %.9g, not %.9g, with '%s' off", (int)i, a, b, disabled);
  }
}

Module *rewritten(Arena *arena, BuildGraph build, int variant, PassOptions options, double tolerance) {
  Cleanup note;
  note_push(&note, arena_printf(arena, "variant %d", variant));
  const HostTensor wanted = evaluate(arena, built(arena, build, variant));
  Module *module = NULL;
  options.verify = true;
  for (int off = passes_count() - 1; off >= -1; --off) {
    options.disabled = off < 0 ? "" : passes_name(off);
    module = built(arena, build, variant);
    passes_run(module, &options);
    const HostTensor got = evaluate(arena, module);
    assert_alike(&got, &wanted, tolerance, options.disabled);
  }
  cleanup_pop(&note);
  return module;
}

int count_ops(const Module *module, Op op) {
  int count = 0;
  for_each_node (node, module->graph) count += node->op == op;
  return count;
}

int count_maps(const Module *module, ScalarOp op) {
  int count = 0;
  for_each_node (node, module->graph) count += node_is_map(node, op);
  return count;
}

Node *find_op(const Module *module, Op op, int index) {
  for_each_node (node, module->graph) {
    if (node->op == op && !index--) return node;
  }
  fail(FERRULE_INTERNAL_ERROR, "the graph has too few %s nodes", op_name(op));
}

Value *result_of(const Module *module) { return graph_output(module->graph)->inputs[0]; }

bool has_source(const Node *node, const char *name) {
  for (int i = 0; i < node->origin.count; ++i)
    if (!strcmp(node->origin.sources[i]->name, name)) return true;
  return false;
}
