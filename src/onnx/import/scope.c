// Walks the model's graphs and functions, and runs each node's lowering.
#include <inttypes.h>

#include "ir/weight.h"
#include "onnx/import/importer.h"
#include "onnx/operators/table.h"

// A loop's body is lowered again until its shapes settle, so nested loops multiply the work.
enum { SPARE_STEPS = 50000, STEPS_PER_NODE = 20 };

typedef struct Name {
  Datum datum;
  const OnnxTensor *initializer; // until it is first read
  bool absent;                   // a function's input that the call left out
  bool lost;                     // it comes from an unsupported node
} Name;

static void define(Scope *scope, const char *name, Name meaning) {
  table_put_string(&scope->names, name, arena_copy(scope->names.arena, &meaning, sizeof meaning));
}

void scope_define(Scope *scope, const char *name, Datum datum) { define(scope, name, (Name){.datum = datum}); }
void scope_define_lost(Scope *scope, const char *name) { define(scope, name, (Name){.lost = true}); }

void scope_define_initializer(Scope *scope, const OnnxTensor *initializer) {
  define(scope, initializer->name, (Name){.initializer = initializer});
}

static Name *find_name(Scope **scope, const char *name) {
  Importer *importer = (*scope)->importer;
  for (; *scope; *scope = (*scope)->parent) {
    Name *found = table_get_string(&(*scope)->names, name);
    if (found) return found;
  }
  importer->malformed = true;
  fail(FERRULE_INVALID_MODEL, "'%s' is read, but nothing defines it", name);
}

bool scope_has_lost(Scope *scope, const char *name) { return *name && find_name(&scope, name)->lost; }

// A large tensor of 4-bit values stays two to a byte, as the file has it.
static Datum read_initializer(Scope *scope, const OnnxTensor *initializer, const char *name) {
  Arena *arena = scope->importer->arena;
  HostTensor tensor;
  const bool packed =
      initializer->raw.size > LARGE_WEIGHT && initializer->rank < MAX_RANK && tensor_as_bytes(initializer, &tensor);
  if (!packed) tensor = tensor_decode(arena, initializer);
  Value *constant = constant_of(scope->g, &tensor);
  Value *value = packed ? op_unpack_nibbles(scope->g, constant, (DType)initializer->type) : constant;
  value->name = constant->node->as.constant.name = arena_string(arena, name);
  return tensor_datum(widen_half(scope->g, value), value->type);
}

const Datum *look_up(Scope *scope, const char *name) {
  if (!*name) return NULL;
  Name *found = find_name(&scope, name);
  if (found->initializer) *found = (Name){.datum = read_initializer(scope, found->initializer, name)};
  return found->absent ? NULL : &found->datum;
}

Scope open_scope(Importer *importer, Graph *g, const OnnxGraph *graph, const Scope *around) {
  Scope scope = {.importer = importer,
                 .g = g,
                 .names.arena = importer->scratch,
                 .hoisted.arena = importer->scratch,
                 .depth = around ? around->depth + 1 : 1,
                 .decisions = around ? around->decisions : NULL};
  if (scope.depth > MOST_NESTING)
    fail(FERRULE_LIMIT_EXCEEDED, "graphs and functions nest more than %d deep", MOST_NESTING);
  for (int i = 0; i < graph->initializer_count; ++i) scope_define_initializer(&scope, &graph->initializers[i]);
  return scope;
}

static void lower_nodes(Scope *scope, const OnnxGraph *graph) {
  Module *module = scope->importer->module;
  const Origin origin = module->origin;
  for (int next = 0; next < graph->node_count;) next = lower_or_fork(scope, graph, next, lower_node);
  module->origin = origin;
}

Datum graph_result(Scope *scope, const char *name) {
  const Datum *result = look_up(scope, name);
  if (!result) fail(FERRULE_INVALID_MODEL, "the output '%s' has no value", name);
  return *result;
}

void lower_subgraph(Lowering *l, const OnnxGraph *graph, const Datum *inputs, int input_count, Datum *outputs,
                    int output_count) {
  Scope *around = l->state->scope, scope = open_scope(around->importer, l->g, graph, around);
  scope.parent = around;
  scope.function = around->function;
  scope.call = around->call;
  if (l->g == around->g) scope.inlined_by = l->state;
  // Any further inputs of the graph must be initializers, which older files also list as inputs.
  int needed = graph->input_count;
  while (needed > input_count && table_get_string(&scope.names, graph->inputs[needed - 1].name)) --needed;
  if (needed != input_count || graph->output_count != output_count) {
    scope.importer->malformed = true;
    fail(FERRULE_INVALID_MODEL, "the subgraph has %d inputs and %d outputs, but should have %d and %d", needed,
         graph->output_count, input_count, output_count);
  }
  for (int i = 0; i < input_count; ++i) define(&scope, graph->inputs[i].name, (Name){.datum = inputs[i]});
  lower_nodes(&scope, graph);
  for (int i = 0; i < output_count; ++i) outputs[i] = graph_result(&scope, graph->outputs[i].name);
}

static void inline_function(Lowering *l, const OnnxFunction *function) {
  const OnnxGraph *body = &function->body;
  if (l->input_count > body->input_count || l->output_count > body->output_count)
    fail(FERRULE_INVALID_MODEL, "the function has only %d inputs and %d outputs", body->input_count,
         body->output_count);
  Scope scope = open_scope(importer_of(l), l->g, body, l->state->scope);
  scope.function = function;
  scope.call = scope.inlined_by = l->state;
  for (int i = 0; i < body->input_count; ++i)
    define(&scope, body->inputs[i].name,
           has_input(l, i) ? (Name){.datum = *input_datum(l, i)} : (Name){.absent = true});
  lower_nodes(&scope, body);
  for (int i = 0; i < l->output_count; ++i)
    if (wants_output(l, i)) set_output_datum(l, i, graph_result(&scope, body->outputs[i].name));
}

static void run_operator(Lowering *l) {
  const OnnxNode *node = l->state->node;
  const char *reason;
  const Operator *row = operator_find(&importer_of(l)->operators, node->domain, node->op_type, l->opset, &reason);
  if (!row) fail(FERRULE_UNSUPPORTED, "%s", reason);
  l->variant = row->variant;
  l->state->flags = row->flags;
  row->lower(l);
  require_attributes_read(l);
  // Only standard operators: those of other domains have inputs that a lowering may rightly have no use for.
  for (int i = l->state->inputs_seen; i < l->input_count && !*node->domain; ++i)
    if (l->state->inputs[i]) fail(FERRULE_INVALID_MODEL, "the operator has no input %d in opset %d", i, l->opset);
}

static void require_possible(const Value *tensor, const char *name) {
  double least = 1;
  for (int axis = 0; axis < tensor->shape.rank; ++axis)
    least *= (double)max_i64(size_lower_bound(tensor->shape.dims[axis]), 0);
  if (least > (double)MOST_TENSOR_ELEMENTS)
    fail(FERRULE_LIMIT_EXCEEDED, "'%s' would have more than %" PRId64 " elements", name, MOST_TENSOR_ELEMENTS);
}

static void define_outputs(Lowering *l) {
  const NodeState *state = l->state;
  for (int i = 0; i < l->output_count; ++i) {
    if (!wants_output(l, i)) continue;
    const char *name = state->node->outputs[i];
    Datum datum = state->outputs[i];
    if (!datum.declared) fail(FERRULE_INVALID_MODEL, "the operator has no output %d ('%s')", i, name);
    if (datum.kind == FERRULE_TENSOR) {
      require_possible(datum.tensor, name);
      datum.tensor = fold_known(l, datum.tensor);
      // A function's own names mean nothing outside it, and repeat with each call.
      if (!datum.tensor->name && !state->scope->function) datum.tensor->name = arena_string(l->arena, name);
    }
    define(state->scope, name, (Name){.datum = datum});
  }
}

int64_t most_nodes_lowered(const Importer *importer) { return SPARE_STEPS + STEPS_PER_NODE * importer->node_count; }

static void count_node(Importer *importer) {
  if (++importer->nodes_lowered > most_nodes_lowered(importer))
    fail(FERRULE_LIMIT_EXCEEDED,
         "importing the model takes too long: its loops nest too deep for the shapes that they change");
}

void lower_unnoted(Scope *scope, const OnnxNode *node) {
  Importer *importer = scope->importer;
  Arena *scratch = importer->scratch;
  const char *name = scope->call ? arena_printf(scratch, "%.200s/%s", scope->call->name, node->name) : node->name;
  count_node(importer);
  importer->module->origin = origin_of_source(importer->module, name, node->op_type);
  NodeState state = {.scope = scope,
                     .node = node,
                     .name = name,
                     .inputs = arena_new(scratch, const Datum *, node->input_count),
                     .outputs = arena_new(scratch, Datum, node->output_count),
                     .attributes_read = arena_new(scratch, bool, node->attribute_count)};
  for (int i = 0; i < node->input_count; ++i) state.inputs[i] = look_up(scope, node->inputs[i]);
  state.first_value = importer->module->value_count;
  state.first_atom = size_pool_atom_count(importer->module->sizes);
  Lowering lowering = {.g = scope->g,
                       .arena = importer->arena,
                       .op_type = node->op_type,
                       .opset = opset_of(importer->model, scope->function, node),
                       .input_count = node->input_count,
                       .output_count = node->output_count,
                       .state = &state};
  const OnnxFunction *function = model_find_function(importer->model, node);
  const ferrule_plugin *plugin = plugin_for(importer, node);
  if (plugin)
    lower_plugin(&lowering, plugin);
  else if (function)
    inline_function(&lowering, function);
  else
    run_operator(&lowering);
  define_outputs(&lowering);
}

void lower_node(Scope *scope, const OnnxNode *node) {
  Arena *scratch = scope->importer->scratch;
  Cleanup note;
  note_push(&note, arena_printf(scratch, "node '%s' (%s)", node->name, node->op_type));
  lower_unnoted(scope, node);
  cleanup_pop(&note);
}
