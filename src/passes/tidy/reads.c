// Has a loop's body wait for the GPU less often. A read of sizes joins the one before it, if a little arithmetic gives
// its numbers from what is known by then. So that one kernel does all of that arithmetic, the least or the greatest of
// a few integers is no longer a reduction.
#include "ir/sizes/mentions.h"
#include "passes/pass.h"

enum { MOST_COMPARED = 4, MOST_ELEMENTS = 64, DEEPEST_ARITHMETIC = 64 };

static bool is_in_loop(const Graph *graph) {
  return graph->owner && (graph->owner->op == OP_LOOP || is_in_loop(graph->parent));
}

static bool is_small(const Value *value, int most) {
  return shape_is_constant(&value->shape) && shape_count(&value->shape).constant <= most;
}

static void spell_out_extreme(Pass *pass, Node *node) {
  if (node->op != OP_REDUCE || (node->as.reduce.kind != REDUCE_MIN && node->as.reduce.kind != REDUCE_MAX)) return;
  Value *x = node->inputs[0];
  const Shape *shape = &node->outputs[0]->shape;
  if (x->type != DTYPE_I64 || !is_small(x, MOST_COMPARED) || !size_is(shape_count(shape), 1)) return;
  const Size count = shape_count(&x->shape);
  if (!count.constant) return;
  Graph *g = rewrite_at(node);
  Value *flat = op_reshape(g, x, &SHAPE(count)), *result = NULL;
  for (int64_t i = 0; i < count.constant; ++i) {
    Value *element = op_slice(g, flat, 0, size_of(i), size_of(1), size_of(1));
    result = i ? op_binary(g, node->as.reduce.kind == REDUCE_MIN ? SCALAR_MIN : SCALAR_MAX, result, element) : element;
  }
  replace_node(pass, node, op_reshape(g, result, shape));
}

static void note_varying(void *found, Size size) { *(bool *)found |= !size_is_constant(size); }
static void note_late(void *found, Size size) { *(bool *)found |= size_is_late(size); }

// Such a node cannot fail, and relies on no check or read that comes before it.
static bool is_plain_arithmetic(const Node *node) {
  const Op op = node->op;
  if (op != OP_CONSTANT && op != OP_SIZES && op != OP_VIEW && op != OP_MAP && op != OP_CONCAT) return false;
  bool relies = node->fault || !is_small(node->outputs[0], MOST_ELEMENTS);
  for (int i = 0; i < node->input_count; ++i) relies |= !shape_is_constant(&node->inputs[i]->shape);
  node_visit_attribute_sizes(node, op == OP_SIZES ? note_late : note_varying, &relies);
  return !relies;
}

// Moves what it can of the value's arithmetic in front of `place`, and returns true if that is all of it.
static bool hoist(Value *value, Node *place, int depth) {
  Node *node = value->node;
  if (node->position < place->position) return true;
  if (depth == DEEPEST_ARITHMETIC || !is_plain_arithmetic(node)) return false;
  for (int i = 0; i < node->input_count; ++i)
    if (!hoist(node->inputs[i], place, depth + 1)) return false;
  node_move_before(node, place);
  node->position = place->position - 1;
  return true;
}

static Value *flattened(Graph *g, Value *x) { return op_reshape(g, x, &SHAPE(shape_count(&x->shape))); }

static void join_read(Node *first, Node *read) {
  Graph *g = rewrite_at(first);
  node_set_input(first, 0,
                 op_concat(g, (Value *[]){flattened(g, first->inputs[0]), flattened(g, read->inputs[0])}, 2, 0));
  vec_each (symbol, &read->binds) vec_push(g->module->arena, &first->binds, *symbol);
  node_remove(read);
}

void join_reads(Pass *pass, Graph *graph) {
  if (!is_in_loop(graph)) return;
  bool reads = false;
  for_each_node (node, graph) reads |= node->op == OP_READ;
  if (!reads) return;
  for_each_node (node, graph) spell_out_extreme(pass, node);
  graph_number_nodes(graph);
  Node *first = NULL;
  for_each_node (node, graph) {
    if (node->op != OP_READ) continue;
    if (first && hoist(node->inputs[0], first, 0))
      join_read(first, node);
    else
      first = node;
  }
}
