// Lowers a node that a plugin implements: hands it the attributes and the symbolic shapes, and makes an OP_PLUGIN.
#include "onnx/import/importer.h"
#include "onnx/operators/common/shorthand.h"
#include "onnx/operators/table.h"

typedef struct Inquiry {
  ferrule_plugin_node node; // first, so that the plugin's pointer is also this one's
  Lowering *l;
  Vec(Size) extents;
  DType *types; // of the outputs; DTYPE_NONE until one is set
  Shape *shapes;
  DType *converted; // for each input and then each output: the type that the plugin works in, or DTYPE_NONE
  int (*size_outputs)[MAX_RANK]; // for each axis of each output: 1 + the output that holds its extent, or 0
  Size workspace;
  Error error; // the first misuse
} Inquiry;

// ---- What the plugin may call. No failure may unwind through its frames, so each is an attempt. ----

typedef struct Request {
  Inquiry *inquiry;
  int64_t number;
  int32_t index, other;
  int64_t *least, *greatest;
  ferrule_extent a, b, result;
  const char *message;
  const ferrule_plugin_shape *shape;
} Request;

static ferrule_extent serve(void (*body)(void *), Request request) {
  if (request.inquiry->error.status == FERRULE_OK) attempt(body, &request, &request.inquiry->error);
  return request.result;
}

static ferrule_extent handle_of(Inquiry *inquiry, Size size) {
  vec_push(inquiry->l->arena, &inquiry->extents, size);
  return inquiry->extents.count;
}

static Size size_behind(const Inquiry *inquiry, ferrule_extent handle) {
  if (handle < 1 || handle > inquiry->extents.count)
    fail(FERRULE_INVALID_ARGUMENT, "the plugin used an extent that it was not given");
  return inquiry->extents.items[handle - 1];
}

static void make_constant(void *argument) {
  Request *r = argument;
  r->result = handle_of(r->inquiry, size_of(r->number));
}

static void make_combination(void *argument) {
  static Size (*const operations[])(Size, Size) = {size_add, size_sub, size_mul,  size_div,
                                                   size_min, size_max, size_less, size_equal};
  Request *r = argument;
  if (r->number < 0 || r->number >= COUNT_OF(operations))
    fail(FERRULE_INVALID_ARGUMENT, "the plugin used an unknown ferrule_extent_op");
  r->result =
      handle_of(r->inquiry, operations[r->number](size_behind(r->inquiry, r->a), size_behind(r->inquiry, r->b)));
}

static void add_check(void *argument) {
  const Request *r = argument;
  op_check(r->inquiry->l->g, size_behind(r->inquiry, r->a), "%s",
           r->message ? r->message : "the plugin refuses these shapes");
}

static void record_output(void *argument) {
  const Request *r = argument;
  const ferrule_plugin_shape *given = r->shape;
  if (r->number < 0 || r->number >= r->inquiry->l->output_count || !given || !dtype_is_valid(given->dtype) ||
      given->rank < 0 || (given->rank && !given->dims))
    fail(FERRULE_INVALID_ARGUMENT, "the plugin set an output that the node lacks, or gave it no valid type and shape");
  Shape shape = {0};
  for (int axis = 0; axis < given->rank; ++axis) {
    const Size extent = size_behind(r->inquiry, given->dims[axis]);
    op_check(r->inquiry->l->g, size_less(size_of(-1), extent), "the plugin gives an output a negative extent");
    shape_append(&shape, extent);
  }
  r->inquiry->types[r->number] = (DType)given->dtype;
  r->inquiry->shapes[r->number] = shape;
}

static void record_workspace(void *argument) {
  const Request *r = argument;
  r->inquiry->workspace = size_max(size_behind(r->inquiry, r->a), size_of(0));
}

static void find_bounds(void *argument) {
  const Request *r = argument;
  *r->least = size_lower_bound(size_behind(r->inquiry, r->a));
  *r->greatest = size_upper_bound(size_behind(r->inquiry, r->a));
}

static void find_element(void *argument) {
  Request *r = argument;
  if (r->number < 0 || r->number >= r->inquiry->node.input_count)
    fail(FERRULE_INVALID_ARGUMENT, "the plugin asked for an element of an input that the node lacks");
  const SizeList sizes =
      input_sizes(r->inquiry->l, (int)r->number, "a plugin's shape input", -MOST_EXTENT, MOST_EXTENT);
  if (r->index < 0 || r->index >= sizes.count)
    fail(FERRULE_INVALID_ARGUMENT, "the plugin asked for an element that its input lacks");
  r->result = handle_of(r->inquiry, sizes.items[r->index]);
}

static void record_conversion(void *argument) {
  const Request *r = argument;
  const ferrule_plugin_node *node = &r->inquiry->node;
  if (r->index < 0 || r->index >= node->input_count + node->output_count || !dtype_is_valid(r->number))
    fail(FERRULE_INVALID_ARGUMENT, "the plugin converted a tensor that the node lacks, or gave no valid type");
  r->inquiry->converted[r->index] = (DType)r->number;
}

static void record_size_output(void *argument) {
  const Request *r = argument;
  const int count = r->inquiry->node.output_count;
  if (r->index < 0 || r->index >= count || r->other < 0 || r->other >= count || r->number < 0 || r->number >= MAX_RANK)
    fail(FERRULE_INVALID_ARGUMENT, "the plugin gave a size output for an output or an axis that the node lacks");
  r->inquiry->size_outputs[r->index][r->number] = r->other + 1;
}

static void bounds(ferrule_plugin_node *node, ferrule_extent extent, int64_t *least, int64_t *greatest) {
  *least = *greatest = 0;
  serve(find_bounds, (Request){(Inquiry *)node, .a = extent, .least = least, .greatest = greatest});
}

static ferrule_extent element(ferrule_plugin_node *node, int32_t input, int32_t index) {
  return serve(find_element, (Request){(Inquiry *)node, .number = input, .index = index});
}

static void convert(ferrule_plugin_node *node, int32_t position, ferrule_dtype dtype) {
  serve(record_conversion, (Request){(Inquiry *)node, .number = dtype, .index = position});
}

static void declare_size_output(ferrule_plugin_node *node, int32_t output, int32_t axis, int32_t size_output) {
  serve(record_size_output, (Request){(Inquiry *)node, .number = axis, .index = output, .other = size_output});
}

static ferrule_extent constant(ferrule_plugin_node *node, int64_t value) {
  return serve(make_constant, (Request){(Inquiry *)node, .number = value});
}

static ferrule_extent combine(ferrule_plugin_node *node, ferrule_extent_op op, ferrule_extent a, ferrule_extent b) {
  return serve(make_combination, (Request){(Inquiry *)node, .number = op, .a = a, .b = b});
}

static void require(ferrule_plugin_node *node, ferrule_extent condition, const char *message) {
  serve(add_check, (Request){(Inquiry *)node, .a = condition, .message = message});
}

static void declare_output(ferrule_plugin_node *node, int32_t index, const ferrule_plugin_shape *shape) {
  serve(record_output, (Request){(Inquiry *)node, .number = index, .shape = shape});
}

static void declare_workspace(ferrule_plugin_node *node, ferrule_extent bytes) {
  serve(record_workspace, (Request){(Inquiry *)node, .a = bytes});
}

// ---- The node ----

static HostTensor attribute_as_tensor(Arena *arena, const OnnxAttribute *a) {
  switch (a->type) {
  case ATTRIBUTE_INT: return (HostTensor){.type = DTYPE_I64, .data = (void *)&a->integer};
  case ATTRIBUTE_FLOAT: return (HostTensor){.type = DTYPE_F32, .data = (void *)&a->real};
  case ATTRIBUTE_INTS: return (HostTensor){DTYPE_I64, 1, {a->count}, (void *)a->list};
  case ATTRIBUTE_FLOATS: return (HostTensor){DTYPE_F32, 1, {a->count}, (void *)a->list};
  case ATTRIBUTE_STRING: return (HostTensor){DTYPE_U8, 1, {(int64_t)strlen(a->string)}, (void *)a->string};
  case ATTRIBUTE_TENSOR: return tensor_decode(arena, a->tensor);
  default: fail(FERRULE_UNSUPPORTED, "attribute '%s' is of a kind that a plugin cannot take", a->name);
  }
}

static PluginUse *describe_use(Lowering *l, const ferrule_plugin *plugin) {
  PluginUse *use =
      arena_copy(l->arena, &(PluginUse){plugin->domain, plugin->op_type, plugin->version, {0}}, sizeof *use);
  for (int i = 0; i < l->state->node->attribute_count; ++i) {
    const char *name = l->state->node->attributes[i].name;
    const OnnxAttribute *attribute = read_any_attribute(l, name);
    if (!attribute) continue;
    const HostTensor tensor = attribute_as_tensor(l->arena, attribute);
    const int64_t *dims = arena_copy(l->arena, tensor.dims, sizeof tensor.dims);
    vec_push(l->arena, &use->attributes,
             (ferrule_tensor){name, (ferrule_dtype)tensor.type, tensor.rank, dims, tensor.data});
  }
  return use;
}

static ferrule_plugin_shape shape_for_plugin(Inquiry *inquiry, const Value *value) {
  ferrule_extent *dims = arena_new(inquiry->l->arena, ferrule_extent, value->shape.rank);
  for (int axis = 0; axis < value->shape.rank; ++axis) dims[axis] = handle_of(inquiry, value->shape.dims[axis]);
  return (ferrule_plugin_shape){(ferrule_dtype)value->type, value->shape.rank, dims};
}

// The first elements of an output, in the extents that the plugin wrote. `sizes` keeps those that have been read.
static Value *trimmed(const Inquiry *inquiry, const Node *node, int index, Size *sizes) {
  Graph *g = inquiry->l->g;
  Value *whole = node->outputs[index];
  Shape shape = whole->shape;
  for (int axis = 0; axis < shape.rank; ++axis) {
    const int holder = inquiry->size_outputs[index][axis] - 1;
    if (holder < 0) continue;
    if (node->outputs[holder]->shape.rank || !dtype_is_integer(node->outputs[holder]->type))
      fail(FERRULE_INVALID_MODEL, "the plugin's output %d holds a size, and so must be an integer scalar", holder);
    if (size_is(sizes[holder], 0))
      op_read(g, node->outputs[holder], "a plugin's size", 0, min_i64(size_upper_bound(shape.dims[axis]), MOST_EXTENT),
              &sizes[holder]);
    op_check(g, size_less(sizes[holder], size_plus(shape.dims[axis], 1)),
             "the plugin gives a size above its own bound");
    shape.dims[axis] = sizes[holder];
  }
  if (shape_same(&shape, &whole->shape)) return whole;
  return op_reshape(g, part_of(g, flatten_all(g, whole), 0, size_of(0), shape_count(&shape)), &shape);
}

const ferrule_plugin *plugin_for(const Importer *importer, const OnnxNode *node) {
  const ferrule_plugin *plugin = plugin_find(node->domain, node->op_type);
  if (plugin) return plugin;
  plugin = plugin_find(ANY_DOMAIN, node->op_type);
  if (!plugin || model_find_function(importer->model, node)) return NULL;
  const char *reason;
  const Operator *own =
      operator_find(&importer->operators, node->domain, node->op_type, opset_of(importer->model, NULL, node), &reason);
  return own && !(own->domain && !strcmp(own->domain, ANY_DOMAIN)) ? NULL : plugin;
}

void lower_plugin(Lowering *l, const ferrule_plugin *plugin) {
  l->state->flags = TAKES_STORAGE_TYPES;
  int count = l->input_count;
  while (count && !has_input(l, count - 1)) --count;
  if (!l->output_count) fail(FERRULE_INVALID_MODEL, "the node has no outputs");
  const PluginUse *use = describe_use(l, plugin);
  Value **operands = arena_new(l->arena, Value *, count);
  ferrule_plugin_shape *shapes = arena_new(l->arena, ferrule_plugin_shape, count);
  Inquiry inquiry = {.node = {sizeof inquiry.node, use->attributes.items, shapes, use->attributes.count, count,
                              l->output_count, constant, combine, require, declare_output, declare_workspace, plugin,
                              bounds, element, convert, declare_size_output},
                     .l = l,
                     .types = arena_new(l->arena, DType, l->output_count),
                     .shapes = arena_new(l->arena, Shape, l->output_count),
                     .converted = arena_new(l->arena, DType, count + l->output_count),
                     .size_outputs = arena_alloc(l->arena, (size_t)l->output_count, sizeof *inquiry.size_outputs)};
  for (int i = 0; i < count; ++i) {
    operands[i] = op_capture(l->g, narrow_to(l->g, input(l, i), declared_type(l, i)));
    shapes[i] = shape_for_plugin(&inquiry, operands[i]);
  }
  plugin_check(plugin, FERRULE_INVALID_MODEL, plugin->infer(&inquiry.node));
  if (inquiry.error.status != FERRULE_OK) fail(inquiry.error.status, "%s", inquiry.error.message);

  for (int i = 0; i < count; ++i)
    if (inquiry.converted[i]) operands[i] = op_cast(l->g, operands[i], inquiry.converted[i]);
  Node *node = node_create(l->g, OP_PLUGIN, operands, count, l->output_count);
  node->as.plugin = (PluginAttributes){use, inquiry.workspace};
  for (int i = 0; i < l->output_count; ++i) {
    if (!inquiry.types[i]) fail(FERRULE_INVALID_MODEL, "the plugin gives no output %d", i);
    const DType written = inquiry.converted[count + i];
    node_define_output(node, i, written ? written : inquiry.types[i], &inquiry.shapes[i]);
  }
  Size *sizes = arena_new(l->arena, Size, l->output_count);
  for (int i = 0; i < l->output_count; ++i) set_output_as(l, i, trimmed(&inquiry, node, i, sizes), inquiry.types[i]);
}
