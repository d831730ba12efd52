// The portable tier's tactic for attention: see cuda/tactics/attention/mma_attention.cuh.
#include <math.h>

#include "cuda/tactics/attention/attention.h"

enum { WIDEST_HEAD_BYTES = 512, MOST_REGISTERS = 255 };

// The knobs of a Configuration.
typedef struct Blocking {
  int warps, tiles, keys, stages;
} Blocking;

typedef struct Needs {
  int queries, head_bytes, shared_bytes, occupancy; // head_bytes are those of a key and a value, padded
} Needs;

static bool wants(Backend *backend, Node *node) {
  const DType storage = operand_format(node->arithmetic).storage;
  return target_multiplies(&backend->target, storage) && attention_fits(node, WIDEST_HEAD_BYTES / dtype_bytes(storage));
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants(backend, anchor)) return false;
  attention_claim(backend, anchor, owners, group);
  return true;
}

static int element_bytes(const Group *group) { return dtype_bytes(group->inputs.items[QUERY].at.type); }

// The occupancy is 0 if the blocking does not fit.
static Needs needs_of(const Backend *backend, const Group *group, Blocking b) {
  Value *const *inputs = group->anchor->inputs;
  const int key_bytes = (int)round_up(inputs[KEY]->shape.dims[3].constant * element_bytes(group), 32);
  const int width = (int)round_up(inputs[VALUE]->shape.dims[3].constant, 32);
  Needs n = {.queries = 16 * b.tiles * b.warps, .head_bytes = key_bytes + width * element_bytes(group)};
  n.shared_bytes = n.queries * (key_bytes + 16) + b.stages * b.keys * (n.head_bytes + 32);
  const int registers = b.tiles * (b.keys / 2 + width / 2 + attention_mask_registers(group, b.keys) + 12) + 52;
  if (registers <= MOST_REGISTERS && n.shared_bytes <= backend->target.block_shared_bytes)
    n.occupancy = (int)max_i64(1, min_i64(2048 / (round_up(registers, 8) * b.warps),
                                          backend->target.processor_shared_bytes / (n.shared_bytes + 1024)));
  return n;
}

// Times are in clock cycles of one processor.
static double estimate(const Backend *backend, const Group *group, Blocking b, Needs n, Bindings *shapes) {
  const Shape *q = &group->anchor->inputs[QUERY]->shape;
  const int64_t heads = backend_extent(backend, shape_product(q, 0, 2), shapes);
  const int64_t queries = backend_extent(backend, q->dims[2], shapes);
  const int64_t keys = backend_extent(backend, group->anchor->inputs[KEY]->shape.dims[2], shapes);
  const double steps = (double)ceil_div(keys, b.keys) * (group->anchor->as.attention.causal && queries > 128 ? 0.6 : 1);
  const double blocks = (double)ceil_div(heads * ceil_div(queries, n.queries), backend->target.processors);
  const double warps = (double)min_i64(b.warps, ceil_div(queries, 16ll * b.tiles));
  const double warp_step = b.tiles * (b.keys * (n.head_bytes / 40.0 + 4) + 100) + b.keys * n.head_bytes / 40.0;
  const double step = warp_step * warps / 4 + b.keys * n.head_bytes / 100.0;
  const double alone = 2000 + steps * (fmax(step, warp_step) * 1.5 + (b.stages > 1 ? 100 : 700));
  return 2 + hypot(blocks * steps * step, ceil(blocks / n.occupancy) * alone) / 1750;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int rows[][2] = {{2, 1}, {4, 1}, {8, 1}, {4, 2}}, key_counts[] = {16, 32, 64, 80, 112, 128};
  const int64_t most_keys = size_upper_bound(group->anchor->inputs[KEY]->shape.dims[2]);
  for (int r = 0; r < COUNT_OF(rows); ++r)
    for (int i = 0; i < 2 * COUNT_OF(key_counts); ++i) {
      const Blocking b = {rows[r][0], rows[r][1], key_counts[i / 2], 1 + i % 2};
      const Needs n = needs_of(backend, group, b);
      if (!n.occupancy || (b.stages > 1 && (!backend->target.async_copies || most_keys <= b.keys)) ||
          (i >= 2 && most_keys <= key_counts[i / 2 - 1]))
        continue;
      vec_push(backend->arena, &candidates->list,
               (Candidate){.configuration = {{b.warps, b.tiles, b.keys, b.stages}},
                           .microseconds = estimate(backend, group, b, n, shapes)});
    }
}

// Strides count chunks of 16 bytes.
static void write_operand(KernelWriter *k, const char *name, const Placement *at) {
  static const char *const axes[] = {"batch", "head", "row"};
  kernel_pointer(k, name, at, ACCESS_READ);
  for (int axis = 0; axis < COUNT_OF(axes); ++axis)
    kernel_size(k, kernel_text(k, "%s_%s", name, axes[axis]),
                size_div(at->walk.strides[axis], size_of(16 / dtype_bytes(at->type))));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Blocking b;
  memcpy(&b, configuration->knobs, sizeof b);
  const Needs n = needs_of(backend, group, b);
  const char *format = operand_format(group->anchor->arithmetic).name;
  const Size *q = group->anchor->inputs[QUERY]->shape.dims;

  KernelWriter *k = kernel_begin(backend, "mma_attention");
  const KernelConstant constants[] = {{"WARPS", b.warps},         {"MREP", b.tiles},
                                      {"KEYS", b.keys},           {"STAGES", b.stages},
                                      {"OCCUPANCY", n.occupancy}, {"ELEMENT_BYTES", element_bytes(group)}};
  kernel_define_all(k, constants, COUNT_OF(constants));
  write_operand(k, "q", &group->inputs.items[QUERY].at);
  write_operand(k, "k", &group->inputs.items[KEY].at);
  write_operand(k, "v", &group->inputs.items[VALUE].at);
  attention_write(k, group);
  text_printf(&k->code, "#define MMA mma_%s\n#include \"mma_attention.cuh\"\n", format);

  k->launch.grid[0] = size_mul(size_mul(q[0], q[1]), size_ceil_div(q[2], size_of(n.queries)));
  k->launch.threads = 32 * b.warps;
  k->launch.shared_bytes = n.shared_bytes;
  const char *description = kernel_text(k, "%s %d queries by %d keys, %d warps, %d stages, %d per SM", format,
                                        n.queries, b.keys, b.warps, b.stages, n.occupancy);
  kernel_finish(k, block, group_label(backend, group, description));
}

const Tactic mma_attention_tactic = {.name = "mma_attention",
                                     .tier = TIER_PORTABLE,
                                     .claim = claim,
                                     .configure = configure,
                                     .emit = emit,
                                     .wants_composite = wants};
