// Dissolves a small map kernel into the kernel that reads it. The survey keeps a value that would be computed many
// times, or whose expression is large, but below some size a launch and a trip through memory cost more than that. So
// the coordinates, weights and four lookups of a GridSample, and the sum over the samples, become one kernel.
#include <math.h>

#include "cuda/lower/lowering.h"

enum {
  MOST_STATEMENTS = 1500,      // of the reader, afterwards
  LANES = 8,                   // that share what does not change along the reader's innermost axis
  LAUNCH_WORK = 1 << 18,       // the statements that a multiprocessor runs in about half the time of a launch
  SMALL_WORK = 4 * LAUNCH_WORK // a kernel with more has better uses for its registers
};

// True if no tactic, branch or loop comes between the reader and the value's other uses. Those then recompute it in the
// same kernel, or in a neighbouring one.
static bool is_used_nearby(Lowering *l, const Value *value, int end) {
  for_each_use (use, value) {
    if (use->node->position >= end || l->owners[use->node->id]) return false;
    if (use->node->op == OP_VIEW && !is_used_nearby(l, use->node->outputs[0], end)) return false;
  }
  return true;
}

static int end_of_stretch(Lowering *l, const Node *reader) {
  enum { FARTHEST = 1024 };
  const Node *node = reader;
  while (node->position < reader->position + FARTHEST && node->op != OP_OUTPUT && !l->owners[node->id] &&
         !node_is_opaque(node) && node->op != OP_READ)
    node = node->next;
  return node->position;
}

static bool can_dissolve(Lowering *l, const Fusion *fusion, const Node *reader) {
  if (fusion->reduced_axes || fusion_contraction(fusion)) return false;
  const int end = end_of_stretch(l, reader);
  vec_each (item, &fusion->results) {
    const Result *result = *item;
    const ValueState *slot = slot_of(l, result->value);
    if (!result->defines || result->stored || slot->demanded || slot->destination || slot->whole ||
        shape_is_late(&result->value->shape) || !is_used_nearby(l, result->value, end))
      return false;
  }
  return true;
}

// How the reader uses a fusion's results.
typedef struct Reading {
  int places;   // different elements, for one of its own
  double times; // that the fusion's work would be done, at most
} Reading;

static Reading reading_of(Lowering *l, const Fusion *fusion, Emitter *probe, const Shape *domain, const Index *at) {
  const Axes all = probe_main_read(probe, domain, at).order, order = axes_select(&all, ~0u, domain);
  const Variable *inner = order.count ? at[order.at[order.count - 1]].terms[0].variable : NULL;
  Reading reading = {0};
  bool shared_by_lanes = inner != NULL;
  double evaluations = 1;
  vec_each (read, &probe->reads) {
    const Result *source = slot_of(l, read->value)->result;
    if (!source || source->fusion != fusion) continue;
    bool repeated = false;
    for (const Read *other = probe->reads.items; other < read; ++other) {
      const Result *earlier = slot_of(l, other->value)->result;
      repeated |= earlier && earlier->fusion == fusion && index_same(other->position, read->position);
    }
    reading.places += !repeated;
    shared_by_lanes = shared_by_lanes && index_slope(probe, read->position, inner) == 0;
    evaluations = fmax(evaluations, survey_evaluations(l, read->value));
  }
  const double growth = (double)backend_typical(l->backend, shape_count(domain)) /
                        fmax((double)backend_typical(l->backend, shape_count(&fusion->domain)), 1);
  reading.times = fmin(evaluations, growth * reading.places) / (shared_by_lanes ? LANES : 1);
  return reading;
}

static void dissolve(Lowering *l, const Fusion *fusion) {
  vec_each (result, &fusion->results) {
    ValueState *slot = slot_of(l, (*result)->value);
    slot->result = NULL;
    slot->kept = false;
    table_put_pointer(&l->context.placements, (*result)->value, NULL);
  }
  fuse_forget(l, fusion);
}

// With a range of shapes, the work at the largest counts too, since the choice is not timed.
static double elements_of(const Lowering *l, const Shape *shape) {
  enum { TOLERATED_GROWTH = 64 };
  const double typical = (double)backend_typical(l->backend, shape_count(shape));
  return fmax(typical, fmin((double)size_upper_bound(shape_count(shape)) / 8, typical * TOLERATED_GROWTH / 8));
}

bool recompute_in_reader(Lowering *l, const Fusion *fusion, const Node *reader, Emitter *probe, const Shape *domain,
                         const Index *at) {
  if (op_is_contraction(reader->op) || !can_dissolve(l, fusion, reader)) return false;
  const Reading reading = reading_of(l, fusion, probe, domain, at);
  const int statements = fusion_statements(&l->context, fusion);
  const double work = statements * elements_of(l, &fusion->domain) / l->backend->target.processors;
  if (probe->name_count + reading.places * statements > MOST_STATEMENTS || work > SMALL_WORK ||
      (reading.times - 1) * work > LAUNCH_WORK)
    return false;
  dissolve(l, fusion);
  return true;
}
