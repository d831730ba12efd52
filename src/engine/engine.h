// Engines: what they hold, their files and their descriptions.
#pragma once

#include "plan/engine_file.h"
#include "runner/seed.h"

typedef struct Model {
  const OnnxModel *onnx;
  const char *name; // for messages
  Digest identity;  // of the ONNX file
} Model;

// Immutable once it is made. All of it is in the arena that it was made in.
typedef struct Engine {
  const Signature *signature;
  const Plan *plan;     // of a GPU engine,
  const Module *module; // or of a CPU one
  Bytes bundle;         // the model; `data` is NULL if the engine does not hold it
  Bytes record;         // of a GPU engine's tuning; `data` is NULL if it has none
  const json_t *about;  // the "about" section: see docs/formats.md
  Bytes about_text;
  const Seed *seeds;
  bool awaits_gpu;             // it is on the CPU for want of a GPU, and is built again wherever it is loaded with one
  bool checks_nans, unchecked; // of a CPU engine; a plan has steps for that
  Bytes file;                  // the whole file, if it was loaded
  EngineFile parts;            // or else the sections of a finished GPU engine
} Engine;

// Checks the bytes, which must last as long as the arena. A CPU engine has no graph, signature or seeds yet.
Engine *engine_parse(Arena *arena, Bytes bytes);

// The engine's file. The pieces point into the engine.
Pieces engine_write(Arena *arena, const Engine *engine);

// Fills `object` as docs/c-api.md says. (describe.c)
void engine_describe(json_t *object, const Engine *engine);
void engine_log_kernels(const Engine *engine, Reporter *reporter);
// One entry of the list of kernels, with its counts at the bound shapes.
void describe_step(json_t *object, const Plan *plan, const Step *step, Bindings *bindings);
void describe_node(json_t *object, const Node *node);
int64_t engine_weight_bytes(const Engine *engine);

// A GPU engine that has `draft`'s content and outlives it. It takes the packed weights out of the plan's arena, so that
// they are never in memory twice.
Engine *engine_copy(Arena *arena, const Engine *draft);
// The model that the engine holds.
Model engine_model(Arena *arena, const Engine *engine);
Digest engine_model_identity(const Engine *engine);
// Fails unless the engine's kernels are for that GPU.
void engine_require_device(const Engine *engine, int ordinal);

// The steps that a description lists as kernels. The launch that reports faults stands for no node, and has no label.
static inline bool step_is_listed(const Step *step) {
  if (step->kind == STEP_LAUNCH) return step->label;
  return step->kind == STEP_COPY || step->kind == STEP_FILL || step->kind == STEP_EXTERNAL;
}
// The buffers that a step, or else a node, reads and writes; and the list of them all.
void describe_accesses(json_t *kernel, const Plan *plan, const Step *step, const Node *node);
void describe_buffers(json_t *list, const Engine *engine, Bindings *bindings);
