// Builds an engine from an image classifier, and prints the best class of one picture.
//
//   classify MODEL.onnx PIXELS
//
// PIXELS holds the model's input as raw float32: with NumPy, array.astype("float32").tofile("PIXELS").
#include <stdio.h>
#include <stdlib.h>

#include <ferrule.h>

static void require(int condition, const char *problem) {
  if (condition) return;
  fprintf(stderr, "classify: %s\n", problem);
  exit(1);
}

static void check(ferrule_status status) { require(status == FERRULE_OK, ferrule_last_error()); }

static void show_log(void *user, ferrule_log_level level, const char *message) {
  if (level <= FERRULE_LOG_INFO) fprintf(user, "%s\n", message);
}

static float *read_floats(const char *path, size_t count) {
  FILE *file = fopen(path, "rb");
  require(file != NULL, "cannot open the pixels");
  float *floats = calloc(count, sizeof *floats);
  require(floats != NULL, "out of memory");
  require(fread(floats, sizeof *floats, count, file) == count && fgetc(file) == EOF, "the pixels do not fit the input");
  fclose(file);
  return floats;
}

int main(int count, char **arguments) {
  require(count == 3, "usage: classify MODEL.onnx PIXELS");
  ferrule_model *model;
  ferrule_tensor_info info = {.struct_size = sizeof info};
  check(ferrule_model_open(arguments[1], &model));
  check(ferrule_model_tensor_info(model, FERRULE_INPUT, 0, &info));
  require(info.rank == 4 && info.dims[1] > 0 && info.dims[2] > 0 && info.dims[3] > 0, "the input is not a picture");
  const int64_t dims[] = {1, info.dims[1], info.dims[2], info.dims[3]};
  float *pixels = read_floats(arguments[2], (size_t)(dims[1] * dims[2] * dims[3]));
  const ferrule_tensor input = {info.name, FERRULE_FLOAT32, 4, dims, pixels};

  // The build checks the engine against the model on the sample. It uses the GPU if there is one.
  ferrule_options *options;
  ferrule_engine *engine;
  check(ferrule_options_create(&options));
  ferrule_options_set_log(options, show_log, stderr);
  check(ferrule_options_set(options, "precision", "fp16"));
  check(ferrule_options_set_shape_range(options, 0, input.name, 4, dims, dims, dims));
  check(ferrule_options_add_sample(options, &input, 1));
  check(ferrule_build(model, options, &engine));

  ferrule_context *context;
  const ferrule_tensor *outputs;
  check(ferrule_context_create(engine, &context));
  check(ferrule_context_run(context, &input, 1, &outputs));
  require(outputs->dtype == FERRULE_FLOAT32 && outputs->rank == 2 && outputs->dims[1] > 0, "the output is not scores");
  const float *scores = outputs->data;
  int64_t best = 0;
  for (int64_t i = 1; i < outputs->dims[1]; ++i)
    if (scores[i] > scores[best]) best = i;
  printf("class %lld, score %g\n", (long long)best, scores[best]);

  ferrule_context_destroy(context);
  ferrule_engine_destroy(engine);
  ferrule_options_destroy(options);
  ferrule_model_destroy(model);
  free(pixels);
  return 0;
}
