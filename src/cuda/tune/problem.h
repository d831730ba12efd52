// What the tuner's files share.
//
// A problem is a group at a tuning point. Equal problems, in this build or in the timing cache, are solved once: on the
// card by checking and timing the cost model's shortlist, and otherwise by the cost model alone.
#pragma once

#include "cuda/tune/timing_cache.h"
#include "cuda/tune/tuning_points.h"

// The time of an offer that gave wrong results in every configuration.
static const double REJECTED_MICROSECONDS = 1e9;

// With a token effort, one configuration is tried.
enum { TOKEN_EFFORT = 1, FULL_EFFORT = 10, DEFAULT_LEVEL = 3, EXHAUSTIVE_LEVEL = 5 };

typedef struct Problem {
  Digest key;
  int serial; // its place among the tuner's problems
  const Group *group;
  Bindings *point;
  Candidates candidates;       // the most promising first
  const Candidate *best;       // NULL until it is solved, and for an offer that is not worth solving
  double microseconds;         // 0 unless it was timed
  Vec(struct Problem *) parts; // of an offer
  double share;                // of a run's time, at the point that is being weighed
  int effort;                  // how much of its shortlist is tried, out of FULL_EFFORT
  // The same group at a smaller size, if that stands for this one, which is then not timed.
  const struct Problem *leader;
} Problem;

// The tuning points at which a group has one size, and so one problem.
typedef struct Bucket {
  int64_t size;
  int point; // the first of them
} Bucket;

// A group's problems at all the tuning points.
typedef struct Series {
  const Group *group;
  Size size;           // of its operands, by which a run picks among configurations
  Vec(Bucket) buckets; // by size
  Problem **by_point;
} Series;

typedef struct Tuner {
  Backend *backend;
  Arena *arena;
  CudaOutcome *outcome;
  TimingCache *cache;
  TuningPoints points;
  Table by_key;
  Vec(Problem *) problems;
  Series **scheduled;   // by pending group; NULL where it has nothing to choose and is part of no offer
  Vec(Series *) offers; // in the order of their first parts
} Tuner;

// A refit knows the choices of the engine that it comes from, and no others. (tuner.c)
TimingCache *tuner_open_timings(Arena *arena, const Backend *backend);

// ---- problem.c ----

// Fills in `scheduled` and `offers`.
void pose_problems(Tuner *tuner);
// The problem's key in the timing cache and the record. A solution does not stand for one of more effort.
Digest solution_key(const Problem *problem);
// NULL if it has none.
const Candidate *candidate_with(const Problem *problem, const Configuration *configuration);
// The group's steps in a plan of their own, which cannot run.
Backend *emit_apart(const Tuner *tuner, const Group *group, const Configuration *configuration);

static inline double estimate_of(const Problem *problem) { return problem->candidates.list.items[0].microseconds; }
// The estimate for an offer's parts, run one after another.
double estimate_of_parts(const Problem *offer);

typedef enum Flaw { FLAW_NONE, FLAW_SPILLS, FLAW_CANNOT_RUN } Flaw;
// The worst among a block's compiled kernels.
Flaw flaw_of(const Backend *backend, const Block *block);

static inline bool same_configuration(const Configuration *a, const Configuration *b) {
  return !memcmp(a, b, sizeof *a);
}

// ---- effort.c ----

// Sets each problem's effort and leader.
void plan_effort(const Tuner *tuner);

// ---- contest.c ----

// Solves on the card the problems that can be.
void hold_contests(Tuner *tuner);

// ---- covers.c ----

typedef struct Cover {
  Vec(const Series *) offers; // no two of which share a part, in the order of their first parts
} Cover;

// The choice among these offers, which are in the order of their first parts, that saves most time at a point.
Cover best_cover(const Tuner *tuner, const Cover *offers, int point);

// Offers that share no part. Each is the union of the offers that a run may choose among there, by its shapes.
Cover choose_regions(const Tuner *tuner);
// True if each part of `inner` is one of `outer`.
bool offer_is_within(const Group *inner, const Group *outer);

// ---- folds.c ----

// Both arrays are by pending group. `settled` has the series whose one kernel serves it at all points, or NULL. Removes
// the norms that are folded, and puts the groups that take over their work into `folded`, at the place where each runs.
void choose_folds(Tuner *tuner, const Series *const *settled, const Group **folded);

// ---- dispatch.c ----

// Fills the pending groups' blocks with the solutions.
void emit_solutions(Tuner *tuner);
