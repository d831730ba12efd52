// The tactic for hopper_patch.cuh: a convolution of few channels, alone or with the pointwise layer that narrows it.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/fused/pointwise.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

#include "cuda/tactics/matmul/hopper_patch_parameters.cuh"

extern const Tactic hopper_patch_tactic;

// From FULL_STEP_CHANNELS on, hopper_gemm fetches whole cache lines, and only a follower is worth an offer.
enum { FULL_STEP_CHANNELS = 64, MOST_STEPS = 64, LONGEST_STRIDE = 2, LONGEST_REACH = 16, WORKING_REGISTERS = 44 };

// The group's parts are the leader and any follower.
static const Gemm *layer_of(const Group *group, int part) { return group->parts.items[part].group->detail; }

// ---- Offering ----

static bool can_lead(const Backend *backend, const Group *group) {
  const Gemm *gemm = group && group->tactic == &hopper_gemm_tactic ? group->detail : NULL;
  if (!gemm || gemm->sum.product_count > 1 || dtype_bytes(gemm->format.storage) != 2) return false;
  const Product *p = gemm->sum.products;
  if (!product_is_plain(p) || p->spatial != 2 || p->tap_count == 1 || p->channels % 8 ||
      p->channels * p->tap_count > 16ll * MOST_STEPS || p->columns > GEMM_WIDEST_TILE)
    return false;
  for (const ProductAxis *axis = p->axes + AXIS_Y; axis <= p->axes + AXIS_X; ++axis)
    if (axis->stride > LONGEST_STRIDE || (axis->taps - 1) * axis->dilation > LONGEST_REACH) return false;
  // Each block fetches all the weights, which takes as long as a few squares do.
  return backend_typical(backend, epilogue_rows(&gemm->epilogue)) >=
         2ll * SQUARE_SIDE * SQUARE_SIDE * backend->target.processors;
}

static bool can_follow(const Group *leading, const Group *following, const Pointwise *follower) {
  const Gemm *leader = leading->detail;
  return follower->product->node->op == OP_CONV && follower->format.storage == leader->format.storage &&
         feeds_first_input(leading, following) && follower->product->channels % 8 == 0 &&
         follower->product->columns < follower->product->channels &&
         !epilogue_loaded_registers(leading, &leader->epilogue, 1);
}

static void offer_parts(Fuser *fuser, const Group *const *parts, int count) {
  Group *group = fuser_merge(fuser, &hopper_patch_tactic, parts, count);
  if (!group || fuser_links(group) != count - 1) return;
  const Group *last = parts[count - 1];
  const int skipped = group->inputs.count - last->inputs.count;
  group->overwriter = count - 1;
  group->first_overwritable = skipped + last->first_overwritable;
  group->end_overwritable = skipped + last->end_overwritable;
  fuser_offer(fuser, group);
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  Pointwise follower;
  if (can_lead(backend, last) && ((const Gemm *)last->detail)->sum.products->channels < FULL_STEP_CHANNELS)
    offer_parts(fuser, &last, 1);
  if (!pointwise_of(last, &follower) || last->tactic != &hopper_gemm_tactic) return;
  const Group *leader = fuser_writer(fuser, &last->inputs.items[0]);
  if (can_lead(backend, leader) && can_follow(leader, last, &follower))
    offer_parts(fuser, (const Group *[]){leader, last}, 2);
}

// ---- Configurations ----

// Vectors are 16 bytes unless that would widen the tile.
static PatchLayer shape_layer(int64_t columns, int64_t depth) {
  const int tile = (int)round_up(columns, 16);
  return (PatchLayer){(int)columns, tile, tile % 32 ? 4 : 8, (int)ceil_div(depth, 16)};
}

static PatchAxis axis_of(const Product *p, int axis) {
  return (PatchAxis){(int)p->axes[axis].taps, (int)p->axes[axis].stride, (int)p->axes[axis].dilation};
}

static int span_of(PatchAxis axis, int tile) { return (tile - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1; }

static PatchParameters parameters_of(const Group *group, PatchTiling t) {
  const Product *first = layer_of(group, 0)->sum.products;
  const Size *dims = first->node->outputs[0]->shape.dims;
  PatchParameters p = {.tiling = t,
                       .y = axis_of(first, AXIS_Y),
                       .x = axis_of(first, AXIS_X),
                       .vectors = (int)first->channels / 8,
                       .leader = shape_layer(first->columns, first->channels * first->tap_count),
                       .ragged = !size_divides(dims[2], size_of(SQUARE_SIDE), NULL) ||
                                 !size_divides(dims[3], size_of((int64_t)SQUARE_SIDE * t.squares), NULL)};
  if (group->parts.count > 1) p.follower = shape_layer(layer_of(group, 1)->sum.products->columns, first->columns);
  p.span_y = span_of(p.y, SQUARE_SIDE);
  p.span_x = span_of(p.x, SQUARE_SIDE * t.squares);
  p.pitch = (int)round_up(p.span_x, p.x.stride);
  p.plane_bytes = conv_plane_bytes(p.span_y * p.pitch * PATCH_CELL_BYTES, p.vectors);
  return p;
}

static Size count_tiles(const Group *group, const PatchTiling *t) {
  const Size *dims = layer_of(group, 0)->sum.root->shape.dims;
  return size_mul(size_mul(dims[0], size_ceil_div(dims[2], size_of(SQUARE_SIDE))),
                  size_ceil_div(dims[3], size_of((int64_t)SQUARE_SIDE * t->squares)));
}

static bool fits(const Backend *backend, const Group *group, const PatchParameters *p) {
  const PatchTiling *t = &p->tiling;
  const int last = group->parts.count - 1;
  const PatchLayer *layer = last ? &p->follower : &p->leader;
  const int loaded =
      layer->tile / (2 * layer->width) *
      epilogue_loaded_registers(group->parts.items[last].group, &layer_of(group, last)->epilogue, layer->width);
  const int64_t sums = max_i64(p->leader.tile / 2, p->leader.tile / 4 + p->follower.tile / 2);
  const int64_t registers = t->squares * (sums + loaded + 2) + WORKING_REGISTERS;
  return round_up(registers, 8) <=
             min_i64(PROCESSOR_REGISTERS / 128 / t->groups / t->occupancy, MOST_THREAD_REGISTERS) &&
         target_blocks_that_fit(&backend->target, patch_shared(*p).bytes) >= t->occupancy;
}

// Cycles of a multiprocessor.
static const struct {
  double tile, copy, element; // instructions of a warp: for a tile, for each of its copies, and for each result
  double latency, fetch;      // that a warpgroup waits: in each tile, and for a patch to come
  double start, weight_bytes_per_cycle, patch_bytes_per_cycle;
} costs = {.tile = 100,
           .copy = 6,
           .element = 2,
           .latency = 500,
           .fetch = 1500,
           .start = 1000,
           .weight_bytes_per_cycle = 40,
           .patch_bytes_per_cycle = 32};

static double estimate(Backend *backend, const Group *group, const PatchParameters *p, Bindings *shapes) {
  const PatchTiling *t = &p->tiling;
  // A narrow product waits for shared memory.
  const double products = t->squares * (p->leader.steps * fmax(p->leader.tile / 2.0, 16 + p->leader.tile / 4.0) +
                                        p->follower.steps * p->follower.tile / 2.0);
  const double copies = p->span_y * p->span_x * p->vectors;
  double instructions = costs.tile + costs.copy * copies / 128;
  for (int i = 0; i < group->parts.count; ++i)
    instructions += t->squares * (i ? p->follower : p->leader).tile / 2.0 *
                    (costs.element + 0.7 * epilogue_map_work(&layer_of(group, i)->epilogue));
  const double busy = fmax(fmax(products + copies / 8, instructions), 16 * copies / costs.patch_bytes_per_cycle);
  const double alone = products + instructions + costs.latency + costs.fetch / t->stages;
  const int64_t load = ceil_div(backend_extent(backend, count_tiles(group, t), shapes), backend->target.processors);
  const double waiting = (double)ceil_div(load, (int64_t)t->groups * t->occupancy) * alone;
  const double cycles = costs.start + t->occupancy * patch_shared(*p).weight_bytes / costs.weight_bytes_per_cycle +
                        hypot((double)load * busy, waiting);
  const double launch = streaming_microseconds(backend, 0);
  const double bytes = (double)backend_extent(backend, group_bytes(group), shapes);
  return launch + hypot(cycles / backend->target.clock_hertz * 1e6, streaming_microseconds(backend, bytes) - launch);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int crews[][2] = {{2, 1}, {3, 1}, {4, 1}, {5, 1}, {6, 1}, {2, 2}}; // warpgroups, and occupancy
  for (int i = 0; i < COUNT_OF(crews); ++i)
    for (int squares = 1; squares <= 2; ++squares)
      for (int stages = 1; stages <= 2; ++stages) {
        const PatchTiling t = {crews[i][0], squares, stages, crews[i][1]};
        const PatchParameters p = parameters_of(group, t);
        if (!fits(backend, group, &p)) continue;
        Candidate candidate = {.microseconds = estimate(backend, group, &p, shapes)};
        memcpy(candidate.configuration.knobs, &t, sizeof t);
        vec_push(backend->arena, &candidates->list, candidate);
      }
}

// ---- Emitting ----

// Where a column is among a wgmma's, which leaves a thread two of every eight.
static int64_t column_place(const PatchLayer *layer, int64_t column) {
  const int64_t width = layer->width;
  return column / (4 * width) * 4 * width + column % width / 2 * 8 + column / width % 4 * 2 + column % 2;
}

// Where a channel of a tap is along K.
static int64_t depth_place(const PatchParameters *p, bool follows, int64_t tap, int64_t channel) {
  if (follows) return column_place(&p->leader, channel);
  const int term = (int)(channel / 8 * p->y.taps * p->x.taps + tap);
  return 8ll * (term / 2 * 2 + patch_place_in_step(*p, term)) + channel % 8;
}

static Bytes pack(Arena *arena, const Group *group, const PatchParameters *p) {
  const PatchShared shared = patch_shared(*p);
  uint8_t *bytes = arena_alloc(arena, (size_t)shared.weight_bytes, 1);
  Arena *scratch = arena_open();
  for (int follows = 0; follows < group->parts.count; ++follows) {
    const Gemm *gemm = layer_of(group, follows);
    const Product *product = gemm->sum.products;
    const PatchLayer *layer = follows ? &p->follower : &p->leader;
    const float *weights = product_weights(scratch, product);
    uint8_t *matrix = bytes + (follows ? shared.follower - shared.leader : 0);
    float *bias = (float *)(bytes + (follows ? shared.follower_bias : shared.leader_bias) - shared.leader);
    for (int64_t column = 0; column < product->columns; ++column) bias[column] = linear_sum_bias(&gemm->sum, column);
    for (int64_t i = 0; i < product->tap_count * product->channels; ++i) {
      const int64_t tap = i / product->channels, channel = i % product->channels;
      const int64_t k = depth_place(p, follows, tap, channel);
      for (int64_t column = 0; column < product->columns; ++column)
        operand_store(gemm->format, matrix + 16 * (k / 8 * layer->tile + column_place(layer, column)) + k % 8 * 2,
                      weights[(tap * product->columns + column) * product->channels + channel]);
    }
  }
  arena_close(scratch);
  return (Bytes){bytes, (size_t)shared.weight_bytes};
}

static const char *describe(KernelWriter *k, OperandFormat format, const PatchParameters *p) {
  const PatchTiling *t = &p->tiling;
  return kernel_text(k, "%s %dx%d pixels%s, %d warpgroups, %d stage%s, %d per SM", format.name, SQUARE_SIDE,
                     SQUARE_SIDE * t->squares,
                     p->follower.tile ? kernel_text(k, " into %d columns", p->follower.tile) : "", t->groups, t->stages,
                     t->stages > 1 ? "s" : "", t->occupancy);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  PatchTiling t;
  memcpy(&t, configuration->knobs, sizeof t);
  const PatchParameters p = parameters_of(group, t);
  const int follows = group->parts.count - 1;
  const Group first = group_part(backend, group, 0), last = group_part(backend, group, follows);
  const Gemm *leader = first.detail;
  const Placement *input = &first.inputs.items[0].at;
  const Size tiles = count_tiles(group, &t);

  KernelWriter *k = kernel_begin(backend, "hopper_patch");
  kernel_parameters(k, "hopper_patch_parameters.cuh", PatchParameters, "P", &p);
  kernel_define(k, "FOLLOWS", follows);
  kernel_pointer(k, "input", input, ACCESS_READ);
  kernel_size(k, "image_step", input->walk.strides[0]);
  kernel_weights(k, "weights", DTYPE_U8, pack(backend->arena, group, &p));
  kernel_int(k, "tiles", tiles);
  kernel_neighbours(k);
  conv_write_axes(k, leader->sum.products->node, input, 2, 1);
  wgmma_define(k, "mma", leader->format, p.leader.tile, false, false);
  if (follows) {
    wgmma_define(k, "follower_mma", leader->format, p.follower.tile, true, false);
    epilogue_write_in(k, "leader", &first, &leader->epilogue, p.leader.width);
  }
  epilogue_write(k, &last, &layer_of(group, follows)->epilogue, (follows ? p.follower : p.leader).width);
  text_printf(&k->code, "#include \"hopper_patch.cuh\"\n");
  k->launch.grid[0] = size_min(tiles, size_of((int64_t)backend->target.processors * t.occupancy));
  k->launch.threads = 128 * t.groups;
  k->launch.shared_bytes = patch_shared(p).bytes;
  kernel_finish(k, block, group_label(backend, group, describe(k, leader->format, &p)));
}

const Tactic hopper_patch_tactic = {
    .name = "hopper_patch", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 3};
