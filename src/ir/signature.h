// What a model or an engine takes and gives, and the shapes that it was built for.
#pragma once

#include "ir/state_layout.h"

typedef struct Port {
  const char *name;
  DType type;
  Shape shape; // an input's extent is a constant, a bare symbol, or a sum of those that other extents are
  ferrule_value_kind kind;
} Port;

// The end of a range that has no limit but memory.
enum { OPEN_EXTENT = INT32_MAX };

typedef struct ShapeRange {
  int rank;
  int64_t min[MAX_RANK], opt[MAX_RANK], max[MAX_RANK];
} ShapeRange;

// An end of a range that the model itself sets, so that no option can widen it.
typedef struct ShapeLimit {
  int profile, input, axis;
  bool upper;
  int64_t asked; // where the end would otherwise be
  const char *reason;
} ShapeLimit;

typedef struct Signature {
  Vec(Port) inputs, outputs;
  // At least one profile, each with a range for every input. The symbols' bounds cover all the profiles.
  Vec(ShapeRange *) profiles;
  Vec(ShapeLimit) limits;
  const Symbol *run_counter; // counts a context's runs, for random operators; NULL if nothing reads it
  const StateLayout *state;  // NULL if there is none
} Signature;

// The index of a port, or -1.
int signature_find_input(const Signature *signature, const char *name);
int signature_find_output(const Signature *signature, const char *name);

// As in "1x3x224x224", with ? for a negative extent and * for an open one; and as in "1x8 to *x512".
const char *extents_spell(Arena *arena, int rank, const int64_t *dims);
const char *range_spell(Arena *arena, const ShapeRange *range);

// The largest extent of the axis that is worth tuning and checking for: the range's end, unless that is open.
int64_t range_far_extent(const ShapeRange *range, int axis);

// Fails, naming the input, its range and the cure, unless the profile allows the shape.
void signature_check_shape(const Signature *signature, int profile, int input, int rank, const int64_t *dims);

// Clears the bindings and binds the inputs' symbols, and the run counter to 0. Only the ranks and extents of `inputs`
// are read. Fails if a shape is outside the profile, or if two extents that share a symbol
// disagree.
void signature_bind(const Signature *signature, int profile, const HostTensor *inputs, Bindings *bindings);

typedef enum RangePoint { POINT_MIN, POINT_OPT, POINT_MAX } RangePoint;

// Clears the bindings and binds them to one of a profile's three sets of shapes. POINT_MAX takes the far extents.
void signature_bind_point(const Signature *signature, int profile, RangePoint point, Bindings *bindings);
