// The tactic for separable.cuh: its offers, its weights and its launch.
#include "cuda/tactics/depthwise/separable.h"

#include "cuda/fuser.h"
#include "cuda/tactics/conv_geometry.h"

extern const Tactic separable_tactic;

// Beyond these, a block would spend its time on fetching weights.
enum { MOST_INPUTS = 256, MOST_OUTPUTS = 512, MOST_TAPS = 25, LONGEST_STRIDE = 2 };

// ---- Offering ----

bool separable_suits(const Group *group) {
  if (group->tactic != &depthwise_tactic) return false;
  const Depthwise *d = group->detail;
  return d->filter.spatial == 2 && d->filter.channels == 1 && d->filter.columns == 1 && d->filter.groups % 8 == 0 &&
         d->filter.tap_count <= MOST_TAPS && d->dilation[0] == 1 && d->dilation[1] == 1 &&
         d->stride[0] <= LONGEST_STRIDE && d->stride[1] <= LONGEST_STRIDE &&
         dtype_bytes(group->inputs.items[0].at.type) == 2 && !epilogue_loaded_registers(group, &d->epilogue, 1);
}

static bool is_convolution_in(const Group *group, DType type, Pointwise *pointwise) {
  return pointwise_of(group, pointwise) && pointwise->product->node->op == OP_CONV && pointwise->format.storage == type;
}

// The expansion of a border is computed by several blocks, and so must be nothing but a function of its own pixel.
const Group *separable_find_expansion(const Fuser *fuser, const Group *middle, Pointwise *expansion) {
  const Group *group = fuser_writer(fuser, &middle->inputs.items[0]);
  return is_convolution_in(group, middle->inputs.items[0].at.type, expansion) && feeds_first_input(group, middle) &&
                 expansion->product->channels <= MOST_INPUTS && expansion->product->channels % 8 == 0 &&
                 size_lower_bound(shape_product(&group->inputs.items[0].value->shape, 2, 4)) > 0 &&
                 !epilogue_loaded_registers(group, expansion->epilogue, 1)
             ? group
             : NULL;
}

static void offer_parts(Backend *backend, Fuser *fuser, const Group *const *parts, int count, const Separable *s) {
  Group *group = fuser_merge(fuser, &separable_tactic, parts, count);
  for (int i = 0; group && i < count - 1; ++i)
    if (!group->outputs.items[i].internal) return;
  if (!group || fuser_links(group) != count - 1) return;
  group->detail = arena_copy(backend->arena, s, sizeof *s);
  fuser_offer(fuser, group);
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  const Group *middle = last->inputs.count ? fuser_writer(fuser, &last->inputs.items[0]) : NULL;
  if (!middle || !separable_suits(middle)) return;
  Separable s = {.depthwise = middle->detail, .type = middle->inputs.items[0].at.type};
  if (!target_multiplies(&backend->target, s.type) || !is_convolution_in(last, s.type, &s.projection) ||
      !feeds_first_input(middle, last) || s.projection.product->columns > MOST_OUTPUTS)
    return;
  const Group *parts[] = {NULL, middle, last};
  offer_parts(backend, fuser, parts + 1, 2, &s);
  if ((parts[0] = separable_find_expansion(fuser, middle, &s.expansion))) offer_parts(backend, fuser, parts, 3, &s);
}

// ---- Weights ----

typedef struct Packer {
  const SeparableParameters *p;
  OperandFormat format;
  uint8_t *bytes;
} Packer;

static uint8_t *round_at(const Packer *packer, int64_t channel) {
  return packer->bytes +
         channel / (packer->p->tiling.planes * (int64_t)PLANE_CHANNELS) * separable_round(*packer->p).bytes;
}

// mma.sync leaves columns 2q and 2q + 1 of each 8 with lane q of four, and wants lane 4n + q to bring column n. So for
// lane q to get `width` neighbouring columns, this is the lane that brings one.
static int64_t first_lane(int64_t column, int64_t width) { return 4 * (column % (4 * width) / width * 2 + column % 2); }

static void pack_expansion(const Packer *packer, const float *weights) {
  const SeparableParameters *p = packer->p;
  const int64_t steps = separable_shape(*p).input_steps;
  for (int64_t column = 0; column < p->channels; ++column) {
    const int64_t plane = column / PLANE_CHANNELS % p->tiling.planes, eight = column % 8 / 2;
    for (int64_t k = 0; k < p->inputs; ++k) {
      const int64_t fragment = (plane * steps + k / 16) * 2 + eight / 2, lane = first_lane(column, 8) + k % 8 / 2;
      operand_store(packer->format,
                    round_at(packer, column) + separable_round(*p).expansion + fragment * FRAGMENT_BYTES + 16 * lane +
                        eight % 2 * 8 + k % 16 / 8 * 4 + k % 2 * 2,
                    weights[column * p->inputs + k]);
    }
  }
}

// A lane's 8 channels are neighbours, here as in the other operand.
static void pack_projection(const Packer *packer, const float *weights) {
  const SeparableParameters *p = packer->p;
  const SeparableRound round = separable_round(*p);
  const int64_t eights = 2 * (int64_t)separable_shape(*p).output_16s;
  for (int64_t column = 0; column < p->outputs; ++column)
    for (int64_t k = 0; k < p->channels; ++k) {
      const int64_t fragment = k / PLANE_CHANNELS % p->tiling.planes * eights + column / 16 * 2 + column % 4 / 2;
      operand_store(packer->format,
                    round_at(packer, k) + round.bytes + round.projection + fragment * FRAGMENT_BYTES +
                        16 * first_lane(column, 4) + k % PLANE_CHANNELS * 2,
                    weights[column * p->channels + k]);
    }
}

static void pack_floats(const Packer *packer, const Separable *s, const float *weights) {
  const SeparableParameters *p = packer->p;
  const int64_t chunk = p->tiling.planes * (int64_t)PLANE_CHANNELS;
  for (int64_t channel = 0; channel < p->channels; ++channel) {
    float *to = (float *)(round_at(packer, channel) + separable_round(*p).floats) + channel % chunk;
    to[0] = p->inputs ? linear_sum_bias(s->expansion.sum, channel) : 0;
    to[chunk] = linear_sum_bias(&s->depthwise->sum, channel);
    for (int64_t tap = 0; tap < s->depthwise->filter.tap_count; ++tap)
      to[(2 + tap) * chunk] = weights[tap * p->channels + channel];
  }
}

static Bytes pack(Arena *arena, const Separable *s, const SeparableParameters *p) {
  const size_t size = (size_t)(separable_shape(*p).chunks + 1) * (size_t)separable_round(*p).bytes;
  const Packer packer = {p, s->projection.format, arena_alloc(arena, size, 1)};
  Arena *scratch = arena_open();
  if (p->inputs) pack_expansion(&packer, product_weights(scratch, s->expansion.product));
  pack_projection(&packer, product_weights(scratch, s->projection.product));
  pack_floats(&packer, s, product_weights(scratch, &s->depthwise->filter));
  arena_close(scratch);
  return (Bytes){packer.bytes, size};
}

static Bytes pack_bias(Arena *arena, const Separable *s, const SeparableParameters *p) {
  const size_t count = 16 * (size_t)separable_shape(*p).output_16s;
  float *bias = arena_new(arena, float, count);
  for (int column = 0; column < p->outputs; ++column) bias[column] = linear_sum_bias(s->projection.sum, column);
  return (Bytes){(const uint8_t *)bias, count * sizeof *bias};
}

// ---- Emitting ----

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Separable *s = group->detail;
  SeparableTiling t;
  SeparableParameters p;
  memcpy(&t, configuration->knobs, sizeof t);
  ensure(separable_parameters(backend, group, &t, &p));
  const Group first = group_part(backend, group, 0), middle = group_part(backend, group, p.inputs > 0),
              last = group_part(backend, group, group->parts.count - 1);
  const Placement *input = &first.inputs.items[0].at;

  KernelWriter *k = kernel_begin(backend, "separable_conv");
  kernel_parameters(k, "separable_parameters.cuh", SeparableParameters, "P", &p);
  // This leaves out the code whose epilogue the kernel may lack.
  kernel_define(k, "EXPANDS", p.inputs > 0);
  kernel_pointer(k, "input", input, ACCESS_READ);
  kernel_size(k, "image_step", input->walk.strides[0]);
  const Bytes weights = pack(backend->arena, s, &p);
  kernel_weights(k, "weights", DTYPE_U8, weights);
  conv_write_axes(k, middle.anchor, input, 2, 1);
  if (p.inputs) epilogue_write_in(k, "expansion", &first, s->expansion.epilogue, 8);
  epilogue_write_in(k, "depthwise", &middle, &s->depthwise->epilogue, p.width);
  kernel_weights(k, "bias", DTYPE_F32, pack_bias(backend->arena, s, &p));
  epilogue_write(k, &last, s->projection.epilogue, 4);
  text_printf(&k->code, "#define MMA mma_%s\n#define DECODE(loaded, i) %s\n#include \"separable.cuh\"\n",
              device_type(s->type), kernel_cast(k, s->type, DTYPE_F32, "column_at(loaded, i)"));
  k->launch.grid[0] = separable_blocks(s, &t);
  k->launch.threads = t.threads;
  k->launch.shared_bytes = separable_shared(p).bytes;
  Label *label = group_label(backend, group,
                             kernel_text(k, "%s, %dx%d tiles, %d channels at a time, strips of %d, %d threads",
                                         p.inputs ? "expanding and projecting" : "projecting", t.tile_y, t.tile_x,
                                         t.planes * PLANE_CHANNELS, t.strip, t.threads));
  label->bytes = size_plus(label->bytes, (int64_t)weights.size);
  kernel_finish(k, block, label);
}

const Tactic separable_tactic = {.name = "separable",
                                 .tier = TIER_PORTABLE,
                                 .configure = separable_configure,
                                 .emit = emit,
                                 .offer = offer,
                                 .thrift = 3};
