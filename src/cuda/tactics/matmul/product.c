#include "cuda/tactics/matmul/product.h"

static bool repeats_one_matrix(Value *matrices) {
  Strided walk;
  value_view_source(matrices, &walk);
  for (int axis = 0; axis < matrices->shape.rank - 2; ++axis)
    if (!size_is(matrices->shape.dims[axis], 1) && !size_is(walk.strides[axis], 0)) return false;
  return true;
}

static Weight weight_of(Value *value, int channel_axis) {
  const WeightForm form = weight_form(value);
  const bool in_blocks = form.quantised && channel_axis >= 0;
  return (Weight){value, form.type, in_blocks ? weight_block(value, channel_axis) : 0, form.has_zero_points};
}

static bool describe_matmul(Product *p) {
  Value *right = p->node->inputs[1];
  const int last = right->shape.rank - 1;
  const Size channels = right->shape.dims[last - 1], columns = right->shape.dims[last];
  p->column_axis = last;
  p->channels = size_is_constant(channels) ? channels.constant : 0;
  p->columns = size_is_constant(columns) ? columns.constant : 0;
  if (p->channels && p->columns && value_is_weight(right) && repeats_one_matrix(right))
    p->weight = weight_of(right, last - 1);
  return true;
}

enum { FARTHEST = 1 << 29, LONGEST_STRIDE = 1024 };

// How far from the origin a position along the axis can be.
static Size farthest_position(const ProductAxis *axis, Size input, Size output) {
  const Size padding = size_max(axis->before, size_times(axis->before, -1));
  return size_max(size_max(input, size_times(output, axis->stride)), padding);
}

static bool positions_fit(const ProductAxis *axis, Size input, Size output) {
  return axis->stride <= LONGEST_STRIDE && axis->dilation <= FARTHEST / LONGEST_STRIDE / axis->taps &&
         size_may_be_at_most(farthest_position(axis, input, output), FARTHEST);
}

void product_check_positions(Backend *backend, Group *group, const Product *p) {
  const Shape *input = &p->node->inputs[0]->shape, *output = &p->node->outputs[0]->shape;
  for (int axis = MAX_SPATIAL - p->spatial; axis < MAX_SPATIAL; ++axis)
    group_checks_at_most(backend, group,
                         farthest_position(&p->axes[axis], spatial_extent(input, axis), spatial_extent(output, axis)),
                         FARTHEST);
}

static bool describe_conv(Product *p) {
  const ConvAttributes *conv = &p->node->as.conv;
  const Window *window = &conv->window;
  Value *filters = p->node->inputs[1];
  if (!shape_is_constant(&filters->shape) || !value_is_weight(filters)) return false;
  const int64_t outer = filters->shape.dims[0].constant / conv->groups, inner = filters->shape.dims[1].constant;
  p->column_axis = 1;
  p->spatial = window->rank;
  p->transposed = conv->transposed;
  p->groups = conv->groups;
  p->channels = conv->transposed ? outer : inner;
  p->columns = conv->transposed ? inner : outer;
  p->weight = weight_of(filters, -1);
  for (int i = 0; i < window->rank; ++i) {
    const Size input = p->node->inputs[0]->shape.dims[2 + i], output = p->node->outputs[0]->shape.dims[2 + i];
    ProductAxis *axis = &p->axes[MAX_SPATIAL - window->rank + i];
    *axis = (ProductAxis){window->taps[i], window->stride[i], window->dilation[i], window->before[i]};
    if (!positions_fit(axis, input, output)) return false;
    if (axis->taps == 1) axis->dilation = 1;
    p->tap_count *= axis->taps;
    p->pointwise &= axis->taps == 1 && axis->stride == 1 && size_is(axis->before, 0) && size_same(input, output);
  }
  return true;
}

bool product_of(Node *node, Product *p) {
  if ((node->op != OP_MATMUL && node->op != OP_CONV) || node->outputs[0]->type != DTYPE_F32) return false;
  if (size_is(shape_count(&node->inputs[0]->shape), 0) || size_is(shape_count(&node->inputs[1]->shape), 0) ||
      size_is(shape_count(&node->outputs[0]->shape), 0))
    return false;
  *p = (Product){.node = node, .pointwise = true, .groups = 1, .tap_count = 1};
  for (int axis = 0; axis < MAX_SPATIAL; ++axis) p->axes[axis] = (ProductAxis){1, 1, 1, size_of(0)};
  return node->op == OP_MATMUL ? describe_matmul(p) : describe_conv(p);
}

bool product_is_plain(const Product *p) {
  for (int axis = 0; axis < MAX_SPATIAL; ++axis)
    if (!size_is_constant(p->axes[axis].before)) return false;
  return p->weight.value && p->groups == 1 && !p->transposed;
}

Size spatial_extent(const Shape *shape, int axis) {
  const int own = shape->rank - MAX_SPATIAL + axis;
  return own < 2 ? size_of(1) : shape->dims[own];
}

Size spatial_stride(const Shape *shape, const Placement *at, int axis) {
  const int own = shape->rank - MAX_SPATIAL + axis;
  return own < 2 ? size_of(0) : at->walk.strides[own];
}

bool matrix_has_rows_innermost(const Backend *backend, Value *matrix) {
  const int last = matrix->shape.rank - 1;
  Strided walk;
  value_view_source(matrix, &walk);
  const int64_t down = backend_typical(backend, walk.strides[last - 1]);
  return size_is(matrix->shape.dims[last], 1) ||
         (down > 0 && down < backend_typical(backend, walk.strides[last]) && !size_is(matrix->shape.dims[last - 1], 1));
}

// ---- Reading weights ----

void product_read(const Product *p, WeightField field, DType type, WeightTile tile, void *out) {
  const Shape *shape = &p->weight.value->shape;
  const int column_axis = p->spatial ? p->transposed : shape->rank - 1;
  const int channel_axis = p->spatial ? !p->transposed : shape->rank - 2;
  WeightPart part = {0};
  part.step[channel_axis] = field == WEIGHT_SCALES || field == WEIGHT_ZERO_POINTS ? p->weight.block : 1;
  Tensor to = {.type = type, .rank = shape->rank};
  for (int axis = 0; axis < to.rank; ++axis) to.dims[axis] = 1;
  to.dims[channel_axis] = to.strides[column_axis] = ceil_div(tile.channels, part.step[channel_axis]);
  to.strides[channel_axis] = 1;
  int64_t tap_stride = tile.columns * to.dims[channel_axis];
  for (int axis = p->spatial + 1; axis >= 2; tap_stride *= to.dims[axis--]) {
    to.dims[axis] = shape->dims[axis].constant;
    to.strides[axis] = tap_stride;
  }
  Arena *arena = arena_open();
  Memory *memory = memory_create(arena);
  // A transposed convolution keeps its groups along the axis of its channels, so each is read by itself.
  for (int64_t done = 0; done < tile.columns; done += to.dims[column_axis]) {
    const int64_t column = tile.column + done, group = p->transposed ? column / p->columns : 0;
    part.start[column_axis] = column - group * p->columns;
    part.start[channel_axis] = group * p->channels + tile.channel;
    to.dims[column_axis] = min_i64(tile.columns - done, shape->dims[column_axis].constant - part.start[column_axis]);
    to.data = (char *)out + done * to.strides[column_axis] * dtype_bytes(type);
    weight_read(memory, p->weight.value, field, &part, &to);
  }
  arena_close(arena);
}

const float *product_weights(Arena *arena, const Product *p) {
  const WeightTile all = {.columns = p->groups * p->columns, .channels = p->channels};
  float *weights = arena_new(arena, float, p->tap_count *all.columns *all.channels);
  product_read(p, WEIGHT_VALUES, DTYPE_F32, all, weights);
  return weights;
}

// ---- Sums ----

// Sums start from their bias, so a large one would round every product that is added to it.
static bool is_modest_row(Value *value, int column_axis) {
  enum { LARGEST_BIAS = 1024 };
  Strided walk;
  if (!value_constant_data(value, &walk) || !strided_is_constant(&walk, value->shape.rank)) return false;
  for (int axis = 0; axis < value->shape.rank; ++axis)
    if (axis != column_axis && !size_is(value->shape.dims[axis], 1) && !size_is(walk.strides[axis], 0)) return false;
  return weight_magnitude(value) <= LARGEST_BIAS;
}

typedef struct Growth {
  LinearSum sum;
  Node *nodes[2 * (MOST_PRODUCTS + MOST_BIASES)];
  int node_count;
  Group *const *owners;
  bool (*accepts)(const Product *first, const Product *second);
} Growth;

static bool absorb(Growth *g, Value *term) {
  LinearSum *sum = &g->sum;
  const Product *first = &sum->products[0];
  Node *node = term->node;
  if (is_modest_row(term, first->column_axis)) {
    if (sum->bias_count == MOST_BIASES || first->node->arithmetic == ARITHMETIC_I8) return false; // sums integers
    sum->biases[sum->bias_count++] = term;
    return true;
  }
  if (term->use_count != 1 || g->owners[node->id] || g->node_count >= COUNT_OF(g->nodes) - 1) return false;
  g->nodes[g->node_count++] = node;
  if (node_is_map(node, SCALAR_ADD)) return absorb(g, node->inputs[0]) && absorb(g, node->inputs[1]);
  if (sum->product_count == MOST_PRODUCTS || !g->accepts || node->op != first->node->op ||
      node->arithmetic != first->node->arithmetic)
    return false;
  Product *second = &sum->products[sum->product_count++];
  return product_of(node, second) && product_is_plain(second) && g->accepts(first, second);
}

LinearSum linear_sum_claim(Backend *backend, Group *group, Group *const *owners, const Product *first,
                           bool (*accepts)(const Product *first, const Product *second)) {
  Growth grown = {
      {.root = first->node->outputs[0], .products = {*first}, .product_count = 1}, {first->node}, 1, owners, accepts};
  while (grown.sum.root->use_count == 1 && grown.node_count < COUNT_OF(grown.nodes)) {
    const Use *use = grown.sum.root->uses;
    Growth larger = grown;
    if (!node_is_map(use->node, SCALAR_ADD) || owners[use->node->id] ||
        !absorb(&larger, use->node->inputs[!use->index]))
      break;
    larger.nodes[larger.node_count++] = use->node;
    larger.sum.root = use->node->outputs[0];
    grown = larger;
  }
  for (int i = 0; i < grown.node_count; ++i) group_add_node(backend, group, grown.nodes[i]);
  for (int i = 0; i < grown.sum.product_count; ++i) product_check_positions(backend, group, &grown.sum.products[i]);
  return grown.sum;
}

float linear_sum_bias(const LinearSum *sum, int64_t column) {
  float total = 0;
  for (int i = 0; i < sum->bias_count; ++i) {
    Strided walk;
    const float *data = value_constant_data(sum->biases[i], &walk);
    total += data[walk.offset.constant + column * walk.strides[sum->products[0].column_axis].constant];
  }
  return total;
}

void product_write_workspace(KernelWriter *k, int64_t sums, int64_t counters) {
  Plan *plan = k->backend->plan;
  const Address workspace = {.buffer = plan_add_buffer(plan, BUFFER_ACTIVATION, 0, size_of(sums * 4))};
  const Address arrivals = {.buffer = plan_add_buffer(plan, BUFFER_COUNTERS, 0, size_of(counters * 4))};
  kernel_address(k, "workspace", DTYPE_U32, workspace, ACCESS_WRITE);
  kernel_address(k, "arrivals", DTYPE_U32, arrivals, ACCESS_BOTH);
}
