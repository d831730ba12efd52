// Constant folding. Its cost depends on the nodes that lead to the value, never on the size of the module.
#include "base/table.h"
#include "eval/compute.h"
#include "eval/eval.h"
#include "eval/streaming.h"
#include "eval/work.h"
#include "ir/weight.h"

// Bounds the search, so that asking about every value of a long graph takes linear time.
enum { MOST_DEPTH = 400 };
// Of one node. A small file can ask for a convolution of constants that would take days.
#define MOST_OPERATIONS 1e11

typedef struct Needed {
  const Value *value;
  int uses_left;
  Tensor tensor;
} Needed;

typedef struct Folding {
  Arena *arena;
  int64_t most_elements;
  Table by_value;
  Vec(Needed *) order;
  Machine machine;
} Folding;

// A size that a constant mask decides is late, and may yet be known when its turn comes.
static bool may_be_known(const Folding *f, const Value *value) {
  int64_t count = 1;
  for (int axis = 0; axis < value->shape.rank; ++axis) {
    const Size extent = value->shape.dims[axis];
    if (!size_is_constant(extent)) return size_is_late(extent);
    if (__builtin_mul_overflow(count, extent.constant, &count)) return false;
  }
  return count <= f->most_elements;
}

static bool is_streamed(const Node *node, int operand) {
  return operand == streamed_operand(node) && shape_is_constant(&node->inputs[operand]->shape) &&
         value_is_large_weight(node->inputs[operand]) && weight_is_compact(node->inputs[operand]);
}

static bool collect(Folding *f, const Value *value, int depth) {
  Needed *needed = table_get_pointer(&f->by_value, value);
  if (needed) {
    ++needed->uses_left;
    return true;
  }
  const Node *node = value->node;
  if (node->op == OP_INPUT || node_is_opaque(node) || depth > MOST_DEPTH || !may_be_known(f, value)) return false;
  for (int i = 0; i < node->input_count; ++i)
    if (!is_streamed(node, i) && !collect(f, node->inputs[i], depth + 1)) return false;
  needed = arena_new(f->arena, Needed, 1);
  needed->value = value;
  needed->uses_left = 1;
  table_put_pointer(&f->by_value, value, needed);
  vec_push(f->arena, &f->order, needed);
  return true;
}

static bool all_known(const Folding *f, const Size *sizes, int64_t count) {
  int64_t unused;
  for (int64_t i = 0; i < count; ++i)
    if (!size_is_constant(sizes[i]) && !size_try_eval(sizes[i], f->machine.bindings, &unused)) return false;
  return true;
}

static bool attributes_are_known(const Folding *f, const Node *node) {
  const Attributes *as = &node->as;
  const Shape *shape = &node->outputs[0]->shape;
  switch (node->op) {
  case OP_SIZES: return all_known(f, as->sizes, shape_count(shape).constant);
  case OP_VIEW: return all_known(f, &as->view.offset, 1) && all_known(f, as->view.strides, shape->rank);
  case OP_PAD: return all_known(f, as->pad.before, shape->rank);
  case OP_WINDOW: return all_known(f, as->pool.window.before, as->pool.window.rank);
  case OP_CONV: return all_known(f, as->conv.window.before, as->conv.window.rank);
  case OP_SUPPRESS: return all_known(f, &as->suppress.limit, 1);
  case OP_ATTENTION: return all_known(f, (Size[]){as->attention.causal_offset, as->attention.window_offset}, 2);
  default: return true;
  }
}

static bool can_compute(const Folding *f, const Value *value) {
  if (value_is(value, OP_COMPACT)) return true;
  if (!all_known(f, value->shape.dims, value->shape.rank) || !attributes_are_known(f, value->node)) return false;
  const Tensor shape = shape_now(&f->machine, value);
  return tensor_count(&shape) <= f->most_elements &&
         node_operations(value->node, f->machine.bindings) <= MOST_OPERATIONS;
}

// False at a fault, which is left for a run to meet.
static bool compute(Folding *f, Needed *needed) {
  Memory *memory = f->machine.memory;
  const Node *node = needed->value->node;
  Tensor few[4], *inputs = node->input_count <= COUNT_OF(few) ? few : memory_new(memory, Tensor, node->input_count);
  bool streams = false;
  for (int i = 0; i < node->input_count; ++i) {
    if (is_streamed(node, i)) {
      inputs[i] = shape_now(&f->machine, node->inputs[i]);
      streams = true;
      continue;
    }
    Needed *input = table_get_pointer(&f->by_value, node->inputs[i]);
    inputs[i] = input->tensor;
    memory_hold(memory, input->tensor.storage);
    if (!--input->uses_left) storage_release(memory, input->tensor.storage);
  }
  if (!operands_are_valid(node, inputs)) return false;
  needed->tensor = (streams ? compute_streaming : compute_node)(&f->machine, node, inputs);
  storage_retain(needed->tensor.storage);
  memory_release_to(memory, 0);
  return true;
}

// A large result keeps the block that it was computed in.
static HostTensor hand_over(Arena *arena, const Tensor *x) {
  enum { LARGE = 1 << 16 };
  Tensor y = tensor_shaped(x->type, x->rank, x->dims);
  const size_t bytes = (size_t)(tensor_count(x) * dtype_bytes(x->type));
  if (bytes >= LARGE && tensor_is_spare(x) && x->storage->capacity <= bytes + bytes / 4) {
    y.data = x->data;
    storage_give_away(x->storage, arena);
  } else {
    y.data = arena_alloc(arena, bytes, 1);
    tensor_assign(&y, x);
  }
  return tensor_as_host(&y);
}

static bool fold(Folding *f, Arena *arena, const Value *value, HostTensor *result) {
  if (!collect(f, value, 0)) return false;
  f->machine = (Machine){memory_create(f->arena), bindings_create(f->arena), false};
  vec_each (needed, &f->order) {
    if (!can_compute(f, (*needed)->value) || !compute(f, *needed)) return false;
  }
  *result = hand_over(arena, &((const Needed *)table_get_pointer(&f->by_value, value))->tensor);
  return true;
}

bool eval_constant(Arena *arena, Value *value, int64_t most_elements, HostTensor *result) {
  Arena *scratch = arena_open();
  Folding folding = {.arena = scratch, .most_elements = most_elements, .by_value = {.arena = scratch}};
  const bool folded = fold(&folding, arena, value, result);
  arena_close(scratch);
  return folded;
}
