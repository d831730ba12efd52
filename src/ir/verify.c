#include "ir/verify.h"

#include "ir/composites/attention.h"
#include "ir/composites/decoding.h"
#include "ir/print.h"
#include "ir/sizes/mentions.h"

typedef struct Verifier {
  Arena *arena;
  bool *defined; // by value id
  bool *bound;   // by atom id
  int atom_count;
  const Node *node;
} Verifier;

static void require(const Verifier *v, bool holds, const char *rule) {
  if (holds) return;
  Text text = {.arena = v->arena};
  node_print(&text, v->node);
  fail(FERRULE_INTERNAL_ERROR, "the graph is invalid: %s, at %s", rule, text_string(&text));
}

static bool same_tensor_type(const Value *a, const Value *b) {
  return a->type == b->type && shape_same(&a->shape, &b->shape);
}

static bool same_but_for_axis(const Shape *a, const Shape *b, int axis) {
  if (a->rank != b->rank || axis < 0 || axis >= a->rank) return false;
  Shape other = *b;
  other.dims[axis] = a->dims[axis];
  return shape_same(a, &other);
}

static bool is_index(const Value *value) { return value->type == DTYPE_I32 || value->type == DTYPE_I64; }

// ---- Links ----

static void verify_inputs(const Verifier *v, const Graph *graph, const Node *node) {
  for (int i = 0; i < node->input_count; ++i) {
    const Value *input = node->inputs[i];
    const Use *use = &node->uses[i];
    require(v, input->node->graph == graph, "an input belongs to another graph, or was removed");
    require(v, v->defined[input->id], "an input is read before it is made");
    require(v, use->node == node && use->index == i && (use->previous ? use->previous->next : input->uses) == use,
            "an input's use is not linked");
  }
}

static void verify_outputs(const Verifier *v, const Graph *graph, const Node *node) {
  for (int i = 0; i < node->output_count; ++i) {
    const Value *output = node->outputs[i];
    require(v, output->node == node && output->id < graph->module->value_count && !v->defined[output->id],
            "an output is not the node's own");
    v->defined[output->id] = true;
    const bool narrowed = output->type == DTYPE_F32 && (output->storage == DTYPE_F16 || output->storage == DTYPE_BF16);
    require(v, output->storage == output->type || narrowed, "the storage type does not suit the type");
    int count = 0;
    for_each_use (use, output) {
      require(v, use->node->graph == graph && use->node->inputs[use->index] == output, "an output has a stale use");
      ++count;
    }
    require(v, count == output->use_count, "an output's uses are miscounted");
  }
}

static void require_bound(void *verifier, const Symbol *symbol) {
  const Verifier *v = verifier;
  require(v, symbol->id < v->atom_count && v->bound[symbol->id], "a late size is used where it has no value");
}

static void set_bound(Verifier *v, const Node *node, bool bound) {
  vec_each (symbol, &node->binds) v->bound[(*symbol)->id] = bound;
}

// ---- What each op requires ----

static void verify_arity(const Verifier *v, const Node *node) {
  enum { ANY = -1 };
  static const int inputs[OP_END] = {
      [OP_OUTPUT] = ANY,    [OP_VIEW] = 1,       [OP_PAD] = 2,      [OP_CONCAT] = ANY, [OP_MAP] = ANY,
      [OP_REDUCE] = 1,      [OP_SCAN] = 1,       [OP_WINDOW] = 1,   [OP_MATMUL] = 2,   [OP_CONV] = 2,
      [OP_GATHER] = 2,      [OP_SCATTER] = 3,    [OP_SORT] = 1,     [OP_COMPACT] = 1,  [OP_SUPPRESS] = 3,
      [OP_READ] = 1,        [OP_IF] = ANY,       [OP_LOOP] = ANY,   [OP_SOFTMAX] = 1,  [OP_QUANTIZE] = 3,
      [OP_ATTENTION] = ANY, [OP_DEQUANTIZE] = 3, [OP_PLUGIN] = ANY, [OP_APPEND] = 3,   [OP_ROUTED] = 3};
  const bool silent = node->op == OP_OUTPUT || node->op == OP_READ || node->op == OP_CHECK;
  require(v, inputs[node->op] == ANY || inputs[node->op] == node->input_count, "the number of inputs is wrong");
  require(v, node->op == OP_IF || node->op == OP_LOOP || node->op == OP_PLUGIN || node->output_count == !silent,
          "the number of outputs is wrong");
}

static void verify_view(const Verifier *v, const Node *node) {
  const Shape *shape = &node->outputs[0]->shape;
  require(v, node->inputs[0]->type == node->outputs[0]->type, "a view changes the type");
  Size low = node->as.view.offset, high = low;
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Size stride = node->as.view.strides[axis];
    if (!size_is_constant(stride) || !size_is_constant(shape->dims[axis]) || shape->dims[axis].constant < 1) return;
    Size *end = stride.constant < 0 ? &low : &high;
    *end = size_plus(*end, checked_mul(stride.constant, shape->dims[axis].constant - 1));
  }
  const Size count = shape_count(&node->inputs[0]->shape);
  if (size_is_constant(low) && size_is_constant(count))
    require(v, low.constant >= 0 && high.constant < count.constant, "a view leaves its source");
}

static void verify_concat(const Verifier *v, const Node *node) {
  const Value *result = node->outputs[0];
  Size total = size_of(0);
  for (int i = 0; i < node->input_count; ++i) {
    const Value *part = node->inputs[i];
    require(v, part->type == result->type && same_but_for_axis(&part->shape, &result->shape, node->as.axis),
            "a part does not fit");
    total = size_add(total, part->shape.dims[node->as.axis]);
  }
  require(v, node->input_count && size_same(total, result->shape.dims[node->as.axis]), "the parts do not add up");
}

static void verify_map(const Verifier *v, const Node *node) {
  const ScalarOp op = node->as.scalar;
  const ScalarInfo *info = scalar_info(op);
  require(v, node->input_count == info->operands, "the number of inputs is wrong");
  const DType type = node->inputs[node->input_count - 1]->type, result = node->outputs[0]->type;
  for (int i = 0; i < node->input_count; ++i) {
    require(v, shape_same(&node->inputs[i]->shape, &node->outputs[0]->shape), "the shapes differ");
    require(v, node->inputs[i]->type == (op == SCALAR_SELECT && !i ? DTYPE_BOOL : type), "the types differ");
  }
  require(v, scalar_takes(op, type), "the function does not take the type");
  if (op == SCALAR_BITCAST)
    require(v, dtype_bytes(type) == dtype_bytes(result), "the types differ in size");
  else if (op != SCALAR_CAST)
    require(v, result == (info->gives_bool ? DTYPE_BOOL : type), "the result's type is wrong");
}

static bool reduce_is_right(const Node *node) {
  const Value *x = node->inputs[0], *result = node->outputs[0];
  Shape shape = x->shape;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (node->as.reduce.axes >> axis & 1) shape.dims[axis] = size_of(1);
  return !(node->as.reduce.axes >> shape.rank) && shape_same(&shape, &result->shape) &&
         result->type == (node->as.reduce.kind > REDUCE_MAX ? DTYPE_I64 : x->type);
}

static bool matmul_is_right(const Node *node) {
  const Value *a = node->inputs[0], *b = node->inputs[1], *c = node->outputs[0];
  const int last = c->shape.rank - 1;
  return last >= 1 && a->type == c->type && b->type == c->type && same_but_for_axis(&a->shape, &c->shape, last) &&
         same_but_for_axis(&b->shape, &c->shape, last - 1) && size_same(a->shape.dims[last], b->shape.dims[last - 1]);
}

static bool window_is_right(const Node *node, const Window *window) {
  const Value *x = node->inputs[0], *y = node->outputs[0];
  return x->type == y->type && x->shape.rank == window->rank + 2 && y->shape.rank == x->shape.rank &&
         size_same(x->shape.dims[0], y->shape.dims[0]);
}

static bool conv_is_right(const Node *node) {
  const ConvAttributes *conv = &node->as.conv;
  const Value *x = node->inputs[0], *w = node->inputs[1], *y = node->outputs[0];
  if (!window_is_right(node, &conv->window) || w->type != x->type || w->shape.rank != x->shape.rank) return false;
  for (int axis = 0; axis < conv->window.rank; ++axis)
    if (!size_is(w->shape.dims[axis + 2], conv->window.taps[axis])) return false;
  return size_same((conv->transposed ? x : y)->shape.dims[1], w->shape.dims[0]) &&
         size_same((conv->transposed ? y : x)->shape.dims[1], size_times(w->shape.dims[1], conv->groups));
}

static bool scaling_is_right(const Node *node) {
  Value *const *in = node->inputs;
  const Value *real = node->op == OP_QUANTIZE ? in[0] : node->outputs[0];
  const Value *quantized = node->op == OP_QUANTIZE ? node->outputs[0] : in[0];
  return real->type == DTYPE_F32 && same_tensor_type(real, in[1]) && same_tensor_type(quantized, in[2]) &&
         shape_same(&real->shape, &quantized->shape);
}

// The body's inputs are the node's, from `first`. Those from `exact` on have the same extents too.
static bool body_inputs_fit(const Node *node, const Graph *body, int first, int exact) {
  if (first + body->inputs.count > node->input_count) return false;
  for (int i = 0; i < body->inputs.count; ++i) {
    const Value *inner = body->inputs.items[i], *outer = node->inputs[first + i];
    if (inner->type != outer->type || inner->shape.rank != outer->shape.rank) return false;
    if (i >= exact && !shape_same(&inner->shape, &outer->shape)) return false;
  }
  const Node *end = graph_output(body);
  if (end->input_count != node->output_count) return false;
  for (int i = 0; i < end->input_count; ++i)
    if (end->inputs[i]->type != node->outputs[i]->type) return false;
  return true;
}

static bool if_is_right(const Node *node) {
  const Graph *yes = node->bodies[0], *no = node->bodies[1];
  return yes && no && node->input_count == 1 + yes->inputs.count + no->inputs.count &&
         node->inputs[0]->type == DTYPE_BOOL && !node->inputs[0]->shape.rank && body_inputs_fit(node, yes, 1, 0) &&
         body_inputs_fit(node, no, 1 + yes->inputs.count, 0);
}

static bool operands_are_right(const Node *node) {
  Value *const *in = node->inputs, *const *out = node->outputs;
  switch (node->op) {
  case OP_CONSTANT: return node->as.constant.data && shape_is_constant(&out[0]->shape);
  case OP_SIZES: return out[0]->type == DTYPE_I64 && shape_is_constant(&out[0]->shape);
  case OP_IOTA: return out[0]->type == DTYPE_I64 && out[0]->shape.rank == 1;
  case OP_PAD:
    return in[0]->type == out[0]->type && in[1]->type == out[0]->type && !in[1]->shape.rank &&
           in[0]->shape.rank == out[0]->shape.rank;
  case OP_REDUCE: return reduce_is_right(node);
  case OP_SCAN: return same_tensor_type(in[0], out[0]) && node->as.scan.axis < in[0]->shape.rank;
  case OP_SOFTMAX: return same_tensor_type(in[0], out[0]) && node->as.axis < in[0]->shape.rank;
  case OP_WINDOW:
    return window_is_right(node, &node->as.pool.window) && size_same(in[0]->shape.dims[1], out[0]->shape.dims[1]);
  case OP_MATMUL: return matmul_is_right(node);
  case OP_CONV: return conv_is_right(node);
  case OP_GATHER:
    return in[0]->type == out[0]->type && is_index(in[1]) && shape_same(&in[1]->shape, &out[0]->shape) &&
           same_but_for_axis(&in[0]->shape, &in[1]->shape, node->as.axis);
  case OP_SCATTER:
    return same_tensor_type(in[0], out[0]) && is_index(in[1]) && in[2]->type == in[0]->type &&
           shape_same(&in[1]->shape, &in[2]->shape) &&
           same_but_for_axis(&in[0]->shape, &in[1]->shape, node->as.scatter.axis);
  case OP_SORT:
    return out[0]->type == DTYPE_I64 && same_but_for_axis(&in[0]->shape, &out[0]->shape, node->as.sort.axis);
  case OP_COMPACT: return in[0]->type == DTYPE_BOOL && in[0]->shape.rank == 1 && node->binds.count == 1;
  case OP_SUPPRESS: return in[0]->shape.rank == 3 && same_tensor_type(in[1], out[0]) && !in[2]->shape.rank;
  case OP_READ: return in[0]->type == DTYPE_I64 && size_is(shape_count(&in[0]->shape), node->binds.count);
  case OP_IF: return if_is_right(node);
  case OP_LOOP:
    return node->bodies[0] && node->input_count == node->bodies[0]->inputs.count &&
           body_inputs_fit(node, node->bodies[0], 0, node->as.loop.carried);
  case OP_ATTENTION: return attention_is_well_formed(node);
  case OP_APPEND:
  case OP_ROUTED: return decoding_is_well_formed(node);
  case OP_QUANTIZE:
  case OP_DEQUANTIZE: return scaling_is_right(node);
  default: return true;
  }
}

// ---- Graphs ----

static void verify_graph(Verifier *v, const Graph *graph) {
  ensure(graph->last && graph->last->op == OP_OUTPUT);
  int inputs = 0;
  for_each_node (node, graph) {
    v->node = node;
    require(v, node->graph == graph && (node->next ? node->next->previous : graph->last) == node,
            "the list of nodes is broken");
    require(v, node->op != OP_OUTPUT || node == graph->last, "the outputs are not last");
    inputs += node->op == OP_INPUT;
    verify_arity(v, node);
    verify_inputs(v, graph, node);
    verify_outputs(v, graph, node);
    set_bound(v, node, true);
    node_visit_late_symbols(node, require_bound, v);
    for (int i = 0; i < 2 && node->bodies[i]; ++i) {
      require(v, node->bodies[i]->owner == node && node->bodies[i]->parent == graph, "a body has another owner");
      verify_graph(v, node->bodies[i]);
      v->node = node;
    }
    if (node->op == OP_VIEW) verify_view(v, node);
    if (node->op == OP_CONCAT) verify_concat(v, node);
    if (node->op == OP_MAP) verify_map(v, node);
    require(v, operands_are_right(node), "the operands' types or shapes do not suit the op");
  }
  require(v, inputs == graph->inputs.count, "the graph's inputs are miscounted");
  vec_each (input, &graph->inputs)
    require(v, (*input)->node->graph == graph && value_is(*input, OP_INPUT), "a graph's input was removed");
  for_each_node (node, graph) set_bound(v, node, false);
}

void module_verify(const Module *module) {
  Arena *arena = arena_open();
  const int atoms = size_pool_atom_count(module->sizes);
  Verifier verifier = {arena, arena_new(arena, bool, module->value_count), arena_new(arena, bool, atoms), atoms, NULL};
  verify_graph(&verifier, module->graph);
  arena_close(arena);
}
