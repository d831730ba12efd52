// The tactic for expanded.cuh: its offers, its weights and its launch.
#include "cuda/tactics/depthwise/expanded.h"

#include "cuda/fuser.h"
#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/depthwise/separable.h"

extern const Tactic expanded_tactic;

// Neighbouring tiles expand the same borders. From more inputs than this, that costs more than a trip through L2.
enum { FEW_INPUTS = 96 };

// ---- Offering ----

static const Group *find(const Backend *backend, const Fuser *fuser, const Group *convolution) {
  if (!tactic_is_allowed(backend, &expanded_tactic) || !separable_suits(convolution)) return NULL;
  const Depthwise *d = convolution->detail;
  Pointwise expansion;
  const Group *group = separable_find_expansion(fuser, convolution, &expansion);
  if (!group || !target_multiplies(&backend->target, expansion.format.storage) || d->taps[0] < d->stride[0])
    return NULL;
  const int64_t bytes = backend_typical(backend, group_bytes(convolution));
  return expansion.product->channels <= FEW_INPUTS || bytes > backend->target.l2_bytes ? group : NULL;
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  const Group *parts[] = {find(backend, fuser, last), last};
  const Group *group = parts[0] ? fuser_merge(fuser, &expanded_tactic, parts, 2) : NULL;
  if (group && group->outputs.items[0].internal && fuser_links(group) == 1) fuser_offer(fuser, group);
}

// ---- Emitting ----

// Rows r and r + 8 of a fragment are neighbouring channels of the same threads.
static Bytes pack(Arena *arena, const Expanded *e, const ExpandedParameters *p) {
  const int64_t chunk = EXPANDED_CHUNK, chunk_bytes = expanded_chunk_bytes(*p);
  const size_t size = (size_t)(p->chunks * chunk_bytes);
  uint8_t *bytes = arena_alloc(arena, size, 1);
  Arena *scratch = arena_open();
  const float *matrix = product_weights(scratch, e->expansion.product);
  const float *taps = product_weights(scratch, &e->depthwise->filter);
  for (int64_t channel = 0; channel < p->channels; ++channel) {
    uint8_t *own = bytes + channel / chunk * chunk_bytes;
    for (int64_t k = 0; k < p->inputs; ++k) {
      const int64_t lane = channel % chunk / 2 * 4 + k % 8 / 2, word = k % 16 / 8 * 2 + channel % 2;
      operand_store(e->expansion.format, own + 16 * (k / 16 * 32 + lane) + 4 * word + k % 2 * 2,
                    matrix[channel * p->inputs + k]);
    }
    float *floats = (float *)(own + expanded_fragment_bytes(*p));
    const int64_t within = channel % chunk;
    floats[2 * within] = floats[2 * within + 1] = linear_sum_bias(e->expansion.sum, channel);
    floats[2 * chunk + within] = linear_sum_bias(&e->depthwise->sum, channel);
    for (int64_t tap = 0; tap < e->depthwise->filter.tap_count; ++tap)
      floats[(3 + tap) * chunk + within] = taps[tap * p->channels + channel];
  }
  arena_close(scratch);
  return (Bytes){bytes, size};
}

static ExpandedTiling tiling_in(const Configuration *configuration) {
  ExpandedTiling t;
  memcpy(&t, configuration->knobs, sizeof t);
  return t;
}

static Size tiles(const Group *group, const Configuration *configuration) {
  const Expanded e = expanded_of(group);
  const ExpandedTiling t = tiling_in(configuration);
  return size_mul(expanded_tiles_along(&e, 0, t.tile_y), expanded_tiles_along(&e, 1, t.tile_x));
}

static const Label *label_of(KernelWriter *k, const Group *first, const Group *second, const ExpandedTiling *t,
                             bool with_sums) {
  Group shown = {.tactic = &expanded_tactic, .inputs = first->inputs, .outputs = second->outputs};
  vec_each (node, &first->nodes) group_add_node(k->backend, &shown, *node);
  vec_each (node, &second->nodes) group_add_node(k->backend, &shown, *node);
  return group_label(k->backend, &shown,
                     kernel_text(k, "%dx%d outputs a thread, %d warps, %d round%s%s%s", t->tile_y, t->tile_x, t->warps,
                                 t->rounds, t->rounds > 1 ? "s" : "", t->wgmma ? ", on wgmma" : "",
                                 with_sums ? ", with sums" : ""));
}

static void emit_with_sums(Backend *backend, Block *block, const Group *group, const Configuration *configuration,
                           int sums) {
  const Expanded e = expanded_of(group);
  const ExpandedTiling t = tiling_in(configuration);
  ExpandedParameters p;
  ensure(expanded_parameters(backend, &e, &t, &p));
  const Group first = group_part(backend, group, 0), second = group_part(backend, group, 1);
  const Placement *input = &first.inputs.items[0].at;
  const Size images = e.depthwise->sum.root->shape.dims[0];
  Epilogue unrounded = *e.expansion.epilogue;
  unrounded.unrounded = true;

  KernelWriter *k = kernel_begin(backend, "expanded_depthwise");
  kernel_parameters(k, "expanded_parameters.cuh", ExpandedParameters, "P", &p);
  if (sums >= 0) depthwise_write_sums(k, second.outputs.items[0].at.type, sums);
  kernel_pointer(k, "input", input, ACCESS_READ);
  kernel_weights(k, "weights", DTYPE_U8, pack(backend->arena, &e, &p));
  kernel_int(k, "images", images);
  kernel_size(k, "image_step", input->walk.strides[0]);
  kernel_neighbours(k);
  conv_write_axes(k, second.anchor, input, 2, 1);
  if (t.wgmma)
    wgmma_define(k, "mma", e.expansion.format, p.line_bytes / 16, true, false);
  else
    text_printf(&k->defines, "#define MMA mma_%s\n", e.expansion.format.name);
  epilogue_write_in(k, "expansion", &first, &unrounded, 2);
  epilogue_write(k, &second, &e.depthwise->epilogue, 2);
  text_printf(&k->code, "#include \"expanded.cuh\"\n");
  const Size across = size_ceil_div(size_mul(images, expanded_tiles_along(&e, 1, t.tile_x)), size_of(EXPANDED_TILES));
  k->launch.grid[0] = size_times(size_mul(across, expanded_tiles_along(&e, 0, t.tile_y)), p.shares);
  k->launch.threads = 32 * t.warps;
  k->launch.shared_bytes = expanded_shared_bytes(p);
  kernel_finish(k, block, label_of(k, &first, &second, &t, sums >= 0));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  emit_with_sums(backend, block, group, configuration, -1);
}

const ExpandingKernel expanded_kernel = {find, expanded_configure, tiles, emit_with_sums};

const Tactic expanded_tactic = {.name = "expanded_depthwise",
                                .tier = TIER_PORTABLE,
                                .configure = expanded_configure,
                                .emit = emit,
                                .offer = offer,
                                .thrift = 3};
