// What a group's steps say about themselves.
#include "cuda/tactic.h"

// The axes from the slowest in memory to the fastest: by letter for images, else by number. Nothing if row-major.
static void print_layout(Backend *backend, Text *text, const Shape *shape, const Strided *walk) {
  int order[MAX_RANK], count = 0;
  int64_t strides[MAX_RANK];
  bool row_major = true, channels_last = shape->rank == 4 && size_is(walk->strides[1], 1);
  for (int axis = 0; axis < shape->rank; ++axis) {
    strides[axis] = backend_typical(backend, walk->strides[axis]);
    if (size_is(shape->dims[axis], 1) || !strides[axis]) continue;
    int place = count++;
    for (; place && strides[order[place - 1]] < strides[axis]; --place) order[place] = order[place - 1];
    order[place] = axis;
    row_major &= place == count - 1;
  }
  if (channels_last && !row_major)
    text_printf(text, " NHWC");
  else if (row_major)
    text_printf(text, "%s", shape->rank == 4 ? " NCHW" : "");
  else
    for (int i = 0; i < count; ++i) text_printf(text, i ? ",%d" : " order %d", order[i]);
}

const char *placement_describe(Backend *backend, const Shape *shape, const Placement *at) {
  Text text = {.arena = backend->arena};
  text_printf(&text, "%s ", dtype_name(at->type));
  shape_print(&text, shape);
  print_layout(backend, &text, shape, &at->walk);
  return text_string(&text);
}

static Size bytes_touched(const Operand *operand) {
  Size bytes = size_of(dtype_bytes(operand->at.type));
  for (int axis = 0; axis < operand->value->shape.rank; ++axis)
    if (!size_is(operand->at.walk.strides[axis], 0)) bytes = size_mul(bytes, operand->value->shape.dims[axis]);
  return bytes;
}

// A convolution whose stride is longer than its window reads one pixel in so many.
static int64_t sparseness(const Group *group, const Value *input) {
  int64_t least = 0;
  vec_each (node, &group->nodes) {
    if ((*node)->op != OP_CONV || (*node)->as.conv.transposed) continue;
    const Value *read = (*node)->inputs[0];
    if (read != input && !(node_is_map(read->node, SCALAR_CAST) && read->node->inputs[0] == input)) continue;
    const Window *window = &(*node)->as.conv.window;
    int64_t own = 1;
    for (int axis = 0; axis < window->rank; ++axis)
      own *= min_i64(max_i64(window->stride[axis] / window->taps[axis], 1), 64);
    least = least ? min_i64(least, own) : own;
  }
  return max_i64(least, 1);
}

Size group_bytes(const Group *group) {
  Size bytes = size_of(0);
  vec_each (input, &group->inputs) {
    if (!input->internal)
      bytes = size_add(bytes, size_div(bytes_touched(input), size_of(sparseness(group, input->value))));
  }
  vec_each (output, &group->outputs) {
    if (!output->internal) bytes = size_add(bytes, bytes_touched(output));
  }
  return bytes;
}

static Size operations_of(const Node *node) {
  const bool multiplies_rows = node->op == OP_MATMUL || node->op == OP_ROUTED;
  if (!multiplies_rows && node->op != OP_CONV && node->op != OP_ATTENTION) return size_of(0);
  const Shape *first = &node->inputs[0]->shape, *second = &node->inputs[1]->shape, *result = &node->outputs[0]->shape;
  if (multiplies_rows) return size_times(size_mul(shape_count(result), first->dims[first->rank - 1]), 2);
  if (node->op == OP_ATTENTION)
    return size_times(size_mul(size_add(shape_count(first), shape_count(result)), second->dims[2]), 2);
  return size_times(
      size_mul(shape_count(node->as.conv.transposed ? first : result), shape_product(second, 1, second->rank)), 2);
}

Label *group_label(Backend *backend, const Group *group, const char *configuration) {
  Arena *arena = backend->arena;
  Label *label = arena_new(arena, Label, 1);
  label->tactic = group->tactic ? group->tactic->name : "generic";
  label->configuration = configuration ? configuration : "";
  label->bytes = group_bytes(group);
  Origin origin = {0};
  vec_each (node, &group->nodes) {
    origin = origin_merge(backend->module, origin, (*node)->origin);
    label->operations = size_add(label->operations, operations_of(*node));
  }
  for (int i = 0; i < origin.count; ++i) vec_push(arena, &label->nodes, origin.sources[i]->name);
  vec_each (input, &group->inputs) {
    vec_push(arena, &label->inputs, placement_describe(backend, &input->value->shape, &input->at));
  }
  vec_each (output, &group->outputs) {
    if (output->internal) continue;
    vec_push(arena, &label->outputs, placement_describe(backend, &output->value->shape, &output->at));
  }
  return label;
}

void tactic_log_cost(Backend *backend, const Group *group, const char *model, const char *configuration,
                     const void *doubles, size_t bytes) {
  const Label *label = group_label(backend, group, configuration);
  Text numbers = {.arena = backend->arena};
  for (size_t i = 0; i < bytes / sizeof(double); ++i) text_printf(&numbers, " %.9g", ((const double *)doubles)[i]);
  report_log(backend->options->reporter, FERRULE_LOG_VERBOSE, "weighed '%s' with %s %s: %s%s",
             label->nodes.count ? label->nodes.items[0] : "", label->tactic, configuration, model,
             text_string(&numbers));
}
