// Running totals, and compaction, which is a running count. Rows that are few and long are cut into segments, whose
// totals a first kernel finds.
#include "cuda/generic/fusion.h"

enum { THREADS = 256, SHORTEST_SEGMENT = 4096, MOST_SEGMENTS = 256 };

typedef struct Scan {
  const Result *result;
  Value *input;
  ScanAttributes as;
  DType type; // of the totals
  Axes kept;
  Size rows, length;
  int team, segments;
  int totals; // a buffer with one for each segment
  int count;  // of a compaction: the buffer for the last total
} Scan;

static void choose_teams(Context *context, Block *block, Scan *s) {
  Backend *backend = context->backend;
  const Shape *shape = &s->input->shape;
  const Axes order = order_in_memory(context, s->input), moving = axes_select(&order, ~0u, shape);
  s->kept = axes_select(&order, ~(1u << s->as.axis), shape);
  s->rows = axes_product(&s->kept, shape);
  s->length = shape->dims[s->as.axis];
  const int64_t rows = max_i64(backend_typical(backend, s->rows), 1), length = backend_typical(backend, s->length);
  const bool neighbours = moving.count && moving.at[moving.count - 1] == s->as.axis;
  const int64_t processors = backend->target.processors;
  s->team = length <= 16 || (!neighbours && rows >= processors * 32) ? 1 : length <= 256 ? 32 : THREADS;
  if (size_is_late(s->length) && size_upper_bound(s->length) > 256) s->team = THREADS;
  s->segments = 1;
  if (s->team == THREADS && rows < processors)
    s->segments = (int)max_i64(min_i64(min_i64(length / SHORTEST_SEGMENT, 4 * processors / rows), MOST_SEGMENTS), 1);
  if (s->segments > 1)
    s->totals = scratch_buffer(backend, block, size_times(s->rows, (int64_t)s->segments * dtype_bytes(s->type)));
}

static void locate(Emitter *e, const Scan *s, Index *at) {
  const Index step = index_define(e, s->length, "i");
  at[s->as.axis] = s->as.reverse ? index_add(e, index_of(size_plus(s->length, -1)), step, size_of(-1)) : step;
}

static void emit_writer(Emitter *e, const Scan *s, Index *at, Expression live) {
  const Result *result = s->result;
  const char *type = device_type(s->type);
  emit_open(e, "const auto write = [&](Index i, %s before, %s through)", type, type);
  if (value_is(result->value, OP_COMPACT)) {
    const Index place = index_define(e, result->value->shape.dims[0], "(Index)before");
    const Expression found = emit_both(e, live, (Expression){"through != before", false});
    emit_store(e, result->value, &result->at, &place, (Expression){"(i64)i", false}, found);
  } else {
    locate(e, s, at);
    emit_store(e, result->value, &result->at, at, (Expression){s->as.exclusive ? "before" : "through", false}, live);
  }
  emit_close_function(e);
}

static void emit_pass(Context *context, Block *block, const Scan *s, bool only_totals) {
  const bool compacts = value_is(s->result->value, OP_COMPACT);
  Emitter *e = emitter_begin(context,
                             only_totals ? "generic_scan_parts"
                             : compacts  ? "generic_compact"
                                         : "generic_scan",
                             THREADS);
  emitter_note_node(e, s->result->value->node);
  const char *type = device_type(s->type), *how = reduction_name(s->as.kind, false);
  const char *identity = reduction_identity(e, s->as.kind, s->type), *rows = emit_size(e, s->rows);
  const int teams = THREADS / s->team;
  emit_line(e, "const Index team = (Index)blockIdx.x * %d + threadIdx.x / %d;", teams, s->team);
  const Expression live = emit_value(e, "bool", false, "team < %s", rows);
  Index at[MAX_RANK] = {0};
  index_spread(e, index_define(e, s->rows, "%s ? team : %s - 1", live.text, rows), &s->input->shape, &s->kept, at);

  emit_open(e, "const auto read = [&](Index i) -> %s", type);
  locate(e, s, at);
  emit_line(e, "return %s;", emit_cast(e, emit_element(e, s->input, at, ALWAYS), s->input->type, s->type).text);
  emit_close_function(e);
  if (only_totals)
    emit_line(e, "const auto write = [](Index, %s, %s) {};", type, type);
  else
    emit_writer(e, s, at, live);

  const char *length = emit_size(e, s->length), *segment = emit_size(e, size_ceil_div(s->length, size_of(s->segments)));
  const char *totals = s->segments == 1 ? NULL
                                        : kernel_address(e->k, NULL, s->type, (Address){.buffer = s->totals},
                                                         only_totals ? ACCESS_WRITE : ACCESS_READ);
  emit_line(e, "const Index begin = (Index)blockIdx.y * %s, end = begin + %s < %s ? begin + %s : %s;", segment, segment,
            length, segment, length);
  emit_line(e, "%s total = %s;", type, identity);
  if (totals && !only_totals)
    emit_line(e, "for (Index i = 0; i < blockIdx.y; ++i) total = %s::of(total, %s[team * %d + i]);", how, totals,
              s->segments);
  emit_line(e, "total = scan_range<%s, %d, %s>(begin, end, total, %s, read, write);", how, s->team, type, identity);
  if (only_totals)
    emit_line(e, "if (!threadIdx.x) %s[team * %d + blockIdx.y] = total;", totals, s->segments);
  else if (compacts)
    emit_line(e, "if (!threadIdx.x && blockIdx.y == %d) *%s = total;", s->segments - 1,
              kernel_address(e->k, NULL, DTYPE_I64, (Address){.buffer = s->count}, ACCESS_WRITE));
  e->k->launch.grid[1] = size_of(s->segments);
  emitter_finish(e, block, "scan.cuh", size_ceil_div(s->rows, size_of(teams)), emit_text(e, "teams of %d", s->team));
}

static void emit_passes(Context *context, Block *block, Scan *s) {
  choose_teams(context, block, s);
  if (s->segments > 1) emit_pass(context, block, s, true);
  emit_pass(context, block, s, false);
}

void emit_scan(Context *context, Block *block, const Result *result) {
  const Node *node = result->value->node;
  emit_passes(context, block,
              &(Scan){.result = result, .input = node->inputs[0], .as = node->as.scan, .type = result->value->type});
}

void emit_compact(Context *context, Block *block, const Result *result) {
  Backend *backend = context->backend;
  Node *node = result->value->node;
  Scan scan = {
      .result = result, .input = node->inputs[0], .type = DTYPE_I64, .count = activation_buffer(backend, size_of(8))};
  emit_passes(context, block, &scan);
  Label *label = group_label(backend, &(Group){.nodes = {&node, 1, 1}}, NULL);
  label->tactic = "read";
  Step *read = plan_add_step(backend->plan, block, STEP_READ);
  read->label = label;
  read->from.buffer = scan.count;
  vec_push(backend->plan->arena, &read->symbols, node->binds.items[0]);
}
