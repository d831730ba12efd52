// Host tensors on their way between the caller and a signature.
#pragma once

#include "ir/signature.h"
#include "onnx/onnx.h"

// Checks a caller's tensor. The result shares its data.
HostTensor tensor_from_public(const ferrule_tensor *tensor);
ferrule_tensor tensor_to_public(const char *name, const HostTensor *tensor);

HostTensor tensor_clone(Arena *arena, const HostTensor *tensor);
HostTensor *tensors_clone(Arena *arena, const HostTensor *tensors, int count);
// Gives data to a tensor of the source's type and rank: the source's, cut short or repeated along each axis.
void tensor_tile(Arena *arena, const HostTensor *source, HostTensor *result);
// A port's type and extents, without data. An extent that is not bound yet is -1.
HostTensor tensor_of_port(const Port *port, Bindings *bindings);
bool tensor_same_shape(const HostTensor *a, const HostTensor *b);
const char *tensor_spell_shape(Arena *arena, const HostTensor *tensor); // "1x3x224x224" or "scalar"
const HostTensor *tensor_set_find(TensorSet set, const char *name);     // NULL if it is absent

// The index of an input. Fails, listing the inputs, if there is none of that name.
int input_index(const Signature *signature, const char *name);

// Puts a tensor in its place among `inputs`, which start zeroed. Fails on a wrong name or type, or a second one.
void inputs_place(const Signature *signature, const char *name, const HostTensor *tensor, HostTensor *inputs);
// Fails if one has not been placed.
void inputs_require_all(const Signature *signature, const HostTensor *inputs);
