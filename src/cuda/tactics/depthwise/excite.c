// The tactics for excite.cuh: a global average pool and the two layers after it, alone or with the depthwise
// convolution that they pool.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/generic/fusion.h"
#include "cuda/layout.h"
#include "cuda/tactics/depthwise/depthwise.h"
#include "cuda/tactics/fused/codings.h"
#include "cuda/tactics/fused/pointwise.h"
#include "ir/composites/norm.h"

#include "cuda/tactics/depthwise/excite_parameters.cuh"

extern const Tactic excite_tactic;

enum { LARGEST_CLUSTER = 8, WIDEST_LAYER = 1 << 14 };

// The group's last three parts are the pool and the layers. Before them may be the convolution, and before that
// its expansion.
typedef struct Excite {
  Pointwise layers[2];
  Size images, pixels;
  int pixel_axis;                   // the innermost of the pooled axes that moves
  int pooled;                       // which of the pool's inputs has the pixels
  ChannelCoding *codings;           // if those are quantised
  const ExpandingKernel *expanding; // NULL without an expansion
} Excite;

// The knobs of a Configuration, unless it has those of the convolution.
typedef struct Crew {
  int cluster, threads;
} Crew;

static bool has_convolution(const Group *group) { return group->parts.count > 3; }

// ---- Offering ----

// The group that stores just what a layer reads, or a reshape of that.
static const Group *source_of(const Fuser *fuser, const Group *layer) {
  const Group *source = fuser_writer(fuser, &layer->inputs.items[0]);
  const Value *value = layer->inputs.items[0].value;
  if (!source || source->outputs.count != 1) return NULL;
  while (value != source->outputs.items[0].value && value_is_reshape(value)) value = value->node->inputs[0];
  return value == source->outputs.items[0].value ? source : NULL;
}

static bool find_pixels(const Backend *backend, const Group *pool, const Value *summed, int axis, Excite *e) {
  const Value *pixels = summed;
  if (pool->inputs.count != 1 || pool->inputs.items[0].value != summed) {
    e->codings = arena_new(backend->arena, ChannelCoding, summed->shape.dims[axis].constant);
    pixels = codings_find(summed, axis, e->codings);
  }
  while (e->pooled < pool->inputs.count && pool->inputs.items[e->pooled].value != pixels) ++e->pooled;
  return e->pooled < pool->inputs.count;
}

// True if the group takes the mean of each channel of each image, and the channels are innermost in memory.
static bool pools_channels(const Backend *backend, const Group *pool, Excite *e) {
  const Node *sum = pool->tactic == &generic_tactic ? sum_of_mean(pool->outputs.items[0].value) : NULL;
  if (!sum) return false;
  const Shape *shape = &sum->inputs[0]->shape;
  const unsigned axes = sum->as.reduce.axes;
  const int channel_axis = axes & 2 ? shape->rank - 1 : 1;
  if (shape->rank < 3 || axes != (((1u << shape->rank) - 2) & ~(1u << channel_axis)) ||
      !size_is(shape->dims[channel_axis], e->layers[0].product->channels) || e->layers[0].product->channels % 8 ||
      !find_pixels(backend, pool, sum->inputs[0], channel_axis, e))
    return false;
  const Operand *input = &pool->inputs.items[e->pooled];
  e->images = shape->dims[0];
  e->pixels = shape_product(shape, channel_axis == 1 ? 2 : 1, shape->rank - (channel_axis != 1));
  e->pixel_axis = shape->rank - 1;
  while (e->pixel_axis > 1 && (e->pixel_axis == channel_axis || size_upper_bound(shape->dims[e->pixel_axis]) <= 1))
    --e->pixel_axis;
  return size_may_be_at_most(e->pixels, INT32_MAX) &&
         placement_meets(&input->at, shape,
                         &(Demand){.vector_rows = true, .inner_axis = channel_axis, .merged_axes = axes},
                         backend->plan->buffers.items[input->at.buffer].bytes);
}

static Group *merge(Backend *backend, Fuser *fuser, const Group *const *parts, int count, const Excite *e) {
  Group *group = fuser_merge(fuser, &excite_tactic, parts, count);
  if (!group || fuser_links(group) != count - 1) return NULL;
  Operand *means = &group->outputs.items[group->parts.items[count - 3].first_output];
  group->detail = arena_copy(backend->arena, e, sizeof *e);
  // A gate can magnify the rounding of the few hidden values many times over.
  means[0].unrounded = means[1].unrounded = true;
  return means[0].internal && means[1].internal ? group : NULL;
}

// `inner` begins with the convolution.
static void offer_with_expansion(Backend *backend, Fuser *fuser, const Group *inner) {
  static const ExpandingKernel *const kernels[] = {&expanded_kernel, &expanded_int8_kernel};
  Excite e = *(const Excite *)inner->detail;
  const Group *parts[5];
  for (int i = 0; i < 4; ++i) parts[1 + i] = inner->parts.items[i].group;
  for (int i = 0; i < COUNT_OF(kernels); ++i) {
    e.expanding = kernels[i];
    parts[0] = e.expanding->find(backend, fuser, parts[1]);
    Group *group = parts[0] ? merge(backend, fuser, parts, 5, &e) : NULL;
    // The sums take less memory than the expanded tensor would.
    if (group && group->outputs.items[0].internal) fuser_offer(fuser, group);
  }
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  Excite e = {0};
  const Group *parts[] = {NULL, NULL, NULL, last};
  if (!pointwise_of(last, &e.layers[1]) || !pointwise_of(parts[2] = source_of(fuser, last), &e.layers[0]) ||
      !(parts[1] = source_of(fuser, parts[2])) || !pools_channels(backend, parts[1], &e))
    return;
  const Product *first = e.layers[0].product, *second = e.layers[1].product;
  if (first->columns != second->channels || e.layers[0].format.storage != e.layers[1].format.storage ||
      max_i64(max_i64(first->channels, first->columns), second->columns) > WIDEST_LAYER)
    return;
  Group *group = merge(backend, fuser, parts + 1, 3, &e);
  if (group) fuser_offer(fuser, group);

  const Operand *pooled = &parts[1]->inputs.items[e.pooled];
  parts[0] = fuser_writer(fuser, pooled);
  if (!parts[0] || parts[0]->tactic != &depthwise_tactic || parts[0]->outputs.items[0].value != pooled->value ||
      !size_is(pooled->value->shape.dims[1], first->channels) || e.pixel_axis == 1 ||
      !(group = merge(backend, fuser, parts, 4, &e)))
    return;
  group->model = parts[0];
  // The sums of tiles of 8 pixels.
  group->scratch_bytes = size_div(shape_count(&pooled->value->shape), size_of(2));
  fuser_offer(fuser, group);
  offer_with_expansion(backend, fuser, group);
}

// ---- Configurations ----

static ExciteParameters parameters_of(const Group *group, Crew crew) {
  const Excite *e = group->detail;
  return (ExciteParameters){.channels = (int)e->layers[0].product->channels,
                            .hidden = (int)e->layers[0].product->columns,
                            .outputs = (int)e->layers[1].product->columns,
                            .element_bytes =
                                has_convolution(group) ? 4 : dtype_bytes(group->inputs.items[e->pooled].at.type),
                            .cluster = crew.cluster,
                            .threads = crew.threads};
}

// INFINITY if the crew cannot do it.
static double gate_microseconds(Backend *backend, const Group *group, Crew crew, double rows, Bindings *shapes) {
  static const double STEPS = 0.9, EXCHANGE = 0.3, ROUND_TRIP = 0.45, PROCESSOR_BYTES_PER_MICROSECOND = 70e3;
  const ExciteParameters p = parameters_of(group, crew);
  const ExciteLayer first = excite_layer(p, 0);
  const int lanes = p.threads / (first.vectors * (p.element_bytes == 4 ? 2 : 1));
  const int fit = target_blocks_that_fit(&backend->target, excite_shared(p).bytes);
  if (!lanes || !fit || first.quads > p.threads || (p.cluster > 1 && !backend->target.clusters)) return INFINITY;
  const double images = (double)backend_extent(backend, ((const Excite *)group->detail)->images, shapes);
  const double load = ceil(images * p.cluster / backend->target.processors), weights = excite_shared(p).lanes;
  const double pooled = rows * first.vectors * 8 * p.element_bytes;
  const double path =
      STEPS + (p.cluster > 1) * EXCHANGE + ceil(rows / lanes / 8) * ROUND_TRIP + weights / p.threads / 500;
  // The first block's weights come while the kernel before it runs.
  const double moving = (load * pooled + (load - 0.7) * weights) / PROCESSOR_BYTES_PER_MICROSECOND;
  return streaming_microseconds(backend, 0) + hypot(ceil(load / (double)min_i64(fit, 1024 / p.threads)) * path, moving);
}

// The crew that follows a convolution is not timed. Its choice is made at the typical shapes, to hold for all others.
static Crew crew_after_convolution(Backend *backend, const Group *group) {
  const double rows = (double)backend_typical(backend, ((const Excite *)group->detail)->pixels) / 8;
  Crew best = {1, 256};
  for (Crew crew = best; crew.cluster <= LARGEST_CLUSTER; crew.cluster *= 2)
    for (crew.threads = 256; crew.threads <= 512; crew.threads *= 2)
      if (gate_microseconds(backend, group, crew, rows, backend->typical) <
          gate_microseconds(backend, group, best, rows, backend->typical))
        best = crew;
  return best;
}

// The sums that the convolution leaves for each image.
static Size summed_tiles(const Group *group, const Configuration *configuration) {
  const ExpandingKernel *expanding = ((const Excite *)group->detail)->expanding;
  return expanding ? expanding->tiles(group, configuration) : depthwise_tiles(group->model, configuration);
}

static void configure_with_convolution(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Crew crew = crew_after_convolution(backend, group);
  if (isinf(gate_microseconds(backend, group, crew, 1, shapes))) return;
  const ExpandingKernel *expanding = ((const Excite *)group->detail)->expanding;
  if (expanding)
    expanding->configure(backend, group, shapes, candidates);
  else
    depthwise_tactic.configure(backend, group->model, shapes, candidates);
  vec_each (candidate, &candidates->list) {
    const double tiles = (double)backend_extent(backend, summed_tiles(group, &candidate->configuration), shapes);
    candidate->microseconds = 1.08 * candidate->microseconds + gate_microseconds(backend, group, crew, tiles, shapes);
  }
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  if (has_convolution(group)) {
    configure_with_convolution(backend, group, shapes, candidates);
    return;
  }
  const double rows = (double)backend_extent(backend, ((const Excite *)group->detail)->pixels, shapes);
  for (Crew crew = {1, 0}; crew.cluster <= LARGEST_CLUSTER; crew.cluster *= 2)
    for (crew.threads = 256; crew.threads <= 1024; crew.threads *= 2) {
      Candidate candidate = {.microseconds = gate_microseconds(backend, group, crew, rows, shapes)};
      memcpy(candidate.configuration.knobs, &crew, sizeof crew);
      if (isfinite(candidate.microseconds)) vec_push(backend->arena, &candidates->list, candidate);
    }
}

// ---- Emitting ----

// Each block's share of both layers lies together.
static Bytes pack_weights(Arena *arena, const Excite *e, const ExciteParameters *p) {
  const ExciteShared shared = excite_shared(*p);
  const size_t size = (size_t)p->cluster * (size_t)shared.lanes;
  uint8_t *bytes = arena_alloc(arena, size, 1);
  Arena *scratch = arena_open();
  for (int second = 0; second < 2; ++second) {
    const Product *product = e->layers[second].product;
    const ExciteLayer layer = excite_layer(*p, second);
    const float *weights = product_weights(scratch, product);
    for (int64_t column = 0; column < product->columns; ++column)
      for (int64_t k = 0; k < product->channels; ++k) {
        const int64_t rank = second ? column / 4 / layer.quads : k / 8 / layer.vectors;
        const int64_t vector =
            (column % 4 * layer.quads + column / 4 % layer.quads) * layer.vectors + k / 8 % layer.vectors;
        operand_store(e->layers[second].format,
                      bytes + rank * shared.lanes + (second ? shared.second : shared.first) + 16 * vector + k % 8 * 2,
                      weights[column * product->channels + k]);
      }
  }
  arena_close(scratch);
  return (Bytes){bytes, size};
}

static Bytes pack_biases(Arena *arena, const Excite *e, const ExciteParameters *p) {
  const int first = 4 * excite_layer(*p, 0).quads, count = first + 4 * excite_layer(*p, 1).quads * p->cluster;
  float *biases = arena_new(arena, float, count);
  for (int i = 0; i < p->hidden; ++i) biases[i] = linear_sum_bias(e->layers[0].sum, i);
  for (int i = 0; i < p->outputs; ++i) biases[first + i] = linear_sum_bias(e->layers[1].sum, i);
  return (Bytes){(const uint8_t *)biases, (size_t)count * sizeof *biases};
}

// `pooled` has the strides of an image and of one of its `rows`.
static void emit_gate(Backend *backend, Block *block, const Group *group, Crew crew, const Placement *pooled,
                      Size rows) {
  const Excite *e = group->detail;
  const ExciteParameters p = parameters_of(group, crew);
  const Group first = group_part(backend, group, group->parts.count - 2),
              second = group_part(backend, group, group->parts.count - 1);
  KernelWriter *k = kernel_begin(backend, "excite");
  kernel_parameters(k, "excite_parameters.cuh", ExciteParameters, "P", &p);
  kernel_pointer(k, "pooled", pooled, ACCESS_READ);
  kernel_long(k, "image_step", pooled->walk.strides[0]);
  kernel_long(k, "row_step", pooled->walk.strides[1]);
  kernel_int(k, "rows", rows);
  kernel_int(k, "pixels", e->pixels);
  kernel_weights(k, "weights", DTYPE_U8, pack_weights(backend->arena, e, &p));
  kernel_weights(k, "bias", DTYPE_F32, pack_biases(backend->arena, e, &p));
  if (e->codings) {
    kernel_define(k, "POOLS_CODES", 1);
    kernel_weights(k, "codings", DTYPE_F32,
                   (Bytes){(const uint8_t *)e->codings, sizeof *e->codings * (size_t)p.channels});
  }
  Epilogue squeeze = *e->layers[0].epilogue;
  squeeze.unrounded = true;
  epilogue_write_in(k, "squeeze", &first, &squeeze, 4);
  epilogue_write(k, &second, e->layers[1].epilogue, 4);
  text_printf(&k->code,
              "typedef %s Pooled;\n#define DECODE_POOLED(vector, i) %s\n#define DECODE(vector, i) %s\n#include "
              "\"excite.cuh\"\n",
              device_type(pooled->type), column_as_float(k, pooled->type, "vector"),
              kernel_cast(k, e->layers[0].format.storage, DTYPE_F32, "column_at(vector, i)"));
  k->launch.grid[0] = size_times(e->images, p.cluster);
  k->launch.threads = p.threads;
  k->launch.shared_bytes = excite_shared(p).bytes;
  k->launch.cluster = p.cluster > 1 ? p.cluster : 0;

  Group shown = {.tactic = group->tactic, .outputs = second.outputs};
  for (int i = group->parts.count - 3; i < group->parts.count; ++i)
    vec_each (node, &group->parts.items[i].group->nodes) group_add_node(backend, &shown, *node);
  if (!has_convolution(group)) vec_push(backend->arena, &shown.inputs, group->inputs.items[e->pooled]);
  kernel_finish(
      k, block,
      group_label(backend, &shown,
                  kernel_text(k, "pooling %s, %d threads%s", has_convolution(group) ? "sums of tiles" : "pixels",
                              p.threads, p.cluster > 1 ? kernel_text(k, ", clusters of %d", p.cluster) : "")));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Excite *e = group->detail;
  if (!has_convolution(group)) {
    Crew crew;
    memcpy(&crew, configuration->knobs, sizeof crew);
    Placement pixels = group->inputs.items[e->pooled].at;
    pixels.walk.strides[1] = pixels.walk.strides[e->pixel_axis];
    emit_gate(backend, block, group, crew, &pixels, e->pixels);
    return;
  }
  const Group convolution = group_part(backend, group, 0);
  const Size tiles = summed_tiles(group, configuration), channels = size_of(e->layers[0].product->channels);
  const Size image_step = size_mul(tiles, channels);
  const int sums = scratch_buffer(backend, block, size_times(size_mul(e->images, image_step), 4));
  if (e->expanding)
    e->expanding->emit_with_sums(backend, block, group, configuration, sums);
  else
    depthwise_emit_with_sums(backend, block, &convolution, configuration, sums);
  emit_gate(backend, block, group, crew_after_convolution(backend, group),
            &(Placement){sums, DTYPE_F32, {.strides = {image_step, channels}}}, tiles);
}

const Tactic excite_tactic = {
    .name = "excite", .tier = TIER_PORTABLE, .configure = configure, .emit = emit, .offer = offer, .thrift = 4};
