// A sketch imports nodes one at a time, to learn the types and shapes of their results. It is never built or run.
// Defining a name again replaces its meaning. A failure leaves the sketch usable.
#pragma once

#include "onnx/format/model.h"

typedef struct Sketch Sketch;

// `model` supplies the opsets and the local functions, and must last as long as the arena.
Sketch *sketch_create(Arena *arena, const OnnxModel *model);

// A tensor of which only the type and the shape are known.
void sketch_opaque(Sketch *sketch, const char *name, DType type, const Shape *shape);
void sketch_constant(Sketch *sketch, const OnnxTensor *tensor);
void sketch_node(Sketch *sketch, const OnnxNode *node);

// An extent that varies. Those of one name are equal; one whose name is NULL is like no other.
Size sketch_extent(Sketch *sketch, const char *name);

// The declared type of a tensor, with its shape in `*shape`. Fails for a sequence or an optional.
DType sketch_type(Sketch *sketch, const char *name, Shape *shape);
// The elements of a small integer tensor, if they follow from constants and shapes; else NULL.
const Size *sketch_elements(Sketch *sketch, const char *name, int *count);
