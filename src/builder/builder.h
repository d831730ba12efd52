// Making engines: by a build, from a file, or by a refit; and verifying them.
#pragma once

#include "job/job.h"

// (build.c)
Engine *engine_build(Arena *arena, Model model, const Options *options);

// Checks the bytes, which must last as long as the arena, and makes an engine that suits the options' device.
// (load.c)
Engine *engine_load(Arena *arena, Bytes bytes, const Options *options);

// Compares the engine with a model, or with its own if `model` is NULL, and fills `object` with the verdict. Returns
// false if they disagree. (verify.c)
bool engine_verify(json_t *object, const Engine *engine, const Model *model, const Options *options);

// See ferrule_engine_refit. `model` may be NULL. (refit.c)
Engine *engine_refit(Arena *arena, const Engine *engine, const Model *model, TensorSet weights, const Options *options);

// Fails unless an engine and a model have inputs and outputs of the same names and types. (verify.c)
void signature_require_same_ports(const Signature *engine, const Signature *model);
