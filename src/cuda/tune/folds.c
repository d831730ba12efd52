// Chooses the norms to fold into the products round them, once those have their configurations.
#include "cuda/codegen/compiler.h"
#include "cuda/tactics/norm/folded_norms.h"
#include "cuda/tune/problem.h"

typedef struct Choosing {
  Tuner *tuner;
  const Series *const *settled;
  const SettledKernel **kernels; // by pending group
  Folding *foldings;             // by the last pending group of each kernel
  bool *taken;                   // by fold
  Table aparts;                  // the backends of folded kernels, by what tells them apart
} Choosing;

static int place_of(const Choosing *c, int pending) {
  const Group *group = c->settled[pending]->group;
  return group->parts.count ? group->parts.items[group->parts.count - 1].pending : pending;
}

static void assign_all(const Choosing *c) {
  const Backend *backend = c->tuner->backend;
  memset(c->foldings, 0, (size_t)backend->pending.count * sizeof *c->foldings);
  for (int i = 0; i < backend->norm_folds.count; ++i) {
    const NormFold *fold = &backend->norm_folds.items[i];
    c->taken[i] &= !c->foldings[fold->writer].output; // a product serves one norm of its result
    if (!c->taken[i]) continue;
    c->foldings[fold->writer].output = fold;
    vec_each (reader, &fold->readers) c->foldings[place_of(c, *reader)].input = fold;
  }
}

static bool is_folded(const Folding *folding) { return folding->input || folding->output; }

static const Backend *folded_apart(Choosing *c, int place) {
  const Folding *folding = &c->foldings[place];
  const SettledKernel *kernel = c->kernels[place];
  const int key[] = {c->settled[place]->by_point[0]->serial, folding->input ? folding->input->slots : 0,
                     folding->output != NULL};
  const Backend *apart = table_get(&c->aparts, key, sizeof key);
  if (apart) return apart;
  apart = emit_apart(c->tuner, group_with_folding(c->tuner->backend, kernel->group, folding), &kernel->configuration);
  table_put(&c->aparts, key, sizeof key, apart);
  return apart;
}

// A kernel that spills registers could lose more than a fold saves. Returns true if any fold was given up for that.
static bool drop_flawed(Choosing *c) {
  const Backend *backend = c->tuner->backend;
  Vec(KernelSource *) sources = {0};
  for (int place = 0; place < backend->pending.count; ++place) {
    const Backend *apart = is_folded(&c->foldings[place]) ? folded_apart(c, place) : NULL;
    if (apart)
      vec_each (source, &apart->sources) vec_push(c->tuner->arena, &sources, *source);
  }
  compiler_run(backend->compiler, sources.items, sources.count);
  bool dropped = false;
  for (int place = 0; place < backend->pending.count; ++place) {
    const Folding *folding = &c->foldings[place];
    const Backend *apart = is_folded(folding) ? folded_apart(c, place) : NULL;
    if (!apart || flaw_of(apart, &apart->plan->main) == FLAW_NONE) continue;
    c->taken[(folding->output ? folding->output : folding->input) - backend->norm_folds.items] = false;
    dropped = true;
  }
  return dropped;
}

void choose_folds(Tuner *tuner, const Series *const *settled, const Group **folded) {
  Backend *backend = tuner->backend;
  const int count = backend->pending.count;
  Choosing c = {.tuner = tuner,
                .settled = settled,
                .kernels = arena_new(tuner->arena, const SettledKernel *, count),
                .foldings = arena_new(tuner->arena, Folding, count),
                .taken = arena_new(tuner->arena, bool, backend->norm_folds.count),
                .aparts.arena = tuner->arena};
  for (int i = 0; i < count; ++i) {
    if (!settled[i]) continue;
    const SettledKernel kernel = {settled[i]->group, settled[i]->by_point[0]->best->configuration};
    c.kernels[i] = arena_copy(tuner->arena, &kernel, sizeof kernel);
  }
  for (int i = 0; i < backend->norm_folds.count; ++i)
    c.taken[i] = norm_fold_prepare(backend, &backend->norm_folds.items[i], c.kernels);
  assign_all(&c);
  while (drop_flawed(&c)) assign_all(&c);

  for (int i = 0; i < count; ++i)
    if (is_folded(&c.foldings[i])) folded[i] = group_with_folding(backend, settled[i]->group, &c.foldings[i]);
  bool any = false;
  for (int i = 0; i < backend->norm_folds.count; ++i) {
    PendingGroup *norm = &backend->pending.items[backend->norm_folds.items[i].pending];
    if (c.taken[i]) norm->group = NULL, *norm->block = (Block){0};
    any |= c.taken[i];
  }
  // No label names the tactic.
  if (any) vec_push(backend->arena, &tuner->outcome->tactics, hopper_folded_norm_tactic.name);
}
