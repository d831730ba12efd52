#include "cuda/tune/tuning_points.h"

#include <math.h>

#include "ir/sizes/late.h"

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
    vec_push(arena, &points->is_tuned, false);
  }
}

// How much longer the inputs are at `point` than at `tuned`, along the axis that changes most. Batches do not count.
static double lengthening(const Signature *signature, Bindings *point, Bindings *tuned) {
  double most = 1;
  vec_each (input, &signature->inputs) {
    for (int axis = input->shape.rank > 1; axis < input->shape.rank; ++axis) {
      const double own = ratio(size_eval(input->shape.dims[axis], point), size_eval(input->shape.dims[axis], tuned));
      if (fabs(log(own)) > fabs(log(most))) most = own;
    }
  }
  return most;
}

// What the guard saw stands for the first tuned shapes. Elsewhere a lone length or count is taken to follow the inputs'
// length, as the frames of a voice follow its text. A wrong guess only leaves some sizes less finely tuned.
static void bind_late_sizes(Arena *arena, const Module *module, const TuningPoints *points) {
  const LateSymbols list = late_symbols(arena, module);
  vec_each (point, &points->list) {
    const double factor = lengthening(&module->signature, *point, points->list.items[0]);
    vec_each (late, &list) {
      const Symbol *symbol = late->symbol;
      if (!symbol->seen) continue;
      const bool follows = late->binder->binds.count == 1 && symbol->likely > 1;
      const int64_t value =
          follows ? llround(fmin(fmax((double)symbol->likely * factor, 1), INT32_MAX)) : symbol->likely;
      bindings_set(*point, symbol, max_i64(symbol->min, min_i64(symbol->max, value)));
    }
  }
}

TuningPoints tuning_points(Arena *arena, const Module *module, int steps) {
  const Signature *signature = &module->signature;
  TuningPoints points = {0};
  for (int profile = 0; profile < signature->profiles.count; ++profile) {
    Bindings *tuned = bindings_create(arena);
    signature_bind_point(signature, profile, POINT_OPT, tuned);
    vec_push(arena, &points.list, tuned);
    vec_push(arena, &points.is_tuned, true);
    add_way(arena, signature, profile, POINT_MIN, steps, &points);
    add_way(arena, signature, profile, POINT_MAX, steps, &points);
  }
  bind_late_sizes(arena, module, &points);
  return points;
}
