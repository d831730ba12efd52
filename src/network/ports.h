// A network's inputs and outputs: what callers exchange, and the nodes between that and what the layers see.
#pragma once

#include "network/emitter.h"

// The type and shape that the user sees, without an implicit batch. `names` is never NULL.
OnnxType port_declared(Arena *arena, ferrule_value *value);
// What callers give or get; and what the layers that read an input see.
DType port_outer_type(ferrule_value *value);
DType port_inner_type(ferrule_value *value);

typedef struct NetworkPort {
  ferrule_value *value;
  const char *name;
  PortView view;
  DType inner, outer;
  bool is_exchanged; // the engine itself converts between the two types, and checks that each value fits
} NetworkPort;

// `may_exchange` is false for a model that must stand alone.
NetworkPort port_plan(Emitter *e, ferrule_value *value, bool may_exchange);
// True if the layers use the engine's tensor as it is.
bool port_is_direct(const NetworkPort *port);

// Each writes the port's nodes, if it has any, and returns its declaration in the model.
OnnxValue port_emit_input(Emitter *e, const NetworkPort *port);
OnnxValue port_emit_output(Emitter *e, const NetworkPort *port);

// Turns an input's declared shape ranges into the engine's.
void port_set_ranges(Emitter *e, const NetworkPort *port, Options *options);
