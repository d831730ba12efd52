// TensorRT 8's stack of recurrent layers. Its input is [..., steps, features]; its other inputs are the first hidden
// state, the first cell state and the sequences' lengths. The weights of pseudo-layer L, which counts directions too,
// are the attributes "weights.L.GATE.w" and "weights.L.GATE.r", and likewise "bias.".
#include "network/emitter.h"

enum { RELU, TANH, LSTM, GRU, MOST_LAYERS = 256 };
enum { INPUT, HIDDEN, CELL, LENGTHS };

typedef struct Stack {
  Operand x;
  int64_t op, width, directions;
  const char *const *gates; // in ONNX's order
  int gate_count;
} Stack;

// A layer that skips its first product has the identity for each gate's input weights.
static Name gate_weights(Emitter *e, const Stack *s, const char *name, List shape, bool is_skipped) {
  if (!is_skipped && (shape.count == 2 || weights_count(e, name))) return weights_of(e, name, s->x.type, shape);
  const Name zeros = NODE(e, "Expand", constant_number(e, s->x.type, 0), constant_list(e, shape));
  return shape.count == 2 ? NODE(e, "EyeLike", zeros) : zeros;
}

// [directions, gates * width, columns] for one side's weights; or [directions, 2 * gates * width] for the biases.
static Name stacked_weights(Emitter *e, const Stack *s, int64_t layer, const char *sides, int64_t columns) {
  Name parts[2 * 2 * 4];
  int count = 0;
  const bool skips = !layer && integer_of(e, "input_mode");
  for (int64_t direction = 0; direction < s->directions; ++direction)
    for (const char *side = sides; *side; ++side)
      for (int gate = 0; gate < s->gate_count; ++gate) {
        const char *name = arena_printf(e->arena, "%s.%" PRId64 ".%s.%c", columns ? "weights" : "bias",
                                        layer * s->directions + direction, s->gates[gate], *side);
        parts[count++] = gate_weights(e, s, name, columns ? LIST_OF(s->width, columns) : LIST_OF(s->width),
                                      columns && skips && *side == 'w');
      }
  const Name all = joined(e, 0, parts, count);
  return NODE(e, "Reshape", all, columns ? INTS(e, s->directions, -1, columns) : INTS(e, s->directions, -1));
}

// [directions, rows, width], from [..., layers * directions, width].
static Name first_state(Emitter *e, const Stack *s, int index, int64_t layer, int64_t layers) {
  if (!has_operand(e, index)) return NULL;
  Operand given = operand_at(e, index);
  if (e->lead && s->x.dims[0] != 1) given.name = for_whole_batch(e, given);
  const Name rows = NODE(e, "Reshape", converted(e, given, s->x.type), INTS(e, -1, layers * s->directions, s->width));
  const List own = list_range((int)(layer * s->directions), (int)((layer + 1) * s->directions));
  return NODE(e, "Gather", transposed(e, rows, LIST_OF(1, 0, 2)), constant_list(e, own));
}

// From [steps or layers, rows, width] to the input's own leading axes.
static Name unflattened(Emitter *e, const Stack *s, Name y) {
  y = transposed(e, y, LIST_OF(1, 0, 2));
  const Name leading = extents(e, s->x.name, 0, s->x.rank - 2);
  return reshaped(e, y, JOINED(e, 0, leading, extents(e, y, 1, 3)));
}

static Name one_layer(Emitter *e, const Stack *s, Name x, int64_t layer, int64_t layers) {
  static const char *const rectifiers[] = {"Relu", "Relu"};
  Name inputs[7] = {x};
  inputs[1] = stacked_weights(e, s, layer, "w", layer ? s->directions * s->width : s->x.dims[s->x.rank - 1]);
  inputs[2] = stacked_weights(e, s, layer, "r", s->width);
  inputs[3] = stacked_weights(e, s, layer, "wr", 0);
  if (has_operand(e, LENGTHS))
    inputs[4] = NODE(e, "Reshape", converted(e, operand_at(e, LENGTHS), DTYPE_I32), INTS(e, -1));
  inputs[5] = first_state(e, s, HIDDEN, layer, layers);
  inputs[6] = first_state(e, s, CELL, layer, layers);
  const Name y = add_node(e, s->op == LSTM ? "LSTM" : s->op == GRU ? "GRU" : "RNN", inputs, COUNT_OF(inputs));
  with_text(e, with_int(e, y, "hidden_size", s->width), "direction", s->directions == 2 ? "bidirectional" : "forward");
  if (s->op == GRU) with_int(e, y, "linear_before_reset", 1);
  if (s->op == RELU)
    with_attribute(
        e, y,
        (OnnxAttribute){"activations", .type = ATTRIBUTE_STRINGS, .count = (int)s->directions, .list = rectifiers});
  return y;
}

static void emit_rnn(Emitter *e) {
  static const char *const plain[] = {"input"}, *const lstm[] = {"input", "output", "forget", "cell"};
  static const char *const gru[] = {"update", "reset", "hidden"};
  Stack s = {operand_at(e, INPUT),
             integer_of(e, "op"),
             integer_of(e, "hidden_size"),
             1 + integer_of(e, "direction"),
             plain,
             1};
  if (s.op == LSTM || s.op == GRU) s.gates = s.op == LSTM ? lstm : gru;
  if (s.op == LSTM || s.op == GRU) s.gate_count = s.op == LSTM ? COUNT_OF(lstm) : COUNT_OF(gru);
  const int64_t layers = integer_of(e, "num_layers");
  if (layers < 1 || layers > MOST_LAYERS || s.width < 1 || s.x.rank - e->lead < 2 || s.x.dims[s.x.rank - 1] < 1)
    REFUSE("it needs 1 to %d layers, a hidden size, and an input [..., steps, features]", MOST_LAYERS);
  Name x = NODE(e, "Reshape", s.x.name, JOINED(e, 0, INTS(e, -1), extents(e, s.x.name, s.x.rank - 2, s.x.rank)));
  x = transposed(e, x, LIST_OF(1, 0, 2));
  Name hidden[MOST_LAYERS], cells[MOST_LAYERS];
  for (int layer = 0; layer < layers; ++layer) {
    const Name y = one_layer(e, &s, x, layer, layers);
    hidden[layer] = another_output(e, y);
    cells[layer] = s.op == LSTM ? another_output(e, y) : hidden[layer];
    x = NODE(e, "Reshape", transposed(e, y, LIST_OF(0, 2, 1, 3)), INTS(e, 0, 0, s.directions * s.width));
  }
  set_result(e, 0, unflattened(e, &s, x));
  set_result(e, 1, unflattened(e, &s, joined(e, 0, hidden, (int)layers)));
  set_result(e, 2, unflattened(e, &s, joined(e, 0, cells, (int)layers)));
}

static const Property rnn[] = {{"num_layers", .kind = FERRULE_INTEGER, 1},
                               {"hidden_size", .kind = FERRULE_INTEGER},
                               {"max_seq_length", .kind = FERRULE_INTEGER}, // the input's own extent says it
                               {"op", FERRULE_INTEGER, .choices = "relu|tanh|lstm|gru"},
                               {"input_mode", FERRULE_INTEGER, .choices = "linear|skip"},
                               {"direction", FERRULE_INTEGER, .choices = "unidirection|bidirection"},
                               {"weights.", .kind = FERRULE_WEIGHTS},
                               {"bias.", .kind = FERRULE_WEIGHTS},
                               {0}};

const LayerKind recurrent_kinds[] = {{"rnn_v2", "RNN", .emit = emit_rnn, 1, 4, 3, rnn, true}, {0}};
