// The tactic for group_norm.cuh: its configurations, their estimates, and the kernels that each launches.
#include "cuda/tactics/norm/group_norm.h"

#include <math.h>

#include "cuda/fuser.h"
#include "cuda/generic/fusion.h"
#include "cuda/tactics/norm/group_norm_parameters.cuh"

// A block that applies merges at most this many of an image's slots.
enum { MOST_PARTS = 64, MOST_THREADS = 1024 };

// The knobs of a Configuration.
typedef struct Division {
  int kernels;    // 1 for a whole norm, 2 for statistics and applying, or 3 with one between that only merges
  int slab_bytes; // the least that a block takes of each pixel
  int threads, batch, cluster;
} Division;

int group_norm_width(const Group *group) { return 16 / dtype_bytes(group->inputs.items[0].at.type); }

int group_norm_atom(const Group *group) {
  const GroupNorm *norm = group->detail;
  return (int)gcd_i64(gcd_i64(norm->group_channels, group_norm_width(group)), norm->widest_atom);
}

static int vector_count(const NormParameters *p) { return (int)ceil_div(p->channels, p->width); }
static int slab_count(const NormParameters *p) { return (int)ceil_div(vector_count(p), p->slab_vectors); }

// The fewest whole groups that are whole vectors and at least `bytes`, and that leave no slab much smaller.
static int slab_vectors(const NormParameters *p, int bytes, int threads) {
  const int unit = p->group_channels / p->atom, vectors = vector_count(p), units = (int)ceil_div(vectors, unit);
  const int wanted = (int)max_i64(min_i64(ceil_div(bytes, 16 * (int64_t)unit), threads / unit), 1);
  int slabs = (int)max_i64(units / wanted, 1);
  while (slabs < units && ceil_div(units, slabs) * unit > threads) ++slabs;
  return slabs == 1 ? vectors : (int)ceil_div(units, slabs) * unit;
}

static NormParameters parameters_of(const Group *group, const Division *d, bool reads_moments, bool applies) {
  const GroupNorm *norm = group->detail;
  NormParameters p = {.channels = norm->channels,
                      .group_channels = norm->group_channels,
                      .width = group_norm_width(group),
                      .atom = group_norm_atom(group),
                      .batch = d->batch,
                      .ahead = d->batch,
                      .reads_moments = reads_moments,
                      .applies = applies,
                      .backwards = applies,
                      .shares_early = applies && epilogue_shares_weights_only(group, &norm->epilogue),
                      .cluster = d->cluster};
  p.slab_vectors = slab_vectors(&p, d->slab_bytes, d->threads);
  p.lanes = (int)max_i64(d->threads / p.slab_vectors, 1);
  p.threads = (int)round_up((int64_t)p.lanes * p.slab_vectors, 32);
  const int loaded = applies ? epilogue_loaded_registers(group, &norm->epilogue, p.width) : 0;
  while (p.ahead > 1 && p.ahead * loaded > 16) p.ahead /= 2;
  const int registers = 4 * p.batch + 4 * p.width / p.atom + p.ahead * loaded + 24 +
                        (applies ? epilogue_shared_registers(group, &norm->epilogue, p.width) + 8 : 0);
  p.occupancy = (int)min_i64(PROCESSOR_REGISTERS / p.threads / round_up(registers, 8), MOST_THREADS / p.threads);
  return p;
}

// Among how many blocks an image's slab is divided, so that all run at once. A part has at least `least` rows.
static Size parts_of(const Backend *backend, const GroupNorm *norm, const NormParameters *p, Size rows, int least,
                     int64_t most) {
  const Size blocks = size_of(backend->target.processors * max_i64(p->occupancy, 1));
  const Size fill = size_div(blocks, size_times(size_max(norm->images, size_of(1)), slab_count(p)));
  return size_max(size_min(size_min(fill, size_of(most)), size_ceil_div(rows, size_of(least))), size_of(1));
}

static Size pixel_parts(const Backend *backend, const GroupNorm *norm, const NormParameters *p, int kernels) {
  if (kernels == 1) return size_of(p->cluster);
  return parts_of(backend, norm, p, norm->pixels, p->lanes * p->batch,
                  kernels == 2 && !p->applies ? MOST_PARTS : INT32_MAX);
}

// ---- The cost model ----
// Times are in microseconds.

static const double LAUNCH = 1.9, ROUND_TRIP = 0.45, BLOCK_MERGE = 0.35, CLUSTER_EXCHANGE = 0.4;
static const double PROCESSOR_BYTES_PER_MICROSECOND = 70e3; // what one multiprocessor moves to and from L2

// `passes` is how many times the kernel moves the tensor through L2.
static double pixel_microseconds(Backend *backend, const Group *group, const NormParameters *p, int kernels,
                                 Bindings *shapes, double passes) {
  const GroupNorm *norm = group->detail;
  const double images = (double)backend_extent(backend, norm->images, shapes),
               pixels = (double)backend_extent(backend, norm->pixels, shapes),
               parts = (double)backend_extent(backend, pixel_parts(backend, norm, p, kernels), shapes);
  const double blocks = images * slab_count(p) * parts, load = ceil(blocks / backend->target.processors);
  const double slab_bytes = 16.0 * p->slab_vectors, block_bytes = slab_bytes * pixels / parts;
  // A narrow slab shares sectors and lines with its neighbours.
  const double waste = slab_count(p) == 1 ? 1 : 1 + (p->slab_vectors % 2 ? 24 : 12) / slab_bytes;
  const bool rereads =
      kernels == 1 && block_bytes * fmin(load, p->occupancy) > backend->target.processor_shared_bytes / 2.0;
  const double moved = (passes + rereads) * waste, rounds = ceil(pixels / parts / (p->lanes * p->batch));
  const double memory =
      streaming_microseconds(backend, moved * blocks * block_bytes) - streaming_microseconds(backend, 0);
  const double processor = load * moved * block_bytes / PROCESSOR_BYTES_PER_MICROSECOND;
  const double latency = ceil(load / p->occupancy) * (BLOCK_MERGE + (p->cluster > 1) * CLUSTER_EXCHANGE +
                                                      rounds * ROUND_TRIP * (1 + (kernels == 1 && rounds > 1) * 0.5));
  return LAUNCH + hypot(fmax(memory, processor), latency);
}

static double gather_microseconds(const NormParameters *p, double slots) {
  return ceil(slots / p->lanes / 4) * ROUND_TRIP / 2;
}

static double estimate(Backend *backend, const Group *group, const Division *d, Bindings *shapes) {
  const NormParameters last = parameters_of(group, d, d->kernels > 1, true),
                       first = parameters_of(group, d, false, false);
  const double applying = pixel_microseconds(backend, group, &last, d->kernels, shapes, 2);
  if (d->kernels == 1) return applying;
  const double slots = (double)backend_extent(backend, pixel_parts(backend, group->detail, &first, d->kernels), shapes);
  return applying + pixel_microseconds(backend, group, &first, d->kernels, shapes, 1) +
         (d->kernels == 3 ? LAUNCH + 2 * ROUND_TRIP : gather_microseconds(&last, slots));
}

static bool is_new_slab(const Group *group, const Division *d) {
  Division narrower = *d;
  narrower.slab_bytes /= 2;
  return d->slab_bytes == 16 ||
         parameters_of(group, &narrower, false, true).slab_vectors != parameters_of(group, d, false, true).slab_vectors;
}

static void consider(Backend *backend, const Group *group, const Division *d, Bindings *shapes,
                     Candidates *candidates) {
  const NormParameters p = parameters_of(group, d, d->kernels > 1, true);
  // The first of a kind is kept even if it spills, so that there always is one.
  if (!is_new_slab(group, d) || (!p.occupancy && candidates->list.count) ||
      norm_shared(p).bytes > backend->target.block_shared_bytes)
    return;
  Candidate candidate = {.microseconds = p.occupancy ? estimate(backend, group, d, shapes) : 1e6};
  memcpy(candidate.configuration.knobs, d, sizeof *d);
  vec_push(backend->arena, &candidates->list, candidate);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  // Threads, and pixels in a batch.
  static const int crews[][2] = {{256, 4}, {512, 4}, {128, 2}, {256, 2}, {256, 8}, {512, 8}, {1024, 2}};
  for (int i = 0; i < COUNT_OF(crews); ++i)
    for (int bytes = 16; bytes <= 1024; bytes *= 2) {
      for (int kernels = 2; kernels <= 3 && i < 2; ++kernels)
        consider(backend, group, &(Division){kernels, bytes, crews[i][0], crews[i][1], 1}, shapes, candidates);
      for (int cluster = 1; bytes <= 256 && cluster <= (backend->target.clusters ? 8 : 1); cluster *= 2)
        consider(backend, group, &(Division){1, bytes, crews[i][0], crews[i][1], cluster}, shapes, candidates);
    }
}

// ---- Emitting ----

PartialMoments group_norm_slots(Backend *backend, Block *block, const Group *group, Size slots) {
  const int width = group_norm_width(group);
  const int64_t atoms = round_up(((const GroupNorm *)group->detail)->channels, width) / group_norm_atom(group);
  const int moments = scratch_buffer(backend, block, size_times(slots, 8 * atoms));
  return (PartialMoments){.moments = moments, .counts = scratch_buffer(backend, block, size_times(slots, 4))};
}

static Size pixel_step(const Operand *input, int channel_axis) {
  int axis = input->value->shape.rank - 1;
  while (axis > 1 && (axis == channel_axis || size_upper_bound(input->value->shape.dims[axis]) <= 1)) --axis;
  return input->at.walk.strides[axis];
}

static KernelWriter *begin_kernel(Backend *backend, const Group *group, NormParameters p, Size parts,
                                  const PartialMoments *from) {
  const GroupNorm *norm = group->detail;
  const Operand *input = &group->inputs.items[0];
  KernelWriter *k = kernel_begin(backend, p.applies ? "group_norm" : "group_norm_moments");
  const bool reads_pixels = p.applies || !from;
  p.occupancy = (int)max_i64(p.occupancy, 1);
  p.tile_slots = from ? from->tile_slots : 0;
  kernel_parameters(k, "group_norm_parameters.cuh", NormParameters, "P", &p);
  // These leave out the code whose arguments the kernel lacks.
  kernel_define(k, "READS_PIXELS", reads_pixels);
  kernel_define(k, "READS_MOMENTS", from != NULL);
  kernel_define(k, "APPLIES", p.applies);
  kernel_size(k, "parts", parts);
  if (reads_pixels) {
    kernel_pointer(k, "input", &input->at, ACCESS_READ);
    kernel_size(k, "pixels", norm->pixels);
    kernel_size(k, "image_step", input->at.walk.strides[0]);
    kernel_size(k, "pixel_step", pixel_step(input, norm->channel_axis));
  }
  if (from) {
    kernel_address(k, "moments", DTYPE_F32, (Address){.buffer = from->moments}, ACCESS_READ);
    kernel_address(k, "counts", DTYPE_F32, (Address){.buffer = from->counts}, ACCESS_READ);
    kernel_int(k, "image_slots", from->image_slots);
    kernel_int(k, "tile_rows", size_of(from->tile_rows));
  }
  text_printf(&k->code, "#include \"epilogue.cuh\"\ntypedef %s Element;\n#define DECODE(vector, i) %s\n",
              device_type(input->at.type), kernel_cast(k, input->at.type, DTYPE_F32, "column_at(vector, i)"));
  k->launch.grid[0] = size_times(size_mul(norm->images, parts), slab_count(&p));
  k->launch.threads = p.threads;
  k->launch.shared_bytes = norm_shared(p).bytes;
  k->launch.cluster = p.cluster > 1 ? p.cluster : 0;
  return k;
}

static Label *describe(KernelWriter *k, const Group *group, const NormParameters *p, const char *role) {
  return group_label(k->backend, group,
                     kernel_text(k, "%s, %d channels by %dx%d pixels%s", role,
                                 (int)min_i64((int64_t)p->slab_vectors * p->width, p->channels), p->lanes, p->batch,
                                 p->cluster > 1 ? kernel_text(k, ", clusters of %d", p->cluster) : ""));
}

// Takes the moments of the pixels, or merges those of `from` into fewer.
static PartialMoments emit_moments(Backend *backend, Block *block, const Group *group, const NormParameters *p,
                                   Size parts, const PartialMoments *from) {
  PartialMoments to =
      group_norm_slots(backend, block, group, size_mul(((const GroupNorm *)group->detail)->images, parts));
  to.image_slots = parts;
  KernelWriter *k = begin_kernel(backend, group, *p, parts, from);
  kernel_address(k, "new_moments", DTYPE_F32, (Address){.buffer = to.moments}, ACCESS_WRITE);
  kernel_address(k, "new_counts", DTYPE_F32, (Address){.buffer = to.counts}, ACCESS_WRITE);
  text_printf(&k->code, "#include \"group_norm.cuh\"\n");
  Group reading = *group;
  reading.inputs.count = !from;
  reading.outputs.count = 0;
  kernel_finish(k, block, describe(k, &reading, p, from ? "merging moments" : "moments"));
  return to;
}

// `slots` is about how many an image has. Each thread merges a few.
static PartialMoments emit_merge(Backend *backend, Block *block, const Group *group, const PartialMoments *from,
                                 Size slots) {
  const NormParameters p = parameters_of(group, &(Division){3, 64, 256, 4, 1}, true, false);
  return emit_moments(backend, block, group, &p, parts_of(backend, group->detail, &p, slots, 4 * p.lanes, MOST_PARTS),
                      from);
}

static void emit_applying(Backend *backend, Block *block, const Group *group, const NormParameters *p,
                          const PartialMoments *from) {
  const GroupNorm *norm = group->detail;
  KernelWriter *k = begin_kernel(backend, group, *p, pixel_parts(backend, norm, p, from ? 2 : 1), from);
  epilogue_write(k, group, &norm->epilogue, p->width);
  text_printf(&k->code, "#define EPSILON %s\n#include \"group_norm.cuh\"\n",
              kernel_literal(k, DTYPE_F32, &norm->epsilon));
  k->reads_late = slab_count(p) > 1 && (p->slab_vectors % 8 || vector_count(p) % 8);
  kernel_finish(k, block, describe(k, group, p, from ? "applying" : "whole"));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Division d;
  memcpy(&d, configuration->knobs, sizeof d);
  const NormParameters last = parameters_of(group, &d, d.kernels > 1, true),
                       first = parameters_of(group, &d, false, false);
  PartialMoments partial;
  if (d.kernels > 1)
    partial = emit_moments(backend, block, group, &first, pixel_parts(backend, group->detail, &first, d.kernels), NULL);
  if (d.kernels > 2) partial = emit_merge(backend, block, group, &partial, partial.image_slots);
  emit_applying(backend, block, group, &last, d.kernels > 1 ? &partial : NULL);
}

// ---- After a product ----

// A product's slots are many and small, so they are always merged first.
static Size slots_of_image(const Group *group, Size slots) {
  return size_div(slots, size_max(((const GroupNorm *)group->detail)->images, size_of(1)));
}

static NormParameters applying_after_product(const Group *group) {
  NormParameters p = parameters_of(group, &(Division){3, 256, 256, 4, 1}, true, true);
  p.occupancy = (int)max_i64(p.occupancy, 1);
  p.backwards = false; // the product has gone backwards
  return p;
}

void group_norm_finish(Backend *backend, Block *block, const Group *group, const PartialMoments *partial, Size slots) {
  const PartialMoments merged = emit_merge(backend, block, group, partial, slots_of_image(group, slots));
  const NormParameters p = applying_after_product(group);
  emit_applying(backend, block, group, &p, &merged);
}

double group_norm_finish_microseconds(Backend *backend, const Group *group, Bindings *shapes, Size slots) {
  const NormParameters p = applying_after_product(group);
  const double bytes = 8.0 * (double)backend_extent(backend, slots, shapes) * p.channels / p.atom;
  return streaming_microseconds(backend, 2 * bytes) + ROUND_TRIP + pixel_microseconds(backend, group, &p, 3, shapes, 2);
}

const Tactic group_norm_tactic = {.name = "group_norm",
                                  .tier = TIER_PORTABLE,
                                  .claim = group_norm_claim,
                                  .configure = configure,
                                  .emit = emit,
                                  .thrift = 2};
