// Assembles the sites' proposals into a scheme. Two convolutions whose results are added can share one integer
// accumulator only if their sums have the same scale, so their weight scales are matched where that adds little error.
#include <math.h>

#include "eval/eval.h"
#include "passes/precision/quantised.h"
#include "quant/calibrator.h"

// Matching may raise the squared error of the two layers' weights by at most this factor.
#define MOST_NOISE_GROWTH 8
enum { MOST_MAPS = 4 };

typedef struct Member {
  const Layer *layer;
  const Site *site;
  const SchemeTensor *tensor;
  SchemeLayer *entry;
  double *gains; // by which each column is multiplied on its way to the sum, less their signs
} Member;

// Multiplies the gains by a constant that is a broadcast of one number for each column. False for any other value.
static bool take_gains(Arena *arena, Value *scale, const Member *m) {
  const int64_t columns = m->entry->columns;
  const int axis = product_column_axis(m->layer->node);
  Strided walk;
  HostTensor source;
  if (!eval_constant(arena, value_view_source(scale, &walk), columns, &source) ||
      !strided_is_constant(&walk, scale->shape.rank))
    return false;
  for (int i = 0; i < scale->shape.rank; ++i)
    if (i != axis && !size_is(scale->shape.dims[i], 1) && !size_is(walk.strides[i], 0)) return false;
  for (int64_t column = 0; column < columns; ++column)
    m->gains[column] *=
        fabs(element_get_double(source.type, source.data, walk.offset.constant + column * walk.strides[axis].constant));
  return true;
}

// Finds the convolution that makes the value, with at most shifts and scales after it, as of a BatchNorm.
static bool find_summand(Arena *arena, const Table *members, Value *value, int maps, Member *found) {
  if (value->use_count != 1) return false;
  const Member *member = table_get_pointer(members, value->node);
  if (member) {
    *found = *member;
    found->gains = arena_new(arena, double, member->entry->columns);
    for (int64_t column = 0; column < member->entry->columns; ++column) found->gains[column] = 1;
    return true;
  }
  const bool scales = is_map(value, SCALAR_MUL);
  if (!maps || (!scales && !is_map(value, SCALAR_ADD) && !is_map(value, SCALAR_SUB)) ||
      !find_summand(arena, members, operand(value, 0), maps - 1, found))
    return false;
  Member shift = *found; // which must be such a constant too
  if (!scales) shift.gains = arena_new(arena, double, found->entry->columns);
  return take_gains(arena, operand(value, 1), &shift);
}

// The summed variance of the codes in one of the layer's sums.
static double code_power(const Member *m) {
  const Statistics *statistics = m->site->statistics;
  if (!statistics || !statistics->count) return (double)(m->layer->depth * m->layer->taps);
  double power = 0;
  for (int64_t c = 0; c < m->layer->channels; ++c) {
    const double mean = statistics->channels[c].sum / statistics->count;
    const double step = (double)m->tensor->scale * (m->tensor->spread ? m->tensor->spread[c] : 1);
    power += fmax(statistics->channels[c].squares / statistics->count - mean * mean, 0) / (step * step);
  }
  return power * (double)m->layer->taps / (double)m->layer->groups;
}

static double unit_of(const Member *m, int64_t column) {
  return (double)m->tensor->scale * m->entry->scales[column] * m->gains[column];
}

static void match_scales(Arena *arena, const Member *a, const Member *b) {
  const int64_t columns = a->entry->columns;
  const double a_power = code_power(a), b_power = code_power(b);
  double apart = 0, together = 0;
  float *a_scales = arena_new(arena, float, columns), *b_scales = arena_new(arena, float, columns);
  for (int64_t column = 0; column < columns; ++column) {
    const double unit = fmax(unit_of(a, column), unit_of(b, column));
    apart += a_power * pow(unit_of(a, column), 2) + b_power * pow(unit_of(b, column), 2);
    together += (a_power + b_power) * unit * unit;
    a_scales[column] = (float)(unit / a->tensor->scale / a->gains[column]);
    b_scales[column] = (float)(unit / b->tensor->scale / b->gains[column]);
    if (!(a_scales[column] < 0x1p50F && b_scales[column] < 0x1p50F)) return; // a gain is next to nothing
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
    for (int i = 0; i < site->layers.count && !site_is_attention(site) && !site->only_stored; ++i) {
      const Member member = {site->layers.items[i], site, proposed, &tensor.layers.items[i], NULL};
      table_put_pointer(&members, member.layer->node, arena_copy(arena, &member, sizeof member));
    }
  }
  for_each_node (node, c->module->graph) {
    if (!node_is_map(node, SCALAR_ADD)) continue;
    Member a, b;
    if (find_summand(arena, &members, node->inputs[0], MOST_MAPS, &a) &&
        find_summand(arena, &members, node->inputs[1], MOST_MAPS, &b) && a.tensor->type == b.tensor->type &&
        a.layer->node->op == b.layer->node->op && a.layer->groups == 1 && b.layer->groups == 1)
      match_scales(arena, &a, &b);
  }
  return scheme;
}
