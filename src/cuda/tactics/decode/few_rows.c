// The tactic for matrix products of at most 16 rows: see few_rows.cuh. It takes the normalisation before a product, the
// maps after it, and a second product of the same rows that those maps read, such as a gate.
#include "cuda/codegen/epilogue.h"
#include "cuda/tactics/decode/few_rows_parameters.cuh"
#include "cuda/tactics/decode/inlined.h"
#include "cuda/tactics/decode/weight_units.h"
#include "ir/composites/decoding.h"

enum { VECTOR = 8, MOST_NORM_NODES = 48, MOST_GATE_NODES = 16, MOST_CHOICES = 64 };
_Static_assert((int)FEW <= FEW_ROWS, "the kernel takes what the regime promises");

typedef struct Products {
  UnitWeights *weights[MOST_MATRICES];
  int count;
  Value *rows;                        // the first factor
  Value *statistics[MOST_STATISTICS]; // reductions that the group computes, in order
  int statistic_count;
} Products;

static int last_axis(const Value *value) { return value->shape.rank - 1; }
static Size row_count(const Value *value) { return shape_product(&value->shape, 0, last_axis(value)); }

// The experts that each token has; 1 for a matmul.
static int64_t choices_of(const Node *node) {
  const Size rows = product_rows(node);
  return size_is(rows, 0) ? 1 : size_upper_bound(size_div(row_count(node->outputs[0]), rows));
}

// ---- The normalisation ----

// True for a view that keeps each row whole, whichever rows it takes.
static bool takes_whole_rows(const Value *view) {
  const Value *source = view->node->inputs[0];
  const Strided *walk = &view->node->as.view;
  const Size depth = view->shape.dims[last_axis(view)];
  bool whole = source->shape.rank && size_same(depth, source->shape.dims[last_axis(source)]) &&
               size_is(walk->strides[last_axis(view)], 1) && size_divides(walk->offset, depth, NULL);
  for (int axis = 0; axis < last_axis(view); ++axis) whole &= size_divides(walk->strides[axis], depth, NULL);
  return whole;
}

// True for a view that repeats a row's one element along it.
static bool spreads_along_rows(const Value *view) {
  const Value *source = view->node->inputs[0];
  Shape narrow = view->shape;
  narrow.dims[last_axis(view)] = size_of(1);
  return size_is(view->node->as.view.strides[last_axis(view)], 0) && size_is(view->node->as.view.offset, 0) &&
         size_same(shape_count(&source->shape), shape_count(&narrow)) &&
         strided_is_dense(&view->node->as.view, &narrow);
}

static bool is_row_sum(const Value *value, const Shape *domain) {
  const Node *node = value->node;
  return node->op == OP_REDUCE && node->as.reduce.kind == REDUCE_SUM && value->type == DTYPE_F32 &&
         node->as.reduce.axes == 1u << (domain->rank - 1) && shape_same(&node->inputs[0]->shape, domain);
}

typedef struct Normalising {
  const Region *region;
  Products *products;
  const Shape *domain; // of the normalised value
  int budget;          // of nodes to look at
} Normalising;

// True if the value comes from a sum along its own row, by way of maps that no group has.
static bool needs_statistic(Normalising *norm, const Value *value, int depth) {
  enum { FARTHEST = 16 };
  const Node *node = value->node;
  if (depth > FARTHEST || --norm->budget < 0 || norm->region->owners[node->id]) return false;
  if (node->op == OP_VIEW)
    return value->shape.rank && spreads_along_rows(value) && needs_statistic(norm, node->inputs[0], depth + 1);
  for (int i = 0; node->op == OP_MAP && i < node->input_count; ++i)
    if (needs_statistic(norm, node->inputs[i], depth + 1)) return true;
  return is_row_sum(value, norm->domain);
}

// Takes what depends on a statistic, and the maps that only give a statistic its terms.
static void take_norm(Normalising *norm, Value *value, bool is_term) {
  Group *group = norm->region->group;
  Products *p = norm->products;
  norm->budget = 4 * MOST_NORM_NODES;
  const bool dependent = needs_statistic(norm, value, 0);
  if (dependent) value = beneath_views(value);
  Node *node = value->node;
  if (group->nodes.count >= MOST_NORM_NODES || !region_may_take(norm->region, value) ||
      !(dependent || (is_term && node->op == OP_MAP && value_sole_user(value))))
    return;
  if (node->op == OP_REDUCE) {
    if (p->statistic_count == MOST_STATISTICS) return;
    p->statistics[p->statistic_count++] = value;
  }
  group_add_node(norm->region->backend, group, node);
  for (int i = 0; i < node->input_count; ++i) take_norm(norm, node->inputs[i], node->op == OP_REDUCE);
}

// True if the group's nodes read the value at the row that they are computing, and at no other.
static bool is_read_in_its_row(const Value *value) {
  for_each_use (use, value) {
    if (use->node->op == OP_VIEW && !(use->node->outputs[0]->shape.rank && spreads_along_rows(use->node->outputs[0]) &&
                                      is_read_in_its_row(use->node->outputs[0])))
      return false;
  }
  return true;
}

static Value *beneath_row_views(Value *value) {
  while (value_is(value, OP_VIEW) && takes_whole_rows(value)) value = value->node->inputs[0];
  return value;
}

// The norm is taken whole or not at all: without its sums, every block would repeat work for no kernel saved.
static void claim_norm(const Region *region, Products *p) {
  Group *group = region->group, trial = *group;
  Value *normalised = beneath_row_views(p->rows);
  trial.nodes.items =
      arena_copy(region->backend->arena, group->nodes.items, (size_t)group->nodes.count * sizeof(Node *));
  trial.nodes.capacity = trial.nodes.count;
  const Region tried = {region->backend, &trial, region->owners};
  if (!value_is(normalised, OP_VIEW)) take_norm(&(Normalising){&tried, p, &normalised->shape, 0}, normalised, false);
  bool sound = p->statistic_count > 0;
  vec_each (node, &trial.nodes) {
    const Value *value = (*node)->outputs[0];
    if (!group_has_node(group, *node) && value != normalised) sound &= is_read_in_its_row(value);
  }
  if (!sound) {
    p->statistic_count = 0;
    return;
  }
  *group = trial;
  if (p->statistic_count > 1 && p->statistics[0]->node->position > p->statistics[1]->node->position) {
    Value *first = p->statistics[1];
    p->statistics[1] = p->statistics[0];
    p->statistics[0] = first;
  }
}

// ---- The gate ----

static bool same_operands(const Node *a, const Node *b) {
  return a->op == b->op && a->arithmetic == b->arithmetic && a->inputs[0] == b->inputs[0] &&
         (a->op != OP_ROUTED || a->inputs[ROUTED_EXPERTS] == b->inputs[ROUTED_EXPERTS]) &&
         shape_same(&a->outputs[0]->shape, &b->outputs[0]->shape);
}

// The other product of the same rows that the value comes from by maps alone, or NULL.
static Node *find_twin(const Region *region, const Value *value, int depth) {
  Node *node = value->node, *anchor = region->group->anchor, *found = NULL;
  if (region->owners[node->id] || node == anchor) return NULL;
  if (node->op == anchor->op) return same_operands(node, anchor) ? node : NULL;
  for (int i = 0; !found && depth && node->op == OP_MAP && i < node->input_count; ++i)
    found = find_twin(region, node->inputs[i], depth - 1);
  return found;
}

static void take_path(const Region *region, Value *value, const Node *twin) {
  if (find_twin(region, value, MOST_GATE_NODES / 2) != twin || !region_may_take(region, value)) return;
  Node *node = value->node;
  group_add_node(region->backend, region->group, node);
  for (int i = 0; node != twin && i < node->input_count; ++i) take_path(region, node->inputs[i], twin);
}

static void claim_gate(const Region *region, Products *p, Value *value) {
  Node *twin = find_twin(region, value, MOST_GATE_NODES / 2);
  UnitWeights *weights = twin && p->count < MOST_MATRICES ? unit_weights_of(region->backend, twin) : NULL;
  if (!weights || weights->levels != p->weights[0]->levels ||
      memcmp(&weights->format, &p->weights[0]->format, sizeof weights->format) != 0)
    return;
  take_path(region, value, twin);
  if (group_has_node(region->group, twin)) p->weights[p->count++] = weights;
}

// ---- Claiming ----

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!product_streams_weights(backend, anchor) || !backend_is_few(backend, product_rows(anchor))) return false;
  UnitWeights *weights = unit_weights_of(backend, anchor);
  if (!weights || weights->depth % VECTOR || choices_of(anchor) > MOST_CHOICES) return false;
  Products *p = group->detail = arena_new(backend->arena, Products, 1);
  *p = (Products){.weights = {weights}, .count = 1, .rows = anchor->inputs[0]};
  const Region region = {backend, group, owners};
  Epilogue epilogue;
  group_add_node(backend, group, anchor);
  epilogue_claim(backend, group, owners, anchor->outputs[0], last_axis(anchor->outputs[0]), &epilogue);
  const Operand *read = group->inputs.items, *end = read + group->inputs.count;
  memset(&group->inputs, 0, sizeof group->inputs);
  for (const Operand *input = read; input < end; ++input) claim_gate(&region, p, input->value);
  claim_norm(&region, p);
  vec_each (node, &group->nodes) {
    for (int i = 0; i < (*node)->input_count; ++i) {
      Value *input = (*node)->inputs[i];
      const bool is_weight = ((*node)->op == OP_MATMUL || (*node)->op == OP_ROUTED) && i == 1;
      if (!is_weight && !group_has_node(group, beneath_views(input)->node)) region_add_inputs(&region, input);
    }
  }
  return true;
}

// ---- The generated functions ----

static void row_coordinates(Emitter *e, const Value *value, const char *column, Index *at) {
  const Axes all = axes_in_order(last_axis(value)), rows = axes_select(&all, ~0u, &value->shape);
  memset(at, 0, MAX_RANK * sizeof *at);
  index_spread(e, inlined_coordinate(e, "row", row_count(value)), &value->shape, &rows, at);
  if (column) at[last_axis(value)] = inlined_lanes(e, column, value->shape.dims[last_axis(value)]);
}

// The coordinates in the normalised value, which the first factor may be some rows of.
static void normalised_coordinates(Emitter *e, const Products *p, Index *at) {
  row_coordinates(e, p->rows, "channel", at);
  for (const Value *view = p->rows; view != beneath_row_views(p->rows); view = view->node->inputs[0]) {
    Index outer[MAX_RANK];
    memcpy(outer, at, sizeof outer);
    index_through_view(e, outer, &view->shape, &view->node->as.view, &view->node->inputs[0]->shape, at);
  }
}

static void bind_statistics(Emitter *e, const Products *p, int count) {
  for (int i = 0; i < count; ++i)
    emit_bind(e, p->statistics[i], (Expression){emit_text(e, "statistics[%d]", i), false});
}

static void write_rows(Emitter *e, const Products *p, UnitFormat format) {
  Index at[MAX_RANK];
  inlined_open(e, "void term(const Arguments &args, int index, int row, int channel, const f32 *statistics, f32 *x)",
               VECTOR);
  for (int i = 0; i < p->statistic_count; ++i) {
    emit_open(e, "if (index == %d)", i);
    normalised_coordinates(e, p, at);
    bind_statistics(e, p, i);
    inlined_assign(e, "x", emit_element(e, p->statistics[i]->node->inputs[0], at, ALWAYS));
    emit_close(e);
  }
  emit_close(e);
  inlined_open(e, "void operand(const Arguments &args, int row, int channel, const f32 *statistics, f32 *x)", VECTOR);
  e->approximate = operand_bytes(format) == 2;
  normalised_coordinates(e, p, at);
  bind_statistics(e, p, p->statistic_count);
  inlined_assign(e, "x", emit_element(e, beneath_row_views(p->rows), at, ALWAYS));
  e->approximate = false;
  emit_close(e);
  emit_line(e, "DEVICE void check_operand(const Arguments &args, const f32 *x) { %s }",
            inlined_check(e, p->rows, unit_operand_type(format)));
}

static void write_finish(Emitter *e, const Group *group, int width) {
  const Products *p = group->detail;
  Index at[MAX_RANK];
  inlined_open(e, emit_text(e, "void finish(const Arguments &args, int row, int column, const f32 (*sums)[%d])", width),
               width);
  row_coordinates(e, group->anchor->outputs[0], "column", at);
  for (int i = 0; i < p->count; ++i)
    emit_bind(
        e, p->weights[i]->node->outputs[0],
        emit_value(e, "f32", width > 1, "sums[%d][%s] * float_of_bits(args.unscale%d)", i, width > 1 ? "l" : "0", i));
  inlined_store_outputs(e, group, 0, at);
  emit_close(e);
}

static void write_expert(Emitter *e, const Group *group) {
  const Products *p = group->detail;
  Index at[MAX_RANK];
  inlined_open(e, "int expert_of(const Arguments &args, int row)", 1);
  if (group->anchor->op == OP_ROUTED) {
    row_coordinates(e, group->anchor->outputs[0], NULL, at);
    emit_line(e, "return min((u32)%s, %du);", emit_element(e, group->anchor->inputs[ROUTED_EXPERTS], at, ALWAYS).text,
              (int)p->weights[0]->experts - 1);
  } else {
    emit_line(e, "return 0;");
  }
  emit_close(e);
}

// Biases and the like are read once a token, and would come from memory just when the kernel waits for them.
static void write_prefetches(Emitter *e, const Group *group) {
  enum { LARGEST = 64 << 10, LINE = 128 };
  inlined_open(e, "void prefetch_constants(const Arguments &args)", 1);
  vec_each (input, &group->inputs) {
    const Buffer *buffer = &e->context->backend->plan->buffers.items[input->at.buffer];
    if (buffer->kind != BUFFER_WEIGHT || buffer->bytes.constant > LARGEST) continue;
    emit_line(e, "for (u32 i = threadIdx.x * %d; !blockIdx.x && i < %d; i += blockDim.x * %d) prefetch_to_l2(%s + i);",
              LINE, (int)buffer->bytes.constant, LINE,
              kernel_address(e->k, NULL, DTYPE_U8, (Address){.buffer = input->at.buffer}, ACCESS_READ));
  }
  emit_close(e);
}

// ---- Launching ----

// Returns the blocks that share the columns. Each takes as many as the others, in as few passes as its registers allow.
static int64_t share_columns(const Backend *backend, const Group *group, FewRows *p) {
  enum { MOST_SUM_TILES = 8 };
  const int64_t at_once = max_i64(choices_of(group->anchor), 1);
  const int64_t blocks = max_i64(backend->target.processors / at_once, 1), tiles = ceil_div(p->columns, UNIT_COLUMNS);
  const int64_t passes = ceil_div(tiles, blocks * (MOST_SUM_TILES / p->row_tiles / p->matrices));
  p->tiles = (int)ceil_div(tiles, blocks * passes);
  return ceil_div(ceil_div(tiles, p->tiles), passes);
}

// With programmatic dependent launch, a block leaves half of the shared memory to the next kernel's.
static void size_rings(const Backend *backend, FewRows *p, int64_t blocks) {
  enum { MOST_STAGES = 12, FEWEST_STAGES = 2 };
  const Target *target = &backend->target;
  const int64_t units = ceil_div(p->depth, unit_depth(p->format));
  const int unit_row_bytes = unit_depth(p->format) * operand_bytes(p->format);
  p->stage_units = 1;
  while (p->format.code != CODE_NONE && 2 * p->stage_units * unit_row_bytes * 8 * p->row_tiles <= PANEL_BYTES &&
         p->stage_units * unit_bytes(p->format) < UNIT_COLUMNS * UNIT_ROW_BYTES && p->stage_units * p->warps < units)
    p->stage_units *= 2;
  const int64_t passes = ceil_div(ceil_div(p->columns, (int64_t)UNIT_COLUMNS * p->tiles), blocks);
  const int64_t all_stages = passes * p->matrices * p->tiles * ceil_div(units, (int64_t)p->stage_units * p->warps);
  p->occupancy = target->dependent_launch ? 2 : 1;
  p->stages = target->async_copies ? (int)min_i64(all_stages, MOST_STAGES) : 1;
  while (p->stages > FEWEST_STAGES && target_blocks_that_fit(target, few_rows_shared(*p).bytes) < p->occupancy)
    --p->stages;
}

static void emit_kernel(Backend *backend, Block *block, const Group *group, int row_tiles) {
  enum { WARPS = 8, WIDEST = 4 };
  const Products *products = group->detail;
  const UnitWeights *first = products->weights[0];
  FewRows p = {.format = first->format,
               .depth = (int)first->depth,
               .columns = (int)first->columns,
               .matrices = products->count,
               .routed = group->anchor->op == OP_ROUTED,
               .statistics = products->statistic_count,
               .width = first->columns % WIDEST ? 1 : WIDEST,
               .warps = WARPS,
               .row_tiles = row_tiles};
  const int64_t blocks = share_columns(backend, group, &p);
  size_rings(backend, &p, blocks);

  Emitter *e = inlined_begin(backend, group, "few_rows", 32 * p.warps);
  KernelWriter *k = e->k;
  const Size rows = row_count(group->anchor->outputs[0]);
  kernel_parameters(k, "few_rows_parameters.cuh", FewRows, "P", &p);
  kernel_size(k, "rows", rows);
  for (int i = 0; i < MOST_MATRICES; ++i) unit_weights_write(k, products->weights[i % products->count], i);
  write_rows(e, products, p.format);
  write_finish(e, group, p.width);
  write_expert(e, group);
  write_prefetches(e, group);
  inlined_end(e);
  text_printf(&k->code, "#include \"few_rows.cuh\"\n");
  k->launch.grid[0] = size_of(blocks);
  k->launch.grid[1] = p.routed ? rows : size_min(rows, size_of(1));
  k->launch.shared_bytes = few_rows_shared(p).bytes;
  Label *label =
      group_label(backend, group,
                  kernel_text(k, "%s, up to %d rows by %d columns%s%s, %d stages", unit_weights_describe(k, first),
                              p.routed ? 1 : 8 * row_tiles, p.tiles * UNIT_COLUMNS, p.matrices > 1 ? ", gated" : "",
                              p.statistics ? ", normalising" : "", p.stages));
  const int64_t matrix_bytes =
      ceil_div(p.columns, UNIT_COLUMNS) * ceil_div(p.depth, unit_depth(p.format)) * unit_bytes(p.format);
  label->bytes = size_add(label->bytes, size_times(p.routed ? rows : size_of(1), p.matrices * matrix_bytes));
  kernel_finish(k, block, label);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  (void)configuration;
  const Products *p = group->detail;
  unit_weights_pack(backend, p->weights, p->count);
  const Size one_tile =
      group->anchor->op == OP_ROUTED ? size_of(1) : size_less(row_count(group->anchor->outputs[0]), size_of(9));
  Step *branch = plan_add_step(backend->plan, block, STEP_IF);
  branch->size = one_tile;
  for (int i = 0; i < 2; ++i)
    if (!size_is(one_tile, i)) emit_kernel(backend, &branch->bodies[i], group, 1 + i);
}

const Tactic few_rows_tactic = {
    .name = "few_rows", .tier = TIER_PORTABLE, .claim = claim, .emit = emit, .emits_last = true};
