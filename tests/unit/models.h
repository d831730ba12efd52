// Small ONNX models written in C, and short ways to use the public API on them. All is released with the arena.
#pragma once

#include "unit.h"

#include <jansson.h>

#include "base/text.h"

typedef struct Sketch {
  Arena *arena;
  Text graph;
} Sketch;

Sketch *sketch_create(Arena *arena);
// Shapes and lists have commas: "n,3". A word is a named dimension.
void sketch_input(Sketch *sketch, const char *name, ferrule_dtype type, const char *shape);
void sketch_output(Sketch *sketch, const char *name);
void sketch_constant(Sketch *sketch, const char *name, ferrule_dtype type, const char *shape, const void *data);
// float32, seeded from the name, between -scale and scale.
void sketch_weight(Sketch *sketch, const char *name, const char *shape, float scale);
// The node is named "make_" and its first output. `attributes` are integers, as in "axis=1,keepdims=0".
void sketch_node(Sketch *sketch, const char *op_type, const char *inputs, const char *outputs, const char *attributes);
void sketch_if(Sketch *sketch, const char *condition, const char *output, const Sketch *if_true,
               const Sketch *if_false);
ferrule_model *sketch_model(const Sketch *sketch);

// y = 2 * x + 1, for x of this shape.
ferrule_model *affine_model(Arena *arena, const char *shape);
// y = the elements of x [8] that are above 0.
ferrule_model *filter_model(Arena *arena);

// From settings such as "device=cpu strict=true". The cache is off, and nothing is timed.
ferrule_options *make_options(Arena *arena, const char *settings);
// Collects the log's lines, each after its level's number and a space.
Text *capture_log(Arena *arena, ferrule_options *options);
ferrule_engine *make_engine(Arena *arena, const ferrule_model *model, const ferrule_options *options);
ferrule_context *make_context(Arena *arena, ferrule_engine *engine);
ferrule_engine *reload_engine(Arena *arena, const ferrule_engine *engine, const ferrule_options *options);
// An empty folder, which is removed with all it holds.
const char *make_folder(Arena *arena);

// Takes over the text.
json_t *parse_report(Arena *arena, char *text);
json_t *describe_engine(Arena *arena, const ferrule_engine *engine);
// By a path such as "verdict.outputs.0.name". They assert that it is there.
json_t *report_at(json_t *report, const char *path);
const char *text_at(json_t *report, const char *path);
double number_at(json_t *report, const char *path);

void assert_contains(const char *text, const char *part);

#define assert_ok(call)                                                                                                \
  do {                                                                                                                 \
    const ferrule_status status_ = (call);                                                                             \
    assert_string_equal(status_ ? ferrule_last_error() : "", "");                                                      \
  } while (0)

#define assert_refused(call, status, part)                                                                             \
  do {                                                                                                                 \
    assert_int_equal(call, status);                                                                                    \
    assert_contains(ferrule_last_error(), part);                                                                       \
  } while (0)
