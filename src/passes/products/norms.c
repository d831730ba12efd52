// Moves the scale and the shift that end a normalisation into what reads it: the weights and biases of matmuls, and the
// epilogues that add it as a residual. A row kernel would load both again for each row, which is four times its data.
#include "eval/eval.h"
#include "passes/pass.h"

typedef struct Affine {
  Value *normal, *scale, *shift; // the last two have one number for each column; `shift` may be NULL
} Affine;

// The constant operand of a map of that kind, as a row, if it has one; `*other` is then its other operand.
static Value *row_operand(Value *value, ScalarOp op, Value **other) {
  const int last = value->shape.rank - 1;
  int64_t step;
  for (int i = 0; is_map(value, op) && i < 2; ++i) {
    if (!match_per_channel(operand(value, i), last, &step)) continue;
    *other = operand(value, !i);
    return operand(value, i);
  }
  return NULL;
}

// True for something times or over a statistic of its row.
static bool is_normalised(Value *value) {
  for (int i = 0; (is_map(value, SCALAR_MUL) || is_map(value, SCALAR_DIV)) && i < 2; ++i)
    if (repeated_axes(operand(value, i)) == 1u << (value->shape.rank - 1) &&
        !value_is(beneath_views(operand(value, i)), OP_CONSTANT))
      return true;
  return false;
}

static bool match_affine(Value *value, Affine *affine) {
  Value *scaled = value;
  if (value->type != DTYPE_F32 || value->shape.rank < 2 || !size_is_constant(value->shape.dims[value->shape.rank - 1]))
    return false;
  affine->shift = row_operand(value, SCALAR_ADD, &scaled);
  affine->scale = row_operand(scaled, SCALAR_MUL, &affine->normal);
  if (!affine->scale || (scaled != value && scaled->use_count != 1) || !is_normalised(affine->normal)) return false;
  // The weights must stay as far within float16's range as they were.
  const double largest = weight_magnitude(affine->scale);
  // A large shift rounds the value that it is added to. Folded into a bias it would not, which would change the result.
  return largest >= 0x1p-4 && largest <= 0x1p6 && (!affine->shift || weight_magnitude(affine->shift) <= 0x1p10);
}

static bool is_linear_layer(const Node *node) {
  if (node->op != OP_MATMUL || node_is_8_bit(node)) return false;
  Value *w = node->inputs[1];
  const unsigned matrix = 3u << (w->shape.rank - 2);
  for (int axis = 0; axis < w->shape.rank - 2; ++axis)
    if (!size_is(w->shape.dims[axis], 1) && !(repeated_axes(w) >> axis & 1)) return false;
  // A scale for each row would spoil the blocks of a quantised weight.
  return is_private_weight(w) && !weight_form(w).quantised && !(repeated_axes(w) & matrix) &&
         size_is_constant(w->shape.dims[w->shape.rank - 1]) &&
         !size_is(shape_product(&w->shape, w->shape.rank - 2, w->shape.rank), 0);
}

static bool can_take_affine(const Use *use) {
  if (!node_is_map(use->node, SCALAR_ADD)) return use->index == 0 && is_linear_layer(use->node);
  Value *branch = use->node->inputs[!use->index], *product = branch;
  row_operand(branch, SCALAR_ADD, &product);
  return branch->use_count == 1 && product->use_count == 1 && is_linear_layer(product->node);
}

// The last `kept` axes of a constant that repeats along the others, in another shape.
static Value *reshaped(Graph *g, Value *constant, int kept, Size rows, Size columns) {
  return op_reshape(g, first_along(g, constant, (1u << (constant->shape.rank - kept)) - 1), &SHAPE(rows, columns));
}

// The scaled weights stay an expression, and the bias is computed now.
static Value *fold_into_matmul(Graph *g, const Node *matmul, const Affine *affine) {
  const Shape *shape = &matmul->inputs[1]->shape;
  const Size depth = shape->dims[shape->rank - 2], columns = shape->dims[shape->rank - 1], one = size_of(1);
  Value *w = reshaped(g, matmul->inputs[1], 2, depth, columns);
  HostTensor bias = {0};
  if (affine->shift &&
      !eval_constant(g->module->arena, op_matmul(g, reshaped(g, affine->shift, 1, one, depth), w), INT64_MAX, &bias))
    return NULL;
  Value *y = op_matmul(g, affine->normal, op_mul(g, w, reshaped(g, affine->scale, 1, depth, one)));
  return bias.data ? op_add(g, y, op_constant(g, DTYPE_F32, &SHAPE(columns), bias.data)) : y;
}

static Value *fold_into_residual(Graph *g, Value *branch, const Affine *affine) {
  if (affine->shift) branch = op_add(g, branch, affine->shift);
  return op_add(g, branch, op_mul(g, affine->normal, affine->scale));
}

void fold_norms(Pass *pass, Graph *graph) {
  Vec(Value *) candidates = {0};
  for_each_node (node, graph) {
    if (node->op == OP_MAP) vec_push(pass->scratch, &candidates, node->outputs[0]);
  }
  vec_each (value, &candidates) {
    Affine affine;
    if (!(*value)->node->graph || !match_affine(*value, &affine)) continue;
    bool all = true;
    for_each_use (use, *value) all &= can_take_affine(use);
    for (Use *use = all ? (*value)->uses : NULL, *next; use; use = next) {
      next = use->next;
      Node *reader = use->node;
      Graph *g = rewrite_at(reader);
      Value *folded = reader->op == OP_MATMUL ? fold_into_matmul(g, reader, &affine)
                                              : fold_into_residual(g, reader->inputs[!use->index], &affine);
      if (folded) replace_node(pass, reader, folded);
    }
  }
}
