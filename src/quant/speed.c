// What 8 bits save, layer by layer: estimated from the target's rates and, for the precision `best` on a GPU, measured.
#include <math.h>

#include "quant/calibrator.h"

// The share of the nominal peaks that good kernels reach. Only the ratio of arithmetic to traffic matters to the
// search.
#define ARITHMETIC_REACHED 0.6
#define TRAFFIC_REACHED 0.75
// Two engines' times must differ by this factor to count as different.
#define MEASURABLE 1.02
// Trial engines are tuned briefly. If their times differ by less than this factor, full tuning might reverse them.
#define BEYOND_DOUBT 1.1
// A layer's measured gain counts as at least this share of its estimate, because its own time does not show what an
// 8-bit input saves the kernel that writes that input.
#define LEAST_OF_ESTIMATE 0.2

Layers real_layers(const Calibrator *c) {
  return c->request->module == c->module ? c->layers : layers_find(c->arena, c->request->module);
}

static double when_tuned(const Calibrator *c, Size size) {
  Bindings *bindings = bindings_create(c->arena);
  signature_bind_point(&c->request->module->signature, 0, POINT_OPT, bindings);
  int64_t count = 0;
  size_try_eval(size, bindings, &count);
  return (double)count;
}

double attention_gain(const Calibrator *c, const Layers *real, const Layer *layer) {
  enum { SOFTMAX_BOUND_DEPTH = 64, LAUNCH_MICROSECONDS = 4 }; // up to that depth, the products wait for the softmax
  const Target *target = &c->request->target;
  const Layer *own = table_get_string(&real->by_key, layer->key);
  if (!own) return 0;
  const Node *node = own->node;
  const Shape *shape = &node->inputs[1]->shape;
  const double queries = when_tuned(c, shape_count(&node->inputs[0]->shape)), keys = when_tuned(c, shape_count(shape));
  const double length = when_tuned(c, shape->dims[shape->rank - (node->op == OP_ATTENTION ? 2 : 1)]);
  const double products = layer->channels > SOFTMAX_BOUND_DEPTH ? queries * length : 0;
  return products / (ARITHMETIC_REACHED * 1e-6 * target_peak_operations(target, DTYPE_F16)) -
         3 * (queries + keys) / (TRAFFIC_REACHED * 1e-6 * target->bytes_per_second) - LAUNCH_MICROSECONDS;
}

// 8 bits halve both the arithmetic and the traffic. The shapes are the engine's.
void estimate_gains(Calibrator *c) {
  const Module *module = c->request->module;
  const Target *target = &c->request->target;
  const double operations_per_us = ARITHMETIC_REACHED * 1e-6 * target_peak_operations(target, DTYPE_F16);
  const double bytes_per_us = TRAFFIC_REACHED * 1e-6 * target->bytes_per_second;
  const Layers real = real_layers(c);
  Bindings *bindings = bindings_create(c->arena);
  signature_bind_point(&module->signature, 0, POINT_OPT, bindings);
  vec_each (site, &c->sites) {
    if (site_is_attention(site)) {
      site->gain_us = attention_gain(c, &real, site->layers.items[0]);
      continue;
    }
    vec_each (each, &site->layers) {
      const Layer *layer = table_get_string(&real.by_key, (*each)->key);
      int64_t inputs = 1, results = 1;
      if (layer) size_try_eval(shape_count(&layer->node->inputs[0]->shape), bindings, &inputs);
      if (layer) size_try_eval(shape_count(&layer->node->outputs[0]->shape), bindings, &results);
      const double depth = (double)((*each)->depth * (*each)->taps);
      const double bytes_saved = (site->residual ? 3 : 2) * (double)inputs + depth * (double)(*each)->columns;
      site->gain_us += (double)results * depth / operations_per_us + bytes_saved / bytes_per_us;
    }
  }
}

// ---- Measured times ----

typedef struct Clocked {
  double total;  // microseconds; NaN if the engine could not be timed
  double *sites; // each one's share
  int *mates;    // for each, an earlier one that shares a kernel with it, or itself
} Clocked;

// A kernel's time is shared among the sites whose layers it computes. One that has none, such as a norm that also
// quantises, counts towards the next that has.
static void share_out_times(const Calibrator *c, const EngineTimes *times, const Clocked *clocked) {
  Table sites = {.arena = c->arena};
  vec_each (site, &c->sites)
    vec_each (layer, &site->layers)
      if ((*layer)->node->origin.count) table_put_string(&sites, (*layer)->node->origin.sources[0]->name, site);
  for (int i = 0; i < c->sites.count; ++i) clocked->mates[i] = i;
  double waiting = 0;
  vec_each (kernel, &times->kernels) {
    int count = 0, first = INT32_MAX;
    vec_each (name, &kernel->nodes) {
      const Site *site = table_get_string(&sites, *name);
      if (site) ++count, first = (int)min_i64(first, site - c->sites.items);
    }
    waiting += kernel->microseconds;
    vec_each (name, &kernel->nodes) {
      const Site *site = table_get_string(&sites, *name);
      if (!site) continue;
      const int64_t i = site - c->sites.items;
      clocked->sites[i] += waiting / count;
      clocked->mates[i] = (int)min_i64(clocked->mates[i], first);
    }
    if (count) waiting = 0;
  }
}

// Sites that share a kernel in either engine can only be judged together, so each gets the mean of their times.
static void pool_times(const Calibrator *c, const Clocked *wide, const Clocked *narrow) {
  int *heads = arena_new(c->arena, int, c->sites.count), *sizes = arena_new(c->arena, int, c->sites.count);
  for (int i = 0; i < c->sites.count; ++i) {
    const int mate = (int)min_i64(wide->mates[i], narrow->mates[i]);
    heads[i] = mate == i ? i : heads[mate];
    ++sizes[heads[i]];
    if (mate == i) continue;
    wide->sites[heads[i]] += wide->sites[i];
    narrow->sites[heads[i]] += narrow->sites[i];
  }
  for (int i = c->sites.count - 1; i >= 0; --i) {
    wide->sites[i] = wide->sites[heads[i]] / sizes[heads[i]];
    narrow->sites[i] = narrow->sites[heads[i]] / sizes[heads[i]];
  }
}

typedef enum Care { BRIEF, THOROUGH } Care;

static Clocked clock_mix(const Calibrator *c, bool narrow, Care care) {
  const QuantRequest *request = c->request;
  Arena *scratch = arena_open();
  const EngineTimes times =
      request->time_engine(request->user, scratch, narrow ? assemble(scratch, c, NULL) : NULL, care == THOROUGH);
  const Clocked clocked = {times.total, arena_new(c->arena, double, c->sites.count),
                           arena_new(c->arena, int, c->sites.count)};
  share_out_times(c, &times, &clocked);
  arena_close(scratch);
  report_log(request->reporter, FERRULE_LOG_VERBOSE, "with 8 bits in %d of %d tensors, a run takes %.1f us",
             narrow ? count_narrow(c) : 0, c->sites.count, clocked.total);
  return clocked;
}

// Widens the sites whose layers were no faster in 8 bits. Returns false, and does nothing, if they lost too little.
static bool drop_losers(Calibrator *c, const Clocked *wide, const Clocked *narrow) {
  Vec(int) losers = {0};
  double loss = 0;
  for (int i = 0; i < c->sites.count; ++i) {
    if (c->sites.items[i].format == FORMAT_WIDE || narrow->sites[i] < MEASURABLE * wide->sites[i]) continue;
    loss += narrow->sites[i] - wide->sites[i];
    vec_push(c->arena, &losers, i);
  }
  if (!(loss > (MEASURABLE - 1) * narrow->total)) return false;
  vec_each (i, &losers) {
    c->sites.items[*i].format = FORMAT_WIDE;
    c->sites.items[*i].reason =
        arena_printf(c->arena, "8 bits gain nothing: it took %.3g us in them, and %.3g us in FP16", narrow->sites[*i],
                     wide->sites[*i]);
  }
  return true;
}

// The state of all the sites, and what came of it.
typedef struct Mix {
  Site *sites;
  double error, total;
  bool by_budget; // no site is left in 8 bits, and the budget took the last
} Mix;

static Site *copy_sites(const Calibrator *c) {
  return arena_copy(c->arena, c->sites.items, (size_t)c->sites.count * sizeof(Site));
}

static void restore_sites(Calibrator *c, const Site *sites) {
  memcpy(c->sites.items, sites, (size_t)c->sites.count * sizeof(Site));
}

// Meets the budget, and times what is left. `narrow` has the time with `all` the sites in 8 bits.
static Mix settle(Calibrator *c, double budget, const Clocked *wide, const Clocked *narrow, int all) {
  const int before = count_narrow(c);
  const double error = meet_budget(c, budget);
  const int left = count_narrow(c);
  const double total = left == all ? narrow->total : left ? clock_mix(c, true, BRIEF).total : wide->total;
  return (Mix){copy_sites(c), error, total, before && !left};
}

// A layer's own time does not show what its format saves its neighbours, so dropping the losers may not pay.
static Mix find_mix(Calibrator *c, double budget, const Clocked *wide, const Clocked *narrow) {
  const Site *untouched = copy_sites(c);
  const int all = count_narrow(c);
  Mix best = {copy_sites(c), 0, INFINITY, false};
  if (drop_losers(c, wide, narrow)) best = settle(c, budget, wide, narrow, all);
  if (narrow->total < wide->total && !(best.total < narrow->total)) {
    restore_sites(c, untouched);
    const Mix other = settle(c, budget, wide, narrow, all);
    if (!(best.total < other.total)) best = other;
  }
  restore_sites(c, best.sites);
  if (isinf(best.total)) best.total = narrow->total;
  return best;
}

double choose_fastest(Calibrator *c, double budget, Calibration *result) {
  weigh_harms(c, budget); // so that the formats that are timed are the final ones
  Clocked wide = count_narrow(c) ? clock_mix(c, false, BRIEF) : (Clocked){NAN, NULL, NULL};
  const Clocked narrow = isnan(wide.total) ? wide : clock_mix(c, true, BRIEF);
  if (isnan(narrow.total) || !wide.sites || !narrow.sites) return meet_budget(c, budget);
  pool_times(c, &wide, &narrow);
  for (int i = 0; i < c->sites.count; ++i) {
    Site *site = &c->sites.items[i];
    site->gain_us = fmax(wide.sites[i] - narrow.sites[i], LEAST_OF_ESTIMATE * site->gain_us);
  }
  const Mix mix = find_mix(c, budget, &wide, &narrow);
  double total = mix.total;
  if (total < wide.total && BEYOND_DOUBT * total > wide.total) {
    wide = clock_mix(c, false, THOROUGH);
    total = clock_mix(c, true, THOROUGH).total;
  }
  result->fp16_us = result->chosen_us = wide.total;
  if (MEASURABLE * total < wide.total) {
    result->chosen_us = total;
    return mix.error;
  }
  bool cut = false;
  vec_each (site, &c->sites) cut |= site->over_budget;
  const char *reason = arena_printf(
      c->arena, "8 bits gain nothing: a run took %.4g us with them%s, and %.4g us in FP16",
      count_narrow(c) ? total : narrow.total, cut && count_narrow(c) ? " within the budget" : "", wide.total);
  if (isnan(total)) reason = "the mix within the budget could not be timed";
  vec_each (site, &c->sites) {
    if (site->format != FORMAT_WIDE) site->reason = reason;
    site->format = FORMAT_WIDE;
  }
  if (!mix.by_budget)
    report_log(c->request->reporter, FERRULE_LOG_INFO, "precision 'best' chose FP16, since %s", reason);
  return 0;
}
