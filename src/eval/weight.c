// A request names elements of a value by a strided walk through its row-major order, and says where each one goes. Maps
// hand the walk on to their operands. A view or a concatenation must first know each element's coordinates, which are
// linear in the walk's indices only if none of them carries into another axis, so there the request is split until that
// holds.
#include "eval/weight.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "eval/kernels/kernels.h"

typedef struct Request {
  WeightField field;
  int64_t offset, strides[TENSOR_RANK]; // none is negative, and `to` has their extents
  Tensor to;
} Request;

static void fill(Memory *memory, Value *value, Request request);

// ---- Requests ----

static void swap_axes(Request *r, int a, int b) {
  const int64_t stride = r->strides[a];
  r->strides[a] = r->strides[b];
  r->strides[b] = stride;
  r->to = tensor_swap_axes(r->to, a, b);
}

// Drops the axes of extent 1, and turns those that go backwards round.
static void tidy(Request *r) {
  int rank = 0;
  for (int axis = 0; axis < r->to.rank; ++axis) {
    const int64_t last = r->to.dims[axis] - 1;
    if (!last) continue;
    if (r->strides[axis] < 0) {
      r->offset += last * r->strides[axis];
      r->to.data = tensor_at(&r->to, last * r->to.strides[axis]);
      r->strides[axis] = -r->strides[axis];
      r->to.strides[axis] = -r->to.strides[axis];
    }
    swap_axes(r, rank++, axis);
  }
  r->to.rank = rank;
}

// Orders the axes by falling stride, of the walk or of the destination. Loops want a long last axis even more.
static void sort_axes(Request *r, bool by_destination) {
  enum { SHORT = 8 };
  const int64_t *keys = by_destination ? r->to.strides : r->strides;
  const int last = r->to.rank - 1;
  for (int i = 1; i <= last; ++i)
    for (int j = i; j && llabs(keys[j - 1]) < llabs(keys[j]); --j) swap_axes(r, j - 1, j);
  if (last > 0 && r->to.dims[last] < SHORT && r->to.dims[last - 1] > r->to.dims[last]) swap_axes(r, last - 1, last);
}

static void fill_in_two(Memory *memory, Value *value, Request r, int axis, int64_t first_count) {
  Request rest = r;
  rest.offset += first_count * r.strides[axis];
  rest.to = tensor_slice(r.to, axis, first_count, r.to.dims[axis] - first_count);
  r.to = tensor_slice(r.to, axis, 0, first_count);
  fill(memory, value, r);
  fill(memory, value, rest);
}

// `from` has the request's extents.
static void deliver(Request r, const Tensor *from) {
  memcpy(r.strides, from->strides, sizeof r.strides);
  sort_axes(&r, true);
  Tensor ordered = *from;
  memcpy(ordered.dims, r.to.dims, sizeof ordered.dims);
  memcpy(ordered.strides, r.strides, sizeof ordered.strides);
  tensor_assign(&r.to, &ordered);
}

// ---- Coordinates ----

// Along one axis of a value: the coordinate of a request's first element, how each of its axes moves that, and the
// largest that this gives.
typedef struct Coordinate {
  int64_t first, moves[TENSOR_RANK], last;
  int farthest; // the request's axis that moves it most
} Coordinate;

static Coordinate coordinate_of(const Request *r, const Shape *shape, int axis) {
  const int64_t unit = shape_product(shape, axis + 1, shape->rank).constant, extent = shape->dims[axis].constant;
  Coordinate c = {.first = r->offset / unit % extent};
  c.last = c.first;
  for (int i = 0; i < r->to.rank; ++i) {
    c.moves[i] = r->strides[i] / unit % extent;
    c.last += c.moves[i] * (r->to.dims[i] - 1);
    if (c.moves[i] * (r->to.dims[i] - 1) > c.moves[c.farthest] * (r->to.dims[c.farthest] - 1)) c.farthest = i;
  }
  return c;
}

// Cuts the request where the coordinate first reaches `end`, or else in the middle.
static void fill_up_to(Memory *memory, Value *value, const Request *r, const Coordinate *c, int64_t end) {
  const int64_t count = r->to.dims[c->farthest], before = ceil_div(end - c->first, c->moves[c->farthest]);
  fill_in_two(memory, value, *r, c->farthest, before < count ? before : count / 2);
}

// Returns false if no coordinate carries. Otherwise it fills the request: an axis that wraps round a whole number of
// times becomes two, and any other is cut.
static bool fill_if_it_carries(Memory *memory, Value *value, Request r) {
  for (int axis = value->shape.rank - 1; axis >= 0; --axis) {
    const int64_t extent = value->shape.dims[axis].constant;
    const Coordinate c = coordinate_of(&r, &value->shape, axis);
    if (c.last < extent) continue;
    const int i = c.farthest;
    const int64_t period = extent / c.moves[i], count = r.to.dims[i];
    if (extent % c.moves[i] || c.first >= c.moves[i] || count <= period || r.to.rank == TENSOR_RANK) {
      fill_up_to(memory, value, &r, &c, extent);
    } else if (count % period) {
      fill_in_two(memory, value, r, i, count - count % period);
    } else {
      memmove(r.strides + i + 1, r.strides + i, (size_t)(r.to.rank - i) * sizeof *r.strides);
      r.strides[i] *= period;
      r.to = tensor_split_axis(r.to, i, count / period);
      fill(memory, value, r);
    }
    return true;
  }
  return false;
}

// The same elements, for a value that `walk` lays the coordinates out in.
static Request mapped(const Request *r, const Shape *shape, const Strided *walk) {
  Request inner = {.field = r->field, .offset = walk->offset.constant, .to = r->to};
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Coordinate c = coordinate_of(r, shape, axis);
    inner.offset += c.first * walk->strides[axis].constant;
    for (int i = 0; i < r->to.rank; ++i) inner.strides[i] += c.moves[i] * walk->strides[axis].constant;
  }
  return inner;
}

// ---- Nodes ----

static void fill_view(Memory *memory, Value *view, Request r) {
  const Strided *walk = &view->node->as.view;
  if (strided_is_dense(walk, &view->shape))
    r.offset += walk->offset.constant;
  else if (fill_if_it_carries(memory, view, r))
    return;
  else
    r = mapped(&r, &view->shape, walk);
  fill(memory, view->node->inputs[0], r);
}

static void fill_concat(Memory *memory, Value *whole, const Request *r) {
  if (fill_if_it_carries(memory, whole, *r)) return;
  const int axis = whole->node->as.axis;
  const Coordinate c = coordinate_of(r, &whole->shape, axis);
  Value *const *part = whole->node->inputs;
  int64_t start = 0;
  while (start + (*part)->shape.dims[axis].constant <= c.first) start += (*part++)->shape.dims[axis].constant;
  const int64_t end = start + (*part)->shape.dims[axis].constant;
  if (c.last >= end) {
    fill_up_to(memory, whole, r, &c, end);
    return;
  }
  Strided walk = strided_dense(&(*part)->shape);
  walk.offset = size_of(-start * walk.strides[axis].constant);
  fill(memory, *part, mapped(r, &whole->shape, &walk));
}

// The walk through a dense tensor.
static Tensor walked(DType type, const void *data, const Request *r) {
  Tensor x = tensor_shaped(type, r->to.rank, r->to.dims);
  memcpy(x.strides, r->strides, sizeof x.strides);
  x.data = (char *)data + r->offset * dtype_bytes(type);
  return x;
}

static Tensor operand(Memory *memory, Value *value, Request r, WeightField field, DType type) {
  if (value_is(value, OP_CONSTANT) && field == WEIGHT_VALUES && type == value->type)
    return walked(type, value->node->as.constant.data, &r);
  const void *element = field == WEIGHT_VALUES ? value_uniform_element(value) : NULL;
  if (element && type == value->type) return walked(type, element, &(Request){.to = r.to});
  r.field = field;
  r.to = tensor_new(memory, type, &r.to);
  fill(memory, value, r);
  return r.to;
}

static void compute_positions(const Request *r, const Tensor *y) {
  Tensor walk = *y;
  memcpy(walk.strides, r->strides, sizeof walk.strides);
  for (int64_t i = 0; i < tensor_count(y); ++i)
    ((int64_t *)y->data)[i] = r->offset + tensor_offset(&walk, 0, walk.rank, i);
}

static void look_up(Memory *memory, const Node *gather, const Request *r, const Tensor *y) {
  Strided walk;
  Value *table = gather->inputs[0];
  const void *data = value_constant_data(table, &walk);
  const int64_t count = tensor_count(y);
  Request entries = {.offset = walk.offset.constant, .strides = {walk.strides[gather->as.axis].constant}};
  entries.to = tensor_shaped(table->type, 1, &table->shape.dims[gather->as.axis].constant);
  const Tensor line = walked(table->type, data, &entries);
  const Tensor given = operand(memory, gather->inputs[1], *r, WEIGHT_VALUES, gather->inputs[1]->type);
  Tensor indices = tensor_shaped(given.type, 1, &count), flat = tensor_shaped(y->type, 1, &count);
  indices.data = tensor_dense(memory, &given).data;
  flat.data = y->data;
  kernel_gather(&line, &indices, 0, &flat);
}

static void unpack_nibbles(const uint8_t *bytes, const Request *r, const Tensor *y) {
  Tensor walk = *y;
  memcpy(walk.strides, r->strides, sizeof walk.strides);
  const int outer = y->rank ? y->rank - 1 : 0;
  const int64_t count = y->rank ? y->dims[outer] : 1, step = y->rank ? r->strides[outer] : 0;
  for (int64_t line = 0, lines = tensor_extent(y, 0, outer); line < lines; ++line) {
    const int64_t first = r->offset + tensor_offset(&walk, 0, outer, line);
    const int64_t pairs = step == 1 && first % 2 == 0 ? count / 2 : 0;
    const uint8_t *from = bytes + first / 2;
    uint8_t *to = (uint8_t *)y->data + line * count;
#pragma omp simd
    for (int64_t i = 0; i < pairs; ++i) {
      to[2 * i] = from[i] & 15;
      to[2 * i + 1] = from[i] >> 4;
    }
    for (int64_t i = 2 * pairs, at = first + i * step; i < count; ++i, at += step)
      to[i] = bytes[at / 2] >> at % 2 * 4 & 15;
  }
}

// `y` is dense, and has the request's extents and the value's type.
static void compute(Memory *memory, Value *value, const Request *r, const Tensor *y) {
  const Node *node = value->node;
  if (node->op == OP_IOTA || node->op == OP_GATHER) {
    node->op == OP_IOTA ? compute_positions(r, y) : look_up(memory, node, r, y);
    return;
  }
  const uint8_t *packed = nibbles_source(value);
  if (packed) {
    unpack_nibbles(packed, r, y);
    return;
  }
  Tensor inputs[3];
  const Tensor *operands[3] = {0};
  for (int i = 0; i < node->input_count; ++i) {
    inputs[i] = operand(memory, node->inputs[i], *r, WEIGHT_VALUES, node->inputs[i]->type);
    operands[i] = &inputs[i];
  }
  if (node->op == OP_DEQUANTIZE) {
    kernel_dequantize(memory, node, inputs, y);
    return;
  }
  Chain chain;
  chain_begin(&chain, y->type);
  chain_add(&chain, node->as.scalar, y->type, operands);
  chain_end(&chain, y);
  chain_run(&chain);
}

// Computes each distinct element once, in the order in which the operands lie.
static void fill_computed(Memory *memory, Value *value, Request r) {
  sort_axes(&r, false);
  Request distinct = r;
  for (int axis = 0; axis < r.to.rank; ++axis)
    if (!r.strides[axis]) distinct.to.dims[axis] = 1;
  if (r.to.type == value->type && tensor_is_dense(&r.to) && tensor_count(&distinct.to) == tensor_count(&r.to)) {
    compute(memory, value, &r, &r.to);
    return;
  }
  const Tensor y = tensor_new(memory, value->type, &distinct.to), spread = tensor_spread(y, &r.to);
  compute(memory, value, &distinct, &y);
  deliver(r, &spread);
}

static void fill_field(Memory *memory, Value *value, Request r) {
  const FieldSource from = weight_field_source(value, r.field);
  if (from.coded && from.plain) {
    const Tensor earlier = operand(memory, from.coded, r, r.field, DTYPE_F32);
    const Tensor factor = operand(memory, from.plain, r, WEIGHT_VALUES, DTYPE_F32);
    Chain chain;
    chain_begin(&chain, DTYPE_F32);
    chain_binary(&chain, SCALAR_MUL, &earlier, &factor);
    chain_unary(&chain, SCALAR_CAST, r.to.type, NULL);
    chain_end(&chain, &r.to);
    chain_run(&chain);
  } else if (from.coded || from.plain) {
    if (from.plain) r.field = WEIGHT_VALUES;
    fill(memory, from.plain ? from.plain : from.coded, r);
  } else {
    const Tensor neutral = tensor_uniform(memory, DTYPE_F32, r.field == WEIGHT_SCALES, &r.to);
    deliver(r, &neutral);
  }
}

// Casting its operand straight to another type gives the same.
static bool only_widens(const Node *node) {
  return node_is_map(node, SCALAR_CAST) && node->outputs[0]->type == DTYPE_F32 &&
         dtype_bytes(node->inputs[0]->type) <= 2;
}

static void fill(Memory *memory, Value *value, Request r) {
  const Node *node = value->node;
  const int mark = memory_mark(memory);
  tidy(&r);
  if (node->op == OP_VIEW) {
    fill_view(memory, value, r);
  } else if (node->op == OP_CONCAT) {
    fill_concat(memory, value, &r);
  } else if (r.field != WEIGHT_VALUES) {
    fill_field(memory, value, r);
  } else if (node->op == OP_CONSTANT) {
    const Tensor elements = walked(value->type, node->as.constant.data, &r);
    deliver(r, &elements);
  } else if (only_widens(node) && dtype_is_float(r.to.type)) {
    fill(memory, node->inputs[0], r);
  } else {
    fill_computed(memory, value, r);
  }
  memory_release_to(memory, mark);
}

void weight_read(Memory *memory, Value *weight, WeightField field, const WeightPart *part, const Tensor *to) {
  if (!tensor_count(to)) return;
  Strided walk;
  Value *source = value_view_source(weight, &walk);
  Request r = {.field = field, .offset = walk.offset.constant, .to = *to};
  for (int axis = 0; axis < to->rank; ++axis) {
    r.offset += part->start[axis] * walk.strides[axis].constant;
    r.strides[axis] = max_i64(part->step[axis], 1) * walk.strides[axis].constant;
  }
  fill(memory, source, r);
}

// ---- Whole weights ----

// Bands along one axis, each small enough to stay in a core's cache.
typedef struct Bands {
  Value *weight;
  Tensor whole;
  int axis;
  int64_t each, count;
  float *largest; // of each band, where magnitudes are wanted
} Bands;

static Bands cut_into_bands(Value *weight, const Tensor *whole) {
  enum { BAND_ELEMENTS = 1 << 18, NARROWEST = 32 };
  Bands b = {.weight = weight, .whole = *whole, .each = 1, .count = tensor_count(whole) > 0};
  if (!whole->rank || !b.count) return b;
  while (b.axis < whole->rank - 1 && whole->dims[b.axis] < NARROWEST) ++b.axis;
  for (int axis = 0; whole->dims[b.axis] < NARROWEST && axis < whole->rank; ++axis)
    if (whole->dims[axis] > whole->dims[b.axis]) b.axis = axis;
  b.each = max_i64(BAND_ELEMENTS / (tensor_count(whole) / whole->dims[b.axis]), NARROWEST);
  b.count = ceil_div(whole->dims[b.axis], b.each);
  return b;
}

static float largest_finite(const Tensor *x) {
  const float *values = (const float *)x->data;
  const int64_t count = tensor_count(x);
  float largest = 0;
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i) {
    const float magnitude = fabsf(values[i]) < INFINITY ? fabsf(values[i]) : 0;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

static void read_bands(void *argument, int64_t first, int64_t end) {
  const Bands *b = argument;
  Arena *arena = arena_open();
  Memory *memory = memory_create(arena);
  for (int64_t band = first; band < end; ++band) {
    WeightPart part = {0};
    part.start[b->axis] = band * b->each;
    Tensor to = b->whole;
    if (to.rank) to.dims[b->axis] = min_i64(b->each, to.dims[b->axis] - band * b->each);
    if (b->largest)
      to = tensor_new(memory, DTYPE_F32, &to);
    else
      to.data = tensor_at(&to, band * b->each * to.strides[b->axis]);
    weight_read(memory, b->weight, WEIGHT_VALUES, &part, &to);
    if (b->largest) b->largest[band] = largest_finite(&to);
    memory_release_to(memory, 0);
  }
  arena_close(arena);
}

void weight_read_whole(Value *weight, const Tensor *to) {
  Bands b = cut_into_bands(weight, to);
  share_out(b.count, INT32_MAX, read_bands, &b);
}

double weight_magnitude(Value *weight) {
  Value *source = beneath_views(weight);
  double largest = 0;
  if (value_is(source, OP_CONCAT)) {
    for (int i = 0; i < source->node->input_count; ++i)
      largest = fmax(largest, weight_magnitude(source->node->inputs[i]));
    return largest;
  }
  int64_t dims[MAX_RANK];
  for (int axis = 0; axis < source->shape.rank; ++axis) dims[axis] = source->shape.dims[axis].constant;
  const Tensor whole = tensor_shaped(DTYPE_F32, source->shape.rank, dims);
  Bands b = cut_into_bands(source, &whole);
  Arena *arena = arena_open();
  b.largest = arena_new(arena, float, b.count);
  share_out(b.count, INT32_MAX, read_bands, &b);
  for (int64_t band = 0; band < b.count; ++band) largest = fmax(largest, b.largest[band]);
  arena_close(arena);
  return largest;
}

void weight_release_pages(Value *weight) {
  const Node *node = weight->node;
  if (node->op == OP_CONSTANT)
    file_release_pages(
        (Bytes){node->as.constant.data, (size_t)(shape_count(&weight->shape).constant * dtype_bytes(weight->type))});
  for (int i = 0; i < node->input_count; ++i) weight_release_pages(node->inputs[i]);
}
