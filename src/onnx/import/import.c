// Imports a model: lowers its main graph, and does so again for as long as that narrows the inputs' dimensions.
#include "onnx/import/importer.h"
#include "onnx/operators/table.h"

enum { NODES_PER_PROGRESS = 4096, MOST_ROUNDS = 8 };

// ---- The main graph, which goes on past an unsupported node to find the others ----

typedef struct Step {
  Scope *scope;
  const OnnxGraph *graph;
  int next;
} Step;

static bool can_be_lowered(Scope *scope, const OnnxNode *node) {
  if (!scope->importer->problems.count) return true;
  if (table_get_pointer(&scope->importer->listed, node)) return false;
  for (int i = 0; i < node->input_count; ++i)
    if (scope_has_lost(scope, node->inputs[i])) return false;
  // Its bodies may read what is lost, or hold what is already listed.
  if (model_find_function(scope->importer->model, node)) return false;
  for (int i = 0; i < node->attribute_count; ++i)
    if (node->attributes[i].graph) return false;
  return true;
}

static void lower_if_possible(void *argument) {
  Step *step = argument;
  if (can_be_lowered(step->scope, &step->graph->nodes[step->next]))
    step->next = lower_or_fork(step->scope, step->graph, step->next, lower_unnoted);
}

// Returns the position of the next node to lower.
static int lower_main_node(Scope *scope, const OnnxGraph *graph, int position) {
  const OnnxNode *node = &graph->nodes[position];
  Step step = {scope, graph, position};
  Error error;
  if (!attempt(lower_if_possible, &step, &error)) {
    if (error.status != FERRULE_UNSUPPORTED) {
      report_problems(scope->importer);
      fail(error.status, "node '%s' (%s): %s", node->name, node->op_type, error.message);
    }
    list_node_problem(scope->importer, node, error.message);
  }
  if (step.next > position) return step.next;
  for (int i = 0; i < node->output_count; ++i) scope_define_lost(scope, node->outputs[i]);
  return position + 1;
}

static void lower_main_graph(Importer *importer, Entrances *entrances) {
  const OnnxGraph *graph = &importer->model->graph;
  Scope scope = open_scope(importer, importer->module->graph, graph, NULL);
  const Datum *inputs = import_inputs(importer, entrances);
  for (int i = 0; i < graph->input_count; ++i) scope_define(&scope, graph->inputs[i].name, inputs[i]);
  for (int i = 0; i < graph->node_count; i = lower_main_node(&scope, graph, i))
    if ((i + 1) % NODES_PER_PROGRESS == 0) report_progress(importer->options->reporter, "import", i, graph->node_count);
  report_problems(importer);
  importer->module->origin = (Origin){0};
  Datum *outputs = arena_new(importer->scratch, Datum, graph->output_count);
  for (int i = 0; i < graph->output_count; ++i) outputs[i] = graph_result(&scope, graph->outputs[i].name);
  export_outputs(importer, outputs);
}

Importer importer_create(Arena *arena, Arena *scratch, const OnnxModel *model, const ImportOptions *options) {
  return (Importer){.arena = arena,
                    .scratch = scratch,
                    .model = model,
                    .options = options,
                    .module = module_create(arena),
                    .operators = operator_index(scratch),
                    .facts.arena = scratch,
                    .presumed.arena = scratch,
                    .selections.arena = scratch,
                    .fixed_inputs.arena = scratch,
                    .last_uses.arena = scratch,
                    .kinds_listed.arena = scratch,
                    .listed.arena = scratch};
}

// ---- Rounds ----

void importer_log(Importer *importer, ferrule_log_level level, const char *message) {
  if (importer->said && table_get_string(importer->said, message)) return;
  if (importer->said) table_put_string(importer->said, message, importer->said);
  report_log(importer->options->reporter, level, "%s", message);
}

static void free_arena(void *arena) { arena_free(arena); }

static Module *import_in_rounds(Arena *arena, Arena *lasting, const OnnxModel *model, const ImportOptions *options) {
  Entrances *entrances = NULL;
  Table said = {.arena = lasting};
  for (int round = 1;; ++round) {
    Arena *own = arena_open(), *scratch = arena_open();
    Importer importer = importer_create(own, scratch, model, options);
    importer.said = &said;
    survey_model(&importer);
    for (int i = 0; i < model->graph.input_count; ++i)
      if (model->graph.inputs[i].type.refusal) report_problems(&importer);
    if (!entrances) entrances = entrances_create(lasting, model, options);
    lower_main_graph(&importer, entrances);
    const bool again = round < MOST_ROUNDS && (fit_dimensions(entrances, importer.module, &importer.presumed) ||
                                               fit_tuned_shapes(entrances, importer.module));
    arena_close(scratch);
    if (again) {
      arena_close(own);
      continue;
    }
    entrances_report(entrances, &importer.module->signature);
    if (options->fixed) *options->fixed = (TensorSet){importer.fixed.items, importer.fixed.count};
    arena_keep(own);
    arena_defer(arena, free_arena, own);
    return importer.module;
  }
}

Module *onnx_import(Arena *arena, const OnnxModel *model, const ImportOptions *options) {
  static const ImportOptions defaults = {0};
  Arena *lasting = arena_open();
  Cleanup note;
  note_push(&note, model->name);
  Module *module = import_in_rounds(arena, lasting, model, options ? options : &defaults);
  cleanup_pop(&note);
  arena_close(lasting);
  return module;
}
