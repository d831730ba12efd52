#include "base/interrupt.h"

#include <time.h>

enum { POLL_INTERVAL_MS = 40 };

static _Thread_local struct {
  ferrule_interrupt_fn interrupt;
  void *user;
  int64_t next_ms; // 0 until the first poll
} watch;

void interrupt_set(ferrule_interrupt_fn interrupt, void *user) {
  watch.interrupt = interrupt;
  watch.user = user;
  watch.next_ms = 0;
}

// After a request to stop, the callback is asked at every poll, so work that absorbs one failure meets the next at
// once.
void interrupt_poll(void) {
  if (!watch.interrupt) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const int64_t ms = (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
  if (ms < watch.next_ms) return;
  if (watch.next_ms && watch.interrupt(watch.user)) fail(FERRULE_CANCELLED, "cancelled by the caller");
  watch.next_ms = ms + POLL_INTERVAL_MS;
}
