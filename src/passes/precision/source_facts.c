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

const Table *source_facts_collect(Arena *arena, const Module *module, const PassOptions *options) {
  const FactCollector survey = {arena_new(arena, Table, 1), options, arena_new(arena, bool, options->pin_count)};
  survey.facts->arena = arena;
  survey_graph(&survey, module->graph);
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
    if (!all.declared) all.declared = facts->declared;
    if (facts->pin && (!all.pin || facts->pin->precision < all.pin->precision)) all.pin = facts->pin;
    if (facts->unfit && !all.unfit) {
      all.unfit = facts->unfit;
      all.magnitude = facts->magnitude;
    }
  }
  return all;
}
