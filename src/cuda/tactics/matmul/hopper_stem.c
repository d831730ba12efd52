// The tactic for a convolution over an image of a few channels on Hopper: see cuda/tactics/matmul/hopper_stem.cuh.
#include <math.h>
#include <stdlib.h>

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/faults.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/product.h"

enum { MOST_CHANNELS = 4, MOST_MAPS = 12, MOST_STEPS = 40, STEP_BYTES = 2048, FILTER_BLOCK = 64, HEADER_BYTES = 128 };

typedef struct Stem {
  LinearSum sum;
  Epilogue epilogue;
  OperandFormat format;
  Value *scale, *shift;        // constants for each filter, which come between the sum and the clamp; or NULL
  Value *floor;                // the uniform constant that results are clamped to from below, or NULL
  const Window *pool;          // or NULL
  const Node *maps[MOST_MAPS]; // that prepare the image, last first
  int map_count;
  int planes, span, steps;
  Arena *arena;
  Bytes weights, bias; // packed on first use
} Stem;

typedef struct Band {
  int pixels, rows; // of the convolution across; of the result down
} Band;

static int64_t band_lines(const Stem *stem, Band band) {
  const Product *p = &stem->sum.products[0];
  const int64_t conv_rows = stem->pool ? 2 * (band.rows - 1ll) + stem->pool->taps[0] : band.rows;
  return (conv_rows - 1) * p->axes[AXIS_Y].stride + (p->axes[AXIS_Y].taps - 1) * p->axes[AXIS_Y].dilation + 1;
}

static int64_t shared_bytes(const Stem *stem, Band band) {
  return HEADER_BYTES + (int64_t)stem->steps * STEP_BYTES +
         round_up(band_lines(stem, band) * stem->planes * (band.pixels + stem->span - 1) * 16, 128);
}

// The result's columns that a band covers.
static int strip_width(const Stem *stem, Band band) {
  return !stem->pool ? band.pixels : band.pixels / 2 - (stem->pool->taps[1] == 3);
}

// ---- Claiming ----

static bool can_fuse_pool(const Node *node) {
  if (node->op != OP_WINDOW || node->as.pool.kind != REDUCE_MAX) return false;
  const Window *w = &node->as.pool.window;
  for (int axis = 0; axis < 2; ++axis)
    if (w->taps[axis] < 2 || w->taps[axis] > 3 || w->stride[axis] != 2 || w->dilation[axis] != 1 ||
        !(size_is(w->before[axis], 0) || size_is(w->before[axis], 1)))
      return false;
  return true;
}

// The element of a constant that varies by channel alone, or NULL for any other value.
static const void *channel_element(Value *value, int64_t channel) {
  Strided walk;
  const char *data = value_constant_data(value, &walk);
  if (!data || !size_is_constant(walk.offset) || !size_is_constant(walk.strides[1])) return NULL;
  for (int axis = 0; axis < 4; ++axis)
    if (axis != 1 && !size_is(value->shape.dims[axis], 1) && !size_is(walk.strides[axis], 0)) return NULL;
  return data + (walk.offset.constant + channel * walk.strides[1].constant) * dtype_bytes(value->type);
}

// If the value's one reader applies `op` to it and a constant of that kind, moves the value past that map.
static Value *step_over(Value **value, ScalarOp op, Group *const *owners) {
  const Node *map = value_sole_user(*value);
  if (!map || owners[map->id] || !node_is_map(map, op) ||
      !(op == SCALAR_MAX ? value_uniform_element(map->inputs[1]) : channel_element(map->inputs[1], 0)))
    return NULL;
  *value = map->outputs[0];
  return map->inputs[1];
}

// Adding, clamping and scaling keep order, once the weights have taken a scale's sign. So the kernel may pool first.
// Returns the value that it computes.
static Value *claim_pool(Backend *backend, Group *group, Group *const *owners, Stem *stem) {
  Value *value = stem->sum.root;
  Value *scale = step_over(&value, SCALAR_MUL, owners), *shift = step_over(&value, SCALAR_ADD, owners);
  Value *floor = step_over(&value, SCALAR_MAX, owners);
  Node *pool = value_sole_user(value);
  if (!pool || owners[pool->id] || !can_fuse_pool(pool)) return stem->sum.root;
  stem->scale = scale, stem->shift = shift, stem->floor = floor;
  stem->pool = &pool->as.pool.window;
  for (Node *node = pool; node != stem->sum.root->node; node = node->inputs[0]->node)
    group_add_node(backend, group, node);
  return pool->outputs[0];
}

// The one operand of a map that is not such a constant, or NULL.
static Value *varying_operand(const Node *map) {
  Value *varying = NULL;
  for (int i = 0; i < map->input_count; ++i) {
    if (channel_element(map->inputs[i], 0)) continue;
    if (varying) return NULL;
    varying = map->inputs[i];
  }
  return varying;
}

// Takes the cast and the normalisation in front of the convolution, and returns the image that they read.
static Value *claim_preparation(Backend *backend, Group *group, Group *const *owners, Stem *stem) {
  Value *image = group->anchor->inputs[0];
  while (stem->map_count < MOST_MAPS && value_is(image, OP_MAP) && image->use_count == 1 && !owners[image->node->id] &&
         varying_operand(image->node)) {
    stem->maps[stem->map_count++] = image->node;
    group_add_node(backend, group, image->node);
    image = varying_operand(image->node);
  }
  return image;
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Product p;
  // Half floats hold all 8-bit codes exactly.
  const OperandFormat format =
      operand_format(anchor->arithmetic >= ARITHMETIC_I8 ? ARITHMETIC_F16 : anchor->arithmetic);
  if (!format.storage || anchor->op != OP_CONV || anchor->as.conv.window.rank != 2 || !product_of(anchor, &p) ||
      !product_is_plain(&p) || p.channels > MOST_CHANNELS || p.pointwise || p.axes[AXIS_Y].stride > 4 ||
      p.axes[AXIS_X].stride > 4 || p.axes[AXIS_Y].taps > 16 || p.axes[AXIS_X].taps > 16 ||
      p.axes[AXIS_Y].dilation > 2 || p.axes[AXIS_X].dilation > 2 || !epilogue_fits(anchor->outputs[0], 1) ||
      !epilogue_fits(anchor->inputs[0], 1) || p.columns > 1024 ||
      llabs(p.axes[AXIS_Y].before.constant) + llabs(p.axes[AXIS_X].before.constant) > 1 << 16 ||
      size_is(shape_count(&anchor->outputs[0]->shape), 0))
    return false;
  Stem stem = {.format = format, .arena = backend->arena};
  stem.planes = (int)ceil_div(p.axes[AXIS_X].stride * p.channels * dtype_bytes(format.storage), 16);
  stem.span =
      (int)round_up(ceil_div((p.axes[AXIS_X].taps - 1) * p.axes[AXIS_X].dilation + 1, p.axes[AXIS_X].stride), 2);
  stem.steps = (int)p.axes[AXIS_Y].taps * stem.planes * stem.span / 2;
  if (stem.steps > MOST_STEPS) return false;
  for (int i = 0; i < 2; ++i) {
    const Shape *shape = &(i ? anchor->outputs : anchor->inputs)[0]->shape;
    group_checks_at_most(backend, group, size_mul(shape->dims[0], shape_product(shape, 2, 4)), MOST_EPILOGUE_ROWS);
  }
  stem.sum = linear_sum_claim(backend, group, owners, &p, NULL);
  vec_push(backend->arena, &group->inputs, (Operand){.value = claim_preparation(backend, group, owners, &stem)});
  epilogue_claim(backend, group, owners, claim_pool(backend, group, owners, &stem), 1, &stem.epilogue);
  group->detail = arena_copy(backend->arena, &stem, sizeof stem);
  return true;
}

// ---- Configurations ----

static int occupancy(const Backend *backend, const Stem *stem, Band band) {
  return (int)min_i64(target_blocks_that_fit(&backend->target, shared_bytes(stem, band)), band.pixels > 64 ? 3 : 4);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int widths[] = {32, 64, 88, 112, 120}, heights[] = {1, 2, 3, 4, 7};
  const Stem *stem = group->detail;
  const Shape *shape = &stem->epilogue.root->shape;
  int64_t dims[4];
  for (int axis = 0; axis < 4; ++axis) dims[axis] = backend_extent(backend, shape->dims[axis], shapes);
  for (int i = 0; i < COUNT_OF(widths) * COUNT_OF(heights); ++i) {
    const Band band = {widths[i / COUNT_OF(heights)], heights[i % COUNT_OF(heights)]};
    const int resident = occupancy(backend, stem, band);
    if (!resident) continue;
    const int64_t blocks = dims[0] * ceil_div(dims[1], FILTER_BLOCK) * ceil_div(dims[2], band.rows) *
                           ceil_div(dims[3], strip_width(stem, band));
    const double conv_rows = stem->pool ? 2.0 * band.rows + (double)stem->pool->taps[0] - 2 : band.rows;
    const double products = conv_rows * stem->steps * fmax(band.pixels / 2.0, 16 + band.pixels / 4.0);
    const double alone =
        2500 + products + conv_rows * (150 + band.pixels * 4.0) + (double)band_lines(stem, band) * band.pixels * 1.5;
    const double rounds = (double)ceil_div(blocks, backend->target.processors);
    const double cycles = alone + (rounds - 1) * fmax(products * 1.2 + 1500, alone / resident);
    vec_push(backend->arena, &candidates->list,
             (Candidate){.configuration = {{band.pixels, band.rows}}, .microseconds = 2 + cycles / 1750});
  }
}

// ---- Emitting ----

// A step is two cells, each 64 rows of 16 bytes. A thread has rows r and r + 8, which hold neighbouring filters.
static void pack(Stem *stem) {
  const Product *p = &stem->sum.products[0];
  const int64_t size = dtype_bytes(stem->format.storage), per_cell = 16 / size,
                filters = round_up(p->columns, FILTER_BLOCK);
  const size_t bytes = (size_t)(filters / FILTER_BLOCK * stem->steps * STEP_BYTES);
  const float *all = product_weights(stem->arena, p);
  uint8_t *weights = arena_alloc(stem->arena, bytes, 1);
  float *bias = arena_new(stem->arena, float, 2 * filters); // for each pair of filters, their shifts and their scales
  for (int64_t filter = 0; filter < p->columns; ++filter) {
    const int64_t row = filter % FILTER_BLOCK / 16 * 16 + filter % 16 / 2 + filter % 2 * 8;
    uint8_t *first = weights + filter / FILTER_BLOCK * stem->steps * STEP_BYTES + row * 16;
    const float scale = stem->scale ? *(const float *)channel_element(stem->scale, filter) : 1,
                shift = stem->shift ? *(const float *)channel_element(stem->shift, filter) : 0;
    bias[filter / 2 * 4 + filter % 2] = linear_sum_bias(&stem->sum, filter) * scale + shift;
    bias[filter / 2 * 4 + filter % 2 + 2] = fabsf(scale);
    for (int64_t i = 0; i < p->axes[AXIS_Y].taps * p->axes[AXIS_X].taps * p->channels; ++i) {
      const int64_t channel = i % p->channels, x = i / p->channels % p->axes[AXIS_X].taps,
                    y = i / p->channels / p->axes[AXIS_X].taps;
      const int64_t across = x * p->axes[AXIS_X].dilation,
                    element = across % p->axes[AXIS_X].stride * p->channels + channel;
      const int64_t cell = (y * stem->planes + element / per_cell) * stem->span + across / p->axes[AXIS_X].stride;
      operand_store(stem->format, first + cell * (STEP_BYTES / 2) + element % per_cell * size,
                    all[(i / p->channels * p->columns + filter) * p->channels + channel] * copysignf(1, scale));
    }
  }
  stem->weights = (Bytes){weights, bytes};
  stem->bias = (Bytes){(const uint8_t *)bias, (size_t)(2 * filters) * sizeof *bias};
}

static void write_constants(KernelWriter *k, const Stem *stem, Band band) {
  const Product *p = &stem->sum.products[0];
  const Window *pool = stem->pool ? stem->pool : &(Window){0};
  const KernelConstant constants[] = {{"PIXELS", band.pixels},
                                      {"ROWS", band.rows},

                                      {"STRIP", strip_width(stem, band)},
                                      {"SPAN", stem->span},
                                      {"OCCUPANCY", occupancy(k->backend, stem, band)},
                                      {"CHANNELS", p->channels},
                                      {"FILTERS", p->columns},
                                      {"TAPS_Y", p->axes[AXIS_Y].taps},
                                      {"DILATION_Y", p->axes[AXIS_Y].dilation},
                                      {"STRIDE_Y", p->axes[AXIS_Y].stride},
                                      {"STRIDE_X", p->axes[AXIS_X].stride},
                                      {"BEFORE_Y", p->axes[AXIS_Y].before.constant},
                                      {"BEFORE_X", p->axes[AXIS_X].before.constant},
                                      {"POOLED", stem->pool != NULL},
                                      {"POOL_Y", pool->taps[0]},
                                      {"POOL_X", pool->taps[1]},
                                      {"POOL_BEFORE_Y", pool->before[0].constant},
                                      {"POOL_BEFORE_X", pool->before[1].constant}};
  kernel_define_all(k, constants, COUNT_OF(constants));
}

// The channel is known wherever this is inlined.
static void write_decoder(KernelWriter *k, const Stem *stem, const Operand *image) {
  text_printf(&k->code, "DEVICE f32 decode(Image x, int channel) {\n");
  for (int64_t channel = 0; channel < stem->sum.products[0].channels; ++channel) {
    const char *value = kernel_cast(k, image->at.type, image->value->type, "x");
    for (int i = stem->map_count - 1; i >= 0; --i) {
      const Node *map = stem->maps[i];
      const char *operands[3];
      for (int j = 0; j < map->input_count; ++j) {
        const void *element = channel_element(map->inputs[j], channel);
        operands[j] = element ? kernel_literal(k, map->inputs[j]->type, element) : value;
      }
      value = kernel_map(k, map, operands, false);
    }
    text_printf(&k->code, "  if (channel == %d) return %s;\n", (int)channel, value);
  }
  text_printf(&k->code, "  return 0;\n}\n");
}

static void write_image(KernelWriter *k, const Stem *stem, const Operand *image) {
  static const char *const strides[] = {"image_stride", "channel_stride", "y_stride", "x_stride"};
  const Shape *shapes[] = {&image->value->shape, &stem->sum.root->shape, &stem->epilogue.root->shape};
  static const char *const extents[][2] = {
      {"height", "width"}, {"conv_height", "conv_width"}, {"out_height", "out_width"}};
  kernel_pointer(k, "image", &image->at, ACCESS_READ);
  for (int axis = 0; axis < 4; ++axis) kernel_size(k, strides[axis], image->at.walk.strides[axis]);
  for (int i = 0; i < 6; ++i) kernel_size(k, extents[i / 2][i % 2], shapes[i / 2]->dims[2 + i % 2]);
  text_printf(&k->code, "typedef %s Image;\ntypedef %s Operand;\n", device_type(image->at.type),
              device_type(stem->format.storage));
  write_decoder(k, stem, image);
  if (stem->format.storage == DTYPE_F32)
    text_printf(&k->code, "#define ENCODE_WORD(from, i) round_to_tf32(from[i])\n");
  else
    text_printf(&k->code, "#define ENCODE_WORD(from, i) pack_%s(from[2 * i], from[2 * i + 1])\n", stem->format.name);
  Value *rounded = stem->map_count ? stem->maps[0]->outputs[0] : image->value;
  const char *overflow = kernel_overflow_fault(k, rounded, stem->format.storage);
  text_printf(&k->code, "#define CHECK_CELL(from) %s\n",
              overflow ? kernel_text(k, "check_f16<8>(from, 8, %s)", overflow) : "");
  if (!stem->floor)
    text_printf(&k->code, "#define CLAMP(x) (x)\n");
  else
    text_printf(&k->code, "#define CLAMP(x) max_or_nan(x, %s)\n",
                kernel_literal(k, DTYPE_F32, value_uniform_element(stem->floor)));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Stem *stem = group->detail;
  const Band band = {configuration->knobs[0], configuration->knobs[1]};
  const Size *dims = stem->epilogue.root->shape.dims;
  if (!stem->weights.size) pack(stem);
  KernelWriter *k = kernel_begin(backend, "hopper_stem");
  write_constants(k, stem, band);
  write_image(k, stem, &group->inputs.items[0]);
  kernel_weights(k, "weights", DTYPE_U8, stem->weights);
  kernel_weights(k, "bias", DTYPE_F32, stem->bias);
  kernel_neighbours(k);
  wgmma_define(k, "mma", stem->format, band.pixels, false, false);
  epilogue_write(k, group, &stem->epilogue, 2);
  text_printf(&k->code, "#include \"hopper_stem.cuh\"\n");
  k->launch.grid[0] = size_mul(dims[0], size_mul(size_ceil_div(dims[2], size_of(band.rows)),
                                                 size_ceil_div(dims[3], size_of(strip_width(stem, band)))));
  k->launch.grid[1] = size_of(ceil_div(stem->sum.products[0].columns, FILTER_BLOCK));
  k->launch.threads = 128;
  k->launch.shared_bytes = (int)shared_bytes(stem, band);
  kernel_finish(
      k, block,
      group_label(backend, group,
                  kernel_text(k, "%s bands of %dx%d", stem->format.name, band.rows, strip_width(stem, band))));
}

const Tactic hopper_stem_tactic = {.name = "hopper_stem",
                                   .tier = TIER_HOPPER,
                                   .abilities = ABILITY_STEM,
                                   .claim = claim,
                                   .configure = configure,
                                   .emit = emit};
