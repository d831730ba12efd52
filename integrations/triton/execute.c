// Runs the requests that Triton hands over, as one batch if it can.
#include <inttypes.h>
#include <time.h>

#include "backend.h"

typedef struct Batch {
  Instance *instance;
  TritonRequest **requests;
  uint32_t count;
  uint64_t start, compute_start, compute_end;
} Batch;

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static int device_of(int memory, int64_t gpu) { return memory == TRITON_MEMORY_GPU ? (int)gpu : HOST; }

static TritonError *shape_in_request(TritonRequest *request, const Port *port, Dims *dims) {
  TritonInput *input;
  const int64_t *extents;
  uint32_t rank;
  TRY(TRITONBACKEND_RequestInput(request, port->name, &input));
  TRY(TRITONBACKEND_InputProperties(input, NULL, NULL, &extents, &rank, NULL, NULL));
  if (!port->dims.rank && rank == 1 && extents[0] == 1) rank = 0;
  if (rank != (uint32_t)port->dims.rank)
    return refusal("input '%s' has %u axes, not %d", port->name, rank, port->dims.rank);
  dims->rank = port->dims.rank;
  for (int axis = 0; axis < dims->rank; ++axis) dims->extents[axis] = extents[axis];
  return NULL;
}

// Several requests come only for a batched model.
static TritonError *shape_in_batch(const Batch *batch, const Port *port, Dims *dims) {
  TRY(shape_in_request(batch->requests[0], port, dims));
  for (uint32_t i = 1; i < batch->count; ++i) {
    Dims more;
    TRY(shape_in_request(batch->requests[i], port, &more));
    if (memcmp(more.extents + 1, dims->extents + 1, (size_t)(dims->rank - 1) * sizeof *dims->extents))
      return refusal("the requests of a batch differ in the shape of input '%s'", port->name);
    dims->extents[0] += more.extents[0];
  }
  return NULL;
}

// The first that holds the inputs' shapes. If none does, it is the first, and Ferrule then says what is wrong.
static TritonError *select_profile(const Instance *instance) {
  const Model *model = instance->model;
  const int32_t count = ferrule_engine_profile_count(model->first);
  if (count < 2) return NULL;
  for (int32_t profile = 0; profile < count; ++profile) {
    bool holds = true;
    for (int i = 0; holds && i < model->counts[FERRULE_INPUT]; ++i) {
      Dims range[POINTS];
      TRY(model_range(model, profile, &model->ports[FERRULE_INPUT][i], range));
      holds = range_holds(range, &instance->slots[FERRULE_INPUT][i].dims);
    }
    if (holds) return error_of(ferrule_context_set_profile(instance->context, profile));
  }
  return error_of(ferrule_context_set_profile(instance->context, 0));
}

// Copies the request's data to `*end`, and moves that past it.
static TritonError *append_input(const Instance *instance, TritonRequest *request, const Port *port, char **end) {
  TritonInput *input;
  Dims dims;
  uint64_t given;
  uint32_t pieces;
  TRY(shape_in_request(request, port, &dims));
  TRY(TRITONBACKEND_RequestInput(request, port->name, &input));
  TRY(TRITONBACKEND_InputProperties(input, NULL, NULL, NULL, NULL, &given, &pieces));
  const size_t needed = bytes_of(port->dtype, dims.rank, dims.extents);
  if (given != needed)
    return refusal("input '%s' has %" PRIu64 " bytes, but its shape needs %zu", port->name, given, needed);
  for (uint32_t piece = 0; piece < pieces; ++piece) {
    const void *data;
    uint64_t bytes;
    int memory = TRITON_MEMORY_CPU;
    int64_t gpu = 0;
    TRY(TRITONBACKEND_InputBuffer(input, piece, &data, &bytes, &memory, &gpu));
    TRY(instance_copy(instance, *end, instance->device, data, device_of(memory, gpu), bytes));
    *end += bytes;
  }
  return NULL;
}

static TritonError *place(const Instance *instance, const Port *port, TensorMemory *slot) {
  TRY(slot_reserve(instance, slot, bytes_of(port->dtype, slot->dims.rank, slot->dims.extents)));
  return error_of(ferrule_context_set_address(instance->context, port->name, slot->data));
}

// Ferrule checks the shapes before any memory is set aside for them.
static TritonError *gather_inputs(const Batch *batch) {
  const Instance *instance = batch->instance;
  const Port *ports = instance->model->ports[FERRULE_INPUT];
  TensorMemory *slots = instance->slots[FERRULE_INPUT];
  const int count = instance->model->counts[FERRULE_INPUT];
  for (int i = 0; i < count; ++i) TRY(shape_in_batch(batch, &ports[i], &slots[i].dims));
  TRY(select_profile(instance));
  for (int i = 0; i < count; ++i)
    TRY(error_of(
        ferrule_context_set_shape(instance->context, ports[i].name, slots[i].dims.rank, slots[i].dims.extents)));
  for (int i = 0; i < count; ++i) {
    TRY(place(instance, &ports[i], &slots[i]));
    char *end = slots[i].data;
    for (uint32_t r = 0; r < batch->count; ++r) TRY(append_input(instance, batch->requests[r], &ports[i], &end));
  }
  return NULL;
}

static void *place_late_output(void *argument, const char *name, size_t bytes) {
  const Instance *instance = argument;
  const int index = model_find_port(instance->model, FERRULE_OUTPUT, name);
  if (index < 0) return NULL;
  TensorMemory *slot = &instance->slots[FERRULE_OUTPUT][index];
  log_error(instance->model, slot_reserve(instance, slot, bytes));
  return slot->data;
}

static TritonError *read_output_shape(const Instance *instance, const Port *port, TensorMemory *slot) {
  slot->dims.rank = port->dims.rank;
  TRY(error_of(ferrule_context_get_shape(instance->context, port->name, slot->dims.extents)));
  for (int axis = 0; axis < slot->dims.rank; ++axis) slot->is_late |= slot->dims.extents[axis] < 0;
  return NULL;
}

static TritonError *compute(Batch *batch) {
  Instance *instance = batch->instance;
  const Port *ports = instance->model->ports[FERRULE_OUTPUT];
  TensorMemory *slots = instance->slots[FERRULE_OUTPUT];
  const int count = instance->model->counts[FERRULE_OUTPUT];
  TRY(gather_inputs(batch));
  for (int i = 0; i < count; ++i) {
    TRY(read_output_shape(instance, &ports[i], &slots[i]));
    // One request's rows would be as wide as another's data made them.
    if (slots[i].is_late && batch->count > 1) return refusal("the shape of output '%s' depends on data", ports[i].name);
    TRY(slots[i].is_late ? error_of(ferrule_context_set_address(instance->context, ports[i].name, NULL))
                         : place(instance, &ports[i], &slots[i]));
  }
  ferrule_context_set_allocator(instance->context, place_late_output, instance);
  batch->compute_start = now();
  TRY(error_of(ferrule_context_enqueue(instance->context, instance->stream)));
  for (int i = 0; i < count; ++i)
    if (slots[i].is_late) TRY(read_output_shape(instance, &ports[i], &slots[i]));
  return NULL;
}

// Gives a request its rows of an output, or all of it if `rows` is negative.
static TritonError *add_output(const Instance *instance, TritonResponse *response, const char *name, int64_t first_row,
                               int64_t rows) {
  const int index = model_find_port(instance->model, FERRULE_OUTPUT, name);
  if (index < 0) return refusal("the engine has no output '%s'", name);
  const Port *port = &instance->model->ports[FERRULE_OUTPUT][index];
  const TensorMemory *slot = &instance->slots[FERRULE_OUTPUT][index];
  Dims dims = slot->dims.rank ? slot->dims : (Dims){1, {1}};
  if (rows >= 0) dims.extents[0] = rows;
  const size_t row = bytes_of(port->dtype, dims.rank - 1, dims.extents + 1), bytes = row * (size_t)dims.extents[0];
  TritonOutput *output;
  void *data;
  // The next model of an ensemble is spared a copy through the host. A client's buffer is wherever it is.
  int memory = instance->device == HOST ? TRITON_MEMORY_CPU : TRITON_MEMORY_GPU;
  int64_t gpu = instance->device == HOST ? 0 : instance->device;
  TRY(TRITONBACKEND_ResponseOutput(response, &output, name, TRITONSERVER_StringToDataType(port->type_name),
                                   dims.extents, (uint32_t)dims.rank));
  TRY(TRITONBACKEND_OutputBuffer(output, &data, bytes, &memory, &gpu));
  if (!bytes) return NULL;
  if (!data) return TRITONSERVER_ErrorNew(TRITON_UNAVAILABLE, "Triton has no memory for an output");
  return instance_copy(instance, data, device_of(memory, gpu), slot->data + row * (size_t)first_row, instance->device,
                       bytes);
}

static TritonError *add_outputs(const Instance *instance, TritonRequest *request, TritonResponse *response,
                                int64_t first_row, int64_t rows) {
  uint32_t count;
  TRY(TRITONBACKEND_RequestOutputCount(request, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const char *name;
    TRY(TRITONBACKEND_RequestOutputName(request, i, &name));
    TRY(add_output(instance, response, name, first_row, rows));
  }
  return NULL;
}

// Nothing may still be reading a request, or writing a response, when it is handed back. So this waits in any case.
// It also takes the run's fault, if it had one, which would otherwise fail the next request.
static TritonError *after_waiting(const Instance *instance, TritonError *error) {
  TritonError *waited = instance_wait(instance);
  if (!waited) waited = error_of(ferrule_context_status(instance->context));
  if (!error) return waited;
  TRITONSERVER_ErrorDelete(waited);
  return error;
}

// Sends the request's outputs, or else the error, which it frees. Returns how many rows the request had.
static int64_t answer(const Batch *batch, TritonRequest *request, int64_t first_row, TritonError *error) {
  const Instance *instance = batch->instance;
  const Model *model = instance->model;
  Dims dims = {.extents = {1}};
  if (!error && model->is_batched) error = shape_in_request(request, model->ports[FERRULE_INPUT], &dims);
  TritonResponse *response = NULL;
  log_error(model, TRITONBACKEND_ResponseNew(&response, request));
  if (response && !error) {
    error = add_outputs(instance, request, response, first_row, model->is_batched ? dims.extents[0] : -1);
    error = after_waiting(instance, error);
  }
  log_error(model,
            TRITONBACKEND_ModelInstanceReportStatistics(instance->handle, request, response && !error, batch->start,
                                                        batch->compute_start, batch->compute_end, now()));
  if (response) log_error(model, TRITONBACKEND_ResponseSend(response, TRITON_RESPONSE_FINAL, error));
  TRITONSERVER_ErrorDelete(error);
  log_error(model, TRITONBACKEND_RequestRelease(request, TRITON_RELEASE_ALL));
  return dims.extents[0];
}

// A batch that fails is halved, so that only the request at fault gets the error.
void instance_execute(Instance *instance, TritonRequest **requests, uint32_t count) {
  if (!count) return;
  Batch batch = {.instance = instance, .requests = requests, .count = count, .start = now()};
  const bool can_join = count == 1 || instance->model->is_batched;
  TritonError *error = can_join ? after_waiting(instance, compute(&batch)) : NULL;
  batch.compute_end = now();
  if (count > 1 && (error || !can_join)) {
    TRITONSERVER_ErrorDelete(error);
    instance_execute(instance, requests, count / 2);
    instance_execute(instance, requests + count / 2, count - count / 2);
  } else if (error) {
    answer(&batch, *requests, 0, error);
  } else {
    int64_t rows = 0;
    for (uint32_t i = 0; i < count; ++i) rows += answer(&batch, requests[i], rows, NULL);
    log_error(instance->model,
              TRITONBACKEND_ModelInstanceReportBatchStatistics(instance->handle, (uint64_t)rows, batch.start,
                                                               batch.compute_start, batch.compute_end, now()));
  }
}
