// Writes and launches the kernels of the few_rows tactic: see few_rows.cuh.
#include "cuda/generic/fusion.h"
#include "cuda/tactics/decode/few_rows.h"
#include "ir/composites/decoding.h"

enum { CHUNK_BYTES = 16 };

// ---- The generated functions ----

static void row_coordinates(Emitter *e, const Value *value, const char *column, Index *at) {
  const Axes all = axes_in_order(last_axis(value)), rows = axes_select(&all, ~0u, &value->shape);
  memset(at, 0, MAX_RANK * sizeof *at);
  index_spread(e, inlined_coordinate(e, "row", row_count(value)), &value->shape, &rows, at);
  if (column) at[last_axis(value)] = inlined_lanes(e, column, value->shape.dims[last_axis(value)]);
}

// The coordinates of a row and a channel in a value that the rows are a view of.
static void coordinates_beneath(Emitter *e, const Value *rows, const Value *source, Index *at) {
  row_coordinates(e, rows, "channel", at);
  for (const Value *view = rows; view != source; view = view->node->inputs[0]) {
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
               ROW_VECTOR);
  for (int i = 0; i < p->statistic_count; ++i) {
    emit_open(e, "if (index == %d)", i);
    coordinates_beneath(e, p->rows, beneath_row_views(p->rows), at);
    bind_statistics(e, p, i);
    inlined_assign(e, "x", emit_element(e, p->statistics[i]->node->inputs[0], at, ALWAYS));
    emit_close(e);
  }
  emit_close(e);
  inlined_open(e, "void operand(const Arguments &args, int row, int channel, const f32 *statistics, f32 *x)",
               ROW_VECTOR);
  e->approximate = operand_bytes(format) == 2;
  coordinates_beneath(e, p->rows, beneath_row_views(p->rows), at);
  bind_statistics(e, p, p->statistic_count);
  inlined_assign(e, "x", emit_element(e, beneath_row_views(p->rows), at, ALWAYS));
  e->approximate = false;
  emit_close(e);
  emit_line(e, "DEVICE void check_operand(const Arguments &args, const f32 *x) { %s }",
            inlined_check(e, p->rows, unit_operand_type(format)));
}

#define STORED_CHUNK "const void *stored_chunk(const Arguments &args, int row, int channel)"

// Returns false, with the function unfinished, unless the rows lie in whole chunks of the type that is multiplied.
static bool write_stored_rows(Emitter *e, const Products *p) {
  const UnitFormat format = p->weights[0]->format;
  const Value *source = beneath_views(p->rows);
  const Placement *place = table_get_pointer(&e->context->placements, source);
  if (format.operand == OPERAND_TF32 || !place || place->type != unit_operand_type(format)) return false;
  Index at[MAX_RANK], first;
  inlined_open(e, STORED_CHUNK, CHUNK_BYTES / operand_bytes(format));
  coordinates_beneath(e, p->rows, source, at);
  if (!size_divides(place->walk.offset, size_of(e->lanes), NULL) ||
      !index_is_vector(e, index_dot(e, at, place->walk.strides, &source->shape), e->lanes, &first))
    return false;
  emitter_reach(e, e->context->backend->plan->buffers.items[place->buffer].bytes);
  emit_line(e, "return %s + (Offset)(%s);", kernel_pointer(e->k, NULL, place, ACCESS_READ), index_text(e, first).text);
  emit_close(e);
  return true;
}

static bool rows_are_stored(Backend *backend, const Group *group) {
  return write_stored_rows(inlined_begin(backend, group, "few_rows", 32), group->detail);
}

static void write_prepared_rows(Emitter *e, const FewRows *p, Address prepared) {
  emitter_reach(e, e->context->backend->plan->buffers.items[prepared.buffer].bytes);
  emit_line(e, "DEVICE " STORED_CHUNK " { return %s + ((Index)row * P.depth + channel) * %d; }",
            kernel_address(e->k, "prepared", DTYPE_U8, prepared, ACCESS_READ), operand_bytes(p->format));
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

// ---- Sizing ----

static bool is_held(const FewRows *p) { return p->rows <= MOST_HELD_ROWS; }

// Each block takes as many columns as the others, in passes of at most that many parts.
static void share_columns(const Backend *backend, const Group *group, FewRows *p, int most_parts) {
  const int64_t at_once = max_i64(choices_of(group->anchor), 1), tiles = ceil_div(p->columns, UNIT_COLUMNS);
  const int64_t each = ceil_div(tiles, max_i64(backend->target.processors / at_once, 1));
  p->tiles = (int)ceil_div(each, ceil_div(each, most_parts / p->matrices));
  p->blocks = (int)ceil_div(tiles, each);
}

// With programmatic dependent launch, a block leaves half of the shared memory to the next kernel's.
static void size_rings(const Target *target, FewRows *p) {
  enum { MOST_STAGES = 12, FEWEST_STAGES = 2, MOST_STEP_BYTES = 512 };
  const int64_t units = ceil_div(p->depth, unit_depth(p->format)), parts = (int64_t)p->matrices * p->tiles;
  const int most_step_bytes = is_held(p) ? MOST_STEP_BYTES : MOST_STEP_BYTES / (parts > 1 ? 2 : 4);
  const int most_units = p->format.halves && p->rows == 1 ? SPREAD_BLOCKS / p->format.scales : INT32_MAX;
  p->stage_units = 1;
  while (p->stage_units < most_units && 2 * few_rows_shared(*p).step_bytes <= most_step_bytes &&
         few_rows_shared(*p).stage_bytes < UNIT_COLUMNS * UNIT_ROW_BYTES && (int64_t)p->stage_units * ROW_WARPS < units)
    p->stage_units *= 2;
  const int64_t passes = ceil_div(ceil_div(p->columns, (int64_t)UNIT_COLUMNS * p->tiles), p->blocks);
  const int64_t all_stages = passes * parts * ceil_div(units, (int64_t)p->stage_units * ROW_WARPS);
  p->occupancy = target->dependent_launch ? 2 : 1;
  p->stages = target->async_copies ? (int)min_i64(all_stages, MOST_STAGES) : 1;
  while (p->stages > FEWEST_STAGES && target_blocks_that_fit(target, few_rows_shared(*p).bytes) < p->occupancy)
    --p->stages;
}

static void choose_parameters(const Backend *backend, const Group *group, int rows, FewRows *p) {
  enum { WIDEST = 4, MOST_HELD_PARTS = 16, MOST_STREAMED_PARTS = 4, SMALL_SQUARE_BYTES = 3 << 20 };
  const Products *products = group->detail;
  const UnitWeights *first = products->weights[0];
  *p = (FewRows){.format = first->format,
                 .depth = (int)first->depth,
                 .columns = (int)first->columns,
                 .matrices = products->count,
                 .routed = group->anchor->op == OP_ROUTED,
                 .statistics = rows <= MOST_HELD_ROWS ? products->statistic_count : 0,
                 .width = rows == 1 || first->columns % WIDEST ? 1 : WIDEST,
                 .rows = rows};
  // In a layer of so few bytes, latency counts for more than bandwidth, and the next kernel's loads would delay the
  // rows.
  const int64_t side = min_i64(p->depth, p->columns);
  p->holds_back = is_held(p) && p->format.code != CODE_NONE && side * side * p->format.bits / 8 <= SMALL_SQUARE_BYTES;
  // Memory is mostly idle while the attention of so few rows runs, and this kernel has started by then.
  p->looks_past = is_held(p) && !p->routed && backend->target.dependent_launch &&
                  value_is(beneath_views(products->rows), OP_ATTENTION);
  for (int parts = rows == 1 ? MOST_HELD_PARTS : MOST_STREAMED_PARTS;; parts /= 2) {
    share_columns(backend, group, p, parts);
    size_rings(&backend->target, p);
    if (parts == p->matrices || few_rows_shared(*p).bytes <= backend->target.block_shared_bytes) return;
  }
}

// True if that many rows leave the rings enough of shared memory.
static bool can_hold(const Backend *backend, const Group *group, int rows) {
  const Products *p = group->detail;
  const UnitWeights *first = p->weights[0];
  const int64_t room = backend->target.block_shared_bytes / (backend->target.dependent_launch ? 2 : 1);
  return rows * first->depth * operand_bytes(first->format) <= room / 5 * 3;
}

// ---- Launching ----

static Emitter *begin_kernel(Backend *backend, const Group *group, const char *name, FewRows *p) {
  Emitter *e = inlined_begin(backend, group, name, 32 * ROW_WARPS);
  kernel_parameters(e->k, "few_rows_parameters.cuh", FewRows, "P", p);
  text_printf(&e->k->code, "constexpr UnitFormat F = P.format;\n");
  return e;
}

static Address emit_preparation(Backend *backend, Block *block, const Group *group) {
  const Products *products = group->detail;
  const UnitWeights *first = products->weights[0];
  FewRows p = {.format = {.operand = first->format.operand},
               .depth = (int)first->depth,
               .statistics = products->statistic_count,
               .rows = 1};
  const Size rows = row_count(products->rows), row_bytes = size_of(first->depth * operand_bytes(p.format));
  const Address prepared = {.buffer = scratch_buffer(backend, block, size_mul(rows, row_bytes))};
  Emitter *e = begin_kernel(backend, group, "few_rows_prepare", &p);
  KernelWriter *k = e->k;
  kernel_address(k, "prepared", DTYPE_U8, prepared, ACCESS_WRITE);
  write_rows(e, products, p.format);
  inlined_end(e);
  text_printf(&k->code, "#include \"few_rows_prepare.cuh\"\n");
  k->launch.grid[0] = rows;
  k->launch.shared_bytes = STATISTICS_BYTES;
  Label *label = group_label(backend, group, p.statistics ? "normalising the rows" : "converting the rows");
  label->operations = size_of(0);
  kernel_finish(k, block, label);
  return prepared;
}

static void emit_product(Backend *backend, Block *block, const Group *group, int most_rows) {
  const Products *products = group->detail;
  const UnitWeights *first = products->weights[0];
  FewRows p;
  choose_parameters(backend, group, most_rows, &p);
  const bool prepares = !is_held(&p) && !rows_are_stored(backend, group);
  const Address prepared = prepares ? emit_preparation(backend, block, group) : (Address){0};

  Emitter *e = begin_kernel(backend, group, "few_rows", &p);
  KernelWriter *k = e->k;
  const Size rows = row_count(group->anchor->outputs[0]);
  if (p.looks_past) kernel_neighbours(k);
  kernel_size(k, "rows", rows);
  for (int i = 0; i < MOST_MATRICES; ++i) unit_weights_write(k, products->weights[i % products->count], i);
  if (is_held(&p)) {
    write_rows(e, products, p.format);
  } else if (prepares) {
    write_prepared_rows(e, &p, prepared);
  } else {
    write_stored_rows(e, products);
  }
  write_finish(e, group, p.width);
  write_expert(e, group);
  write_prefetches(e, group);
  inlined_end(e);
  text_printf(&k->code, "#include \"few_rows_%s.cuh\"\n", is_held(&p) ? "held" : "streamed");
  k->launch.grid[0] = size_of(p.blocks);
  k->launch.grid[1] = p.routed ? rows : size_min(rows, size_of(1));
  k->launch.shared_bytes = few_rows_shared(p).bytes;
  Label *label = group_label(backend, group,
                             kernel_text(k, "%s, %s by %d columns%s%s, %d stages", unit_weights_describe(k, first),
                                         p.routed || p.rows == 1 ? "1 row" : kernel_text(k, "up to %d rows", p.rows),
                                         p.tiles * UNIT_COLUMNS, p.matrices > 1 ? ", gated" : "",
                                         p.statistics ? ", normalising" : "", p.stages));
  const int64_t matrix_bytes =
      ceil_div(p.columns, UNIT_COLUMNS) * ceil_div(p.depth, unit_depth(p.format)) * unit_bytes(p.format);
  label->bytes = size_add(label->bytes, size_times(p.routed ? rows : size_of(1), p.matrices * matrix_bytes));
  kernel_finish(k, block, label);
}

void few_rows_emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  static const int held[] = {1, MOST_HELD_ROWS};
  (void)configuration;
  const Products *p = group->detail;
  unit_weights_pack(backend, p->weights, p->count);
  const Size rows = group->anchor->op == OP_ROUTED ? size_of(1) : row_count(group->anchor->outputs[0]);
  for (int i = 0; i < COUNT_OF(held) && can_hold(backend, group, held[i]); ++i) {
    // Streaming needs no kernel before it here, and leaves more room for the weights.
    if (i && p->weights[0]->format.code == CODE_NONE && rows_are_stored(backend, group)) break;
    const Size suits = size_less(rows, size_of(held[i] + 1));
    if (size_is(suits, 0)) continue;
    Step *branch = plan_add_step(backend->plan, block, STEP_IF);
    branch->size = suits;
    emit_product(backend, &branch->bodies[0], group, held[i]);
    if (size_is(suits, 1)) return;
    block = &branch->bodies[1];
  }
  emit_product(backend, block, group, FEW_ROWS);
}
