#include "cuda/codegen/faults.h"

#include <math.h>

static int fault_number(Backend *backend, const char *message) {
  const int *known = table_get_string(&backend->fault_numbers, message);
  if (known) return *known;
  Plan *plan = backend->plan;
  if (!plan->faults.count) backend->status_buffer = plan_add_buffer(plan, BUFFER_STATUS, 0, size_of(sizeof(uint32_t)));
  vec_push(plan->arena, &plan->faults, message);
  table_put_string(&backend->fault_numbers, message, arena_copy(backend->arena, &plan->faults.count, sizeof(int)));
  return plan->faults.count;
}

const char *kernel_fault(KernelWriter *k, const char *message) {
  Backend *backend = k->backend;
  if (!message || backend->options->unchecked) return NULL;
  const char *expression = table_get_string(&k->known, message);
  if (expression) return expression;
  // The number is an argument, so that equal layers still share one kernel.
  const char *number =
      kernel_int(k, kernel_text(k, "fault%d", k->launch.arguments.count), size_of(fault_number(backend, message)));
  const char *status = kernel_address(k, NULL, DTYPE_U32, (Address){.buffer = backend->status_buffer}, ACCESS_BOTH);
  text_printf(&k->functions, "#include \"faults.cuh\"\n");
  expression = kernel_text(k, "Fault{%s, %s}", status, number);
  table_put_string(&k->known, message, expression);
  return expression;
}

// The source node to name: the one that made the value or, for an input of the graph, the first to read it.
static const Source *source_of(const Value *value) {
  const Origin origin = value->node->origin;
  if (origin.count && !value_is(value, OP_INPUT)) return origin.sources[origin.count - 1];
  for_each_use (use, value) {
    const Source *source = use->node->output_count ? source_of(use->node->outputs[0]) : NULL;
    if (source) return use->node->origin.count ? use->node->origin.sources[0] : source;
  }
  return NULL;
}

typedef struct Interval {
  double low, high;
} Interval;

static bool is_gated(const Node *product, int gate) {
  const Node *factor = product->inputs[gate]->node;
  return node_is_map(factor, SCALAR_SIGMOID) && factor->inputs[0] == product->inputs[!gate];
}

// What the last few maps say about a value's finite elements, or the limits of its type.
static Interval bounds_of(Value *value, int depth) {
  const Interval any = {dtype_info(value->type)->lowest, dtype_info(value->type)->highest};
  const void *element = value_uniform_element(value);
  const double number = element ? element_get_double(value->type, element, 0) : NAN;
  if (isfinite(number)) return (Interval){number, number};
  const Node *node = beneath_views(value)->node;
  if (node->op != OP_MAP || value->type != DTYPE_F32 || !depth) return any;
  const ScalarOp op = node->as.scalar;
  if (op == SCALAR_SIGMOID || op == SCALAR_TANH) return (Interval){-1, 1};
  if (op == SCALAR_GELU || (op == SCALAR_MUL && (is_gated(node, 0) || is_gated(node, 1))))
    return (Interval){-1, any.high};
  if (op == SCALAR_CAST) return bounds_of(node->inputs[0], 0);
  if (op != SCALAR_MIN && op != SCALAR_MAX) return any;
  const Interval a = bounds_of(node->inputs[0], depth - 1), b = bounds_of(node->inputs[1], depth - 1);
  if (op == SCALAR_MIN) return (Interval){fmin(a.low, b.low), fmin(a.high, b.high)};
  return (Interval){fmax(a.low, b.low), fmax(a.high, b.high)};
}

enum { BOUNDS_DEPTH = 3 };

bool is_bounded_below_for_f16(Value *value) {
  return bounds_of(value, BOUNDS_DEPTH).low >= dtype_info(DTYPE_F16)->lowest;
}

bool is_at_most_one_in_size(Value *value) {
  const Interval bounds = bounds_of(value, BOUNDS_DEPTH);
  return bounds.low >= -1 && bounds.high <= 1;
}

enum { MOST_NAMED = 8 };

typedef struct Pins {
  Table named;
  Text flags;
} Pins;

static void add_pin(Pins *pins, const Source *source) {
  if (pins->named.count >= 2 * MOST_NAMED || table_get_pointer(&pins->named, source)) return;
  table_put_pointer(&pins->named, source, source);
  text_printf(&pins->flags, " --pin '%s=tf32'", source->name);
}

// A product in FP16 would round the value again, wherever it was kept.
static void pin_narrow_readers(Pins *pins, const Value *value) {
  for_each_use (use, value) {
    const Node *reader = use->node;
    if (reader->op == OP_VIEW) pin_narrow_readers(pins, reader->outputs[0]);
    if (reader->arithmetic == ARITHMETIC_F16 && reader->origin.count) add_pin(pins, reader->origin.sources[0]);
  }
}

// The check of a value that joins several tensors cannot tell them apart, so it names them all.
static const char *overflow_message(Arena *arena, const Value *value, const Joined *tensors) {
  Text nodes = {.arena = arena}, names = {.arena = arena};
  Pins pins = {.named.arena = arena, .flags.arena = arena};
  int count = 0;
  for (const Joined *t = tensors; t; t = t->next) {
    if (++count > MOST_NAMED) continue;
    const char *separator = count > 1 ? " or " : "";
    text_printf(&names, "%s%s", separator, t->name ? arena_printf(arena, "tensor '%s'", t->name) : "its result");
    if (!t->source) continue;
    text_printf(&nodes, "%snode '%s' (%s)", separator, t->source->name, t->source->op_type);
    add_pin(&pins, t->source);
  }
  pin_narrow_readers(&pins, value);
  if (count > MOST_NAMED) text_printf(&nodes, " or one of %d more beside them", count - MOST_NAMED);
  if (nodes.length) text_printf(&nodes, ": ");
  return arena_printf(arena,
                      "%sa value of %s overflows FP16; build the engine with samples like this input (--samples), %sor "
                      "with --precision bf16",
                      text_string(&nodes), text_string(&names),
                      pins.flags.length ? arena_printf(arena, "with%s, ", text_string(&pins.flags)) : "");
}

const char *kernel_overflow_fault(KernelWriter *k, Value *value, DType stored) {
  if (value->type != DTYPE_F32 || stored != DTYPE_F16 || beneath_views(value)->fits_f16) return NULL;
  if (is_bounded_below_for_f16(value) && bounds_of(value, BOUNDS_DEPTH).high <= dtype_info(stored)->highest)
    return NULL;
  const Value *made = beneath_views(value);
  const Joined alone = {made->name ? made->name : value->name, source_of(made), NULL};
  return kernel_fault(k,
                      overflow_message(k->backend->arena, made, made->joined && !made->name ? made->joined : &alone));
}

const char *kernel_map_fails(KernelWriter *k, const Node *map, const char *const *operands, const char *result) {
  if (!node_is_map(map, SCALAR_CAST)) return kernel_text(k, "%s == 0", operands[1]);
  const DType from = map->inputs[0]->type, to = map->outputs[0]->type;
  if (dtype_is_float(to)) {
    const char *before = kernel_cast(k, from, dtype_info(from)->widened, operands[0]);
    const char *after = kernel_cast(k, to, dtype_info(to)->widened, result);
    return kernel_text(k, "(%s - %s == 0 && !(%s - %s == 0))", before, before, after, after);
  }
  return kernel_text(k, "((%s)%s != %s || (%s < 0) != (%s < 0))", device_type(from), result, operands[0], result,
                     operands[0]);
}
