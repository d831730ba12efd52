// The tactic for cuda/tactics/depthwise/depthwise.cuh: convolutions whose groups are too small for tensor cores.
#include "cuda/tactics/depthwise/depthwise.h"

#include <math.h>

#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/conv_geometry.h"

#include "cuda/tactics/depthwise/depthwise_parameters.cuh"

enum { THREADS = 128, WIDEST = 8, MOST_GROUP_CHANNELS = 4, MOST_ROW_WEIGHTS = 80, MOST_REGISTERS = 232 };
enum { LONGEST_DOTTED_SUM = 1 << 15 }; // whose products cannot overflow 32 bits

// Made on first use, for all configurations.
typedef struct DepthwisePacked {
  Arena *arena;
  Bytes weights, bias;
} DepthwisePacked;

static Blocking blocking_of(const Configuration *configuration) {
  Blocking b;
  memcpy(&b, configuration->knobs, sizeof b);
  return b;
}

static int64_t all_columns(const Depthwise *d) { return d->filter.groups * d->filter.columns; }

bool depthwise_is_dotted(const Depthwise *d) {
  const DType storage = product_format(d->filter.node).storage;
  return (storage == DTYPE_I8 || storage == DTYPE_U8) && d->filter.channels == 1 && d->filter.columns == 1 &&
         d->filter.tap_count <= LONGEST_DOTTED_SUM && d->taps[1] * 4 <= MOST_ROW_WEIGHTS;
}

// The 32-bit weights of one column in a row of taps.
static int row_weights(const Depthwise *d) {
  return (int)(depthwise_is_dotted(d) ? ceil_div(d->taps[1], 4) : d->taps[1] * d->filter.channels);
}

static Size tiles_along(const Depthwise *d, int which, int tile) {
  const Size extent = spatial_extent(&d->sum.root->shape, AXIS_Y + which);
  return size_times(size_ceil_div(extent, size_of((int64_t)d->dilation[which] * tile)), d->dilation[which]);
}

static Size image_tiles(const Depthwise *d, const Blocking *b) {
  return size_mul(tiles_along(d, 0, b->tile_y), tiles_along(d, 1, b->tile_x));
}

Size depthwise_tiles(const Group *group, const Configuration *configuration) {
  const Blocking b = blocking_of(configuration);
  return image_tiles(group->detail, &b);
}

static Size thread_count(const Depthwise *d, const Blocking *b) {
  return size_times(size_mul(d->sum.root->shape.dims[0], image_tiles(d, b)), ceil_div(all_columns(d), b->width));
}

// A thread's columns are whole groups or part of one, and their inputs are one aligned vector.
static int inputs_for_width(const Depthwise *d, int width) {
  if (width % d->filter.columns && d->filter.columns % width) return INT32_MAX / 16;
  return (int)(max_i64(width / d->filter.columns, 1) * d->filter.channels);
}

// Each run checks the threads of this blocking, and so of any that is no narrower.
static Blocking checked_blocking(const Depthwise *d) {
  return (Blocking){.width = inputs_for_width(d, 4) <= 4 ? 4 : 1, .tile_y = 1, .tile_x = 1};
}

static bool threads_fit(const Depthwise *d, const Blocking *b) {
  return b->width >= checked_blocking(d).width || size_upper_bound(thread_count(d, b)) < INT32_MAX;
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Depthwise d = {.taps = {1, 1}, .stride = {1, 1}, .dilation = {1, 1}};
  const Window *window = &anchor->as.conv.window;
  if (!product_of(anchor, &d.filter) || d.filter.transposed || d.filter.groups == 1 || window->rank > 2 ||
      MOST_GROUP_CHANNELS % d.filter.channels || d.filter.columns > 16 || !epilogue_fits(anchor->outputs[0], 1))
    return false;
  for (int axis = 0; axis < window->rank; ++axis) {
    const int which = axis + 2 - window->rank;
    d.taps[which] = (int)window->taps[axis];
    d.stride[which] = (int)window->stride[axis];
    d.dilation[which] = (int)window->dilation[axis];
  }
  d.sum.root = anchor->outputs[0];
  if (d.taps[1] * d.filter.channels > MOST_ROW_WEIGHTS || shape_count(&anchor->inputs[1]->shape).constant > 1 << 27)
    return false;
  // Only a huge result can fail this, and the generic kernels have 64-bit indices.
  const Blocking checked = checked_blocking(&d);
  if (!group_requires(backend, group, thread_count(&d, &checked), size_of(INT32_MAX - 1))) return false;

  Depthwise *kept = group->detail = arena_copy(backend->arena, &d, sizeof d);
  kept->packed = arena_copy(backend->arena, &(DepthwisePacked){.arena = backend->arena}, sizeof *kept->packed);
  kept->sum = linear_sum_claim(backend, group, owners, &d.filter, NULL);
  const OperandFormat format = product_format(anchor);
  Value *input = product_claim_input(backend, group, anchor, format);
  vec_push(backend->arena, &group->inputs,
           (Operand){.value = input, .demand = {format.storage ? format.storage : DTYPE_F32, true, 1, 0, false}});
  epilogue_claim(backend, group, owners, kept->sum.root, 1, &kept->epilogue);
  return true;
}

// ---- Configurations ----

static int span(const Depthwise *d, const Blocking *b, int which) {
  return ((which ? b->tile_x : b->tile_y) - 1) * d->stride[which] + (which ? d->taps[1] : b->band);
}

static int input_bytes(const Group *group, int width) {
  return inputs_for_width(group->detail, width) * dtype_bytes(group->inputs.items[0].at.type);
}

static int registers(const Group *group, const Blocking *b) {
  const Depthwise *d = group->detail;
  const int weights = b->band * row_weights(d) * b->width;
  const int line = span(d, b, 1) * (int)ceil_div(input_bytes(group, b->width), 4);
  const int ending = b->tile_x * epilogue_loaded_registers(group, &d->epilogue, b->width) + 3 * b->width +
                     epilogue_shared_registers(group, &d->epilogue, b->width);
  return b->tile_y * b->tile_x * b->width + (int)max_i64(weights + line * (b->band > 1 ? 2 : 1), ending) + 32;
}

static int occupancy(const Group *group, const Blocking *b) {
  return (int)min_i64(65536 / THREADS / round_up(registers(group, b), 8), 8);
}

static double estimate(const Backend *backend, const Group *group, const Blocking *b, int64_t threads) {
  const Depthwise *d = group->detail;
  const double weights = d->taps[0] * row_weights(d);
  const double outputs = b->tile_y * b->tile_x * b->width, bands = (double)d->taps[0] / b->band;
  const double loads = bands * span(d, b, 0) * span(d, b, 1), bytes = input_bytes(group, b->width);
  const double converted = group->inputs.items[0].at.type == DTYPE_F32 ? 0 : inputs_for_width(d, b->width);
  const double products = depthwise_is_dotted(d) ? 2 * weights : weights; // dp4a runs at half the rate
  const double instructions = 60 + outputs * (products + 1 + 2.0 * d->epilogue.nodes.count + 4.0 / b->width) +
                              loads * (2 + bytes / 8 + converted) + weights * ceil(b->width / 4.0);
  const double cached = loads * fmax(bytes, 4) + weights * 4 * b->width + outputs * 4;
  // A processor issues four instructions of a warp, and reads about 100 bytes of L1, in a cycle.
  const double blocks = (double)ceil_div(ceil_div(threads, THREADS), backend->target.processors);
  const double busy = blocks * fmax(instructions, cached * THREADS / 100);
  const double waiting = ceil(blocks / occupancy(group, b)) * (500 + 400 * bands + 2 * instructions);
  return 2.0 - (b->early ? blocks > occupancy(group, b) ? -0.5 : 0.3 : 0) + hypot(busy, waiting) / 1750;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int tiles[][2] = {{1, 1}, {1, 2}, {1, 4}, {1, 7}, {1, 8}, {2, 2},
                                 {2, 4}, {2, 7}, {4, 2}, {4, 4}, {7, 2}};
  const Depthwise *d = group->detail;
  for (int width = 1; width <= WIDEST; width *= 2)
    for (int i = 0; input_bytes(group, width) <= 16 && i < 4 * COUNT_OF(tiles); ++i) {
      const bool by_rows = i % 2;
      const Blocking b = {width, tiles[i / 4][0], tiles[i / 4][1], by_rows ? 1 : d->taps[0], i / 2 % 2};
      const bool needlessly_narrow = width < WIDEST && input_bytes(group, width) < 4 &&
                                     input_bytes(group, 2 * width) <= 16 &&
                                     d->taps[1] * d->filter.channels * 2 * width <= MOST_ROW_WEIGHTS;
      if ((by_rows ? b.tile_y > 1 || d->taps[0] == 1 : b.tile_y > 1 && d->taps[0] <= d->stride[0]) ||
          (b.early && !backend->target.dependent_launch) || needlessly_narrow || !threads_fit(d, &b) ||
          (registers(group, &b) > MOST_REGISTERS && (b.band > 1 || b.tile_y * b.tile_x > 1)))
        continue;
      int64_t threads;
      if (!size_try_eval(thread_count(d, &b), shapes, &threads))
        threads = backend_typical(backend, thread_count(d, &b));
      Candidate candidate = {.microseconds = estimate(backend, group, &b, max_i64(threads, 1))};
      memcpy(candidate.configuration.knobs, &b, sizeof b);
      vec_push(backend->arena, &candidates->list, candidate);
    }
}

// ---- Emitting ----

// Where gather_taps() leaves a tap's byte. A thread has whole words of channels.
static int64_t tap_byte(const Depthwise *d, int64_t tap_x, int64_t column) {
  const int64_t taps = d->taps[1] - tap_x / 4 * 4;
  return tap_x % 4 + (taps == 1 ? column % 4 : taps == 2 ? column % 2 * 2 : 0);
}

// The weights are float32, as [tap][channel of the group][column], or words of bytes, as [row][four taps][column].
static void pack(const Depthwise *d) {
  const Product *f = &d->filter;
  Arena *scratch = arena_open();
  const float *all = product_weights(scratch, f);
  const int64_t padded = round_up(all_columns(d), WIDEST), rows = (int64_t)d->taps[0] * row_weights(d);
  float *weights = arena_new(d->packed->arena, float, rows *padded), *bias = arena_new(d->packed->arena, float, padded);
  for (int64_t column = 0; column < all_columns(d); ++column) {
    bias[column] = linear_sum_bias(&d->sum, column);
    for (int64_t i = 0; i < f->tap_count * f->channels; ++i) {
      const int64_t tap = i / f->channels, x = tap % d->taps[1], four = tap / d->taps[1] * row_weights(d) + x / 4;
      const float weight = all[(tap * all_columns(d) + column) * f->channels + i % f->channels];
      if (depthwise_is_dotted(d))
        ((int8_t *)&weights[four * padded + column])[tap_byte(d, x, column)] = (int8_t)weight;
      else
        weights[i * padded + column] = weight;
    }
  }
  arena_close(scratch);
  d->packed->weights = (Bytes){(const uint8_t *)weights, (size_t)(rows * padded) * sizeof *weights};
  d->packed->bias = (Bytes){(const uint8_t *)bias, (size_t)padded * sizeof *bias};
}

void depthwise_write_sums(KernelWriter *k, DType type, int sums) {
  kernel_address(k, "sums", DTYPE_F32, (Address){.buffer = sums}, ACCESS_WRITE);
  const bool bytes = type == DTYPE_I8 || type == DTYPE_U8;
  text_printf(&k->code, "typedef %s Total;\n#define ADD_RESULT(sum, packed, i) %s\n", bytes ? "i32" : "f32",
              bytes ? kernel_text(k, "dot_bytes<%s>(packed.words.at[i / 4], 1 << i %% 4 * 8, sum)", device_type(type))
                    : kernel_text(k, "sum + %s", column_as_float(k, type, "packed")));
}

void depthwise_emit_with_sums(Backend *backend, Block *block, const Group *group, const Configuration *configuration,
                              int sums) {
  const Depthwise *d = group->detail;
  const Placement *input = &group->inputs.items[0].at;
  const Blocking b = blocking_of(configuration);
  const DType number = depthwise_is_dotted(d) ? DTYPE_I32 : DTYPE_F32;
  if (!d->packed->weights.size) pack(d);

  KernelWriter *k = kernel_begin(backend, "depthwise_conv");
  const DepthwiseParameters p = {.blocking = b,
                                 .taps_y = d->taps[0],
                                 .taps_x = d->taps[1],
                                 .stride_y = d->stride[0],
                                 .stride_x = d->stride[1],
                                 .group_channels = (int)d->filter.channels,
                                 .group_columns = (int)d->filter.columns,
                                 .columns = (int)all_columns(d),
                                 .padded_columns = (int)round_up(all_columns(d), WIDEST),
                                 .has_bias = d->sum.bias_count > 0,
                                 .dotted = depthwise_is_dotted(d),
                                 .threads = THREADS,
                                 .occupancy = (int)max_i64(occupancy(group, &b), 1)};
  kernel_parameters(k, "depthwise_parameters.cuh", DepthwiseParameters, "P", &p);
  if (sums >= 0) depthwise_write_sums(k, group->outputs.items[0].at.type, sums);
  kernel_pointer(k, "input", input, ACCESS_READ);
  kernel_weights(k, "weights", number, d->packed->weights);
  kernel_weights(k, "bias", DTYPE_F32, d->packed->bias);
  kernel_int(k, "images", d->sum.root->shape.dims[0]);
  kernel_size(k, "image_step", input->walk.strides[0]);
  conv_write_axes(k, group->anchor, input, 2, 1);
  epilogue_write(k, group, &d->epilogue, b.width);
  text_printf(&k->code,
              "typedef %s Element;\ntypedef %s Number;\n#define DECODE(loaded, i) %s\n#include \"depthwise.cuh\"\n",
              device_type(input->type), device_type(number), column_as_float(k, input->type, "loaded"));

  k->launch.grid[0] = size_ceil_div(thread_count(d, &b), size_of(THREADS));
  k->launch.threads = THREADS;
  kernel_finish(k, block,
                group_label(backend, group,
                            kernel_text(k, "%dx%d outputs of %d channels a thread%s%s%s", b.tile_y, b.tile_x, b.width,
                                        b.band < d->taps[0] ? ", by rows" : "", b.early ? ", early release" : "",
                                        sums >= 0 ? ", with sums" : "")));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  depthwise_emit_with_sums(backend, block, group, configuration, -1);
}

const Tactic depthwise_tactic = {
    .name = "depthwise", .tier = TIER_PORTABLE, .claim = claim, .configure = configure, .emit = emit};
