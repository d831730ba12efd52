/* A plugin: CircularPad, of domain "example", wraps `pad` rows round each end of a tensor's first axis.
 *
 *   cc -shared -fPIC -Iinclude examples/circular_pad.c -o circular_pad.so
 *   ferrule run model.onnx --plugin circular_pad.so --input x.npy
 *
 * It is three copies, so that it builds without the CUDA toolkit. A plugin with a kernel launches it in `enqueue`.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "ferrule_plugin.h"

static int64_t pad_of(const ferrule_tensor *attributes, int32_t count) {
  for (int32_t i = 0; i < count; ++i)
    if (!strcmp(attributes[i].name, "pad") && attributes[i].dtype == FERRULE_INT64 && attributes[i].rank == 0)
      return *(const int64_t *)attributes[i].data;
  return -1;
}

static const char *infer(ferrule_plugin_node *node) {
  enum { MOST_RANK = 8 };
  if (node->input_count != 1 || node->output_count != 1) return "it takes one input and gives one output";
  const ferrule_plugin_shape *x = node->inputs;
  if (x->dtype != FERRULE_FLOAT32 || x->rank < 1 || x->rank > MOST_RANK)
    return "the input must be float32, of rank 1 to 8";
  const int64_t pad = pad_of(node->attributes, node->attribute_count);
  if (pad < 0 || pad > INT32_MAX) return "the attribute 'pad' must be an integer from 0";

  node->require(node, node->combine(node, FERRULE_EXTENT_LESS, node->constant(node, pad - 1), x->dims[0]),
                "the input has fewer rows than 'pad'");
  ferrule_extent dims[MOST_RANK];
  memcpy(dims, x->dims, (size_t)x->rank * sizeof dims[0]);
  dims[0] = node->combine(node, FERRULE_EXTENT_ADD, dims[0], node->constant(node, 2 * pad));
  node->set_output(node, 0, &(ferrule_plugin_shape){x->dtype, x->rank, dims});
  return NULL;
}

/* As cuMemcpyDtoDAsync is. */
typedef int (*Copy)(void *to, const void *from, size_t bytes, void *stream);

static const char *pad_with(Copy copy, const ferrule_plugin_call *call, void *stream) {
  size_t row = sizeof(float);
  for (int32_t axis = 1; axis < call->inputs->rank; ++axis) row *= (size_t)call->inputs->dims[axis];
  const size_t whole = row * (size_t)call->inputs->dims[0],
               end = row * (size_t)pad_of(call->attributes, call->attribute_count);
  const char *x = call->inputs->data;
  char *y = call->outputs->data;
  const int failed = (whole && copy(y + end, x, whole, stream)) ||
                     (end && (copy(y, x + whole - end, end, stream) || copy(y + end + whole, x, end, stream)));
  return failed ? "a copy failed" : NULL;
}

static int copy_on_host(void *to, const void *from, size_t bytes, void *stream) {
  (void)stream;
  memcpy(to, from, bytes);
  return 0;
}

static const char *reference(const ferrule_plugin_call *call) { return pad_with(copy_on_host, call, NULL); }

static Copy copy_on_device;

static void find_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *symbol = driver ? dlsym(driver, "cuMemcpyDtoDAsync_v2") : NULL;
  memcpy((void *)&copy_on_device, (void *)&symbol, sizeof symbol);
}

static const char *enqueue(const ferrule_plugin_call *call, void *stream) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_driver);
  return copy_on_device ? pad_with(copy_on_device, call, stream) : "there is no NVIDIA driver";
}

const ferrule_plugin *ferrule_plugin_at(int32_t index) {
  static const ferrule_plugin plugin = {.struct_size = sizeof plugin,
                                        .interface_version = FERRULE_PLUGIN_INTERFACE,
                                        .version = 1,
                                        .domain = "example",
                                        .op_type = "CircularPad",
                                        .flags = FERRULE_PLUGIN_CAPTURABLE,
                                        .infer = infer,
                                        .enqueue = enqueue,
                                        .reference = reference};
  return index == 0 ? &plugin : NULL;
}
