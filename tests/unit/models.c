#include "models.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "base/table.h"

// ---- Protocol buffers. The field numbers are those of onnx.proto. ----

static void put_varint(Text *text, uint64_t value) {
  for (; value >= 0x80; value >>= 7) text_append(text, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
  text_append(text, &(uint8_t){(uint8_t)value}, 1);
}

static void put_number(Text *text, int field, int64_t value) {
  put_varint(text, (uint64_t)field << 3);
  put_varint(text, (uint64_t)value);
}

static void put_bytes(Text *text, int field, const void *bytes, size_t size) {
  put_varint(text, (uint64_t)field << 3 | 2);
  put_varint(text, size);
  text_append(text, bytes, size);
}

static void put_string(Text *text, int field, const char *string) { put_bytes(text, field, string, strlen(string)); }
static void put_message(Text *text, int field, const Text *message) {
  put_bytes(text, field, text_string(message), message->length);
}

// The words of a list, and then NULL.
static char **split(Arena *arena, const char *list, const char *separators) {
  char **words = arena_new(arena, char *, strlen(list) + 1), *state = NULL;
  words[0] = strtok_r(arena_string(arena, list), separators, &state);
  for (char **word = words; *word; ++word) word[1] = strtok_r(NULL, separators, &state);
  return words;
}

Sketch *sketch_create(Arena *arena) { return arena_copy(arena, &(Sketch){arena, {.arena = arena}}, sizeof(Sketch)); }

void sketch_input(Sketch *sketch, const char *name, ferrule_dtype type, const char *shape) {
  Text dims = {.arena = sketch->arena}, tensor = dims, whole_type = dims, value = dims;
  for (char **word = split(sketch->arena, shape, ","); *word; ++word) {
    Text dim = {.arena = sketch->arena};
    if (**word <= '9')
      put_number(&dim, 1, strtoll(*word, NULL, 10));
    else
      put_string(&dim, 2, *word);
    put_message(&dims, 1, &dim);
  }
  put_number(&tensor, 1, type);
  put_message(&tensor, 2, &dims);
  put_message(&whole_type, 1, &tensor);
  put_string(&value, 1, name);
  put_message(&value, 2, &whole_type);
  put_message(&sketch->graph, 11, &value);
}

void sketch_output(Sketch *sketch, const char *name) {
  Text value = {.arena = sketch->arena};
  put_string(&value, 1, name);
  put_message(&sketch->graph, 12, &value);
}

static size_t count_of(Arena *arena, const char *shape) {
  size_t count = 1;
  for (char **word = split(arena, shape, ","); *word; ++word) count *= strtoull(*word, NULL, 10);
  return count;
}

void sketch_constant(Sketch *sketch, const char *name, ferrule_dtype type, const char *shape, const void *data) {
  Text tensor = {.arena = sketch->arena};
  for (char **word = split(sketch->arena, shape, ","); *word; ++word) put_number(&tensor, 1, strtoll(*word, NULL, 10));
  put_number(&tensor, 2, type);
  put_string(&tensor, 8, name);
  put_bytes(&tensor, 9, data, count_of(sketch->arena, shape) * ferrule_dtype_size(type));
  put_message(&sketch->graph, 5, &tensor);
}

void sketch_weight(Sketch *sketch, const char *name, const char *shape, float scale) {
  const size_t count = count_of(sketch->arena, shape);
  float *data = arena_new(sketch->arena, float, count);
  uint64_t state = digest_of(name, strlen(name)).low;
  for (size_t i = 0; i < count; ++i) data[i] = ((float)(random_next(&state) >> 40) * 0x1p-23F - 1) * scale;
  sketch_constant(sketch, name, FERRULE_FLOAT32, shape, data);
}

void sketch_node(Sketch *sketch, const char *op_type, const char *inputs, const char *outputs, const char *attributes) {
  Arena *arena = sketch->arena;
  Text node = {.arena = arena};
  for (char **word = split(arena, inputs, ","); *word; ++word) put_string(&node, 1, *word);
  for (char **word = split(arena, outputs, ","); *word; ++word) put_string(&node, 2, *word);
  put_string(&node, 3, arena_printf(arena, "make_%s", split(arena, outputs, ",")[0]));
  put_string(&node, 4, op_type);
  for (char **word = split(arena, attributes, ",="); *word; word += 2) {
    Text attribute = {.arena = arena};
    put_string(&attribute, 1, word[0]);
    put_number(&attribute, 3, strtoll(word[1], NULL, 10));
    put_number(&attribute, 20, 2);
    put_message(&node, 5, &attribute);
  }
  put_message(&sketch->graph, 1, &node);
}

void sketch_if(Sketch *sketch, const char *condition, const char *output, const Sketch *if_true,
               const Sketch *if_false) {
  Text node = {.arena = sketch->arena};
  put_string(&node, 1, condition);
  put_string(&node, 2, output);
  put_string(&node, 4, "If");
  for (int i = 0; i < 2; ++i) {
    Text attribute = {.arena = sketch->arena};
    put_string(&attribute, 1, i ? "else_branch" : "then_branch");
    put_message(&attribute, 6, i ? &if_false->graph : &if_true->graph);
    put_number(&attribute, 20, 5);
    put_message(&node, 5, &attribute);
  }
  put_message(&sketch->graph, 1, &node);
}

static void destroy_model(void *model) { ferrule_model_destroy(model); }
static void destroy_options(void *options) { ferrule_options_destroy(options); }
static void destroy_engine(void *engine) { ferrule_engine_destroy(engine); }
static void destroy_context(void *context) { ferrule_context_destroy(context); }
static void destroy_json(void *json) { json_decref(json); }

ferrule_model *sketch_model(const Sketch *sketch) {
  Text file = {.arena = sketch->arena}, opset = file;
  put_number(&file, 1, 10);
  put_message(&file, 7, &sketch->graph);
  put_number(&opset, 2, 21);
  put_message(&file, 8, &opset);
  ferrule_model *model = NULL;
  assert_ok(ferrule_model_parse(file.chars, file.length, NULL, &model));
  arena_defer(sketch->arena, destroy_model, model);
  return model;
}

ferrule_model *affine_model(Arena *arena, const char *shape) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, shape);
  sketch_constant(s, "two", FERRULE_FLOAT32, "", &(float){2});
  sketch_constant(s, "one", FERRULE_FLOAT32, "", &(float){1});
  sketch_node(s, "Mul", "x,two", "doubled", "");
  sketch_node(s, "Add", "doubled,one", "y", "");
  sketch_output(s, "y");
  return sketch_model(s);
}

ferrule_model *filter_model(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "8");
  sketch_constant(s, "zero", FERRULE_FLOAT32, "", &(float){0});
  sketch_node(s, "Greater", "x,zero", "kept", "");
  sketch_node(s, "Compress", "x,kept", "y", "axis=0");
  sketch_output(s, "y");
  return sketch_model(s);
}

// ---- The API ----

ferrule_options *make_options(Arena *arena, const char *settings) {
  ferrule_options *options = NULL;
  assert_ok(ferrule_options_create(&options));
  arena_defer(arena, destroy_options, options);
  for (char **word = split(arena, arena_printf(arena, "cache=off level=0 %s", settings), " "); *word; ++word) {
    const size_t length = strcspn(*word, "=");
    (*word)[length] = 0;
    assert_ok(ferrule_options_set(options, *word, *word + length + 1));
  }
  return options;
}

static void append_line(void *log, ferrule_log_level level, const char *message) {
  text_printf(log, "%d %s\n", level, message);
}

Text *capture_log(Arena *arena, ferrule_options *options) {
  Text *log = arena_copy(arena, &(Text){.arena = arena}, sizeof(Text));
  ferrule_options_set_log(options, append_line, log);
  return log;
}

ferrule_engine *make_engine(Arena *arena, const ferrule_model *model, const ferrule_options *options) {
  ferrule_engine *engine = NULL;
  assert_ok(ferrule_build(model, options, &engine));
  arena_defer(arena, destroy_engine, engine);
  return engine;
}

ferrule_context *make_context(Arena *arena, ferrule_engine *engine) {
  ferrule_context *context = NULL;
  assert_ok(ferrule_context_create(engine, &context));
  arena_defer(arena, destroy_context, context);
  return context;
}

ferrule_engine *reload_engine(Arena *arena, const ferrule_engine *engine, const ferrule_options *options) {
  void *bytes = NULL;
  size_t size = 0;
  ferrule_engine *loaded = NULL;
  assert_ok(ferrule_engine_serialize(engine, &bytes, &size));
  assert_ok(ferrule_engine_deserialize(bytes, size, options, &loaded));
  ferrule_free(bytes);
  arena_defer(arena, destroy_engine, loaded);
  return loaded;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status, (void)kind, (void)walk;
  return remove(path);
}

static void remove_folder(void *path) { nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

const char *make_folder(Arena *arena) {
  const char *parent = getenv("TMPDIR");
  char *path = mkdtemp(arena_printf(arena, "%s/ferrule-test-XXXXXX", parent ? parent : "/tmp"));
  assert_non_null(path);
  arena_defer(arena, remove_folder, path);
  return path;
}

json_t *parse_report(Arena *arena, char *text) {
  json_t *report = json_loads(text, 0, NULL);
  ferrule_free(text);
  assert_non_null(report);
  arena_defer(arena, destroy_json, report);
  return report;
}

json_t *describe_engine(Arena *arena, const ferrule_engine *engine) {
  char *text = NULL;
  assert_ok(ferrule_engine_describe(engine, &text));
  return parse_report(arena, text);
}

json_t *report_at(json_t *report, const char *path) {
  for (const char *key = path; *key; key += *key == '.') {
    const size_t length = strcspn(key, ".");
    report =
        json_is_array(report) ? json_array_get(report, strtoull(key, NULL, 10)) : json_object_getn(report, key, length);
    if (!report) assert_string_equal(path, "a path that the report has");
    key += length;
  }
  return report;
}

const char *text_at(json_t *report, const char *path) {
  assert_true(json_is_string(report_at(report, path)));
  return json_string_value(report_at(report, path));
}

double number_at(json_t *report, const char *path) {
  assert_true(json_is_number(report_at(report, path)));
  return json_number_value(report_at(report, path));
}

void assert_contains(const char *text, const char *part) {
  if (!strstr(text, part)) assert_string_equal(text, part);
}
