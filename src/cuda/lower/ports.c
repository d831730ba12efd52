// Where the main graph finds its inputs and leaves its outputs.
#include "cuda/lower/lowering.h"

static Placement place_port(Backend *backend, BufferKind kind, int index, DType type, const Shape *shape) {
  const Layout layout = layout_dense(type, shape->rank);
  Size bytes;
  Placement at = layout_place(&layout, shape, &bytes);
  at.buffer = plan_add_buffer(backend->plan, kind, index, bytes);
  return at;
}

// True for a cast to the type that its operand is stored in anyway, or may be since a branch gives it for this alone.
// The operand can then be computed straight into an output.
static bool only_gives_storage_type(const Value *value) {
  Value *operand = node_is_map(value->node, SCALAR_CAST) ? value->node->inputs[0] : NULL;
  if (!operand || operand->type != DTYPE_F32) return false;
  const bool is_half = value->type == DTYPE_F16 || value->type == DTYPE_BF16;
  return beneath_views(operand)->storage == value->type ||
         (is_half && value_is(operand, OP_IF) && operand->use_count == 1);
}

// A part that stays in place is read from its output, which the runtime fills if it lies elsewhere. One that is
// replaced is computed aside.
static void place_state(Backend *backend, const StatePart *part, Placement *input, Placement *output) {
  if (state_is_in_place(part)) {
    *input = *output;
    return;
  }
  const Replacement replacement = {.old = input->buffer,
                                   .computed =
                                       activation_buffer(backend, backend->plan->buffers.items[output->buffer].bytes),
                                   .next = output->buffer};
  vec_push(backend->arena, &backend->replacements, replacement);
  output->buffer = replacement.computed;
}

Placement *place_ports(Backend *backend, Destinations *destinations) {
  const Graph *graph = backend->module->graph;
  Signature *signature = &backend->plan->signature;
  Node *end = graph_output(graph);
  Placement *inputs = arena_new(backend->arena, Placement, graph->inputs.count);
  for (int i = 0; i < graph->inputs.count; ++i) {
    const StatePart *part = state_part_of_input(signature->state, i);
    const Value *value = graph->inputs.items[i];
    const DType type = part && state_is_in_place(part) ? value->storage : value->type;
    if (part) signature->inputs.items[i].type = signature->outputs.items[part->output].type = type;
    inputs[i] = place_port(backend, BUFFER_INPUT, i, type, &value->shape);
  }
  for (int i = 0; i < end->input_count; ++i) {
    const StatePart *part = state_part_of_output(signature->state, i);
    const Value *value = end->inputs[i];
    Placement at = place_port(backend, BUFFER_OUTPUT, i, part ? inputs[part->input].type : value->type, &value->shape);
    if (part) place_state(backend, part, &inputs[part->input], &at);
    vec_push(backend->arena, &destinations->list, (Destination){NULL, at, shape_is_late(&value->shape)});
    if (only_gives_storage_type(value)) node_set_input(end, i, value->node->inputs[0]);
  }
  return inputs;
}
