#include "ir/print.h"

#include <inttypes.h>

#include "ir/composites/attention.h"

static const char *reduction_name(Reduction kind) {
  static const char *const names[] = {"sum", "product", "min", "max", "argmin", "argmax", "replace"};
  return names[kind];
}

static void print_sizes(Text *text, const char *label, const Size *sizes, int64_t count) {
  text_printf(text, " %s(", label);
  for (int64_t i = 0; i < count; ++i) {
    if (i) text_printf(text, ", ");
    size_print(text, sizes[i]);
  }
  text_printf(text, ")");
}

static void print_integers(Text *text, const char *label, const int64_t *numbers, int count) {
  text_printf(text, " %s(", label);
  for (int i = 0; i < count; ++i) text_printf(text, "%s%" PRId64, i ? ", " : "", numbers[i]);
  text_printf(text, ")");
}

static void print_window(Text *text, const Window *window) {
  print_integers(text, "taps", window->taps, window->rank);
  print_integers(text, "stride", window->stride, window->rank);
  print_integers(text, "dilation", window->dilation, window->rank);
  print_sizes(text, "before", window->before, window->rank);
}

static void print_elements(Text *text, const Value *value) {
  enum { MOST_SHOWN = 4 };
  const int64_t count = shape_count(&value->shape).constant;
  const void *data = value->node->as.constant.data;
  text_printf(text, " {");
  for (int64_t i = 0; i < count && i < MOST_SHOWN; ++i) {
    if (i) text_printf(text, ", ");
    if (dtype_is_float(value->type))
      text_printf(text, "%.9g", element_get_double(value->type, data, i));
    else
      text_printf(text, "%" PRId64, element_get_int(value->type, data, i));
  }
  text_printf(text, "%s}", count > MOST_SHOWN ? ", ..." : "");
}

static void print_flag(Text *text, bool set, const char *name) {
  if (set) text_printf(text, " %s", name);
}

static void print_attributes(Text *text, const Node *node) {
  const Attributes *as = &node->as;
  switch (node->op) {
  case OP_CONSTANT: print_elements(text, node->outputs[0]); break;
  case OP_SIZES: print_sizes(text, "", as->sizes, shape_count(&node->outputs[0]->shape).constant); break;
  case OP_VIEW:
    if (!size_is(as->view.offset, 0)) print_sizes(text, "offset", &as->view.offset, 1);
    print_sizes(text, "strides", as->view.strides, node->outputs[0]->shape.rank);
    break;
  case OP_PAD: print_sizes(text, "before", as->pad.before, node->outputs[0]->shape.rank); break;
  case OP_CONCAT:
  case OP_GATHER:
  case OP_SOFTMAX: text_printf(text, " axis(%d)", as->axis); break;
  case OP_REDUCE:
    text_printf(text, " %s axes(0x%x)", reduction_name(as->reduce.kind), as->reduce.axes);
    print_flag(text, as->reduce.last, "last");
    break;
  case OP_SCAN:
    text_printf(text, " %s axis(%d)", reduction_name(as->scan.kind), as->scan.axis);
    print_flag(text, as->scan.reverse, "reverse");
    print_flag(text, as->scan.exclusive, "exclusive");
    break;
  case OP_WINDOW:
    text_printf(text, " %s", reduction_name(as->pool.kind));
    print_window(text, &as->pool.window);
    break;
  case OP_CONV:
    print_window(text, &as->conv.window);
    print_integers(text, "groups", &as->conv.groups, 1);
    print_flag(text, as->conv.transposed, "transposed");
    break;
  case OP_SCATTER: text_printf(text, " %s axis(%d)", reduction_name(as->scatter.kind), as->scatter.axis); break;
  case OP_SORT:
    text_printf(text, " axis(%d)", as->sort.axis);
    print_flag(text, as->sort.descending, "descending");
    break;
  case OP_SUPPRESS: print_sizes(text, "limit", &as->suppress.limit, 1); break;
  case OP_CHECK: print_sizes(text, "condition", &as->check.condition, 1); break;
  case OP_PLUGIN: text_printf(text, " %s", as->plugin.use->op_type); break;
  case OP_LOOP:
    print_sizes(text, "trips", &as->loop.trips, 1);
    text_printf(text, " carried(%d)", as->loop.carried);
    print_flag(text, as->loop.conditional, "conditional");
    break;
  case OP_ATTENTION:
    text_printf(text, " scale(%.9g)", as->attention.scale);
    if (as->attention.causal) print_sizes(text, "causal", &as->attention.causal_offset, 1);
    if (as->attention.windowed) print_sizes(text, "window", &as->attention.window_offset, 1);
    if (as->attention.soft_cap != 0) text_printf(text, " soft_cap(%.9g)", as->attention.soft_cap);
    print_flag(text, attention_input(node, ATTENTION_KEPT), "kept");
    print_flag(text, attention_input(node, ATTENTION_LENGTHS), "lengths");
    print_flag(text, attention_input(node, ATTENTION_SINKS), "sinks");
    print_flag(text, attention_input(node, ATTENTION_BLOCKS), "blocks");
    print_flag(text, as->attention.zero_masked_rows, "zero_masked_rows");
    break;
  case OP_APPEND:
    text_printf(text, " axis(%d)", as->append.axis);
    print_flag(text, as->append.clears, "clears");
    break;
  case OP_QUANTIZE: print_flag(text, as->saturate, "saturate"); break;
  default: break;
  }
}

static void print_ids(Text *text, Value *const *values, int count) {
  for (int i = 0; i < count; ++i) text_printf(text, "%s%%%d", i ? ", " : "", values[i]->id);
}

static void print_type(Text *text, const Value *value) {
  text_printf(text, "%s", dtype_name(value->type));
  shape_print(text, &value->shape);
  if (value->storage != value->type) text_printf(text, " as %s", dtype_name(value->storage));
  if (value->name) text_printf(text, " '%s'", value->name);
}

void node_print(Text *text, const Node *node) {
  static const char *const arithmetics[] = {"", " in tf32", " in f16", " in bf16", " in i8", " in f8"};
  print_ids(text, node->outputs, node->output_count);
  text_printf(text, "%s%s", node->output_count ? " = " : "", op_name(node->op));
  if (node->op == OP_MAP) text_printf(text, ".%s", scalar_info(node->as.scalar)->name);
  if (node->input_count) text_printf(text, " ");
  print_ids(text, node->inputs, node->input_count);
  print_attributes(text, node);
  text_printf(text, "%s", arithmetics[node->arithmetic]);
  vec_each (symbol, &node->binds) text_printf(text, " binds(%s)", (*symbol)->name);
  for (int i = 0; i < node->output_count; ++i) {
    text_printf(text, "%s", i ? ", " : " : ");
    print_type(text, node->outputs[i]);
  }
  for (int i = 0; i < node->origin.count; ++i)
    text_printf(text, "%s%s", i ? ", " : "  # ", node->origin.sources[i]->name);
}

static void print_graph(Text *text, const Graph *graph, int indent) {
  for_each_node (node, graph) {
    text_printf(text, "%*s", indent, "");
    node_print(text, node);
    text_printf(text, "\n");
    for (int i = 0; i < 2 && node->bodies[i]; ++i) {
      text_printf(text, "%*sbody(", indent, "");
      print_ids(text, node->bodies[i]->inputs.items, node->bodies[i]->inputs.count);
      text_printf(text, "):\n");
      print_graph(text, node->bodies[i], indent + 2);
    }
  }
}

void module_print(Text *text, const Module *module) { print_graph(text, module->graph, 0); }
