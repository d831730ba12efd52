#include "cuda/tactics/attention/attention.h"

#include <math.h>

#include "cuda/tactics/attention/mask.h"

enum { LONGEST = 1 << 28, WIDEST_HEAD = 1 << 20, COUNTS = 4 };

_Static_assert((int)SUMMARY_QUERIES == BLOCK_QUERIES && (int)SUMMARY_KEYS == BLOCK_KEYS &&
                   (int)SUMMARY_HIDDEN == BLOCK_HIDDEN && (int)SUMMARY_CLEAR == BLOCK_CLEAR,
               "the kernels read the table of blocks that the graph computes");

// ---- Claiming ----

static bool is_head_size(Size size) {
  return size_is_constant(size) && size.constant > 0 && size.constant <= WIDEST_HEAD;
}

// The counts that the kernels hold in 32 bits, with room to add them.
static void list_counts(const Node *node, Size counts[COUNTS]) {
  const AttentionAttributes *as = &node->as.attention;
  counts[0] = node->inputs[ATTENTION_QUERIES]->shape.dims[2];
  counts[1] = node->inputs[ATTENTION_KEYS]->shape.dims[2];
  counts[2] = size_max(as->causal_offset, size_times(as->causal_offset, -1));
  counts[3] = size_max(as->window_offset, size_times(as->window_offset, -1));
}

bool attention_fits(const Node *node) {
  if (node->op != OP_ATTENTION || node->outputs[0]->type != DTYPE_F32) return false;
  const Size *q = node->inputs[ATTENTION_QUERIES]->shape.dims, *v = node->inputs[ATTENTION_VALUES]->shape.dims;
  const AttentionAttributes *as = &node->as.attention;
  Size counts[COUNTS];
  list_counts(node, counts);
  for (int i = 0; i < COUNTS; ++i)
    if (!size_may_be_at_most(counts[i], LONGEST)) return false;
  return is_head_size(q[3]) && is_head_size(v[3]) && size_lower_bound(v[1]) > 0 && as->scale > 0 &&
         isfinite(as->scale) && as->soft_cap >= 0 && isfinite(as->soft_cap) && epilogue_fits(node->outputs[0], 3);
}

static int add_input(Backend *backend, Group *group, Operand operand) {
  if (!operand.value) return 0;
  vec_push(backend->arena, &group->inputs, operand);
  return group->inputs.count - 1;
}

void attention_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group, DType storage) {
  const AttentionOperands o = attention_operands(anchor, anchor->inputs);
  Attention *attention = group->detail = arena_new(backend->arena, Attention, 1);
  group_add_node(backend, group, anchor);
  Size counts[COUNTS];
  list_counts(anchor, counts);
  for (int i = 0; i < COUNTS; ++i) group_checks_at_most(backend, group, counts[i], LONGEST);
  const Demand rows = {.type = storage, .vector_rows = true, .inner_axis = 3};
  for (int i = 0; i < ATTENTION_MASK; ++i)
    add_input(backend, group, (Operand){.value = anchor->inputs[i], .demand = rows});
  attention->lengths = add_input(backend, group, (Operand){.value = o.lengths, .steers = true, .in_trials = LONGEST});
  attention->sinks = add_input(backend, group, (Operand){.value = o.sinks});
  attention->blocks = add_input(backend, group, (Operand){.value = o.blocks, .steers = true});
  attention->first_leaf = group->inputs.count;
  if (o.mask) mask_claim(backend, group, owners);
  // Nearly all the blocks of padding are clear or hidden, whereas a seeded mask has no such block.
  if (o.blocks && mask_is_padding(group)) group->inputs.items[attention->blocks].in_timings = BLOCK_CLEAR;
  attention->end_leaf = group->inputs.count;
  epilogue_claim(backend, group, owners, anchor->outputs[0], 3, &attention->epilogue);
  // What reads the result usually wants the heads of a query side by side.
  vec_each (output, &group->outputs) output->demand.merged_axes = 0;
}

// ---- Tiling ----

int64_t attention_most_keys(const Group *group) {
  return size_upper_bound(group->anchor->inputs[ATTENTION_KEYS]->shape.dims[2]);
}

AttentionParameters attention_parameters(const Group *group, int keys, int slices) {
  const Node *node = group->anchor;
  const AttentionOperands o = attention_operands(node, node->inputs);
  const AttentionAttributes *as = &node->as.attention;
  const int width = (int)o.v->shape.dims[3].constant;
  return (AttentionParameters){.depth = (int)o.q->shape.dims[3].constant,
                               .width = width,
                               .causal = as->causal,
                               .windowed = as->windowed,
                               .has_lengths = o.lengths != NULL,
                               .has_sinks = o.sinks != NULL,
                               .capped = as->soft_cap != 0,
                               .masked = o.mask != NULL,
                               .replaces = o.kept != NULL,
                               .summarised = o.blocks != NULL,
                               .zero_masked_rows = as->zero_masked_rows,
                               .half_precision = node->arithmetic >= ARITHMETIC_F16,
                               .keys = keys,
                               .key_alignment = o.lengths      ? 1
                                                : as->windowed ? BLOCK_KEYS
                                                               : keys,
                               .columns = (int)round_up(ceil_div(width, slices), 8)};
}

Size attention_tiles(const Group *group, const AttentionParameters *a, int queries) {
  const Shape *shape = &group->anchor->outputs[0]->shape;
  return size_times(size_mul(shape_product(shape, 0, 2), size_ceil_div(shape->dims[2], size_of(queries))),
                    ceil_div(a->width, a->columns));
}

AttentionExtents attention_extents(Backend *backend, const Group *group, Bindings *shapes) {
  const Node *node = group->anchor;
  const Shape *q = &node->inputs[ATTENTION_QUERIES]->shape;
  return (AttentionExtents){backend_extent(backend, shape_product(q, 0, 2), shapes),
                            backend_extent(backend, q->dims[2], shapes),
                            backend_extent(backend, node->inputs[ATTENTION_KEYS]->shape.dims[2], shapes),
                            backend_extent(backend, node->as.attention.causal_offset, shapes),
                            backend_extent(backend, node->as.attention.window_offset, shapes)};
}

double attention_steps(const AttentionExtents *extents, const AttentionParameters *a, int queries) {
  enum { SAMPLES = 16 };
  const int64_t tiles = max_i64(ceil_div(extents->queries, queries), 1), samples = min_i64(tiles, SAMPLES);
  int64_t steps = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t query = (2 * i + 1) * tiles / (2 * samples) * queries;
    const int64_t first = a->windowed ? max_i64(query + extents->window_offset, 0) / BLOCK_KEYS * BLOCK_KEYS : 0;
    const int64_t end = a->causal ? min_i64(query + queries + extents->causal_offset, extents->keys) : extents->keys;
    steps += ceil_div(max_i64(end - first, 1), a->keys);
  }
  return (double)steps / (double)samples;
}

// ---- Writing ----

void attention_count(KernelWriter *k, const char *name, Size size) {
  (size_is_constant(size) ? kernel_size : kernel_int)(k, name, size);
}

// Defines `result name(const Arguments &args, int i0, ...)`, an element of an optional input; or 0 without the input.
static void write_getter(KernelWriter *k, DType result, const char *name, int rank, const Group *group, int input) {
  const Placement *at = &group->inputs.items[input].at;
  const char *coordinates = "", *offset = "0", *element = "0";
  for (int axis = 0; axis < rank; ++axis) {
    coordinates = kernel_text(k, "%s, int i%d", coordinates, axis);
    if (input)
      offset = kernel_text(k, "%s + (i64)i%d * %s", offset, axis, kernel_size(k, NULL, at->walk.strides[axis]));
  }
  if (input)
    element =
        kernel_cast(k, at->type, result, kernel_text(k, "%s[%s]", kernel_pointer(k, NULL, at, ACCESS_READ), offset));
  text_printf(&k->code, "DEVICE %s %s(const Arguments &args%s) { return %s; }\n", device_type(result), name,
              coordinates, element);
}

void attention_write(KernelWriter *k, const Group *group, const AttentionParameters *a) {
  attention_write_in(k, "", group, a);
}

void attention_write_in(KernelWriter *k, const char *space, const Group *group, const AttentionParameters *a) {
  const Attention *attention = group->detail;
  const Node *node = group->anchor;
  const AttentionAttributes *as = &node->as.attention;
  const Size *q = node->inputs[ATTENTION_QUERIES]->shape.dims, *keys = node->inputs[ATTENTION_KEYS]->shape.dims;
  kernel_parameters(k, "attention_parameters.cuh", AttentionParameters, "A", (AttentionParameters *)a);
  attention_count(k, "heads", q[1]);
  attention_count(k, "heads_per_key", size_div(q[1], keys[1]));
  attention_count(k, "queries", q[2]);
  attention_count(k, "keys", keys[2]);
  attention_count(k, "causal_offset", as->causal_offset);
  attention_count(k, "window_offset", as->window_offset);
  epilogue_write_in(k, space, group, &attention->epilogue, 8);
  mask_write(k, group, a);
  write_getter(k, DTYPE_I32, "key_count", 1, group, attention->lengths);
  write_getter(k, DTYPE_F32, "sink_of", 1, group, attention->sinks);
  write_getter(k, DTYPE_U8, "block_facts", 4, group, attention->blocks);
  text_printf(&k->code, "#define SCALE %s\n#define SOFT_CAP %s\n#define pack_operand pack_%s\n",
              kernel_literal(k, DTYPE_F32, &as->scale), kernel_literal(k, DTYPE_F32, &as->soft_cap),
              node->arithmetic == ARITHMETIC_BF16 ? "bf16" : "f16");
}
