// Finds all of a model's unsupported parts, so that they are reported together.
#include <stdio.h>

#include "onnx/import/importer.h"
#include "onnx/operators/table.h"

// An error message has room for so much.
enum { MOST_LISTED_BYTES = 3400, MOST_VALUES_FIRST = 8 };

typedef struct Extent {
  int64_t nodes; // with functions inlined
  int depth;
} Extent;

typedef struct SupportCheck {
  Importer *importer;
  Table functions; // OnnxFunction -> Extent, whose depth is 0 while it is being surveyed
} SupportCheck;

void list_node_problem(Importer *importer, const OnnxNode *node, const char *reason) {
  Arena *scratch = importer->scratch;
  const char *kind = arena_printf(scratch, "%s %s", node->op_type, reason);
  const char *line = arena_printf(scratch, "node '%.100s' (%.100s): %.1000s", node->name, node->op_type, reason);
  vec_push(scratch, &importer->problems, (Problem){line, table_get_string(&importer->kinds_listed, kind) != NULL});
  table_put_string(&importer->kinds_listed, kind, kind);
  table_put_pointer(&importer->listed, node, node);
}

// Repeats come last, so that they cannot crowd out another reason.
void report_problems(const Importer *importer) {
  const int count = importer->problems.count;
  if (!count) return;
  if (count == 1) fail(FERRULE_UNSUPPORTED, "%s", importer->problems.items[0].line);
  Text lines = {.arena = importer->scratch};
  int unlisted = count;
  for (int repeats = 0; repeats < 2; ++repeats)
    vec_each (problem, &importer->problems) {
      if (problem->repeat != repeats) continue;
      char line[MOST_LISTED_BYTES];
      snprintf(line, sizeof line, "%s", problem->line);
      message_escape(line, sizeof line, false);
      if (lines.length + strlen(line) > MOST_LISTED_BYTES) continue;
      text_printf(&lines, "\n  %s", line);
      --unlisted;
    }
  if (unlisted) text_printf(&lines, "\n  and %d more", unlisted);
  fail(FERRULE_UNSUPPORTED, "%d parts of the model are not supported:%s", count, text_string(&lines));
}

int opset_of(const OnnxModel *model, const OnnxFunction *function, const OnnxNode *node) {
  if (node->opset) return node->opset;
  const int *version = function ? table_get_string(&function->opsets, node->domain) : NULL;
  if (!version) version = table_get_string(&model->opsets, node->domain);
  if (!version && !*node->domain)
    fail(FERRULE_INVALID_MODEL, "the model names no opset for the default domain, to which %s belongs", node->op_type);
  return version ? *version : 1;
}

static Extent survey_graph(SupportCheck *survey, const OnnxGraph *graph, const OnnxFunction *function, int depth);

static Extent survey_function(SupportCheck *survey, const OnnxFunction *function, int depth) {
  Extent *extent = table_get_pointer(&survey->functions, function);
  if (extent && !extent->depth) fail(FERRULE_INVALID_MODEL, "the function '%s' calls itself", function->name);
  if (extent) return *extent;
  extent = arena_new(survey->functions.arena, Extent, 1);
  table_put_pointer(&survey->functions, function, extent);
  *extent = survey_graph(survey, &function->body, function, depth);
  return *extent;
}

static void include(Extent *whole, Extent part) {
  whole->nodes += part.nodes;
  if (part.depth >= whole->depth) whole->depth = part.depth + 1;
}

static void survey_operator(Importer *importer, const OnnxNode *node, const OnnxFunction *function) {
  const char *reason;
  const int opset = opset_of(importer->model, function, node);
  if (!operator_find(&importer->operators, node->domain, node->op_type, opset, &reason))
    list_node_problem(importer, node, reason);
}

static Extent survey_graph(SupportCheck *survey, const OnnxGraph *graph, const OnnxFunction *function, int depth) {
  Extent extent = {graph->node_count, 1};
  for (int i = 0; i < graph->node_count && depth <= MOST_NESTING && extent.nodes <= MOST_NODES; ++i) {
    const OnnxNode *node = &graph->nodes[i];
    if (plugin_for(survey->importer, node)) continue;
    const OnnxFunction *callee = model_find_function(survey->importer->model, node);
    if (callee)
      include(&extent, survey_function(survey, callee, depth + 1));
    else
      survey_operator(survey->importer, node, function);
    for (int a = 0; a < node->attribute_count; ++a)
      if (node->attributes[a].graph)
        include(&extent, survey_graph(survey, node->attributes[a].graph, function, depth + 1));
  }
  if (depth + extent.depth - 1 > MOST_NESTING)
    fail(FERRULE_LIMIT_EXCEEDED, "graphs and functions nest more than %d deep", MOST_NESTING);
  if (extent.nodes > MOST_NODES)
    fail(FERRULE_LIMIT_EXCEEDED, "with its functions inlined, the model has more than %d nodes", MOST_NODES);
  return extent;
}

static void survey_values(Importer *importer, const char *role, const OnnxValue *values, int count) {
  for (int i = 0; i < count; ++i) {
    if (!values[i].type.refusal) continue;
    const char *line = arena_printf(importer->scratch, "%s '%.100s': %s", role, values[i].name, values[i].type.refusal);
    vec_push(importer->scratch, &importer->problems, (Problem){line, i >= MOST_VALUES_FIRST});
  }
}

void survey_model(Importer *importer) {
  const OnnxGraph *graph = &importer->model->graph;
  SupportCheck survey = {importer, {.arena = importer->scratch}};
  survey_values(importer, "input", graph->inputs, graph->input_count);
  survey_values(importer, "output", graph->outputs, graph->output_count);
  importer->node_count = survey_graph(&survey, graph, NULL, 1).nodes;
}
