// The tactic for attention in half floats on Hopper: see cuda/tactics/attention/hopper_attention.cuh.
#include <math.h>

#include "cuda/tactics/attention/attention.h"

enum { WIDEST_HEAD = 128, FIXED_BYTES = 1024 + 256 };

// The knobs of a Configuration.
typedef struct Blocking {
  int groups, keys, early, tiles;
} Blocking;

// What follows from the node and a blocking.
typedef struct Geometry {
  int depth, width, row_bytes, padded_depth, padded_width;
  int stages, shared_bytes, occupancy;
} Geometry;

static bool wants(Backend *backend, Node *node) {
  (void)backend;
  return (node->arithmetic == ARITHMETIC_F16 || node->arithmetic == ARITHMETIC_BF16) &&
         attention_fits(node, WIDEST_HEAD);
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants(backend, anchor)) return false;
  attention_claim(backend, anchor, owners, group);
  return true;
}

static Geometry geometry_of(const Backend *backend, const Group *group, Blocking b) {
  const Shape *q = &group->anchor->inputs[QUERY]->shape, *v = &group->anchor->inputs[VALUE]->shape;
  Geometry g = {.depth = (int)q->dims[3].constant, .width = (int)v->dims[3].constant};
  g.padded_depth = (int)round_up(g.depth, 32);
  g.padded_width = (int)round_up(g.width, 32);
  g.row_bytes = g.padded_depth % 64 || g.padded_width % 64 ? 64 : 128;
  const int stage = 2 * b.keys * (g.padded_depth + g.padded_width);
  g.stages = (int)max_i64(1, min_i64(ceil_div(size_upper_bound(v->dims[2]), b.keys), stage > 16 << 10 ? 2 : 4));
  if (b.tiles > 1 && (group->anchor->as.attention.causal || size_upper_bound(v->dims[2]) > (int64_t)g.stages * b.keys ||
                      size_upper_bound(q->dims[2]) <= 32ll * b.groups * b.tiles))
    return g;
  g.shared_bytes = FIXED_BYTES + 128 * b.groups * g.padded_depth * (b.tiles > 1 ? 2 : 1) + g.stages * stage;
  const int mask_registers = attention_mask_registers(group, b.keys);
  const int registers =
      (int)round_up(b.keys / 2 + (int)max_i64(mask_registers, b.keys / 8) + g.padded_width / 2 + 40, 8);
  g.occupancy = registers > 255 ? 0
                                : (int)min_i64(512 / (registers * (int64_t)b.groups),
                                               backend->target.processor_shared_bytes / (g.shared_bytes + 1024));
  return g;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int key_counts[] = {32, 64, 80, 112, 128, 160, 208, 256};
  const Shape *q = &group->anchor->inputs[QUERY]->shape;
  const int64_t heads = backend_extent(backend, shape_product(q, 0, 2), shapes),
                queries = backend_extent(backend, q->dims[2], shapes);
  const int64_t keys = backend_extent(backend, group->anchor->inputs[KEY]->shape.dims[2], shapes);
  for (int i = 0; i < 12 * COUNT_OF(key_counts); ++i) {
    const Blocking b = {1 + i % 2, key_counts[i / 12], i / 2 % 2, 1 << i / 4 % 3};
    const Geometry g = geometry_of(backend, group, b);
    if (!g.occupancy) continue;
    const double steps =
        (double)ceil_div(keys, b.keys) * (group->anchor->as.attention.causal && queries > 128 ? 0.6 : 1);
    const double rounds =
        (double)ceil_div(heads * ceil_div(queries, 64ll * b.groups * b.tiles), backend->target.processors);
    const double softmax = b.groups * b.keys * 5.0,
                 products = b.groups * b.keys * (g.padded_depth + g.padded_width) / 32.0;
    const double alone = 2200 + b.tiles * steps * (350 + softmax + products),
                 loads = steps * b.keys * (g.padded_depth + g.padded_width) / 16.0;
    const double cycles =
        alone + (rounds - 1) * (500 + fmax(fmax(b.tiles * steps * (softmax + 100), loads), alone / g.occupancy));
    vec_push(backend->arena, &candidates->list,
             (Candidate){.configuration = {{b.groups, b.keys, b.early, b.tiles}},
                         .microseconds = 2 + cycles / 1750 +
                                         (!b.early     ? 0
                                          : rounds > 1 ? 0.4
                                                       : -0.4)});
  }
}

static void write_operand(KernelWriter *k, const char *name, const Operand *operand, int row_bytes, int rows) {
  TensorMap map = {.base = placement_address(&operand->at),
                   .element_bytes = 2,
                   .rank = 4,
                   .swizzle_bytes = row_bytes,
                   .element_strides = {1, 1, 1, 1, 1},
                   .box = {row_bytes / 2, rows, 1, 1}};
  for (int i = 0; i < 4; ++i) {
    map.extents[i] = operand->value->shape.dims[3 - i];
    if (i) map.strides[i] = tensor_map_stride(&operand->at, map.extents[i], operand->at.walk.strides[3 - i]);
  }
  kernel_tensor_map(k, name, &map, ACCESS_READ);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Blocking b;
  memcpy(&b, configuration->knobs, sizeof b);
  const Geometry g = geometry_of(backend, group, b);
  const OperandFormat format = operand_format(group->anchor->arithmetic);
  const Operand *inputs = group->inputs.items;
  const Size *q = inputs[QUERY].value->shape.dims;

  KernelWriter *k = kernel_begin(backend, "hopper_attention");
  const KernelConstant constants[] = {{"GROUPS", b.groups},      {"KEYS", b.keys},           {"EARLY", b.early},
                                      {"TILES", b.tiles},        {"ROW_BYTES", g.row_bytes}, {"STAGES", g.stages},
                                      {"OCCUPANCY", g.occupancy}};
  kernel_define_all(k, constants, COUNT_OF(constants));
  write_operand(k, "q", &inputs[QUERY], g.row_bytes, 64 * b.groups);
  write_operand(k, "k", &inputs[KEY], g.row_bytes, b.keys);
  write_operand(k, "v", &inputs[VALUE], g.row_bytes, b.keys);
  attention_write(k, group);
  wgmma_define(k, "score", format, b.keys, false, false);
  wgmma_define(k, "gather", format, g.padded_width, true, true);
  text_printf(&k->code, "#include \"hopper_attention.cuh\"\n");

  k->launch.grid[0] = size_mul(size_mul(q[0], q[1]), size_ceil_div(q[2], size_of(64ll * b.groups * b.tiles)));
  k->launch.threads = 128 * b.groups;
  k->launch.shared_bytes = g.shared_bytes;
  kernel_finish(
      k, block,
      group_label(backend, group,
                  kernel_text(k, "%s %dx%d queries by %d keys, %d stages, %d per SM%s", format.name, b.tiles,
                              64 * b.groups, b.keys, g.stages, g.occupancy, b.early ? ", early release" : "")));
}

const Tactic hopper_attention_tactic = {.name = "hopper_attention",
                                        .tier = TIER_HOPPER,
                                        .claim = claim,
                                        .configure = configure,
                                        .emit = emit,
                                        .wants_composite = wants};
