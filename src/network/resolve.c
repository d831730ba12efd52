// The order of layers, and the types and shapes of values, which a sketch works out when they are asked for.
#include "network/emitter.h"
#include "network/ports.h"

// ---- Order ----

LayerList block_members(Arena *arena, const ferrule_network *network, int64_t block) {
  LayerList members = {0};
  vec_each (layer, &network->layers) {
    if ((*layer)->kind->role && part_integer(&(*layer)->part, "block", 0) == block) vec_push(arena, &members, *layer);
  }
  return members;
}

// What leaves a block needs all that the block reads. What enters it needs only its first value.
Values layer_needs(Arena *arena, const ferrule_layer *layer) {
  Values needs = {0};
  const LayerList readers = layer->kind->role == ROLE_EXIT
                                ? block_members(arena, layer->part.network, part_integer(&layer->part, "block", 0))
                                : (LayerList){(ferrule_layer **)&layer, 1, 1};
  vec_each (reader, &readers) {
    const int count = layer->kind->role == ROLE_ENTRY ? 1 : (*reader)->inputs.count;
    for (int i = 0; i < count; ++i)
      if ((*reader)->inputs.items[i]) vec_push(arena, &needs, (*reader)->inputs.items[i]);
  }
  vec_each (capture, &layer->captures) vec_push(arena, &needs, *capture);
  return needs;
}

typedef struct Visit {
  ferrule_layer *layer;
  Values needs;
  int next;
} Visit;

// Depth first, without recursion: chains may be as long as the network.
LayerList layers_in_order(Arena *arena, ferrule_network *network, LayerList roots, bool skip_sketched) {
  const int open = ++network->visits, placed = ++network->visits;
  LayerList order = {0};
  Vec(Visit) stack = {0};
  for (int root = 0; root < roots.count || stack.count;) {
    Visit *top = stack.count ? &stack.items[stack.count - 1] : NULL;
    if (top && top->next == top->needs.count) {
      top->layer->visit = placed;
      vec_push(arena, &order, top->layer);
      --stack.count;
      continue;
    }
    ferrule_layer *layer = top ? top->needs.items[top->next++]->producer : roots.items[root++];
    if (!layer || layer->visit == placed || (skip_sketched && layer->sketched == network->sketch_number)) continue;
    if (layer->visit == open)
      fail(FERRULE_INVALID_MODEL, "the network has a cycle through layer '%s'", layer_name(layer));
    layer->visit = open;
    vec_push(arena, &stack, (Visit){layer, layer_needs(arena, layer), 0});
  }
  return order;
}

// ---- The sketch ----

void network_forget_sketch(ferrule_network *network) {
  arena_free(network->sketch_arena);
  network->sketch_arena = NULL;
  ++network->sketch_number;
}

// Programs mostly change the layer that they have just added, which nothing reads yet.
void layer_changed(ferrule_layer *layer) {
  ferrule_network *network = layer->part.network;
  if (layer->sketched == network->sketch_number && layer->is_read) network_forget_sketch(network);
  layer->sketched = 0;
}

static void open_sketch(ferrule_network *network) {
  if (network->sketch_arena && network->sketch_lead == network_lead(network)) return;
  network_forget_sketch(network);
  Arena *arena = arena_open();
  const OnnxModel *model = network->source.onnx ? network->source.onnx : arena_new(arena, OnnxModel, 1);
  network->sketch = sketch_create(arena, model);
  arena_keep(arena);
  network->sketch_arena = arena;
  network->sketch_lead = network_lead(network);
}

// Runs one step of the sketch. Returns what is wrong with the network there, or NULL.
static const Error *problem_of(ferrule_network *network, void (*step)(void *), void *argument) {
  Error error;
  if (attempt(step, argument, &error)) return NULL;
  if (error.status == FERRULE_OUT_OF_MEMORY || error.status == FERRULE_CANCELLED)
    fail(error.status, "%s", error.message);
  return arena_copy(network->sketch_arena, &error, sizeof error);
}

static void read_result(void *argument) {
  ferrule_value *value = argument;
  value->type = sketch_type(value->part.network->sketch, value->key, &value->shape);
}

static void sketch_source(void *argument) {
  ferrule_value *value = argument;
  ferrule_network *network = value->part.network;
  if (value->initializer) {
    sketch_constant(network->sketch, value->initializer);
  } else {
    const OnnxType type = port_declared(network->sketch_arena, value);
    if (type.rank < 0 || type.kind != FERRULE_TENSOR || !dtype_is_valid(type.element))
      fail(FERRULE_INVALID_ARGUMENT, "input '%s' is not a tensor of a known type and rank", value_name(value));
    Shape shape = {0};
    if (network->sketch_lead) shape_append(&shape, sketch_extent(network->sketch, IMPLICIT_BATCH_NAME));
    for (int axis = 0; axis < type.rank; ++axis)
      shape_append(&shape,
                   type.dims[axis] < 0 ? sketch_extent(network->sketch, type.names[axis]) : size_of(type.dims[axis]));
    sketch_opaque(network->sketch, value->key, port_inner_type(value), &shape);
  }
  read_result(value);
}

static void resolve_source(ferrule_value *value) {
  ferrule_network *network = value->part.network;
  if (value->sketched == network->sketch_number) return;
  value->problem = problem_of(network, sketch_source, value);
  value->sketched = network->sketch_number;
}

static void sketch_layer(void *argument) {
  ferrule_layer *layer = argument;
  ferrule_network *network = layer->part.network;
  Nodes nodes = {0};
  Emitter e = emitter_for_sketch(network, &nodes);
  emit_layer(&e, layer);
  Cleanup note;
  note_push(&note, layer_title(e.arena, layer));
  vec_each (constant, &e.initializers) sketch_constant(network->sketch, constant);
  vec_each (node, &nodes) sketch_node(network->sketch, node);
  cleanup_pop(&note);
}

static void resolve_layer(Arena *scratch, ferrule_layer *layer) {
  ferrule_network *network = layer->part.network;
  const Error *problem = NULL;
  const Values needs = layer_needs(scratch, layer);
  vec_each (need, &needs) {
    if ((*need)->producer)
      (*need)->producer->is_read = true;
    else
      resolve_source(*need);
    if (!problem && layer->kind != &node_kind) problem = (*need)->problem;
    // A node may read a sequence, which has no shape of its own but is in the sketch.
    if (!problem && (*need)->problem && !(*need)->sketched_as_sequence) problem = (*need)->problem;
  }
  if (!problem) problem = problem_of(network, sketch_layer, layer);
  vec_each (output, &layer->outputs) {
    (*output)->problem = problem ? problem : problem_of(network, read_result, *output);
    (*output)->sketched_as_sequence = !problem && (*output)->problem;
  }
  layer->sketched = network->sketch_number;
  layer->is_read = false;
}

void value_resolve(ferrule_value *value) {
  ferrule_network *network = value->part.network;
  open_sketch(network);
  if (!value->producer) {
    resolve_source(value);
    return;
  }
  if (value->producer->sketched == network->sketch_number) return;
  Arena *scratch = arena_open();
  const LayerList order = layers_in_order(scratch, network, (LayerList){&value->producer, 1, 1}, true);
  vec_each (layer, &order) {
    if (network->sketch_lead == network_lead(network)) resolve_layer(scratch, *layer);
  }
  arena_close(scratch);
  if (network->sketch_lead != network_lead(network)) value_resolve(value); // a layer showed the batch to be implicit
}

void value_require(ferrule_value *value) {
  value_resolve(value);
  if (value->problem) fail(value->problem->status, "%s", value->problem->message);
}
