// Activations that an operator names in an attribute.
#pragma once

#include "onnx/operators/common/shorthand.h"

typedef struct Activation {
  int function;
  int parameter_count;
  float parameters[2]; // alpha and beta, as ONNX names them
} Activation;

// With the default parameters. Case does not matter. Fails on an unknown name.
Activation activation_named(const char *name);
bool activation_same(const Activation *a, const Activation *b);
Value *activate(Graph *g, Activation activation, Value *x);
