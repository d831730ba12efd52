#include "cuda/tune/tuning_points.h"

#include <math.h>

static double ratio(int64_t to, int64_t from) { return (double)max_i64(to, 1) / (double)max_i64(from, 1); }

static void add_way(Arena *arena, const Signature *signature, int profile, RangePoint end, int most,
                    TuningPoints *points) {
  const ShapeRange *ranges = signature->profiles.items[profile];
  Bindings *ends = bindings_create(arena);
  signature_bind_point(signature, profile, end, ends);
  double doublings = 0;
  for (int i = 0; i < signature->inputs.count; ++i) {
    double growth = 1;
    for (int axis = 0; axis < ranges[i].rank; ++axis)
      growth *= ratio(size_eval(signature->inputs.items[i].shape.dims[axis], ends), ranges[i].opt[axis]);
    doublings = fmax(doublings, fabs(log2(growth)));
  }
  const int steps = (int)fmin(most, round(doublings));
  for (int step = 1; step <= steps; ++step) {
    Bindings *point = bindings_create(arena);
    signature_bind_point(signature, profile, POINT_OPT, point);
    for (int i = 0; i < signature->inputs.count; ++i)
      for (int axis = 0; axis < ranges[i].rank; ++axis) {
        const ShapeRange *range = &ranges[i];
        const Symbol *symbol = size_as_symbol(signature->inputs.items[i].shape.dims[axis]);
        const double whole_way = ratio(size_eval(signature->inputs.items[i].shape.dims[axis], ends), range->opt[axis]);
        const int64_t extent = llround((double)max_i64(range->opt[axis], 1) * pow(whole_way, (double)step / steps));
        if (symbol) bindings_set(point, symbol, min_i64(max_i64(extent, range->min[axis]), range->max[axis]));
      }
    vec_push(arena, &points->list, point);
  }
}

TuningPoints tuning_points(Arena *arena, const Signature *signature, int steps) {
  TuningPoints points = {0};
  for (int profile = 0; profile < signature->profiles.count; ++profile) {
    Bindings *tuned = bindings_create(arena);
    signature_bind_point(signature, profile, POINT_OPT, tuned);
    vec_push(arena, &points.list, tuned);
    add_way(arena, signature, profile, POINT_MIN, steps, &points);
    add_way(arena, signature, profile, POINT_MAX, steps, &points);
  }
  return points;
}
