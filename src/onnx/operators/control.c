// If, Loop and Scan.
#include <inttypes.h>

#include "onnx/import/importer.h"

static Datum *new_data(Lowering *l, int count) { return arena_new(importer_of(l)->scratch, Datum, count); }

static void set_outputs(Lowering *l, const Datum *results) {
  for (int i = 0; i < l->output_count; ++i) set_output_datum(l, i, results[i]);
}

static Value *condition_input(Lowering *l, int index) {
  Value *condition = scalar_input(l, index, DTYPE_BOOL, 1);
  if (condition->type != DTYPE_BOOL)
    fail(FERRULE_INVALID_MODEL, "the condition is %s, not bool", dtype_name(condition->type));
  return condition;
}

// ---- If ----

static void inline_branch(Lowering *l, const OnnxGraph *graph) {
  Datum *results = new_data(l, l->output_count);
  lower_subgraph(l, graph, NULL, 0, results, l->output_count);
  set_outputs(l, results);
}

static bool ranks_differ(const Datum *a, const Datum *b, int count) {
  for (int i = 0; i < count; ++i)
    if (a[i].tensor && b[i].tensor && a[i].tensor->shape.rank != b[i].tensor->shape.rank) return true;
  return false;
}

// No one graph serves both ranks, so the condition is settled now: one on shapes as it is at the shapes that the engine
// is tuned for, and one on data as it is in the sample.
static bool settle_condition(Lowering *l, Fork fork, const Decision *decision) {
  if (fork.value) return *(const uint8_t *)fixed_input(l, 0).data;
  const bool holds =
      decision->declared && size_is_late(fork.size) ? decision->holds : holds_when_tuned(l->g->module, fork.size);
  settle_fork(l->state->scope, fork, holds,
              "at this shape it would take its other branch, which gives another rank: build for this shape alone");
  importer_log(
      importer_of(l), FERRULE_LOG_WARNING,
      arena_printf(
          l->arena,
          "the branches of node '%s' (If) differ in rank, so the engine takes only shapes that choose its %s branch",
          l->state->name, holds ? "then" : "else"));
  return holds;
}

typedef struct Branch {
  Lowering l;
  const OnnxGraph *graph;
  Datum *results;
} Branch;

static void lower_branch(void *argument) {
  Branch *branch = argument;
  lower_subgraph(&branch->l, branch->graph, NULL, 0, branch->results, branch->l.output_count);
}

// Lowers the branches as bodies. If only one is valid, makes the other fail when it runs, and returns the valid one.
static int lower_branches(Lowering *l, Fork fork, Branch branches[2]) {
  int valid = -1;
  const char *reason = NULL;
  for (int side = 0; side < 2; ++side) {
    Error error;
    branches[side].l.g = graph_create_body(l->g);
    if (try_lowering(importer_of(l), lower_branch, &branches[side], &error)) continue;
    if (reason || error.status != FERRULE_INVALID_MODEL) fail(error.status, "%s", error.message);
    reason = arena_printf(l->arena, "its %s branch cannot run: %s", side ? "then" : "else", error.message);
    valid = !side;
  }
  if (!reason) return -1;
  settle_fork(l->state->scope, fork, valid, reason);
  importer_log(importer_of(l), FERRULE_LOG_INFO,
               arena_printf(l->arena, "a run fails if it takes this path: node '%s' (If): %s", l->state->name, reason));
  return valid;
}

static void lower_if(Lowering *l) {
  Branch branches[] = {{*l, attribute_graph(l, "else_branch"), new_data(l, l->output_count)},
                       {*l, attribute_graph(l, "then_branch"), new_data(l, l->output_count)}};
  Value *condition = condition_input(l, 0);
  SizeList known;
  const Fork fork = known_sizes(l, condition, &known) ? (Fork){l->state->node, known.items[0], NULL}
                                                      : (Fork){l->state->node, .value = condition};
  const Decision *decision = find_decision(l, fork);
  int side = decision && decision->settled ? decision->holds : lower_branches(l, fork, branches);
  if (side < 0 && ranks_differ(branches[0].results, branches[1].results, l->output_count))
    side = settle_condition(l, fork, require_decision(l, fork));
  if (side >= 0) {
    inline_branch(l, branches[side].graph);
    return;
  }
  Datum *joined = new_data(l, l->output_count);
  join_branches(l->g, condition, (Graph *[]){branches[0].l.g, branches[1].l.g},
                (Datum *[]){branches[0].results, branches[1].results}, l->output_count, joined);
  set_outputs(l, joined);
}

// ---- Loop ----

// The iteration and the condition are scalars, unless the body declares them as vectors of one element.
static Datum scalar_as_declared(Graph *g, Value *scalar, const OnnxValue *declared) {
  return tensor_datum(declared->type.rank == 1 ? op_unsqueeze(g, scalar, 0) : scalar, scalar->type);
}

static Value *iterate_loop(Lowering *l, Size iteration, const Datum *carried, Datum *results, const void *argument) {
  const OnnxGraph *body = argument;
  const int carried_count = l->input_count < 2 ? 0 : l->input_count - 2;
  Datum *inputs = new_data(l, carried_count + 2), *outputs = new_data(l, body->output_count);
  inputs[0] = scalar_as_declared(l->g, op_size(l->g, iteration), &body->inputs[0]);
  inputs[1] = scalar_as_declared(l->g, op_integer(l->g, DTYPE_BOOL, 1), &body->inputs[1]);
  for (int i = 0; i < carried_count; ++i) inputs[i + 2] = carried[i];
  lower_subgraph(l, body, inputs, carried_count + 2, outputs, body->output_count);
  for (int i = 1; i < body->output_count; ++i) results[i - 1] = outputs[i];
  if (outputs[0].kind != FERRULE_TENSOR || outputs[0].declared != DTYPE_BOOL)
    fail(FERRULE_INVALID_MODEL, "the body's first output is not a bool tensor");
  return outputs[0].tensor;
}

static Size trip_count(Lowering *l) {
  if (!has_input(l, 0)) return size_of(MOST_EXTENT);
  Value *given = scalar_input(l, 0, DTYPE_I64, 0);
  given = clamp_between(l->g, given, op_integer(l->g, DTYPE_I64, 0), op_integer(l->g, DTYPE_I64, MOST_EXTENT));
  return value_sizes(l, given, "the trip count", 0, MOST_EXTENT).items[0];
}

static Datum *initial_values(Lowering *l, int first, int count) {
  Datum *initial = new_data(l, count);
  for (int i = 0; i < count; ++i) initial[i] = *input_datum(l, first + i);
  return initial;
}

static void lower_loop(Lowering *l) {
  const OnnxGraph *body = attribute_graph(l, "body");
  const int carried = l->input_count < 2 ? 0 : l->input_count - 2;
  if (body->input_count < carried + 2 || body->output_count < carried + 1 || l->output_count >= body->output_count)
    fail(FERRULE_INVALID_MODEL, "a body of %d inputs and %d outputs does not fit %d carried values and %d outputs",
         body->input_count, body->output_count, carried, l->output_count);
  LoopPlan plan = {.trips = trip_count(l), .carried_count = carried, .slice_count = body->output_count - 1 - carried};
  plan.condition = condition_input(l, 1);
  plan.initial = initial_values(l, 2, carried);
  plan.iterate = iterate_loop;
  plan.argument = body;
  set_outputs(l, build_loop(l, &plan));
}

// ---- Scan ----

typedef struct Scan {
  const OnnxGraph *body;
  int state_count, input_count, slice_count;
  const int64_t *backwards; // for each scanned input
  Datum *inputs;            // the states, and then the inputs, which are scanned along their first axis
  Size length;              // of those
  Value *lengths;           // in opset 8, for each row of the batch; may be NULL
} Scan;

static Datum row_of(Graph *g, const Datum *datum, Size row) {
  return tensor_datum(op_squeeze(g, op_slice(g, datum->tensor, 0, row, size_of(1), size_of(1)), 0), datum->declared);
}

static Value *iterate_scan(Lowering *l, Size iteration, const Datum *carried, Datum *results, const void *argument) {
  const Scan *scan = argument;
  const int count = scan->state_count + scan->input_count;
  const Size from_end = size_sub(size_plus(scan->length, -1), iteration);
  Datum *inputs = new_data(l, count);
  for (int i = 0; i < count; ++i)
    inputs[i] = i < scan->state_count
                    ? carried[i]
                    : row_of(l->g, &scan->inputs[i], scan->backwards[i - scan->state_count] ? from_end : iteration);
  lower_subgraph(l, scan->body, inputs, count, results, scan->state_count + scan->slice_count);
  return NULL;
}

static Datum *build_scan(Lowering *l, const Scan *scan) {
  return build_loop(
      l, &(LoopPlan){scan->length, NULL, scan->inputs, scan->state_count, scan->slice_count, iterate_scan, scan});
}

static int64_t *int_for_each(Lowering *l, const char *name, int count) {
  int64_t *values = arena_new(importer_of(l)->scratch, int64_t, count);
  attribute_int_array(l, name, count, 0, values);
  return values;
}

static Scan read_scan(Lowering *l, int first_input, const char *directions) {
  const int64_t scanned = required_int(l, "num_scan_inputs");
  const int count = l->input_count - first_input;
  if (scanned < 1 || scanned > count)
    fail(FERRULE_INVALID_MODEL, "attribute 'num_scan_inputs' is %" PRId64 ", with %d inputs", scanned, count);
  Scan scan = {attribute_graph(l, "body"), count - (int)scanned, (int)scanned, .inputs = new_data(l, count)};
  scan.slice_count = scan.body->output_count - scan.state_count;
  if (scan.slice_count < 0 || l->output_count > scan.body->output_count)
    fail(FERRULE_INVALID_MODEL, "the body has too few outputs, %d", scan.body->output_count);
  scan.backwards = int_for_each(l, directions, scan.input_count);
  for (int i = 0; i < count; ++i)
    scan.inputs[i] = tensor_datum(input(l, first_input + i), declared_type(l, first_input + i));
  return scan;
}

static Size common_extent(Graph *g, const Datum *tensors, int count, int axis) {
  Size extent = {0};
  for (int i = 0; i < count; ++i) {
    op_require_axis(tensors[i].tensor, axis);
    const Size own = tensors[i].tensor->shape.dims[axis];
    extent = i ? op_check_equal(g, extent, own, "the scanned inputs' extents") : own;
  }
  return extent;
}

static void lower_scan(Lowering *l) {
  Graph *g = l->g;
  Scan scan = read_scan(l, 0, "scan_input_directions");
  const int64_t *input_axes = int_for_each(l, "scan_input_axes", scan.input_count);
  const int64_t *output_axes = int_for_each(l, "scan_output_axes", scan.slice_count);
  const int64_t *prepended = int_for_each(l, "scan_output_directions", scan.slice_count);
  Datum *scanned = scan.inputs + scan.state_count;
  for (int i = 0; i < scan.input_count; ++i)
    scanned[i].tensor =
        move_axis(g, scanned[i].tensor, normalize_axis(input_axes[i], scanned[i].tensor->shape.rank), 0);
  scan.length = common_extent(g, scanned, scan.input_count, 0);
  Datum *results = build_scan(l, &scan);
  for (int i = 0; i < scan.slice_count; ++i) {
    Value **stack = &results[scan.state_count + i].tensor;
    const Size length = (*stack)->shape.dims[0];
    if (prepended[i]) *stack = op_slice(g, *stack, 0, size_max(size_plus(length, -1), size_of(0)), length, size_of(-1));
    *stack = move_axis(g, *stack, 0, normalize_axis(output_axes[i], (*stack)->shape.rank));
  }
  set_outputs(l, results);
}

// One row of opset 8's batch. Its scan outputs are padded with zeros to the longest length.
static Value *iterate_batch(Lowering *l, Size row, const Datum *carried, Datum *results, const void *argument) {
  (void)carried;
  Graph *g = l->g;
  const Scan *batch = argument;
  Scan scan = *batch;
  scan.inputs = new_data(l, scan.state_count + scan.input_count);
  for (int i = 0; i < scan.state_count + scan.input_count; ++i) scan.inputs[i] = row_of(g, &batch->inputs[i], row);
  if (batch->lengths) {
    Value *own = op_take(g, batch->lengths, op_size(g, row), 0);
    scan.length =
        value_sizes(l, own, "a sequence's length", 0, min_i64(size_upper_bound(batch->length), MOST_EXTENT)).items[0];
    op_check(g, size_less(scan.length, size_plus(batch->length, 1)), "a sequence's length is above the inputs'");
  }
  const Datum *finished = build_scan(l, &scan);
  for (int i = 0; i < scan.state_count + scan.slice_count; ++i) {
    results[i] = finished[i];
    if (i < scan.state_count) continue;
    const Size before[MAX_RANK] = {0}, after[MAX_RANK] = {size_sub(batch->length, scan.length)};
    results[i].tensor = op_pad(g, results[i].tensor, before, after, op_number(g, results[i].tensor->type, 0));
  }
  return NULL;
}

static void lower_batched_scan(Lowering *l) {
  Scan scan = read_scan(l, 1, "directions");
  scan.lengths = has_input(l, 0) ? input_of_rank(l, 0, 1) : NULL;
  scan.length = common_extent(l->g, scan.inputs + scan.state_count, scan.input_count, 1);
  const Size rows = common_extent(l->g, scan.inputs, scan.state_count + scan.input_count, 0);
  set_outputs(l, build_loop(l, &(LoopPlan){rows, NULL, NULL, 0, scan.body->output_count, iterate_batch, &scan}));
}

const Operator control_operators[] = {
    {"If", 1, .lower = lower_if,
     .note = "A condition that decides the rank of a model's output is fixed at build time."},
    {"Loop", 1, .lower = lower_loop,
     .note = "Carried values may change in size, not in rank. As in ONNX Runtime, the body's condition stops the loop "
             "even if the node has none."},
    {"Scan", 8, 8, .lower = lower_batched_scan, .flags = TAKES_STORAGE_TYPES},
    {"Scan", 9, .lower = lower_scan, .flags = TAKES_STORAGE_TYPES},
    {0},
};
