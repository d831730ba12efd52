#include "cuda/tactics/recurrent/cell.h"

#include "cuda/codegen/faults.h"

// One gate of a value that does not depend on the state.
typedef struct Fetch {
  Value *value;
  int gate;
} Fetch;

typedef struct Writer {
  Emitter *e;
  const Recurrence *r;
  DType operand_type;
  Vec(Fetch) fetches;
} Writer;

static const char *fetched(Writer *w, Value *value, int gate) {
  const void *element = value_uniform_element(value);
  if (element) return kernel_literal(w->e->k, value->type, element);
  int i = 0;
  while (i < w->fetches.count && (w->fetches.items[i].value != value || w->fetches.items[i].gate != gate)) ++i;
  if (i == w->fetches.count) vec_push(w->e->arena, &w->fetches, (Fetch){value, gate});
  return emit_text(w->e, "fetched.in%d", i);
}

static int first_gate(const Recurrence *r, int phase) { return phase ? gates_of(r, r->products[0]->outputs[0]) : 0; }

// The thread's element of one gate of a value.
static const char *element(Writer *w, Value *value, int gate) {
  Emitter *e = w->e;
  const Recurrence *r = w->r;
  Node *node = value->node;
  if (!is_stateful(r, value)) return fetched(w, value, gate);
  for (int i = 0; i < r->loop->as.loop.carried; ++i)
    if (value == r->body->inputs.items[i]) return emit_text(e, "state[%d]", i);
  if (node->op == OP_MATMUL) return emit_text(e, "sums[%d]", first_gate(r, node != r->products[0]) + gate);
  if (node->op == OP_VIEW) return element(w, node->inputs[0], gate + (int)(node->as.view.offset.constant / r->hidden));
  const char *key = emit_text(e, "#gate %d %d", value->id, gate), *operands[3];
  const Expression *known = scope_recall(e, key, strlen(key));
  if (known) return known->text;
  for (int i = 0; i < node->input_count; ++i) operands[i] = element(w, node->inputs[i], gate);
  const Expression result =
      emit_value(e, device_type(value->type), false, "%s", kernel_map(e->k, node, operands, e->approximate));
  scope_remember(e, key, strlen(key), result);
  return result.text;
}

static void return_operand(Writer *w, Value *value, const char *expression) {
  emit_fault(w->e, kernel_overflow_fault(w->e->k, value, w->operand_type),
             (Expression){emit_text(w->e, "overflows_f16(%s)", expression), false}, ALWAYS);
  emit_line(w->e, "return %s;", expression);
}

static void write_operands(Writer *w) {
  Emitter *e = w->e;
  emit_open(e, "DEVICE f32 operand_of(const Arguments &args, int phase, const f32 *state, const f32 *sums, "
               "const Fetched &fetched)");
  for (int phase = 0; phase < w->r->product_count; ++phase) {
    Value *operand = w->r->products[phase]->inputs[0];
    emit_open(e, "if (phase == %d)", phase);
    return_operand(w, operand, element(w, operand, 0));
    emit_close(e);
    if (!phase) text_printf(&e->k->functions, "constexpr bool OPERAND_IS_FETCHED = %d;\n", w->fetches.count > 0);
  }
  emit_line(e, "return 0;");
  emit_close(e);
}

static void write_advance(Writer *w, const Placement *outputs) {
  Emitter *e = w->e;
  const Node *end = graph_output(w->r->body);
  const int carried = w->r->loop->as.loop.carried;
  emit_open(e, "DEVICE f32 *state_memory(const Arguments &args, int state)");
  for (int i = 0; i < carried; ++i)
    emit_line(e, "if (state == %d) return %s;", i, kernel_pointer(e->k, NULL, &outputs[i], ACCESS_BOTH));
  emit_line(e, "return nullptr;");
  emit_close(e);

  emit_open(e, "DEVICE void advance(const Arguments &args, f32 *state, const f32 *sums, const Fetched &fetched, "
               "i64 offset)");
  for (int i = 0; i < end->input_count; ++i) emit_line(e, "const f32 next%d = %s;", i, element(w, end->inputs[i], 0));
  for (int i = 0; i < end->input_count; ++i) {
    if (i < carried)
      emit_line(e, "state[%d] = next%d;", i, i);
    else
      emit_line(e, "%s[offset] = next%d;", kernel_pointer(e->k, NULL, &outputs[i], ACCESS_WRITE), i);
  }
  emit_close(e);
}

static Index parameter(Emitter *e, const char *name, Size extent) {
  return size_is(extent, 1) ? (Index){0} : index_named(e, (Expression){name, false}, extent, (Index){0});
}

// A gate's column for the thread's unit.
static Index column_of(Writer *w, Index gate) {
  const Size hidden = size_of(w->r->hidden);
  return index_add(w->e, parameter(w->e, "unit", hidden), gate, hidden);
}

static void write_fetch(Writer *w) {
  Emitter *e = w->e;
  const Recurrence *r = w->r;
  emit_open(e, "DEVICE void fetch(const Arguments &args, i64 step, Index direction, Index row, Index unit, "
               "Fetched &fetched)");
  const Index flat =
      index_add(e, parameter(e, "row", r->batch), parameter(e, "direction", size_of(r->directions)), r->batch);
  text_printf(&e->k->functions, "struct Fetched {\n");
  for (int i = 0; i < w->fetches.count; ++i)
    text_printf(&e->k->functions, "  %s in%d;\n", device_type(w->fetches.items[i].value->type), i);
  text_printf(&e->k->functions, "};\n\n");
  for (int i = 0; i < w->fetches.count; ++i) {
    const Fetch *fetch = &w->fetches.items[i];
    const Shape *shape = &fetch->value->shape;
    const Axes rows = axes_in_order(shape->rank - 1);
    Index at[MAX_RANK] = {0};
    index_spread(e, flat, shape, &rows, at);
    at[shape->rank - 1] = column_of(w, index_of(size_of(fetch->gate)));
    emit_line(e, "fetched.in%d = %s;", i, emit_element(e, fetch->value, at, ALWAYS).text);
  }
  emit_close(e);
}

static void write_weights(Writer *w) {
  Emitter *e = w->e;
  const Recurrence *r = w->r;
  emit_open(e, "DEVICE f32 weight_at(const Arguments &args, int gate, Index direction, Index depth, Index unit)");
  for (int phase = r->product_count - 1; phase >= 0; --phase) {
    Value *weights = r->products[phase]->inputs[1];
    emit_open(e, "if (gate >= %d)", first_gate(r, phase));
    const Index gate = index_define(e, size_of(gates_of(r, weights)), "gate - %d", first_gate(r, phase));
    const Index at[] = {parameter(e, "direction", size_of(r->directions)), parameter(e, "depth", size_of(r->hidden)),
                        column_of(w, gate)};
    return_operand(w, weights, emit_element(e, weights, at + 3 - weights->shape.rank, ALWAYS).text);
    emit_close(e);
  }
  emit_line(e, "return 0;");
  emit_close(e);
}

void cell_write(Emitter *e, const Recurrence *r, const Placement *outputs, DType operand_type) {
  Writer w = {.e = e, .r = r, .operand_type = operand_type};
  e->k->own_symbol = r->loop->as.loop.iteration;
  e->k->own_symbol_name = "step";
  e->approximate = operand_type != DTYPE_F32;
  write_operands(&w);
  write_advance(&w, outputs);
  e->approximate = false;
  write_fetch(&w);
  write_weights(&w);
}
