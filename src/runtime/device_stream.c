// Streams, events and CUDA graphs.
#include <stdlib.h>
#include <string.h>

#include "runtime/device.h"

static void destroy_stream(void *stream) { driver()->StreamDestroy(stream); }
static void destroy_event(void *event) { driver()->EventDestroy(event); }
static void destroy_graph(void *graph) { driver()->GraphDestroy(graph); }
static void destroy_executable(void *executable) { driver()->GraphExecDestroy(executable); }

CudaStream device_stream(Arena *arena) {
  CudaStream stream;
  DRIVER_CALL(StreamCreate, &stream, STREAM_NON_BLOCKING);
  device_defer(arena, destroy_stream, stream);
  return stream;
}

CudaEvent device_event(Arena *arena) {
  CudaEvent event;
  DRIVER_CALL(EventCreate, &event, 0);
  device_defer(arena, destroy_event, event);
  return event;
}

void device_wait(CudaStream stream) { DRIVER_CALL(StreamSynchronize, stream); }

bool device_is_capturing(CudaStream stream) {
  CudaCaptureStatus status;
  DRIVER_CALL(StreamIsCapturing, stream, &status);
  return status != CAPTURE_STATUS_NONE;
}

double device_elapsed_microseconds(CudaEvent start, CudaEvent end) {
  float milliseconds;
  DRIVER_CALL(EventSynchronize, end);
  DRIVER_CALL(EventElapsedTime, &milliseconds, start, end);
  return 1000.0 * milliseconds;
}

static void abandon_capture(void *stream) {
  CudaCaptureStatus status = CAPTURE_STATUS_NONE;
  CudaGraph graph = NULL;
  if (driver()->StreamIsCapturing(stream, &status) == DRIVER_SUCCESS && status == CAPTURE_STATUS_NONE) return;
  if (driver()->StreamEndCapture(stream, &graph) == DRIVER_SUCCESS && graph) destroy_graph(graph);
}

CudaGraphExec device_capture(Arena *arena, CudaStream stream, void (*work)(void *, CudaStream), void *argument) {
  Cleanup capturing;
  DRIVER_CALL(StreamBeginCapture, stream, CAPTURE_MODE_THREAD_LOCAL);
  cleanup_push(&capturing, abandon_capture, stream);
  work(argument, stream);
  CudaGraph graph;
  DRIVER_CALL(StreamEndCapture, stream, &graph);
  cleanup_pop(&capturing);
  device_defer(arena, destroy_graph, graph); // kept, because its nodes name the executable's
  CudaGraphExec executable;
  DRIVER_CALL(GraphInstantiateWithFlags, &executable, graph, 0);
  device_defer(arena, destroy_executable, executable);
  return executable;
}

static int compare_times(const void *left, const void *right) {
  const double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

double device_time_graph(CudaGraphExec graph, CudaStream stream, int count, double *times) {
  ensure(count > 0);
  Arena *scratch = arena_open();
  CudaEvent *marks = arena_new(scratch, CudaEvent, count + 1);
  for (int i = 0; i <= count; ++i) marks[i] = device_event(scratch);
  for (int i = 0; i <= count; ++i) {
    DRIVER_CALL(GraphLaunch, graph, stream);
    DRIVER_CALL(EventRecord, marks[i], stream);
  }
  double *measured = arena_new(scratch, double, count);
  for (int i = 0; i < count; ++i) measured[i] = device_elapsed_microseconds(marks[i], marks[i + 1]);
  if (times) memcpy(times, measured, (size_t)count * sizeof *times);
  qsort(measured, (size_t)count, sizeof *measured, compare_times);
  const double median = (measured[(count - 1) / 2] + measured[count / 2]) / 2;
  arena_close(scratch);
  return median;
}
