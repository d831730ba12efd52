// The portable tier's convolution and matmul, as two tactics: on tensor cores, and in exact FP32.
#include "cuda/tactics/matmul/portable_gemm.h"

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

static void pack(PortableGemm *gemm) {
  const int64_t columns = gemm->sum.bias_count || !gemm->batched ? gemm->groups * gemm->columns.constant : 0;
  float *bias = arena_new(gemm->arena, float, columns + WIDEST_BLOCK);
  for (int64_t column = 0; column < columns; ++column) bias[column] = linear_sum_bias(&gemm->sum, column);
  gemm->bias = (Bytes){(const uint8_t *)bias, (size_t)(columns + WIDEST_BLOCK) * sizeof *bias};
  if (gemm->batched) return;
  const PackedLayout layout = {.step_bytes = CHUNK_BYTES,
                               .step_stride = CHUNK_BYTES,
                               .row_stride = tiled_packed_chunks(gemm) * CHUNK_BYTES,
                               .slab_groups = gemm->merged,
                               .slab_rows = gemm->columns.constant};
  const size_t size = (size_t)(gemm->parts.constant * columns * layout.row_stride);
  uint8_t *bytes = arena_alloc(gemm->arena, size, 1);
  Arena *scratch = arena_open();
  TapPlace *taps = arena_new(scratch, TapPlace, gemm->product.tap_count);
  for (int64_t tap = 0; tap < gemm->product.tap_count; ++tap) taps[tap] = place_of_tap(gemm, tap);
  product_pack(&gemm->product, gemm->format, &layout, taps, bytes);
  const TapPlace after = {0, (tiled_chunks(gemm).constant - tiled_shortcut_chunks(gemm)) * CHUNK_BYTES};
  if (gemm->shortcut) product_pack(gemm->shortcut, gemm->format, &layout, &after, bytes);
  arena_close(scratch);
  gemm->weights = (Bytes){bytes, size};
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

static void write_operands(KernelWriter *k, const Group *group) {
  const PortableGemm *gemm = group->detail;
  const Operand *a = &group->inputs.items[0], *b = gemm->batched || gemm->shortcut ? a + 1 : a;
  kernel_pointer(k, "a", &a->at, ACCESS_READ);
  if (gemm->batched)
    kernel_pointer(k, "b", &b->at, ACCESS_READ);
  else
    kernel_weights(k, "b", DTYPE_U8, gemm->weights);
  kernel_weights(k, "bias", DTYPE_F32, gemm->bias);
  kernel_size(k, "a_step", stride_in_chunks(gemm, a, row_axis(gemm, &a->value->shape)));
  kernel_size(k, "b_step",
              gemm->batched ? stride_in_chunks(gemm, b, b->value->shape.rank - 1 - gemm->b_transposed)
                            : size_of(tiled_packed_chunks(gemm)));
  kernel_int(k, "rows", gemm->rows);
  kernel_size(k, "columns", gemm->columns);
  kernel_size(k, "channels", gemm->channels);
  kernel_size(k, "chunks", tiled_chunks(gemm));
  const unsigned all_axes = (1u << a->value->shape.rank) - 1, batch_axes = gemm->batched ? all_axes >> 2 : 0;
  write_offset(k, gemm, "a_batch_offset", a, gemm->node, batch_axes);
  write_offset(k, gemm, "b_batch_offset", b, gemm->node, batch_axes);
  if (gemm->shortcut) {
    kernel_pointer(k, "shortcut", &b->at, ACCESS_READ);
    write_offset(k, gemm, "shortcut_offset", b, gemm->shortcut->node, all_axes & ~(1u << gemm->epilogue.column_axis));
  }
  kernel_neighbours(k);
  conv_write_axes(k, gemm->node, &a->at, gemm->spatial, tiled_per_chunk(gemm));
  text_printf(&k->code, "typedef %s Offset;\n",
              offsets_are_narrow(gemm, a) && offsets_are_narrow(gemm, b) ? "i32" : "i64");
}

// ---- Emitting ----

static bool is_multiple(Size size, int64_t unit) { return size_divides(size, size_of(unit), NULL); }

static void write_constants(KernelWriter *k, const PortableGemm *gemm, const BlockTiling *t, const BlockNeeds *n) {
  const int size = tiled_element_bytes(gemm), per_chunk = tiled_per_chunk(gemm);
  const KernelConstant constants[] = {
      {"WARPS_M", t->warps_m},
      {"WARPS_N", t->warps_n},
      {"WM", t->warp_rows},
      {"WN", t->warp_columns},
      {"KB", t->step_bytes},
      {"STAGES", t->stages},
      {"OCCUPANCY", n->occupancy},
      {"WIDTH", n->width},
      {"AHEAD", n->ahead},
      {"ELEMENT_BYTES", size},
      {"SPATIAL", gemm->spatial},
      {"TRANSPOSED", gemm->product.transposed && gemm->spatial},
      {"GROUPS", gemm->groups},
      {"PHASES", gemm->batched ? 1 : gemm->parts.constant},
      {"BATCHED", gemm->batched},
      {"B_TRANSPOSED", gemm->b_transposed},
      {"SHORTCUT_CHUNKS", tiled_shortcut_chunks(gemm)},
      {"HAS_BIAS", gemm->sum.bias_count > 0},
      // A row may end within a chunk.
      {"RAGGED",
       !is_multiple(gemm->channels, per_chunk) || (gemm->b_transposed && !is_multiple(gemm->columns, per_chunk))},
      {"WHOLE_STEPS", is_multiple(gemm->channels, t->step_bytes / size)},
      {"WHOLE_COLUMNS", is_multiple(gemm->columns, n->columns)},
      // Neighbouring taps follow each other so closely that L1 still has their pixels.
      {"REREAD", gemm->slots > 1 && gemm->channels.constant * size <= WIDEST_STEP_BYTES}};
  kernel_define_all(k, constants, COUNT_OF(constants));
  if (gemm->format.name) text_printf(&k->defines, "#define MMA mma_%s\n", gemm->format.name);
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

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  static const char *const names[2][2] = {{"simt_matmul", "simt_conv"}, {"mma_matmul", "mma_conv"}};
  PortableGemm *gemm = group->detail;
  BlockTiling t;
  memcpy(&t, configuration->knobs, sizeof t);
  const BlockNeeds n = tiled_needs(backend, group, &t);
  if (!gemm->bias.size) pack(gemm);

  KernelWriter *k = kernel_begin(backend, names[gemm->format.name != NULL][gemm->node->op == OP_CONV]);
  write_constants(k, gemm, &t, &n);
  write_operands(k, group);
  epilogue_write(k, group, &gemm->epilogue, n.width);
  text_printf(&k->code, "typedef %s Sum;\n#include \"portable_gemm.cuh\"\n",
              device_type(format_sum_type(gemm->format)));
  k->launch.grid[0] = tiled_blocks(gemm, &n);
  k->launch.threads = n.threads;
  k->launch.shared_bytes = (int)max_i64(n.shared_bytes, bytes_that_spread(backend, gemm, &t, k->launch.grid[0]));
  Label *label = group_label(backend, group,
                             kernel_text(k, "%s %dx%d tiles, %d warps, %d stages of %d bytes, %d per SM",
                                         gemm->format.name ? gemm->format.name : "f32", n.rows, n.columns,
                                         n.threads / 32, t.stages, t.step_bytes, n.occupancy));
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
