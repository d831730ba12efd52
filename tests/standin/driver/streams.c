// Streams, capture and events. Work is queued, and done only when something waits for it, so that a missing wait shows.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "driver/state.h"

enum { CAPTURE_MODE_GLOBAL = 0, CAPTURE_ACTIVE = 1, CAPTURE_INVALIDATED = 2, EVENT_NO_TIMING = 2, MAX_QUEUED = 4096 };

struct CUstream_st {
  Handle handle;
  bool blocking;
  double microseconds;
  CudaStream next_capturing;
  CudaGraph graph;
  CudaCaptureStatus status;
  CudaCaptureMode mode;
  pthread_t capturer;
  u64 capture_id;
};

struct CUevent_st {
  Handle handle;
  bool timed, captured;
  int queued;
  CudaStream stream; // where it was last recorded
  double microseconds;
};

static struct CUstream_st legacy = {.blocking = true};
static CudaStream capturing;
static Work *queue, **queue_end = &queue;
static int queued;
static _Thread_local CudaCaptureMode thread_mode;

// The handles 1 and 2 are the legacy and per-thread streams.
static CudaStream resolve(CudaStream stream) {
  return (size_t)stream <= 2 || stream == &legacy ? &legacy : handle_is(stream, STREAM) ? stream : NULL;
}
#define RESOLVE(stream) REQUIRE(((stream) = resolve(stream)), INVALID_HANDLE, "that is not a live stream")

bool stream_is_capturing(CudaStream stream) { return resolve(stream) && resolve(stream)->graph; }
CudaContext stream_context(CudaStream stream) {
  return handle_is(stream, STREAM) ? stream->handle.context : current_context();
}

Work *work_clone(const Work *work) {
  Work *clone = allocate(sizeof *clone);
  *clone = *work;
  clone->next = NULL;
  if (!work->owned) return clone;
  if (posix_memalign((void **)&clone->owned, 128, work->bytes)) abort();
  memcpy(clone->owned, work->owned, work->bytes);
  return clone;
}

void work_free(Work *list) {
  for (Work *next; list; list = next) {
    next = list->next;
    free(list->owned);
    free(list);
  }
}

static void perform(Work *work) {
  if (work->kind == WORK_EVENT) {
    work->event->microseconds = work->stream->microseconds;
    --work->event->queued;
  } else if (work->kind == WORK_KERNEL) {
    work->grid.arguments = work->owned;
    work->stream->microseconds += kernel_microseconds(work);
    if (card_status() || card.skip_kernels || (card.skip_replays && work->original)) return;
    const bool ran = machine_run(&work->grid);
    if (!memory_fences_hold(work->grid.name) || !ran) card_faulted();
  } else if (!card_status()) {
    work->stream->microseconds += 10 + (double)work->bytes * 1e-4;
    if (work->kind == WORK_FILL)
      memset(work->to, work->value, work->bytes);
    else
      memmove(work->to, work->from ? work->from : work->owned, work->bytes);
  }
}

// Blocking streams are ordered with the legacy stream, and so are finished together. NULL stands for all streams.
static void finish(CudaStream stream) {
  Work **link = &queue;
  while (*link) {
    Work *work = *link;
    if (stream && work->stream != stream && !(stream->blocking && work->stream->blocking)) {
      link = &work->next;
      continue;
    }
    *link = work->next;
    work->next = NULL;
    --queued;
    perform(work);
    work_free(work);
  }
  queue_end = link;
}

void finish_all_work(void) { finish(NULL); }

static CudaResult invalidate(CudaStream stream, CudaResult result, const char *why) {
  stream->status = CAPTURE_INVALIDATED;
  return violation(result, "%s", why);
}

static CudaResult check_legacy_use(CudaStream stream) {
  for (CudaStream other = capturing; other && stream == &legacy; other = other->next_capturing)
    if (other->blocking) return invalidate(other, STREAM_CAPTURE_IMPLICIT, "the legacy stream would join a capture");
  return DRIVER_SUCCESS;
}

CudaResult check_capture_mode(void) {
  for (CudaStream stream = capturing; stream && thread_mode != CAPTURE_MODE_RELAXED; stream = stream->next_capturing)
    if (pthread_equal(stream->capturer, pthread_self())
            ? stream->mode != CAPTURE_MODE_RELAXED
            : stream->mode == CAPTURE_MODE_GLOBAL && thread_mode == CAPTURE_MODE_GLOBAL)
      return invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, "a capture in progress forbids this call");
  return DRIVER_SUCCESS;
}

CudaResult stream_submit(CudaStream stream, const Work *work) {
  RESOLVE(stream);
  TRY(check_legacy_use(stream));
  if (stream->status == CAPTURE_INVALIDATED) return STREAM_CAPTURE_INVALIDATED;
  Work *clone = work_clone(work);
  clone->stream = stream;
  if (stream->graph) {
    *(stream->graph->last ? &stream->graph->last->next : &stream->graph->first) = clone;
    stream->graph->last = clone;
    clone->after = stream->graph->next;
    stream->graph->next = (Dependencies){1, {clone}};
    return DRIVER_SUCCESS;
  }
  *queue_end = clone;
  queue_end = &clone->next;
  if (work->kind == WORK_EVENT) ++work->event->queued;
  if (++queued > MAX_QUEUED) finish(NULL);
  return DRIVER_SUCCESS;
}

CudaResult stream_finish(CudaStream stream) {
  RESOLVE(stream);
  if (stream->graph) return invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, "a wait for a stream that is capturing");
  TRY(check_legacy_use(stream));
  finish(stream);
  return card_status();
}

CudaResult cuStreamCreate(CudaStream *stream, unsigned flags) {
  ENTER(IN_CONTEXT);
  REQUIRE(flags <= STREAM_NON_BLOCKING, INVALID_VALUE, "unknown flags");
  *stream = handle_new(STREAM, sizeof **stream);
  (*stream)->blocking = !flags;
  return DRIVER_SUCCESS;
}

CudaResult cuStreamDestroy_v2(CudaStream stream) {
  ENTER(RELEASING);
  REQUIRE_HANDLE(stream, STREAM);
  REQUIRE(!stream->graph, ILLEGAL_STATE, "the stream is still capturing");
  finish(stream);
  handle_free(stream);
  return DRIVER_SUCCESS;
}

CudaResult cuStreamSynchronize(CudaStream stream) {
  ENTER(IN_CONTEXT);
  TRY(check_capture_mode());
  return stream_finish(stream);
}

CudaResult cuCtxSynchronize(void) {
  ENTER(IN_CONTEXT);
  if (capturing) return invalidate(capturing, STREAM_CAPTURE_UNSUPPORTED, "a wait for a stream that is capturing");
  finish(NULL);
  return card_status();
}

// ---- Capture ----

CudaResult cuStreamBeginCapture_v2(CudaStream stream, CudaCaptureMode mode) {
  static u64 captures;
  ENTER(IN_CONTEXT);
  RESOLVE(stream);
  REQUIRE(stream != &legacy, STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
  REQUIRE(!stream->graph, ILLEGAL_STATE, "the stream is capturing already");
  stream->graph = handle_new(GRAPH, sizeof *stream->graph);
  stream->status = CAPTURE_ACTIVE;
  stream->mode = mode;
  stream->capturer = pthread_self();
  stream->capture_id = ++captures;
  stream->next_capturing = capturing;
  capturing = stream;
  return DRIVER_SUCCESS;
}

CudaResult cuStreamEndCapture(CudaStream stream, CudaGraph *graph) {
  ENTER(RELEASING);
  RESOLVE(stream);
  REQUIRE(stream->graph, ILLEGAL_STATE, "the stream is not capturing");
  REQUIRE(stream->mode == CAPTURE_MODE_RELAXED || pthread_equal(stream->capturer, pthread_self()),
          STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
  CudaStream *link = &capturing;
  while (*link != stream) link = &(*link)->next_capturing;
  *link = stream->next_capturing;
  const bool valid = stream->status == CAPTURE_ACTIVE;
  *graph = valid ? stream->graph : NULL;
  if (!valid) cuGraphDestroy(stream->graph);
  stream->graph = NULL;
  stream->status = CAPTURE_STATUS_NONE;
  return valid ? DRIVER_SUCCESS : STREAM_CAPTURE_INVALIDATED;
}

static CudaResult capture_status(CudaStream stream, CudaCaptureStatus *status) {
  for (CudaStream other = capturing; other && stream == &legacy; other = other->next_capturing)
    if (other->blocking) return STREAM_CAPTURE_IMPLICIT;
  *status = stream->status;
  return DRIVER_SUCCESS;
}

CudaResult cuStreamIsCapturing(CudaStream stream, CudaCaptureStatus *status) {
  ENTER(IN_CONTEXT);
  RESOLVE(stream);
  return capture_status(stream, status);
}

CudaResult cuStreamGetCaptureInfo_v2(CudaStream stream, CudaCaptureStatus *status, uint64_t *id, CudaGraph *graph,
                                     const CudaGraphNode **last_nodes, size_t *count) {
  ENTER(IN_CONTEXT);
  RESOLVE(stream);
  TRY(capture_status(stream, status));
  if (stream->status != CAPTURE_ACTIVE) return DRIVER_SUCCESS;
  if (id) *id = stream->capture_id;
  if (graph) *graph = stream->graph;
  if (last_nodes) *last_nodes = stream->graph->next.nodes;
  if (count) *count = stream->graph->next.count;
  return DRIVER_SUCCESS;
}

CudaResult cuStreamUpdateCaptureDependencies(CudaStream stream, CudaGraphNode *nodes, size_t count, unsigned flags) {
  ENTER(IN_CONTEXT);
  RESOLVE(stream);
  REQUIRE(stream->status == CAPTURE_ACTIVE, ILLEGAL_STATE, "the stream is not capturing");
  Dependencies *next = &stream->graph->next;
  REQUIRE(flags == 1 && count <= sizeof next->nodes / sizeof *next->nodes, NOT_SUPPORTED,
          "the stand-in only sets a few");
  next->count = count;
  for (size_t i = 0; i < count; ++i) next->nodes[i] = nodes[i];
  return DRIVER_SUCCESS;
}

CudaResult cuThreadExchangeStreamCaptureMode(CudaCaptureMode *mode) {
  ENTER(RELEASING);
  REQUIRE(*mode >= 0 && *mode <= CAPTURE_MODE_RELAXED, INVALID_VALUE, "unknown mode %d", *mode);
  const CudaCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return DRIVER_SUCCESS;
}

// ---- Events ----

CudaResult cuEventCreate(CudaEvent *event, unsigned flags) {
  ENTER(IN_CONTEXT);
  *event = handle_new(EVENT, sizeof **event);
  (*event)->timed = !(flags & EVENT_NO_TIMING);
  return DRIVER_SUCCESS;
}

static CudaResult event_finish(CudaEvent event) {
  REQUIRE_HANDLE(event, EVENT);
  REQUIRE(!event->captured, CAPTURED_EVENT, "the event was last recorded in a capture");
  if (event->queued) finish(resolve(event->stream));
  if (event->queued) finish(NULL);
  return card_status();
}

CudaResult cuEventDestroy_v2(CudaEvent event) {
  ENTER(RELEASING);
  REQUIRE_HANDLE(event, EVENT);
  event->captured = false;
  event_finish(event);
  handle_free(event);
  return DRIVER_SUCCESS;
}

CudaResult cuEventRecord(CudaEvent event, CudaStream stream) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(event, EVENT);
  RESOLVE(stream);
  REQUIRE(event->handle.context == stream_context(stream), INVALID_HANDLE, "the event is of another context");
  event->stream = stream;
  event->captured = stream->graph;
  return event->captured ? DRIVER_SUCCESS : stream_submit(stream, &(Work){.kind = WORK_EVENT, .event = event});
}

CudaResult cuEventSynchronize(CudaEvent event) {
  ENTER(IN_CONTEXT);
  return event_finish(event);
}

CudaResult cuStreamWaitEvent(CudaStream stream, CudaEvent event, unsigned flags) {
  ENTER(IN_CONTEXT);
  RESOLVE(stream);
  REQUIRE(!flags && !stream->graph, NOT_SUPPORTED, "the stand-in captures no branches");
  return event_finish(event);
}

CudaResult cuEventElapsedTime(float *milliseconds, CudaEvent start, CudaEvent end) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(start, EVENT);
  REQUIRE_HANDLE(end, EVENT);
  REQUIRE(start->stream && end->stream && start->timed && end->timed && !start->captured && !end->captured,
          INVALID_HANDLE, "an event holds no time");
  REQUIRE(!start->queued && !end->queued, NOT_READY, "nothing has waited for an event");
  *milliseconds = (float)((end->microseconds - start->microseconds) / 1000);
  return DRIVER_SUCCESS;
}
