// An engine's account of itself.
#include "engine/layers.h"
#include "onnx/format/model.h"
#include "plan/walk.h"
#include "runner/tensors.h"
#include "target/target.h"

static json_t *size_value(Size size, Bindings *bindings) {
  int64_t value;
  return size_try_eval(size, bindings, &value) ? json_integer(value) : json_null();
}

static void put_texts(json_t *object, const char *key, const char *const *texts, int count) {
  json_t *list = json_put(object, key, json_array());
  for (int i = 0; i < count; ++i) json_add(list, json_text(texts[i]));
}

void describe_step(json_t *object, const Plan *plan, const Step *step, Bindings *bindings) {
  const Label *label = step->label ? step->label : &(Label){0};
  const bool launches = step->kind == STEP_LAUNCH;
  json_put(object, "name",
           json_text(launches                  ? plan->kernels.items[step->launch.kernel].name
                     : step->external          ? step->external->use.op_type
                     : step->kind == STEP_FILL ? "fill"
                                               : "copy"));
  json_put(object, "tactic", json_text(label->tactic ? label->tactic : ""));
  json_put(object, "configuration", json_text(label->configuration ? label->configuration : ""));
  put_texts(object, "nodes", label->nodes.items, label->nodes.count);
  put_texts(object, "inputs", label->inputs.items, label->inputs.count);
  put_texts(object, "outputs", label->outputs.items, label->outputs.count);
  json_put(object, "operations", size_value(label->operations, bindings));
  json_put(object, "bytes", size_value(step->label || launches ? label->bytes : step->size, bindings));
  json_put(object, "tuned_us", label->microseconds > 0 ? json_finite(label->microseconds) : json_null());
}

static void put_values(json_t *object, const char *key, Value *const *values, int count) {
  json_t *list = json_put(object, key, json_array());
  Arena *scratch = arena_open();
  for (int i = 0; i < count; ++i) {
    Text text = {.arena = scratch};
    text_printf(&text, "%s ", dtype_name(values[i]->type));
    shape_print(&text, &values[i]->shape);
    json_add(list, json_text(text_string(&text)));
  }
  arena_close(scratch);
}

void describe_node(json_t *object, const Node *node) {
  json_put(object, "name", json_text(node->op == OP_MAP ? scalar_info(node->as.scalar)->name : op_name(node->op)));
  json_put(object, "tactic", json_text("host"));
  json_put(object, "configuration", json_text(""));
  json_t *nodes = json_put(object, "nodes", json_array());
  for (int i = 0; i < node->origin.count; ++i) json_add(nodes, json_text(node->origin.sources[i]->name));
  put_values(object, "inputs", node->inputs, node->input_count);
  put_values(object, "outputs", node->outputs, node->output_count);
  json_put(object, "operations", json_null());
  json_put(object, "bytes", json_null());
  json_put(object, "tuned_us", json_null());
}

// Calls `visit` with the description of each kernel in turn, which it may keep.
typedef struct Listing {
  const Engine *engine;
  Bindings *bindings;
  void (*visit)(void *user, json_t *kernel);
  void *user;
} Listing;

static void list_one(const Listing *listing, const Step *step, const Node *node, int depth, bool reached) {
  Arena *scratch = arena_open();
  json_t *kernel = json_own(scratch, json_object());
  if (step) describe_step(kernel, listing->engine->plan, step, listing->bindings);
  if (node) describe_node(kernel, node);
  json_put(kernel, "depth", json_integer(depth));
  json_put(kernel, "reached", json_boolean(reached));
  describe_accesses(kernel, listing->engine->plan, step, node);
  listing->visit(listing->user, kernel);
  arena_close(scratch);
}

static void list_block(const Listing *listing, const Block *block, int depth, bool reached) {
  vec_each (entry, &block->steps) {
    const Step *step = *entry;
    if (step_is_listed(step)) list_one(listing, step, NULL, depth, reached);
    int64_t taken = 0;
    const bool decided = step->kind == STEP_IF && !size_is_late(step->size) &&
                         !plan_counts_runs(listing->engine->plan, step->size) &&
                         size_try_eval(step->size, listing->bindings, &taken);
    for (int b = 0; b < 2; ++b) list_block(listing, &step->bodies[b], depth + 1, reached && (!decided || b == !taken));
  }
}

static void list_graph(const Listing *listing, const Graph *graph, int depth) {
  for_each_node (node, graph) {
    if (node->input_count && node->output_count && node->op != OP_VIEW) list_one(listing, NULL, node, depth, true);
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) list_graph(listing, node->bodies[b], depth + 1);
  }
}

static void list_kernels(const Engine *engine, void (*visit)(void *, json_t *), void *user) {
  Arena *scratch = arena_open();
  const Listing listing = {engine, bindings_create(scratch), visit, user};
  signature_bind_point(engine->signature, 0, POINT_OPT, listing.bindings);
  if (engine->plan)
    list_block(&listing, &engine->plan->main, 0, true);
  else
    list_graph(&listing, engine->module->graph, 0);
  arena_close(scratch);
}

static void print_texts(Text *text, const char *before, const json_t *kernel, const char *key) {
  const json_t *list = json_object_get(kernel, key);
  for (size_t i = 0; i < json_array_size(list); ++i)
    text_printf(text, "%s%s", i ? ", " : before, json_string_value(json_array_get(list, i)));
}

static void log_kernel(void *reporter, json_t *kernel) {
  Text text = {.arena = arena_open()};
  const char *configuration = json_text_field(kernel, "configuration");
  text_printf(&text, "kernel %s: tactic %s%s%s", json_text_field(kernel, "name"), json_text_field(kernel, "tactic"),
              *configuration ? " " : "", configuration);
  const json_t *time = json_object_get(kernel, "tuned_us");
  if (json_is_number(time)) text_printf(&text, ", %.1f us", json_number_value(time));
  print_texts(&text, "; reads ", kernel, "inputs");
  print_texts(&text, "; writes ", kernel, "outputs");
  print_texts(&text, "; nodes ", kernel, "nodes");
  report_log(reporter, FERRULE_LOG_VERBOSE, "%s", text_string(&text));
  arena_close(text.arena);
}

void engine_log_kernels(const Engine *engine, Reporter *reporter) {
  if (reporter->log) list_kernels(engine, log_kernel, reporter);
}

static int64_t constant_bytes(const Graph *graph) {
  int64_t total = 0;
  for_each_node (node, graph) {
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) total += constant_bytes(node->bodies[b]);
    if (node->op != OP_CONSTANT) continue;
    int64_t bytes = dtype_bytes(node->outputs[0]->type);
    for (int axis = 0; axis < node->outputs[0]->shape.rank; ++axis)
      bytes *= node->outputs[0]->shape.dims[axis].constant;
    total += bytes;
  }
  return total;
}

int64_t engine_weight_bytes(const Engine *engine) {
  if (!engine->plan) return constant_bytes(engine->module->graph);
  int64_t total = 0;
  vec_each (weight, &engine->plan->weights) total += (int64_t)weight->size;
  return total;
}

static void describe_ports(Arena *arena, json_t *list, const Port *ports, int count) {
  static const char *const kinds[] = {"tensor", "sequence", "optional tensor", "optional sequence"};
  for (const Port *port = ports; count && port < ports + count; ++port) {
    json_t *entry = json_add(list, json_object());
    json_put(entry, "name", json_text(port->name));
    json_put(entry, "dtype", json_text(dtype_name(port->type)));
    json_t *shape = json_put(entry, "shape", json_array());
    for (const Size *extent = port->shape.dims; extent < port->shape.dims + port->shape.rank; ++extent) {
      Text text = {.arena = arena};
      size_print(&text, *extent);
      json_add(shape, size_is_constant(*extent) ? json_integer(extent->constant) : json_text(text_string(&text)));
    }
    json_put(entry, "kind", json_text(kinds[port->kind]));
  }
}

static void describe_profiles(json_t *list, const Signature *signature) {
  vec_each (ranges, &signature->profiles) {
    json_t *profile = json_add(list, json_array());
    for (int i = 0; i < signature->inputs.count; ++i) {
      const ShapeRange *range = &(*ranges)[i];
      json_t *entry = json_add(profile, json_object());
      json_put(entry, "name", json_text(signature->inputs.items[i].name));
      json_put(entry, "min", json_extents(range->rank, range->min));
      json_put(entry, "opt", json_extents(range->rank, range->opt));
      json_put(entry, "max", json_extents(range->rank, range->max));
    }
  }
}

static int64_t activation_bytes(const Engine *engine, int profile, RangePoint point, Bindings *bindings) {
  signature_bind_point(engine->signature, profile, point, bindings);
  return engine->plan ? plan_arena_layout(engine->plan, bindings, NULL) : 0;
}

static void keep_kernel(void *list, json_t *kernel) { json_add(list, json_incref(kernel)); }

static void put_role(json_t *entry, const char *layer, const char *role) {
  if (!entry || json_object_get(entry, "layer")) return;
  json_put(entry, "layer", json_text(layer));
  json_put(entry, "role", json_text(role));
}

// The layer that has each weight, and as what: a network says so, and a convolution's inputs show it.
static void describe_roles(const Table *entries, const Engine *engine, const OnnxGraph *graph) {
  const json_t *roles = json_object_get(engine_network(engine), "weights");
  for (size_t i = 0; i < json_array_size(roles); ++i) {
    const json_t *role = json_array_get(roles, i);
    put_role(table_get_string(entries, json_text_field(role, "name")), json_text_field(role, "layer"),
             json_text_field(role, "role"));
  }
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; ++node)
    for (int i = 1;
         i < node->input_count && (!strcmp(node->op_type, "Conv") || !strcmp(node->op_type, "ConvTranspose")); ++i)
      put_role(table_get_string(entries, node->inputs[i]), node->name, i == 1 ? "kernel" : "bias");
}

static void describe_weights(Arena *arena, json_t *list, const Engine *engine) {
  const OnnxModel *model = engine_model(arena, engine).onnx;
  const TensorSet weights = onnx_weights(arena, model);
  Table entries = {.arena = arena};
  for (int i = 0; i < weights.count; ++i) {
    const HostTensor *tensor = &weights.items[i].tensor;
    json_t *entry = json_add(list, json_object());
    json_put(entry, "name", json_text(weights.items[i].name));
    json_put(entry, "dtype", json_text(dtype_name(tensor->type)));
    json_put(entry, "shape", json_extents(tensor->rank, tensor->dims));
    table_put_string(&entries, weights.items[i].name, entry);
  }
  describe_roles(&entries, engine, &model->graph);
}

// A common card of the engine's architecture, for reports that are made without one.
static void describe_nominal_card(json_t *object, const Engine *engine) {
  const Target card = target_typical(engine->plan->arch);
  const DType type = target_type_of_precision(json_text_field(engine->about, "precision"));
  json_put(object, "name", json_text(card.name));
  json_put(object, "peak_flop_per_s", json_finite(target_peak_operations(&card, type)));
  json_put(object, "peak_bytes_per_s", json_finite(card.bytes_per_second));
}

void engine_describe(json_t *object, const Engine *engine) {
  const Signature *signature = engine->signature;
  Arena *scratch = arena_open();
  json_put(object, "version", json_text(json_text_field(engine->about, "version")));
  json_put(object, "device", json_text(engine->plan ? "cuda" : "cpu"));
  json_put(object, "arch", json_text(engine->plan ? arena_printf(scratch, "sm_%d", engine->plan->arch) : NULL));
  if (engine->plan) describe_nominal_card(json_put(object, "nominal_card", json_object()), engine);
  json_put(object, "precision", json_text(json_text_field(engine->about, "precision")));
  json_put(object, "awaits_gpu", json_boolean(engine->awaits_gpu));
  json_put(object, "portable", json_boolean(engine->bundle.data));
  describe_ports(scratch, json_put(object, "inputs", json_array()), signature->inputs.items, signature->inputs.count);
  describe_ports(scratch, json_put(object, "outputs", json_array()), signature->outputs.items,
                 signature->outputs.count);
  const json_t *defaulted = json_object_get(engine->about, "defaulted_inputs");
  json_put(object, "defaulted_inputs", defaulted ? json_deep_copy(defaulted) : json_array());
  json_put(object, "network", engine_network(engine) ? json_deep_copy(engine_network(engine)) : json_null());
  describe_profiles(json_put(object, "profiles", json_array()), signature);
  list_kernels(engine, keep_kernel, json_put(object, "kernels", json_array()));

  Bindings *bindings = bindings_create(scratch);
  int64_t most = 0;
  for (int profile = 0; profile < signature->profiles.count; ++profile)
    most = max_i64(most, activation_bytes(engine, profile, POINT_MAX, bindings));
  if (engine->bundle.data) describe_weights(scratch, json_put(object, "weights", json_array()), engine);
  json_put(object, "weight_bytes", json_integer(engine_weight_bytes(engine)));
  json_put(object, "activation_bytes", json_integer(activation_bytes(engine, 0, POINT_OPT, bindings)));
  json_put(object, "max_activation_bytes", json_integer(most));
  const json_t *quantisation = json_object_get(engine->about, "quantisation");
  json_put(object, "quantisation", quantisation ? json_deep_copy(quantisation) : json_null());
  const json_t *weights = json_object_get(engine->about, "weight_quantisation");
  json_put(object, "weight_quantisation", weights ? json_deep_copy(weights) : json_null());
  describe_buffers(json_put(object, "buffers", json_array()), engine, bindings);
  json_put(object, "verdict", json_deep_copy(json_field(engine->about, "verdict", JSON_OBJECT)));
  arena_close(scratch);
}
