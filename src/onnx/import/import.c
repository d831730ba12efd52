// Walks the model's graphs and functions, and runs each node's lowering.
#include <inttypes.h>

#include "onnx/import/importer.h"
#include "onnx/operators/table.h"

// A loop's body is lowered again until its shapes settle, so nested loops multiply the work.
enum { SPARE_STEPS = 50000, STEPS_PER_NODE = 20, NODES_PER_PROGRESS = 4096 };

typedef struct Name {
  Datum datum;
  const OnnxTensor *initializer; // until it is first read
  bool absent;                   // a function's input that the call left out
  bool lost;                     // it comes from an unsupported node
} Name;

static void define(Scope *scope, const char *name, Name meaning) {
  table_put_string(&scope->names, name, arena_copy(scope->names.arena, &meaning, sizeof meaning));
}

static Name *find_name(Scope **scope, const char *name) {
  for (; *scope; *scope = (*scope)->parent) {
    Name *found = table_get_string(&(*scope)->names, name);
    if (found) return found;
  }
  fail(FERRULE_INVALID_MODEL, "'%s' is read, but nothing defines it", name);
}

// NULL for an absent input.
static const Datum *look_up(Scope *scope, const char *name) {
  if (!*name) return NULL;
  Name *found = find_name(&scope, name);
  if (found->initializer) {
    Arena *arena = scope->importer->arena;
    const HostTensor tensor = tensor_decode(arena, found->initializer);
    Value *constant = constant_of(scope->g, &tensor);
    constant->name = constant->node->as.constant.name = arena_string(arena, name);
    *found = (Name){.datum = tensor_datum(widen_half(scope->g, constant), tensor.type)};
  }
  return found->absent ? NULL : &found->datum;
}

static Scope open_scope(Importer *importer, Graph *g, const OnnxGraph *graph, const Scope *around) {
  Scope scope = {
      .importer = importer, .g = g, .names.arena = importer->scratch, .depth = around ? around->depth + 1 : 1};
  if (scope.depth > MOST_NESTING)
    fail(FERRULE_LIMIT_EXCEEDED, "graphs and functions nest more than %d deep", MOST_NESTING);
  for (int i = 0; i < graph->initializer_count; ++i)
    define(&scope, graph->initializers[i].name, (Name){.initializer = &graph->initializers[i]});
  return scope;
}

static void lower_node(Scope *scope, const OnnxNode *node);

static void lower_nodes(Scope *scope, const OnnxGraph *graph) {
  Module *module = scope->importer->module;
  const Origin origin = module->origin;
  for (int i = 0; i < graph->node_count; ++i) lower_node(scope, &graph->nodes[i]);
  module->origin = origin;
}

static Datum graph_result(Scope *scope, const char *name) {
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
  // Inputs past those given can only be initializers, which older files list too.
  int needed = graph->input_count;
  while (needed > input_count && table_get_string(&scope.names, graph->inputs[needed - 1].name)) --needed;
  if (needed != input_count || graph->output_count != output_count)
    fail(FERRULE_INVALID_MODEL, "the subgraph has %d inputs and %d outputs, but should have %d and %d", needed,
         graph->output_count, input_count, output_count);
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
  scope.call = l->state;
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

static void count_node(Importer *importer) {
  if (++importer->nodes_lowered > SPARE_STEPS + STEPS_PER_NODE * importer->node_count)
    fail(FERRULE_LIMIT_EXCEEDED,
         "importing the model takes too long: its loops nest too deep for the shapes that they change");
}

static void lower_unnoted(Scope *scope, const OnnxNode *node, const char *name) {
  Importer *importer = scope->importer;
  Arena *scratch = importer->scratch;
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
  Lowering lowering = {.g = scope->g,
                       .arena = importer->arena,
                       .op_type = node->op_type,
                       .opset = opset_of(importer->model, scope->function, node),
                       .input_count = node->input_count,
                       .output_count = node->output_count,
                       .state = &state};
  const OnnxFunction *function = model_find_function(importer->model, node);
  const ferrule_plugin *plugin = plugin_find(node->domain, node->op_type);
  if (plugin)
    lower_plugin(&lowering, plugin);
  else if (function)
    inline_function(&lowering, function);
  else
    run_operator(&lowering);
  define_outputs(&lowering);
}

static void lower_node(Scope *scope, const OnnxNode *node) {
  Arena *scratch = scope->importer->scratch;
  Cleanup note;
  note_push(&note, arena_printf(scratch, "node '%s' (%s)", node->name, node->op_type));
  lower_unnoted(scope, node,
                scope->call ? arena_printf(scratch, "%.200s/%s", scope->call->name, node->name) : node->name);
  cleanup_pop(&note);
}

// ---- The main graph, which goes on past an unsupported node to find the others ----

typedef struct Step {
  Scope *scope;
  const OnnxNode *node;
  bool lowered;
} Step;

static bool is_lost(Scope *scope, const char *name) { return *name && find_name(&scope, name)->lost; }

static void lower_if_possible(void *argument) {
  Step *step = argument;
  const OnnxNode *node = step->node;
  if (step->scope->importer->problems.count) {
    if (table_get_pointer(&step->scope->importer->listed, node)) return;
    for (int i = 0; i < node->input_count; ++i)
      if (is_lost(step->scope, node->inputs[i])) return;
    // Its bodies may read what is lost, or hold what is already listed.
    if (model_find_function(step->scope->importer->model, node)) return;
    for (int i = 0; i < node->attribute_count; ++i)
      if (node->attributes[i].graph) return;
  }
  lower_unnoted(step->scope, node, node->name);
  step->lowered = true;
}

static void lower_main_node(Scope *scope, const OnnxNode *node) {
  Step step = {scope, node, false};
  Error error;
  if (!attempt(lower_if_possible, &step, &error)) {
    if (error.status != FERRULE_UNSUPPORTED) {
      report_problems(scope->importer);
      fail(error.status, "node '%s' (%s): %s", node->name, node->op_type, error.message);
    }
    list_node_problem(scope->importer, node, error.message);
  }
  for (int i = 0; i < node->output_count && !step.lowered; ++i) define(scope, node->outputs[i], (Name){.lost = true});
}

static void lower_main_graph(Importer *importer) {
  const OnnxGraph *graph = &importer->model->graph;
  for (int i = 0; i < graph->input_count; ++i)
    if (graph->inputs[i].type.refusal) report_problems(importer);
  Scope scope = open_scope(importer, importer->module->graph, graph, NULL);
  const Datum *inputs = import_inputs(importer);
  for (int i = 0; i < graph->input_count; ++i) define(&scope, graph->inputs[i].name, (Name){.datum = inputs[i]});
  for (int i = 0; i < graph->node_count; ++i) {
    if ((i + 1) % NODES_PER_PROGRESS == 0) report_progress(importer->options->reporter, "import", i, graph->node_count);
    lower_main_node(&scope, &graph->nodes[i]);
  }
  report_problems(importer);
  importer->module->origin = (Origin){0};
  Datum *outputs = arena_new(importer->scratch, Datum, graph->output_count);
  for (int i = 0; i < graph->output_count; ++i) outputs[i] = graph_result(&scope, graph->outputs[i].name);
  export_outputs(importer, outputs);
}

Module *onnx_import(Arena *arena, const OnnxModel *model, const ImportOptions *options) {
  static const ImportOptions defaults = {0};
  Arena *scratch = arena_open();
  Importer importer = {.arena = arena,
                       .scratch = scratch,
                       .model = model,
                       .options = options ? options : &defaults,
                       .module = module_create(arena),
                       .operators = operator_index(scratch),
                       .facts.arena = scratch,
                       .fixed_inputs.arena = scratch,
                       .kinds_listed.arena = scratch,
                       .listed.arena = scratch};
  Cleanup note;
  note_push(&note, model->name);
  survey_model(&importer);
  lower_main_graph(&importer);
  cleanup_pop(&note);
  if (importer.options->fixed) *importer.options->fixed = (TensorSet){importer.fixed.items, importer.fixed.count};
  arena_close(scratch);
  return importer.module;
}
