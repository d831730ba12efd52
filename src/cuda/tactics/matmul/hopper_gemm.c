// The tactic for convolutions and matmuls with constant weights on Hopper.
#include "cuda/tactics/matmul/hopper_gemm.h"

#include "base/parallel.h"

// A tile may hang over the last column by up to WIDEST_TILE; what it multiplies there is never stored.
enum { COLUMN_MULTIPLE = 64, WIDEST_TILE = 256 };

// ---- Claiming ----

// The far corner of the box that windows start in, relative to the image's, as an im2col tensor map wants it.
static Size upper_corner(const Product *p, int which) {
  const Size reach = size_times(image_extent(&p->node->outputs[0]->shape, which), p->stride[which]);
  return size_sub(size_plus(reach, -p->before[which]), image_extent(&p->node->inputs[0]->shape, which));
}

static bool copy_engine_can_fetch(const Product *p) {
  const Shape *input = &p->node->inputs[0]->shape;
  if (size_upper_bound(shape_count(input)) >= 1ll << 38 || p->channels * p->taps[0] * p->taps[1] > 1 << 28)
    return false;
  for (int which = 0; which < 2 && !p->pointwise; ++which) {
    const Size upper = upper_corner(p, which);
    if (p->stride[which] > 8 || (p->taps[which] - 1) * p->dilation[which] > 255 || p->before[which] > 128 ||
        p->before[which] < -127 || !size_proves_le(size_of(-128), upper) || !size_proves_le(upper, size_of(127)) ||
        size_upper_bound(image_extent(input, which)) > INT32_MAX || size_lower_bound(image_extent(input, which)) < 1)
      return false;
  }
  return true;
}

static bool can_join(const Product *first, const Product *second) {
  return product_format(second->node).storage == product_format(first->node).storage && copy_engine_can_fetch(second);
}

static int64_t channel_steps(const Gemm *gemm, const Product *p, int row_bytes) {
  return ceil_div(p->channels * dtype_bytes(gemm->format.storage), row_bytes);
}

static int64_t product_steps(const Gemm *gemm, const Product *p, int row_bytes) {
  return channel_steps(gemm, p, row_bytes) * p->taps[0] * p->taps[1];
}

// Wide steps are the most efficient, but multiply more padding.
static void choose_steps(Gemm *gemm) {
  int64_t least = INT64_MAX;
  for (int row_bytes = 128; row_bytes >= 32; row_bytes /= 2) {
    int64_t cost = 0;
    for (const Product *p = gemm->sum.products; p < gemm->sum.products + gemm->sum.product_count; ++p)
      cost += product_steps(gemm, p, row_bytes) * (row_bytes + 40);
    if (cost < least) least = cost, gemm->row_bytes = row_bytes;
  }
  for (int i = 0; i < gemm->sum.product_count; ++i) {
    const Product *p = &gemm->sum.products[i];
    gemm->channel_steps[i] = (int)channel_steps(gemm, p, gemm->row_bytes);
    gemm->steps[i] = (int)product_steps(gemm, p, gemm->row_bytes);
  }
}

// Puts as many groups in a slab as fit a narrow tile. False if they are too small, too large or misaligned.
static bool cut_into_slabs(Product *p, Slabs *slabs) {
  enum { FEWEST_CHANNELS = 8, NARROW_TILE = 64, WIDEST_SLAB = 128, VECTOR = 8 };
  const int64_t groups = p->node->as.conv.groups, columns = p->columns / groups;
  if (p->channels < FEWEST_CHANNELS || columns > WIDEST_SLAB || p->node->arithmetic >= ARITHMETIC_I8) return false;
  for (int64_t count = max_i64(NARROW_TILE / columns, 1); count; --count) {
    if (groups % count || count * columns % VECTOR || count * p->channels % VECTOR) continue;
    *slabs = (Slabs){count, count * p->channels, count * columns, round_up(count * columns, 32)};
    p->channels = slabs->channels;
    p->columns = groups / count * slabs->tile_columns;
    return true;
  }
  return false;
}

// A window that hangs over the end of a line reads the padding in front of the next, as far as there is any.
static Strips find_strips(const Gemm *gemm) {
  enum { MOST_TAPS = 7, LONGEST_REACH = 48 };
  const Product *p = gemm->sum.products;
  const int64_t reach = (p->taps[1] - 1) * p->dilation[1];
  if (gemm->sum.product_count > 1 || p->taps[1] == 1 || p->taps[1] > MOST_TAPS || p->stride[1] > 1 ||
      reach > LONGEST_REACH || !size_is_constant(upper_corner(p, 1)))
    return (Strips){0};
  const int64_t after = upper_corner(p, 1).constant + reach;
  const int64_t gap = reach - min_i64(max_i64(min_i64(p->before[1], after), 0), reach);
  const Shape *result = &gemm->sum.root->shape;
  const Size places =
      size_mul(size_mul(result->dims[0], image_extent(result, 0)), size_plus(image_extent(result, 1), gap));
  if (after - reach + gap > 127 || size_upper_bound(places) > INT32_MAX / 2) return (Strips){0};
  return (Strips){(int)p->taps[1], (int)reach, (int)gap};
}

Strips gemm_strips(const Gemm *gemm, const Tiling *t) { return t->strips ? gemm->strips : (Strips){1, 0, 0}; }

Size gemm_places(const Gemm *gemm, const Tiling *t) {
  const Shape *result = &gemm->sum.root->shape;
  const Size rows = epilogue_rows(&gemm->epilogue);
  return !t->strips ? rows
                    : size_add(rows, size_times(size_mul(result->dims[0], image_extent(result, 0)), gemm->strips.gap));
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Product first;
  Slabs slabs = {0};
  if (!product_of(anchor, &first) && !(grouped_product_of(anchor, &first) && cut_into_slabs(&first, &slabs)))
    return false;
  const OperandFormat format = product_format(anchor);
  if (!format.storage || !copy_engine_can_fetch(&first) || !epilogue_fits(anchor->outputs[0], first.column_axis) ||
      size_is(shape_count(&anchor->outputs[0]->shape), 0))
    return false;
  Gemm *gemm = group->detail = arena_new(backend->arena, Gemm, 1);
  gemm->arena = backend->arena;
  gemm->format = format;
  gemm->slabs = slabs;
  gemm->sum = linear_sum_claim(backend, group, owners, &first, slabs.groups ? NULL : can_join);
  for (const Product *p = gemm->sum.products; p < gemm->sum.products + gemm->sum.product_count; ++p) {
    Value *input = product_claim_input(backend, group, p->node, format);
    const unsigned row_axes = ((1u << input->shape.rank) - 1) & ~(1u << p->column_axis);
    vec_push(backend->arena, &group->inputs,
             (Operand){.value = input,
                       .demand = {format.storage, true, p->column_axis, p->pointwise ? row_axes : 0, false}});
  }
  choose_steps(gemm);
  gemm->strips = find_strips(gemm);
  epilogue_claim(backend, group, owners, gemm->sum.root, first.column_axis, &gemm->epilogue);
  group->first_overwritable = gemm->epilogue.first_input;
  group->end_overwritable = group->inputs.count;
  // Bytes are stored 16 at a time, which need not fit a slab.
  return !slabs.groups || dtype_bytes(group->outputs.items[0].value->type) > 1;
}

// ---- Weights ----

int64_t gemm_padded_columns(const Gemm *gemm) { return round_up(gemm->sum.products[0].columns, COLUMN_MULTIPLE); }

// The result's column for one of the product's, or -1 for a slab's padding.
static int64_t result_column(const Slabs *slabs, int64_t column) {
  if (!slabs->groups) return column;
  const int64_t within = column % slabs->tile_columns;
  return within < slabs->columns ? column / slabs->tile_columns * slabs->columns + within : -1;
}

static float weight_at(const Slabs *slabs, const Product *p, int64_t column, int64_t channel, int64_t y, int64_t x) {
  if (!slabs->groups) return product_weight(p, column, channel, y, x);
  const int64_t group = column % slabs->tile_columns / (slabs->columns / slabs->groups),
                depth = slabs->channels / slabs->groups;
  return channel / depth == group ? product_weight(p, result_column(slabs, column), channel % depth, y, x) : 0;
}

typedef struct Packing {
  const Gemm *gemm;
  int width, row_bytes;
  bool from_registers;
  uint8_t *bytes;
} Packing;

// A step's weights are a row for each column, swizzled. wgmma leaves columns 2q and 2q + 1 of every 8 with the q-th
// thread of four, so the rows are ordered to make each thread's `width` columns neighbours.
static void pack_step(void *argument, int64_t step) {
  const Packing *packing = argument;
  const Gemm *gemm = packing->gemm;
  const int size = dtype_bytes(gemm->format.storage), width = packing->width, row_bytes = packing->row_bytes;
  const int64_t first_steps = product_steps(gemm, gemm->sum.products, row_bytes);
  const Product *p = &gemm->sum.products[step >= first_steps];
  const int64_t own_step = step < first_steps ? step : step - first_steps,
                tap = own_step / channel_steps(gemm, p, row_bytes);
  const int64_t first = own_step % channel_steps(gemm, p, row_bytes) * (row_bytes / size);
  const int64_t count = min_i64(row_bytes / size, p->channels - first), y = tap / p->taps[1], x = tap % p->taps[1];
  uint8_t *tile = packing->bytes + step * gemm_padded_columns(gemm) * row_bytes;
  for (int64_t column = 0; column < p->columns; ++column) {
    const int64_t within = column % (4 * (int64_t)width), i = within % width;
    const int64_t row = column - within + i / 2 * 8 + within / width * 2 + i % 2;
    for (int64_t c = 0; c < count; ++c) {
      // Of 64 bytes, a thread has four neighbouring words, where wgmma expects it to have every fourth.
      const int64_t byte = c * size,
                    place = packing->from_registers ? (byte & ~60) | (byte & 12) << 2 | (byte & 48) >> 2 : byte;
      operand_store(gemm->format, tile + swizzled_offset(row * row_bytes + place, row_bytes),
                    weight_at(&gemm->slabs, p, column, first + c, y, x));
    }
  }
}

Bytes gemm_pack_weights(const Gemm *gemm, int width, int row_bytes, bool from_registers) {
  int64_t steps = 0;
  for (int i = 0; i < gemm->sum.product_count; ++i) steps += product_steps(gemm, &gemm->sum.products[i], row_bytes);
  const size_t size = (size_t)((steps * gemm_padded_columns(gemm) + WIDEST_TILE) * row_bytes);
  Packing packing = {gemm, width, row_bytes, from_registers, arena_alloc(gemm->arena, size, 1)};
  parallel_for(steps, pack_step, &packing);
  return (Bytes){packing.bytes, size};
}

void gemm_pack(Gemm *gemm, int width) {
  if (gemm->weights.size) return;
  const int64_t columns = gemm->sum.products[0].columns;
  float *bias = arena_new(gemm->arena, float, columns + WIDEST_TILE);
  for (int64_t column = 0; column < columns; ++column)
    if (result_column(&gemm->slabs, column) >= 0)
      bias[column] = linear_sum_bias(&gemm->sum, result_column(&gemm->slabs, column));
  gemm->bias = (Bytes){(const uint8_t *)bias, (size_t)(columns + WIDEST_TILE) * sizeof *bias};
  gemm->weights = gemm_pack_weights(gemm, width, gemm->row_bytes, false);
}

// ---- Emitting ----

static TensorMap input_map(const Gemm *gemm, const Product *p, const Operand *input, int rows, Strips strips) {
  const Shape *shape = &input->value->shape;
  const int size = dtype_bytes(input->at.type);
  TensorMap map = {.base = placement_address(&input->at),
                   .element_bytes = size,
                   .rank = p->pointwise ? 2 : 4,
                   .round_to_tf32 = input->at.type == DTYPE_F32,
                   .swizzle_bytes = gemm->row_bytes,
                   .extents = {gemm->slabs.groups ? shape->dims[1] : size_of(p->channels)},
                   .element_strides = {1, 1, 1, 1, 1},
                   .box = {gemm->row_bytes / size, rows + strips.reach},
                   .im2col = !p->pointwise};
  if (p->pointwise) {
    int axis = shape->rank - 1; // the innermost of the rows' axes that moves
    while (axis > 0 && (axis == p->column_axis || size_is(shape->dims[axis], 1))) --axis;
    map.extents[1] = epilogue_rows(&gemm->epilogue);
    map.strides[1] = tensor_map_stride(&input->at, map.extents[1], input->at.walk.strides[axis]);
    return map;
  }
  for (int which = 0; which < 2; ++which) {
    map.extents[2 - which] = image_extent(shape, which);
    map.strides[2 - which] =
        tensor_map_stride(&input->at, map.extents[2 - which], image_stride(shape, &input->at, which));
    map.element_strides[2 - which] = (int)p->stride[which];
    map.lower_corner[1 - which] = size_of(-p->before[which]);
    map.upper_corner[1 - which] = size_plus(upper_corner(p, which), which ? strips.gap : 0);
  }
  map.extents[3] = shape->dims[0];
  map.strides[3] = tensor_map_stride(&input->at, shape->dims[0], input->at.walk.strides[0]);
  return map;
}

static void write_segments(KernelWriter *k, const Group *group, int rows, Strips strips) {
  const Gemm *gemm = group->detail;
  bool windows = false;
  for (int i = 0; i < MOST_PRODUCTS; ++i) {
    const int used = i < gemm->sum.product_count ? i : 0;
    const Product *p = &gemm->sum.products[used];
    text_printf(&k->code, "constexpr Segment %s = {%d, %d, %d, %d, %d, %d, %d, %d, %d, %d};\n", i ? "SECOND" : "FIRST",
                gemm->steps[i], gemm->channel_steps[used], !p->pointwise, (int)p->taps[1], (int)p->stride[0],
                (int)p->stride[1], (int)p->dilation[0], (int)p->dilation[1], (int)p->before[0], (int)p->before[1]);
    if (used != i) continue;
    const TensorMap map = input_map(gemm, p, &group->inputs.items[i], rows, strips);
    kernel_tensor_map(k, i ? "second" : "first", &map, ACCESS_READ);
    windows |= !p->pointwise;
  }
  text_printf(&k->code, "#define SECOND_MAP %s\n", gemm->sum.product_count > 1 ? "second" : "first");
  kernel_size(k, "height", windows ? image_extent(&gemm->sum.root->shape, 0) : size_of(1));
  kernel_size(k, "width", windows ? size_plus(image_extent(&gemm->sum.root->shape, 1), strips.gap) : size_of(1));
}

// With more rows than this, a residual has left L2 by the time that it is read. Prefetching one that has not is a loss.
static int64_t streamed_rows(const Backend *backend, const Gemm *gemm) {
  return backend->target.l2_bytes * 45 / 100 / (gemm->sum.products[0].columns * dtype_bytes(gemm->format.storage));
}

static void write_constants(KernelWriter *k, const Gemm *gemm, const Tiling *t, const Resources *r, int width) {
  const KernelConstant constants[] = {{"GROUPS", t->groups},
                                      {"MREP", t->blocks},
                                      {"BN", t->columns},
                                      {"OCCUPANCY", t->occupancy},
                                      {"TURNS", t->turns},
                                      {"PAIRED", t->paired},
                                      {"SPLIT", t->split},
                                      {"RESIDENT", t->resident},
                                      {"TAPS", gemm_strips(gemm, t).taps},
                                      {"GAP", gemm_strips(gemm, t).gap},
                                      {"PREFETCH", r->prefetch},
                                      {"STREAMED_ROWS", streamed_rows(k->backend, gemm)},
                                      {"STAGE_BYTES", r->stage_bytes},
                                      {"STAGES", r->stages},
                                      {"THREADS", r->threads},
                                      {"AHEAD", r->ahead},
                                      {"WIDTH", width},
                                      {"PRODUCER_REGISTERS", r->producer_registers},
                                      {"CONSUMER_REGISTERS", r->consumer_registers},
                                      {"KB", gemm->row_bytes},
                                      {"ELEMENT_BYTES", dtype_bytes(gemm->format.storage)},
                                      {"COLUMNS", gemm->sum.products[0].columns},
                                      {"PADDED_COLUMNS", gemm_padded_columns(gemm)},
                                      {"SLAB_CHANNELS", gemm->slabs.channels},
                                      {"SLAB_COLUMNS", gemm->slabs.columns},
                                      {"HAS_BIAS", gemm->sum.bias_count > 0}};
  kernel_define_all(k, constants, COUNT_OF(constants));
}

static const char *describe(KernelWriter *k, const Gemm *gemm, const Tiling *t, const Resources *r) {
  return kernel_text(k, "%s %dx%d tiles, %d warpgroup%s%s, %d stages, %d per SM%s%s%s%s", gemm->format.name, r->rows,
                     t->columns, t->groups, t->groups > 1 ? "s" : "", t->turns ? " in turn" : "", r->stages,
                     t->occupancy, t->strips ? ", strips" : "", t->resident ? ", resident weights" : "",
                     t->paired ? ", paired" : "", t->split > 1 ? kernel_text(k, ", K split %d ways", t->split) : "");
}

KernelWriter *gemm_begin_kernel(Backend *backend, const char *name, const Group *group, const Tiling *t,
                                const Resources *r) {
  Gemm *gemm = group->detail;
  const int width = gemm_width(group);
  gemm_pack(gemm, width);
  KernelWriter *k = kernel_begin(backend, name);
  write_constants(k, gemm, t, r, width);
  write_segments(k, group, r->rows, gemm_strips(gemm, t));
  kernel_int(k, "rows", gemm_places(gemm, t));
  kernel_weights(k, "weights", DTYPE_U8, gemm->weights);
  kernel_weights(k, "bias", DTYPE_F32, gemm->bias);
  kernel_neighbours(k);
  wgmma_define(k, "mma", gemm->format, t->columns, false, false);
  epilogue_write(k, group, &gemm->epilogue, width);
  text_printf(&k->code, "typedef %s Sum;\n", device_type(format_sum_type(gemm->format)));
  k->launch.threads = r->threads;
  k->launch.shared_bytes = r->shared_bytes;
  k->least_registers = r->entry_registers;
  return k;
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Gemm *gemm = group->detail;
  const Tiling t = tiling_of(configuration);
  Resources r;
  ensure(gemm_resources(backend, group, &t, &r));
  KernelWriter *k =
      gemm_begin_kernel(backend, group->anchor->op == OP_CONV ? "hopper_conv" : "hopper_matmul", group, &t, &r);
  text_printf(&k->code, "#include \"hopper_gemm.cuh\"\n");

  const int cluster = t.paired ? 2 : t.split;
  Size units = size_times(size_ceil_div(gemm_places(gemm, &t), size_of((int64_t)r.rows << t.paired)),
                          ceil_div(gemm->sum.products[0].columns, t.columns));
  if (t.split == 1) units = size_min(units, size_of(gemm_most_clusters(backend, gemm, &t)));
  k->launch.grid[0] = size_times(units, cluster);
  k->launch.cluster = cluster > 1 ? cluster : 0;

  Label *label = group_label(backend, group, describe(k, gemm, &t, &r));
  label->bytes = size_plus(label->bytes, (int64_t)gemm->weights.size);
  k->reads_late = epilogue_loaded_registers(group, &gemm->epilogue, gemm_width(group)) &&
                  r.ahead < min_i64(4ll * t.blocks, t.blocks * t.columns / 2 / gemm_width(group) / t.split);
  kernel_finish(k, block, label);
}

const Tactic hopper_gemm_tactic = {.name = "hopper_gemm",
                                   .tier = TIER_HOPPER,
                                   .abilities = ABILITY_INT8 | ABILITY_FP8,
                                   .claim = claim,
                                   .configure = gemm_configure,
                                   .emit = emit};
