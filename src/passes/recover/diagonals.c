// Within attention masks, computes what depends on the key's distance from the query once for each distance. A table of
// relative positions then has queries + keys - 1 entries, and the mask is a view of it that steps back by one each row.
#include <string.h>

#include "ir/sizes/ramp.h"
#include "passes/recover/mask_terms.h"

enum { FEWEST_ROWS = 16 };

// A query axis and a key axis, such that the value is unchanged by a step along both at once.
typedef struct Diagonal {
  int rows, columns;
} Diagonal;

static bool is_long(const Shape *shape, Diagonal d) {
  const Size rows = shape->dims[d.rows], columns = shape->dims[d.columns];
  return size_lower_bound(rows) > 0 && size_lower_bound(columns) > 0 && size_upper_bound(rows) >= FEWEST_ROWS &&
         size_upper_bound(columns) >= FEWEST_ROWS;
}

static bool follows(const Strided *walk, Diagonal d) {
  return size_is(size_add(walk->strides[d.rows], walk->strides[d.columns]), 0);
}

// A walk that follows the diagonals, as one over the other axes and then the distances, from the last row's first.
static void along_distances(const Shape *shape, const Strided *walk, Diagonal d, Shape *line_shape, Strided *line) {
  const Size last_row = size_plus(shape->dims[d.rows], -1);
  *line_shape = (Shape){0};
  *line = (Strided){.offset = size_add(walk->offset, size_mul(last_row, walk->strides[d.rows]))};
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (axis == d.rows || axis == d.columns) continue;
    line->strides[line_shape->rank] = walk->strides[axis];
    shape_append(line_shape, shape->dims[axis]);
  }
  line->strides[line_shape->rank] = walk->strides[d.columns];
  shape_append(line_shape, size_add(last_row, shape->dims[d.columns]));
}

// The inverse of the function above.
static Value *spread(Graph *g, Value *line, const Shape *shape, Diagonal d) {
  const Strided dense = strided_dense(&line->shape);
  Strided walk = {.offset = size_plus(shape->dims[d.rows], -1)};
  for (int axis = 0, next = 0; axis < shape->rank; ++axis)
    walk.strides[axis] = axis == d.rows ? size_of(-1) : axis == d.columns ? size_of(1) : dense.strides[next++];
  return op_view(g, line, shape, &walk);
}

// ---- The kinds of node. Each returns the value along its distances, or NULL ----

static Value *constant_line(Graph *g, const Value *value, Diagonal d) {
  const Strided dense = strided_dense(&value->shape);
  const int64_t count = shape_count(&value->shape).constant, bytes = dtype_bytes(value->type);
  const int64_t down = dense.strides[d.rows].constant, right = dense.strides[d.columns].constant;
  const int64_t rows = value->shape.dims[d.rows].constant, columns = value->shape.dims[d.columns].constant;
  const char *data = value->node->as.constant.data;
  for (int64_t i = 0; i < count; ++i)
    if (i / down % rows && i / right % columns &&
        memcmp(data + i * bytes, data + (i - down - right) * bytes, (size_t)bytes) != 0)
      return NULL;
  Shape shape;
  Strided walk;
  along_distances(&value->shape, &dense, d, &shape, &walk);
  const int64_t length = rows + columns - 1, elements = shape_count(&shape).constant;
  char *line = arena_alloc(g->module->arena, (size_t)elements, (size_t)bytes);
  for (int64_t i = 0; i < elements; ++i) {
    const int64_t distance = i % length - (rows - 1);
    int64_t from = distance < 0 ? -distance * down : distance * right;
    for (int64_t axis = shape.rank - 2, rest = i / length; axis >= 0; rest /= shape.dims[axis--].constant)
      from += rest % shape.dims[axis].constant * walk.strides[axis].constant;
    memcpy(line + i * bytes, data + from * bytes, (size_t)bytes);
  }
  return op_constant(g, value->type, &shape, line);
}

static Value *ramp_line(Graph *g, Value *value, Diagonal d) {
  Strided ramp, line;
  Shape shape;
  if (!value_as_ramp(value, &ramp) || !follows(&ramp, d) || size_is(ramp.strides[d.rows], 0)) return NULL;
  along_distances(&value->shape, &ramp, d, &shape, &line);
  Value *sum = op_size(g, line.offset);
  for (int axis = 0; axis < shape.rank; ++axis)
    if (!size_is(line.strides[axis], 0))
      sum = op_add(g, sum,
                   op_mul(g, op_iota_along(g, shape.dims[axis], axis, shape.rank), op_size(g, line.strides[axis])));
  return op_cast(g, op_broadcast(g, sum, &shape), value->type);
}

static bool is_diagonal_view(const Value *value, Diagonal d) {
  return value_is(value, OP_VIEW) && follows(&value->node->as.view, d);
}

static Value *view_line(Graph *g, const Value *view, Diagonal d) {
  Shape shape;
  Strided walk;
  along_distances(&view->shape, &view->node->as.view, d, &shape, &walk);
  return op_view(g, operand(view, 0), &shape, &walk);
}

static Value *map_line(Graph *g, const Node *map, Diagonal d) {
  bool moves = false;
  for (int i = 0; i < map->input_count; ++i) {
    if (!is_diagonal_view(map->inputs[i], d)) return NULL;
    moves |= !size_is(map->inputs[i]->node->as.view.strides[d.rows], 0);
  }
  if (!moves) return NULL;
  Value *inputs[3] = {0};
  for (int i = 0; i < map->input_count; ++i) inputs[i] = view_line(g, map->inputs[i], d);
  Value *line = node_clone(g, map, inputs)->outputs[0];
  line->shape = inputs[0]->shape;
  return line;
}

// The lookup runs along one of the two axes, and the table repeats along the other.
static Value *gather_line(Graph *g, const Node *gather, Diagonal d) {
  Value *table = gather->inputs[0], *indices = gather->inputs[1];
  const int axis = gather->as.axis, other = d.rows + d.columns - axis;
  if ((axis != d.rows && axis != d.columns) || !is_diagonal_view(indices, d) || !(repeated_axes(table) >> other & 1))
    return NULL;
  Shape shape = table->shape, line_shape;
  Strided walk = table->node->as.view, line;
  shape.dims[d.columns] = shape.dims[axis], walk.strides[d.columns] = walk.strides[axis];
  shape.dims[d.rows] = size_of(1);
  along_distances(&shape, &walk, d, &line_shape, &line);
  Value *result =
      op_gather(g, op_view(g, operand(table, 0), &line_shape, &line), view_line(g, indices, d), line_shape.rank - 1);
  result->node->fault = gather->fault;
  return result;
}

static Value *line_of(Graph *g, const Node *node, Diagonal d) {
  if (node->op == OP_CONSTANT) return constant_line(g, node->outputs[0], d);
  if (node->op == OP_GATHER) return gather_line(g, node, d);
  Value *line = map_line(g, node, d);
  return line ? line : ramp_line(g, node->outputs[0], d);
}

static void shrink(Pass *pass, Node *node) {
  const Shape *shape = &node->outputs[0]->shape;
  for (int columns = shape->rank - 1; columns > 0; --columns)
    for (int rows = columns - 1; rows >= 0; --rows) {
      const Diagonal d = {rows, columns};
      Value *line = is_long(shape, d) ? line_of(rewrite_at(node), node, d) : NULL;
      if (!line) continue;
      replace_node(pass, node, spread(node->graph, line, shape, d));
      return;
    }
}

void shrink_diagonals(Pass *pass, Graph *graph) {
  bool *in_mask = arena_new(pass->scratch, bool, pass->module->node_count);
  for_each_node_backwards (node, graph) {
    const bool passes_on = in_mask[node->id] && (node->op == OP_VIEW || node->op == OP_MAP || node->op == OP_GATHER);
    for (int i = 0; i < node->input_count; ++i)
      in_mask[node->inputs[i]->node->id] |=
          passes_on || (node->op == OP_ATTENTION && i >= ATTENTION_MASK && node->inputs[i]->shape.rank == 4);
  }
  for_each_node (node, graph) {
    if (!in_mask[node->id]) continue;
    if (node->op == OP_VIEW)
      merge_view(pass, node);
    else if (node->op == OP_MAP || node->op == OP_GATHER || node->op == OP_CONSTANT)
      shrink(pass, node);
  }
}
