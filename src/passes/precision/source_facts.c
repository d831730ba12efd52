#include "passes/precision/source_facts.h"

typedef struct FactCollector {
  Table *facts;
  const PassOptions *options;
  bool *pin_matched;
} FactCollector;

const double *magnitude_of(const PassOptions *options, const Value *value) {
  return options->magnitudes && value->name ? table_get_string(options->magnitudes, value->name) : NULL;
}

// Only * is special, since names hold brackets and the like.
static bool matches(const char *pattern, const char *name) {
  const char *after_star = NULL, *retry = NULL;
  while (*name) {
    if (*pattern == '*') {
      after_star = ++pattern;
      retry = name;
    } else if (*pattern == *name) {
      ++pattern;
      ++name;
    } else if (after_star) {
      pattern = after_star;
      name = ++retry;
    } else {
      return false;
    }
  }
  return !pattern[strspn(pattern, "*")];
}

static SourceFacts *facts_of(const FactCollector *survey, const Source *source) {
  SourceFacts *facts = table_get_pointer(survey->facts, source);
  if (facts) return facts;
  facts = arena_new(survey->facts->arena, SourceFacts, 1);
  table_put_pointer(survey->facts, source, facts);
  for (int i = 0; i < survey->options->pin_count; ++i) {
    const PrecisionPin *pin = &survey->options->pins[i];
    if (!matches(pin->pattern, source->name)) continue;
    facts->pin = pin;
    survey->pin_matched[i] = true;
  }
  return facts;
}

static void note_value(const FactCollector *survey, SourceFacts *facts, const Value *value) {
  if (value->type != DTYPE_F32 || value_is(value, OP_CONSTANT)) return;
  if (value->storage != value->type) facts->declared = value->storage;
  const double *magnitude = magnitude_of(survey->options, value);
  if (!magnitude || !is_unfit_for_f16(*magnitude)) return;
  facts->unfit = value->name;
  facts->magnitude = *magnitude;
}

static void survey_graph(const FactCollector *survey, const Graph *graph) {
  for_each_node (node, graph) {
    for (int i = 0; i < node->origin.count; ++i) {
      SourceFacts *facts = facts_of(survey, node->origin.sources[i]);
      for (int j = 0; j < node->output_count; ++j) note_value(survey, facts, node->outputs[j]);
    }
    for (int i = 0; i < 2 && node->bodies[i]; ++i) survey_graph(survey, node->bodies[i]);
  }
}

// How a value leads to a size: by being read, through a sum, or through a rounding and then a sum.
enum { LEADS_TO_READ = 1, LEADS_TO_SUM = 2, LEADS_TO_ROUNDING = 4 };

static unsigned lead_of_inputs(const Node *node, unsigned lead) {
  if (node->op == OP_READ) return LEADS_TO_READ;
  if (lead & LEADS_TO_ROUNDING) return LEADS_TO_ROUNDING;
  if (!lead || !node->input_count) return 0;
  const bool rounds = node_is_map(node, SCALAR_FLOOR) || node_is_map(node, SCALAR_CEIL) ||
                      node_is_map(node, SCALAR_ROUND) ||
                      (node_is_map(node, SCALAR_CAST) && dtype_is_integer(node->outputs[0]->type));
  if (lead & LEADS_TO_SUM && rounds && dtype_is_float(node->inputs[0]->type)) return LEADS_TO_ROUNDING;
  if (node->op == OP_SCAN || node->op == OP_REDUCE)
    return (node->op == OP_SCAN ? node->as.scan.kind : node->as.reduce.kind) == REDUCE_SUM ? LEADS_TO_SUM : lead;
  return node->op == OP_MAP || node->op == OP_VIEW || node->op == OP_GATHER || node->op == OP_CONCAT ||
                 node->op == OP_PAD
             ? lead
             : 0;
}

static void mark_durations(const FactCollector *survey, const Node *node) {
  for (int i = 0; i < node->origin.count; ++i) facts_of(survey, node->origin.sources[i])->sets_durations = true;
  for (int b = 0; b < 2 && node->bodies[b]; ++b)
    for_each_node (inner, node->bodies[b]) mark_durations(survey, inner);
}

// A text-to-speech model rounds each phoneme's duration and adds the results up. Among hundreds, FP16 or TF32 would
// round one the other way, which shifts all the later sound and changes the output's shape. So the nodes that predict
// the durations run in FP32.
static void find_durations(const FactCollector *survey, const Graph *graph, uint8_t *leads) {
  for_each_node_backwards (node, graph) {
    for (int b = 0; b < 2 && node->bodies[b]; ++b) find_durations(survey, node->bodies[b], leads);
    unsigned lead = 0;
    for (int i = 0; i < node->output_count; ++i) lead |= leads[node->outputs[i]->id];
    if (lead & LEADS_TO_ROUNDING) mark_durations(survey, node);
    lead = lead_of_inputs(node, lead);
    for (int i = 0; i < node->input_count; ++i)
      if (node->inputs[i]->type != DTYPE_BOOL || lead == LEADS_TO_ROUNDING) leads[node->inputs[i]->id] |= (uint8_t)lead;
  }
}

const Table *source_facts_collect(Arena *arena, const Module *module, const PassOptions *options) {
  const FactCollector survey = {arena_new(arena, Table, 1), options, arena_new(arena, bool, options->pin_count)};
  survey.facts->arena = arena;
  survey_graph(&survey, module->graph);
  find_durations(&survey, module->graph, arena_new(arena, uint8_t, module->value_count));
  for (int i = 0; i < options->pin_count; ++i)
    if (!survey.pin_matched[i] && !options->pins[i].optional)
      fail(FERRULE_INVALID_ARGUMENT, "cannot pin the precision of '%s': no node that computes anything has such a name",
           options->pins[i].pattern);
  return survey.facts;
}

SourceFacts source_facts_of_node(const Table *survey, const Node *node) {
  SourceFacts all = {0};
  for (int i = 0; i < node->origin.count; ++i) {
    const SourceFacts *facts = table_get_pointer(survey, node->origin.sources[i]);
    if (!facts) continue;
    all.sets_durations |= facts->sets_durations;
    if (!all.declared) all.declared = facts->declared;
    if (facts->pin && (!all.pin || facts->pin->precision < all.pin->precision)) all.pin = facts->pin;
    if (facts->unfit && !all.unfit) {
      all.unfit = facts->unfit;
      all.magnitude = facts->magnitude;
    }
  }
  return all;
}
