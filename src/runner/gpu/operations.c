// The graph's operations as launches of the runner's kernels.
#include <math.h>

#include "ir/composites/attention.h"
#include "runner/gpu/gpu.h"

// A block of a map takes at least this many elements, and so many blocks keep any card busy.
enum { BLOCK_ELEMENTS = 4 * RUNNER_THREADS, MOST_BLOCKS = 1 << 13 };
enum { LEAST_TILED_ROWS = 8, MOST_SCORES = 64 << 20 };

static int64_t blocks_for(int64_t count, int64_t each) { return min_i64(ceil_div(count, each), MOST_BLOCKS); }

// Merges the axes that every tensor can walk with one stride, and returns the space that is left.
static RunnerSpace merge_axes(Tensor *tensors, int count) {
  for (int axis = tensors->rank - 2; axis >= 0; --axis) {
    bool can = true;
    for (int i = 0; i < count; ++i) can &= tensor_can_merge(&tensors[i], axis);
    for (int i = 0; can && i < count; ++i) tensor_merge(&tensors[i], axis);
  }
  RunnerSpace space = {.rank = tensors->rank, .count = tensor_count(tensors)};
  for (int axis = 0; axis < space.rank; ++axis) space.dims[axis] = tensors->dims[axis];
  return space;
}

static RunnerOperand operand_at(DeviceAddress address, const Tensor *x) {
  RunnerOperand operand = {.address = address, .type = (i32)x->type, .bytes = dtype_bytes(x->type)};
  for (int axis = 0; axis < x->rank; ++axis) operand.strides[axis] = x->strides[axis];
  return operand;
}

static bool is_one_host_number(const Tensor *x) {
  const Tensor distinct = tensor_without_repeats(*x);
  return !is_on_device_alone(x) && tensor_count(&distinct) == 1;
}

// ---- Maps ----

void offload_map(Offload *o, RunnerMap map, const Tensor *inputs, int count, const Tensor *y) {
  const bool moves = map.function == MAP_COPY || map.function == MAP_GATHER;
  Tensor all[4] = {*y};
  for (int i = 0; i < count; ++i) all[i + 1] = inputs[i];
  if (map.function == MAP_GATHER) {
    // `through` is the indexed axis, along which the indices do the walking.
    map.extent = inputs[0].dims[map.through];
    map.stride = inputs[0].strides[map.through];
    all[1].dims[map.through] = y->dims[map.through];
    all[1].strides[map.through] = 0;
  }
  map.space = merge_axes(all, count + 1);
  map.y = operand_at(offload_read(o, y, 0), &all[0]);
  for (int i = 0; i < count; ++i) {
    if (!moves && is_one_host_number(&inputs[i]))
      map.x[i].uniform = (f32)element_get_double(inputs[i].type, inputs[i].data, 0);
    else
      map.x[i] = operand_at(offload_read(o, &inputs[i], i), &all[i + 1]);
  }
  gpu_launch(o->gpu, RUN_MAP, blocks_for(map.space.count, BLOCK_ELEMENTS), &map);
}

void offload_copy(Offload *o, const Tensor *x, const Tensor *y) {
  offload_map(o, (RunnerMap){.function = MAP_COPY}, x, 1, y);
}

Tensor offload_dense(Offload *o, const Tensor *x) {
  if (tensor_is_dense(x)) return *x;
  const Tensor y = offload_new(o, x->type, x);
  offload_copy(o, x, &y);
  return y;
}

static void binary(Offload *o, ScalarOp op, Tensor a, Tensor b, const Tensor *y) {
  offload_map(o, (RunnerMap){.function = (i32)op}, (Tensor[]){a, b}, 2, y);
}

void offload_magnitude(Offload *o, const Tensor *x, DeviceAddress largest) {
  Tensor distinct = tensor_without_repeats(*x);
  RunnerMap map = {.space = merge_axes(&distinct, 1), .y.address = largest};
  map.x[0] = operand_at(offload_read(o, x, 0), &distinct);
  gpu_launch(o->gpu, RUN_MAGNITUDE, blocks_for(map.space.count, 8 * (int64_t)BLOCK_ELEMENTS), &map);
}

// ---- Reductions ----

void offload_reduce(Offload *o, const Tensor *x, Reduction kind, const Tensor *y) {
  Tensor kept = *x, reduced = *x;
  for (int axis = 0; axis < x->rank; ++axis) (y->dims[axis] == 1 ? &kept : &reduced)->dims[axis] = 1;
  RunnerReduce reduce = {
      .kept = merge_axes(&kept, 1), .reduced = merge_axes(&reduced, 1), .kind = (i32)kind, .lanes = 1};
  reduce.x = operand_at(offload_read(o, x, 0), &kept);
  reduce.y = offload_read(o, y, 0);
  for (int axis = 0; axis < reduced.rank; ++axis) reduce.steps[axis] = reduced.strides[axis];
  // Where neighbouring results read neighbouring elements, lanes are only wanted to fill the card.
  const bool along_rows = reduced.rank && reduced.strides[reduced.rank - 1] == 1;
  while (reduce.lanes < RUNNER_THREADS && 8 * (int64_t)reduce.lanes <= reduce.reduced.count &&
         (along_rows || reduce.kept.count * reduce.lanes < (int64_t)MOST_BLOCKS * 32))
    reduce.lanes *= 2;
  gpu_launch(o->gpu, RUN_REDUCE, ceil_div(reduce.kept.count * reduce.lanes, RUNNER_THREADS), &reduce);
}

static Tensor reduce_and_spread(Offload *o, const Tensor *x, Reduction kind, int axis) {
  Tensor shape = *x;
  shape.dims[axis] = 1;
  const Tensor y = offload_new(o, DTYPE_F32, &shape);
  offload_reduce(o, x, kind, &y);
  return tensor_spread(y, x);
}

Tensor offload_softmax(Offload *o, const Tensor *x, int axis, const Tensor *y) {
  const Tensor largest = reduce_and_spread(o, x, REDUCE_MAX, axis);
  binary(o, SCALAR_SUB, *x, largest, y);
  offload_map(o, (RunnerMap){.function = SCALAR_EXP}, y, 1, y);
  binary(o, SCALAR_DIV, *y, reduce_and_spread(o, y, REDUCE_SUM, axis), y);
  return largest;
}

// ---- Products ----

static void launch_tiles(Offload *o, const RunnerProduct *product) {
  gpu_launch(o->gpu, RUN_PRODUCT,
             product->batch.count * ceil_div(product->rows, RUNNER_TILE) * ceil_div(product->columns, RUNNER_TILE),
             product);
}

void offload_matmul(Offload *o, const Tensor *a, const Tensor *b, Arithmetic arithmetic, const Tensor *y) {
  const int rank = y->rank - 2;
  Tensor batches[] = {*a, *b};
  batches[0].rank = batches[1].rank = rank;
  RunnerProduct product = {.batch = merge_axes(batches, 2),
                           .row_stride = a->strides[rank],
                           .a_depth_stride = a->strides[rank + 1],
                           .b_depth_stride = b->strides[rank],
                           .column_stride = b->strides[rank + 1],
                           .rows = a->dims[rank],
                           .columns = b->dims[rank + 1],
                           .depth = b->dims[rank],
                           .y = offload_read(o, y, 0),
                           .arithmetic = (i32)arithmetic};
  product.a = operand_at(offload_read(o, a, 0), &batches[0]);
  product.b = operand_at(offload_read(o, b, 1), &batches[1]);
  launch_tiles(o, &product);
}

static RunnerWindow window_now(const Offload *o, const Window *window, const Tensor *x, const Tensor *y) {
  RunnerWindow now = {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {0}, 0};
  for (int axis = 0, at = RUNNER_SPATIAL - window->rank; axis < window->rank; ++axis, ++at) {
    now.input[at] = (i32)x->dims[axis + 2];
    now.output[at] = (i32)y->dims[axis + 2];
    now.taps[at] = (i32)window->taps[axis];
    now.stride[at] = (i32)window->stride[axis];
    now.dilation[at] = (i32)window->dilation[axis];
    now.before[at] = (i32)size_eval(window->before[axis], o->machine->bindings);
  }
  return now;
}

void offload_window(Offload *o, const Node *node, const Tensor *inputs, Arithmetic arithmetic, const Tensor *y) {
  const bool pools = node->op == OP_WINDOW;
  const Tensor x = offload_dense(o, &inputs[0]);
  const int64_t groups = pools ? x.dims[1] : node->as.conv.groups;
  RunnerProduct product = {.batch = {.count = groups},
                           .b.address = offload_read(o, &x, 0),
                           .rows = y->dims[1] / groups,
                           .columns = tensor_count(y) / y->dims[1],
                           .y = offload_read(o, y, 0),
                           .arithmetic = (i32)arithmetic,
                           .convolves = true,
                           .takes_largest = pools && node->as.pool.kind == REDUCE_MAX,
                           .window = window_now(o, pools ? &node->as.pool.window : &node->as.conv.window, &x, y)};
  product.depth = x.dims[1] / groups * product.window.taps[0] * product.window.taps[1] * product.window.taps[2];
  if (!pools) {
    const Tensor filters = offload_dense(o, &inputs[1]);
    product.a.address = offload_read(o, &filters, 1);
    product.window.transposed = node->as.conv.transposed;
  }
  if (product.rows >= LEAST_TILED_ROWS)
    launch_tiles(o, &product);
  else
    gpu_launch(o->gpu, RUN_WINDOW, blocks_for(tensor_count(y), RUNNER_THREADS), &product);
}

// ---- Attention, with the heads as two axes: [B, G, H / G, L, ...] ----

enum { QUERY_AXIS = 3, KEY_AXIS = 4 };

// Whether query i may see key j depends on j - i alone, so one row of flags serves them all.
static Tensor visible_keys(Offload *o, const AttentionAttributes *as, const Tensor *scores, int64_t first_query) {
  Bindings *bindings = o->machine->bindings;
  const int64_t last = as->causal ? checked_add(size_eval(as->causal_offset, bindings), first_query) : INT64_MAX;
  const int64_t first = as->windowed ? checked_add(size_eval(as->window_offset, bindings), first_query) : INT64_MIN;
  const int64_t queries = scores->dims[QUERY_AXIS], count = queries + scores->dims[KEY_AXIS];
  Tensor flags = *scores;
  flags.type = DTYPE_BOOL;
  flags.storage = memory_allocate(o->machine->memory, count, 1);
  for (int64_t i = 0; i < count; ++i) flags.storage->data[i] = (char)(i - queries >= first && i - queries <= last);
  flags.data = flags.storage->data + queries;
  memset(flags.strides, 0, sizeof flags.strides);
  flags.strides[QUERY_AXIS] = -1;
  flags.strides[KEY_AXIS] = 1;
  return flags;
}

static void select_into(Offload *o, Tensor condition, Tensor if_true, Tensor if_false, const Tensor *y) {
  offload_map(o, (RunnerMap){.function = MAP_SELECT}, (Tensor[]){condition, if_true, if_false}, 3, y);
}

// `parts` are the queries, the transposed keys, the values, and any mask and flags of what is kept.
static void attend(Offload *o, const Node *node, const Tensor *parts, int64_t first, Arithmetic arithmetic,
                   const Tensor *y) {
  const AttentionAttributes *as = &node->as.attention;
  Memory *memory = o->machine->memory;
  Tensor shape = parts[0];
  shape.dims[KEY_AXIS] = parts[1].dims[KEY_AXIS];
  const Tensor scores = offload_new(o, DTYPE_F32, &shape),
               hidden = tensor_uniform(memory, DTYPE_F32, -INFINITY, &shape);
  offload_matmul(o, &parts[0], &parts[1], arithmetic, &scores);
  binary(o, SCALAR_MUL, scores, tensor_uniform(memory, DTYPE_F32, as->scale, &shape), &scores);
  if (attention_input(node, ATTENTION_MASK)) binary(o, SCALAR_ADD, scores, parts[3], &scores);
  if (attention_input(node, ATTENTION_KEPT)) select_into(o, parts[4], scores, parts[3], &scores);
  if (as->causal || as->windowed) select_into(o, visible_keys(o, as, &scores, first), scores, hidden, &scores);
  const Tensor largest = offload_softmax(o, &scores, KEY_AXIS, &scores);
  if (as->zero_masked_rows) {
    const Tensor masked = offload_new(o, DTYPE_BOOL, &shape);
    binary(o, SCALAR_EQ, largest, hidden, &masked);
    select_into(o, masked, tensor_uniform(memory, DTYPE_F32, 0, &shape), scores, &scores);
  }
  const Tensor results = offload_new(o, DTYPE_F32, y);
  offload_matmul(o, &scores, &parts[2], arithmetic, &results);
  offload_copy(o, &results, y);
}

static Tensor for_each_query_head(Tensor x, int64_t heads) {
  x = tensor_split_axis(x, 1, x.dims[1]);
  x.dims[2] = heads / x.dims[1];
  x.strides[2] = 0;
  return x;
}

static Tensor some_queries(Tensor x, int64_t first, int64_t count, int64_t groups) {
  return tensor_split_axis(tensor_slice(x, 2, first, count), 1, groups);
}

void offload_attention(Offload *o, const Node *node, const Tensor *inputs, Arithmetic arithmetic, const Tensor *y) {
  const int64_t heads = y->dims[1], length = y->dims[2], groups = inputs[1].dims[1];
  const int64_t each = max_i64(RUNNER_TILE, MOST_SCORES / checked_mul(y->dims[0] * heads, inputs[1].dims[2]));
  for (int64_t first = 0; first < length; first += each) {
    const int64_t count = min_i64(each, length - first);
    const Tensor parts[] = {
        some_queries(inputs[0], first, count, groups),
        tensor_swap_axes(for_each_query_head(inputs[1], heads), QUERY_AXIS, KEY_AXIS),
        for_each_query_head(inputs[2], heads),
        some_queries(inputs[max_i64(attention_input_index(node, ATTENTION_MASK), 0)], first, count, groups),
        some_queries(inputs[max_i64(attention_input_index(node, ATTENTION_KEPT), 0)], first, count, groups)};
    const Tensor results = some_queries(*y, first, count, groups);
    const int mark = memory_mark(o->machine->memory);
    attend(o, node, parts, first, arithmetic, &results);
    memory_release_to(o->machine->memory, mark);
  }
}
