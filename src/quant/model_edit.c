#include "quant/model_edit.h"

#include "base/integer.h"

enum { NAME_FIELD = 1, TENSOR_NAME_FIELD = 8 };                    // of attributes, values and opsets; of tensors
enum { OLDEST_TO_RAISE = 13, AXES_AS_INPUT = 18, FP8_OPSET = 19 }; // opsets
enum { IR_FOR_FREE_INITIALIZERS = 4, IR_FOR_FP8 = 9 };

const OnnxAttribute *node_attribute(const OnnxNode *node, const char *name) {
  for (int i = 0; i < node->attribute_count; ++i)
    if (!strcmp(node->attributes[i].name, name)) return &node->attributes[i];
  return NULL;
}

static Bytes graph_message(const OnnxModel *model) {
  Bytes graph = {0};
  for_each_field (field, model->bytes) {
    if (field.number == MODEL_GRAPH) graph = field_bytes(&field);
  }
  return graph;
}

ModelEdit *edit_begin(Arena *arena, const OnnxModel *model) {
  ModelEdit *edit = arena_new(arena, ModelEdit, 1);
  const int *opset = table_get_string(&model->opsets, "");
  *edit = (ModelEdit){arena, model, opset ? *opset : 0, opset ? *opset : 0, .names = onnx_tensor_names(arena, model)};
  edit->initializers.arena = edit->messages.arena = edit->constants.arena = arena;
  for (int i = 0; i < model->graph.initializer_count; ++i)
    table_put_string(&edit->initializers, model->graph.initializers[i].name, &model->graph.initializers[i]);
  for_each_field (field, graph_message(model)) {
    if (field.number != GRAPH_NODE) continue;
    for_each_field (part, field.bytes) {
      if (part.number == NODE_OUTPUT)
        table_put_string(&edit->messages, field_string(arena, &part), arena_copy(arena, &field.bytes, sizeof(Bytes)));
    }
  }
  return edit;
}

// Between opsets 13 and 19 only reductions, Split and RoiAlign changed what an existing node means.
void edit_raise_opset(ModelEdit *edit, int opset) {
  if (edit->opset >= opset) return;
  ensure(opset <= FP8_OPSET);
  const OnnxGraph *graph = &edit->model->graph;
  bool simple = edit->opset >= OLDEST_TO_RAISE && !edit->model->functions.count;
  for (const OnnxNode *node = graph->nodes; edit->opset < AXES_AS_INPUT && node < graph->nodes + graph->node_count;
       ++node) {
    simple &= strcmp(node->op_type, "RoiAlign") != 0 || node_attribute(node, "coordinate_transformation_mode");
    for (int i = 0; i < node->attribute_count; ++i) simple &= !node->attributes[i].graph;
  }
  if (!simple)
    fail(FERRULE_UNSUPPORTED,
         "FP8 needs opset %d, and this model cannot be raised from %d; export it again at that opset", opset,
         edit->opset);
  edit->opset = opset;
}

const char *edit_fresh_name(ModelEdit *edit, const char *base, const char *role) {
  const char *name = arena_printf(edit->arena, "%s_%s", base, role);
  for (int n = 2; table_get_string(&edit->names, name); ++n)
    name = arena_printf(edit->arena, "%s_%s_%d", base, role, n);
  table_put_string(&edit->names, name, name);
  return name;
}

const char *edit_add_constant(ModelEdit *edit, const char *base, const char *role, DType type, int rank,
                              const int64_t *dims, const void *data) {
  size_t size = (size_t)dtype_bytes(type);
  for (int axis = 0; axis < rank; ++axis) size *= (size_t)dims[axis];
  const char *name = edit_fresh_name(edit, base, role);
  proto_put_initializer(&edit->constants, name, type, rank, dims, (Bytes){data, size});
  return name;
}

const char *edit_add_node(ModelEdit *edit, const NewNode *given) {
  NewNode *node = arena_copy(edit->arena, given, sizeof *given);
  if (!node->output) node->output = edit_fresh_name(edit, node->inputs[0], node->op_type);
  Text message = {.arena = edit->arena};
  int count = 0;
  for (; count < COUNT_OF(node->inputs) && node->inputs[count]; ++count)
    proto_put_string(&message, NODE_INPUT, node->inputs[count]);
  proto_put_string(&message, NODE_OUTPUT, node->output);
  proto_put_string(&message, NODE_NAME, edit_fresh_name(edit, node->output, "node"));
  proto_put_string(&message, NODE_OP_TYPE, node->op_type);
  if (node->attribute) proto_put_int_attribute(&message, node->attribute, node->value);
  if (node->domain) proto_put_string(&message, NODE_DOMAIN, node->domain);
  vec_push(edit->arena, &edit->nodes, (EditedNode){text_bytes(&message), NULL, node->inputs, &node->output, count, 1});
  return node->output;
}

// Returns the attribute that has become an input, or NULL.
static const char *raise_node(ModelEdit *edit, const OnnxNode *node, Text *message) {
  if (*node->domain || edit->first_opset >= AXES_AS_INPUT || edit->opset < AXES_AS_INPUT) return NULL;
  if (!strcmp(node->op_type, "Split") && (node->input_count < 2 || !*node->inputs[1]))
    proto_put_int_attribute(message, "num_outputs", node->output_count);
  const OnnxAttribute *axes = node_attribute(node, "axes");
  if (!axes || strncmp(node->op_type, "Reduce", strlen("Reduce")) != 0) return NULL;
  proto_put_string(
      message, NODE_INPUT,
      edit_add_constant(edit, node->outputs[0], "axes", DTYPE_I64, 1, &(int64_t){axes->count}, axes->list));
  return "axes";
}

void edit_keep_node(ModelEdit *edit, const NodeEdit *change) {
  const OnnxNode *node = change->node;
  const Bytes *original = NULL;
  for (int i = 0; !original && i < node->output_count; ++i)
    if (*node->outputs[i]) original = table_get_string(&edit->messages, node->outputs[i]);
  if (!original) return;
  const char **outputs =
      arena_copy(edit->arena, (const void *)node->outputs, (size_t)node->output_count * sizeof *outputs);
  if (change->output) outputs[0] = change->output;
  Text message = {.arena = edit->arena};
  for (int i = 0; i < node->input_count; ++i) proto_put_string(&message, NODE_INPUT, change->inputs[i]);
  const char *moved = raise_node(edit, node, &message), *without = moved ? moved : change->without;
  for (int i = 0; i < node->output_count; ++i) proto_put_string(&message, NODE_OUTPUT, outputs[i]);
  for_each_field (field, *original) {
    const bool left_out = field.number == NODE_ATTRIBUTE && without &&
                          !strcmp(message_string(edit->arena, field.bytes, NAME_FIELD), without);
    if (field.number != NODE_INPUT && field.number != NODE_OUTPUT && !left_out) proto_put_field(&message, &field);
  }
  vec_push(edit->arena, &edit->nodes,
           (EditedNode){text_bytes(&message), node, change->inputs, outputs, node->input_count, node->output_count});
}

// ---- Saving ----

// Empties the nodes that nothing reads, and returns the names that are read.
static Table find_live(ModelEdit *edit) {
  const OnnxGraph *graph = &edit->model->graph;
  Table live = {.arena = edit->arena};
  for (int i = 0; i < graph->output_count; ++i) table_put_string(&live, graph->outputs[i].name, edit);
  for (int n = edit->nodes.count - 1; n >= 0; --n) {
    EditedNode *node = &edit->nodes.items[n];
    bool read = false;
    for (int i = 0; i < node->output_count; ++i) read |= *node->outputs[i] && table_get_string(&live, node->outputs[i]);
    if (!read) node->message.size = 0;
    for (int i = 0; read && i < node->input_count; ++i) table_put_string(&live, node->inputs[i], edit);
    for (int i = 0; read && node->original && i < node->original->attribute_count; ++i) {
      const OnnxGraph *body = node->original->attributes[i].graph;
      for (int j = 0; body && j < body->outer_names.count; ++j)
        table_put_string(&live, body->outer_names.items[j], edit);
    }
  }
  return live;
}

static void write_graph(ModelEdit *edit, Text *graph) {
  const Table live = find_live(edit);
  vec_each (node, &edit->nodes) {
    if (node->message.size) proto_put_bytes(graph, GRAPH_NODE, node->message);
  }
  if (edit->constants.length) text_append(graph, edit->constants.chars, edit->constants.length);
  for_each_field (field, graph_message(edit->model)) {
    const bool named =
        field.number == GRAPH_INITIALIZER || field.number == GRAPH_INPUT || field.number == GRAPH_VALUE_INFO;
    const char *name = named ? message_string(edit->arena, field.bytes,
                                              field.number == GRAPH_INITIALIZER ? TENSOR_NAME_FIELD : NAME_FIELD)
                             : "";
    const OnnxTensor *tensor = table_get_string(&edit->initializers, name);
    if (field.number == GRAPH_NODE ||
        (named && !table_get_string(&live, name) && (tensor || field.number != GRAPH_INPUT)))
      continue;
    if (field.number == GRAPH_INITIALIZER && tensor && tensor->raw.data)
      proto_put_initializer(graph, name, tensor->type, tensor->rank, tensor->dims, tensor->raw);
    else
      proto_put_field(graph, &field);
  }
}

void edit_save(ModelEdit *edit, const char *path) {
  Text graph = {.arena = edit->arena}, model = graph;
  write_graph(edit, &graph);
  for_each_field (field, edit->model->bytes) {
    const char *domain = field.number == MODEL_OPSET ? message_string(edit->arena, field.bytes, NAME_FIELD) : "?";
    if (field.number == MODEL_IR_VERSION)
      proto_put_int(&model, field.number,
                    max_i64(field_int(&field), edit->opset >= FP8_OPSET ? IR_FOR_FP8 : IR_FOR_FREE_INITIALIZERS));
    else if (field.number == MODEL_GRAPH)
      proto_put_bytes(&model, field.number, text_bytes(&graph));
    else if (!*domain || !strcmp(domain, "ai.onnx"))
      proto_put_opset(&model, domain, edit->opset);
    else
      proto_put_field(&model, &field);
  }
  if (edit->extra_domain && !table_get_string(&edit->model->opsets, edit->extra_domain))
    proto_put_opset(&model, edit->extra_domain, 1);
  if (model.length > INT32_MAX)
    fail(FERRULE_LIMIT_EXCEEDED, "the model would take more than the 2 GB that one ONNX file can hold");
  const Bytes whole = text_bytes(&model);
  file_replace(path, &whole, 1, true);
}
