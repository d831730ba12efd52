// Rotary embeddings and norms of single heads: what the tactic that runs them alone shares with the one that runs them
// in the projection's kernel.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/tactics/rotary/rotary_parameters.cuh"

enum { ROTARY_VECTOR = 8, MOST_ADJUSTMENTS = 6, MOST_SIBLINGS = 2 };

// How a value in memory is read. Each of its coordinates is a linear function of those of the result, whose last axis
// stands for the place within the head or the table's row.
typedef struct RotaryRead {
  Value *value;
  int inner_axis;
  unsigned merged_axes; // these step as one, and the innermost has the coordinate of them all
  Strided coordinates[MAX_RANK];
} RotaryRead;

// One step after the norm: a product or a sum with a constant for each element of the head, or a rounding to a half
// type.
typedef struct Adjustment {
  ScalarOp op;
  const float *constants;
  DType rounding;
} Adjustment;

// The groups that read one projection, which are listed as they are scheduled.
typedef struct Siblings {
  int claimed, count;
  const Group *groups[MOST_SIBLINGS];
} Siblings;

// A group's detail. Its inputs are those of `reads`, and then the epilogue's.
typedef struct Rotary {
  RotaryParameters p;
  Value *root; // with a head on its last axis
  enum { ROTARY_HEADS, ROTARY_COSINES, ROTARY_SINES, ROTARY_READS } read_count;
  RotaryRead reads[ROTARY_READS];
  float epsilon;
  Adjustment adjustments[MOST_ADJUSTMENTS]; // last first
  int adjustment_count;
  Vec(Node *) nodes;
  Siblings *siblings;
  Epilogue epilogue;
} Rotary;

extern const Tactic rotary_tactic;

// Fills in all up to `nodes`, if the value is made so and nothing else reads what lies on the way. (rotary_match.c)
bool rotary_match(Arena *arena, Value *root, Rotary *rotary);

// Where an input's elements lie, by the root's coordinates.
Placement rotary_placement(const Group *group, int input);

// Defines the struct that rotary_heads.cuh takes, with the caller's own `members` too.
void rotary_write(KernelWriter *k, const char *name, const Group *group, const char *members);
