#include "cases.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "ir/sizes/shape.h"

void give_up(const char *why) {
  fflush(stdout);
  fprintf(stderr, "error: %s\n", why);
  _Exit(1);
}

void require(ferrule_status status) {
  if (status) give_up(ferrule_last_error());
}

static size_t bytes_of(const ferrule_tensor *tensor) {
  size_t bytes = ferrule_dtype_size(tensor->dtype);
  for (int axis = 0; axis < tensor->rank; ++axis) bytes *= (size_t)tensor->dims[axis];
  return bytes;
}

static void *duplicate(const void *bytes, size_t size) {
  void *copy = malloc(size + 1);
  if (!copy) give_up("out of host memory");
  return size ? memcpy(copy, bytes, size) : copy;
}

static ferrule_tensor *copy_tensors(const ferrule_tensor *tensors, int count) {
  ferrule_tensor *copies = duplicate(tensors, (size_t)count * sizeof *tensors);
  for (int i = 0; i < count; ++i) {
    copies[i].dims = duplicate(tensors[i].dims, (size_t)tensors[i].rank * sizeof(int64_t));
    copies[i].data = duplicate(tensors[i].data, bytes_of(&tensors[i]));
  }
  return copies;
}

static void free_tensors(ferrule_tensor *tensors, int count) {
  for (int i = 0; i < count; ++i) {
    free((void *)tensors[i].dims);
    free((void *)tensors[i].data);
  }
  free(tensors);
}

// An extent depends only on its range and the case, so inputs that share a dimension agree on it.
static void choose_shapes(const ferrule_engine *engine, ferrule_context *context, int number) {
  for (int i = 0; i < ferrule_engine_tensor_count(engine, FERRULE_INPUT); ++i) {
    ferrule_tensor_info info = {.struct_size = sizeof info};
    int64_t least[MAX_RANK], dims[MAX_RANK];
    require(ferrule_engine_tensor_info(engine, FERRULE_INPUT, i, &info));
    require(ferrule_engine_shape_range(engine, 0, info.name, least, NULL, dims));
    for (int axis = 0; number && axis < info.rank; ++axis) {
      uint64_t seed = (uint64_t)(dims[axis] * CASE_COUNT + number);
      dims[axis] = least[axis] + (int64_t)(random_next(&seed) % (uint64_t)(dims[axis] - least[axis] + 1));
    }
    require(ferrule_context_set_shape(context, info.name, info.rank, dims));
  }
}

void subject_load(Subject *subject, const char *path, int devices) {
  require(ferrule_engine_load(path, NULL, &subject->engines[0]));
  for (int device = 1; device < devices; ++device) {
    char name[32];
    ferrule_options *options;
    snprintf(name, sizeof name, "cuda:%d", device);
    require(ferrule_options_create(&options));
    require(ferrule_options_set(options, "device", name));
    require(ferrule_engine_load(path, options, &subject->engines[device]));
    ferrule_options_destroy(options);
  }
  ferrule_engine *engine = subject->engines[0];
  ferrule_context *context;
  require(ferrule_context_create(engine, &context));
  for (int number = 0; number < CASE_COUNT; ++number) {
    Case *c = &subject->cases[number];
    const ferrule_tensor *tensors;
    c->input_count = ferrule_engine_tensor_count(engine, FERRULE_INPUT);
    c->output_count = ferrule_engine_tensor_count(engine, FERRULE_OUTPUT);
    choose_shapes(engine, context, number);
    require(ferrule_context_seed_inputs(context, &tensors));
    c->inputs = copy_tensors(tensors, c->input_count);
    ferrule_context_set_run_counter(context, 0);
    require(ferrule_context_run(context, c->inputs, c->input_count, &tensors));
    c->outputs = copy_tensors(tensors, c->output_count);
  }
  ferrule_context_destroy(context);
}

void subject_free(Subject *subject) {
  for (Case *c = subject->cases; c < subject->cases + CASE_COUNT; ++c) {
    free_tensors(c->inputs, c->input_count);
    free_tensors(c->outputs, c->output_count);
  }
  for (int device = 0; device < MOST_DEVICES; ++device) ferrule_engine_destroy(subject->engines[device]);
}

bool case_holds(const Case *c, ferrule_context *context) {
  const ferrule_tensor *outputs;
  ferrule_context_set_run_counter(context, 0);
  require(ferrule_context_run(context, c->inputs, c->input_count, &outputs));
  for (int i = 0; i < c->output_count; ++i) {
    const size_t bytes = bytes_of(&c->outputs[i]);
    if (bytes_of(&outputs[i]) != bytes || (bytes && memcmp(outputs[i].data, c->outputs[i].data, bytes) != 0))
      return false;
  }
  return true;
}
