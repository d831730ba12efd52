// The tactic for gated_codes.cuh: the maps that dequantise and gate a tensor, and the pointwise convolution after them.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/fused/codings.h"
#include "cuda/tactics/fused/pointwise.h"

#include "cuda/tactics/fused/gated_codes_parameters.cuh"

extern const Tactic gated_codes_tactic;

enum { MOST_COLUMNS = 1024, MOST_WARPS = 16, MOST_STAGES = 4, MOST_REGISTERS = 248, MOST_RESIDENT_WARPS = 48 };

// The group's parts are the generic kernel and the convolution.
typedef struct Gated {
  Pointwise layer;
  const Value *codes, *gates;
  ChannelCoding *codings;
} Gated;

// ---- Offering ----

// NaN unless it is one of the codes, or for FP8 zero.
static float zero_point(const Gated *g, int64_t channel) {
  const DTypeInfo *info = dtype_info(g->codes->type);
  const float exact = -g->codings[channel].shift / g->codings[channel].scale, zero = rintf(exact);
  const bool fits = dtype_is_float(g->codes->type) ? exact == 0 : zero >= info->lowest && zero <= info->highest;
  return fits && fabsf(exact - zero) < 1e-3F ? zero : NAN;
}

static bool reads_codes(const Backend *backend, const Group *maps, const Gated *g) {
  const DType type = g->codes->type;
  const Shape *shape = &g->codes->shape;
  Placement at;
  bool fits = (type == DTYPE_I8 || type == DTYPE_U8 ||
               (type == DTYPE_F8_E4M3FN && target_multiplies(&backend->target, type))) &&
              group_find_operand(maps, g->codes, &at) && at.type == type &&
              placement_meets(&at, shape,
                              &(Demand){.vector_rows = true, .inner_axis = 1, .merged_axes = (1u << shape->rank) - 4},
                              backend->plan->buffers.items[at.buffer].bytes);
  for (int64_t c = 0; fits && c < g->layer.product->channels; ++c) fits = !isnan(zero_point(g, c));
  return fits;
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  Gated g = {0};
  if (!backend->target.async_copies || !pointwise_of(last, &g.layer) || g.layer.format.storage != DTYPE_F16) return;
  const Product *product = g.layer.product;
  const Group *maps = fuser_writer(fuser, &last->inputs.items[0]);
  const Node *gating = last->inputs.items[0].value->node;
  if (product->node->op != OP_CONV || product->channels % 8 || product->columns > MOST_COLUMNS || !maps ||
      maps->tactic != &generic_tactic || !feeds_first_input(maps, last) || !node_is_map(gating, SCALAR_MUL))
    return;
  g.codings = arena_new(backend->arena, ChannelCoding, product->channels);
  for (int i = 0; i < 2; ++i) {
    g.codes = codings_find(gating->inputs[i], 1, g.codings);
    g.gates = gating->inputs[!i];
    if (!g.codes || !reads_codes(backend, maps, &g) || !is_gate_for_channels(maps, g.gates)) continue;
    Group *group = fuser_merge(fuser, &gated_codes_tactic, (const Group *[]){maps, last}, 2);
    if (!group || !group->outputs.items[0].internal) return;
    group->detail = arena_copy(backend->arena, &g, sizeof g);
    fuser_offer(fuser, group);
    return;
  }
}

// ---- Configurations ----

static Size pixels_of(const Gated *g) { return shape_product(&g->codes->shape, 2, g->codes->shape.rank); }
static int warps_of(const GatedTiling *t) { return t->warps_down * t->warps_across; }
static int64_t rows_of(const GatedTiling *t) { return (int64_t)t->warps_down * WARP_ROWS; }

static Size block_count(const Gated *g, const GatedParameters *p) {
  const Size tiles = size_ceil_div(pixels_of(g), size_of(rows_of(&p->tiling)));
  return size_times(size_mul(g->codes->shape.dims[0], tiles), p->slices);
}

// The occupancy is 0 if the tiling cannot serve.
static GatedParameters parameters_of(const Backend *backend, const Group *group, GatedTiling t) {
  enum { WORKING_REGISTERS = 36 };
  const Gated *g = group->detail;
  GatedParameters p = {t, (int)g->layer.product->channels, (int)g->layer.product->columns, 0, 0, 0, 0};
  p.chunks = (int)ceil_div(p.channels, (int64_t)t.steps * STEP_CHANNELS);
  p.slices = (int)ceil_div(p.columns, 16 * (int64_t)t.warps_across * t.warp_16s);
  p.stages = (int)min_i64(p.chunks, MOST_STAGES);
  const int64_t copies = ceil_div(rows_of(&t) * t.steps, 32 * (int64_t)warps_of(&t));
  const int loaded = epilogue_loaded_registers(group->parts.items[1].group, g->layer.epilogue, 4);
  const int constants = 8 + epilogue_shared_registers(group->parts.items[1].group, g->layer.epilogue, 4);
  const int64_t registers = round_up(WARP_ROWS / 8 * t.warp_16s * (4 + loaded) + constants * min_i64(t.warp_16s, 2) +
                                         (p.chunks > 1 ? 3 * copies : 0) + WORKING_REGISTERS,
                                     8);
  const int64_t warps = min_i64(target_warps_that_fit(registers), MOST_RESIDENT_WARPS);
  if (registers <= MOST_REGISTERS)
    p.occupancy = (int)min_i64(warps / warps_of(&t),
                               target_blocks_that_fit(&backend->target, p.stages * (int64_t)gated_stage(t).bytes));
  return p;
}

// Counts the cycles for which a warp keeps its scheduler, its tensor core or its share of shared memory.
static double estimate(Backend *backend, const Group *group, const GatedParameters *p, Bindings *shapes) {
  static const double START = 120, CHUNK = 60, STEP_LATENCY = 40, FIRST_LOAD = 1500, L2_BYTES_PER_CYCLE = 45;
  static const double CROWDING = 0.01;  // for each warp that waits at a barrier
  static const double MMA_REACH = 0.45; // of the tensor cores' peak
  const Gated *g = group->detail;
  const GatedTiling *t = &p->tiling;
  const GatedStage stage = gated_stage(*t);
  const double mma_cycles = 4.0 * 16 * 8 * 16 / (MMA_REACH * backend->target.half_rate);
  const double products = 4.0 * t->warp_16s;
  const double pixels = fmax((double)backend_extent(backend, pixels_of(g), shapes), 1);
  const double filled = ceil(pixels / WARP_ROWS) / ceil(pixels / (double)rows_of(t)) / t->warps_down;
  const double step = fmax(hypot(products * mma_cycles, 36), 16 * t->warp_16s + 16);
  const double copying = 6 * ceil((double)stage.bytes / GROUP_BYTES / warps_of(t));
  const double warp = START + 4 * products * (3 + epilogue_map_work(g->layer.epilogue)) +
                      p->chunks * (CHUNK + copying + t->steps * step * filled);
  const double load = (double)ceil_div(backend_extent(backend, block_count(g, p), shapes), backend->target.processors);
  const double busy = fmax(ceil(load * warps_of(t) / 4) * warp, load * p->chunks * stage.bytes / L2_BYTES_PER_CYCLE);
  const double waiting = ceil(load / p->occupancy) * (FIRST_LOAD + warp + p->chunks * t->steps * STEP_LATENCY);
  const Size bytes = size_add(shape_count(&g->codes->shape), size_times(shape_count(&g->layer.sum->root->shape), 2));
  const double launch = streaming_microseconds(backend, 0);
  // A chunk that ends within a sector of 32 bytes leaves it to be fetched again.
  const double memory = (streaming_microseconds(backend, (double)backend_extent(backend, bytes, shapes)) - launch) *
                        (p->chunks > 1 && t->steps % 2 ? 1 + 1.0 / t->steps : 1) * (1 + CROWDING * warps_of(t));
  return launch + cbrt((pow(busy, 3) + pow(waiting, 3)) * pow(1e6 / backend->target.clock_hertz, 3) + pow(memory, 3));
}

// Adds the tiling with each length of chunk that wastes little.
static void list_chunks(Backend *backend, const Group *group, GatedTiling t, Bindings *shapes, Candidates *candidates) {
  enum { MOST_STEPS = 9 };
  const int64_t steps = ceil_div(((const Gated *)group->detail)->layer.product->channels, STEP_CHANNELS);
  for (t.steps = (int)min_i64(steps, 2); t.steps <= min_i64(steps, MOST_STEPS); ++t.steps) {
    const GatedParameters p = parameters_of(backend, group, t);
    if (!p.occupancy || 10 * (int64_t)p.chunks * t.steps > 11 * steps) continue;
    Candidate candidate = {.microseconds = estimate(backend, group, &p, shapes)};
    memcpy(candidate.configuration.knobs, &t, sizeof t);
    vec_push(backend->arena, &candidates->list, candidate);
  }
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  enum { MOST_16S = 8, MOST_WARPS_DOWN = 8, MOST_WARPS_ACROSS = 6 };
  const int64_t groups = ceil_div(((const Gated *)group->detail)->layer.product->columns, 16);
  GatedTiling t = {0};
  for (t.warp_16s = 1; t.warp_16s <= min_i64(groups, MOST_16S); ++t.warp_16s)
    for (t.warps_across = 1; t.warps_across <= MOST_WARPS_ACROSS; ++t.warps_across) {
      if (6 * round_up(groups, (int64_t)t.warps_across * t.warp_16s) > 7 * groups) continue;
      for (t.warps_down = 1; t.warps_down <= MOST_WARPS_DOWN && warps_of(&t) <= MOST_WARPS; ++t.warps_down)
        if (warps_of(&t) > 1) list_chunks(backend, group, t, shapes, candidates);
    }
}

// ---- Emitting ----

typedef struct Packed {
  uint8_t *chunks;
  float *units, *bias; // what a column's sums are multiplied by, and what is then added
} Packed;

// Each column's weights are brought into the upper part of float16's range, whatever the scales of the codes.
static void pack_column(const Gated *g, const GatedParameters *p, const float *weights, int64_t column,
                        const Packed *packed) {
  enum { TOP_EXPONENT = 12 };
  const GatedTiling *t = &p->tiling;
  const int64_t groups = (int64_t)t->warps_across * t->warp_16s, chunk_bytes = gated_stage(*t).gates;
  double largest = 0;
  for (int64_t k = 0; k < p->channels; ++k) largest = fmax(largest, fabs((double)weights[k] * g->codings[k].scale));
  int exponent = 0;
  if (isfinite(largest)) frexp(largest, &exponent);
  packed->units[column] = ldexpf(1, exponent - TOP_EXPONENT + DECODING_SHIFT);
  packed->bias[column] = linear_sum_bias(g->layer.sum, column);
  for (int64_t k = 0; k < p->channels; ++k) {
    const int64_t step = k / STEP_CHANNELS, chunk = column / 16 / groups * p->chunks + step / t->steps;
    const int64_t lane = 4 * (column % 16 / 4 * 2 + column % 2) + k % STEP_CHANNELS / 4;
    operand_store(g->layer.format,
                  packed->chunks + chunk * chunk_bytes +
                      (step % t->steps * groups + column / 16 % groups) * GROUP_BYTES + 16 * lane + column % 4 / 2 * 8 +
                      k % 4 * 2,
                  (float)ldexp((double)weights[k] * g->codings[k].scale, TOP_EXPONENT - exponent));
  }
}

// The kernel plants a code, made unsigned, in the mantissa of 1024.
static void pack_offsets(const Gated *g, const GatedParameters *p, uint8_t *chunks) {
  const GatedStage stage = gated_stage(p->tiling);
  const int64_t chunk = (int64_t)p->tiling.steps * STEP_CHANNELS;
  for (int64_t slice = 0; slice < p->slices; ++slice)
    for (int64_t k = 0; k < p->channels; ++k)
      operand_store(g->layer.format,
                    chunks + (slice * p->chunks + k / chunk) * stage.gates + stage.offsets + k % chunk * 2,
                    -ldexpf(zero_point(g, k) + (g->codes->type == DTYPE_I8 ? 1152.F : 1024.F), -DECODING_SHIFT));
}

static void write_weights(KernelWriter *k, const Gated *g, const GatedParameters *p) {
  Arena *arena = k->backend->arena, *scratch = arena_open();
  const size_t size = (size_t)p->slices * (size_t)p->chunks * (size_t)gated_stage(p->tiling).gates;
  const size_t columns = (size_t)round_up(p->columns, 4);
  const Packed packed = {arena_alloc(arena, size, 1), arena_new(arena, float, columns),
                         arena_new(arena, float, columns)};
  const float *weights = product_weights(scratch, g->layer.product);
  for (int64_t column = 0; column < p->columns; ++column)
    pack_column(g, p, weights + column * p->channels, column, &packed);
  pack_offsets(g, p, packed.chunks);
  arena_close(scratch);
  kernel_weights(k, "weights", DTYPE_U8, (Bytes){packed.chunks, size});
  kernel_weights(k, "units", DTYPE_F32, (Bytes){(const uint8_t *)packed.units, columns * sizeof(float)});
  kernel_weights(k, "bias", DTYPE_F32, (Bytes){(const uint8_t *)packed.bias, columns * sizeof(float)});
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Gated *g = group->detail;
  GatedTiling t;
  memcpy(&t, configuration->knobs, sizeof t);
  const GatedParameters p = parameters_of(backend, group, t);
  const Group maps = group_part(backend, group, 0), layer = group_part(backend, group, 1);
  const Shape *shape = &g->codes->shape;
  Placement codes, gates;
  ensure(group_find_operand(&maps, g->codes, &codes) && group_find_operand(&maps, g->gates, &gates));
  int pixel_axis = shape->rank - 1;
  while (pixel_axis > 2 && size_upper_bound(shape->dims[pixel_axis]) <= 1) --pixel_axis;

  KernelWriter *k = kernel_begin(backend, "gated_codes");
  kernel_parameters(k, "gated_codes_parameters.cuh", GatedParameters, "P", &p);
  kernel_define(k, "INTEGER_CODES", !dtype_is_float(codes.type));
  kernel_pointer(k, "input", &codes, ACCESS_READ);
  kernel_size(k, "image_step", codes.walk.strides[0]);
  kernel_size(k, "pixel_step", codes.walk.strides[pixel_axis]);
  kernel_size(k, "pixels", pixels_of(g));
  kernel_pointer(k, "gates", &gates, ACCESS_READ);
  kernel_size(k, "gate_step", gates.walk.strides[0]);
  kernel_neighbours(k);
  write_weights(k, g, &p);
  epilogue_write(k, &layer, g->layer.epilogue, 4);
  text_printf(&k->code, "typedef %s Code;\n#include \"gated_codes.cuh\"\n", device_type(codes.type));
  k->launch.grid[0] = block_count(g, &p);
  k->launch.threads = 32 * warps_of(&t);
  k->launch.shared_bytes = p.stages * gated_stage(t).bytes;
  kernel_finish(
      k, block,
      group_label(backend, group,
                  kernel_text(k, "%s, %dx%d warps of %dx%d, %d channels at a time", device_type(codes.type),
                              t.warps_down, t.warps_across, WARP_ROWS, 16 * t.warp_16s, t.steps * STEP_CHANNELS)));
}

const Tactic gated_codes_tactic = {.name = "gated_codes",
                                   .tier = TIER_PORTABLE,
                                   .abilities = ABILITY_GATED_CODES,
                                   .configure = configure,
                                   .emit = emit,
                                   .offer = offer,
                                   .thrift = 2,
                                   .outclasses = true};
