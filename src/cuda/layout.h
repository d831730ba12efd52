// The orders in which a value's axes can lie in memory, and whether a placement suits a tactic.
#pragma once

#include "cuda/tactic.h"
#include "eval/weight.h"

// Some of a shape's axes, outermost first.
typedef struct Axes {
  int count;
  int at[MAX_RANK];
} Axes;

typedef struct Layout {
  DType type;
  Axes order;
  bool padded; // rows start on multiples of 16 bytes
} Layout;

Axes axes_in_order(int rank);
// Sorts by falling stride. An axis whose stride is given as 0 stays where it is.
Axes axes_by_stride(int rank, const double *strides);
Axes axes_of_placement(Backend *backend, const Placement *at, const Shape *shape);
// Those that have a bit in the mask, less any of extent 1.
Axes axes_select(const Axes *axes, unsigned mask, const Shape *shape);
Size axes_product(const Axes *axes, const Shape *shape);

static inline Layout layout_dense(DType type, int rank) { return (Layout){type, axes_in_order(rank), false}; }
// `type` stands in for one that the demand leaves open.
Layout layout_of_demand(const Demand *demand, DType type, int rank);
// The layout in which to keep what a view reads, in the hope that the view then has `layout`.
Layout layout_before_view(Backend *backend, const Node *view, Layout layout);
// A placement at the start of no buffer yet. `*bytes` is how large that must be.
Placement layout_place(const Layout *layout, const Shape *shape, Size *bytes);

// Where `value` is if `source`, which it is or views through any number of views, is at `at`. False if no strides say.
bool placement_through_views(const Value *value, const Value *source, const Placement *at, Placement *result);
// `bytes` is the size of the buffer.
bool placement_meets(const Placement *at, const Shape *shape, const Demand *demand, Size bytes);
// Gives the axes of extent 1 the strides that a demand promises.
void placement_tidy(Placement *at, const Shape *shape, const Demand *demand);
bool placement_same(const Placement *a, const Placement *b, const Shape *shape);
// Puts a weight of constant shape among the plan's.
Placement placement_of_constant(Backend *backend, Value *weight, const Layout *layout);
