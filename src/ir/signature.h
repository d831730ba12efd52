// What a model or an engine takes and gives, and the shapes that it was built for.
#pragma once

#include "ir/shape.h"

typedef struct Port {
  const char *name;
  DType type;
  Shape shape; // each extent of an input is a constant or a bare symbol, which several extents may share
  ferrule_value_kind kind;
} Port;

typedef struct ShapeRange {
  int rank;
  int64_t min[MAX_RANK], opt[MAX_RANK], max[MAX_RANK];
} ShapeRange;

typedef struct Signature {
  Vec(Port) inputs, outputs;
  // At least one profile, each with a range for every input. The symbols' bounds cover all the profiles.
  Vec(ShapeRange *) profiles;
  const Symbol *run_counter; // counts a context's runs, for random operators; NULL if nothing reads it
} Signature;

// The index of a port, or -1.
int signature_find_input(const Signature *signature, const char *name);
int signature_find_output(const Signature *signature, const char *name);

// Fails, naming the input and its range, unless the profile allows the shape.
void signature_check_shape(const Signature *signature, int profile, int input, int rank, const int64_t *dims);

// Clears the bindings and binds the inputs' symbols, and the run counter to 0. Only the ranks and extents of `inputs`
// are read. Fails if a shape is outside the profile, or if two extents that share a symbol differ.
void signature_bind(const Signature *signature, int profile, const HostTensor *inputs, Bindings *bindings);

typedef enum RangePoint { POINT_MIN, POINT_OPT, POINT_MAX } RangePoint;

// Clears the bindings and binds them to one of a profile's three sets of shapes.
void signature_bind_point(const Signature *signature, int profile, RangePoint point, Bindings *bindings);
