// The extents of a model's inputs: which axes are one dimension, and the range of each. They outlast one import, since
// what an import learns of the model narrows them for the next. A span is a dimension's least, tuned and greatest
// extent within one profile.
#pragma once

#include "onnx/format/model.h"

typedef struct Span {
  int64_t min, opt, max;
} Span;

// What an axis stands for. Where axes share a dimension, the latest of their roles in this list counts.
typedef enum AxisRole {
  AXIS_CACHED, // of an input that is named as a cache is
  AXIS_LENGTH,
  AXIS_CHANNELS,
  AXIS_VOLUME_SIDE,
  AXIS_PICTURE_SIDE,
  AXIS_SOUND,
  AXIS_SEQUENCE_COUNT,
  AXIS_SEQUENCE_ELEMENTS,
  AXIS_BATCH,
  AXIS_PAST
} AxisRole;

// Why the model takes nothing beyond one end of a span.
typedef struct Bound {
  const char *reason; // NULL if the end is as it was asked for
  int64_t asked;
} Bound;

// A dimension within one profile.
typedef struct Extents {
  Span span;
  bool given;      // by a range
  Bound bounds[2]; // below and above
} Extents;

// An extent that varies.
typedef struct Dimension {
  const char *name;
  AxisRole role;
  int64_t sampled;               // its extent in the sample, or -1
  Extents *extents;              // for each profile
  Vec(struct Dimension *) terms; // unless there are none, it is their sum
  Size size;                     // in the latest import
  bool has_size;
} Dimension;

// A tensor that crosses the API.
typedef struct Entrance {
  const char *name;
  DType type;
  ferrule_value_kind kind;
  int rank; // -1 until it is known
  int64_t declared[MAX_RANK];
  const char *const *dimension_names; // may be NULL
  Dimension *dimensions[MAX_RANK];    // NULL for a declared extent
  const ShapeRange **ranges;          // for each profile; NULL where none is given
} Entrance;

typedef struct Entrances {
  Arena *arena;
  const OnnxModel *model;
  const ImportOptions *options;
  Vec(Entrance) all;
  int *firsts; // for each of the model's inputs, the first of its entrances
  int profile_count;
  Vec(Dimension *) dimensions;
  Table named; // -> Dimension
} Entrances;

// ---- dimensions.c ----

Entrances *entrances_create(Arena *arena, const OnnxModel *model, const ImportOptions *options);

// NULL if the sample lacks it.
const HostTensor *sample_of(const ImportOptions *options, const char *input);

// The names of the tensors that stand for a value, in the order of datum_to_parts.
const char *part_name(Arena *arena, const char *name, ferrule_value_kind kind, int part);

// A sum's span follows from those of its terms.
Span dimension_span(const Dimension *dimension, int profile);
// Makes `dimension` the sum of the terms and returns true, unless the ranges or the sample say that it is not.
bool dimension_define(const Entrances *entrances, Dimension *dimension, Dimension *const *terms, int count);

// Gives the signature its input ports, its profiles and their limits, with new symbols.
void entrances_declare(Entrances *entrances, Module *module);
// Says which ranges were chosen, and which were narrowed.
void entrances_report(const Entrances *entrances, const Signature *signature);

// ---- axis_roles.c ----

// Gives each dimension its role, and its span in the profiles that do not give one.
void choose_usual_spans(Entrances *entrances);
// True for a name that exporters give to any axis that varies.
bool is_placeholder_name(const char *name);

// ---- fit.c ----

// Fits the dimensions to the checks of the module that was imported with them, apart from the conditions in `presumed`.
// Returns true if that changed any.
bool fit_dimensions(Entrances *entrances, const Module *module, const Table *presumed);

// ---- tuned_shapes.c ----

// Returns true if it moved a tuned extent.
bool fit_tuned_shapes(Entrances *entrances, const Module *module);
