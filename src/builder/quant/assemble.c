// Puts the sites' proposals together. Two convolutions whose results are added run as one if a code of either stands
// for the same amount, so their weight scales are matched where that adds little error.
#include <math.h>

#include "builder/quant/calibrator.h"
#include "passes/pass.h"

// How many times the power of the two layers' weight error may grow.
#define MOST_NOISE_GROWTH 8

typedef struct Member {
  const Layer *layer;
  const Site *site;
  const SchemeTensor *tensor;
  SchemeLayer *entry;
} Member;

// The convolution that makes the value, with at most a bias after it.
static const Member *summand(const Table *members, Value *value) {
  if (value->use_count == 1 && is_map(value, SCALAR_ADD) && value_is(beneath_views(operand(value, 1)), OP_CONSTANT))
    value = operand(value, 0);
  return value->use_count == 1 ? table_get_pointer(members, value->node) : NULL;
}

// The summed variance of the codes in one of the layer's sums.
static double code_power(const Member *m) {
  const Statistics *statistics = m->site->statistics;
  if (!statistics || !statistics->count) return (double)(m->layer->channels * m->layer->taps);
  double power = 0;
  for (int64_t c = 0; c < m->layer->channels; ++c) {
    const double mean = statistics->channels[c].sum / statistics->count;
    const double step = (double)m->tensor->scale * (m->tensor->spread ? m->tensor->spread[c] : 1);
    power += fmax(statistics->channels[c].squares / statistics->count - mean * mean, 0) / (step * step);
  }
  return power * (double)m->layer->taps;
}

static double unit_of(const Member *m, int64_t column) { return (double)m->tensor->scale * m->entry->scales[column]; }

static void match_scales(Arena *arena, const Member *a, const Member *b) {
  const int64_t columns = a->entry->columns;
  const double a_power = code_power(a), b_power = code_power(b);
  double apart = 0, together = 0;
  float *a_scales = arena_new(arena, float, columns), *b_scales = arena_new(arena, float, columns);
  for (int64_t column = 0; column < columns; ++column) {
    const double unit = fmax(unit_of(a, column), unit_of(b, column));
    apart += a_power * pow(unit_of(a, column), 2) + b_power * pow(unit_of(b, column), 2);
    together += (a_power + b_power) * unit * unit;
    a_scales[column] = (float)(unit / a->tensor->scale);
    b_scales[column] = (float)(unit / b->tensor->scale);
  }
  if (together > MOST_NOISE_GROWTH * apart && !dtype_is_float(a->tensor->type)) return;
  a->entry->scales = a_scales;
  b->entry->scales = b_scales;
}

Scheme *assemble(Arena *arena, const Calibrator *c, const Site *only) {
  Scheme *scheme = arena_new(arena, Scheme, 1);
  Table members = {.arena = arena};
  vec_each (site, &c->sites) {
    if (site->format == FORMAT_WIDE || (only && site != only)) continue;
    const SchemeTensor *proposed = &site->proposals[site->format].tensor;
    SchemeTensor tensor = *proposed;
    tensor.layers.items =
        arena_copy(arena, proposed->layers.items, (size_t)proposed->layers.count * sizeof(SchemeLayer));
    tensor.layers.capacity = 0;
    vec_push(arena, &scheme->tensors, tensor);
    for (int i = 0; i < site->layers.count; ++i) {
      const Member member = {site->layers.items[i], site, proposed, &tensor.layers.items[i]};
      table_put_pointer(&members, member.layer->node, arena_copy(arena, &member, sizeof member));
    }
  }
  for_each_node (node, c->module->graph) {
    if (!node_is_map(node, SCALAR_ADD)) continue;
    const Member *a = summand(&members, node->inputs[0]), *b = summand(&members, node->inputs[1]);
    if (a && b && a->tensor->type == b->tensor->type && a->layer->node->op == b->layer->node->op)
      match_scales(arena, a, b);
  }
  return scheme;
}
