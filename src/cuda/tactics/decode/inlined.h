// Operands and results that a hand-written kernel computes on the spot, from whatever expression the graph has for
// them. A tactic claims the nodes as a region, and the generic kernels' emitter writes them as device functions.
#pragma once

#include "cuda/generic/emitter.h"

// ---- Claiming ----

typedef struct Region {
  Backend *backend;
  Group *group;
  Group *const *owners;
} Region;

// True if the group's nodes are all that read the value, directly or through views.
bool region_is_only_reader(const Region *region, const Value *value);
// True if the value's node is free to join: no group has it, and only this one reads it.
bool region_may_take(const Region *region, const Value *value);

// Makes an input of whatever the value is computed from that the group's nodes do not give.
void region_add_inputs(const Region *region, Value *value);

// Takes the element-wise nodes that lead to these values and to nothing else, and makes inputs of the rest. Maps that a
// product could take as its epilogue are left to it. Values that are inputs already stay so.
void region_take_operands(const Region *region, Value *const *values, int count);

// ---- Writing ----

// An emitter that finds the group's inputs where they are placed. Its kernel is `e->k`.
Emitter *inlined_begin(Backend *backend, const Group *group, const char *name, int threads);
// Adds the functions that have been written to the kernel's code.
void inlined_end(Emitter *e);

// Opens "DEVICE signature", in which a thread has that many lanes. emit_close ends it.
void inlined_open(Emitter *e, const char *signature, int lanes);
// A coordinate that is one of the function's parameters. That of the lanes is a multiple of their number.
Index inlined_coordinate(Emitter *e, const char *parameter, Size extent);
Index inlined_lanes(Emitter *e, const char *parameter, Size extent);
// Sets each lane of an array of that name.
void inlined_assign(Emitter *e, const char *array, Expression element);

// Stores the group's outputs from `first` on, each of which has the element at these coordinates.
void inlined_store_outputs(Emitter *e, const Group *group, int first, const Index *at);

// A statement that records a fault if the eight floats `x` overflow when they are rounded to `type` as that value.
const char *inlined_check(Emitter *e, Value *value, DType type);
