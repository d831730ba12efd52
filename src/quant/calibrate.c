// The steps of calibration, in order.
#include <math.h>
#include <unistd.h>

#include "base/parallel.h"
#include "passes/pass.h"
#include "passes/precision/source_facts.h"
#include "quant/calibrator.h"

// Stands for every tensor's range in an engine that is only for timing.
#define MADE_UP_LIMIT 16
// What an H100 sustains in FP16. Only the ratio of the two matters to the search.
#define MULTIPLY_ADDS_PER_US 3e8
#define BYTES_PER_US 2.5e6

const char *method_name(Method method) {
  static const char *const names[] = {"least-error", "min-max", "percentile", "entropy"};
  return names[method];
}

const char *goal_name(QuantGoal goal) {
  static const char *const names[] = {"none", "int8", "fp8", "best"};
  return names[goal];
}

// ---- Sites ----

static Site *site_for(Calibrator *c, const Layer *layer) {
  vec_each (site, &c->sites) {
    if (site->value == layer->node->inputs[0] && site->layers.items[0]->axis == layer->axis) return site;
  }
  vec_push(c->arena, &c->sites, (Site){.value = layer->node->inputs[0], .harm = NAN});
  return &c->sites.items[c->sites.count - 1];
}

// Between convolutions, a residual's bytes are much of the time. A transformer's stream is too delicate for 8 bits.
static bool shares_with_residuals(const Site *site) {
  int residuals = 0;
  for_each_use (use, site->value) residuals += is_residual_use(use);
  return site->layers.items[0]->node->op == OP_CONV && residuals &&
         residuals + site->layers.count == site->value->use_count;
}

static bool has_finite_weights(const Layer *layer) {
  float poison = 0;
  for (int64_t c = 0; c < layer->channels; ++c)
    for (int64_t column = 0; column < layer->columns; ++column)
      for (int64_t tap = 0; tap < layer->taps; ++tap) poison += layer_weight(layer, column, c, tap) * 0;
  return poison == 0;
}

static void check_weights(void *layers, int64_t index) {
  Layer *layer = (Layer *)layers + index;
  if (!layer->unfit && !has_finite_weights(layer)) layer->unfit = "its weights are not all finite";
}

static void find_sites(Calibrator *c) {
  const PassOptions pins = {.pins = c->request->pins, .pin_count = c->request->pin_count};
  const Table *survey = source_facts_collect(c->arena, c->module, &pins);
  c->layers = layers_find(c->arena, c->module);
  parallel_for(c->layers.all.count, check_weights, c->layers.all.items);
  vec_each (layer, &c->layers.all) {
    if (!layer->unfit && source_facts_of_node(survey, layer->node).pin) layer->unfit = "its precision is pinned";
    vec_each (site, &c->sites) {
      if (!layer->unfit && site->value == layer->node->inputs[0] && site->layers.items[0]->axis != layer->axis)
        layer->unfit = "another layer sums its input along another axis";
    }
    if (layer->unfit) continue;
    Site *site = site_for(c, layer);
    vec_push(c->arena, &site->layers, layer);
  }
  vec_each (site, &c->sites) site->residual = shares_with_residuals(site);
}

// 8 bits halve both the arithmetic and the traffic. The shapes are the engine's.
static void estimate_gains(Calibrator *c) {
  const Module *module = c->request->module;
  const Layers real = module == c->module ? c->layers : layers_find(c->arena, module);
  Bindings *bindings = bindings_create(c->arena);
  signature_bind_point(&module->signature, 0, POINT_OPT, bindings);
  vec_each (site, &c->sites) {
    vec_each (each, &site->layers) {
      const Layer *layer = table_get_string(&real.by_key, (*each)->key);
      int64_t inputs = 1, results = 1;
      if (layer) size_try_eval(shape_count(&layer->node->inputs[0]->shape), bindings, &inputs);
      if (layer) size_try_eval(shape_count(&layer->node->outputs[0]->shape), bindings, &results);
      const double depth = (double)((*each)->channels * (*each)->taps);
      const double bytes_saved = (site->residual ? 3 : 2) * (double)inputs + depth * (double)(*each)->columns;
      site->gain_us += (double)results * depth / MULTIPLY_ADDS_PER_US / 2 + bytes_saved / BYTES_PER_US;
    }
  }
}

// A calibration cache lists every tensor, since TensorRT quantises more of them.
static void gather_statistics(Calibrator *c, bool for_cache) {
  c->statistics = arena_new(c->arena, Statistics *, c->module->value_count);
  vec_each (site, &c->sites) {
    const Layer *layer = site->layers.items[0];
    c->statistics[site->value->id] = site->statistics = statistics_create(c->arena, layer->axis, layer->channels);
  }
  for_each_node (node, c->module->graph) {
    for (int i = 0; for_cache && i < node->output_count; ++i) {
      Value *value = node->outputs[i];
      if (value->name && value->type == DTYPE_F32 && !c->statistics[value->id] &&
          !value_is(beneath_views(value), OP_CONSTANT))
        c->statistics[value->id] = statistics_create(c->arena, -1, 1);
    }
  }
  observe_units(c);
}

// ---- Formats ----

typedef struct Proposing {
  Calibrator *c;
  Arena **arenas; // one for each site
} Proposing;

static void propose_site(void *argument, int64_t index) {
  const Proposing *p = argument;
  const QuantOptions *options = p->c->request->options;
  Site *site = &p->c->sites.items[index];
  site->format = site->reason ? FORMAT_WIDE : options->goal == GOAL_FP8 ? FORMAT_FP8 : FORMAT_INT8;
  if (site->format == FORMAT_WIDE) return;
  propose(p->arenas[index], site, site->format, options->method);
  if (options->goal != GOAL_BEST || site->limit || !p->c->request->may_choose_fp8) return;
  // FP8 is as fast, except that it leaves a residual wide.
  propose(p->arenas[index], site, FORMAT_FP8, options->method);
  if ((site->residual ? 2 : 1) * site->proposals[FORMAT_FP8].noise < site->proposals[FORMAT_INT8].noise)
    site->format = FORMAT_FP8;
}

static void choose_formats(Calibrator *c) {
  Proposing p = {c, arena_new(c->arena, Arena *, c->sites.count)};
  for (int i = 0; i < c->sites.count; ++i) p.arenas[i] = arena_child(c->arena);
  parallel_for(c->sites.count, propose_site, &p);
}

// ---- The result ----

static void add_note(Arena *arena, Calibration *result, const Layer *layer, LayerNote note) {
  if (note.reason) note.reason = arena_string(arena, note.reason);
  if (layer->node->origin.count)
    table_put_string(&result->notes, layer->node->origin.sources[0]->name, arena_copy(arena, &note, sizeof note));
}

static void write_result(Arena *arena, const Calibrator *c, Calibration *result) {
  result->notes.arena = arena;
  vec_each (layer, &c->layers.all) add_note(arena, result, layer, (LayerNote){layer->unfit, NAN, NAN});
  vec_each (site, &c->sites) {
    vec_each (layer, &site->layers)
      add_note(arena, result, *layer, (LayerNote){site->reason, site->harm, site->gain_us});
  }
  // By way of the engine's own form, so that what is built now is what a later build from the engine gets.
  json_t *list = json_own(arena, json_array());
  scheme_write(list, assemble(c->arena, c, NULL));
  result->scheme = scheme_read(arena, list);
  if (!c->units) return;
  const int64_t each = max_i64(c->units->rows_each, 1);
  result->held_out_rows = c->held_out.count * each;
  result->calibrated_rows = (c->units->count - c->held_out.count) * each;
}

static void judge_error(Calibrator *c, Calibration *result) {
  const QuantOptions *options = c->request->options;
  const bool budgeted = options->max_error > 0 || (options->goal == GOAL_BEST && c->units);
  if (budgeted && !c->held_out.count)
    fail(FERRULE_INVALID_ARGUMENT,
         "an accuracy budget needs at least two samples: one to calibrate on, and one to check with");
  if (budgeted) {
    result->max_error = options->max_error > 0 ? options->max_error : DEFAULT_MAX_ERROR;
    result->error = meet_budget(c, result->max_error);
  } else if (c->held_out.count) {
    result->error = measure_error(c, assemble(c->arena, c, NULL), c->held_out.count, c->request->reporter);
  }
}

Calibration *calibrate(Arena *arena, const QuantRequest *request) {
  const QuantOptions *options = request->options;
  Calibrator c = {.arena = arena_open(), .request = request, .module = request->module};
  Calibration *result = arena_new(arena, Calibration, 1);
  *result = (Calibration){.scales_from = "timing-only", .error = NAN, .max_error = NAN};
  const bool sampled = sample_count(request->samples) > 0;
  const bool cached = options->cache && (!sampled || !access(options->cache, F_OK));
  if (sampled) {
    c.units = units_create(c.arena, request);
    c.module = c.units->module;
    result->scales_from = "samples";
    result->method = cached ? NULL : method_name(options->method);
  }
  find_sites(&c);
  estimate_gains(&c);
  if (cached) {
    cache_read(&c, options->cache);
    result->scales_from = "cache";
  }
  if (sampled) gather_statistics(&c, options->cache && !cached);
  if (options->cache && !cached) cache_write(&c, options->cache);
  vec_each (site, &c.sites) {
    if (!sampled && !cached) site->limit = MADE_UP_LIMIT;
  }
  choose_formats(&c);
  judge_error(&c, result);
  write_result(arena, &c, result);
  arena_close(c.arena);
  return result;
}
