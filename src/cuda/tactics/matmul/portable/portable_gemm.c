// The portable tier's convolution and matmul, as two tactics: on tensor cores, and in exact FP32.
#include "cuda/tactics/matmul/portable/portable_gemm.h"

// ---- Weights ----

// The weights are a run of K for each column of each phase. A tap has one phase, and a slot among that phase's taps.
static TapPlace place_of_tap(const PortableGemm *gemm, int64_t tap) {
  const ConvAttributes *conv = &gemm->node->as.conv;
  int64_t phase = 0, slot = 0, phases = 1, slots = 1;
  for (int axis = gemm->spatial - 1; axis >= 0; tap /= conv->window.taps[axis--]) {
    const int64_t stride = conv->transposed ? conv->window.stride[axis] : 1, own = tap % conv->window.taps[axis];
    phase += own * conv->window.dilation[axis] % stride * phases;
    slot += own / conv_tap_spacing(conv, axis) * slots;
    phases *= stride;
    slots *= conv_tap_slots(conv, axis);
  }
  return (TapPlace){phase * gemm->groups * gemm->columns.constant,
                    slot * round_up(gemm->channels.constant * tiled_element_bytes(gemm), CHUNK_BYTES)};
}

Bytes tiled_pack_weights(const PortableGemm *gemm, const PackedLayout *layout, int64_t size) {
  uint8_t *bytes = arena_alloc(gemm->arena, (size_t)size, 1);
  Arena *scratch = arena_open();
  TapPlace *taps = arena_new(scratch, TapPlace, gemm->product.tap_count);
  for (int64_t tap = 0; tap < gemm->product.tap_count; ++tap) taps[tap] = place_of_tap(gemm, tap);
  product_pack(&gemm->product, gemm->format, layout, taps, bytes);
  const TapPlace after = {0, (tiled_chunks(gemm).constant - tiled_shortcut_chunks(gemm)) * CHUNK_BYTES};
  if (gemm->shortcut) product_pack(gemm->shortcut, gemm->format, layout, &after, bytes);
  arena_close(scratch);
  return (Bytes){bytes, (size_t)size};
}

Bytes tiled_pack_bias(const PortableGemm *gemm) {
  const int64_t columns = gemm->sum.bias_count || !gemm->batched ? gemm->groups * gemm->columns.constant : 0;
  float *bias = arena_new(gemm->arena, float, columns + WIDEST_BLOCK);
  for (int64_t column = 0; column < columns; ++column) bias[column] = linear_sum_bias(&gemm->sum, column);
  return (Bytes){(const uint8_t *)bias, (size_t)(columns + WIDEST_BLOCK) * sizeof *bias};
}

static PackedLayout layout_of(const PortableGemm *gemm) {
  return (PackedLayout){.step_bytes = CHUNK_BYTES,
                        .step_stride = CHUNK_BYTES,
                        .row_stride = tiled_packed_chunks(gemm) * CHUNK_BYTES,
                        .slab_groups = gemm->merged,
                        .slab_rows = gemm->columns.constant};
}

static void pack(PortableGemm *gemm) {
  gemm->bias = tiled_pack_bias(gemm);
  if (gemm->batched) return;
  if (gemm->merged > 1) gemm->repair = repair_prepare(gemm->arena, &gemm->sum, gemm->format);
  const PackedLayout layout = layout_of(gemm);
  const int64_t rows = gemm->parts.constant * gemm->groups * gemm->columns.constant;
  gemm->weights = tiled_pack_weights(gemm, &layout, rows * layout.row_stride);
}

// ---- Operands ----

static Size stride_in_chunks(const PortableGemm *gemm, const Operand *operand, int axis) {
  return size_div(operand->at.walk.strides[axis], size_of(tiled_per_chunk(gemm)));
}

// The axis that steps from one row of A to the next, or from one image to the next.
static int row_axis(const PortableGemm *gemm, const Shape *shape) {
  if (gemm->spatial) return 0;
  if (gemm->batched) return shape->rank - 2;
  int axis = shape->rank - 1;
  while (axis > 0 && (axis == gemm->epilogue.column_axis || size_is(shape->dims[axis], 1))) --axis;
  return axis;
}

// Defines a function that takes an index over these axes of the result, and gives the offset that it has in the
// operand, which `reader` may stride through.
static void write_offset(KernelWriter *k, const PortableGemm *gemm, const char *name, const Operand *operand,
                         const Node *reader, unsigned axes) {
  const Shape *result = &gemm->sum.root->shape;
  Text *out = &k->functions;
  text_printf(out, "DEVICE i64 %s(const Arguments &args, u32 rest) {\n  i64 offset = 0;\n", name);
  for (int axis = result->rank - 1; axis >= 0; --axis) {
    if (!(axes >> axis & 1)) continue;
    const int64_t stride = reader->op == OP_CONV && axis >= 2 ? reader->as.conv.window.stride[axis - 2] : 1;
    const char *extent = kernel_size(k, NULL, result->dims[axis]);
    text_printf(out, "  offset += (i64)(rest %% (u32)%s) * %s;\n  rest /= (u32)%s;\n", extent,
                kernel_size(k, NULL, size_times(stride_in_chunks(gemm, operand, axis), stride)), extent);
  }
  text_printf(out, "  return offset;\n}\n\n");
}

// True if 32 bits count the chunks to anywhere in A, or in the padding and the unused slots round it.
static bool offsets_are_narrow(const PortableGemm *gemm, const Operand *a) {
  const Shape *shape = &a->value->shape;
  double reach = 0;
  for (int axis = 0; axis < shape->rank; ++axis) {
    double extent = (double)size_upper_bound(shape->dims[axis]);
    if (gemm->spatial && axis >= 2) {
      const Window *window = &gemm->node->as.conv.window;
      const Size before = window->before[axis - 2];
      extent += (double)size_upper_bound(gemm->node->outputs[0]->shape.dims[axis]) * (double)window->stride[axis - 2] +
                (double)((window->taps[axis - 2] + 8) * window->dilation[axis - 2]) +
                (double)max_i64(size_upper_bound(before), -size_lower_bound(before));
    }
    reach += extent * (double)size_upper_bound(a->at.walk.strides[axis]);
  }
  return reach / tiled_per_chunk(gemm) < 1 << 30;
}

void tiled_write_rows(KernelWriter *k, const Group *group) {
  const PortableGemm *gemm = group->detail;
  const Operand *a = &group->inputs.items[0], *other = gemm->shortcut ? a + 1 : a;
  const unsigned row_axes = ((1u << a->value->shape.rank) - 1) & ~(1u << gemm->epilogue.column_axis);
  kernel_pointer(k, "a", &a->at, ACCESS_READ);
  kernel_size(k, "a_step", stride_in_chunks(gemm, a, row_axis(gemm, &a->value->shape)));
  kernel_int(k, "rows", gemm->rows);
  if (gemm->shortcut) kernel_pointer(k, "shortcut", &other->at, ACCESS_READ);
  text_printf(&k->functions,
              "DEVICE const Pack<u32, 4> *shortcut_of(const Arguments &args) { return (const Pack<u32, 4> *)%s; }\n",
              gemm->shortcut ? "args.shortcut" : "args.a");
  write_offset(k, gemm, "shortcut_offset", other, gemm->shortcut ? gemm->shortcut->node : gemm->node,
               gemm->shortcut ? row_axes : 0);
}

static void write_operands(KernelWriter *k, const Group *group) {
  const PortableGemm *gemm = group->detail;
  const Operand *a = &group->inputs.items[0], *b = gemm->batched || gemm->shortcut ? a + 1 : a;
  tiled_write_rows(k, group);
  if (gemm->batched)
    kernel_pointer(k, "b", &b->at, ACCESS_READ);
  else
    kernel_weights(k, "b", DTYPE_U8, gemm->weights);
  kernel_weights(k, "bias", DTYPE_F32, gemm->bias);
  kernel_size(k, "b_step",
              gemm->batched ? stride_in_chunks(gemm, b, b->value->shape.rank - 1 - gemm->b_transposed)
                            : size_of(tiled_packed_chunks(gemm)));
  kernel_size(k, "columns", gemm->columns);
  kernel_size(k, "channels", gemm->channels);
  kernel_size(k, "chunks", tiled_chunks(gemm));
  const unsigned all_axes = (1u << a->value->shape.rank) - 1, batch_axes = gemm->batched ? all_axes >> 2 : 0;
  write_offset(k, gemm, "a_batch_offset", a, gemm->node, batch_axes);
  write_offset(k, gemm, "b_batch_offset", b, gemm->node, batch_axes);
  kernel_neighbours(k);
  conv_write_axes(k, gemm->node, &a->at, gemm->spatial, tiled_per_chunk(gemm));
  text_printf(&k->code, "typedef %s Offset;\n",
              offsets_are_narrow(gemm, a) && offsets_are_narrow(gemm, b) ? "i32" : "i64");
}

// ---- Emitting ----

bool tiled_shares_cache_lines(const Group *group, int columns) {
  enum { LINE_BYTES = 128 };
  const PortableGemm *gemm = group->detail;
  const int64_t per_line = LINE_BYTES / dtype_bytes(group->outputs.items[0].at.type);
  return columns % per_line || !size_divides(gemm->columns, size_of(per_line), NULL);
}

// With dependent launch, blocks start while the kernel before is ending, and would crowd onto the first processors to
// come free. A few long ones therefore ask for so much shared memory that each processor takes only its share.
static int64_t bytes_that_spread(const Backend *backend, const PortableGemm *gemm, const BlockTiling *t, Size blocks) {
  enum { LONG_STEPS = 16, MOST_SHARE = 3 };
  const Target *target = &backend->target;
  if (!target->dependent_launch || size_upper_bound(blocks) > MOST_SHARE * (int64_t)target->processors ||
      size_lower_bound(tiled_chunks(gemm)) < LONG_STEPS * t->step_bytes / CHUNK_BYTES)
    return 0;
  return target->processor_shared_bytes / (max_i64(ceil_div(size_upper_bound(blocks), target->processors), 1) + 1) -
         target->reserved_shared_bytes + 128;
}

// Room for each block's sums, and a counter for each of its warps.
static void write_workspace(KernelWriter *k, const BlockParameters *p, Size blocks) {
  const int64_t most = min_i64(size_upper_bound(blocks), (int64_t)k->backend->target.processors * p->tiling.split);
  product_write_workspace(k, most * p->rows * p->columns, most * p->threads / 32);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  static const char *const names[2][2] = {{"simt_matmul", "simt_conv"}, {"mma_matmul", "mma_conv"}};
  PortableGemm *gemm = group->detail;
  BlockTiling t;
  memcpy(&t, configuration->knobs, sizeof t);
  const BlockParameters p = tiled_parameters(backend, group, &t);
  const Size pieces = tiled_pieces(backend, gemm, &p), blocks = size_mul(tiled_tiles(gemm, &p), pieces);
  if (!gemm->bias.size) pack(gemm);
  if (!gemm->batched && !gemm->shortcut)
    product_note_packed(backend, &gemm->product, (PackedMatrix){gemm->weights, gemm->format.storage, layout_of(gemm)});

  KernelWriter *k = kernel_begin(backend, names[gemm->format.name != NULL][gemm->node->op == OP_CONV]);
  kernel_parameters(k, "portable_gemm_parameters.cuh", BlockParameters, "P", &p);
  if (gemm->format.name) text_printf(&k->defines, "#define MMA mma_%s\n", gemm->format.name);
  write_operands(k, group);
  kernel_size(k, "pieces", pieces);
  if (t.split) write_workspace(k, &p, blocks);
  epilogue_write(k, group, &gemm->epilogue, p.width);
  repair_write(k, &gemm->repair, &gemm->product, &group->inputs.items[0]);
  text_printf(&k->code, "typedef %s Sum;\n#include \"portable_gemm.cuh\"\n",
              device_type(format_sum_type(gemm->format)));
  k->launch.grid[0] = blocks;
  k->launch.threads = p.threads;
  k->launch.shared_bytes = (int)max_i64(block_shared(p).bytes, bytes_that_spread(backend, gemm, &t, blocks));
  k->reads_late = tiled_shares_cache_lines(group, t.warp_columns);
  Label *label = group_label(backend, group, tiled_describe(backend->arena, gemm, &p));
  label->bytes = size_plus(label->bytes, (int64_t)gemm->weights.size);
  kernel_finish(k, block, label);
}

const Tactic mma_gemm_tactic = {.name = "mma_gemm",
                                .tier = TIER_PORTABLE,
                                .abilities = ABILITY_INT8 | ABILITY_FP8,
                                .claim = tiled_claim_with_mma,
                                .configure = tiled_configure,
                                .emit = emit};

const Tactic simt_gemm_tactic = {.name = "simt_gemm",
                                 .tier = TIER_PORTABLE,
                                 .claim = tiled_claim_exactly,
                                 .configure = tiled_configure,
                                 .emit = emit};
