// The tactic for hopper_gemm.cuh: packs its weights, and writes the kernel and its launch.
// Results are stored straight from registers. On an H100, TMA stores, stores of whole lines and L2 eviction hints are
// no faster.
#include "cuda/tactics/matmul/hopper_gemm.h"

#include "cuda/tactics/norm/folded_norms.h"

// ---- Weights ----

int64_t gemm_padded_columns(const Gemm *gemm) {
  enum { COLUMN_MULTIPLE = 64 };
  return gemm->batched ? 0 : round_up(gemm->columns.constant, COLUMN_MULTIPLE);
}

static PackedLayout layout_of(const Gemm *gemm, int width, int step_bytes, int thread_bytes) {
  return (PackedLayout){.step_bytes = step_bytes,
                        .step_stride = gemm_padded_columns(gemm) * step_bytes,
                        .row_stride = step_bytes,
                        .swizzled = true,
                        .width = width,
                        .thread_bytes = thread_bytes,
                        .slab_groups = gemm->slabs.groups,
                        .slab_rows = gemm->slabs.tile_columns};
}

// Each tap of each product starts a step.
Bytes gemm_pack_weights(const Gemm *gemm, int width, int step_bytes, int thread_bytes) {
  const PackedLayout layout = layout_of(gemm, width, step_bytes, thread_bytes);
  Arena *scratch = arena_open();
  TapPlace *taps[MOST_PRODUCTS];
  int64_t depth = 0;
  for (int i = 0; i < gemm->sum.product_count; ++i) {
    const Product *p = &gemm->sum.products[i];
    const int64_t channels = gemm->slabs.groups ? gemm->slabs.channels : p->channels;
    taps[i] = arena_new(scratch, TapPlace, p->tap_count);
    for (int64_t tap = 0; tap < p->tap_count; ++tap) {
      taps[i][tap].byte = depth;
      depth += round_up(channels * dtype_bytes(gemm->format.storage), step_bytes);
    }
  }
  const size_t size = (size_t)(depth * gemm_padded_columns(gemm) + (int64_t)GEMM_WIDEST_TILE * step_bytes);
  uint8_t *bytes = arena_alloc(gemm->packed->arena, size, 1);
  for (int i = 0; i < gemm->sum.product_count; ++i)
    product_pack(&gemm->sum.products[i], gemm->format, &layout, taps[i], bytes);
  arena_close(scratch);
  return (Bytes){bytes, size};
}

const GemmPacked *gemm_pack(const Gemm *gemm, int width) {
  GemmPacked *packed = gemm->packed;
  if (packed->weights.size) return packed;
  const Slabs *slabs = &gemm->slabs;
  const Product *p = gemm->sum.products;
  const size_t count = (size_t)gemm->columns.constant + GEMM_WIDEST_TILE;
  float *bias = arena_new(packed->arena, float, count);
  for (int64_t column = 0; column < p->groups * p->columns; ++column)
    bias[slabs->groups ? column / slabs->columns * slabs->tile_columns + column % slabs->columns : column] =
        linear_sum_bias(&gemm->sum, column);
  packed->bias = (Bytes){(const uint8_t *)bias, count * sizeof *bias};
  // A slab's last step may reach into the next slab's channels.
  const int size = dtype_bytes(gemm->format.storage);
  if (slabs->groups > 1 || slabs->channels * size % gemm->step_bytes)
    packed->repair = repair_prepare(packed->arena, &gemm->sum, gemm->format);
  packed->layout = layout_of(gemm, width, gemm->step_bytes, gemm->additions.thread_bytes);
  packed->weights = gemm_pack_weights(gemm, width, gemm->step_bytes, gemm->additions.thread_bytes);
  return packed;
}

void gemm_note_packed(Backend *backend, const Gemm *gemm) {
  if (gemm->sum.product_count == 1 && !gemm->additions.thread_bytes)
    product_note_packed(backend, gemm->sum.products,
                        (PackedMatrix){gemm->packed->weights, gemm->format.storage, gemm->packed->layout});
}

// ---- Tensor maps ----

static TensorMap map_of(const Operand *input, const GemmParameters *p, int rank, Size inner_extent, int box_rows) {
  return (TensorMap){.base = placement_address(&input->at),
                     .element_bytes = p->element_bytes,
                     .rank = rank,
                     .round_to_tf32 = input->at.type == DTYPE_F32,
                     .swizzle_bytes = p->step_bytes,
                     .extents = {inner_extent},
                     .element_strides = {1, 1, 1, 1, 1},
                     .box = {p->step_bytes / p->element_bytes, box_rows}};
}

static void set_axis(TensorMap *map, int index, const Operand *input, Size extent, Size stride) {
  map->extents[index] = extent;
  map->strides[index] = tensor_map_stride(&input->at, extent, stride);
}

static int pooling(const GemmParameters *p, int axis) {
  return axis == AXIS_Z ? p->pool_z : axis == AXIS_Y && p->pool_y;
}

static TensorMap input_map(const Gemm *gemm, const Product *product, const Operand *input, const GemmParameters *p) {
  const Shape *shape = &input->value->shape;
  const int spatial = product->spatial == 3 ? 3 : 2;
  TensorMap map = map_of(input, p, product->pointwise ? 2 : spatial + 2, shape->dims[product->column_axis],
                         p->rows / gemm_lines(*p) + p->strip_reach);
  if (product->pointwise) {
    int axis = shape->rank - 1; // the innermost of the rows' axes that moves
    while (axis > 0 && (axis == product->column_axis || size_is(shape->dims[axis], 1))) --axis;
    set_axis(&map, 1, input, epilogue_rows(&gemm->epilogue), input->at.walk.strides[axis]);
    return map;
  }
  map.im2col = true;
  for (int i = 0; i < spatial; ++i) {
    const int axis = AXIS_X - i;
    set_axis(&map, 1 + i, input, spatial_extent(shape, axis), spatial_stride(shape, &input->at, axis));
    map.element_strides[1 + i] = product->transposed ? 1 : (int)product->axes[axis].stride << pooling(p, axis);
    map.lower_corner[i] = size_of(axis_corner(gemm_axis(product, axis), product->transposed));
    map.upper_corner[i] = size_plus(gemm_upper_corner(product, axis), i ? 0 : p->strip_gap);
  }
  set_axis(&map, 1 + spatial, input, shape->dims[0], input->at.walk.strides[0]);
  return map;
}

// The stride of an operand of a batch along the inner (0) or the outer (1) batch axes; 0 where it has none.
static Size batch_stride(const Gemm *gemm, const Operand *input, int which) {
  int axis = gemm_inner_batch_axis(gemm) - which;
  while (axis >= 0 && size_is(input->value->shape.dims[axis], 1)) --axis;
  return axis < 0 ? size_of(0) : input->at.walk.strides[axis];
}

static int batch_axes(const Gemm *gemm, const Operand *input) {
  return (size_is(batch_stride(gemm, input, 0), 0) ? 0 : 1) + (size_is(batch_stride(gemm, input, 1), 0) ? 0 : 2);
}

static Size inner_batches(const Gemm *gemm) {
  const int axis = gemm_inner_batch_axis(gemm);
  return axis < 0 ? size_of(1) : gemm->sum.root->shape.dims[axis];
}

static TensorMap batch_map(const Gemm *gemm, const Operand *input, const GemmParameters *p, int box_rows) {
  const Shape *shape = &input->value->shape;
  const int inner = input->demand.inner_axis, outer = 2 * shape->rank - 3 - inner;
  const Size batches[] = {inner_batches(gemm), shape_product(shape, 0, (int)max_i64(gemm_inner_batch_axis(gemm), 0))};
  TensorMap map = map_of(input, p, 4, shape->dims[inner], box_rows);
  set_axis(&map, 1, input, shape->dims[outer], input->at.walk.strides[outer]);
  for (int i = 0; i < 2; ++i) {
    set_axis(&map, 2 + i, input, batch_axes(gemm, input) >> i & 1 ? batches[i] : size_of(1),
             batch_stride(gemm, input, i));
    map.box[2 + i] = 1;
  }
  return map;
}

// Cuts the columns into runs of the width. A box then has the same pair of every run in a tile.
static void deal_columns(TensorMap *map, const GemmParameters *p) {
  for (int i = map->rank++; i > 1; --i)
    map->extents[i] = map->extents[i - 1], map->strides[i] = map->strides[i - 1], map->box[i] = map->box[i - 1];
  map->extents[1] = size_of(p->width), map->box[1] = 2;
  map->extents[2] = size_div(map->extents[2], map->extents[1]), map->box[2] = p->tiling.columns / p->width;
  map->strides[2] = size_times(map->strides[1], p->width);
}

// ---- The kernel ----

static void write_maps(KernelWriter *k, const Group *group, const GemmParameters *p) {
  const Gemm *gemm = group->detail;
  const int count = gemm->batched ? 2 : gemm->sum.product_count;
  const int b_rows = p->b_transposed ? p->step_bytes / p->element_bytes : p->tiling.columns >> p->tiling.paired;
  for (int i = 0; i < count; ++i) {
    const Operand *input = &group->inputs.items[i];
    TensorMap map = gemm->batched ? batch_map(gemm, input, p, i ? b_rows : p->rows)
                                  : input_map(gemm, &gemm->sum.products[i], input, p);
    if (i && p->b_dealt) deal_columns(&map, p);
    kernel_tensor_map(k, i ? "second" : "first", &map, ACCESS_READ);
  }
  text_printf(&k->functions, "DEVICE const TensorMap &second_map(const Arguments &args) { return args.%s; }\n\n",
              count > 1 ? "second" : "first");
}

static void write_sizes(KernelWriter *k, const Gemm *gemm, const GemmParameters *p) {
  static const char *const windows[] = {"depth", "height", "width"};
  static const char *const outputs[] = {"out_depth", "out_height", "out_width"};
  const Product *first = gemm->sum.products;
  const Size one = size_of(1);
  for (int i = 0; i < 3; ++i) {
    const Size kept = size_div(gemm_windows(first, AXIS_Z + i), size_of(1 + pooling(p, AXIS_Z + i)));
    const Size count = size_plus(kept, AXIS_Z + i == AXIS_X ? p->strip_gap : 0);
    kernel_size(k, windows[i], p->first.spatial || p->second.spatial ? count : one);
    kernel_size(k, outputs[i], p->transposed ? spatial_extent(&gemm->sum.root->shape, AXIS_Z + i) : one);
  }
  kernel_int(k, "rows", size_div(gemm_places(gemm, p->tiling.strips), size_of(gemm_lines(*p))));
  kernel_size(k, "columns", gemm->columns);
  const Size depth = first->node->inputs[0]->shape.dims[first->column_axis];
  kernel_size(k, "steps", p->batched ? size_ceil_div(depth, size_of(p->step_bytes / p->element_bytes)) : one);
  kernel_size(k, "batches", p->batched ? gemm_parts(gemm) : p->head ? gemm->additions.heads.sequences : one);
  kernel_size(k, "sequence", p->head ? gemm->additions.heads.rows : one);
  kernel_size(k, "inner_batches", p->batched ? inner_batches(gemm) : one);
}

// The step between the rows of a matrix whose columns are on that axis, or -1 if its other axes do not step as one.
static Size row_step(const Operand *operand, int column_axis) {
  const Shape *shape = &operand->value->shape;
  Size step = size_of(0), rows = size_of(1);
  for (int axis = shape->rank - 1; axis >= 0; --axis) {
    if (axis == column_axis || size_is(shape->dims[axis], 1)) continue;
    if (size_is(rows, 1)) step = operand->at.walk.strides[axis];
    if (!size_same(operand->at.walk.strides[axis], size_mul(step, rows))) return size_of(-1);
    rows = size_mul(rows, shape->dims[axis]);
  }
  return step;
}

bool have_same_rows(const Operand *a, int a_axis, const Operand *b, int b_axis) {
  const Size step = row_step(a, a_axis);
  return a->at.type == b->at.type && size_same(a->at.walk.offset, b->at.walk.offset) &&
         size_same(a->value->shape.dims[a_axis], b->value->shape.dims[b_axis]) &&
         size_same(shape_count(&a->value->shape), shape_count(&b->value->shape)) &&
         size_is(a->at.walk.strides[a_axis], 1) && size_is(b->at.walk.strides[b_axis], 1) && !size_is(step, -1) &&
         size_same(step, row_step(b, b_axis));
}

bool gemm_writes_rows_of(const Group *group, const Operand *operand, int column_axis) {
  const Gemm *gemm = group->detail;
  const Operand *output = group->outputs.items;
  if (gemm->batched || gemm->slabs.groups || gemm->sum.products[0].transposed || output->value->type != DTYPE_F32 ||
      beneath_views(operand->value) != output->value)
    return false;
  return operand->at.buffer == output->at.buffer &&
         have_same_rows(output, gemm->epilogue.column_axis, operand, column_axis);
}

KernelWriter *gemm_begin_kernel(Backend *backend, const char *name, const Group *group, const GemmParameters *given) {
  static const uint8_t nothing[16];
  static const GemmPacked unpacked = {.weights = {nothing, sizeof nothing}, .bias = {nothing, sizeof nothing}};
  const Gemm *gemm = group->detail;
  const GemmPacked *packed = gemm->batched ? &unpacked : gemm_pack(gemm, given->width);
  if (!gemm->batched) gemm_note_packed(backend, gemm);
  GemmParameters p = *given;
  if (p.batched) {
    p.a_batch_axes = batch_axes(gemm, &group->inputs.items[0]);
    p.b_batch_axes = batch_axes(gemm, &group->inputs.items[1]);
  }
  KernelWriter *k = kernel_begin(backend, name);
  kernel_parameters(k, "hopper_gemm_parameters.cuh", GemmParameters, "P", &p);
  write_maps(k, group, &p);
  write_sizes(k, gemm, &p);
  kernel_weights(k, "weights", DTYPE_U8, packed->weights);
  kernel_weights(k, "bias", DTYPE_F32, packed->bias);
  kernel_neighbours(k);
  wgmma_define(k, "mma", gemm->format, p.tiling.columns, false, p.b_transposed);
  const Epilogue epilogue = gemm_epilogue(gemm, &p);
  epilogue_write(k, group, &epilogue, p.width);
  repair_write(k, &packed->repair, gemm->sum.products, &group->inputs.items[0]);
  text_printf(&k->code, "typedef %s Sum;\n", device_type(format_sum_type(gemm->format)));
  k->launch.threads = p.threads;
  k->least_registers = p.entry_registers;
  return k;
}

static const char no_gate[] =
    "struct GateShared {};\n"
    "DEVICE const u8 *gate_weights(const Arguments &) { return nullptr; }\n"
    "DEVICE const f32 *gate_bias(const Arguments &) { return nullptr; }\n"
    "DEVICE void finish_gate(const Arguments &, int, int, const f32 *, GateShared &, EpilogueLoaded &) {}\n";

void gemm_finish_kernel(KernelWriter *k, Block *block, const Group *group, const Group *whole,
                        const GemmParameters *p) {
  Backend *backend = k->backend;
  const Gemm *gemm = group->detail;
  const Tiling *t = &p->tiling;
  text_printf(&k->code, "%s", p->gated ? "" : no_gate);
  if (group->folding) folding_write(k, group);
  text_printf(&k->code, "#include \"hopper_gemm.cuh\"\n");

  const int cluster = gemm_cluster(*p);
  const int64_t most = gemm_most_clusters(backend, gemm, t);
  const Size units = size_times(gemm_units(gemm, p), t->tail ? GEMM_MOST_PIECES : 1);
  k->launch.grid[0] =
      p->across > 1 ? units : size_times(t->split > 1 ? units : size_min(units, size_of(most)), cluster);
  k->launch.cluster = cluster > 1 ? cluster : 0;
  k->launch.shared_bytes = gemm_shared(*p).bytes;
  // Where blocks take several units, their number decides which, and resident weights depend on that.
  k->neighbour_slots->takes_idle_blocks = !t->tail && size_proves_le(units, size_of(most));
  if (t->tail) product_write_workspace(k, most * cluster * p->rows * t->columns, most * cluster * p->threads / 32);

  Label *label = group_label(
      backend, whole,
      kernel_text(k, "%s%s", gemm_describe(backend->arena, gemm, p), folding_describe(backend->arena, group->folding)));
  label->bytes = size_plus(label->bytes, (int64_t)gemm->packed->weights.size << p->gated);
  const int chunks = (t->blocks * t->columns / 2 / p->width >> p->gated) / t->split;
  const bool addition_overwrites = whole->overwriter >= group->outputs.count; // which it does after the last load
  k->reads_late =
      !addition_overwrites && gemm_loaded_registers(group, p) && p->ahead < min_i64(4ll * t->blocks, chunks);
  kernel_finish(k, block, label);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, group, &tiling, &p));
  KernelWriter *k =
      gemm_begin_kernel(backend, group->anchor->op == OP_CONV ? "hopper_conv" : "hopper_matmul", group, &p);
  gemm_finish_kernel(k, block, group, group, &p);
}

const Tactic hopper_gemm_tactic = {.name = "hopper_gemm",
                                   .tier = TIER_HOPPER,
                                   .abilities = ABILITY_INT8 | ABILITY_FP8,
                                   .claim = gemm_claim,
                                   .configure = gemm_configure,
                                   .emit = emit};
