// Keeps the first of the nodes that have the same op, attributes and inputs.
#include "ir/sizes/mentions.h"
#include "passes/pass.h"

static void add(Text *key, int64_t number) { text_append(key, &number, sizeof number); }

static void add_size(void *key, Size size) {
  add(key, (intptr_t)size.sum);
  add(key, size.constant);
}

static void add_window(Text *key, const Window *window) {
  for (int axis = 0; axis < window->rank; ++axis) {
    add(key, window->taps[axis]);
    add(key, window->stride[axis]);
    add(key, window->dilation[axis]);
  }
}

// Small constants are known by their bytes, and large ones by their address. Initializers keep their identity.
static void add_constant(Text *key, const Value *value) {
  enum { MOST_COMPARED = 1 << 16 };
  const ConstantAttributes *constant = &value->node->as.constant;
  const int64_t bytes = shape_count(&value->shape).constant * dtype_bytes(value->type);
  const Digest digest =
      bytes <= MOST_COMPARED ? digest_of(constant->data, (size_t)bytes) : (Digest){(uintptr_t)constant->data, 0};
  text_append(key, &digest, sizeof digest);
  if (constant->name) text_printf(key, "%s", constant->name);
}

#define ADD_ALL(key, ...) text_append(key, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

// Returns false for a node that is never shared. With no default case, a new op does not compile until it is listed.
static bool add_attributes(Text *key, const Node *node) {
  const Attributes *as = &node->as;
  node_visit_attribute_sizes(node, add_size, key);
  switch (node->op) {
  case OP_INPUT:
  case OP_OUTPUT:
  case OP_COMPACT:
  case OP_READ:
  case OP_IF:
  case OP_LOOP:
  case OP_PLUGIN:
  case OP_END: return false;
  case OP_SIZES:
  case OP_IOTA:
  case OP_VIEW:
  case OP_PAD:
  case OP_MATMUL:
  case OP_CHECK:
  case OP_ROUTED:
  case OP_DEQUANTIZE: break;
  case OP_APPEND: ADD_ALL(key, as->append.axis, as->append.clears); break;
  case OP_CONSTANT: add_constant(key, node->outputs[0]); break;
  case OP_CONCAT:
  case OP_GATHER:
  case OP_SOFTMAX: add(key, as->axis); break;
  case OP_MAP: add(key, as->scalar); break;
  case OP_REDUCE: ADD_ALL(key, as->reduce.kind, as->reduce.axes, as->reduce.last); break;
  case OP_SCAN: ADD_ALL(key, as->scan.kind, as->scan.axis, as->scan.reverse, as->scan.exclusive); break;
  case OP_WINDOW:
    add(key, as->pool.kind);
    add_window(key, &as->pool.window);
    break;
  case OP_CONV:
    ADD_ALL(key, as->conv.groups, as->conv.transposed);
    add_window(key, &as->conv.window);
    break;
  case OP_SCATTER: ADD_ALL(key, as->scatter.kind, as->scatter.axis); break;
  case OP_SUPPRESS: add(key, as->suppress.measure); break;
  case OP_SORT: ADD_ALL(key, as->sort.axis, as->sort.descending); break;
  case OP_ATTENTION:
    text_append(key, &as->attention.scale, sizeof as->attention.scale);
    text_append(key, &as->attention.soft_cap, sizeof as->attention.soft_cap);
    ADD_ALL(key, as->attention.causal, as->attention.zero_masked_rows, as->attention.windowed, as->attention.extras);
    break;
  case OP_QUANTIZE: add(key, as->saturate); break;
  }
  return true;
}

static bool make_key(Text *key, const Node *node) {
  key->length = 0;
  ADD_ALL(key, node->op, node->arithmetic, node->input_count);
  for (int i = 0; i < node->input_count; ++i) add(key, node->inputs[i]->id);
  for (int i = 0; i < node->output_count; ++i) {
    const Value *output = node->outputs[i];
    ADD_ALL(key, output->type, output->shape.rank);
    for (int axis = 0; axis < output->shape.rank; ++axis) add_size(key, output->shape.dims[axis]);
  }
  return add_attributes(key, node);
}

void share_common_nodes(Pass *pass, Graph *graph) {
  Table seen = {.arena = pass->scratch};
  Text key = {.arena = pass->scratch};
  for_each_node (node, graph) {
    if (!make_key(&key, node)) continue;
    Node *first = table_get(&seen, key.chars, key.length);
    if (!first) {
      table_put(&seen, key.chars, key.length, node);
      continue;
    }
    if (node->output_count) {
      Value *kept = first->outputs[0];
      if (kept->storage != node->outputs[0]->storage) kept->storage = kept->type;
      value_replace(node->outputs[0], kept);
    }
    if (!first->fault) first->fault = node->fault;
    // A shared constant does not merge origins, or every kernel that uses it would list the source nodes of all the
    // others.
    const bool number = node->output_count && value_is(beneath_views(node->outputs[0]), OP_CONSTANT);
    if (!number)
      first->origin = origin_merge(pass->module, first->origin, node->origin);
    else if (first->origin.sources != node->origin.sources)
      first->origin = (Origin){0};
    node_remove(node);
  }
}
