// Runs the reference on extreme inputs that real use is likely to bring but that no case has, only to learn the
// tensors' magnitudes. If the model refuses such an input, it is ignored.
#include <math.h>

#include "guard/cases.h"
#include "guard/seed_roles.h"
#include "passes/precision/source_facts.h"
#include "runner/tensors.h"

// Magnitudes from pictures of 0 to 255 are multiplied by this. No picture is brighter, so they need little of the usual
// headroom for unseen data.
#define PICTURE_WEIGHT 0.3
// For the run towards the far end of a range.
#define FAR_OPERATIONS (2 * CHEAP_OPERATIONS)
#define FAR_BYTES 1e9
enum { LEAST_STRETCH = 4, MOST_STRETCH = 1024 };

static const Case *traced(const Case *c) { return c->rows ? c->rows : c; }

static Case variant_of(Arena *arena, const Case *base) {
  const size_t bytes = (size_t)base->subject->reference->signature.inputs.count * sizeof(HostTensor);
  return (Case){.subject = base->subject, .profile = base->profile, .inputs = arena_copy(arena, base->inputs, bytes)};
}

// ---- Larger values ----

// An engine that is built again knows its samples' ranges. Without any, a picture may not have been scaled.
static void survey_values(Arena *scratch, Job *job, const Case *base) {
  const Module *module = base->subject->reference;
  const Seed *seeds = seeds_infer(scratch, job->subject.reference, job->options, job->fixed, NULL);
  Case c = variant_of(scratch, base);
  bool recalled = false, guessed = false;
  for (int i = 0; i < module->signature.inputs.count; ++i) {
    const Span span = job->recalled[i];
    const bool is_known = span.low <= span.high, is_picture = picture_layout(&c.inputs[i]) != NOT_A_PICTURE;
    if (seeds[i].kind != SEED_NORMAL || (!is_known && !(is_picture && job->verdict.seeded && !job_is_calibrated(job))))
      continue;
    if (is_picture)
      seed_picture(scratch, is_known ? span.low : 0, is_known ? span.high : UINT8_MAX, (uint64_t)i, &c.inputs[i]);
    else
      seed_fill(scratch, &(Seed){.kind = SEED_REAL, .low = span.low, .high = span.high}, (uint64_t)i, &c.inputs[i]);
    *(is_known ? &recalled : &guessed) = true;
  }
  Error error;
  if (!(recalled || guessed) || !reference_trace(scratch, job, &c, 0, &error)) return;
  if (recalled)
    magnitudes_add(&job->magnitudes, module, c.trace.magnitudes);
  else
    magnitudes_add_large(&job->magnitudes, module, c.trace.magnitudes, PICTURE_WEIGHT);
}

// ---- Longer sums ----

typedef Vec(Size) Lengths;

static bool is_named_sum(const Value *value) {
  for (; !value->name; value = value->uses->node->outputs[0])
    if (value->use_count != 1 || value->uses->node->op != OP_VIEW) return false;
  return true;
}

static bool is_weighted_mean(const Node *matmul) {
  for (int i = 0; i < 2; ++i) {
    const Value *x = matmul->inputs[i];
    while (value_is(x, OP_VIEW) || node_is_map(x->node, SCALAR_CAST) || node_is_map(x->node, SCALAR_SELECT))
      x = x->node->inputs[x->node->input_count - 1];
    if (value_is(x, OP_SOFTMAX)) return true;
  }
  return false;
}

// The numbers of terms in the model's sums, where they vary. The sum within a mean has no name, and does not count.
static void find_lengths(Arena *arena, const Graph *graph, Lengths *lengths) {
  for_each_node (node, graph) {
    const Shape *shape = node->input_count ? &node->inputs[0]->shape : &(Shape){0};
    Size length = size_of(1);
    if (node->op == OP_MATMUL && !is_weighted_mean(node)) length = shape->dims[shape->rank - 1];
    if (node->op == OP_SCAN && dtype_is_float(node->outputs[0]->type)) length = shape->dims[node->as.scan.axis];
    if (node->op == OP_LOOP) length = node->as.loop.trips;
    if (node->op == OP_SCATTER && node->as.scatter.kind == REDUCE_SUM)
      length = node->inputs[1]->shape.dims[node->as.scatter.axis];
    if (node->op == OP_REDUCE && node->as.reduce.kind <= REDUCE_PRODUCT && dtype_is_float(node->outputs[0]->type) &&
        (is_named_sum(node->outputs[0]) || !strncmp(node->origin.sources[0]->op_type, "ReduceL", strlen("ReduceL"))))
      for (int axis = 0; axis < shape->rank; ++axis)
        if (node->as.reduce.axes >> axis & 1) length = size_mul(length, shape->dims[axis]);
    if (!size_is_constant(length)) vec_push(arena, lengths, length);
    for (int b = 0; b < 2 && node->bodies[b]; ++b) find_lengths(arena, node->bodies[b], lengths);
  }
}

// One of the inputs' symbols.
typedef struct Axis {
  const Symbol *symbol;
  int64_t base, least, most;
  bool summed; // a sum's length depends on it
  bool moves;  // those that are neither summed nor a batch move too, since they often have to agree with one that is
} Axis;

typedef struct Stretch {
  const Job *job;
  Vec(Axis) axes;
  Bindings *bindings;
} Stretch;

static bool is_symbol(const Symbol *symbol, const void *other) { return symbol == other; }

static void add_axis(Arena *arena, Stretch *s, const Symbol *symbol, int64_t base, bool leading,
                     const Lengths *lengths) {
  vec_each (known, &s->axes) {
    if (known->symbol != symbol) continue;
    known->moves |= !leading;
    return;
  }
  Axis axis = {.symbol = symbol, .base = base};
  vec_each (length, lengths)
    axis.summed |= size_any_symbol(*length, is_symbol, symbol) || (size_is_late(*length) && !leading);
  axis.moves = axis.summed || !leading;
  vec_push(arena, &s->axes, axis);
}

static Stretch find_axes(Arena *arena, const Job *job, const Case *base, int profile, const Lengths *lengths) {
  const Signature *signature = &job->subject.reference->signature;
  Stretch s = {.job = job, .bindings = bindings_create(arena)};
  vec_each (port, &signature->inputs) {
    for (int axis = 0; axis < port->shape.rank; ++axis) {
      const Symbol *symbol = size_as_symbol(port->shape.dims[axis]);
      if (symbol)
        add_axis(arena, &s, symbol, base->inputs[port - signature->inputs.items].dims[axis],
                 axis == 0 && port->shape.rank > 1, lengths);
    }
  }
  signature_bind_point(signature, profile, POINT_MIN, s.bindings);
  vec_each (axis, &s.axes) bindings_get(s.bindings, axis->symbol, &axis->least);
  signature_bind_point(signature, profile, POINT_MAX, s.bindings);
  vec_each (axis, &s.axes) bindings_get(s.bindings, axis->symbol, &axis->most);
  return s;
}

// Binds each axis that moves to `factor` times its base, within its range. Returns how many times as long that makes
// the sums.
static double stretch_by(const Stretch *s, double factor) {
  double growth = 1;
  vec_each (axis, &s->axes) {
    const double wanted = axis->moves ? ceil(factor * (double)axis->base) : (double)axis->base;
    const int64_t value = max_i64(wanted < (double)axis->most ? (int64_t)wanted : axis->most, axis->least);
    bindings_set(s->bindings, axis->symbol, value);
    if (axis->summed && axis->base) growth *= (double)value / (double)axis->base;
  }
  return growth;
}

// The largest factor that can be afforded or, if that would show no trend, one below 1.
static double choose_factor(const Stretch *s, double base_operations, double budget) {
  const double farthest = stretch_by(s, 0x1p31);
  for (int shift = 31; shift > 0; --shift) {
    const double factor = ldexp(1, shift), growth = stretch_by(s, factor);
    if (growth < LEAST_STRETCH && growth < farthest) break;
    // The estimate lacks the sizes that data decides.
    if (growth > MOST_STRETCH || base_operations * growth > budget) continue;
    const Cost cost = cost_of(s->job->subject.reference, s->bindings);
    if (cost.valid && cost.operations <= budget && cost.bytes <= FAR_BYTES) return factor;
  }
  return 1.0 / LEAST_STRETCH;
}

// A magnitude that grew as a power of the sums' length between two runs is extrapolated to the far end of the range.
static void extrapolate(Arena *scratch, Job *job, const Case *base, const Case *stretched, double growth,
                        double farthest) {
  Magnitudes before = {.by_name.arena = scratch}, after = {.by_name.arena = scratch};
  magnitudes_add(&before, base->subject->reference, base->trace.magnitudes);
  magnitudes_add(&after, stretched->subject->reference, stretched->trace.magnitudes);
  vec_each (each, &after.all) {
    const Magnitude *earlier = table_get_string(&before.by_name, (*each)->name);
    const double power = earlier && earlier->largest > 0 ? log((*each)->largest / earlier->largest) / log(growth) : 0;
    const double far = (*each)->largest * (power > 0.25 ? pow(farthest / growth, fmin(power, 2)) : 1);
    if (is_too_large_for_f16(far)) magnitudes_raise(&job->magnitudes, (*each)->name, far);
  }
}

static void survey_far_end(Arena *scratch, Job *job, const Case *base, int profile, const Lengths *lengths) {
  const Module *module = job->subject.reference;
  const Stretch s = find_axes(scratch, job, base, profile, lengths);
  const double farthest = stretch_by(&s, 0x1p31), budget = FAR_OPERATIONS * (job->gpu ? GPU_SPEEDUP : 1);
  if (farthest <= 1) return;
  const double growth = stretch_by(&s, choose_factor(&s, base->trace.operations, budget));
  Case *c = case_shaped(scratch, job, profile, s.bindings);
  Error error = {.message = "it would take too long"};
  for (int i = 0; growth != 1 && i < module->signature.inputs.count; ++i)
    tensor_tile(scratch, &base->inputs[i], &c->inputs[i]);
  if (growth == 1 || !reference_trace(scratch, job, c, growth > 1 ? 4 * budget : 0, &error)) {
    verdict_note(&job->verdict, "how large sums grow at the far end of the shape range: %s", error.message);
    return;
  }
  extrapolate(scratch, job, base, c, growth, farthest);
}

// The case whose tensors came nearest to FP16's limit, by the sum of their magnitudes' logarithms.
static const Case *largest_case(const Job *job) {
  const Case *best = NULL;
  double best_score = -1;
  vec_each (c, &job->cases) {
    const Case *run = traced(*c);
    double score = 0;
    for (int i = 0; i < run->subject->reference->value_count; ++i)
      score += log1p(fmin(fmax(run->trace.magnitudes[i], 0), 1e5));
    if (score > best_score) best = run, best_score = score;
  }
  return best;
}

void survey_extremes(Job *job) {
  Arena *scratch = arena_open();
  survey_values(scratch, job, traced(job->cases.items[0]));
  Lengths lengths = {0};
  find_lengths(scratch, job->subject.reference->graph, &lengths);
  const Case *base = lengths.count ? largest_case(job) : NULL;
  for (int profile = 0; base && profile < job->subject.reference->signature.profiles.count; ++profile) {
    Arena *inputs = arena_open();
    survey_far_end(inputs, job, base, profile, &lengths);
    arena_close(inputs);
  }
  arena_close(scratch);
}
