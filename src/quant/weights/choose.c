// Chooses each site's width. All start as narrow as was asked. While the error is over the budget, the sites that
// remove most of it for each byte that they add go from 4 bits to 8, or from 8 to wide. The errors of separate sites
// are nearly independent, so their squares predict that of a mix, and a run of the mix then confirms it.
#include <math.h>

#include "passes/precision/source_facts.h"
#include "quant/aim.h"
#include "quant/weights/search.h"

// ---- Sites ----

static bool ran_in_a_trial(const WeightRequest *request, const Node *node) {
  const Node *owner = node->graph->owner;
  bool ran = !owner;
  vec_each (trial, &request->trials)
    if (owner) ran |= trial->bodies_run[owner->id] >> (node->graph == owner->bodies[1]) & 1;
  return ran;
}

static void keep_wide(WeightSite *site, const char *reason) {
  site->bits = 0;
  site->reason = reason;
}

// A pinned matrix has a site of its own, so that its neighbours need not be wide.
static void gather_sites(WeightSearch *s, const Matrices *matrices) {
  const WeightRequest *request = s->request;
  const Table *facts = source_facts_collect(s->arena, request->module,
                                            &(PassOptions){.pins = request->pins, .pin_count = request->pin_count});
  Table by_identity = {.arena = s->arena}, by_input = {.arena = s->arena};
  s->sites.items = arena_new(s->arena, WeightSite, matrices->count);
  vec_each (matrix, matrices) {
    const bool is_pinned = source_facts_of_node(facts, matrix->node).pin;
    const Value *input = beneath_views(matrix->node->inputs[0]);
    WeightSite *twin = is_pinned ? NULL : table_get_string(&by_identity, matrix->identity);
    WeightSite *site = twin || is_pinned ? twin : table_get_pointer(&by_input, input);
    if (!site) {
      site = &s->sites.items[s->sites.count++];
      *site = (WeightSite){.bits = request->bits, .power = NAN, .harm = NAN};
    }
    vec_push(s->arena, &site->matrices, matrix);
    site->count += twin ? 0 : matrix_count(matrix);
    if (is_pinned) {
      keep_wide(site, "its precision is pinned");
    } else {
      table_put_string(&by_identity, matrix->identity, site);
      table_put_pointer(&by_input, input, site);
    }
  }
}

static void choose_first_width(WeightSearch *s, WeightSite *site, const Table *earlier) {
  bool ran = false;
  vec_each (matrix, &site->matrices) {
    ran |= ran_in_a_trial(s->request, (*matrix)->node);
    const WeightChoice *choice = table_get_string(earlier, (*matrix)->key);
    if (!choice || !site->bits || (choice->bits && choice->bits <= site->bits)) continue;
    site->bits = choice->bits;
    site->reason = "it had this width before the refit";
  }
  if (site->bits && !ran) keep_wide(site, "no input took its branch, so its error could not be measured");
  vec_each (matrix, &site->matrices)
    if (site->bits && !search_blocks(s, *matrix, site->bits)) keep_wide(site, "not all of its weights are finite");
}

// ---- The budget ----

static int next_width(int bits) { return bits == 4 ? 8 : 0; }

static double bargain(const WeightSite *site) {
  const double added_bits = site->bits == 4 ? 4 : 8;
  return site->power / (added_bits * (double)site->count);
}

static WeightSite *best_to_widen(const WeightSearch *s, double *power) {
  WeightSite *best = NULL;
  *power = 0;
  vec_each (site, &s->sites) {
    if (!site->bits) continue;
    *power += site->power;
    if (!best || bargain(site) > bargain(best)) best = site;
  }
  return best;
}

static void widen(WeightSearch *s, WeightSite *site) {
  site->reason = arena_printf(s->arena, "over the accuracy budget: in %d bits it makes an error of about %.2g alone",
                              site->bits, sqrt(site->power));
  site->over_budget = true;
  site->power *= power_of_width(next_width(site->bits)) / power_of_width(site->bits);
  site->bits = next_width(site->bits);
}

static double error_now(WeightSearch *s) {
  report_progress(s->request->reporter, "measuring the error", 0, 1);
  const double error = search_error(s, NULL, 0);
  report_progress(s->request->reporter, "measuring the error", 1, 1);
  report_log(s->request->reporter, FERRULE_LOG_VERBOSE, "this mix of weights has an error of %.3g", error);
  return error;
}

static double fit_budget(WeightSearch *s) {
  const double aim = BUDGET_AIM * s->request->max_error;
  double error = error_now(s), power;
  if (!(error > s->request->max_error)) return error;
  search_powers(s, error);
  for (int misses = 1; error > aim && best_to_widen(s, &power); ++misses) {
    const double allowed = power * share_of_power_kept(error, aim, misses);
    for (WeightSite *site; (site = best_to_widen(s, &power)) && power > allowed;) widen(s, site);
    error = error_now(s);
  }
  return error;
}

// ---- The result ----

static void write_layer(json_t *layer, const Matrix *matrix, const WeightSite *site) {
  json_put(layer, "node", json_text(matrix->key));
  json_put(layer, "weights", json_integer(matrix_count(matrix)));
  json_put(layer, "bits", site->bits ? json_integer(site->bits) : json_null());
  json_put(layer, "reason", json_text(site->reason));
  json_put(layer, "over_budget", json_boolean(site->over_budget));
  json_put(layer, "harm", json_rounded(site->harm));
}

static WeightScheme *make_scheme(Arena *arena, WeightSearch *s, const Matrices *matrices, double error) {
  const WeightRequest *request = s->request;
  json_t *account = json_own(arena, json_object()), *layers = json_own(arena, json_array());
  WeightScheme *scheme = arena_new(arena, WeightScheme, 1);
  *scheme = (WeightScheme){.arena = arena, .block = request->block, .account = account};
  Table sites = {.arena = s->arena}, taken = {.arena = s->arena};
  double counts[9] = {0}, all = 0, bytes = 0; // the first by width
  vec_each (site, &s->sites) {
    vec_each (matrix, &site->matrices) table_put_pointer(&sites, *matrix, site);
    counts[site->bits] += (double)site->count;
    all += (double)site->count;
  }
  vec_each (matrix, matrices) {
    const WeightSite *site = table_get_pointer(&sites, matrix);
    const Blocks *blocks = site->bits ? search_blocks(s, matrix, site->bits) : NULL;
    if (blocks && !table_get_pointer(&taken, blocks)) {
      table_put_pointer(&taken, blocks, blocks_take(arena, s->arena, matrix, blocks));
      bytes += (double)blocks_bytes(matrix, site->bits, request->block);
    }
    vec_push(arena, &scheme->choices,
             (WeightChoice){arena_string(arena, matrix->key), site->bits, table_get_pointer(&taken, blocks)});
    write_layer(json_add(layers, json_object()), matrix, site);
  }
  json_put(account, "bits", json_integer(request->bits));
  json_put(account, "block", json_integer(request->block));
  json_put(account, "error", json_rounded(error));
  json_put(account, "max_error", json_finite(request->max_error));
  json_put(account, "measured_on", json_text(request->measured_on));
  json_put(account, "share_in_4_bits", json_rounded(all > 0 ? counts[4] / all : 0));
  json_put(account, "share_in_8_bits", json_rounded(all > 0 ? counts[8] / all : 0));
  json_put(account, "share_of_fp16_bytes", json_rounded(all > 0 ? (bytes / 2 + counts[0]) / all : 1));
  json_put(account, "layers", json_incref(layers));
  return scheme;
}

WeightScheme *weight_scheme_choose(Arena *arena, const WeightRequest *request) {
  Arena *scratch = arena_open();
  WeightSearch s = {.arena = scratch, .request = request, .rounded.arena = scratch};
  const Matrices matrices = matrices_find(scratch, request->module);
  gather_sites(&s, &matrices);
  Table earlier = {.arena = scratch};
  if (request->earlier)
    vec_each (choice, &request->earlier->choices) table_put_string(&earlier, choice->key, choice);
  for (int i = 0; i < s.sites.count; ++i) {
    report_progress(request->reporter, "rounding weights", i, s.sites.count);
    choose_first_width(&s, &s.sites.items[i], &earlier);
  }
  report_progress(request->reporter, "rounding weights", 1, 1);
  Arena *running = arena_open();
  s.runner = runner_create(running, request->module, request->gpu);
  const double error = fit_budget(&s);
  arena_close(running);
  WeightScheme *scheme = make_scheme(arena, &s, &matrices, error);
  arena_close(scratch);
  return scheme;
}
