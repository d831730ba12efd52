// Runs a group. An input with no given range gets one that grows to hold the shapes that it is seen to take.
#include "group.h"

// Returns true if the range had to grow. It grows generously, since each change costs a build.
static bool cover(Port *input) {
  Dims *range = input->range;
  const Dims *seen = &input->dims;
  if (input->range_is_given) return false;
  if (range->rank != seen->rank) {
    range[MIN] = range[OPT] = range[MAX] = *seen;
    return true;
  }
  bool grew = false;
  for (int axis = 0; axis < seen->rank; ++axis) {
    const int64_t extent = seen->extents[axis];
    int64_t *min = &range[MIN].extents[axis], *max = &range[MAX].extents[axis];
    if (extent >= *min && extent <= *max) continue;
    if (extent < *min) *min = extent / 2 + extent % 2;
    if (extent > *max) *max = 2 * extent;
    range[OPT].extents[axis] = extent;
    grew = true;
  }
  return grew;
}

static OrtStatus *copy_to_host(const ferrule_tensor *tensor, ferrule_tensor *copy) {
  const size_t bytes = bytes_of(tensor->dtype, tensor->rank, tensor->dims);
  *copy = *tensor;
  TRY(allocate((void *)&copy->data, bytes, 1));
  return gpu_copy((void *)copy->data, false, tensor->data, true, bytes);
}

// The current inputs are the build's sample.
static OrtStatus *prepare_for_inputs(Group *group) {
  for (const Port *input = group->inputs; input < group->inputs + group->input_count; ++input)
    if (!range_holds(input->range, &input->dims))
      return refusal("the shape of input '%s' is outside min_shapes to max_shapes", input->name);
  if (!group->settings->on_device) return group_prepare(group, group->tensors);
  SCOPED ferrule_tensor *sample = NULL;
  OrtStatus *status = NULL;
  TRY(allocate((void *)&sample, (size_t)group->input_count, sizeof *sample));
  for (int i = 0; i < group->input_count && !status; ++i) status = copy_to_host(&group->tensors[i], &sample[i]);
  if (!status) status = group_prepare(group, sample);
  for (int i = 0; i < group->input_count; ++i) free((void *)sample[i].data);
  return status;
}

static OrtStatus *output_memory(OrtKernelContext *call, int index, int32_t rank, const int64_t *extents, void **data,
                                bool *on_gpu) {
  OrtValue *value;
  TRY(ort->KernelContext_GetOutput(call, (size_t)index, extents, (size_t)rank, &value));
  if (on_gpu) *on_gpu = gpu_holds(value);
  return ort->GetTensorMutableData(value, data);
}

static OrtStatus *run_from_host(Group *group, OrtKernelContext *call) {
  const ferrule_tensor *outputs;
  TRY(status_of(ferrule_context_run(group->context, group->tensors, group->input_count, &outputs)));
  for (int i = 0; i < group->output_count; ++i) {
    void *data;
    const size_t bytes = bytes_of(outputs[i].dtype, outputs[i].rank, outputs[i].dims);
    TRY(output_memory(call, i, outputs[i].rank, outputs[i].dims, &data, NULL));
    if (bytes) memcpy(data, outputs[i].data, bytes);
  }
  return NULL;
}

// NULL if there is no memory.
static void *staging_of(Port *port, size_t bytes) {
  if (port->staging && bytes <= port->staging_bytes) return port->staging;
  ferrule_device_free(port->staging);
  port->staging_bytes = bytes;
  return port->staging = gpu_allocate(bytes);
}

static void *stage_output(void *argument, const char *name, size_t bytes) {
  Group *group = argument;
  for (Port *output = group->outputs; output < group->outputs + group->output_count; ++output)
    if (!strcmp(output->name, name)) return staging_of(output, bytes);
  return NULL;
}

static OrtStatus *run_on_device(Group *group, OrtKernelContext *call) {
  ferrule_context *context = group->context;
  ferrule_context_set_allocator(context, stage_output, group);
  for (const ferrule_tensor *input = group->tensors; input < group->tensors + group->input_count; ++input) {
    TRY(status_of(ferrule_context_set_shape(context, input->name, input->rank, input->dims)));
    TRY(status_of(ferrule_context_set_address(context, input->name, (void *)input->data)));
  }
  void *data;
  bool on_gpu;
  for (int i = 0; i < group->output_count; ++i) {
    Port *output = &group->outputs[i];
    TRY(status_of(ferrule_context_get_shape(context, output->name, output->dims.extents)));
    for (int axis = 0; axis < output->dims.rank; ++axis) output->is_late |= output->dims.extents[axis] < 0;
    output->is_staged = output->is_late;
    if (output->is_late) continue;
    TRY(output_memory(call, i, output->dims.rank, output->dims.extents, &data, &on_gpu));
    output->is_staged = !on_gpu;
    if (!on_gpu) data = staging_of(output, bytes_of(output->dtype, output->dims.rank, output->dims.extents));
    if (!on_gpu && !data) return refusal("out of GPU memory");
    TRY(status_of(ferrule_context_set_address(context, output->name, data)));
  }
  TRY(status_of(ferrule_context_enqueue(context, NULL)));
  TRY(status_of(ferrule_stream_wait(NULL)));
  TRY(status_of(ferrule_context_status(context)));
  for (int i = 0; i < group->output_count; ++i) {
    Port *output = &group->outputs[i];
    if (!output->is_staged) continue;
    TRY(status_of(ferrule_context_get_shape(context, output->name, output->dims.extents)));
    TRY(output_memory(call, i, output->dims.rank, output->dims.extents, &data, &on_gpu));
    TRY(gpu_copy(data, on_gpu, output->staging, true,
                 bytes_of(output->dtype, output->dims.rank, output->dims.extents)));
  }
  return NULL;
}

// ONNX Runtime may hand over the result of one of its CPU nodes where it lies.
static OrtStatus *upload(Port *input, ferrule_tensor *tensor) {
  const size_t bytes = bytes_of(tensor->dtype, tensor->rank, tensor->dims);
  const void *host = tensor->data;
  tensor->data = staging_of(input, bytes);
  return tensor->data ? gpu_copy(input->staging, true, host, false, bytes) : refusal("out of GPU memory");
}

static OrtStatus *run(Group *group, OrtKernelContext *call) {
  for (int i = 0; i < group->input_count; ++i) {
    const OrtValue *value;
    TRY(ort->KernelContext_GetInput(call, (size_t)i, &value));
    TRY(tensor_of(value, &group->tensors[i], &group->inputs[i].dims));
    group->tensors[i].name = group->inputs[i].name;
    if (group->settings->on_device && !gpu_holds(value)) TRY(upload(&group->inputs[i], &group->tensors[i]));
    group->is_stale |= cover(&group->inputs[i]);
  }
  if (group->is_stale || !group->context) TRY(prepare_for_inputs(group));
  group->is_stale = false;
  return group->settings->on_device ? run_on_device(group, call) : run_from_host(group, call);
}

// Runs `work` in the GPU's context, if the group's tensors are there.
static OrtStatus *in_context(OrtStatus *(*work)(Group *, OrtKernelContext *), Group *group, OrtKernelContext *call) {
  if (!group->settings->on_device) return work(group, call);
  TRY(gpu_enter());
  OrtStatus *status = work(group, call), *left = gpu_leave();
  if (!status) return left;
  ort->ReleaseStatus(left);
  return status;
}

static OrtStatus *compute(OrtNodeComputeInfo *base, void *state, OrtKernelContext *call) {
  (void)state;
  Group *group = (Group *)base;
  pthread_mutex_lock(&group->lock);
  OrtStatus *status = in_context(run, group, call);
  pthread_mutex_unlock(&group->lock);
  return status;
}

static OrtStatus *create_state(OrtNodeComputeInfo *base, OrtNodeComputeContext *context, void **state) {
  (void)context;
  *state = base;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *base, void *state) { (void)base, (void)state; }

static OrtStatus *read_ports(Group *group, ferrule_side side, Port **ports, int32_t *count) {
  TRY(allocate((void *)ports, (size_t)ferrule_model_tensor_count(group->model, side), sizeof **ports));
  *count = ferrule_model_tensor_count(group->model, side);
  for (int i = 0; i < *count; ++i) {
    Port *port = &(*ports)[i];
    ferrule_tensor_info info = {.struct_size = sizeof info};
    TRY(status_of(ferrule_model_tensor_info(group->model, side, i, &info)));
    *port = (Port){.name = info.name, .dtype = info.dtype, .dims.rank = info.rank};
    if (side == FERRULE_OUTPUT) continue;
    port->range_is_given = shape_ranges_find(&group->settings->ranges, port->name, port->range);
    bool fixed = info.rank >= 0;
    for (int axis = 0; axis < info.rank; ++axis) {
      port->dims.extents[axis] = info.dims[axis];
      fixed &= info.dims[axis] >= 0;
    }
    if (fixed) cover(port);
  }
  return NULL;
}

// Builds now if the shapes are known. A group with an input that decides an axis has to wait for its value.
static OrtStatus *prepare_early(Group *group, OrtKernelContext *call) {
  (void)call;
  for (int i = 0; i < group->input_count; ++i)
    if (group->inputs[i].range->rank < 0) return NULL;
  OrtStatus *status = group_prepare(group, NULL);
  if (!status || !group->may_need_sample) return status;
  ort->ReleaseStatus(status);
  return NULL;
}

static OrtStatus *set_up(Group *group, const OrtGraph *graph, const OrtNode *fused) {
  void *bytes;
  size_t size;
  TRY(serialize_group(graph, fused, &bytes, &size));
  OrtStatus *status = status_of(ferrule_model_parse(bytes, size, NULL, &group->model));
  group->model_digest = XXH3_128bits(bytes, size);
  ferrule_free(bytes);
  TRY(status);
  TRY(read_ports(group, FERRULE_INPUT, &group->inputs, &group->input_count));
  TRY(read_ports(group, FERRULE_OUTPUT, &group->outputs, &group->output_count));
  TRY(allocate((void *)&group->tensors, (size_t)group->input_count, sizeof *group->tensors));
  return in_context(prepare_early, group, NULL);
}

OrtStatus *group_create(const Settings *settings, const OrtGraph *graph, const OrtNode *fused,
                        OrtNodeComputeInfo **made) {
  Group *group;
  TRY(allocate((void *)&group, 1, sizeof *group));
  *group = (Group){.base = {OLDEST_API, create_state, compute, release_state},
                   .settings = settings,
                   .lock = PTHREAD_MUTEX_INITIALIZER};
  OrtStatus *status = set_up(group, graph, fused);
  if (status) group_destroy(&group->base);
  *made = status ? NULL : &group->base;
  return status;
}

static OrtStatus *free_staging(Group *group, OrtKernelContext *call) {
  (void)call;
  for (int i = 0; i < group->input_count; ++i) ferrule_device_free(group->inputs[i].staging);
  for (int i = 0; i < group->output_count; ++i) ferrule_device_free(group->outputs[i].staging);
  return NULL;
}

void group_destroy(OrtNodeComputeInfo *base) {
  Group *group = (Group *)base;
  if (!group) return;
  ferrule_context_destroy(group->context);
  ort->ReleaseStatus(in_context(free_staging, group, NULL));
  ferrule_model_destroy(group->model);
  pthread_mutex_destroy(&group->lock);
  free(group->inputs);
  free(group->outputs);
  free(group->tensors);
  free(group);
}
