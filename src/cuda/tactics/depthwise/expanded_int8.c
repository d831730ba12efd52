// The tactic for expanded_int8.cuh: a pointwise convolution and the depthwise one in INT8 after it.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/depthwise/depthwise.h"
#include "cuda/tactics/fused/pointwise.h"

#include "cuda/tactics/depthwise/expanded_int8_parameters.cuh"

extern const Tactic expanded_int8_tactic;

enum { MOST_INPUT_BYTES = 640, MOST_TAPS = 5, LONGEST_STRIDE = 2, MOST_REGISTERS = 240, MOST_RESIDENT_WARPS = 32 };

// The tuner's knobs. Tilings that differ only in their bands share a kernel.
typedef struct DottedTiling {
  int band_rows, tile_x, warps;
} DottedTiling;

typedef struct Dotted {
  Pointwise expansion;
  const Depthwise *depthwise;
  const Group *first, *second;
} Dotted;

static Dotted dotted_of(const Group *merged) {
  Dotted e = {.first = merged->parts.items[0].group, .second = merged->parts.items[1].group};
  ensure(pointwise_of_any_type(e.first, &e.expansion));
  e.depthwise = e.second->detail;
  return e;
}

static DottedTiling tiling_of(const Configuration *configuration) {
  DottedTiling t;
  memcpy(&t, configuration->knobs, sizeof t);
  return t;
}

// ---- Offering ----

// The kernel gives an epilogue no row, and stores its result by itself.
static bool is_simple(const Group *group, const Epilogue *epilogue) {
  return group->outputs.count == 1 && !epilogue_loaded_registers(group, epilogue, 1);
}

static bool suits(const Backend *backend, const Group *group) {
  const Depthwise *d = group->detail;
  const Operand *output = group->outputs.items;
  bool fits = d->filter.spatial == 2 && depthwise_is_dotted(d) && is_simple(group, &d->epilogue) &&
              dtype_bytes(output->at.type) <= 2 &&
              placement_meets(&output->at, &output->value->shape, &(Demand){.vector_rows = true, .inner_axis = 1},
                              backend->plan->buffers.items[output->at.buffer].bytes);
  for (int i = 0; i < 2; ++i) fits &= d->taps[i] <= MOST_TAPS && d->stride[i] <= LONGEST_STRIDE && d->dilation[i] == 1;
  return fits;
}

static int64_t input_bytes(const Pointwise *expansion) {
  return expansion->product->channels * dtype_bytes(expansion->format.storage);
}

static const Group *find(const Backend *backend, const Fuser *fuser, const Group *depthwise) {
  if (!tactic_is_allowed(backend, &expanded_int8_tactic) || !backend->target.async_copies ||
      depthwise->tactic != &depthwise_tactic || !suits(backend, depthwise))
    return NULL;
  const Group *group = fuser_writer(fuser, &depthwise->inputs.items[0]);
  Pointwise expansion;
  if (!pointwise_of_any_type(group, &expansion) || expansion.product->node->op != OP_CONV) return NULL;
  const DType type = expansion.format.storage;
  return (type == DTYPE_I8 || type == DTYPE_U8 || dtype_bytes(type) == 2) &&
                 input_bytes(&expansion) <= MOST_INPUT_BYTES && feeds_first_input(group, depthwise) &&
                 is_simple(group, expansion.epilogue)
             ? group
             : NULL;
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  const Group *parts[] = {find(backend, fuser, last), last};
  const Group *group = parts[0] ? fuser_merge(fuser, &expanded_int8_tactic, parts, 2) : NULL;
  if (group && group->outputs.items[0].internal) fuser_offer(fuser, group);
}

// ---- Configurations ----

static Size output_extent(const Dotted *e, int axis) { return spatial_extent(&e->depthwise->sum.root->shape, axis); }
static Size band_count(const Dotted *e, DottedTiling t) {
  return size_ceil_div(output_extent(e, AXIS_Y), size_of(t.band_rows));
}
static Size strips_across(const Dotted *e, DottedTiling t) {
  return size_ceil_div(output_extent(e, AXIS_X), size_of(t.tile_x));
}

static Size tiles(const Group *merged, const Configuration *configuration) {
  const Dotted e = dotted_of(merged);
  return size_mul(band_count(&e, tiling_of(configuration)), strips_across(&e, tiling_of(configuration)));
}

static Size block_count(const Dotted *e, DottedTiling t) {
  const Size strips = size_mul(e->depthwise->sum.root->shape.dims[0], strips_across(e, t));
  return size_times(size_mul(size_ceil_div(strips, size_of(BLOCK_STRIPS)), band_count(e, t)),
                    ceil_div(e->depthwise->filter.groups, (int64_t)WARP_CHANNELS * t.warps));
}

static int within(int64_t x, int low, int high) { return (int)min_i64(max_i64(x, low), high); }

// The first strip's span starts farthest to the left, and the last one's ends farthest to the right.
static void find_span(const Dotted *e, DottedTiling t, DottedParameters *p) {
  const ProductAxis *axis = &e->depthwise->filter.axes[AXIS_X];
  const Size width = spatial_extent(&e->depthwise->filter.node->inputs[0]->shape, AXIS_X), strips = strips_across(e, t);
  const int span = (t.tile_x - 1) * p->stride_x + p->taps_x;
  p->end = span;
  if (!size_is_constant(width) || !size_is_constant(strips) || !size_is_constant(axis->before)) return;
  const int64_t before = axis->before.constant, last = (strips.constant - 1) * t.tile_x * p->stride_x;
  p->first = within(before - last, 0, span - 1);
  p->end = within(before + width.constant, p->first + 1, span);
  p->safe_first = within(before, p->first, p->end);
  p->safe_end = within(before + width.constant - last, p->first, p->end);
}

static int registers(const Dotted *e, const DottedParameters *p) {
  enum { WORKING_REGISTERS = 52 };
  const int pixels = p->end - p->first, tall = p->taps_y > COLUMN_TAPS;
  const int copies = (int)ceil_div(pixels * ceil_div(p->input_bytes, 16), 32 / BLOCK_STRIPS * (int64_t)p->warps);
  return 3 * pixels + tall * pixels / 2 + 4 * dotted_weights(*p).steps + 2 * p->taps_x + 16 * tall / p->stride_x +
         2 * copies + epilogue_shared_registers(e->first, e->expansion.epilogue, 2) +
         epilogue_shared_registers(e->second, &e->depthwise->epilogue, 2) + WORKING_REGISTERS;
}

// The occupancy is 0 if the tiling cannot serve.
static DottedParameters parameters_of(const Backend *backend, const Dotted *e, DottedTiling t) {
  const Depthwise *d = e->depthwise;
  DottedParameters p = {.tile_x = t.tile_x,
                        .warps = t.warps,
                        .input_bytes = (int)input_bytes(&e->expansion),
                        .channels = (int)d->filter.groups,
                        .output_bytes = dtype_bytes(e->second->outputs.items[0].at.type),
                        .taps_y = d->taps[0],
                        .taps_x = d->taps[1],
                        .stride_y = d->stride[0],
                        .stride_x = d->stride[1],
                        .ragged = !size_divides(output_extent(e, AXIS_X), size_of(t.tile_x), NULL)};
  find_span(e, t, &p);
  const int64_t needed = round_up(registers(e, &p), 8), warps = target_warps_that_fit(needed);
  if (needed <= MOST_REGISTERS)
    p.occupancy = (int)min_i64(min_i64(warps, MOST_RESIDENT_WARPS) / t.warps,
                               target_blocks_that_fit(&backend->target, dotted_shared(p).bytes));
  return p;
}

// In cycles of a scheduler, fitted to an H200's timings. A warp by itself mostly waits for its own results, and the
// warps of a large block wait for each other.
static double estimate(Backend *backend, const Dotted *e, DottedTiling t, const DottedParameters *p, Bindings *shapes) {
  static const double ROW = 150, COPY = 4, MMA = 0.5, DOT = 0.92, MAP = 0.4, LONE_WARP = 2.45, CROWDING = 0.06;
  const double pixels = p->end - p->first, tall = p->taps_y > COLUMN_TAPS;
  const double height = (double)backend_extent(backend, output_extent(e, AXIS_Y), shapes);
  const double outputs = fmin(t.band_rows, fmax(height, 1)), rows = (outputs - 1) * p->stride_y + p->taps_y;
  const double expanded_rows = outputs < height ? rows : outputs * p->stride_y;
  const double copies = ceil(pixels * p->input_bytes / (128.0 * t.warps));
  const double expanding = ceil(pixels / 2) * MMA * dotted_weights(*p).steps +
                           2 * pixels * (2 + MAP * epilogue_map_work(e->expansion.epilogue));
  const double convolving =
      2 * t.tile_x * (DOT * (p->taps_x + 2 * tall) + 2 + MAP * epilogue_map_work(&e->depthwise->epilogue));
  const double warp = rows * (ROW + COPY * copies) + expanded_rows * expanding + outputs * convolving;
  const double load = (double)ceil_div(backend_extent(backend, block_count(e, t), shapes), backend->target.processors);
  const double busy = ceil(load * t.warps / 4) * warp * (1 + CROWDING * fmax(t.warps - 4, 0));
  const double waiting = ceil(load / p->occupancy) * LONE_WARP * warp;
  const Size bytes = size_add(size_times(shape_count(&e->depthwise->sum.root->shape), p->output_bytes),
                              shape_count(&e->first->inputs.items[0].value->shape));
  const double memory = streaming_microseconds(backend, (double)backend_extent(backend, bytes, shapes));
  return fmax(streaming_microseconds(backend, 0) + hypot(busy, waiting) / backend->target.clock_hertz * 1e6, memory);
}

static void configure(Backend *backend, const Group *merged, Bindings *shapes, Candidates *candidates) {
  static const int widths[] = {4, 5, 6, 7, 8, 10, 12, 14, 16}, heights[] = {2, 4, 7, 10, 14, 20, 28, 56};
  const Dotted e = dotted_of(merged);
  const int64_t height = size_upper_bound(output_extent(&e, AXIS_Y));
  for (int i = 0; i < COUNT_OF(widths); ++i)
    for (int warps = 2; warps <= 8; ++warps) {
      DottedTiling t = {0, widths[i], warps};
      const DottedParameters p = parameters_of(backend, &e, t);
      // A strip that is wider than the picture is no better than a narrower one.
      if (i && size_upper_bound(output_extent(&e, AXIS_X)) <= widths[i - 1]) break;
      for (int j = 0; p.occupancy && j < COUNT_OF(heights) && t.band_rows < height; ++j) {
        t.band_rows = heights[j];
        Candidate candidate = {.microseconds = estimate(backend, &e, t, &p, shapes)};
        memcpy(candidate.configuration.knobs, &t, sizeof t);
        vec_push(backend->arena, &candidates->list, candidate);
      }
    }
}

// ---- Emitting ----

// As mma.sync takes its first operand, with a thread's two channels as rows 8 apart.
static Bytes pack_fragments(Arena *arena, const Dotted *e, const DottedParameters *p, const float *weights) {
  const int64_t steps = dotted_weights(*p).steps, depth = e->expansion.product->channels;
  const size_t size = (size_t)(round_up(p->channels, WARP_CHANNELS) * steps * 32);
  uint8_t *bytes = arena_alloc(arena, size, 1);
  for (int64_t channel = 0; channel < p->channels; ++channel)
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t byte = k * dtype_bytes(e->expansion.format.storage);
      const int64_t fragment = channel / WARP_CHANNELS * steps + byte / 32;
      const int64_t lane = channel % WARP_CHANNELS / 2 * 4 + byte % 16 / 4, word = byte % 32 / 16 * 2 + channel % 2;
      operand_store(e->expansion.format, bytes + (fragment * 32 + lane) * 16 + word * 4 + byte % 4,
                    weights[channel * depth + k]);
    }
  return (Bytes){bytes, size};
}

static void pack_bias(const Pointwise *expansion, const float *weights, int64_t channel, uint32_t *word) {
  const int64_t depth = expansion->product->channels;
  const float bias = linear_sum_bias(expansion->sum, channel);
  memcpy(word, &bias, sizeof bias);
  for (int64_t k = 0; expansion->format.storage == DTYPE_U8 && k < depth; ++k)
    *word += (uint32_t)(128 * (int32_t)weights[channel * depth + k]);
}

static Bytes pack_records(Arena *arena, const Dotted *e, const DottedParameters *p, const float *expansion,
                          const float *taps) {
  const DottedWeights w = dotted_weights(*p);
  const size_t count = (size_t)(round_up(p->channels, WARP_CHANNELS) * w.record);
  uint32_t *words = arena_new(arena, uint32_t, count);
  for (int64_t channel = 0; channel < p->channels; ++channel) {
    uint32_t *record = words + channel * w.record;
    pack_bias(&e->expansion, expansion, channel, record + w.bias);
    for (int64_t tap = 0; tap < e->depthwise->filter.tap_count; ++tap) {
      const int64_t y = tap / p->taps_x, x = tap % p->taps_x;
      const int64_t byte = y == COLUMN_TAPS ? 4 * (int64_t)w.last_row + x
                                            : 4 * (w.columns + x) + y + max_i64(COLUMN_TAPS - p->taps_y, 0);
      ((int8_t *)record)[byte] = (int8_t)taps[tap * p->channels + channel];
    }
  }
  return (Bytes){(const uint8_t *)words, count * sizeof *words};
}

static void write_weights(KernelWriter *k, const Dotted *e, const DottedParameters *p) {
  Arena *scratch = arena_open(), *arena = k->backend->arena;
  const float *expansion = product_weights(scratch, e->expansion.product);
  kernel_weights(k, "fragments", DTYPE_U32, pack_fragments(arena, e, p, expansion));
  kernel_weights(k, "records", DTYPE_U32,
                 pack_records(arena, e, p, expansion, product_weights(scratch, &e->depthwise->filter)));
  arena_close(scratch);
}

static void emit_with_sums(Backend *backend, Block *block, const Group *merged, const Configuration *configuration,
                           int sums) {
  const Dotted e = dotted_of(merged);
  const DottedTiling t = tiling_of(configuration);
  const DottedParameters p = parameters_of(backend, &e, t);
  const Group first = group_part(backend, merged, 0), second = group_part(backend, merged, 1);
  const Placement *input = &first.inputs.items[0].at, *output = &second.outputs.items[0].at;

  KernelWriter *k = kernel_begin(backend, "expanded_int8");
  kernel_parameters(k, "expanded_int8_parameters.cuh", DottedParameters, "P", &p);
  if (sums >= 0) depthwise_write_sums(k, output->type, sums);
  kernel_pointer(k, "input", input, ACCESS_READ);
  kernel_size(k, "image_step", input->walk.strides[0]);
  kernel_pointer(k, "output", output, ACCESS_WRITE);
  kernel_size(k, "output_image_step", output->walk.strides[0]);
  kernel_size(k, "output_y_step", output->walk.strides[2]);
  kernel_size(k, "output_x_step", output->walk.strides[3]);
  kernel_int(k, "images", e.depthwise->sum.root->shape.dims[0]);
  kernel_int(k, "band_rows", size_of(t.band_rows));
  kernel_int(k, "bands", band_count(&e, t));
  write_weights(k, &e, &p);
  conv_write_axes(k, second.anchor, input, 2, 1);
  text_printf(&k->functions, "#include \"expanded_int8_pairs.cuh\"\n\n");
  epilogue_write_in(k, "expansion", &first, e.expansion.epilogue, 2);
  second.outputs.items[0].internal = true;
  epilogue_write(k, &second, &e.depthwise->epilogue, 2);
  second.outputs.items[0].internal = false;
  text_printf(&k->code, "typedef %s Input;\ntypedef %s Sum;\ntypedef %s Element;\ntypedef %s Output;\n",
              device_type(input->type), device_type(format_sum_type(e.expansion.format)),
              device_type(second.inputs.items[0].at.type), device_type(output->type));
  text_printf(&k->code, "#define MMA mma_%s\n#include \"expanded_int8.cuh\"\n",
              device_type(input->type == DTYPE_U8 ? DTYPE_I8 : input->type));
  k->launch.grid[0] = block_count(&e, t);
  k->launch.threads = 32 * t.warps;
  k->launch.shared_bytes = dotted_shared(p).bytes;

  Group shown = {.tactic = &expanded_int8_tactic, .outputs = second.outputs};
  vec_push(backend->arena, &shown.inputs, first.inputs.items[0]);
  vec_each (node, &first.nodes) group_add_node(backend, &shown, *node);
  vec_each (node, &second.nodes) group_add_node(backend, &shown, *node);
  kernel_finish(k, block,
                group_label(backend, &shown,
                            kernel_text(k, "%dx%d outputs a thread, %d warps%s", t.band_rows, t.tile_x, t.warps,
                                        sums >= 0 ? ", with sums" : "")));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  emit_with_sums(backend, block, group, configuration, -1);
}

const ExpandingKernel expanded_int8_kernel = {find, configure, tiles, emit_with_sums};

const Tactic expanded_int8_tactic = {.name = "expanded_int8",
                                     .tier = TIER_PORTABLE,
                                     .configure = configure,
                                     .emit = emit,
                                     .offer = offer,
                                     .thrift = 2,
                                     .outclasses = true};
