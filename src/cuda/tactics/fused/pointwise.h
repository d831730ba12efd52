// A pointwise layer as either tier's tactic has claimed it, for the tactics that offer to take it over.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/product.h"

// The group's first input is the product's, with its channels innermost.
typedef struct Pointwise {
  const LinearSum *sum;
  const Product *product;
  const Epilogue *epilogue;
  OperandFormat format;
} Pointwise;

// True for a group of one matmul or 1x1 convolution with a weight. `group` may be NULL.
bool pointwise_of_any_type(const Group *group, Pointwise *pointwise);
// Likewise, in float16 or bfloat16.
bool pointwise_of(const Group *group, Pointwise *pointwise);

// True if the group stores one value, `reader` takes that as its first input, and takes it nowhere else.
bool feeds_first_input(const Group *group, const Group *reader);

// True if a generic kernel reads the value as float16 vectors that vary only by image and by channel.
bool is_gate_for_channels(const Group *maps, const Value *gates);
