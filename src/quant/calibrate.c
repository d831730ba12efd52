// The steps of calibration, in order.
#include <math.h>
#include <unistd.h>

#include "base/parallel.h"
#include "passes/pass.h"
#include "passes/precision/source_facts.h"
#include "quant/calibrator.h"

// The range that every tensor is given in an engine that is built only for timing.
#define MADE_UP_LIMIT 16
// A given range that causes this much error in its own tensor cannot have been measured on this model, since no
// calibration method comes near it.
#define MISFIT 0.4
enum { MOST_GATED_COLUMNS = 320 };

const char *method_name(Method method) {
  static const char *const names[] = {"least-error", "min-max", "percentile", "entropy"};
  return names[method];
}

const char *goal_name(QuantGoal goal) {
  static const char *const names[] = {"none", "int8", "fp8", "best"};
  return names[goal];
}

// ---- Sites ----

static bool shares_input(const Site *site, const Layer *layer) {
  return site->value == layer->node->inputs[0] && !layer->scores && !site_is_attention(site);
}

static Site *site_for(Calibrator *c, const Layer *layer) {
  vec_each (site, &c->sites) {
    if (shares_input(site, layer) && site->layers.items[0]->axis == layer->axis) return site;
  }
  vec_push(c->arena, &c->sites, (Site){.value = layer->node->inputs[0], .harm = NAN});
  return &c->sites.items[c->sites.count - 1];
}

// True if residual additions should read the site's quantised values too. Between convolutions, reading the residual
// takes much of the time, so that pays. A transformer's residual stream loses too much accuracy in 8 bits.
static bool shares_with_residuals(const Site *site) {
  int residuals = 0;
  for_each_use (use, site->value) residuals += is_residual_use(use);
  return site->layers.items[0]->node->op == OP_CONV && residuals &&
         residuals + site->layers.count == site->value->use_count;
}

static bool has_finite_weights(const Layer *layer) {
  float poison = 0;
  for (int64_t c = 0; c < layer->depth; ++c)
    for (int64_t column = 0; column < layer->columns; ++column)
      for (int64_t tap = 0; tap < layer->taps; ++tap) poison += layer_weight(layer, column, c, tap) * 0;
  return poison == 0;
}

static void check_weights(void *layers, int64_t index) {
  Layer *layer = (Layer *)layers + index;
  if (!layer->unfit && !layer->scores && !has_finite_weights(layer)) layer->unfit = "its weights are not all finite";
}

// Returns why an attention stays in floats, or NULL. `real` is filled in on first use.
static const char *judge_attention(const Calibrator *c, const Layer *layer, Layers *real) {
  if (c->request->options->goal == GOAL_INT8) return "attention has no INT8 kernel";
  if (!(c->request->abilities & ABILITY_FP8_ATTENTION)) return "FP8 attention needs the Hopper tier";
  if (!real->all.count) *real = real_layers(c);
  return attention_gain(c, real, layer) > 0 ? NULL : "with heads this small or keys this few, FP16 attention is faster";
}

static void find_sites(Calibrator *c) {
  const PassOptions pins = {.pins = c->request->pins, .pin_count = c->request->pin_count};
  const Table *survey = source_facts_collect(c->arena, c->module, &pins);
  c->layers = layers_find(c->arena, c->module);
  parallel_for(c->layers.all.count, check_weights, c->layers.all.items);
  Layers real = {0};
  vec_each (layer, &c->layers.all) {
    if (!layer->unfit && layer->scores) layer->unfit = judge_attention(c, layer, &real);
    if (!layer->unfit && layer_reads_picture(layer) && c->request->options->goal == GOAL_FP8)
      layer->unfit = "with so few input channels, FP16 is faster than FP8";
    if (!layer->unfit && source_facts_of_node(survey, layer->node).pin) layer->unfit = "its precision is pinned";
    vec_each (site, &c->sites) {
      if (!layer->unfit && shares_input(site, layer) && site->layers.items[0]->axis != layer->axis)
        layer->unfit = "another layer sums its input along another axis";
    }
    if (layer->unfit) continue;
    Site *site = site_for(c, layer);
    vec_push(c->arena, &site->layers, layer);
  }
  vec_each (site, &c->sites) site->residual = shares_with_residuals(site);
}

static Statistics *some_statistics(Calibrator *c, const Value *value) {
  if (!c->statistics[value->id]) c->statistics[value->id] = statistics_create(c->arena, -1, 1);
  return c->statistics[value->id];
}

// A calibration cache lists every tensor, since TensorRT quantises more of them.
static void prepare_statistics(Calibrator *c, bool for_cache) {
  c->statistics = arena_new(c->arena, Statistics *, c->module->value_count);
  vec_each (site, &c->sites) {
    const Layer *layer = site->layers.items[0];
    if (layer->scores) continue;
    c->statistics[site->value->id] = site->statistics = statistics_create(c->arena, layer->axis, layer->channels);
    const Value *ungated = layer_ungated_input(layer);
    if (ungated) c->statistics[ungated->id] = site->ungated = statistics_create(c->arena, layer->axis, layer->channels);
  }
  vec_each (site, &c->sites) {
    if (!site_is_attention(site)) continue;
    site->statistics = some_statistics(c, site->value);
    site->key_statistics = some_statistics(c, site->layers.items[0]->node->inputs[1]);
  }
  for_each_node (node, c->module->graph) {
    for (int i = 0; for_cache && i < node->output_count; ++i) {
      Value *value = node->outputs[i];
      if (value->name && value->type == DTYPE_F32 && !c->statistics[value->id] &&
          !value_is(beneath_views(value), OP_CONSTANT))
        c->statistics[value->id] = statistics_create(c->arena, -1, 1);
    }
  }
}

// ---- Given scales ----

static void read_given_scales(Calibrator *c, bool cached) {
  const QuantOptions *options = c->request->options;
  if (cached) cache_read(c, options->cache);
  const Table names = options->ranges.count ? onnx_tensor_names(c->arena, c->request->model) : (Table){0};
  vec_each (range, &options->ranges) {
    if (!table_get_string(&names, range->tensor))
      fail(FERRULE_INVALID_ARGUMENT, "dynamic_range: the model has no tensor '%s'", range->tensor);
    table_put_string(&c->given, range->tensor,
                     arena_copy(c->arena, &(GivenScale){range->limit, 0}, sizeof(GivenScale)));
  }
}

static double given_limit(const Calibrator *c, const Value *value) {
  const GivenScale *scale = value->name ? table_get_string(&c->given, value->name) : NULL;
  return scale && scale->limit > 0 && isfinite(scale->limit) ? scale->limit : 0;
}

// Gives the sites their scales from the cache and the dynamic ranges. `lack` is the reason to record for a site that
// gets none, or NULL if samples will supply its scale.
static void apply_given_scales(Calibrator *c, const char *lack) {
  vec_each (site, &c->sites) {
    if (site_is_attention(site)) {
      site->limit = given_limit(c, site->value);
      site->key_limit = given_limit(c, site->layers.items[0]->node->inputs[1]);
      if (lack && !(site->limit && site->key_limit))
        site->reason = arena_printf(c->arena, "%s for its queries or its keys", lack);
      continue;
    }
    const char *name = site->value->name ? site->value->name : "?";
    const GivenScale *scale = table_get_string(&c->given, name);
    if (scale) site->limit = scale->limit;
    if (!scale && lack) site->reason = arena_printf(c->arena, "%s for its input '%s'", lack, name);
  }
}

typedef struct Fit {
  int judged, misfits;
  const Site *worst;
  double worst_misfit;
} Fit;

static Fit measure_fit(const Calibrator *c) {
  Fit fit = {0};
  vec_each (site, &c->sites) {
    const GivenScale *scale = site->limit && site->statistics ? table_get_string(&c->given, site->value->name) : NULL;
    if (!scale || !scale->line) continue;
    const double misfit = statistics_misfit(site->statistics, site->limit, INT8_MAX);
    fit.judged += 1;
    fit.misfits += misfit > MISFIT;
    if (misfit > fit.worst_misfit) fit.worst = site, fit.worst_misfit = misfit;
  }
  return fit;
}

// A few scales that do not fit are left to the budget.
static void require_fit(const Calibrator *c) {
  const Fit fit = measure_fit(c);
  if (3 * fit.misfits <= fit.judged) return;
  fail(
      FERRULE_INVALID_ARGUMENT,
      "%s does not fit the model's ranges: on %s, %d of its %d scales clip or blur their tensors beyond use. Tensor "
      "'%s' reaches %.3g, and its range is %.3g. It may be for other weights or inputs: delete it, and calibrate again",
      c->request->options->cache, c->seeded ? "seeded inputs of the size that it gives" : "the samples", fit.misfits,
      fit.judged, fit.worst->value->name, site_largest(fit.worst), fit.worst->limit);
}

// ---- Running the model ----

typedef struct Survey {
  Calibrator c;
  const SampleSource *samples; // NULL if the model is not to run
  const char *lack;            // see apply_given_scales
  bool for_cache;
  Magnitudes *magnitudes;
} Survey;

static void survey(void *argument) {
  Survey *s = argument;
  Calibrator *c = &s->c;
  if (s->samples) {
    c->units = units_create(c->arena, c->request, s->samples);
    c->module = c->units->module;
  }
  find_sites(c);
  apply_given_scales(c, s->lack);
  if (!s->samples) return;
  prepare_statistics(c, s->for_cache);
  observe_units(c, s->magnitudes);
  vec_each (site, &c->sites)
    if (!site->limit && !site->reason && site_largest(site) == 0) site->reason = "its input is zero on every sample";
}

// The scales do not say whether an input has negative values, so the kind that suits them better counts.
static Calibrator survey_seeds(const Survey *blank, const Calibrator *unrun) {
  Calibrator best = *unrun;
  Error error;
  for (int is_signed = 1; is_signed >= 0 && (!best.units || measure_fit(&best).misfits); --is_signed) {
    Magnitudes unused = {.by_name.arena = unrun->arena};
    Survey s = {blank->c, seeded_samples(unrun->arena, unrun, is_signed), blank->lack, false, &unused};
    s.c.seeded = true;
    if (!attempt(survey, &s, &error)) {
      if (error.status == FERRULE_CANCELLED || error.status == FERRULE_DEVICE_ERROR ||
          error.status == FERRULE_OUT_OF_MEMORY)
        fail(error.status, "%s", error.message);
    } else if (!best.units || measure_fit(&s.c).misfits < measure_fit(&best).misfits) {
      best = s.c;
    }
  }
  if (!best.units)
    fail(FERRULE_INVALID_ARGUMENT,
         "the scales cannot be checked, since the model does not take seeded inputs (%s): give a few samples too",
         error.message);
  return best;
}

// ---- Formats ----

typedef struct Proposing {
  Calibrator *c;
  Arena **arenas; // one for each site
} Proposing;

// A narrow pointwise layer after a gate is bound by reading its input, which 8-bit products would not hasten. Rounding
// that input again after the gate would add much error, since one scale must then serve every value of the gate.
static bool gains_by_storage_alone(const Calibrator *c, const Site *site) {
  const Layer *layer = site->layers.items[0];
  return c->request->options->goal == GOAL_BEST && c->request->abilities & ABILITY_GATED_CODES && site->statistics &&
         site->ungated && !site->limit && site->value->use_count == 1 && layer->taps == 1 && layer->groups == 1 &&
         layer->channels % 8 == 0 && layer->columns <= MOST_GATED_COLUMNS;
}

// A depthwise convolution multiplies four integers at once, but FP8 values one by one.
static bool may_take_fp8(const Calibrator *c, const Site *site) {
  const Layer *layer = site->layers.items[0];
  return c->request->options->goal == GOAL_BEST && c->request->abilities & ABILITY_FP8 && !site->limit &&
         !layer_reads_picture(layer) && !layer_is_depthwise(layer);
}

static void propose_site(void *argument, int64_t index) {
  const Proposing *p = argument;
  const QuantOptions *options = p->c->request->options;
  Site *site = &p->c->sites.items[index];
  if (p->c->seeded) site->statistics = site->key_statistics = NULL;
  site->format = site->reason                                           ? FORMAT_WIDE
                 : options->goal == GOAL_FP8 || site_is_attention(site) ? FORMAT_FP8
                                                                        : FORMAT_INT8;
  if (site->format == FORMAT_WIDE) return;
  site->only_stored = gains_by_storage_alone(p->c, site);
  propose(p->arenas[index], site, site->format, options->method);
  if (site->format == FORMAT_FP8 || !may_take_fp8(p->c, site)) return;
  // FP8 is as fast as INT8, so the format with less error wins. FP8 leaves a residual in FP16, which is slower, so at
  // such a site it must halve the error.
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
  vec_each (layer, &c->layers.all) add_note(arena, result, layer, (LayerNote){layer->unfit, NAN, NAN, false});
  vec_each (site, &c->sites) {
    const bool stored = site->only_stored && site->format != FORMAT_WIDE;
    const char *reason = stored ? "its input is kept in 8 bits, and decoded as it is read" : site->reason;
    vec_each (layer, &site->layers)
      add_note(arena, result, *layer, (LayerNote){reason, site->harm, site->gain_us, site->over_budget});
  }
  // The scheme goes through the JSON that an engine stores, so that a later build from the engine gets exactly this
  // one.
  json_t *list = json_own(arena, json_array());
  scheme_write(list, assemble(c->arena, c, NULL));
  result->scheme = scheme_read(arena, list);
  if (!c->units || c->seeded) return;
  const int64_t each = max_i64(c->units->rows_each, 1);
  result->held_out_rows = c->in_sample ? 0 : c->held_out.count * each;
  result->calibrated_rows = c->units->count * each - result->held_out_rows;
}

static void judge_error(Calibrator *c, Calibration *result) {
  const QuantRequest *request = c->request;
  if (!c->units) return;
  if (request->options->max_error > 0 && c->in_sample && !c->seeded)
    fail(FERRULE_INVALID_ARGUMENT,
         "an accuracy budget needs at least two samples that differ: one to calibrate on, and one to check with");
  result->measured_on = c->seeded ? "seeded data" : c->in_sample ? "calibration samples" : "held-out samples";
  result->max_error = request->options->max_error > 0 ? request->options->max_error : DEFAULT_MAX_ERROR;
  result->error = request->options->goal == GOAL_BEST && request->time_engine
                      ? choose_fastest(c, result->max_error, result)
                      : meet_budget(c, result->max_error);
}

Calibration *calibrate(Arena *arena, const QuantRequest *request) {
  const QuantOptions *options = request->options;
  const bool sampled = sample_count(request->samples) > 0;
  const bool cached = options->cache && (!sampled || !access(options->cache, F_OK));
  const bool given = cached || options->ranges.count;
  Calibration *result = arena_new(arena, Calibration, 1);
  *result = (Calibration){.scales_from = cached    ? "cache"
                                         : sampled ? "samples"
                                         : given   ? "ranges"
                                                   : "timing-only",
                          .method = sampled && !cached ? method_name(options->method) : NULL,
                          .error = NAN,
                          .max_error = NAN,
                          .fp16_us = NAN,
                          .chosen_us = NAN};
  Arena *scratch = arena_open();
  Survey blank = {.c = {.arena = scratch, .request = request, .module = request->module, .given.arena = scratch},
                  .lack = cached              ? "the calibration cache has no scale"
                          : given && !sampled ? "no dynamic range is given"
                                              : NULL};
  read_given_scales(&blank.c, cached);

  Survey first = blank;
  if (cached || !sampled) survey(&first);
  if (cached) cache_check(&first.c, options->cache);
  if (sampled) {
    first = (Survey){blank.c, request->samples, blank.lack, options->cache && !cached, request->magnitudes};
    survey(&first);
  }
  Calibrator c = given && !sampled && count_narrow(&first.c) ? survey_seeds(&blank, &first.c) : first.c;
  require_fit(&c);
  if (first.for_cache) cache_save(&c, options->cache);
  vec_each (site, &c.sites) {
    if (!sampled && !given) site->limit = site->key_limit = MADE_UP_LIMIT;
  }
  estimate_gains(&c);
  choose_formats(&c);
  judge_error(&c, result);
  write_result(arena, &c, result);
  arena_close(scratch);
  return result;
}
