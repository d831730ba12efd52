// Writes a network as an ONNX model, and puts into a build's options what ONNX cannot say.
#include <math.h>

#include "network/ports.h"

typedef Vec(NetworkPort) NetworkPorts;

typedef struct Draft {
  Emitter e;
  Nodes nodes;
  LayerList roots;
  NetworkPorts inputs, outputs;
  Composition composition;
} Draft;

// A parsed model keeps its opset, and so do ONNX nodes that were added one by one.
static int default_opset(const ferrule_network *network) {
  const int *parsed = network->source.onnx ? table_get_string(&network->source.onnx->opsets, "") : NULL;
  if (parsed) return *parsed;
  vec_each (layer, &network->layers) {
    if ((*layer)->opset && !*(*layer)->node.domain) return (*layer)->opset;
  }
  return NETWORK_OPSET;
}

// The sketch comes first, since it may show that the batch is implicit.
static void begin_draft(Draft *d, Arena *arena, ferrule_network *network, bool may_exchange) {
  if (!network->outputs.count)
    fail(FERRULE_INVALID_ARGUMENT, network->layers.count ? "the network has no outputs" : "the network is empty");
  vec_each (output, &network->outputs) {
    if (network->is_edited) value_resolve(*output);
    if ((*output)->producer) vec_push(arena, &d->roots, (*output)->producer);
  }
  vec_each (layer, &network->layers) {
    if (!(*layer)->outputs.count && !(*layer)->kind->role && !(*layer)->is_parsed) vec_push(arena, &d->roots, *layer);
  }
  d->e = emitter_for_model(arena, network, &d->nodes);
  d->e.model_opset = default_opset(network);
  if (!network->is_edited) return;
  vec_each (input, &network->inputs) vec_push(arena, &d->inputs, port_plan(&d->e, *input, may_exchange));
  vec_each (output, &network->outputs) vec_push(arena, &d->outputs, port_plan(&d->e, *output, may_exchange));
}

// ---- Names ----

static void give_symbol(Emitter *e, ferrule_value *value, const char *wanted) {
  if (value->draft == e->draft) return;
  value->draft = e->draft;
  value->emissions = 0;
  value->symbol = *wanted ? fresh_name(e, wanted) : "";
}

static void reserve_ports(Emitter *e, const NetworkPorts *ports) {
  vec_each (port, ports) {
    if (port->value->draft == e->draft) continue; // an input that is an output too
    if (!*port->name || table_get_string(&e->taken, port->name))
      fail(FERRULE_INVALID_ARGUMENT, "each input and output needs a name of its own, and '%s' is not one", port->name);
    if (!port_is_direct(port)) fresh_name(e, port->name);
    give_symbol(e, port->value, port_is_direct(port) ? port->name : arena_printf(e->arena, "%s (inside)", port->name));
  }
}

static void keep_initializer(Draft *d, Table *kept, ferrule_value *value) {
  if (!value->initializer || table_get_pointer(kept, value)) return;
  table_put_pointer(kept, value, value);
  give_symbol(&d->e, value, value_name(value));
  OnnxTensor tensor = *value->initializer;
  tensor.name = value->symbol;
  vec_push(d->e.arena, &d->e.initializers, tensor);
}

// Every value keeps its name unless another has it already.
static void name_values(Draft *d) {
  Emitter *e = &d->e;
  reserve_ports(e, &d->inputs);
  reserve_ports(e, &d->outputs);
  Table kept = {.arena = e->arena};
  vec_each (output, &e->network->outputs) keep_initializer(d, &kept, *output);
  const LayerList order = layers_in_order(e->arena, e->network, d->roots, false);
  vec_each (layer, &order) {
    const Values needs = layer_needs(e->arena, *layer);
    vec_each (need, &needs) keep_initializer(d, &kept, *need);
  }
  vec_each (layer, &e->network->layers) {
    vec_each (output, &(*layer)->outputs) give_symbol(e, *output, value_name(*output));
  }
}

// ---- The model ----

static void list_opsets(Draft *d) {
  Emitter *e = &d->e;
  Composition *c = &d->composition;
  c->source = e->network->source.onnx;
  if (c->source) compose_add_opsets_of(e->arena, c, c->source);
  use_domain(e, "", e->model_opset);
  vec_each (domain, &e->domains) {
    if (!c->source || !table_get_string(&c->source->opsets, domain->domain)) vec_push(e->arena, &c->opsets, *domain);
  }
}

static void account_for_ports(const Draft *d, const NetworkPorts *ports, json_t *object) {
  vec_each (port, ports) {
    if (port->view.format || port->view.count >= 0)
      view_write(json_put(object, port->name, json_object()), &port->view, port_declared(d->e.arena, port->value).rank);
  }
}

// What the engine's users must know of the network. docs/networks.md gives the fields.
static json_t *begin_account(Draft *d) {
  ferrule_network *network = d->e.network;
  json_t *account = json_own(d->e.arena, json_object());
  json_put(account, "name", json_text(network_get(network, "name").values));
  json_put(account, "max_batch",
           json_integer(d->e.lead ? max_i64(part_integer(&network->part, "max_batch", 1), 1) : 0));
  json_t *ports = json_put(account, "ports", json_object());
  account_for_ports(d, &d->inputs, ports);
  account_for_ports(d, &d->outputs, ports);
  d->e.weights = json_put(account, "weights", json_array());
  return account;
}

static void write_draft(Draft *d) {
  Emitter *e = &d->e;
  Vec(OnnxValue) inputs = {0}, outputs = {0};
  const json_t *account = begin_account(d);
  name_values(d);
  find_blocks(e, d->roots);
  vec_each (port, &d->inputs) vec_push(e->arena, &inputs, port_emit_input(e, port));
  emit_layers(e, d->roots, -1);
  vec_each (port, &d->outputs) vec_push(e->arena, &outputs, port_emit_output(e, port));
  d->composition.graph = (OnnxGraph){d->nodes.items, e->initializers.items, inputs.items,
                                     outputs.items,  d->nodes.count,        e->initializers.count,
                                     inputs.count,   outputs.count,         {0}};
  d->composition.account = json_encode(e->arena, account);
  list_opsets(d);
}

Bytes network_file(ferrule_network *network) {
  Arena *scratch = arena_open();
  Draft d = {0};
  network->is_edited = true;
  begin_draft(&d, scratch, network, false);
  write_draft(&d);
  const Bytes file = compose_file(&d.composition);
  arena_close(scratch);
  return file;
}

// ---- The options ----

// A node has one precision, for its arithmetic and its results: the widest that was asked for.
static const char *asked_precision(const ferrule_layer *layer) {
  DType widest = DTYPE_NONE;
  vec_each (setting, &layer->part.settings) {
    const ferrule_attribute *a = &setting->attribute;
    if (!a->kind ||
        (strcmp(a->name, "precision") != 0 && strncmp(a->name, "output_type.", strlen("output_type.")) != 0))
      continue;
    const DType type = (DType) * (const int64_t *)a->values;
    if (type == DTYPE_F32 || type == DTYPE_F16 || type == DTYPE_BF16)
      widest = widest ? common_type(widest, type) : type;
  }
  if (widest == DTYPE_F32) return part_integer(&layer->part.network->part, "allows_tf32", 0) ? "tf32" : "fp32";
  return widest == DTYPE_F16 ? "fp16" : widest == DTYPE_BF16 ? "bf16" : NULL;
}

static void set_pins(Arena *arena, const ferrule_network *network, Options *options) {
  vec_each (layer, &network->layers) {
    const char *precision = asked_precision(*layer);
    if (!precision) continue;
    options_set(options, "pin", arena_printf(arena, "%s=%s?", layer_name(*layer), precision));
    if (!(*layer)->is_parsed)
      options_set(options, "pin", arena_printf(arena, "%s [*]=%s?", layer_name(*layer), precision));
  }
}

static void set_range(Arena *arena, const ferrule_value *value, Options *options) {
  const Setting *range = part_find(&value->part, "range");
  const double *ends = range ? range->attribute.values : NULL;
  if (ends && options->quant.goal && (ends[0] || ends[1]))
    options_set(options, "dynamic_range", arena_printf(arena, "%s=%.9g", value->symbol, fmax(-ends[0], ends[1])));
}

// The layers read an input that is converted under another name, which a calibration cache does not have.
static void pass_range_inside(Arena *arena, const NetworkPort *port, Options *options) {
  const double limit =
      options->quant.goal && !port_is_direct(port) ? quant_given_range(&options->quant, port->name) : 0;
  if (limit) options_set(options, "dynamic_range", arena_printf(arena, "%s=%.9g", port->value->symbol, limit));
}

static void set_type(Arena *arena, const NetworkPort *port, const char *option, Options *options) {
  if (port->is_exchanged)
    options_set(options, option, arena_printf(arena, "%s=%s", port->name, dtype_name(port->outer)));
}

static void set_options(Draft *d, Options *options) {
  vec_each (port, &d->inputs) {
    if ((port->view.format || port->view.count >= 0) && (options->samples.count || options->fetch_count))
      fail(FERRULE_UNSUPPORTED, "input '%s' %s, so samples cannot be given for it: use a calibration cache", port->name,
           port->view.format ? "is not in the linear format" : "holds a shape");
    set_type(d->e.arena, port, "input_type", options);
    port_set_ranges(&d->e, port, options);
    pass_range_inside(d->e.arena, port, options);
    set_range(d->e.arena, port->value, options);
  }
  vec_each (port, &d->outputs) set_type(d->e.arena, port, "output_type", options);
  vec_each (layer, &d->e.network->layers) {
    vec_each (output, &(*layer)->outputs) set_range(d->e.arena, *output, options);
  }
}

Model network_model(Arena *arena, ferrule_network *network, Options *options) {
  Draft d = {0};
  network->is_edited |= part_integer(&network->part, "narrow_integers", 0) != 0;
  begin_draft(&d, arena, network, true);
  d.e.quant = &options->quant;
  set_pins(arena, network, options);
  Model model = network->source;
  if (network->is_edited) {
    options->ranges.items =
        arena_copy(arena, options->ranges.items, (size_t)options->ranges.count * sizeof(NamedRange));
    options->ranges.capacity = options->ranges.count;
    write_draft(&d);
    set_options(&d, options);
    model.name = model.onnx ? model.name : "the network";
    model.onnx = compose_model(arena, &d.composition, model.name);
    model.identity = digest_of(model.onnx->bytes.data, model.onnx->bytes.size);
  }
  network_forget_sketch(network); // the build needs the memory more
  return model;
}
