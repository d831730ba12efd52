// Random graphs of every primitive, compiled for the stand-in GPU and held against the evaluator. All values are small
// whole numbers, so the results are exact in any order and in half floats. `test_lowering FIRST COUNT` runs other
// seeds.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/cuda.h"
#include "eval/eval.h"
#include "ir/ops.h"
#include "ir/print.h"
#include "runtime/device.h"
#include "runtime/executor.h"
#include "standin.h"
#include "unit.h"

enum { MOST_PORTS = 64, MOST_ELEMENTS = 20000, LARGEST_NUMBER = 7 };

static uint64_t first_seed = 1, seed_count = 6;

typedef struct Maker {
  Arena *arena;
  Module *module;
  Graph *g;
  uint64_t state;
  Size symbols[2];
  bool halves; // values may be stored as float16, and products go to the tensor-core tactics
  Vec(Value *) values;
} Maker;

static int pick(Maker *m, int count) { return (int)(random_next(&m->state) % (uint64_t)count); }

static Size pick_extent(Maker *m) {
  static const int extents[] = {1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 24, 33, 64, 200, 2100};
  return pick(m, 5) ? size_of(extents[pick(m, COUNT_OF(extents))]) : m->symbols[pick(m, 2)];
}

static bool is_small(const Shape *shape) { return size_upper_bound(shape_count(shape)) <= MOST_ELEMENTS; }

static Shape pick_shape(Maker *m) {
  for (;;) {
    Shape shape = {0};
    for (int rank = pick(m, 2) ? 4 : pick(m, 6); rank; --rank) shape_append(&shape, pick_extent(m));
    if (is_small(&shape)) return shape;
  }
}

static void *random_elements(Maker *m, DType type, int64_t count) {
  void *data = arena_new(m->arena, int64_t, count + 1);
  for (int64_t i = 0; i < count; ++i) element_set_int(type, data, i, pick(m, 2 * LARGEST_NUMBER + 1) - LARGEST_NUMBER);
  return data;
}

static Value *constant_of(Maker *m, const Shape *shape) {
  return op_constant(m->g, DTYPE_F32, shape, random_elements(m, DTYPE_F32, shape_count(shape).constant));
}

static Value *any_value(Maker *m) {
  const int count = m->values.count;
  return m->values.items[pick(m, 3) ? count - 1 - pick(m, (int)min_i64(count, 2)) : pick(m, count)];
}

// Brings sums and products back to small numbers.
static Value *tame(Maker *m, Value *x) {
  if (pick(m, 2)) return op_binary_number(m->g, SCALAR_REM, x, LARGEST_NUMBER);
  return op_binary_number(m->g, SCALAR_MIN, op_binary_number(m->g, SCALAR_MAX, x, -LARGEST_NUMBER), LARGEST_NUMBER);
}

// Something that broadcasts to x.
static Value *partner_of(Maker *m, Value *x) {
  for (int tries = 0; tries < 6; ++tries) {
    Value *other = any_value(m);
    if (other != x && shape_same(&other->shape, &x->shape)) return other;
  }
  Shape shape = x->shape;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (!size_is_constant(shape.dims[axis]) || pick(m, 2)) shape.dims[axis] = size_of(1);
  return constant_of(m, &shape);
}

static Value *spread_partner(Maker *m, Value *x) { return op_broadcast(m->g, partner_of(m, x), &x->shape); }

static Value *make_map(Maker *m, Value *x) {
  static const ScalarOp ops[] = {SCALAR_ADD, SCALAR_SUB, SCALAR_MUL, SCALAR_MAX};
  return tame(m, op_binary(m->g, ops[pick(m, COUNT_OF(ops))], x, partner_of(m, x)));
}

static Value *make_permute(Maker *m, Value *x) {
  int order[MAX_RANK] = {0};
  for (int i = 1; i < x->shape.rank; ++i) {
    const int j = pick(m, i + 1);
    order[i] = order[j];
    order[j] = i;
  }
  return op_permute(m->g, x, order);
}

static Value *make_reshape(Maker *m, Value *x, int axis) {
  Shape shape = {0};
  Size half;
  const bool splits = x->shape.rank < 5 && pick(m, 2) && size_divides(x->shape.dims[axis], size_of(2), &half);
  for (int i = 0; i < x->shape.rank; ++i) {
    if (i == axis && splits) shape_append(&shape, size_of(2));
    if (i == axis && !splits && i)
      shape.dims[i - 1] = size_mul(shape.dims[i - 1], x->shape.dims[i]);
    else
      shape_append(&shape, i == axis && splits ? half : x->shape.dims[i]);
  }
  return op_reshape(m->g, x, &shape);
}

static Value *make_slice(Maker *m, Value *x, int axis) {
  const Size extent = x->shape.dims[axis], half = size_div(extent, size_of(2));
  switch (pick(m, 4)) {
  case 0: return op_slice(m->g, x, axis, size_plus(extent, -1), extent, size_of(-1));
  case 1: return op_slice(m->g, x, axis, size_of(1), half, size_of(2));
  case 2: return op_slice(m->g, x, axis, size_of(0), size_sub(extent, half), size_of(1));
  default: return op_slice(m->g, x, axis, half, size_sub(extent, half), size_of(1));
  }
}

static Value *make_pad(Maker *m, Value *x, int axis) {
  Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
  before[axis] = size_of(pick(m, 3) ? (int64_t)pick(m, 3) * 4 : -(size_lower_bound(x->shape.dims[axis]) > 1));
  after[pick(m, x->shape.rank)] = size_of(pick(m, 5));
  return op_pad(m->g, x, before, after, op_number(m->g, DTYPE_F32, pick(m, 3)));
}

static Value *make_concat(Maker *m, Value *x, int axis) {
  Value *parts[10] = {x};
  const int count = pick(m, 8) ? 2 + pick(m, 2) : COUNT_OF(parts);
  for (int i = 1; i < count; ++i) parts[i] = pick(m, 2) ? spread_partner(m, x) : make_slice(m, x, axis);
  if (pick(m, 2)) vec_push(m->arena, &m->values, op_concat(m->g, parts, count - 1, axis));
  return op_concat(m->g, parts, count, axis);
}

static Value *make_reduce(Maker *m, Value *x, int axis) {
  Graph *g = m->g;
  const unsigned axes = 1u << axis | (pick(m, 2) ? (unsigned)pick(m, 1 << x->shape.rank) : 0);
  if (!pick(m, 5) && size_lower_bound(x->shape.dims[axis]) > 0)
    return tame(m, op_cast(g, op_arg_reduce(g, x, REDUCE_ARGMIN + pick(m, 2), axis, pick(m, 2)), DTYPE_F32));
  Value *total = op_binary_number(g, SCALAR_REM, op_reduce(g, x, REDUCE_SUM, axes), LARGEST_NUMBER);
  for (int levels = pick(m, 3); levels; --levels) {
    x = tame(m, op_sub(g, x, total));
    if (!pick(m, 3)) vec_push(m->arena, &m->values, x);
    total = op_binary_number(g, SCALAR_MAX, op_reduce(g, x, REDUCE_MAX, axes), -LARGEST_NUMBER);
  }
  return pick(m, 2) ? total : tame(m, op_mul(g, x, total));
}

static Value *make_windowed(Maker *m, Value *x) {
  if (x->shape.rank < 3) return NULL;
  const bool pools = !pick(m, 3) || !size_is_constant(x->shape.dims[1]), transposed = !pools && !pick(m, 4);
  Window window = {.rank = x->shape.rank - 2};
  Size extents[MAX_SPATIAL];
  const int64_t channels = x->shape.dims[1].constant;
  const int64_t groups = pools || !channels || pick(m, 3) ? 1 : channels % 2 || pick(m, 2) ? channels : 2;
  const int64_t filters = groups * (groups > 2 ? 1 : pick(m, 2) ? 8 : 3);
  Shape filter = transposed ? SHAPE(size_of(channels), size_of(filters / groups))
                            : SHAPE(size_of(filters), size_of(channels / groups));
  for (int i = 0; i < window.rank; ++i) {
    window.taps[i] = 1 + pick(m, 3);
    window.stride[i] = 1 + pick(m, 2);
    window.dilation[i] = 1 + !pick(m, 4);
    window.before[i] = size_of(pick(m, (int)window.taps[i]));
    const Size stride = size_of(window.stride[i]), extent = x->shape.dims[i + 2];
    extents[i] = transposed ? size_mul(extent, stride) : size_ceil_div(extent, stride);
    shape_append(&filter, size_of(window.taps[i]));
  }
  Value *y = pools ? op_window(m->g, x, &(PoolAttributes){pick(m, 2) ? REDUCE_SUM : REDUCE_MAX, window}, extents)
                   : op_conv(m->g, x, constant_of(m, &filter), &(ConvAttributes){window, groups, transposed}, extents);
  if (m->halves && !pools) y->node->arithmetic = ARITHMETIC_F16;
  return op_binary_number(m->g, SCALAR_MIN, op_binary_number(m->g, SCALAR_MAX, y, -LARGEST_NUMBER), LARGEST_NUMBER);
}

static Value *make_matmul(Maker *m, Value *x) {
  const int rank = x->shape.rank;
  if (rank < 2) return NULL;
  const Size depth = x->shape.dims[rank - 1];
  Value *other = size_is_constant(depth) && pick(m, 3) ? constant_of(m, &SHAPE(size_of(pick(m, 2) ? 16 : 5), depth))
                                                       : spread_partner(m, x);
  Value *y = op_matmul(m->g, x, op_swap_axes(m->g, other, other->shape.rank - 2, other->shape.rank - 1));
  if (m->halves) y->node->arithmetic = ARITHMETIC_F16;
  return tame(m, y);
}

// Some are negative, some repeat, and some are out of range.
static Value *make_indices(Maker *m, Value *x, int axis) {
  Value *indices = op_cast(m->g, spread_partner(m, x), pick(m, 2) ? DTYPE_I32 : DTYPE_I64);
  if (pick(m, 2)) return indices;
  return op_binary_number(m->g, SCALAR_DIV, op_iota_along(m->g, x->shape.dims[axis], axis, x->shape.rank), 2);
}

static Value *make_scatter(Maker *m, Value *x, int axis) {
  static const Reduction kinds[] = {REDUCE_SUM, REDUCE_MAX, REDUCE_REPLACE};
  return tame(m, op_scatter(m->g, x, make_indices(m, x, axis), spread_partner(m, x), axis, kinds[pick(m, 3)]));
}

static Value *make_compact(Maker *m, Value *x) {
  Value *flat = op_reshape(m->g, x, &SHAPE(shape_count(&x->shape)));
  Value *positions = op_compact(m->g, op_binary_number(m->g, SCALAR_LT, flat, pick(m, 5)));
  return tame(m, op_add(m->g, op_take(m->g, flat, positions, 0), op_cast(m->g, positions, DTYPE_F32)));
}

static Value *make_suppress(Maker *m, Value *x) {
  if (x->shape.rank != 2 || size_upper_bound(x->shape.dims[1]) > 1000) return NULL;
  Graph *g = m->g;
  Value *low[] = {op_unsqueeze(g, x, 2), op_unsqueeze(g, spread_partner(m, x), 2)};
  Value *corners[] = {low[0], low[1], op_binary_number(g, SCALAR_ADD, low[0], 3),
                      op_binary_number(g, SCALAR_ADD, low[1], 2)};
  Value *eligible = op_binary_number(g, SCALAR_NE, x, 1);
  return op_cast(g,
                 op_suppress(g, op_concat(g, corners, 4, 2), eligible, op_number(g, DTYPE_F32, 0.3),
                             (SuppressAttributes){.limit = size_of(pick(m, 40))}),
                 DTYPE_F32);
}

static Value *is_positive(Graph *g, Value *x) {
  return op_reshape(g,
                    op_binary_number(g, SCALAR_LT,
                                     op_unary(g, SCALAR_NEG, op_reduce(g, x, REDUCE_SUM, (1u << x->shape.rank) - 1)),
                                     0),
                    &(Shape){0});
}

static Value *make_if(Maker *m, Value *x, int axis) {
  Graph *outer = m->g, *bodies[2];
  for (int i = 0; i < 2; ++i) {
    m->g = bodies[i] = graph_create_body(outer);
    Value *y = i && pick(m, 2) ? make_slice(m, x, axis) : make_map(m, x);
    op_output(m->g, &y, 1);
  }
  m->g = outer;
  return op_if(outer, is_positive(outer, x), bodies[0], bodies[1])->outputs[0];
}

static Value *make_loop(Maker *m, Value *x, int axis) {
  Graph *outer = m->g;
  const bool conditional = pick(m, 2), grows = pick(m, 2);
  LoopBuilder loop = loop_begin(outer, size_of(pick(m, 4)), conditional);
  Graph *g = m->g = loop.body;
  if (conditional) loop_carry(&loop, op_number(outer, DTYPE_BOOL, 1), 0);
  Value *carried = loop_carry(&loop, x, grows ? 1u << axis : 0);
  Value *slice = tame(m, op_add(g, x, op_cast(g, op_size(g, loop.iteration), DTYPE_F32)));
  Value *next = grows ? op_concat(g, (Value *[]){slice, carried}, 2, axis)
                      : tame(m, op_add(g,
                                       op_slice(g, carried, axis, size_plus(x->shape.dims[axis], -1),
                                                x->shape.dims[axis], size_of(-1)),
                                       slice));
  Value *outputs[] = {conditional ? is_positive(g, next) : NULL, next, slice};
  op_output(g, outputs + !conditional, 2 + conditional);
  m->g = outer;
  const Node *node = loop_end(&loop);
  vec_push(m->arena, &m->values, node->outputs[conditional + 1]);
  return node->outputs[conditional];
}

static Value *make_value(Maker *m) {
  Value *x = any_value(m);
  if (!x->shape.rank || !is_small(&x->shape)) return make_map(m, x);
  const int axis = pick(m, x->shape.rank), kind = pick(m, 32);
  if (kind < 3) return make_map(m, x);
  if (kind < 6) return make_permute(m, x);
  if (kind < 9) return make_reshape(m, x, axis);
  if (kind < 11) return make_slice(m, x, axis);
  if (kind < 14) return make_concat(m, x, axis);
  if (kind < 17) return make_reduce(m, x, axis);
  if (kind < 21) return x->shape.rank < 6 ? make_windowed(m, x) : NULL;
  switch (kind) {
  case 21:
  case 22: return make_matmul(m, x);
  case 23: return make_pad(m, x, axis);
  case 24: return op_gather(m->g, x, make_indices(m, x, axis), axis);
  case 25: return make_scatter(m, x, axis);
  case 26: return tame(m, op_scan(m->g, x, (ScanAttributes){REDUCE_SUM, axis, pick(m, 2), pick(m, 2)}));
  case 27: return tame(m, op_cast(m->g, op_sort(m->g, x, axis, pick(m, 2)), DTYPE_F32));
  case 28: return make_compact(m, x);
  case 29: return make_suppress(m, x);
  case 30: return make_if(m, x, axis);
  default: return x->shape.rank < 6 ? make_loop(m, x, axis) : NULL;
  }
}

static void make_graph(Maker *m) {
  Signature *signature = &m->module->signature;
  for (int i = 0; i < 2; ++i)
    m->symbols[i] = size_of_atom(symbol_create(m->module->sizes, i ? "b" : "a", !i, i ? 9 : 40, false));
  ShapeRange *ranges = arena_new(m->arena, ShapeRange, 2);
  vec_push(m->arena, &signature->profiles, ranges);
  const Shape shapes[] = {SHAPE(m->symbols[0], m->symbols[1]), pick_shape(m)};
  for (int i = 0; i < 2; ++i) {
    vec_push(m->arena, &m->values, op_input(m->g, DTYPE_F32, &shapes[i]));
    vec_push(m->arena, &signature->inputs, (Port){.name = "x", .type = DTYPE_F32, .shape = shapes[i]});
    ranges[i].rank = shapes[i].rank;
    for (int axis = 0; axis < shapes[i].rank; ++axis) {
      ranges[i].min[axis] = size_lower_bound(shapes[i].dims[axis]);
      ranges[i].opt[axis] = ranges[i].max[axis] = size_upper_bound(shapes[i].dims[axis]);
    }
  }
  for (int steps = 4 + pick(m, 10); steps; --steps) {
    Value *value = make_value(m);
    if (!value) continue;
    if (m->halves && value->node->op > OP_CONSTANT && pick(m, 4)) value->storage = DTYPE_F16;
    vec_push(m->arena, &m->values, value);
  }
  Value *outputs[MOST_PORTS];
  vec_each (value, &m->values) {
    if ((*value)->uses && pick(m, 8)) continue;
    outputs[signature->outputs.count] = *value;
    vec_push(m->arena, &signature->outputs, (Port){.name = "y", .type = DTYPE_F32, .shape = (*value)->shape});
  }
  op_output(m->g, outputs, signature->outputs.count);
}

static void check_run(Maker *m, const Plan *plan, Executor *executor, CudaStream stream, bool largest) {
  const Signature *signature = &plan->signature;
  Bindings *bindings = bindings_create(m->arena);
  for (int i = 0; i < 2; ++i) {
    const Symbol *symbol = size_as_symbol(m->symbols[i]);
    bindings_set(bindings, symbol, largest ? symbol->max : symbol->min + pick(m, (int)symbol->max / 2));
  }
  HostTensor inputs[2], outputs[MOST_PORTS];
  for (int i = 0; i < 2; ++i) {
    const Shape *shape = &signature->inputs.items[i].shape;
    inputs[i] = (HostTensor){.type = DTYPE_F32, .rank = shape->rank};
    for (int axis = 0; axis < shape->rank; ++axis) inputs[i].dims[axis] = size_eval(shape->dims[axis], bindings);
    inputs[i].data = random_elements(m, DTYPE_F32, host_tensor_count(&inputs[i]));
    const DeviceAddress address = device_alloc(m->arena, host_tensor_bytes(&inputs[i]));
    device_upload(address, inputs[i].data, host_tensor_bytes(&inputs[i]), stream);
    executor_set_input(executor, i, address);
  }
  evaluator_run(evaluator_create(m->arena, m->module), bindings, inputs, outputs, NULL);
  DeviceAddress addresses[MOST_PORTS];
  for (int i = 0; i < signature->outputs.count; ++i) {
    addresses[i] = device_alloc(m->arena, host_tensor_bytes(&outputs[i]));
    executor_set_output(executor, i, addresses[i]);
  }
  signature_bind(signature, 0, inputs, executor_bindings(executor));
  executor_enqueue(executor, stream, LAUNCH_DIRECTLY);
  for (int i = 0; i < signature->outputs.count; ++i) {
    const int64_t count = host_tensor_count(&outputs[i]);
    ensure(size_eval(shape_count(&signature->outputs.items[i].shape), executor_bindings(executor)) == count);
    float *actual = arena_new(m->arena, float, count + 1);
    device_download(actual, addresses[i], host_tensor_bytes(&outputs[i]), stream);
    device_wait(stream);
    const float *expected = outputs[i].data;
    for (int64_t j = 0; j < count; ++j)
      if (actual[j] != expected[j])
        fail(FERRULE_INTERNAL_ERROR, "element %" PRId64 " of output %d is %g, not %g", j, i, actual[j], expected[j]);
  }
}

static void check_seed(void *maker) {
  Maker *m = maker;
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  m->halves = pick(m, 2);
  make_graph(m);
  CudaOutcome outcome;
  const CudaOptions options = {
      .arch = 90, .use_gpu = true, .tier = m->halves ? TIER_HOPPER : TIER_GENERIC, .strict = true};
  const Plan *plan = cuda_compile(m->module, &options, &outcome);
  Executor *executor = executor_create(m->arena, program_load(m->arena, plan));
  CudaStream stream = device_stream(m->arena);
  for (int run = 0; run < 3; ++run) check_run(m, plan, executor, stream, run == 1);
  device_leave(&scope);
}

static void random_graphs_agree_with_the_evaluator(Arena *unused) {
  (void)unused;
  int failures = 0;
  for (uint64_t seed = first_seed; seed < first_seed + seed_count; ++seed) {
    Arena *arena = arena_open();
    Maker m = {.arena = arena, .module = module_create(arena), .state = seed};
    m.g = m.module->graph;
    Error error;
    if (!attempt(check_seed, &m, &error)) {
      Text text = {.arena = arena};
      if (seed_count == 1) module_print(&text, m.module);
      fprintf(stderr, "%sseed %" PRIu64 ": %s\n", text_string(&text), seed, error.message);
      ++failures;
    }
    arena_close(arena);
  }
  assert_int_equal(failures, 0);
}

int main(int argc, char **argv) {
  if (argc == 3) {
    first_seed = strtoull(argv[1], NULL, 10);
    seed_count = strtoull(argv[2], NULL, 10);
  }
  const struct CMUnitTest tests[] = {UNIT_TEST(random_graphs_agree_with_the_evaluator)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
