// Finds the fastest mix of formats whose error is within a budget. A site's harm is the error that it causes alone, and
// its gain is the time that 8 bits save there. The errors of separate layers are nearly independent, so their squares
// add. The sites with the most harm for their gain go back to FP16 first, until that sum predicts an error within the
// budget. A run of the whole mix then confirms it.
#include <math.h>
#include <stdlib.h>

#include "quant/aim.h"
#include "quant/calibrator.h"

// The operations that measuring the harm of all sites may take: some seconds on a many-core host, or on a GPU.
#define HARM_OPERATIONS 2e12
enum { MOST_HARM_UNITS = 8 };
// Integers are a little quicker to pool, so FP8 must bring the harm down to this share.
#define FP8_MARGIN 0.7

typedef struct Harming {
  Calibrator *c;
  int units, lanes;
} Harming;

static double harm_of(const Harming *h, const Site *site) {
  Arena *scratch = arena_open();
  const double harm = measure_error(h->c, assemble(scratch, h->c, site), h->units, NULL);
  arena_close(scratch);
  return harm;
}

// Where a tensor is only stored in 8 bits, either format serves, and which does less harm is hard to predict.
static void measure_site(const Harming *h, Site *site) {
  site->harm = harm_of(h, site);
  if (!site->only_stored || site->format != FORMAT_INT8 || !site->proposals[FORMAT_FP8].tensor.type) return;
  site->format = FORMAT_FP8;
  const double harm = harm_of(h, site);
  if (harm < FP8_MARGIN * site->harm)
    site->harm = harm;
  else
    site->format = FORMAT_INT8;
}

static void measure_lane(void *argument, int64_t lane) {
  const Harming *h = argument;
  for (int64_t i = lane; i < h->c->sites.count; i += h->lanes) {
    Site *site = &h->c->sites.items[i];
    if (!lane) report_progress(h->c->request->reporter, "measuring layers", i, h->c->sites.count);
    if (site->format != FORMAT_WIDE && isnan(site->harm)) measure_site(h, site);
  }
}

static int most_blamed_first(const void *left, const void *right) {
  const HeldOut *a = left, *b = right;
  return (a->blame < b->blame) - (a->blame > b->blame);
}

// There is time to measure harm on only a few units, so this picks those on which the quantised model's error was
// largest.
static void measure_harm(Calibrator *c) {
  qsort(c->held_out.items, (size_t)c->held_out.count, sizeof(HeldOut), most_blamed_first);
  const Units *units = c->units;
  const double runs = HARM_OPERATIONS * (units->gpu ? GPU_SPEEDUP : 1) / (units->cost.operations * c->sites.count + 1);
  const double most = fmin(c->held_out.count, fmax(MOST_HARM_UNITS, units->pack));
  Harming h = {c, (int)fmin(fmax(runs, 1) * units->pack, most), units_width(units)};
  units_share_out(units, h.lanes, measure_lane, &h);
  report_progress(c->request->reporter, "measuring layers", c->sites.count, c->sites.count);
}

static double power_of(const Site *site) { return pow(fmin(site->harm, 1e3), 2) + 1e-20; }

static Site *worst_bargain(const Calibrator *c) {
  Site *worst = NULL;
  vec_each (site, &c->sites) {
    if (site->format != FORMAT_WIDE && (!worst || power_of(site) * worst->gain_us > power_of(worst) * site->gain_us))
      worst = site;
  }
  return worst;
}

// The addition of two computed tensors that a layer's result goes to, by way of its bias and scale alone; or NULL.
static const Node *sum_after(const Layer *layer) {
  for (const Value *value = layer->node->outputs[0]; value->use_count == 1;) {
    const Node *next = value->uses->node;
    if (is_residual_use(value->uses)) return next;
    if (next->op != OP_MAP || next->as.scalar < SCALAR_ADD || next->as.scalar > SCALAR_DIV) break;
    value = next->outputs[0];
  }
  return NULL;
}

// Two layers that are added share an accumulator only if their formats agree. Run apart, they write and read a whole
// tensor more, which costs more than widening the second.
static void widen_partners(Calibrator *c, const Site *widened) {
  vec_each (layer, &widened->layers) {
    const Node *sum = sum_after(*layer);
    vec_each (site, &c->sites) {
      if (!sum || site->format == FORMAT_WIDE || site->layers.count != 1 || sum_after(site->layers.items[0]) != sum)
        continue;
      site->format = FORMAT_WIDE;
      site->over_budget = true;
      site->reason = "it shares an accumulator with a layer that is over the accuracy budget";
    }
  }
}

// A pointwise layer shares a kernel with the depthwise one after it, but not if it alone is in 8 bits.
static void widen_expansion(Calibrator *c, const Site *widened) {
  const Value *value = widened->value;
  while (value_is(value, OP_MAP)) value = value->node->inputs[0];
  vec_each (site, &c->sites) {
    const Layer *layer = site->layers.items[0];
    if (!layer_is_depthwise(widened->layers.items[0]) || site->format == FORMAT_WIDE || site->layers.count != 1 ||
        layer->node != value->node || layer->taps != 1 || site->ungated)
      continue;
    site->format = FORMAT_WIDE;
    site->over_budget = true;
    site->reason = "it shares a kernel with a depthwise layer that is over the accuracy budget";
  }
}

static double narrow_power(const Calibrator *c) {
  double power = 0;
  vec_each (site, &c->sites) power += site->format == FORMAT_WIDE ? 0 : power_of(site);
  return power;
}

// Widens the worst bargains until the power of the rest is allowed. The last may be so large that earlier ones fit
// again.
static void widen_to(Calibrator *c, double allowed) {
  typedef struct Widened {
    Site *site;
    Format format;
  } Widened;
  Vec(Widened) list = {0};
  for (Site *site; (site = worst_bargain(c)) && narrow_power(c) > allowed; site->format = FORMAT_WIDE)
    vec_push(c->arena, &list, (Widened){site, site->format});
  for (int i = list.count - 2; i >= 0; --i)
    if (narrow_power(c) + power_of(list.items[i].site) <= allowed) list.items[i].site->format = list.items[i].format;
  vec_each (entry, &list) {
    Site *site = entry->site;
    if (site->format != FORMAT_WIDE) continue;
    site->over_budget = true;
    site->reason =
        arena_printf(c->arena, "over the accuracy budget: alone it makes an error of %.2g, to save about %.2g us",
                     site->harm, site->gain_us);
    widen_partners(c, site);
    widen_expansion(c, site);
  }
}

static double error_now(const Calibrator *c) {
  Arena *scratch = arena_open();
  const double error = measure_error(c, assemble(scratch, c, NULL), c->held_out.count, c->request->reporter);
  arena_close(scratch);
  report_log(c->request->reporter, FERRULE_LOG_VERBOSE, "this mix of precisions has an error of %.3g", error);
  return error;
}

static int count_fp8(const Calibrator *c) {
  int count = 0;
  vec_each (site, &c->sites) count += site->format == FORMAT_FP8;
  return count;
}

void weigh_harms(Calibrator *c, double budget) {
  if (error_now(c) > budget) measure_harm(c);
}

double meet_budget(Calibrator *c, double budget) {
  double error = error_now(c);
  if (!(error > budget)) return error;
  const int in_fp8 = count_fp8(c);
  measure_harm(c);
  if (count_fp8(c) != in_fp8) error = error_now(c);
  const double aim = BUDGET_AIM * budget;
  for (int misses = 1; error > aim && count_narrow(c); ++misses) {
    widen_to(c, narrow_power(c) * share_of_power_kept(error, aim, misses));
    error = error_now(c);
  }
  return error;
}
