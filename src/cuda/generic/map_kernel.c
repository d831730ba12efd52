// The kernel that gives each thread a few neighbouring elements of its results.
#include "cuda/generic/fusion.h"

enum { MOST_THREADS = 256, FEWEST_FOR_LANES = 64 };

// The result whose order in memory the threads follow: the last, unless an earlier one goes against what is read.
static const Result *main_result(Context *context, const Fusion *fusion, FusionSurvey *survey) {
  const Result *main = NULL;
  vec_each (result, &fusion->results) {
    if ((*result)->stored) main = *result;
  }
  ensure(main);
  const Shape *shape = &main->value->shape;
  *survey = fusion_survey(context, fusion, shape);
  const Axes read = axes_select(&survey->read.order, ~0u, shape);
  vec_each (result, &fusion->results) {
    if (read.count && (*result)->stored && shape_same(&(*result)->value->shape, shape) &&
        !size_is((*result)->at.walk.strides[read.at[read.count - 1]], 1))
      main = *result;
  }
  return main;
}

static int choose_lanes(Backend *backend, const Result *main, const Axes *order, int lanes, bool loops) {
  const Shape *shape = &main->value->shape;
  const int64_t count = backend_typical(backend, shape_count(shape));
  if (count < FEWEST_FOR_LANES || !order->count) return 1;
  const int inner = order->at[order->count - 1];
  const bool rows_touch =
      order->count == 1 || size_same(main->at.walk.strides[order->at[order->count - 2]], shape->dims[inner]);
  if (!size_is(main->at.walk.strides[inner], 1)) return 1;
  // Lanes that straddle two rows share no addresses, which only a plain walk through dense memory can afford.
  while ((loops || !rows_touch) && lanes > 1 && !size_divides(shape->dims[inner], size_of(lanes), NULL)) lanes /= 2;
  while (loops && lanes > 1 && count / lanes < backend->target.processors * (int64_t)128) lanes /= 2;
  return lanes;
}

static void emit_results(Emitter *e, const Fusion *fusion, const Shape *shape, const Axes *order, Index position) {
  Index at[MAX_RANK] = {0};
  index_spread(e, position, shape, order, at);
  // All the loads come first, so that they need not wait for stores that might alias them.
  Expression *elements = arena_new(e->arena, Expression, fusion->results.count);
  for (int i = 0; i < fusion->results.count; ++i)
    elements[i] = result_compute(e, fusion->results.items[i], shape, at, ALWAYS);
  for (int i = 0; i < fusion->results.count; ++i)
    result_store(e, fusion->results.items[i], shape, at, elements[i], ALWAYS);
}

void emit_map_kernel(Context *context, Block *block, const Fusion *fusion) {
  FusionSurvey survey;
  const Node *contraction = fusion_contraction(fusion);
  const Result *main = contraction ? fusion->results.items[0] : main_result(context, fusion, &survey);
  if (contraction)
    survey = fusion_survey(context, fusion, &main->value->shape);
  else if (emit_transpose_kernel(context, block, fusion, main, &survey))
    return;

  const Shape *shape = &main->value->shape;
  const Axes all = axes_of_placement(context->backend, &main->at, shape), order = axes_select(&all, ~0u, shape);
  const int lanes = choose_lanes(context->backend, main, &order, survey.lanes, contraction != NULL);
  const Size count = shape_count(shape), vectors = size_div(count, size_of(lanes));
  // Smaller blocks spread a small kernel over more processors.
  const bool small =
      backend_typical(context->backend, vectors) / MOST_THREADS < 2 * (int64_t)context->backend->target.processors;
  const int block_threads = small ? MOST_THREADS / 2 : MOST_THREADS;
  const char *name = contraction ? op_name(contraction->op) : "map";
  Emitter *e = emitter_begin(context, arena_printf(context->backend->arena, "generic_%s", name), block_threads);
  e->approximate = survey.approximate;
  emitter_reach(e, count);
  emitter_set_lanes(e, lanes);

  const Index thread = index_define(e, vectors, "(Index)blockIdx.x * %d + threadIdx.x", block_threads);
  emit_open(e, "if (%s < %s)", index_text(e, thread).text, emit_size(e, vectors));
  emit_results(e, fusion, shape, &order, index_lanes(e, thread));
  emit_close(e);
  Size threads = vectors;
  if (!size_same(size_times(vectors, lanes), count)) {
    // What is left over gets a thread for each element.
    const Size skipped = size_times(vectors, lanes - 1);
    threads = size_sub(count, skipped);
    emitter_set_lanes(e, 1);
    emit_open(e, "else if (%s < %s)", index_text(e, thread).text, emit_size(e, threads));
    emit_results(e, fusion, shape, &order,
                 index_define(e, count, "%s + %s", index_text(e, thread).text, emit_size(e, skipped)));
    emit_close(e);
  }
  emitter_finish(e, block, "generic.cuh", size_ceil_div(threads, size_of(block_threads)),
                 emit_text(e, "%d lanes", lanes));
}
