// The tactic that takes a GroupNorm's statistics in the epilogue of the product before it: see hopper_moments.cuh.
#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/matmul/hopper_gemm.h"
#include "cuda/tactics/norm/group_norm.h"

extern const Tactic hopper_moments_tactic;

// A tensor with fewer bytes for each multiprocessor is normalised faster by one kernel that reads it again from L1.
enum { FEWEST_PROCESSOR_BYTES = 96 << 10, WARPS = 4 };

// The group's parts are the product and the norm.
typedef struct Both {
  Gemm gemm;      // with the additions set
  GroupNorm norm; // with atoms that lie within a chunk of the product
} Both;

static Group product_of_group(Backend *backend, const Group *group) {
  Group product = group_part_as(backend, group, 0, &((Both *)group->detail)->gemm);
  product.outputs.items[0].internal = false;
  return product;
}

static Size slots_of(const Both *both, const Tiling *t) {
  const Size tiles = size_ceil_div(gemm_places(&both->gemm, t->strips), size_of(64 * (int64_t)t->blocks));
  return size_times(size_add(tiles, both->norm.images), WARPS);
}

// The norm works in place where it alone reads the product's result, which is then written to the norm's own place.
static bool works_in_place(const Group *group) {
  const Group *norm = group->parts.items[1].group;
  const Operand *between = group->outputs.items, *normalised = between + group->parts.items[1].first_output;
  Placement moved = between->at;
  moved.buffer = normalised->at.buffer;
  bool in_place = between->internal && shape_same(&between->value->shape, &normalised->value->shape) &&
                  placement_same(&moved, &normalised->at, &between->value->shape);
  vec_each (input, &group->inputs) in_place &= input->at.buffer != normalised->at.buffer;
  for (int i = 1; i < norm->inputs.count; ++i) in_place &= norm->inputs.items[i].at.buffer != between->at.buffer;
  return in_place;
}

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  const Group *product = last->tactic == &group_norm_tactic ? fuser_writer(fuser, &last->inputs.items[0]) : NULL;
  if (!product || product->tactic != &hopper_gemm_tactic) return;
  Both both = {*(const Gemm *)product->detail, *(const GroupNorm *)last->detail};
  const Operand *images = &last->inputs.items[0];
  const Size bytes = size_times(shape_count(&images->value->shape), dtype_bytes(images->at.type));
  const bool small = backend_typical(backend, bytes) < backend->target.processors * (int64_t)FEWEST_PROCESSOR_BYTES;
  if (!gemm_writes_rows_of(product, images, both.norm.channel_axis) || (small && !backend->options->audit)) return;
  // The gaps of strips lie between lines, so an image must be whole lines.
  if (!size_same(both.gemm.sum.root->shape.dims[0], both.norm.images)) return;
  Group *group = fuser_merge(fuser, &hopper_moments_tactic, (const Group *[]){product, last}, 2);
  if (!group) return;
  both.norm.widest_atom = gemm_width(product);
  const int atom = (int)gcd_i64(group_norm_atom(last), both.norm.widest_atom), atoms = both.norm.widest_atom / atom;
  both.gemm.additions =
      (GemmAdditions){.registers = 3 * atoms, .block_registers = 8, .map_work = 5 + atoms / 2.0, .whole_chunks = true};
  group->detail = arena_copy(backend->arena, &both, sizeof both);
  group->model = product;
  group->scratch_bytes = size_times(slots_of(&both, &(Tiling){.blocks = 1}), 8 * (int64_t)both.norm.channels / atom);
  const bool in_place = works_in_place(group);
  vec_each (output, &group->outputs) output->internal = in_place && output == group->outputs.items;
  group->overwriter = in_place ? product->outputs.count : 0;
  group->first_overwritable = product->first_overwritable;
  group->end_overwritable = product->end_overwritable;
  fuser_offer(fuser, group);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group product = product_of_group(backend, group),
              norm = group_part_as(backend, group, 1, &((Both *)group->detail)->norm);
  gemm_configure(backend, &product, shapes, candidates);
  vec_each (candidate, &candidates->list) {
    const Tiling t = tiling_of(&candidate->configuration);
    candidate->microseconds += group_norm_finish_microseconds(backend, &norm, shapes, slots_of(group->detail, &t));
  }
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Both *both = group->detail;
  const Group product = product_of_group(backend, group),
              norm = group_part_as(backend, group, 1, &((Both *)group->detail)->norm);
  if (group->outputs.items[0].internal)
    product.outputs.items[0].at.buffer = norm.inputs.items[0].at.buffer = norm.outputs.items[0].at.buffer;
  const Tiling t = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, &product, &t, &p));
  PartialMoments partial = group_norm_slots(backend, block, &norm, slots_of(both, &t));
  const Size one = size_of(1), places = gemm_places(&both->gemm, t.strips);
  if (!size_divides(places, both->norm.images, &partial.image_slots))
    partial.image_slots = size_div(places, size_max(both->norm.images, one));
  partial.tile_rows = 64 * t.blocks;
  partial.tile_slots = WARPS;

  KernelWriter *k = gemm_begin_kernel(backend, "hopper_moments", &product, &p);
  kernel_address(k, "moments", DTYPE_F32, (Address){.buffer = partial.moments}, ACCESS_WRITE);
  kernel_address(k, "counts", DTYPE_F32, (Address){.buffer = partial.counts}, ACCESS_WRITE);
  kernel_size(k, "image_places", size_max(partial.image_slots, one));
  kernel_size(k, "slot_atoms",
              size_of(round_up(both->norm.channels, group_norm_width(&norm)) / group_norm_atom(&norm)));
  text_printf(&k->code, "#define MOMENTS %d // channels in an atom\n#define DECODE(vector, i) %s\n",
              group_norm_atom(&norm), kernel_cast(k, norm.inputs.items[0].at.type, DTYPE_F32, "column_at(vector, i)"));
  Group shown = product;
  shown.tactic = group->tactic;
  gemm_finish_kernel(k, block, &product, &shown, &p);
  group_norm_finish(backend, block, &norm, &partial, slots_of(both, &t));
}

const Tactic hopper_moments_tactic = {
    .name = "hopper_moments", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 5};
