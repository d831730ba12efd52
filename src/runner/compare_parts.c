// A detector joins boxes of hundreds of pixels and scores below 1 in one output. Judged as a whole, its scores could be
// anything, so each element is traced back through views and casts to the operand of the concatenation it came from.
#include <string.h>

#include "runner/compare.h"

enum { MOST_DEPTH = 8, MOST_ELEMENTS = 1 << 28 };

typedef struct Tracer {
  Arena *arena;
  Bindings *bindings;
  int parts; // numbered so far; past 255 they share numbers
} Tracer;

static bool evaluate(const Tracer *tracer, const Size *sizes, int count, int64_t *values) {
  for (int i = 0; i < count; ++i)
    if (!size_try_eval(sizes[i], tracer->bindings, &values[i])) return false;
  return true;
}

// The elements from `first_axis` on, or -1 if they are unknown or too many.
static int64_t count_from(const Tracer *tracer, const Value *value, int first_axis) {
  int64_t dims[MAX_RANK], count = 1;
  if (!evaluate(tracer, value->shape.dims, value->shape.rank, dims)) return -1;
  for (int axis = first_axis; axis < value->shape.rank; ++axis) count = checked_mul(count, dims[axis]);
  return count <= MOST_ELEMENTS ? count : -1;
}

static uint8_t *trace(Tracer *tracer, const Value *value, int depth);

static uint8_t *trace_concat(Tracer *tracer, const Node *node, int64_t count, int depth) {
  const int64_t row = count_from(tracer, node->outputs[0], node->as.axis);
  uint8_t *parts = arena_new(tracer->arena, uint8_t, count);
  for (int64_t i = 0, start = 0; i < node->input_count; ++i) {
    const int64_t width = count_from(tracer, node->inputs[i], node->as.axis);
    if (width < 0) return NULL;
    const uint8_t *inner = trace(tracer, node->inputs[i], depth + 1);
    const int number = inner ? 0 : tracer->parts++ & UINT8_MAX;
    for (int64_t r = 0; r < count / row; ++r) {
      if (inner)
        memcpy(parts + r * row + start, inner + r * width, (size_t)width);
      else
        memset(parts + r * row + start, number, (size_t)width);
    }
    start += width;
  }
  return parts;
}

static uint8_t *trace_view(Tracer *tracer, const Node *node, int64_t count, int depth) {
  const Shape *shape = &node->outputs[0]->shape;
  int64_t dims[MAX_RANK], strides[MAX_RANK], index[MAX_RANK] = {0}, at;
  if (!evaluate(tracer, shape->dims, shape->rank, dims) || !evaluate(tracer, &node->as.view.offset, 1, &at) ||
      !evaluate(tracer, node->as.view.strides, shape->rank, strides))
    return NULL;
  const uint8_t *inner = trace(tracer, node->inputs[0], depth + 1);
  if (!inner) return NULL;
  uint8_t *parts = arena_new(tracer->arena, uint8_t, count);
  for (int64_t i = 0; i < count; ++i) {
    parts[i] = inner[at];
    for (int axis = shape->rank - 1; axis >= 0; --axis) {
      at += strides[axis];
      if (++index[axis] < dims[axis]) break;
      at -= strides[axis] * dims[axis];
      index[axis] = 0;
    }
  }
  return parts;
}

static uint8_t *trace(Tracer *tracer, const Value *value, int depth) {
  const Node *node = value->node;
  const int64_t count = count_from(tracer, value, 0);
  if (depth > MOST_DEPTH || count <= 0 || tracer->parts > UINT8_MAX) return NULL;
  if (node->op == OP_CONCAT) return trace_concat(tracer, node, count, depth);
  if (node->op == OP_VIEW) return trace_view(tracer, node, count, depth);
  return node_is_map(node, SCALAR_CAST) ? trace(tracer, node->inputs[0], depth + 1) : NULL;
}

const uint8_t *concat_parts(Arena *arena, const Value *value, Bindings *bindings) {
  Tracer tracer = {.arena = arena, .bindings = bindings};
  return dtype_is_float(value->type) ? trace(&tracer, value, 0) : NULL;
}
