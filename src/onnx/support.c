// Finds all of a model's unsupported parts, so that they are reported together.
#include "onnx/importer.h"
#include "onnx/operators.h"

// An error message has room for so much.
enum { MOST_LISTED_BYTES = 3400 };

typedef struct Extent {
  int64_t nodes; // with functions inlined
  int depth;
} Extent;

typedef struct Survey {
  Importer *importer;
  Table functions; // OnnxFunction -> Extent, whose depth is 0 while it is being surveyed
  Table reasons;   // those listed so far, for each operator
  Vec(const char *) repeats;
} Survey;

static void list_problem(Importer *importer, const char *line) {
  if (importer->problems.length + strlen(line) < MOST_LISTED_BYTES)
    text_printf(&importer->problems, "\n  %s", line);
  else
    ++importer->unlisted_count;
  ++importer->problem_count;
}

static const char *node_problem(Importer *importer, const OnnxNode *node, const char *reason) {
  table_put_pointer(&importer->listed, node, node);
  return arena_printf(importer->scratch, "node '%.100s' (%.100s): %s", node->name, node->op_type, reason);
}

void list_node_problem(Importer *importer, const OnnxNode *node, const char *reason) {
  list_problem(importer, node_problem(importer, node, reason));
}

void report_problems(const Importer *importer) {
  if (!importer->problem_count) return;
  const char *lines = text_string(&importer->problems);
  if (importer->problem_count == 1 && *lines) fail(FERRULE_UNSUPPORTED, "%s", lines + strlen("\n  "));
  fail(FERRULE_UNSUPPORTED, "%d parts of the model are not supported:%s%s", importer->problem_count, lines,
       importer->unlisted_count ? arena_printf(importer->scratch, "\n  and %d more", importer->unlisted_count) : "");
}

int opset_of(const OnnxModel *model, const OnnxFunction *function, const OnnxNode *node) {
  const int *version = function ? table_get_string(&function->opsets, node->domain) : NULL;
  if (!version) version = table_get_string(&model->opsets, node->domain);
  if (!version && !*node->domain)
    fail(FERRULE_INVALID_MODEL, "the model names no opset for the default domain, to which %s belongs", node->op_type);
  return version ? *version : 1;
}

static Extent survey_graph(Survey *survey, const OnnxGraph *graph, const OnnxFunction *function, int depth);

static Extent survey_function(Survey *survey, const OnnxFunction *function, int depth) {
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

// The first node with each reason is listed at once. The repeats wait, so that they cannot crowd out another reason.
static void survey_operator(Survey *survey, const OnnxNode *node, const OnnxFunction *function) {
  Importer *importer = survey->importer;
  const char *reason;
  const int opset = opset_of(importer->model, function, node);
  if (operator_find(&importer->operators, node->domain, node->op_type, opset, &reason)) return;
  const char *key = arena_printf(importer->scratch, "%s %s", node->op_type, reason);
  if (table_get_string(&survey->reasons, key))
    vec_push(importer->scratch, &survey->repeats, node_problem(importer, node, reason));
  else
    list_node_problem(importer, node, reason);
  table_put_string(&survey->reasons, key, key);
}

static Extent survey_graph(Survey *survey, const OnnxGraph *graph, const OnnxFunction *function, int depth) {
  Extent extent = {graph->node_count, 1};
  for (int i = 0; i < graph->node_count && depth <= MOST_NESTING && extent.nodes <= MOST_NODES; ++i) {
    const OnnxNode *node = &graph->nodes[i];
    const OnnxFunction *callee = model_find_function(survey->importer->model, node);
    if (callee)
      include(&extent, survey_function(survey, callee, depth + 1));
    else
      survey_operator(survey, node, function);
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
  for (int i = 0; i < count; ++i)
    if (values[i].type.refusal)
      list_problem(importer,
                   arena_printf(importer->scratch, "%s '%.100s': %s", role, values[i].name, values[i].type.refusal));
}

void survey_model(Importer *importer) {
  const OnnxGraph *graph = &importer->model->graph;
  Survey survey = {importer, {.arena = importer->scratch}, {.arena = importer->scratch}, {0}};
  survey_values(importer, "input", graph->inputs, graph->input_count);
  survey_values(importer, "output", graph->outputs, graph->output_count);
  survey_graph(&survey, graph, NULL, 1);
  vec_each (line, &survey.repeats) list_problem(importer, *line);
}
