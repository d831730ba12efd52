// RNN, GRU and LSTM. The inputs of all the steps are projected in one product ahead of the loop, and both directions
// share a loop when their activations are alike.
#include "onnx/operators/common/activations.h"
#include "onnx/operators/common/quantisation.h"

typedef enum CellKind { CELL_RNN, CELL_GRU, CELL_LSTM } CellKind;

static const struct {
  int gates, activations;
  const char *defaults[3];
} cells[] = {{1, 1, {"Tanh"}}, {3, 2, {"Sigmoid", "Tanh"}}, {4, 3, {"Sigmoid", "Tanh", "Tanh"}}};

// ---- Activations ----

// The lists of alphas and betas hold entries only for the functions that take them.
static void read_activations(Lowering *l, int directions, Activation activations[2][3]) {
  const StringList names = attribute_strings(l, "activations");
  const FloatList alphas = attribute_floats(l, "activation_alpha"), betas = attribute_floats(l, "activation_beta");
  const int each = cells[l->variant].activations;
  if (names.count && names.count != each * directions && names.count != each * 2)
    INVALID("there are %d activations, not %d", names.count, each * directions);
  for (int i = 0, alphas_used = 0, betas_used = 0; i < each * directions; ++i) {
    const char *name = names.count ? names.items[i] : cells[l->variant].defaults[i % each];
    Activation *a = &activations[i / each][i % each];
    *a = activation_named(name);
    if (a->parameter_count > 0 && alphas_used < alphas.count) a->parameters[0] = alphas.items[alphas_used++];
    if (a->parameter_count > 1 && betas_used < betas.count) a->parameters[1] = betas.items[betas_used++];
  }
}

static bool alike(const Activation *a, const Activation *b, int count) {
  for (int i = 0; i < count; ++i)
    if (!activation_same(&a[i], &b[i])) return false;
  return true;
}

// ---- One step ----

// Every tensor's first axis is the direction.
typedef struct Layer {
  CellKind kind;
  Size hidden;
  const Activation *activations;
  float clip; // 0 for none
  bool linear_before_reset, input_forget;
  bool quantised;    // the weights are codes, and what they multiply is rounded to 8 bits first
  Value *projected;  // [D, T, B, gates * hidden], with the biases that can be added early
  Value *recurrence; // [D, hidden, gates * hidden]
  Value *late_bias;  // [D, 1, hidden] or NULL: the one that a GRU's reset gate scales
  Value *peepholes;  // [D, 1, 3 * hidden] or NULL
  Value *initial[2]; // [D, B, hidden]: the hidden state, and an LSTM's cell
  Value *backwards;  // bool [D, 1, 1, 1], or NULL if none is
  Value *lengths;    // [B, 1] or NULL
} Layer;

static Value *gates_of(Graph *g, const Layer *layer, Value *all, int first, int count) {
  return part_of(g, all, all->shape.rank - 1, size_times(layer->hidden, first), size_times(layer->hidden, count));
}

static Value *gate(Graph *g, const Layer *layer, int activation, Value *x) {
  if (layer->clip > 0) x = clamp_between(g, x, op_number(g, x->type, -layer->clip), op_number(g, x->type, layer->clip));
  return activate(g, layer->activations[activation], x);
}

static Value *complement(Graph *g, Value *x) { return op_sub(g, op_number(g, x->type, 1), x); }

static Value *gru_step(Graph *g, const Layer *layer, Value *x, Value *h) {
  Value *recurrent = op_matmul(g, h, gates_of(g, layer, layer->recurrence, 0, layer->linear_before_reset ? 3 : 2));
  Value *update = gate(g, layer, 0, op_add(g, gates_of(g, layer, x, 0, 1), gates_of(g, layer, recurrent, 0, 1)));
  Value *reset = gate(g, layer, 0, op_add(g, gates_of(g, layer, x, 1, 1), gates_of(g, layer, recurrent, 1, 1)));
  Value *recalled = layer->linear_before_reset
                        ? op_mul(g, reset, sum_of(g, gates_of(g, layer, recurrent, 2, 1), layer->late_bias))
                        : op_matmul(g, op_mul(g, reset, h), gates_of(g, layer, layer->recurrence, 2, 1));
  Value *candidate = gate(g, layer, 1, op_add(g, gates_of(g, layer, x, 2, 1), recalled));
  return op_add(g, op_mul(g, complement(g, update), candidate), op_mul(g, update, h));
}

static Value *lstm_gate(Graph *g, const Layer *layer, Value *sums, int number, Value *cell) {
  Value *peep = layer->peepholes ? op_mul(g, gates_of(g, layer, layer->peepholes, number, 1), cell) : NULL;
  return gate(g, layer, 0, sum_of(g, gates_of(g, layer, sums, number, 1), peep));
}

static void step(Graph *g, const Layer *layer, Value *x, Value *const *state, Value **next) {
  enum { INPUT, OUTPUT, FORGET, CANDIDATE };
  if (layer->kind == CELL_GRU) {
    next[0] = gru_step(g, layer, x, state[0]);
    return;
  }
  Value *sums =
      op_add(g, x, op_matmul(g, layer->quantised ? rounded_dynamically(g, state[0], 6) : state[0], layer->recurrence));
  if (layer->kind == CELL_RNN) {
    next[0] = gate(g, layer, 0, sums);
    return;
  }
  Value *admitted = lstm_gate(g, layer, sums, INPUT, state[1]);
  Value *retained = layer->input_forget ? complement(g, admitted) : lstm_gate(g, layer, sums, FORGET, state[1]);
  Value *candidate = gate(g, layer, 1, gates_of(g, layer, sums, CANDIDATE, 1));
  next[1] = op_add(g, op_mul(g, retained, state[1]), op_mul(g, admitted, candidate));
  next[0] = op_mul(g, lstm_gate(g, layer, sums, OUTPUT, next[1]), activate(g, layer->activations[2], next[1]));
}

// ---- The loop ----

// [D, T, B, 1]: the time that each step reads, which is also the step that gives each time. Past a sequence's length it
// is out of range, and gathers zeros.
static Value *times_of_steps(Graph *g, const Layer *layer, Value *steps) {
  const Size count = extent(layer->projected, 1);
  Value *lengths = layer->lengths ? layer->lengths : op_size(g, count), *moments = steps;
  if (layer->backwards) moments = op_select(g, layer->backwards, plus(g, op_sub(g, lengths, steps), -1), steps);
  return layer->lengths ? op_select(g, is_less(g, steps, lengths), moments, op_size(g, count)) : moments;
}

// Gives all the hidden states [D, T, B, hidden], the last one, and an LSTM's last cell.
static void run_layer(Graph *outer, const Layer *layer, bool keeps_all, Value **results) {
  const int states = layer->kind == CELL_LSTM ? 2 : 1;
  const Size count = extent(layer->projected, 1);
  LoopBuilder loop = loop_begin(outer, count, false);
  Graph *g = loop.body;
  Value *state[2] = {0}, *next[3] = {0};
  for (int i = 0; i < states; ++i) state[i] = loop_carry(&loop, layer->initial[i], 0);
  Value *now = RESHAPED(g, op_size(g, loop.iteration), ONE, ONE, ONE, ONE);
  step(g, layer, op_squeeze(g, op_gather(g, layer->projected, times_of_steps(g, layer, now), 1), 1), state, next);
  for (int i = 0; layer->lengths && i < states; ++i)
    next[i] = op_select(g, is_less(g, op_size(g, loop.iteration), layer->lengths), next[i], state[i]);
  next[states] = next[0];
  op_output(g, next, states + keeps_all);
  const Node *node = loop_end(&loop);

  for (int i = 0; i < states; ++i) {
    Value *nonempty = layer->lengths ? is_less(outer, op_integer(outer, DTYPE_I64, 0), layer->lengths) : NULL;
    results[1 + i] = nonempty ? or_else(outer, nonempty, node->outputs[i], 0) : node->outputs[i];
  }
  if (!keeps_all) return;
  results[0] = op_swap_axes(outer, node->outputs[states], 0, 1);
  if (layer->backwards || layer->lengths)
    results[0] = op_gather(outer, results[0], times_of_steps(outer, layer, op_iota_along(outer, count, 1, 4)), 1);
}

static Layer one_direction(Graph *g, Layer layer, int direction) {
  Value **tensors[] = {&layer.projected,  &layer.recurrence, &layer.late_bias, &layer.peepholes,
                       &layer.initial[0], &layer.initial[1], &layer.backwards};
  for (int i = 0; i < COUNT_OF(tensors); ++i)
    if (*tensors[i]) *tensors[i] = column(g, *tensors[i], 0, direction);
  return layer;
}

// ---- The operators ----

// W or R, as [D, gates * hidden, depth].
static Value *weights_of(Lowering *l, const Layer *layer, int index, Shape shape) {
  enum { FIRST_SCALE = 8 };
  Graph *g = l->g;
  const char *name = index == 1 ? "W" : "R";
  if (!layer->quantised) return expect_shape(g, input(l, index), shape, name);
  Value *codes = expect_shape(g, op_swap_axes(g, input_of_rank(l, index, 3), 1, 2), shape, name), *coding[2];
  for (int i = 0; i < 2; ++i) {
    coding[i] = input_of_least_rank(l, FIRST_SCALE + 2 * (index - 1) + i, 1);
    coding[i] = RESHAPED(g, coding[i], shape.dims[0], shape_product(&coding[i]->shape, 1, coding[i]->shape.rank), ONE);
  }
  return op_dequantize(g, codes, coding[0], coding[1]);
}

static void project_inputs(Lowering *l, Layer *layer, Value *x, Size directions) {
  Graph *g = l->g;
  const Size steps = extent(x, 0), batch = extent(x, 1), features = extent(x, 2);
  const Size width = size_times(layer->hidden, cells[layer->kind].gates), all = size_mul(directions, width);
  Value *w = RESHAPED(g, weights_of(l, layer, 1, SHAPE(directions, width, features)), all, features);
  if (layer->quantised) x = rounded_dynamically(g, x, 7);
  Value *projected = op_matmul(g, RESHAPED(g, x, size_mul(steps, batch), features), op_swap_axes(g, w, 0, 1));
  if (has_input(l, 3)) {
    Value *biases = expect_shape(g, input(l, 3), SHAPE(directions, size_times(width, 2)), "B");
    Value *recurrent = part_of(g, biases, 1, width, width);
    if (layer->linear_before_reset) {
      layer->late_bias = op_unsqueeze(g, gates_of(g, layer, recurrent, 2, 1), 1);
      recurrent = fit_axis(g, gates_of(g, layer, recurrent, 0, 2), 1, width, 0);
    }
    projected = op_add(g, projected, flatten_all(g, op_add(g, part_of(g, biases, 1, size_of(0), width), recurrent)));
  }
  layer->projected = move_axis(g, RESHAPED(g, projected, steps, batch, directions, width), 2, 0);
  layer->recurrence = op_swap_axes(g, weights_of(l, layer, 2, SHAPE(directions, width, layer->hidden)), 1, 2);
}

static Layer read_layer(Lowering *l, int direction, bool batch_first, bool quantised) {
  enum { FORWARD, REVERSE, BIDIRECTIONAL };
  Graph *g = l->g;
  Layer layer = {l->variant, extent(input_of_rank(l, 2, 3), quantised ? 1 : 2), .clip = attribute_float(l, "clip", 0),
                 .quantised = quantised};
  if (has_attribute(l, "hidden_size"))
    layer.hidden =
        op_check_equal(g, layer.hidden, size_of(required_int(l, "hidden_size")), "hidden_size and R's extent");
  layer.linear_before_reset = layer.kind == CELL_GRU && attribute_int(l, "linear_before_reset", 0);
  layer.input_forget = layer.kind == CELL_LSTM && attribute_int(l, "input_forget", 0);
  Value *x = batch_first ? op_swap_axes(g, input_of_rank(l, 0, 3), 0, 1) : input_of_rank(l, 0, 3);
  const Size directions = size_of(direction == BIDIRECTIONAL ? 2 : 1), batch = extent(x, 1);
  project_inputs(l, &layer, x, directions);
  if (direction != FORWARD)
    layer.backwards = with_size(g, SCALAR_EQ, op_iota_along(g, directions, 0, 4), size_plus(directions, -1));
  if (has_input(l, 4)) {
    Value *lengths = expect_shape(g, index_input(l, 4), SHAPE(batch), "sequence_lens");
    layer.lengths = op_unsqueeze(g, with_size(g, SCALAR_MIN, lengths, extent(x, 0)), 1);
  }
  const Shape state = SHAPE(directions, batch, layer.hidden);
  for (int i = 0; i < (layer.kind == CELL_LSTM ? 2 : 1); ++i) {
    Value *given = has_input(l, 5 + i) ? input_of_rank(l, 5 + i, 3) : NULL;
    if (given && batch_first) given = op_swap_axes(g, given, 0, 1);
    layer.initial[i] = given ? expect_shape(g, given, state, "an initial state") : filled(g, x->type, &state, 0);
  }
  if (layer.kind == CELL_LSTM && has_input(l, 7))
    layer.peepholes =
        op_unsqueeze(g, expect_shape(g, input(l, 7), SHAPE(directions, size_times(layer.hidden, 3)), "P"), 1);
  return layer;
}

static void lower_layer(Lowering *l, bool batch_first, bool quantised) {
  Graph *g = l->g;
  Layer layer =
      read_layer(l, attribute_choice(l, "direction", "forward|reverse|bidirectional"), batch_first, quantised);
  const int directions = (int)extent(layer.projected, 0).constant;
  Activation activations[2][3] = {0};
  read_activations(l, directions, activations);
  const int loops = directions == 2 && !alike(activations[0], activations[1], cells[layer.kind].activations) ? 2 : 1;
  Value *results[2][3] = {0};
  for (int i = 0; i < loops; ++i) {
    Layer part = loops > 1 ? one_direction(g, layer, i) : layer;
    part.activations = activations[i];
    run_layer(g, &part, wants_output(l, 0), results[i]);
  }
  for (int i = 0; i < 3; ++i) {
    if (!results[0][i]) continue;
    Value *y = op_concat(g, (Value *[]){results[0][i], results[1][i]}, loops, 0);
    if (i == 0) y = op_swap_axes(g, y, 0, batch_first ? 2 : 1);
    if (i > 0 && batch_first) y = op_swap_axes(g, y, 0, 1);
    set_output(l, i, y);
  }
}

static void lower_recurrent(Lowering *l) { lower_layer(l, attribute_int(l, "layout", 0), false); }
static void lower_quantised_lstm(Lowering *l) { lower_layer(l, false, true); }

const Operator recurrent_operators[] = {
    {"DynamicQuantizeLSTM", 1, .lower = lower_quantised_lstm, .variant = CELL_LSTM, .domain = "com.microsoft"},
    {"GRU", 7, .lower = lower_recurrent, .variant = CELL_GRU},
    {"LSTM", 7, .lower = lower_recurrent, .variant = CELL_LSTM},
    {"RNN", 7, .lower = lower_recurrent, .variant = CELL_RNN},
    {0},
};
