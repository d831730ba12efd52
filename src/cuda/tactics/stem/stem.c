// The two tactics for stem.cuh, on wgmma and on mma.sync.
#include "cuda/tactics/stem/stem.h"

#include <math.h>

#include "cuda/codegen/faults.h"

// ---- Configurations ----

static StemParameters parameters_of(const Backend *backend, const Stem *stem, Band band) {
  StemParameters p = stem->problem;
  p.band = band;
  // The sums of a wide band take more registers.
  p.occupancy = (int)min_i64(target_blocks_that_fit(&backend->target, stem_layout(p).bytes), band.pixels > 64 ? 3 : 4);
  return p;
}

// In cycles of one multiprocessor, set by hand from an H100's timings.
static const struct {
  double start, row, row_pixel, band_cell; // of a block by itself: once; for each row and its pixels; to load a cell
  double further_block, further_products;  // the least that one more block costs: once, and as a factor of its products
  double launch_us, cycles_per_us;
} costs = {.start = 2500,
           .row = 150,
           .row_pixel = 4,
           .band_cell = 1.5,
           .further_block = 1500,
           .further_products = 1.2,
           .launch_us = 2,
           .cycles_per_us = 1750};

// A narrow product waits for shared memory.
static double step_cycles(const Backend *backend, const Group *group, int pixels) {
  if (group->tactic->tier == TIER_HOPPER) return fmax(pixels / 2.0, 16 + pixels / 4.0);
  return fmax(16 + pixels / 2.0, 16.0 * STEM_FILTERS * pixels / backend->target.mma_rate);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  // mma_stem.cuh needs an odd number of blocks of 8.
  static const int widths[][5] = {{STEM_NARROWEST_BAND, 56, 72, 88, 120}, {32, 64, 88, 112, 120}};
  static const int heights[] = {1, 2, 3, 4, 7};
  const Stem *stem = group->detail;
  int64_t dims[4];
  for (int axis = 0; axis < 4; ++axis)
    dims[axis] = backend_extent(backend, stem->epilogue.root->shape.dims[axis], shapes);
  for (int i = 0; i < COUNT_OF(widths[0]) * COUNT_OF(heights); ++i) {
    const Band band = {widths[group->tactic->tier == TIER_HOPPER][i / COUNT_OF(heights)],
                       heights[i % COUNT_OF(heights)]};
    const StemParameters p = parameters_of(backend, stem, band);
    const StemLayout layout = stem_layout(p);
    if (!p.occupancy) continue;
    const int64_t blocks =
        dims[0] * ceil_div(dims[1], STEM_FILTERS) * ceil_div(dims[2], band.rows) * ceil_div(dims[3], layout.strip);
    const double rows = stem_conv_rows(p, band.rows);
    const double products = rows * layout.steps * step_cycles(backend, group, band.pixels);
    const double alone = costs.start + products + rows * (costs.row + band.pixels * costs.row_pixel) +
                         layout.lines * p.fold * band.pixels * costs.band_cell;
    const double further = fmax(products * costs.further_products + costs.further_block, alone / p.occupancy);
    const double cycles = alone + (double)(ceil_div(blocks, backend->target.processors) - 1) * further;
    vec_push(backend->arena, &candidates->list,
             (Candidate){.configuration = {{band.pixels, band.rows}},
                         .microseconds = costs.launch_us + cycles / costs.cycles_per_us});
  }
}

// ---- Emitting ----

static void pack(Stem *stem) {
  const Product *p = &stem->sum.products[0];
  const int64_t blocks = ceil_div(p->columns, STEM_FILTERS),
                block_bytes = (int64_t)stem_layout(stem->problem).steps * STEM_STEP_BYTES;
  const float *all = product_weights(stem->arena, p);
  uint8_t *weights = arena_alloc(stem->arena, (size_t)(blocks * block_bytes), 1);
  // For each pair of filters, their shifts and their scales.
  float *bias = arena_new(stem->arena, float, 2 * blocks * STEM_FILTERS);
  for (int64_t filter = 0; filter < p->columns; ++filter) {
    uint8_t *row = weights + filter / STEM_FILTERS * block_bytes + (int64_t)stem_filter_row((int)filter) * CELL_BYTES;
    const float scale = stem->scale ? *(const float *)stem_channel_element(stem->scale, filter) : 1,
                shift = stem->shift ? *(const float *)stem_channel_element(stem->shift, filter) : 0;
    bias[filter / 2 * 4 + filter % 2] = linear_sum_bias(&stem->sum, filter) * scale + shift;
    bias[filter / 2 * 4 + filter % 2 + 2] = fabsf(scale);
    for (int i = 0; i < p->tap_count * p->channels; ++i)
      operand_store(stem->format, row + stem_operands(stem->problem, i).weight,
                    all[(i / p->channels * p->columns + filter) * p->channels + i % p->channels] * copysignf(1, scale));
  }
  stem->weights = (Bytes){weights, (size_t)(blocks * block_bytes)};
  stem->bias = (Bytes){(const uint8_t *)bias, (size_t)(2 * blocks * STEM_FILTERS) * sizeof *bias};
}

// One instruction rounds, clamps and packs 8-bit codes. Returns how many of the last maps that stands for.
static int maps_of_packing(const Stem *stem) {
  const Node *const *maps = stem->maps;
  enum { WIDEN, NARROW, CAP, FLOOR, ROUND, ALL };
  return stem->format.storage == DTYPE_I8 && stem->map_count >= ALL && node_is_map(maps[NARROW], SCALAR_CAST) &&
                 node_is_map(maps[CAP], SCALAR_MIN) && value_is_uniform(maps[CAP]->inputs[1], INT8_MAX) &&
                 node_is_map(maps[FLOOR], SCALAR_MAX) && value_is_uniform(maps[FLOOR]->inputs[1], INT8_MIN) &&
                 node_is_map(maps[ROUND], SCALAR_ROUND) && maps[ROUND]->outputs[0]->type == DTYPE_F32
             ? ALL
             : 0;
}

// The channel is known wherever this is inlined in a hot loop.
static void write_decoder(KernelWriter *k, const Stem *stem, const Operand *image) {
  text_printf(&k->code, "DEVICE f32 decode(Image x, int channel) {\n");
  for (int64_t channel = 0; channel < stem->sum.products[0].channels; ++channel) {
    const char *value = kernel_cast(k, image->at.type, image->value->type, "x");
    for (int i = stem->map_count - 1; i >= maps_of_packing(stem); --i) {
      const Node *map = stem->maps[i];
      const char *operands[3];
      for (int j = 0; j < map->input_count; ++j) {
        const void *element = stem_channel_element(map->inputs[j], channel);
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
  text_printf(&k->code, "typedef %s Image;\ntypedef %s Operand;\ntypedef %s Sum;\n", device_type(image->at.type),
              device_type(stem->format.storage), device_type(format_sum_type(stem->format)));
  write_decoder(k, stem, image);
}

static void write_arithmetic(KernelWriter *k, const Stem *stem, const Operand *image) {
  const DType type = stem->format.storage;
  Value *rounded = stem->map_count ? stem->maps[0]->outputs[0] : image->value;
  const char *overflow = kernel_overflow_fault(k, rounded, type), *widened = kernel_cast(k, type, DTYPE_F32, "x");
  text_printf(&k->code,
              "DEVICE u32 encode_word(const f32 *from, int i) { return %s; }\n"
              "DEVICE void check_pixel(const Arguments &args, f32 x) { %s }\n"
              "DEVICE Operand narrow(f32 x) { return %s; }\n"
              "DEVICE f32 widen(Operand x) { return %s; }\n"
              "DEVICE f32 clamp_below(f32 x) { return %s; }\n",
              type == DTYPE_F32  ? "round_to_tf32(from[i])"
              : type == DTYPE_I8 ? "pack_i8(from[4 * i], from[4 * i + 1], from[4 * i + 2], from[4 * i + 3])"
                                 : kernel_text(k, "pack_%s(from[2 * i], from[2 * i + 1])", stem->format.name),
              overflow ? kernel_text(k, "check_f16<1>(&x, 1, %s);", overflow) : "",
              kernel_cast(k, DTYPE_F32, type, "x"), widened,
              stem->floor ? kernel_text(k, "max_or_nan(x, %s)",
                                        kernel_literal(k, DTYPE_F32, value_uniform_element(stem->floor)))
                          : "x");
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Stem *stem = group->detail;
  const StemParameters p = parameters_of(backend, stem, (Band){configuration->knobs[0], configuration->knobs[1]});
  const StemLayout layout = stem_layout(p);
  const Size *dims = stem->epilogue.root->shape.dims;
  if (!stem->weights.size) pack(stem);
  KernelWriter *k = kernel_begin(backend, group->tactic->name);
  kernel_parameters(k, "stem_parameters.cuh", StemParameters, "P", &p);
  write_image(k, stem, &group->inputs.items[0]);
  write_arithmetic(k, stem, &group->inputs.items[0]);
  kernel_weights(k, "weights", DTYPE_U8, stem->weights);
  kernel_weights(k, "bias", DTYPE_F32, stem->bias);
  kernel_neighbours(k);
  if (group->tactic->tier == TIER_HOPPER)
    wgmma_define(k, "mma", stem->format, stem_product_columns(p), false, false);
  else
    text_printf(&k->defines, "#define MMA mma_%s\n", stem->format.name);
  epilogue_write(k, group, &stem->epilogue, 2);
  text_printf(&k->code, "#include \"%s.cuh\"\n#include \"stem.cuh\"\n", group->tactic->name);
  k->launch.grid[0] = size_mul(
      dims[0], size_mul(size_ceil_div(dims[2], size_of(p.band.rows)), size_ceil_div(dims[3], size_of(layout.strip))));
  k->launch.grid[1] = size_of(ceil_div(p.filters, STEM_FILTERS));
  k->launch.threads = STEM_THREADS;
  k->launch.shared_bytes = layout.bytes;
  const char *described = kernel_text(k, "%s bands of %dx%d", stem->format.name, p.band.rows, layout.strip);
  kernel_finish(k, block, group_label(backend, group, described));
}

const Tactic hopper_stem_tactic = {.name = "hopper_stem",
                                   .tier = TIER_HOPPER,
                                   .abilities = ABILITY_STEM,
                                   .claim = stem_claim,
                                   .configure = configure,
                                   .emit = emit};

const Tactic mma_stem_tactic = {.name = "mma_stem",
                                .tier = TIER_PORTABLE,
                                .abilities = ABILITY_STEM,
                                .claim = stem_claim,
                                .configure = configure,
                                .emit = emit};
