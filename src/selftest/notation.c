#include "selftest/notation.h"

#include <math.h>
#include <stdlib.h>

#include "onnx/format/writer.h"
#include "runner/seed.h"

enum { IR_VERSION = 10, OPSET = 24, ONE_INTEGER = 2, INTEGERS = 7, MOST_NUMBERS = 8 };

typedef struct Writer {
  Arena *arena;
  Text graph;
  Vec(const char *) values;
  Table read;
  int constants;
} Writer;

static Text message(const Writer *w) { return (Text){.arena = w->arena}; }

// Those between commas or between crosses.
static int read_numbers(const char *text, int64_t *numbers) {
  int count = 0;
  for (char *end; *text && count < MOST_NUMBERS; text = end + (*end != 0)) numbers[count++] = strtoll(text, &end, 10);
  return count;
}

static void write_input(Writer *w, const char *name, const char *shape, const char *type) {
  int64_t dims[MOST_NUMBERS];
  Text extents = message(w), tensor = message(w), whole = message(w), value = message(w);
  for (int axis = 0, rank = read_numbers(shape, dims); axis < rank; ++axis) {
    Text dim = message(w);
    proto_put_int(&dim, DIM_VALUE, dims[axis]);
    proto_put_bytes(&extents, SHAPE_DIM, text_bytes(&dim));
  }
  proto_put_int(&tensor, TYPE_ELEMENT, type ? DTYPE_F16 : DTYPE_F32);
  proto_put_bytes(&tensor, TYPE_SHAPE, text_bytes(&extents));
  proto_put_bytes(&whole, TYPE_TENSOR, text_bytes(&tensor));
  proto_put_string(&value, VALUE_NAME, name);
  proto_put_bytes(&value, VALUE_TYPE, text_bytes(&whole));
  proto_put_bytes(&w->graph, GRAPH_INPUT, text_bytes(&value));
}

static HostTensor seeded_weights(const Writer *w, const char *word) {
  HostTensor tensor = {.type = *word == '~' ? DTYPE_F32 : DTYPE_I8};
  tensor.rank = read_numbers(word + 1, tensor.dims);
  const int64_t terms = tensor.rank == 2
                            ? tensor.dims[0]
                            : host_tensor_count(&tensor) / tensor.dims[0] / (tensor.rank == 3 ? tensor.dims[1] : 1);
  const double bound = *word == '~' ? sqrt(3 / (double)terms) : INT8_MAX;
  const Seed seed = {.kind = *word == '~' ? SEED_REAL : SEED_WHOLE, .low = -bound, .high = bound};
  seed_fill(w->arena, &seed, (uint64_t)w->constants, &tensor);
  return tensor;
}

// Returns its name.
static const char *write_constant(Writer *w, const char *word) {
  int64_t numbers[MOST_NUMBERS];
  float number = 0;
  HostTensor tensor = {.type = DTYPE_F32, .data = &number};
  if (*word == '~' || *word == '%') {
    tensor = seeded_weights(w, word);
  } else if (*word == '#') {
    tensor = (HostTensor){DTYPE_I64, 1, {read_numbers(word + 1, numbers)}, numbers};
  } else { // by its two parts, whatever the locale
    const int parts = read_numbers(word, numbers);
    number = (float)((double)numbers[0] +
                     (parts > 1 ? (double)numbers[1] / pow(10, (double)strlen(strchr(word, '.') + 1)) : 0));
  }
  const char *name = arena_printf(w->arena, "constant%d", ++w->constants);
  proto_put_initializer(&w->graph, name, tensor.type, tensor.rank, tensor.dims,
                        (Bytes){tensor.data, host_tensor_bytes(&tensor)});
  return name;
}

static void write_attribute(const Writer *w, Text *node, char *word) {
  const char *name = strsep(&word, "=");
  const bool is_list = strchr(word, ',');
  int64_t numbers[MOST_NUMBERS];
  Text attribute = message(w);
  proto_put_string(&attribute, HOLDS_NAME, name);
  for (int i = 0, count = read_numbers(word, numbers); i < count; ++i)
    proto_put_int(&attribute, is_list ? HOLDS_INTS : HOLDS_INT, numbers[i]);
  proto_put_int(&attribute, HOLDS_TYPE, is_list ? INTEGERS : ONE_INTEGER);
  proto_put_bytes(node, NODE_ATTRIBUTE, text_bytes(&attribute));
}

static void write_line(Writer *w, char *line) {
  const char *name = strsep(&line, " ");
  strsep(&line, " ");
  const char *op_type = strsep(&line, " ");
  if (!strcmp(op_type, "input")) {
    const char *shape = strsep(&line, " ");
    write_input(w, name, shape, line);
    return;
  }
  Text node = message(w);
  for (char *word; (word = strsep(&line, " "));) {
    if (strchr(word, '=')) {
      write_attribute(w, &node, word);
    } else {
      table_put_string(&w->read, word, word);
      proto_put_string(&node, NODE_INPUT, *word >= 'a' && *word <= 'z' ? word : write_constant(w, word));
    }
  }
  proto_put_string(&node, NODE_OUTPUT, name);
  proto_put_string(&node, NODE_NAME, name);
  proto_put_string(&node, NODE_OP_TYPE, op_type);
  proto_put_bytes(&w->graph, GRAPH_NODE, text_bytes(&node));
  vec_push(w->arena, &w->values, name);
}

Model model_from_notation(Arena *arena, const char *name, const char *text) {
  Writer w = {.arena = arena, .graph.arena = arena, .read.arena = arena};
  for (char *rest = arena_string(arena, text), *line; (line = strsep(&rest, "\n"));)
    if (*line) write_line(&w, line);
  vec_each (value, &w.values) {
    Text output = message(&w);
    proto_put_string(&output, VALUE_NAME, *value);
    if (!table_get_string(&w.read, *value)) proto_put_bytes(&w.graph, GRAPH_OUTPUT, text_bytes(&output));
  }
  Text model = message(&w);
  proto_put_int(&model, MODEL_IR_VERSION, IR_VERSION);
  proto_put_opset(&model, "", OPSET);
  proto_put_bytes(&model, MODEL_GRAPH, text_bytes(&w.graph));
  return (Model){onnx_parse(arena, text_bytes(&model), name, NULL), name, digest_of(model.chars, model.length)};
}
