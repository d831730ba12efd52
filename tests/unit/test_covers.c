// The tuner's choice among overlapping offers, and the branches that it emits, for made-up groups and times.
#include "cuda/tune/problem.h"
#include "unit.h"

enum { GROUPS = 9, POINTS = 3, MOST_OFFERS = 10 };

// The tuning points' sizes. The first is the tuned shape.
static const int64_t sizes[POINTS] = {100, 1, 10000};

// A step that records which groups it does the work of, a bit each.
static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  (void)configuration;
  plan_add_step(backend->plan, block, STEP_CHECK)->size = size_of(*(const int *)group->detail);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  (void)backend, (void)group, (void)shapes, (void)candidates;
}

static const Tactic made_up = {.name = "made_up", .configure = configure, .emit = emit};

typedef struct Market {
  Tuner tuner;
  const Symbol *size;
  Block blocks[GROUPS];
} Market;

static Series *series_of(Market *m, int groups, const double *microseconds) {
  static const Candidate candidate = {.microseconds = 1};
  Arena *arena = m->tuner.arena;
  Group *group = arena_copy(arena, &(Group){.tactic = &made_up, .detail = arena_copy(arena, &groups, sizeof groups)},
                            sizeof(Group));
  Series *series = arena_new(arena, Series, 1);
  *series = (Series){.group = group, .size = size_of_atom(m->size), .by_point = arena_new(arena, Problem *, POINTS)};
  for (int i = 0; i < GROUPS && __builtin_popcount((unsigned)groups) > 1; ++i)
    if (groups >> i & 1) vec_push(arena, &group->parts, (Part){.pending = i});
  for (int i = 0; i < POINTS; ++i) {
    const int point = i < 2 ? !i : i;
    series->by_point[point] =
        arena_copy(arena, &(Problem){.best = &candidate, .microseconds = microseconds[point]}, sizeof(Problem));
    vec_push(arena, &series->buckets, (Bucket){sizes[point], point});
  }
  return series;
}

// Each group alone takes 10 microseconds.
static Market *open_market(Arena *arena) {
  Market *m = arena_new(arena, Market, 1);
  Backend *backend = arena_new(arena, Backend, 1);
  backend->plan = arena_copy(arena, &(Plan){.arena = arena}, sizeof(Plan));
  m->size = symbol_create(size_pool_create(arena), "size", 0, 1 << 20, false);
  m->tuner = (Tuner){.backend = backend, .arena = arena, .scheduled = arena_new(arena, Series *, GROUPS)};
  m->tuner.points.list.count = POINTS;
  for (int i = 0; i < GROUPS; ++i) {
    m->tuner.scheduled[i] = series_of(m, 1 << i, (double[]){10, 10, 10});
    vec_push(arena, &backend->pending, (PendingGroup){m->tuner.scheduled[i]->group, &m->blocks[i]});
  }
  return m;
}

// Offers come in the order of their first groups.
static void add_offer(Market *m, int groups, const double *microseconds) {
  Series *series = series_of(m, groups, microseconds);
  vec_push(m->tuner.arena, &m->tuner.offers, series);
}

typedef struct Trace {
  int steps[GROUPS], count, done;
} Trace;

static void follow(const Block *block, Bindings *shapes, Trace *trace) {
  vec_each (step, &block->steps) {
    const int value = (int)size_eval((*step)->size, shapes);
    if ((*step)->kind == STEP_IF) {
      follow(&(*step)->bodies[!value], shapes, trace);
      continue;
    }
    assert_int_equal(trace->done & value, 0);
    trace->done |= value;
    trace->steps[trace->count++] = value;
  }
}

// What a run of that size launches. It must do each group's work once.
static Trace run(Market *m, int64_t size) {
  Bindings *shapes = bindings_create(m->tuner.arena);
  bindings_set(shapes, m->size, size);
  Trace trace = {0};
  for (int i = 0; i < GROUPS; ++i) follow(&m->blocks[i], shapes, &trace);
  assert_int_equal(trace.done, (1 << GROUPS) - 1);
  return trace;
}

static void covers_switch_by_size_within_a_region(Arena *arena) {
  Market *m = open_market(arena);
  add_offer(m, 0x3, (double[]){15, 25, 15});
  add_offer(m, 0x7, (double[]){28, 40, 12});
  add_offer(m, 0x28, (double[]){5, 5, REJECTED_MICROSECONDS});
  add_offer(m, 0x60, (double[]){30, 1, 1}); // wins only where it would cut across the tuned shape's choice
  emit_solutions(&m->tuner);
  assert_memory_equal(run(m, 100).steps, ((int[]){0x3, 0x4, 0x10, 0x28, 0x40}), 5 * sizeof(int));
  assert_memory_equal(run(m, 9000).steps, ((int[]){0x7, 0x10, 0x8, 0x20, 0x40}), 5 * sizeof(int));
  assert_memory_equal(run(m, 2).steps, ((int[]){0x1, 0x2, 0x4, 0x10, 0x28}), 5 * sizeof(int));
}

static double time_of(const Market *m, const Trace *trace) {
  double total = 0;
  for (int i = 0; i < trace->count; ++i) {
    double least = __builtin_popcount((unsigned)trace->steps[i]) == 1 ? 10 : 1e9;
    vec_each (offer, &m->tuner.offers) {
      if (*(const int *)(*offer)->group->detail == trace->steps[i] && (*offer)->by_point[0]->microseconds < least)
        least = (*offer)->by_point[0]->microseconds;
    }
    total += least;
  }
  return total;
}

static double least_time(const Market *m) {
  double least = 1e9;
  for (int chosen = 0; chosen < 1 << m->tuner.offers.count; ++chosen) {
    double total = 10 * GROUPS;
    for (int i = 0, taken = 0; i < m->tuner.offers.count; ++i) {
      const int groups = *(const int *)m->tuner.offers.items[i]->group->detail;
      if (!(chosen >> i & 1)) continue;
      total += taken & groups
                   ? 1e9
                   : m->tuner.offers.items[i]->by_point[0]->microseconds - 10 * __builtin_popcount((unsigned)groups);
      taken |= groups;
    }
    least = total < least ? total : least;
  }
  return least;
}

static void the_tuned_shape_gets_the_best_of_all_covers(Arena *arena) {
  for (uint64_t seed = 0, state = 1; seed < 300; ++seed) {
    Market *m = open_market(arena);
    for (int i = 0; i < MOST_OFFERS; ++i) {
      const int groups = (int)((random_next(&state) % 7 * 2 + 3) << i * (GROUPS - 3) / MOST_OFFERS);
      double microseconds[POINTS];
      for (int p = 0; p < POINTS; ++p) microseconds[p] = (double)(1 + random_next(&state) % 40);
      add_offer(m, groups, microseconds);
    }
    emit_solutions(&m->tuner);
    const Trace trace = run(m, sizes[0]);
    assert_true(time_of(m, &trace) == least_time(m));
    for (int64_t size = 0; size < 1 << 20; size = 3 * size + 1) run(m, size);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(covers_switch_by_size_within_a_region),
                                     UNIT_TEST(the_tuned_shape_gets_the_best_of_all_covers)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
