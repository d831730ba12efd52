// Seeded graphs of the things that the passes look for, put together at random.
#include <stdlib.h>

#include "rewriting.h"

enum { MOST_VALUES = 64, MOST_ELEMENTS = 20000 };

typedef struct Grower {
  Graph *g;
  uint64_t state;
  Value *values[MOST_VALUES];
  int count;
} Grower;

static int below(Grower *r, int64_t limit) { return (int)(random_next(&r->state) % (uint64_t)limit); }

// Mostly the newest, so that chains form.
static Value *pick(Grower *r) { return r->values[below(r, 4) ? r->count - 1 : below(r, r->count)]; }

// Something that broadcasts to x.
static Value *partner(Grower *r, Value *x) {
  for (int i = 0; i < r->count; ++i)
    if (shape_same(&r->values[i]->shape, &x->shape) && !below(r, 4)) return r->values[i];
  Shape shape = x->shape;
  const int kept = below(r, shape.rank + 2);
  for (int axis = 0; axis < shape.rank; ++axis)
    if (axis != kept && (kept <= shape.rank || below(r, 2))) shape.dims[axis] = size_of(1);
  return shape_is_constant(&shape) && below(r, 4) ? weights_of(r->g, shape) : input_of(r->g, DTYPE_F32, shape);
}

static Value *regroup(Grower *r, Value *x, int axis) {
  const bool splits = x->shape.rank < 5 && size_divides(x->shape.dims[axis], size_of(2), NULL);
  if (!splits && (axis + 1 == x->shape.rank || x->shape.rank == 2)) return x;
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; ++i) {
    const Size extent = x->shape.dims[i];
    if (i == axis && splits) shape_append(&shape, size_of(2));
    shape_append(&shape, i != axis ? extent
                         : splits  ? size_div(extent, size_of(2))
                                   : size_mul(extent, x->shape.dims[++i]));
  }
  return reshaped(r->g, x, shape);
}

static Value *slice(Grower *r, Value *x, int axis) {
  const Size extent = x->shape.dims[axis];
  if (!size_is_constant(extent) || below(r, 3) == 0)
    return op_slice(r->g, x, axis, size_plus(extent, -1), extent, size_of(-1));
  const int start = below(r, extent.constant), step = 1 + below(r, 2);
  return op_slice(r->g, x, axis, size_of(start), size_of(1 + below(r, ceil_div(extent.constant - start, step))),
                  size_of(step));
}

static Value *take(Grower *r, Value *x, int axis) {
  Value *positions = op_iota(r->g, below(r, 2) ? x->shape.dims[axis] : size_of(2));
  positions = op_binary_number(r->g, SCALAR_MUL, positions, below(r, 4) - 1);
  return op_take(r->g, x, op_binary_number(r->g, SCALAR_ADD, positions, below(r, 3) - 1), axis);
}

static Value *attend(Grower *r, Value *x) {
  Graph *g = r->g;
  const int last = x->shape.rank - 1;
  const Size length = x->shape.dims[last - 1];
  Value *scores = op_matmul(g, x, op_swap_axes(g, op_binary_number(g, SCALAR_MUL, x, 0.1), last - 1, last));
  for (int steps = below(r, 4); steps > 0; --steps) {
    Value *queries = op_binary_number(g, SCALAR_ADD, op_iota_along(g, length, 0, 2), below(r, 2));
    Value *fill = op_number(g, DTYPE_F32, below(r, 2) ? -INFINITY : -1e30);
    switch (below(r, 4)) {
    case 0: scores = op_add(g, partner(r, scores), scores); break;
    case 1: scores = op_binary_number(g, SCALAR_DIV, scores, 3); break;
    case 2: scores = op_select(g, op_binary(g, SCALAR_LE, op_iota(g, length), queries), scores, fill); break;
    default: scores = op_select(g, op_binary(g, SCALAR_LT, queries, op_iota(g, length)), fill, scores); break;
    }
  }
  return op_matmul(g, op_softmax(g, scores, last), x);
}

static Value *grow(Grower *r, Value *x) {
  static const ScalarOp arithmetic[] = {SCALAR_ADD, SCALAR_SUB, SCALAR_MUL, SCALAR_MAX};
  Graph *g = r->g;
  const int axis = below(r, x->shape.rank), last = x->shape.rank - 1;
  Value *other = partner(r, x);
  switch (below(r, 14)) {
  case 0: return op_swap_axes(g, x, axis, below(r, x->shape.rank));
  case 1: return regroup(r, x, axis);
  case 2: return slice(r, x, axis);
  case 3: return take(r, x, axis);
  case 4: return op_concat(g, (Value *[]){op_broadcast(g, other, &x->shape), x}, 2, axis);
  case 5: return op_broadcast(g, op_reduce(g, x, REDUCE_MAX, 1u << axis), &x->shape);
  case 6: return attend(r, op_unary(g, SCALAR_TANH, x));
  case 7: return op_unary(g, SCALAR_TANH, x);
  case 8:
  case 9:
    return size_is_constant(x->shape.dims[last])
               ? op_matmul(g, x, weights_of(g, SHAPE(x->shape.dims[last], size_of(8))))
               : x;
  case 10: return op_binary(g, arithmetic[below(r, 4)], other, x);
  default: return op_binary(g, arithmetic[below(r, 4)], x, other);
  }
}

static Value *random_graph(Graph *g, int seed) {
  Grower r = {g, (uint64_t)seed, {0}, 0};
  Shape shape = {0};
  const int rank = 2 + below(&r, 3), varying = below(&r, 2 * (int64_t)rank);
  for (int axis = 0; axis < rank; ++axis)
    shape_append(&shape, axis == varying ? varying_size(g) : size_of(1 + below(&r, 6)));
  r.values[r.count++] = input_of(g, DTYPE_F32, shape);
  for (int steps = 3 + below(&r, 14); steps > 0; --steps) {
    Value *next = grow(&r, pick(&r));
    if (size_upper_bound(shape_count(&next->shape)) <= MOST_ELEMENTS) r.values[r.count++] = next;
  }
  Value *ends[] = {r.values[r.count - 1], r.values[below(&r, r.count)], r.values[0]};
  for (int i = 0; i < COUNT_OF(ends); ++i) ends[i] = reshaped(g, ends[i], SHAPE(shape_count(&ends[i]->shape)));
  return op_concat(g, ends, COUNT_OF(ends), 0);
}

// FERRULE_TEST_GRAPHS asks for a longer run.
static void random_graphs_keep_their_meaning(Arena *unused) {
  (void)unused;
  const char *asked = getenv("FERRULE_TEST_GRAPHS");
  const long count = asked ? strtol(asked, NULL, 10) : 150;
  for (int seed = 0; seed < count; ++seed) {
    Arena *arena = arena_open();
    rewritten(arena, random_graph, seed, GPU(PRECISION_FP16), 1e-4);
    arena_close(arena);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(random_graphs_keep_their_meaning)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
