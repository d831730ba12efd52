#include "network/emitter.h"

// ---- Drivers ----

static Emitter emitter_create(Arena *arena, ferrule_network *network, Nodes *nodes) {
  return (Emitter){.arena = arena,
                   .network = network,
                   .lead = network_lead(network),
                   .draft = ++network->drafts,
                   .nodes = nodes,
                   .taken.arena = arena,
                   .exits.arena = arena,
                   .named_weights.arena = arena};
}

Emitter emitter_for_sketch(ferrule_network *network, Nodes *nodes) {
  Emitter e = emitter_create(network->sketch_arena, network, nodes);
  e.is_sketch = true;
  return e;
}

Emitter emitter_for_model(Arena *arena, ferrule_network *network, Nodes *nodes) {
  return emitter_create(arena, network, nodes);
}

const char *layer_title(Arena *arena, const ferrule_layer *layer) {
  return arena_printf(arena, "layer '%s' (%s)", layer_name(layer),
                      layer->kind == &node_kind ? layer->node.op_type : layer->kind->name);
}

// A sketch's names need only differ from the values' keys, since each layer is lowered as soon as it is written.
Name fresh_name(Emitter *e, const char *wanted) {
  if (e->is_sketch) return arena_printf(e->arena, "(part %d)", e->parts++);
  int *uses = table_get_string(&e->taken, wanted);
  Name name = arena_string(e->arena, wanted);
  while (uses && table_get_string(&e->taken, name)) name = arena_printf(e->arena, "%s_%d", wanted, ++*uses);
  table_put_string(&e->taken, name, arena_new(e->arena, int, 1));
  return name;
}

Name symbol_of(const Emitter *e, const ferrule_value *value) { return e->is_sketch ? value->key : value->symbol; }

Name claim_symbol(Emitter *e, ferrule_value *value) {
  if (!e->is_sketch && value->emissions++ && *value->symbol) value->symbol = fresh_name(e, value->symbol);
  return symbol_of(e, value);
}

void begin_nodes(Emitter *e, const char *label) {
  e->label = label;
  e->first_node = e->nodes->count;
}

// The last node has the label itself, and those before it "LABEL [1]" and so on.
void end_nodes(Emitter *e) {
  for (int i = e->first_node; i < e->nodes->count; ++i)
    e->nodes->items[i].name =
        i == e->nodes->count - 1 ? e->label : arena_printf(e->arena, "%s [%d]", e->label, i - e->first_node + 1);
}

void emit_layer(Emitter *e, ferrule_layer *layer) {
  vec_each (input, &layer->inputs) {
    if (*input && !e->is_sketch && layer->kind != &node_kind) value_require(*input);
  }
  Cleanup note;
  note_push(&note, layer_title(e->arena, layer));
  if (e->lead && !layer->kind->takes_implicit_batch) REFUSE("it needs a network with an explicit batch");
  e->layer = layer;
  begin_nodes(e, layer_name(layer));
  layer->kind->emit(e);
  end_nodes(e);
  cleanup_pop(&note);
}

// ---- Attributes ----

bool is_set(const Emitter *e, const char *name) { return part_find(&e->layer->part, name); }

static const void *required(const Emitter *e, const char *name) {
  const ferrule_attribute attribute = layer_get(e->layer, name);
  if (!attribute.kind) REFUSE("attribute '%s' is not set", name);
  return attribute.values;
}

int64_t integer_of(const Emitter *e, const char *name) { return *(const int64_t *)required(e, name); }
double real_of(const Emitter *e, const char *name) { return *(const double *)required(e, name); }
const char *text_of(const Emitter *e, const char *name) { return required(e, name); }

List list_of(const Emitter *e, const char *name) {
  const ferrule_attribute attribute = layer_get(e->layer, name);
  if (attribute.count > MAX_RANK) REFUSE("attribute '%s' has more than %d numbers", name, MAX_RANK);
  List list = {.count = attribute.kind ? 0 : -1};
  for (int i = 0; i < attribute.count; ++i) {
    const int64_t number = ((const int64_t *)attribute.values)[i];
    if (number < -MOST_TENSOR_ELEMENTS || number > MOST_TENSOR_ELEMENTS)
      REFUSE("attribute '%s' holds %" PRId64, name, number);
    list_add(&list, number);
  }
  return list;
}

List required_list(const Emitter *e, const char *name, int count) {
  required(e, name);
  const List list = list_of(e, name);
  if (count >= 0 && list.count != count) REFUSE("attribute '%s' has %d numbers, not %d", name, list.count, count);
  return list;
}

int axis_of(const Emitter *e, const char *name, int rank) {
  const int64_t axis = integer_of(e, name);
  if (axis >= rank - e->lead || axis < e->lead - rank)
    REFUSE("attribute '%s' is %" PRId64 ", for a tensor of %d axes", name, axis, rank - e->lead);
  return (int)axis + (axis < 0 ? rank : e->lead);
}

List axes_of(const Emitter *e, const char *name, int rank) {
  const uint64_t mask = (uint64_t)integer_of(e, name);
  if (!mask || mask >> (rank - e->lead))
    REFUSE("attribute '%s' is the mask 0x%" PRIx64 ", for a tensor of %d axes", name, mask, rank - e->lead);
  List axes = {0};
  for (int axis = e->lead; axis < rank; ++axis)
    if (mask >> (axis - e->lead) & 1) list_add(&axes, axis);
  return axes;
}

// ---- Weights ----

static int64_t product_of(int count, const int64_t *numbers) {
  int64_t product = 1;
  for (int i = 0; i < count; ++i) product = checked_mul(product, numbers[i]);
  return product;
}

int64_t weights_count(const Emitter *e, const char *name) {
  const Setting *setting = part_find(&e->layer->part, name);
  const ferrule_tensor *weights = setting ? setting->attribute.values : NULL;
  return weights ? product_of(weights->rank, weights->dims) : 0;
}

static Name add_initializer(Emitter *e, Name name, DType type, List shape, const void *data) {
  if (shape.count > MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has at most %d axes", MAX_RANK);
  const size_t bytes = weights_bytes(type, product_of(shape.count, shape.items));
  OnnxTensor tensor = {.name = name, .type = type, .rank = shape.count, .raw = {bytes ? data : NULL, bytes}};
  memcpy(tensor.dims, shape.items, (size_t)shape.count * sizeof *tensor.dims);
  vec_push(e->arena, &e->initializers, tensor);
  return name;
}

// Weights that the user named are one initializer, however many layers have them.
static Name place_weights(Emitter *e, Setting *setting, List shape) {
  const ferrule_tensor *weights = setting->attribute.values;
  const char *given = e->is_sketch ? NULL : table_get_pointer(&e->network->weight_names, setting->origin);
  const Setting *twin = given ? table_get_string(&e->named_weights, given) : NULL;
  if (twin && twin->origin == setting->origin) return reshaped(e, twin->symbol, constant_list(e, shape));
  if (setting->draft == e->draft) return setting->symbol;
  setting->draft = e->draft;
  setting->symbol = fresh_name(e, given ? given : arena_printf(e->arena, "%s.%s", e->label, setting->attribute.name));
  if (given && strcmp(given, setting->symbol) != 0)
    REFUSE("its weights are named '%s', as something else in the network is", given);
  if (given) table_put_string(&e->named_weights, given, setting);
  if (e->weights) {
    json_t *entry = json_add(e->weights, json_object());
    json_put(entry, "layer", json_text(e->label));
    json_put(entry, "role", json_text(setting->attribute.name));
    json_put(entry, "name", json_text(setting->symbol));
  }
  return add_initializer(e, setting->symbol, (DType)weights->dtype, shape, weights->data);
}

Name weights_of(Emitter *e, const char *name, DType type, List shape) {
  for (int axis = 0; axis < shape.count; ++axis)
    if (shape.items[axis] < 0) REFUSE("the size of '%s' depends on an extent that varies", name);
  const int64_t given = weights_count(e, name), needed = product_of(shape.count, shape.items);
  Setting *setting = part_find(&e->layer->part, name);
  if (!setting || given != needed) REFUSE("'%s' has %" PRId64 " weights, but needs %" PRId64, name, given, needed);
  const Operand weights = {.name = place_weights(e, setting, shape),
                           .type = (DType)((const ferrule_tensor *)setting->attribute.values)->dtype};
  return type ? converted(e, weights, type) : weights.name;
}

// ---- Inputs and outputs ----

bool has_operand(const Emitter *e, int index) {
  return index < e->layer->inputs.count && e->layer->inputs.items[index];
}

Operand operand_at(const Emitter *e, int index) {
  if (!has_operand(e, index)) REFUSE("input %d is not set", index);
  const ferrule_value *value = e->layer->inputs.items[index];
  Operand x = {symbol_of(e, value), value->type, value->shape.rank, {0}};
  for (int axis = 0; axis < x.rank; ++axis)
    x.dims[axis] = size_is_constant(value->shape.dims[axis]) ? value->shape.dims[axis].constant : -1;
  return x;
}

Operand parameter_at(Emitter *e, int index) {
  Operand x = operand_at(e, index);
  if (!e->lead) return x;
  if (x.dims[0] != 1) REFUSE("input %d must be the same for the whole batch", index);
  x.name = NODE(e, "Squeeze", x.name, INTS(e, 0));
  memmove(x.dims, x.dims + 1, (size_t)--x.rank * sizeof *x.dims);
  return x;
}

List constant_elements(const Emitter *e, int index) {
  int count = 0;
  const Size *sizes = sketch_elements(e->network->sketch, e->layer->inputs.items[index]->key, &count);
  List list = {.count = sizes && count <= MAX_RANK ? count : -1};
  for (int i = 0; i < list.count; ++i) {
    list.items[i] = sizes[i].constant;
    if (!size_is_constant(sizes[i]) || list.items[i] < -MOST_TENSOR_ELEMENTS || list.items[i] > MOST_TENSOR_ELEMENTS)
      list.count = -1;
  }
  return list;
}

// Gives the value between the layer's nodes the result's name. Returns false if no node of the layer makes it.
static bool rename_result(const Emitter *e, Name old, Name name) {
  bool found = false;
  for (int n = e->first_node; n < e->nodes->count; ++n) {
    const OnnxNode *node = &e->nodes->items[n];
    for (int i = 0; found && i < node->input_count; ++i)
      if (node->inputs[i] == old) node->inputs[i] = name;
    for (int i = 0; i < node->output_count; ++i) {
      found |= node->outputs[i] == old;
      if (node->outputs[i] == old) node->outputs[i] = name;
    }
  }
  return found;
}

void set_result(Emitter *e, int index, Name name) {
  const Name symbol = claim_symbol(e, e->layer->outputs.items[index]);
  if (!rename_result(e, name, symbol)) rename_result(e, NODE(e, "Identity", name), symbol);
}

// ---- Nodes ----

Name add_node(Emitter *e, const char *op_type, const Name *inputs, int count) {
  while (count && !inputs[count - 1]) --count;
  OnnxNode node = {.name = e->label, .op_type = op_type, .overload = "", .domain = ""};
  if (e->model_opset != NETWORK_OPSET) node.opset = NETWORK_OPSET;
  node.inputs = arena_new(e->arena, Name, count);
  for (node.input_count = 0; node.input_count < count; ++node.input_count)
    node.inputs[node.input_count] = inputs[node.input_count] ? inputs[node.input_count] : "";
  node.outputs = arena_new(e->arena, Name, 1);
  node.outputs[node.output_count++] = fresh_name(e, arena_printf(e->arena, "%s %s", e->label, op_type));
  vec_push(e->arena, e->nodes, node);
  return node.outputs[0];
}

OnnxNode *node_of(const Emitter *e, Name name) {
  OnnxNode *node = &e->nodes->items[e->nodes->count - 1];
  while (!node->output_count || node->outputs[0] != name) ensure(node-- > e->nodes->items);
  return node;
}

static void *grown(Arena *arena, const void *items, int count, size_t size) {
  void *copy = arena_alloc(arena, (size_t)count + 1, size);
  return count ? memcpy(copy, items, (size_t)count * size) : copy;
}

Name with_attribute(Emitter *e, Name name, OnnxAttribute attribute) {
  OnnxNode *node = node_of(e, name);
  node->attributes = grown(e->arena, node->attributes, node->attribute_count, sizeof attribute);
  node->attributes[node->attribute_count++] = attribute;
  return name;
}

Name with_int(Emitter *e, Name node, const char *name, int64_t value) {
  return with_attribute(e, node, (OnnxAttribute){.name = name, .type = ATTRIBUTE_INT, .integer = value});
}

Name with_float(Emitter *e, Name node, const char *name, double value) {
  return with_attribute(e, node, (OnnxAttribute){.name = name, .type = ATTRIBUTE_FLOAT, .real = (float)value});
}

Name with_text(Emitter *e, Name node, const char *name, const char *value) {
  return with_attribute(e, node, (OnnxAttribute){.name = name, .type = ATTRIBUTE_STRING, .string = value});
}

Name with_list(Emitter *e, Name node, const char *name, List values) {
  const void *items = arena_copy(e->arena, values.items, sizeof values.items);
  return with_attribute(e, node,
                        (OnnxAttribute){.name = name, .type = ATTRIBUTE_INTS, .count = values.count, .list = items});
}

Name another_output(Emitter *e, Name name) {
  OnnxNode *node = node_of(e, name);
  node->outputs = grown(e->arena, (const void *)node->outputs, node->output_count, sizeof(Name));
  return node->outputs[node->output_count++] = fresh_name(e, name);
}

void use_domain(Emitter *e, const char *domain, int version) {
  vec_each (known, &e->domains) {
    if (!strcmp(known->domain, domain)) return;
  }
  vec_push(e->arena, &e->domains, (OnnxOpset){domain, version});
}

// ---- Shorthand ----

void list_add(List *list, int64_t number) {
  if (list->count == COUNT_OF(list->items)) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has at most %d axes", MAX_RANK);
  list->items[list->count++] = number;
}

List list_repeat(int count, int64_t number) {
  List list = {0};
  while (list.count < count) list_add(&list, number);
  return list;
}

List list_range(int first, int end) {
  List list = {0};
  for (int number = first; number < end; ++number) list_add(&list, number);
  return list;
}

List list_join(List a, List b) {
  for (int i = 0; i < b.count; ++i) list_add(&a, b.items[i]);
  return a;
}

static Name small_constant(Emitter *e, DType type, List shape, const void *data, size_t bytes) {
  const Name name = fresh_name(e, OWN_CONSTANT);
  return add_initializer(e, name, type, shape, arena_copy(e->arena, data, bytes));
}

Name constant_list(Emitter *e, List list) {
  return small_constant(e, DTYPE_I64, LIST_OF(list.count), list.items, (size_t)list.count * sizeof *list.items);
}

Name constant_integer(Emitter *e, int64_t number) {
  return small_constant(e, DTYPE_I64, (List){0}, &number, sizeof number);
}

Name constant_number(Emitter *e, DType type, double number) {
  int64_t element = 0;
  element_set_double(type, &element, 0, number);
  return small_constant(e, type, (List){0}, &element, sizeof element);
}

Name cast_to(Emitter *e, Name x, DType type) { return with_int(e, NODE(e, "Cast", x), "to", type); }
Name converted(Emitter *e, Operand x, DType type) { return x.type == type ? x.name : cast_to(e, x.name, type); }

Name transposed(Emitter *e, Name x, List order) {
  for (int axis = 0; axis < order.count; ++axis)
    if (order.items[axis] != axis) return with_list(e, NODE(e, "Transpose", x), "perm", order);
  return x;
}

Name axis_moved(Emitter *e, Name x, int rank, int from, int to) {
  List order = {0};
  for (int axis = 0, next = 0; axis < rank; ++axis) {
    next += axis != to && next == from;
    list_add(&order, axis == to ? from : next++);
  }
  return transposed(e, x, order);
}

Name reshaped(Emitter *e, Name x, Name shape) { return with_int(e, NODE(e, "Reshape", x, shape), "allowzero", 1); }

Name extents(Emitter *e, Name x, int first_axis, int end_axis) {
  return with_int(e, with_int(e, NODE(e, "Shape", x), "start", first_axis), "end", end_axis);
}

Name extent_at(Emitter *e, Name x, int axis) {
  const Name shape = NODE(e, "Shape", x);
  return NODE(e, "Gather", shape, constant_integer(e, axis));
}

Name joined(Emitter *e, int axis, const Name *parts, int count) {
  return with_int(e, add_node(e, "Concat", parts, count), "axis", axis);
}

Name counting_to(Emitter *e, Name end) { return NODE(e, "Range", constant_integer(e, 0), end, constant_integer(e, 1)); }

Name reduced(Emitter *e, const char *op_type, Name x, List axes, bool keep) {
  return with_int(e, NODE(e, op_type, x, constant_list(e, axes)), "keepdims", keep);
}

void assert_all(Emitter *e, Name condition, const char *message) {
  OnnxNode *node = node_of(e, with_text(e, NODE(e, "Assert", condition), "message", message));
  node->domain = "ferrule";
  node->opset = node->output_count = 0;
  use_domain(e, node->domain, 1);
}

// A float beats an integer, and otherwise the wider type wins. The two half types meet in float32.
DType common_type(DType a, DType b) {
  if (a == b) return a;
  if (dtype_is_float(a) != dtype_is_float(b)) return dtype_is_float(a) ? a : b;
  if (dtype_bytes(a) != dtype_bytes(b)) return dtype_bytes(a) > dtype_bytes(b) ? a : b;
  return dtype_is_float(a) ? DTYPE_F32 : dtype_bytes(a) < 4 ? DTYPE_I32 : DTYPE_I64;
}

Name for_whole_batch(Emitter *e, Operand x) {
  if (!e->lead || x.dims[0] != 1 || !e->network->inputs.count) return x.name;
  ferrule_value *first = e->network->inputs.items[0];
  value_require(first);
  const Name batch = extents(e, symbol_of(e, first), 0, 1);
  return NODE(e, "Expand", x.name, JOINED(e, 0, batch, constant_list(e, list_repeat(x.rank - 1, 1))));
}
