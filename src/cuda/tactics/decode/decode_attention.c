// The tactic for attention with few queries: see decode_attention.cuh. It takes the nodes that put new rows in the
// cache, and the expressions of the queries, of those rows and of the mask, such as rotary embeddings.
#include <math.h>

#include "cuda/codegen/wgmma.h"
#include "cuda/generic/fusion.h"
#include "cuda/regimes.h"
#include "cuda/tactics/decode/append.h"
#include "cuda/tactics/decode/decode_attention_parameters.cuh"
#include "cuda/tactics/decode/inlined.h"
#include "ir/composites/attention.h"
#include "ir/composites/decoding.h"

enum { KEYS, VALUES, VECTOR = 8, WARPS = 8, WIDEST_HEAD_BYTES = 512, LONGEST = 1 << 24, MOST_GRID = 65535 };
_Static_assert((int)FEW <= MOST_NEW_KEYS, "the kernel takes what the regime promises");

// The group's first two inputs are the keys and the values that are in memory. If it appends, its first two outputs are
// their next values.
typedef struct Decoding {
  AttentionOperands operands;
  Node *joins[2]; // that put new rows after the cached ones, or NULL
  Value *lengths; // an input that can be read without computing anything, or NULL
} Decoding;

// ---- Claiming ----

static bool is_head_size(Size size, DType type) {
  return size_is_constant(size) && size.constant > 0 && size.constant % VECTOR == 0 &&
         size.constant * dtype_bytes(type) <= WIDEST_HEAD_BYTES;
}

static bool wants(Backend *backend, Node *node) {
  if (node->op != OP_ATTENTION || node->outputs[0]->type != DTYPE_F32) return false;
  const AttentionOperands o = attention_operands(node, node->inputs);
  const AttentionAttributes *as = &node->as.attention;
  const Size *q = o.q->shape.dims, *v = o.v->shape.dims;
  const DType type = operand_format(node->arithmetic).storage;
  if (!type || !target_multiplies(&backend->target, type) || !backend->decodes || !backend_is_few(backend, q[2]))
    return false;
  return is_head_size(q[3], type) && is_head_size(v[3], type) && size_is_constant(q[1]) && size_is_constant(v[1]) &&
         q[1].constant > 0 && q[1].constant <= MOST_GRID / MOST_NEW_KEYS && size_may_be_at_most(v[2], LONGEST) &&
         isfinite(as->scale) && size_may_be_at_most(q[0], MOST_GRID);
}

static bool joins_rows(const Backend *backend, const Node *node, const Node *attention) {
  const bool joins = node->op == OP_APPEND ? node->as.append.axis == 2
                                           : node->op == OP_CONCAT && node->input_count == 2 && node->as.axis == 2;
  if (!joins || !backend_is_few(backend, node->inputs[1]->shape.dims[2])) return false;
  // The group runs at the attention's place, so other readers must come later.
  for_each_use (use, node->outputs[0]) {
    if (use->node->position < attention->position) return false;
  }
  return true;
}

static bool join_alike(const Node *a, const Node *b) {
  return a != b && a->op == b->op && size_same(a->inputs[1]->shape.dims[2], b->inputs[1]->shape.dims[2]) &&
         size_same(a->inputs[0]->shape.dims[2], b->inputs[0]->shape.dims[2]) &&
         (a->op == OP_CONCAT ||
          (a->inputs[APPEND_STARTS] == b->inputs[APPEND_STARTS] && a->as.append.clears == b->as.append.clears));
}

// A cache of half floats is read as it is, and not widened first.
static Value *stored_cache(const Region *region, Value *cache) {
  const Node *node = cache->node;
  if (!node_is_map(node, SCALAR_CAST) || !region_may_take(region, cache) ||
      (node->inputs[0]->type != DTYPE_F16 && node->inputs[0]->type != DTYPE_BF16))
    return cache;
  group_add_node(region->backend, region->group, cache->node);
  return node->inputs[0];
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants(backend, anchor)) return false;
  const Region region = {backend, group, owners};
  const Demand rows = {.vector_rows = true, .inner_axis = 3, .may_repeat = true};
  Decoding *d = group->detail = arena_new(backend->arena, Decoding, 1);
  const AttentionOperands o = d->operands = attention_operands(anchor, anchor->inputs);
  Value *const whole[] = {o.k, o.v};
  const bool appends = !owners[o.k->node->id] && !owners[o.v->node->id] && joins_rows(backend, o.k->node, anchor) &&
                       joins_rows(backend, o.v->node, anchor) && join_alike(o.k->node, o.v->node) &&
                       size_lower_bound(o.q->shape.dims[2]) > 0;
  group_add_node(backend, group, anchor);
  group_checks_at_most(backend, group, o.q->shape.dims[0], MOST_GRID);
  group_checks_at_most(backend, group, o.k->shape.dims[2], LONGEST);
  for (int i = KEYS; appends && i <= VALUES; ++i) {
    group_add_node(backend, group, d->joins[i] = whole[i]->node);
    vec_push(backend->arena, &group->outputs, (Operand){.value = whole[i], .demand = {0, true, 3, 0, false}});
  }
  for (int i = KEYS; i <= VALUES; ++i) {
    Value *cache = stored_cache(&region, appends ? d->joins[i]->inputs[0] : whole[i]);
    vec_push(backend->arena, &group->inputs, (Operand){.value = cache, .demand = rows});
  }
  if (o.lengths) vec_push(backend->arena, &group->inputs, (Operand){.value = d->lengths = o.lengths});
  Value *const starts = appends && d->joins[KEYS]->op == OP_APPEND ? d->joins[KEYS]->inputs[APPEND_STARTS] : NULL;
  Value *const computed[] = {o.q,
                             appends ? d->joins[KEYS]->inputs[1] : NULL,
                             appends ? d->joins[VALUES]->inputs[1] : NULL,
                             starts,
                             o.mask,
                             o.kept,
                             o.sinks};
  region_take_operands(&region, computed, COUNT_OF(computed));
  // What reads the result usually wants the heads of a query side by side, and gets that layout.
  vec_push(backend->arena, &group->outputs, (Operand){.value = anchor->outputs[0], .demand = {0, true, 3, 0, false}});
  return true;
}

// ---- The generated functions ----

static void head_coordinates(Emitter *e, const Value *value, Index *at) {
  static const char *const names[] = {"batch", "head", "row"};
  for (int axis = 0; axis < COUNT_OF(names); ++axis)
    at[axis] = inlined_coordinate(e, names[axis], value->shape.dims[axis]);
  at[3] = inlined_lanes(e, "channel", value->shape.dims[3]);
}

#define AT_HEAD "(const Arguments &args, int batch, int head, int row, int channel, "

static void write_rows(Emitter *e, const char *name, Value *rows) {
  Index at[MAX_RANK];
  inlined_open(e, emit_text(e, "void %s" AT_HEAD "f32 *x)", name), VECTOR);
  if (rows) {
    head_coordinates(e, rows, at);
    inlined_assign(e, "x", emit_element(e, rows, at, ALWAYS));
  }
  emit_close(e);
}

static void write_cache(Emitter *e, const Group *group, int which, DType operand_type) {
  static const char *const names[] = {"Keys", "Values"};
  const Decoding *d = group->detail;
  const Operand *cache = &group->inputs.items[which], *next = d->joins[which] ? &group->outputs.items[which] : NULL;
  const Size *strides = cache->at.walk.strides;
  Value *whole = which == KEYS ? d->operands.k : d->operands.v;
  emit_open(e, "struct %s", names[which]);
  emit_line(e, "typedef %s Stored;", device_type(cache->at.type));
  emit_line(e, "static constexpr int CHANNELS = %d;", (int)whole->shape.dims[3].constant);
  emit_line(e, "static constexpr bool IS_OPERAND = %d;", cache->at.type == operand_type);
  emit_line(e, "DEVICE f32 decode(Stored x) { return %s; }", kernel_cast(e->k, cache->at.type, DTYPE_F32, "x"));
  emit_line(e, "DEVICE void check(const Arguments &args, const f32 *x) { %s }", inlined_check(e, whole, operand_type));
  const char *pointer = kernel_pointer(e->k, NULL, &cache->at, ACCESS_READ), *steps[3];
  for (int axis = 0; axis < COUNT_OF(steps); ++axis) steps[axis] = kernel_size(e->k, NULL, strides[axis]);
  emit_line(e, "DEVICE const Stored *row(const Arguments &args, i64 batch, i64 head, i64 key) {");
  emit_line(e, "  return %s + batch * %s + head * %s + key * %s;", pointer, steps[0], steps[1], steps[2]);
  emit_line(e, "}");
  write_rows(e, "compute", next ? d->joins[which]->inputs[1] : NULL);
  inlined_open(e, "void store" AT_HEAD "const f32 *x)", VECTOR);
  if (next) {
    Index at[MAX_RANK];
    head_coordinates(e, whole, at);
    emit_store(e, whole, &next->at, at, (Expression){"x[l]", true}, ALWAYS);
  }
  emit_close(e);
  emit_close_function(e);
}

static void write_scalars(Emitter *e, const Group *group) {
  const Decoding *d = group->detail;
  const AttentionOperands *o = &d->operands;
  const Size *dims = o->q->shape.dims;
  Index at[MAX_RANK];
  inlined_open(e, "void mask" AT_HEAD "f32 &added, bool &kept)", 1);
  if (o->mask) {
    head_coordinates(e, o->mask, at);
    emit_line(e, "added = %s;", emit_element(e, o->mask, at, ALWAYS).text);
    emit_line(e, "kept = %s;", o->kept ? emit_element(e, o->kept, at, ALWAYS).text : "true");
  }
  emit_close(e);

  inlined_open(e, "f32 sink(const Arguments &args, int head)", 1);
  at[0] = inlined_coordinate(e, "head", dims[1]);
  emit_line(e, "return %s;", o->sinks ? emit_element(e, o->sinks, at, ALWAYS).text : "0");
  emit_close(e);

  inlined_open(e, "i64 start_of(const Arguments &args, int batch)", 1);
  at[0] = inlined_coordinate(e, "batch", dims[0]);
  if (d->joins[KEYS] && d->joins[KEYS]->op == OP_APPEND)
    emit_line(e, "return %s;", emit_element(e, d->joins[KEYS]->inputs[APPEND_STARTS], at, ALWAYS).text);
  else
    emit_line(e, "return args.cached_keys;");
  emit_close(e);

  // This is also read before the kernel has waited for its predecessors, so it must not stay in L1.
  const Placement *lengths = d->lengths ? &group->inputs.items[VALUES + 1].at : NULL;
  emit_line(e, "DEVICE int key_count(const Arguments &args, int batch) { return %s; }",
            lengths
                ? emit_text(e, "__ldcg(%s + (i64)batch * %s)", kernel_pointer(e->k, "lengths", lengths, ACCESS_READ),
                            kernel_size(e->k, "length_stride", lengths->walk.strides[0]))
                : "args.keys");
}

static void write_functions(Emitter *e, const Group *group, DType operand_type) {
  const Decoding *d = group->detail;
  const AttentionAttributes *as = &group->anchor->as.attention;
  Index at[MAX_RANK];
  write_rows(e, "query", d->operands.q);
  emit_line(e, "DEVICE void check_query(const Arguments &args, const f32 *x) { %s }",
            inlined_check(e, d->operands.q, operand_type));
  for (int which = KEYS; which <= VALUES; ++which) write_cache(e, group, which, operand_type);
  write_scalars(e, group);
  inlined_open(e, "void finish" AT_HEAD "const f32 *x)", 4);
  head_coordinates(e, group->anchor->outputs[0], at);
  emit_bind(e, group->anchor->outputs[0], (Expression){"x[l]", true});
  inlined_store_outputs(e, group, group->outputs.count - 1, at);
  emit_close(e);
  emit_line(e, "#define SCALE %s", kernel_literal(e->k, DTYPE_F32, &as->scale));
  emit_line(e, "#define SOFT_CAP %s", kernel_literal(e->k, DTYPE_F32, as->soft_cap != 0 ? &as->soft_cap : &(float){1}));
  inlined_end(e);
}

// ---- Launching ----

static DecodeAttention choose_parameters(const Backend *backend, const Group *group, DType type) {
  enum { NARROW_HEAD_BYTES = 256 }; // such a head leaves half of the registers to the next kernel
  const Decoding *d = group->detail;
  const AttentionOperands *o = &d->operands;
  const AttentionAttributes *as = &group->anchor->as.attention;
  DecodeAttention p = {.operand = type == DTYPE_F16    ? OPERAND_F16
                                  : type == DTYPE_BF16 ? OPERAND_BF16
                                                       : OPERAND_TF32,
                       .depth = (int)o->q->shape.dims[3].constant,
                       .width = (int)o->v->shape.dims[3].constant,
                       .group = (int)(o->q->shape.dims[1].constant / o->v->shape.dims[1].constant),
                       .warps = WARPS,
                       .causal = as->causal,
                       .windowed = as->windowed,
                       .capped = as->soft_cap != 0,
                       .masked = o->mask != NULL,
                       .sinks = o->sinks != NULL,
                       .zero_masked_rows = as->zero_masked_rows,
                       .appends = d->joins[KEYS] != NULL};
  p.clears = p.appends && d->joins[KEYS]->op == OP_APPEND && d->joins[KEYS]->as.append.clears;
  for (int i = KEYS; p.appends && i <= VALUES; ++i)
    p.copies |= p.clears || !append_is_in_place(&group->inputs.items[i], &group->outputs.items[i]);
  const int64_t head_bytes = max_i64(p.depth, p.width) * dtype_bytes(type);
  if (head_bytes > NARROW_HEAD_BYTES / 2) p.warps /= 2;
  p.occupancy = 2;
  while (decode_attention_shared(p).bytes > backend->target.block_shared_bytes) p.warps /= 2;
  return p;
}

// Beyond these bounds, an offset hides every key or none.
static Size clamped_offset(Size offset) {
  return size_max(size_min(offset, size_of(2 * LONGEST)), size_of(-2 * LONGEST));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  enum { COPIED_KEYS = 128 }; // by one block
  (void)configuration;
  const Decoding *d = group->detail;
  const AttentionAttributes *as = &group->anchor->as.attention;
  const Size *q = d->operands.q->shape.dims, *v = d->operands.v->shape.dims, one = size_of(1);
  const DType type = operand_format(group->anchor->arithmetic).storage;
  const DecodeAttention p = choose_parameters(backend, group, type);

  // The keys are split until each multiprocessor has eight warps, or each warp one tile of keys.
  const int64_t blocks = (int64_t)backend->target.processors * WARPS / p.warps;
  const Size head_tiles = size_mul(v[1], size_ceil_div(size_times(q[2], p.group), size_of(TILE_QUERIES)));
  const Size tiles = size_max(size_mul(q[0], head_tiles), one);
  Size splits = size_min(size_div(size_of(blocks), tiles), size_ceil_div(v[2], size_of((int64_t)TILE_KEYS * p.warps)));
  splits = size_max(size_min(splits, size_of(MOST_SPLITS)), one);
  const int partials = scratch_buffer(backend, block, size_of(blocks * TILE_QUERIES * partial_floats(p) * 4));
  const int arrivals = plan_add_buffer(backend->plan, BUFFER_COUNTERS, 0, size_of(blocks * 4));

  Emitter *e = inlined_begin(backend, group, "decode_attention", 32 * p.warps);
  KernelWriter *k = e->k;
  kernel_parameters(k, "decode_attention_parameters.cuh", DecodeAttention, "P", &p);
  kernel_address(k, "partials", DTYPE_F32, (Address){.buffer = partials}, ACCESS_BOTH);
  kernel_address(k, "arrivals", DTYPE_U32, (Address){.buffer = arrivals}, ACCESS_BOTH);
  kernel_int(k, "splits", splits);
  kernel_int(k, "queries", q[2]);
  kernel_int(k, "keys", v[2]);
  kernel_int(k, "cached_keys", group->inputs.items[KEYS].value->shape.dims[2]);
  kernel_int(k, "new_keys", p.appends ? d->joins[KEYS]->inputs[1]->shape.dims[2] : size_of(0));
  kernel_int(k, "causal_offset", clamped_offset(as->causal_offset));
  kernel_int(k, "window_offset", clamped_offset(as->window_offset));
  write_functions(e, group, type);
  text_printf(&k->code, "#include \"decode_attention.cuh\"\n");
  const Size copiers =
      size_max(size_min(size_ceil_div(v[2], size_of(COPIED_KEYS)), size_div(size_of(blocks), tiles)), one);
  k->launch.grid[0] = p.copies ? size_add(splits, copiers) : splits;
  k->launch.grid[1] = head_tiles;
  k->launch.grid[2] = q[0];
  k->launch.shared_bytes = decode_attention_shared(p).bytes;
  const char *cache = !p.appends ? "" : p.copies ? ", copying the cache" : ", appending in place";
  kernel_finish(
      k, block,
      group_label(backend, group,
                  kernel_text(k, "%s, %d warps%s", operand_format(group->anchor->arithmetic).name, p.warps, cache)));
}

const Tactic decode_attention_tactic = {
    .name = "decode_attention", .tier = TIER_PORTABLE, .claim = claim, .emit = emit, .wants_composite = wants};
