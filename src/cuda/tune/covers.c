// Chooses among overlapping offers. A cover does each scheduled group's work exactly once: by an offer, or by the
// group's own kernels.
#include "cuda/tune/problem.h"

static int first_part(const Series *offer) { return offer->group->parts.items[0].pending; }

// The time that the offer saves at a point. Timings are compared only with timings, and estimates with estimates. Those
// of merged kernels are the less certain, so they must win by a margin.
static double gain_of(const Tuner *tuner, const Series *offer, int point) {
  const double margin = 1.1;
  const Problem *fused = offer->by_point[point];
  if (!fused->best || fused->microseconds >= REJECTED_MICROSECONDS) return 0;
  double measured = -fused->microseconds, estimated = -margin * fused->best->microseconds;
  bool timed = fused->microseconds > 0;
  vec_each (part, &offer->group->parts) {
    const Problem *own = tuner->scheduled[part->pending]->by_point[point];
    timed &= own->microseconds > 0;
    measured += own->microseconds;
    estimated += own->best ? own->best->microseconds : estimate_of(own);
  }
  return timed ? measured : estimated;
}

typedef struct Choice {
  const Series *offer;
  const struct Choice *earlier;
} Choice;

// A way of choosing among the offers so far. What matters for the rest is which of the coming groups it has taken.
typedef struct Partial {
  uint64_t taken; // a bit for each group, from the current offer's first part on
  double gain;
  const Choice *choices;
} Partial;

typedef struct Partials {
  Vec(Partial) list;
} Partials;

static void keep_if_best(Arena *arena, Partials *partials, Partial partial) {
  vec_each (rival, &partials->list) {
    if (rival->taken != partial.taken) continue;
    if (partial.gain > rival->gain) *rival = partial;
    return;
  }
  vec_push(arena, &partials->list, partial);
}

// Dynamic programming along the schedule.
Cover best_cover(const Tuner *tuner, const Cover *offers, int point) {
  enum { MOST_PARTIALS = 256 }; // reached only where many branches are interleaved, which then get fewer fusions
  Arena *arena = tuner->arena;
  Partials partials = {0};
  vec_push(arena, &partials.list, (Partial){0});
  int position = 0;
  vec_each (offer, &offers->offers) {
    const double gain = gain_of(tuner, *offer, point);
    if (gain <= 0) continue;
    const int advance = first_part(*offer) - position;
    position += advance;
    uint64_t parts = 0;
    vec_each (part, &(*offer)->group->parts) parts |= UINT64_C(1) << (part->pending - position);
    Partials next = {0};
    vec_each (partial, &partials.list) {
      const uint64_t taken = advance < LONGEST_OFFER ? partial->taken >> advance : 0;
      keep_if_best(arena, &next, (Partial){taken, partial->gain, partial->choices});
      if (taken & parts || partials.list.count > MOST_PARTIALS) continue;
      const Choice choice = {*offer, partial->choices};
      keep_if_best(arena, &next,
                   (Partial){taken | parts, partial->gain + gain, arena_copy(arena, &choice, sizeof choice)});
    }
    partials = next;
  }
  Partial best = {0};
  vec_each (partial, &partials.list) best = partial->gain > best.gain ? *partial : best;
  Cover cover = {0};
  for (const Choice *choice = best.choices; choice; choice = choice->earlier) ++cover.offers.count;
  cover.offers.items = arena_new(arena, const Series *, cover.offers.count);
  int left = cover.offers.capacity = cover.offers.count;
  for (const Choice *choice = best.choices; choice; choice = choice->earlier)
    cover.offers.items[--left] = choice->offer;
  return cover;
}

bool offer_is_within(const Group *inner, const Group *outer) {
  int shared = 0;
  vec_each (a, &inner->parts)
    vec_each (b, &outer->parts) shared += a->pending == b->pending;
  return shared == inner->parts.count;
}

// The first profile's tuned shapes have their way. Another point adds an offer only if it swallows whole the regions
// that it touches, so that the choice between covers stays local to one branch of the plan.
Cover choose_regions(const Tuner *tuner) {
  Cover all = {0}, regions = {0};
  vec_each (offer, &tuner->offers) vec_push(tuner->arena, &all.offers, *offer);
  const Series **region_of = arena_new(tuner->arena, const Series *, tuner->backend->pending.count);
  for (int point = 0; point < tuner->points.list.count; ++point) {
    const Cover cover = best_cover(tuner, &all, point);
    vec_each (offer, &cover.offers) {
      const Group *group = (*offer)->group;
      bool fits = true;
      vec_each (part, &group->parts)
        fits &= !region_of[part->pending] || offer_is_within(region_of[part->pending]->group, group);
      vec_each (part, &group->parts) region_of[part->pending] = fits ? *offer : region_of[part->pending];
    }
  }
  vec_each (offer, &all.offers) {
    if (region_of[first_part(*offer)] == *offer) vec_push(tuner->arena, &regions.offers, *offer);
  }
  return regions;
}
